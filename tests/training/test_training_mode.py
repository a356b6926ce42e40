"""A network trains on the output that it gives in evaluation mode."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from deepinv.training.training_mode import set_training_mode
from tests.kinds import Ending, wrapped
from tests.reference import close

X = torch.rand(4, 3, 8, 12, generator=torch.Generator().manual_seed(0))


class DropoutNet(Ending):
    """Its name must not make it pass for a dropout layer."""

    def forward(self, x):
        main, other = super().forward(x)
        return self.in_training(main, other) if self.training else main


def model_with(in_training):
    network = DropoutNet(lambda a, b: (a, a.flip(1)))
    network.in_training = in_training
    network.body.append(nn.Dropout(0.5))
    return wrapped(network)


@pytest.mark.parametrize(
    "in_training",
    [
        lambda main, other: (other, main),
        lambda main, other: (F.dropout(other), main),
        lambda main, other: {"aux": other, "logits": main},
        lambda main, other: other,
        lambda main, other: main + other,
        lambda main, other: F.cross_entropy(main, None),
    ],
)
def test_another_output_in_train_mode_is_not_the_one_trained(in_training):
    model, before = model_with(in_training), torch.get_rng_state()
    weights = {name: one.clone() for name, one in model.state_dict().items()}
    set_training_mode(model)
    close(model.state_dict(), weights, 0)
    assert torch.equal(before, torch.get_rng_state())
    assert model.network.body[1].training and model.network.body[3].training
    model.network.body.eval()
    close(model(X), model.eval()(X), 0)


@pytest.mark.parametrize("in_training", [lambda main, _: main, lambda main, _: F.dropout(main)])
def test_a_plain_classifier_trains_as_a_whole(in_training):
    assert all(layer.training for layer in set_training_mode(model_with(in_training)).modules())


@pytest.mark.slow
def test_googlenet_and_a_distilled_deit_give_their_evaluation_output():
    models, timm = pytest.importorskip("torchvision").models, pytest.importorskip("timm")
    sizes = {"img_size": 32, "embed_dim": 12, "depth": 1, "num_classes": 3}
    deit = timm.create_model("deit_tiny_distilled_patch16_224", **sizes)
    deit.set_distilled_training(True)
    for network in (deit, models.GoogLeNet(3, init_weights=False, dropout=0)):
        model = set_training_mode(wrapped(network, input_size=(3, 32, 32)))
        assert model.run(torch.rand(2, 3, 32, 32)).shape == (2, 3)

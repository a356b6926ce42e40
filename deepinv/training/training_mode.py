"""Train mode in which a network still returns what it returns in evaluation mode."""

import re
from contextlib import suppress

import torch
from torch import nn

from deepinv.models.image_model import ImageModel
from deepinv.models.outputs.structure import named_tensors
from deepinv.models.trial_images import white_noise
from deepinv.modules.copies import portable


def _must_train(layer: nn.Module) -> bool:
    """Whether it regularises or keeps statistics. cuDNN needs recurrent layers to train too."""
    drops = re.search("Drop|StochasticDepth", type(layer).__name__) and not [*layer.children()]
    return bool(drops) or hasattr(layer, "running_mean") or isinstance(layer, nn.RNNBase)


@torch.no_grad()
def _answers_alike(model: ImageModel) -> bool:
    """Whether the mode of the other modules leaves the output as it is, apart from randomness."""
    images = white_noise(2, model.input_size)
    with suppress(Exception), torch.random.fork_rng([]):  # in train mode it may ask for labels
        trial, before = portable(model), torch.get_rng_state()
        for layer in trial.modules():
            layer.training = not _must_train(layer)
        own = named_tensors(trial.run(images))
        slack = 1e-3 if torch.equal(before, torch.get_rng_state()) else torch.inf
        expected = named_tensors(trial.eval().run(images))
        torch.testing.assert_close(own, expected, rtol=0, atol=slack)
        return True
    return False


def set_training_mode(model: ImageModel) -> ImageModel:
    """Many networks add an auxiliary output, or skip their last steps, ``if self.training``.

    So unless it gives plain logits in both modes, only the layers that must train are told.
    """
    ends_plainly = not any(model.outputs.source(name).ends_in for name in model.outputs.heads)
    is_plain = model.kind.is_classifier and ends_plainly and _answers_alike(model)
    for layer in model.train().modules():
        layer.training = layer.training and (is_plain or _must_train(layer))
    return model

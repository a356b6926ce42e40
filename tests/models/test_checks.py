"""An image size that cannot work is refused before its memory is spent."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from deepinv.errors import UserError
from deepinv.models import checks
from deepinv.models.image_model import ImageModel

ANY_SIZE = ["model=custom", "model.factory=tests.kinds:build", "model.mean=[0]", "model.std=[1]"]


class ReadsValues(nn.Conv2d):
    def forward(self, x):
        return super().forward(x / x.max().item())


@pytest.fixture(autouse=True)
def _small_machine(monkeypatch):
    monkeypatch.setattr(checks.psutil, "virtual_memory", lambda: SimpleNamespace(total=32e9))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (0, 32e9))


@pytest.mark.parametrize(
    ("model", "size", "cause"),
    [
        ([], "3,8000,8000", "channel"),
        ([], "1,4000,4000", "running_mean|shape|size"),
        (ANY_SIZE, "3,8000,8000", r"needs about \d\d GB .* has 32"),
    ],
)
def test_a_huge_size_is_refused_without_an_image(refused, monkeypatch, model, size, cause):
    monkeypatch.setattr(torch, "rand", lambda *_, **__: pytest.fail("an image was made"))
    refused(f"\\]: .*({cause}).*Set model.input_size", *model, f"model.input_size=[{size}]")


@pytest.mark.parametrize(
    ("layer", "width", "side", "fits"),
    [
        (nn.Conv2d, 4, 3000, True),
        (nn.Conv2d, 1000, 3000, False),
        (ReadsValues, 4, 3000, True),
        (ReadsValues, 4, 8000, False),
    ],
)
def test_the_activations_count_where_they_can_be_known(layer, width, side, fits):
    network = nn.Sequential(layer(3, width, 1), nn.ReLU())
    model = ImageModel(network, (3, side, side), [0.0], [1.0], "ab")
    with nullcontext() if fits else pytest.raises(UserError, match="needs about"):
        checks.check_size(model, torch.device("cpu"))
    assert not network[0].weight.is_meta

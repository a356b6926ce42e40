"""A fingerprint notices a small change, and not another rounding."""

import pytest
import torch
from torch import nn

from deepinv.models import fashion
from deepinv.runs.fingerprints import change, of_network, of_tensors
from tests.commands import cpu_context


@pytest.mark.parametrize(
    ("values", "step"),
    [(torch.randn(50_000) / 50, 1e-3), (torch.full([50_000], 254, dtype=torch.uint8), 1)],
    ids=["weights", "bytes"],
)
def test_one_changed_value(values, step):
    before = of_tensors([values])
    for index in (0, 20_000, -1):
        changed = values.clone()
        changed[index] += step
        assert change(before, of_tensors([changed]))
    assert change(before, of_tensors([values[:-1]]))


def test_the_last_bits_do_not_count():
    pixels = torch.randint(256, (9, 3, 32, 32))
    odd = [torch.tensor([-torch.inf, torch.nan]), torch.ones(0), torch.tensor(1j), pixels > 3]
    divided, multiplied = pixels / 255, pixels * (1 / 255)
    assert not torch.equal(divided, multiplied)
    assert change(of_tensors([divided, *odd]), of_tensors([multiplied, *odd])) is None


class Leaky(nn.Module):
    def __init__(self, slope):
        super().__init__()
        self.slope = slope

    def forward(self, x):
        return nn.functional.leaky_relu(x, self.slope)


def network(slope=0.0, precision="fp32"):
    context, model = cpu_context(precision), fashion.build("teacher")
    stage = next(one for one in model.modules() if nn.ReLU in map(type, one.children()))
    setattr(stage, next(k for k, v in stage.named_children() if type(v) is nn.ReLU), Leaky(slope))
    return of_network(context.place(model), context, is_fixed=True)


def test_behaviour_is_the_same_in_any_arithmetic_and_shows_a_small_change():
    with torch.random.fork_rng():
        before = network()
    with torch.random.fork_rng():
        assert change(before, network(precision="fp64")) is None
    assert "other outputs" in change(before, network(0.01))


def test_a_model_that_draws_numbers_is_not_taken_for_another():
    context, model = cpu_context(), fashion.build("teacher")
    model.network.register_forward_hook(lambda _, __, y: y + torch.randn_like(y))
    first = of_network(model, context, is_fixed=True)
    torch.manual_seed(1)
    assert change(first, of_network(model, context, is_fixed=True)) is None


def test_another_version_may_have_read_the_output_as_another_kind():
    def of(kind, weight, **more):
        probe = {"values": [float(len(kind))], "slack": 0.0}
        return {"labels": kind, "probe": probe, "values": [[weight, 1.0]], **more}

    now = of("multilabel", 1.0, version="0.4.0")
    assert change(of("classification", 1.0), now) is None
    assert "other values" in change(of("classification", 2.0), now)
    assert "kind of output" in change(of("classification", 1.0, version="0.4.0"), now)

"""The rules of the verdict, and the fidelity that it rests on."""

import math

import pytest
import torch

from deepinv.distributed.group import Group
from deepinv.evaluation.fidelity import (
    Agreement,
    estimate_fidelity,
    held_back_crops,
    measure_agreement,
)
from deepinv.evaluation.verdict import Evidence, decide
from deepinv.images.views import random_crops
from deepinv.models.image_model import ImageModel
from tests import reference
from tests.commands import cpu_context


@pytest.mark.parametrize(
    ("evidence", "least", "passes", "reason"),
    [
        (Evidence(95, None, None, None), None, True, "held-back"),
        (Evidence(85, None, None, None), None, False, "held-back"),
        (Evidence(85, None, None, None), 80, True, "80 passes"),
        (Evidence(100, "too rough", None, None), None, False, "too rough"),
        (Evidence(None, "there are none", None, None), 0, False, "there are none"),
        (Evidence(50, "too rough", Agreement(95, None, None), None), None, True, "real images"),
        (Evidence(99, None, Agreement(70, None, None), None), None, False, "real images"),
        (Evidence(50, None, Agreement(80, 79.5, 80), None), None, True, "accuracy"),
        (Evidence(99, None, Agreement(92, 74, 80), None), None, False, "accuracy"),
        (Evidence(99, None, Agreement(92, 80, 80), None), 95, False, "below min_fidelity"),
        (Evidence(50, None, Agreement(50, None, None), (33, 34)), None, True, "eval_metric"),
        (Evidence(99, None, Agreement(99, None, None), (-2, -1)), None, False, "eval_metric"),
    ],
)
def test_the_best_evidence_decides(evidence, least, passes, reason):
    verdict = decide(evidence, tolerance=3, passing_fidelity=91, min_fidelity=least)
    assert verdict.passed == passes
    assert reason in verdict.reason


def check_fidelity(count, batch_size):
    context = cpu_context("fp64", Group.of())
    original, other = (
        ImageModel(reference.network(seed), (2, 5, 7), [0.5], [0.02], "abc").double().eval()
        for seed in (0, 3)
    )
    other.network[-1].bias.data -= other(reference.randn(9, 2, 5, 7)).detach().mean(0)
    pixels = torch.randint(256, (count, 2, 5, 7), generator=torch.Generator().manual_seed(0)).byte()
    crops = held_back_crops(pixels, original, context, flip=True, batch_size=batch_size)
    whole = random_crops(
        pixels.repeat(16, 1, 1, 1).double() / 255,
        context.rng.at("held-back crops"),
        slice(0, 16 * count),
        flip=True,
    )
    expected = 100 * (original(whole).argmax(1) == other(whole).argmax(1)).double().mean().item()
    assert 0 < expected < 100
    reference.close(measure_agreement(other, original, crops, context).fidelity, expected)


@pytest.mark.parametrize(("count", "batch_size"), [(3, 64), (7, 5)])
def test_fidelity_is_that_of_one_pass_on_any_ranks(ranks, count, batch_size):
    check_fidelity(count, batch_size)
    ranks.run(check_fidelity, count, batch_size)


def brightest_channel(gain, favour=0.0):
    """A classifier of the mean colour, which favours the first class by so much brightness."""
    head = torch.nn.Linear(3, 3).double()
    head.weight.data, head.bias.data = gain * torch.eye(3).double(), torch.zeros(3).double()
    head.bias.data[0] = gain * favour
    network = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), head)
    return ImageModel(network, (3, 4, 4), [0], [1], "rgb").double().eval()


def check_estimate(batch_size):
    context = cpu_context("fp64", Group.of())
    pixels = 255 * torch.eye(3).byte().repeat(4, 1)[..., None, None].expand(-1, -1, 4, 4)

    def estimate(gain):
        models = brightest_channel(gain, favour=0.5), brightest_channel(gain)
        return estimate_fidelity(*models, pixels, context, flip=True, batch_size=batch_size)

    # A crop of one colour leads by 1, and by 1 - 2 * share once it is blended with the next.
    lead = 1 - context.rng.at("held-back blend").uniform(slice(0, 192)).double()
    flipped = 100 * (lead[2::3] < 0.5).sum()  # blue, blended with the favoured red
    close_calls, wanted = (10 * lead < 1).double().mean(), 0.05 * math.log10(3)
    assert close_calls > wanted and flipped > 0
    reference.close(estimate(gain=10), float(100 - wanted / close_calls * flipped / 192))
    reference.close(estimate(gain=1e9), float(100 - flipped.double() / 192))
    assert estimate(gain=0.5) == 100  # every crop is a close call, and none is blended


@pytest.mark.parametrize("batch_size", [5, 64])
def test_blended_crops_show_what_a_sure_model_hides(ranks, batch_size):
    check_estimate(batch_size)
    ranks.run(check_estimate, batch_size)

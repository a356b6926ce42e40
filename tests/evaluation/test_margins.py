"""The estimate of flips, against a plain count and against real images."""

import copy
from dataclasses import replace
from functools import cache
from importlib.resources import files

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from deepinv.distributed.group import Group
from deepinv.evaluation.fidelity import Comparison
from deepinv.evaluation.margins import Margins
from deepinv.evaluation.verdict import Evidence, decide
from deepinv.images.idx import read_idx
from deepinv.models import fashion
from deepinv.models.outputs.classification import Classification
from deepinv.models.outputs.sequence import Text
from deepinv.models.sources.metadata import NetworkInfo
from tests import kinds
from tests.commands import cpu_context, drawn_set
from tests.reference import close


def random_logits(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def margins_of(logits, clearance=1.0):
    """Of a recogniser, whose logits are (answers, steps, options) as they come."""
    return Margins(Text(), logits.sort(descending=True).values, clearance, logits[0, 0].isfinite())


def counted_flips(logits, found, expected, clearance):
    """Each error is added to each row of ``logits``, by the ranks of the options."""
    order = expected.argsort(descending=True)
    found, expected = (x.double().gather(-1, order) for x in (found, expected))
    found, expected = (x - x.mean(-1, keepdim=True) for x in (found, expected))
    gain = torch.linalg.lstsq(expected.view(-1, 1), found.view(-1, 1)).solution
    flips = []
    for row in logits.double().sort(descending=True).values:
        for error in found / gain - expected:
            flips.append(bool((clearance * row + error).argmax(-1).any()))
    return sum(flips) / len(flips)


@pytest.mark.parametrize(("steps", "options", "clearance"), [(1, 3, 1), (1, 40, 2), (6, 5, 4)])
def test_flips_are_those_of_every_error_on_every_margin(steps, options, clearance):
    logits, expected, noise = (random_logits(40, steps, options, seed=k) for k in range(3))
    found = 0.7 * (expected + 0.8 * noise)
    (share,) = margins_of(logits, clearance).flips(found, expected, [1])
    assert share > 0.15
    close(share, counted_flips(logits, found, expected, clearance), 1e-3)


@pytest.mark.parametrize("options", [2, 10, 100])
def test_rare_flips_are_extrapolated_from_few_margins(options):
    logits, noise = (random_logits(20_000, 1, options, seed=k) for k in range(2))
    found = logits + 0.03 * noise
    truth = float((found.argmax(2) != logits.argmax(2)).double().mean())
    (share,) = margins_of(logits[-400:]).flips(found[:400], logits[:400], [1])
    assert share == pytest.approx(truth, rel=0.3)


@pytest.mark.parametrize(
    ("change", "share"),
    [
        (lambda x: x, 0),
        (lambda x: x / 3 + 5, 0),  # another temperature
        (torch.zeros_like, 1),
        (torch.neg, 1),
        (lambda x: x * torch.nan, 1),
    ],
)
def test_only_what_changes_an_answer_counts(change, share):
    logits = random_logits(64, 1, 5, seed=0)
    close(margins_of(logits, 5).flips(change(logits), logits, [1]), [share], 1e-5)


def test_one_image_that_agrees_shows_no_flip():
    logits = random_logits(64, 5, seed=0)
    margins = replace(margins_of(logits[:, None]), kind=Classification())
    assert margins.flips(logits[:1], logits[:1], [1]) == [0]


def test_a_bias_is_not_taken_for_a_scale_where_all_images_get_one_class():
    logits = random_logits(256, 2, seed=0)
    margins = replace(margins_of(logits[:, None]), kind=Classification())
    one_sided, bias = logits + torch.tensor([9.0, 0]), torch.tensor([1.0, 0])
    truth = float(((logits + bias).argmax(1) != logits.argmax(1)).double().mean())
    assert margins.flips(one_sided + bias, one_sided, [1])[0] == pytest.approx(truth, rel=0.2)


@cache
def real_images():
    data = read_idx(files("deepinv") / "assets/fashion-test", "t10k")
    return data.images[:1000] / 255, data.labels[:1000]


def wrapped(network):
    return kinds.wrapped(network, NetworkInfo(network, (1, 28, 28), fashion.MEAN, fashion.STD))


@cache
@torch.enable_grad()
def weak_classifier():
    """It gets about six in ten right."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        stages = [
            nn.Sequential(nn.Conv2d(narrow, wide, 3, 2, 1), nn.BatchNorm2d(wide), nn.ReLU())
            for narrow, wide in ((1, 6), (6, 12), (12, 16))
        ]
        network = nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))
    images, labels = real_images()
    optimizer = torch.optim.Adam(network.parameters(), 1e-2)
    for batch in torch.arange(1000).repeat(5).split(50):
        optimizer.zero_grad()
        F.cross_entropy(network((images[batch] - 0.286) / 0.353), labels[batch]).backward()
        optimizer.step()
    return network.eval()


def rounded(model, bits):
    twin = copy.deepcopy(model)
    for weight in twin.parameters():
        if weight.ndim > 1:
            step = weight.abs().max() / (2 ** (bits - 1) - 1)
            weight.data = (weight / step).round() * step
    return twin


@torch.no_grad()
@pytest.mark.parametrize("build", [weak_classifier, fashion.teacher], ids=["weak", "strong"])
def test_the_interval_covers_the_real_fidelity(build):
    model, (images, _) = wrapped(copy.deepcopy(build())), real_images()
    with torch.enable_grad():
        held_out = drawn_set(model, 32, cpu_context(), "held-out")
    margins = Margins.of(model, None, cpu_context())
    compare = Comparison(model, held_out, cpu_context(), 32, held_out=True, margins=margins)
    answers = model(images).argmax(1)
    for bits in (8, 5, 4):
        result = rounded(model, bits)
        truth = 100 * float((result(images).argmax(1) == answers).double().mean())
        found = compare(result)
        assert found.fidelity.low <= truth <= found.fidelity.high
        passes = decide(Evidence(found), model.kind, tolerance=3).answer == "pass"
        assert passes if bits == 8 else truth >= 92 or not passes


def test_a_class_that_the_model_masks_takes_no_part():
    class Masked(nn.Sequential):
        def forward(self, x):
            return super().forward(x).index_fill(1, torch.tensor([0]), -1e4)

    model = wrapped(Masked(copy.deepcopy(weak_classifier())))
    logits = model(real_images()[0][:32]).detach()
    sharper = torch.where(logits > -1e4, 1.01 * logits, logits)
    assert Margins.of(model, None, cpu_context()).fidelity(sharper, logits, 1).low == 100


def check_estimate_on_ranks():
    model = kinds.wrapped(kinds.build()).double()
    result = rounded(model, 4)
    held_out = drawn_set(model, 20, cpu_context("fp64"), "held-out")
    margins = Margins.of(model, None, cpu_context("fp64"))
    alone, shared = (
        Comparison(model, held_out, context, 4, held_out=True, margins=margins)(result).fidelity
        for context in (cpu_context("fp64"), cpu_context("fp64", Group.of()))
    )
    assert alone.value < 100
    close(list(shared), list(alone))


def test_an_estimate_is_the_same_on_any_ranks(ranks):
    ranks.run(check_estimate_on_ranks)

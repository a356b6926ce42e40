"""The synthesis loss, whole, sharded and in micro-batches, against one float64 process."""

import math
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

from deepinv import FeatureStatistics
from deepinv.distributed.group import Group, even_batches
from deepinv.execution.optimizer import ScaledOptimizer
from deepinv.execution.rng import RngKey
from deepinv.models.outputs.classification import Classification
from deepinv.options import PyramidOptions
from deepinv.statistics.batches import RunningGaps
from deepinv.synthesis import image_priors, loss_terms
from deepinv.synthesis.loss import StatisticsTerm, SynthesisLoss
from deepinv.synthesis.pixels import PixelSource, PyramidSource
from deepinv.synthesis.schedule import Schedule
from deepinv.synthesis.stack import Stack
from deepinv.synthesis.views import Jitter, RandomDistortion, Roll
from tests import reference
from tests.commands import cpu_context
from tests.ranks import average
from tests.reference import close, randn

MEAN, STD = randn(2, 1, 1).abs(), randn(2, 1, 1, seed=1).abs() + 0.1


class Twice(nn.Module):
    """Calls its layers twice, and has one that never runs."""

    def __init__(self):
        super().__init__()
        self.body, self.idle = reference.network(), reference.trained(nn.BatchNorm1d(3))

    def forward(self, x):
        return self.body(x) + self.body(x.square())


def expected_losses(model, student, images, labels, kind, history):
    views = images.flip(3)
    measured, gaps = reference.statistics(model, lambda f: f(views), kind)
    if history is not None:
        both = reference.statistics(model, lambda f: (f(views), f(history)), kind)[1]
        boost = (len(views) + len(history)) / len(views)
        gaps = {k: gap.detach() + boost * (gap - gap.detach()) for k, gap in both.items()}
    assert len(measured) == 2
    logits, theirs = model(views), student(views)
    target = logits.gather(1, labels[:, None])[:, 0]
    odds = target - (logits.exp().sum(1) - target.exp()).log()
    kl = (logits.softmax(1) * (logits.log_softmax(1) - theirs.log_softmax(1))).sum(1)
    noise = RngKey(0).at("tangent").normal_on(views.device, slice(0, len(views)), views.shape[1:])
    noise = noise.double()
    direction = noise / noise.flatten(1).norm(dim=1).view(-1, 1, 1, 1)
    slope = reference.jvp(model, views, direction, reference.log_softmax)[1]
    x = (views - MEAN) / STD
    pairs = [(x[..., 1:, :], x[..., :-1, :]), (x[..., 1:], x[..., :-1])]
    pairs += [(x[..., 1:, 1:], x[..., :-1, :-1]), (x[..., 1:, :-1], x[..., :-1, 1:])]
    steps = images.diff(dim=2).abs().mean() + images.diff(dim=3).abs().mean()
    return {
        "statistics": 0.7 * sum(gaps.values()),
        "class": 2 * (1 + (3 - odds).exp()).log().mean(),
        "disagreement": -3
        * (kl.clamp(max=math.log(3)) * (logits.argmax(1) == theirs.argmax(1))).mean(),
        "jvp": 4 * slope.square().sum(1).mean(),
        "mean": 5 * views.mean(),
        "total_variation": 6 * steps * (5 * 6) ** 0.25,
        "image_norm": 7 * (images - 0.45).square().mean(),
        "published_variation": 8 * sum((a - b).norm() for a, b in pairs),
        "published_norm": 9 * x.flatten(1).norm(dim=1).mean(),
    }


def check_objective(count, micro_batch, kind="kl", carried=0, area=1):
    group = Group.of()
    context = cpu_context("fp64", group)
    model, student = Twice().eval().requires_grad_(False), reference.network(2).eval()
    whole, labels = randn(count, 2, 5, 6).requires_grad_(), torch.arange(count) % 3
    history = randn(carried, 2, 5, 6, seed=3) + 1 if carried else None
    expected = expected_losses(reference.primitive(model), student, whole, labels, kind, history)
    (gradient,) = reference.gradients(sum(expected.values()), [whole])

    statistics = FeatureStatistics(model, divergence=kind, carry=float(carried > 0), remember=False)
    if carried:
        with statistics.remembering():
            model(history[group.shard(carried)])
    own = {
        "class": (2, loss_terms.class_targets(3, Classification())),
        "disagreement": (3, loss_terms.kl_disagreement(student)),
        "jvp": (4, loss_terms.jvp_norm(model)),
        "mean": (5, lambda batch: batch.images.mean()),
    }
    free = {
        "total_variation": (6, image_priors.total_variation),
        "image_norm": (7, image_priors.image_norm),
        "published_variation": (8, image_priors.published_total_variation(STD)),
        "published_norm": (9, image_priors.published_image_norm(MEAN, STD)),
    }
    sizes = []
    model.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    images = whole.detach()[group.shard(count)].clone().requires_grad_()
    optimizer = ScaledOptimizer(torch.optim.SGD([images], 1.0), context.precision, group)
    objective = SynthesisLoss(
        model,
        context.precision,
        StatisticsTerm(statistics, 0.7),
        terms=own,
        priors=free,
        micro_batch=micro_batch,
        memory_shares={(5, 6): area},
    )
    rendered = image_priors.Rendered(images, images.flip(3), Stack(range(1), [range(count)], group))
    losses = objective.backward(rendered, labels[group.shard(count)], RngKey(0), optimizer.scaled)
    optimizer.update()
    close({k: average(v) if group.size > 1 else v for k, v in losses.items()}, expected)
    close(whole[group.shard(count)] - images, gradient[group.shard(count)])
    assert max(sizes, default=0) <= (micro_batch or count) / area
    return sizes


def test_a_micro_batch_takes_more_views_of_a_coarse_stage():
    assert max(check_objective(7, 1, area=0.25)) == 4


@pytest.mark.parametrize("micro_batch", [None, 1, 3, 7])
@pytest.mark.parametrize(("kind", "carried"), [("kl", 0), ("l2", 0), ("kl", 11)])
def test_the_loss_and_its_gradient(micro_batch, kind, carried):
    check_objective(7, micro_batch, kind, carried)


@pytest.mark.parametrize("seed", range(12))
def test_any_split_over_ranks_and_micro_batches(ranks, seed):
    draw = random.Random(seed)
    count = [1, 2, 4, 7][seed % 4] + draw.choice([0, 0, 3])
    ranks.run(check_objective, count, [None, 1, 2][seed % 3], "kl", draw.choice([0, 5]))


def check_tally():
    group, model = Group.of(), Twice().eval()
    batches = [randn(count, 2, 5, 6, seed=count) + count for count in (4, 1, 7)]
    running = RunningGaps(model, group)
    for batch in batches:
        with running.record():
            model(batch[group.shard(len(batch))])
    moments, gaps = reference.statistics(model, lambda f: f(torch.cat(batches)))
    close({name: tuple(one) for name, one in running.moments.items()}, moments)
    close(running.gaps, {name: gap.item() for name, gap in gaps.items()})


def test_a_tally_is_the_moments_of_the_whole_set(ranks):
    check_tally()
    ranks.run(check_tally)


def check_overflow():
    context = cpu_context("fp16", Group.of())
    x = torch.ones(2, requires_grad=True)
    optimizer = ScaledOptimizer(torch.optim.SGD([x], 3.0), context.precision, context.group)
    optimizer.step(x.sum() * (math.inf if dist.get_rank() == 1 else 1))
    assert (x.tolist(), optimizer.scaled(torch.ones(())).item()) == ([1, 1], 512)
    optimizer.step(x.sum())
    close(x.detach(), torch.zeros(2), 1e-6)


def test_an_overflow_on_one_rank_skips_the_step_on_all(ranks):
    ranks.run(check_overflow)


@pytest.mark.parametrize("seed", range(12))
def test_any_shape_renders_and_no_image_depends_on_its_shard(seed):
    draw, context = random.Random(seed), cpu_context("fp64")
    size = draw.randint(1, 4), draw.randint(1, 70), draw.randint(1, 70)
    schedule = Schedule(size[1:], [(0.3, 2), (0.6, 1), (1, 1)], draw.randint(1, 20))
    steps = draw.randint(1, 9)
    step_infos = list(schedule.step_infos(steps))
    assert ([info.step for info in step_infos], step_infos[-1].size) == (
        list(range(steps)),
        size[1:],
    )
    half = torch.full((1, 1, 1), 0.5)
    adam = {"lr": 0.1, "final_lr": 0.1, "momentum": 0.5, "weight_decay": 0.0}
    options = PyramidOptions(**adam, start=seed % 2, window=seed % 3)
    pixels = PixelSource(size, context.precision, 0.1, mean=half, std=half)
    whole, shard = (Stack(range(3, 4), [range(9, 14)], ranks) for ranks in (Group(), Group(1, 3)))
    for source, view in (
        (
            PyramidSource(size, context.precision, options),
            RandomDistortion(0.1, True, 0.3, 0.2, 0.3, 0.1),
        ),
        (pixels, Roll(0.2, True)),
        (pixels, Jitter(0.2, True)),
    ):
        for info in step_infos:
            views = []
            for stack in (whole, shard):
                source.start(RngKey(1), stack)
                views.append(view(source.render(stack, info), RngKey(2), stack, info))
            assert views[0].shape == (5, size[0], *info.size)
            close(views[1], views[0][2:4], 1e-6)
        assert source.result().shape == (2, *size)


def test_small_images_have_no_coarse_stage():
    stages = [(0.5, 3), (1, 1)]
    assert Schedule((32, 32), stages, 96).sizes() == [(32, 32)] * 2
    assert Schedule((128, 256), stages, 96).sizes() == [(96, 192), (128, 256)]
    assert Schedule((224, 224), stages, 96).sizes() == [(112, 112), (224, 224)]


@pytest.mark.parametrize(("count", "size"), [(1, 32), (32, 32), (33, 32), (100, 7)])
def test_batches_are_even(count, size):
    spans = even_batches(count, size)
    assert [index for span in spans for index in span] == list(range(count))
    assert size >= max(map(len, spans)) <= min(map(len, spans)) + 1


def test_no_margin_is_cross_entropy():
    logits, labels = randn(5, 4), torch.arange(5) % 4
    values = loss_terms.class_targets(0, Classification())(
        loss_terms.Batch(None, labels, logits, None, None, logits)
    )
    close(values.mean(), F.cross_entropy(logits, labels))

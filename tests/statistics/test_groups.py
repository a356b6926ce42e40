"""Groups that share a pass have the losses of separate recordings."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from deepinv import FeatureStatistics, Moments, record_statistics
from tests import reference as ref
from tests.by_class import CLASSES, DATA, LABELS, RUNS, batch, class_gap, recorder
from tests.layers import frozen
from tests.ranks import Collectives, mine
from tests.reference import close, gradients, network, randn

SIZES, WEIGHTS = [3, 1, 3], torch.tensor([1.0, -2.0, 3.0]).double()


def separate(model, x, kind="kl"):
    return torch.stack([ref.statistics_loss(model, part, kind=kind) for part in x.split(SIZES)])


def separate_by_class(model, x):
    parts = zip(x.split(SIZES), LABELS.split(SIZES), strict=True)
    return torch.stack([class_gap(model, *part) for part in parts])


def check(losses, expected, x):
    close(losses, expected)
    close(gradients(losses @ WEIGHTS, [x]), gradients(expected @ WEIGHTS, [x]))


@pytest.mark.parametrize("kind", ["kl", "l2"])
@pytest.mark.parametrize("run", RUNS)
def test_each_group_has_its_own_loss(run, kind):
    model, x = network().eval(), batch()
    with FeatureStatistics(model, per_sample=True, divergence=kind) as stats:
        RUNS[run](model, x)
    check(stats.group_losses(SIZES), separate(network().eval(), x, kind), x)


@pytest.mark.parametrize("run", ["plain", "frozen", "replicas"])
def test_classes_within_each_group(run):
    model, x = network().eval(), batch()
    with recorder(model) as stats:
        RUNS[run](model, x)
    expected = separate_by_class(network().eval(), x)
    check(stats.group_losses(SIZES, LABELS), expected, x)
    close(sum(stats.layer_losses().values()), expected.mean())
    close(sum(stats.layer_losses(LABELS).values()), expected.mean())


def test_weights_a_callable_mixed_targets_and_samples_of_two_sizes():
    model, small, large = network().eval(), randn(3, 2, 3, 3), randn(4, 2, 4, 5, seed=1)
    targets = record_statistics(model, [(DATA, CLASSES)], layers="1", by_class=True)
    stats = FeatureStatistics(
        model,
        layers=["1", "4"],
        targets=targets,
        layer_weights={"4": 3},
        divergence=lambda found, goal: (
            (found.mean - goal.mean).norm() + (found.var / goal.var).sum()
        ),
    )
    with stats:
        model(small), model(large)
    losses = stats.group_losses([2, 0, 5], LABELS)
    with stats:
        model(small[:2])
    first = stats.loss(LABELS[:2])
    with stats:
        model(small[2:]), model(large)
    close(losses.tolist(), [first.item(), 0.0, stats.loss(LABELS[2:]).item()])


def test_a_group_that_overflows_leaves_the_others_alone():
    model, x = network().eval(), batch().detach()
    x[3] = torch.nan
    with FeatureStatistics(model, per_sample=True) as stats:
        model(x)
    close(stats.group_losses(SIZES)[::2], separate(model, x)[::2])


def test_layer_losses_follow_the_latest_loss():
    model, x = network().eval(), batch()
    each = [ref.statistics(model, lambda f, part=part: f(part))[1] for part in x.split(SIZES)]
    with FeatureStatistics(model, per_sample=True) as stats:
        model(x)
    stats.group_losses(SIZES)
    close(stats.layer_losses(), {name: sum(one[name] for one in each) / 3 for name in each[0]})
    stats.loss()
    close(stats.layer_losses(), ref.statistics(model, lambda f: f(x))[1])


@pytest.mark.parametrize(
    ("options", "sizes", "message"),
    [
        ({"per_sample": False}, SIZES, "per_sample=True"),
        ({"carry": 0.5}, SIZES, "carry=0"),
        ({}, [3, 3], "there are 6 samples"),
        ({}, [8, -1], "sizes must"),
        ({"layers": "0"}, SIZES, "no target"),
    ],
)
def test_bad_groups(options, sizes, message):
    model = network().eval()
    with FeatureStatistics(model, **{"per_sample": True} | options) as stats:
        model(batch())
    with pytest.raises((ValueError, RuntimeError), match=message):
        stats.group_losses(sizes)


class Counting(TorchDispatchMode):
    calls = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls += 1
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("by_class", [False, True])
def test_more_groups_take_no_more_operators(by_class):
    model = frozen(network())
    stats, calls = recorder(model), []
    for groups in (2, 2, 9):
        x, labels = randn(4 * groups, 2, 3, 3).requires_grad_(), torch.arange(4 * groups) % 3
        with Counting() as counting:
            with stats:
                model(x)
            stats.group_losses([4] * groups, labels if by_class else None).sum().backward()
        calls.append(counting.calls)
    assert calls[0] > calls[1] == calls[2]  # the first step also makes the tables


def test_targets_may_change_between_recordings_and_before_a_layers_call():
    model, x = network().eval(), batch()
    given = Moments(1, model[1].running_mean.clone(), model[1].running_var.clone())
    stats = FeatureStatistics(model, targets={"1": given})
    for _ in range(2):
        given.mean.add_(0.5), model[1].running_mean.add_(0.5), model[4].running_var.data.mul_(2)
        with stats:
            middle = model[:2](x)
            model[4].running_mean.add_(1)
            model[2:](middle)
            expected = ref.statistics_loss(network_like(model), x)
            kept = model[4].running_mean.clone()
            model[4].running_mean.zero_()
        close(stats.loss(), expected)
        model[4].running_mean.copy_(kept)


def network_like(model):
    twin = network().eval()
    twin.load_state_dict(model.state_dict())
    return twin


def check_on_a_gpu(gpus):
    model, x = frozen(network()), batch()
    expected = separate(model, x), separate_by_class(model, x)
    recorders = FeatureStatistics(model, per_sample=True), recorder(model)
    model.cuda()
    for stats, labels, truth in zip(recorders, (None, LABELS), expected, strict=True):
        for _ in range(2):
            on_gpu, weights = x.detach().cuda().requires_grad_(), WEIGHTS.cuda()
            gpus.waits.clear()
            with stats:
                model(on_gpu)
            losses = stats.group_losses(SIZES, labels)
            (losses @ weights).backward()
        assert not gpus.waits
        close(losses.cpu(), truth)
        close(on_gpu.grad.cpu(), gradients(truth @ WEIGHTS, [x])[0])
        stats.close()


@pytest.mark.slow
def test_on_a_gpu_nothing_waits(pretend):
    pretend.on_gpus(check_on_a_gpu)


def check_ranks():
    model, x = nn.Sequential(network(), nn.ReLU()).eval(), batch()
    expected, sizes = separate(model, x), [[3, 1], [], [3]][torch.distributed.get_rank()]
    for sync in (False, True):
        stats = FeatureStatistics(model, layers=["0.1", "0.4"], per_sample=True, sync=sync)
        with Collectives() as collectives:
            with stats:
                model(mine(x, (4, 0, 3)))
            losses = stats.group_losses(sizes)
            losses.sum().backward()
            if not sync:
                stats.layer_losses()
        assert not collectives.count
        close(losses, mine(expected, (2, 0, 1)))
    close(sum(stats.layer_losses().values()), expected.mean())


def test_ranks_take_whole_groups_with_no_collective(ranks):
    ranks.run(check_ranks)

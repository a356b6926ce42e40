"""Statistics and jvps on replicas that race on threads."""

import random
import threading
import time

import pytest
import torch
from torch import nn

import deepinv
from deepinv import FeatureStatistics
from scripts import selfcheck
from tests import reference as ref
from tests.layers import Owner
from tests.reference import close, gradients, network, randn
from tests.threads import Meet, ThreadedParallel, race, replicate


def meeting(count):
    """A network whose replicas all finish their layers before any returns."""
    return nn.Sequential(network(), Meet(threading.Barrier(count))).eval()


@pytest.mark.parametrize("name", selfcheck.CHECKS)
def test_what_the_selfcheck_asks_of_data_parallel(name):
    x, v, check = randn(5, 3, 6, 6), randn(5, 3, 6, 6, seed=1), selfcheck.CHECKS[name]
    plain, inner = (selfcheck.network(x.device).eval() for _ in range(2))
    close(*(selfcheck.outcome(check, f, x, v, False) for f in (ThreadedParallel(inner, 2), plain)))


def test_the_usual_hook_reads_another_replica_and_ours_does_not():
    class UsualHook:
        def __call__(self, layer, args):
            _, mean, var = ref.moments(args[0])
            self.r_feature = ref.divergence(
                "kl", mean, var, layer.running_mean, layer.running_var, layer.eps
            )

    model, usual = meeting(2), UsualHook()
    model[0][1].register_forward_pre_hook(usual)
    stats = FeatureStatistics(model, layer_weights={"0.4": 0})
    shards = [randn(3, 2, 4, 4), 5 * randn(3, 2, 4, 4)]
    truth = [ref.statistics(network().eval(), lambda f, x=x: f(x))[1]["1"] for x in shards]

    def run(replica, x):
        with stats:
            replica(x)
        return usual.r_feature, stats.loss()

    results = race(*(lambda x=x: run(replicate(model), x) for x in shards))
    theirs, ours = zip(*results, strict=True)
    close(ours, truth)
    assert theirs[0] is theirs[1]
    assert sum(bool(torch.isclose(a, b)) for a, b in zip(theirs, truth, strict=True)) == 1


def test_eight_replicas_read_their_own_loss_for_fifty_steps():
    delays = random.Random(0)
    body = meeting(8)
    body.register_forward_hook(lambda *_: time.sleep(delays.random() / 500))
    model, plain = ThreadedParallel(Owner(body), 8), network().eval()
    for step in range(50):
        x = randn(16, 2, 3, 3, seed=step).requires_grad_()
        losses = model(x)[1]
        expected = torch.stack([ref.statistics_loss(plain, shard) for shard in x.chunk(8)])
        close(losses, expected)
        weights = randn(8, seed=step)
        close(gradients(losses @ weights, [x]), gradients(expected @ weights, [x]))


@pytest.mark.parametrize("scope", ["global", "replica"])
def test_a_batch_of_seven_over_two_replicas(scope):
    model, plain = ThreadedParallel(meeting(2), 2), network().eval()
    x = randn(7, 2, 3, 3).requires_grad_()
    with FeatureStatistics(model, scope=scope) as stats:
        model(x)
    own = [ref.statistics_loss(plain, shard) for shard in x.chunk(2)]
    expected = ref.statistics_loss(plain, x) if scope == "global" else (4 * own[0] + 3 * own[1]) / 7
    close(stats.loss(), expected)
    close(list(stats.moments().values()), list(ref.statistics(plain, lambda f: f(x))[0].values()))
    close(sorted(stats.replica_losses().values()), sorted(own))
    assert [key.device.type for key in stats.replica_losses()] == ["cpu", "cpu"]
    close(
        gradients(stats.loss(), [x, *model.parameters()]),
        gradients(expected, [x, *plain.parameters()]),
    )


@pytest.mark.parametrize("threads", ["none", "fresh"])
def test_a_replica_is_known_on_any_thread(threads):
    model, x = network().eval(), randn(8, 2, 3, 3)
    replicas = [replicate(model), replicate(model)]
    with FeatureStatistics(model) as stats:
        for replica, shard in zip(replicas * 2, x.chunk(4), strict=True):
            replica(shard) if threads == "none" else race(lambda f=replica, x=shard: f(x))
    expected = [ref.statistics_loss(model, *x.chunk(4)[start::2]) for start in (0, 1)]
    close(list(stats.replica_losses().values()), expected)


def test_a_replica_does_not_adopt_its_sibling():
    model, x = network().eval(), randn(4, 2, 3, 3)
    stats, barrier = FeatureStatistics(model), threading.Barrier(2, timeout=60)

    def inside():
        with stats:
            barrier.wait()
            replicate(model)(x)
            barrier.wait()
        return stats.loss()

    def outside():
        barrier.wait()
        replicate(model)(3 * x)
        barrier.wait()

    close(race(inside, outside)[0], ref.statistics_loss(model, x))


def test_a_thread_that_two_recordings_could_adopt_is_an_error():
    model = network().eval()
    stats, barrier = FeatureStatistics(model), threading.Barrier(2, timeout=60)

    def record():
        with stats:
            barrier.wait()
            race(lambda: model(randn(2, 2, 3, 3)))
            barrier.wait()
        with pytest.raises(RuntimeError, match="no owner"):
            stats.loss()

    race(record, record)


@pytest.mark.parametrize("space", ["input", "parameters"])
def test_jvp_and_penalty_through_racing_replicas(space):
    model, plain = ThreadedParallel(meeting(3), 3), ref.primitive(network().eval())
    sizes = []
    model.module[0].register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    x, tangent = randn(7, 2, 3, 3), randn(7, 2, 3, 3, seed=1)
    if space == "parameters":
        tangent = [randn(*weight.shape) for weight in plain.parameters()]
    close(deepinv.jvp(model, x, tangent), ref.jvp(plain, x, tangent))
    assert sorted(sizes) == [1, 3, 3]
    penalty, expected = deepinv.jvp_penalty(model, x, tangent), ref.penalty(plain, x, tangent)
    close(penalty, expected)
    close(gradients(penalty, model.parameters()), gradients(expected, plain.parameters()))


@pytest.mark.parametrize("space", ["input", "parameters"])
@pytest.mark.parametrize("copies", [False, True])
def test_a_jvp_outlives_the_one_that_opened_the_level(space, copies):
    model, x = network().eval(), randn(3, 2, 3, 3)
    tangents = [randn(3, 2, 3, 3, seed=seed) for seed in (1, 2)]
    if space == "parameters":
        tangents = [[randn(*w.shape, seed=seed) for w in model.parameters()] for seed in (1, 2)]
    first_in, second_in, first_out = (threading.Event() for _ in range(3))

    def run(tangent, signal, awaited):
        def transform(f, x):
            output = f(x)
            signal.set()
            assert awaited.wait(60)
            return output

        return deepinv.jvp(replicate(model) if copies else model, x, tangent, transform=transform)

    def first():
        result = run(tangents[0], first_in, second_in)
        first_out.set()
        return result

    def second():
        assert first_in.wait(60)
        return run(tangents[1], second_in, first_out)

    close(race(first, second), [ref.jvp(ref.primitive(model), x, one) for one in tangents])
    assert torch.autograd.forward_ad._current_level == -1

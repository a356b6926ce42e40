"""Real processes against one process in float64. Each check runs on every rank."""

import copy
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import deepinv
from deepinv import FeatureStatistics, convert_sync_batchnorm
from deepinv.distributed.collectives import gather, gather_shards
from deepinv.distributed.group import Group
from tests import kinds
from tests import reference as ref
from tests.commands import no_exports
from tests.ranks import Collectives, average, mine, subgroups
from tests.reference import close, gradients, network, randn, trained

_draw = random.Random(0)
SHARDS = [(5, 1, 0), (0, 0, 4), (4, 3)]
SHARDS += [(_draw.randint(0, 4), _draw.randint(2, 5), _draw.randint(0, 4)) for _ in range(3)]


def batch(sizes, seed=0):
    return randn(sum(sizes), 2, 3, 4, seed=seed)


def grads(model):
    return [weight.grad for weight in model.parameters()]


def grads_or_zeros(model):
    return [torch.zeros_like(w) if w.grad is None else w.grad for w in model.parameters()]


def check_statistics(sizes, scope, kind):
    group, model, whole = subgroups[len(sizes)], network().eval(), batch(sizes).requires_grad_()
    parts = [whole] if scope == "global" else [part for part in whole.split(sizes) if len(part)]
    expected = sum(len(x) * ref.statistics_loss(model, x, kind=kind) for x in parts) / len(whole)
    moments = ref.statistics(model, lambda f: f(whole))[0]
    x = mine(whole, sizes).detach().requires_grad_()
    with FeatureStatistics(model, scope=scope, divergence=kind, process_group=group) as stats:
        model(x)
    with Collectives() as forward:
        close(stats.loss(), expected)
        close(stats.moments(), moments)
        close(sum(stats.layer_losses().values()), expected)
    with Collectives() as backward:
        actual = gradients(stats.loss(), [x, *model.parameters()])
    assert (forward.count, backward.count) == (1, 1)
    wanted = gradients(expected, [whole, *model.parameters()])
    close(actual[0], len(sizes) * mine(wanted[0], sizes))
    close([average(one, group) for one in actual[1:]], wanted[1:])


@pytest.mark.parametrize("sizes", SHARDS)
@pytest.mark.parametrize("scope", ["global", "replica"])
@pytest.mark.parametrize("kind", ["kl", "l2"])
def test_statistics(ranks, sizes, scope, kind):
    ranks.run(check_statistics, sizes, scope, kind, size=len(sizes))


def check_large_mean():
    layer, whole = nn.BatchNorm1d(2).double(), 1000 + 0.01 * randn(9, 2)
    x = mine(whole, (6, 3, 0))
    with FeatureStatistics(trained(layer).eval()) as stats:
        layer(x)
    assert ref.relative_error(stats.moments()[""].var, ref.moments(whole)[2]) < 1e-9
    expected = ref.primitive(layer.train())(whole)
    close(convert_sync_batchnorm(layer)(x), mine(expected, (6, 3, 0)))


def test_a_large_mean_does_not_cancel(ranks):
    ranks.run(check_large_mean)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.branch, self.auxiliary = (
            nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)) for _ in range(3)
        )

    def forward(self, x, branch):
        return self.branch(self.stem(x)) if branch else self.stem(x)


def squared(measured, target):
    return (measured.mean - target.mean).square().sum() + measured.var.sum()


def check_skipped_branch(divergence):
    model, shards = trained(Branching()).eval(), randn(9, 3).split(3)
    moments, losses = ref.statistics(model, lambda f: (f(shards[0], True), f(shards[1], False)))
    if callable(divergence):
        goals = {k: deepinv.Moments(0, model.get_submodule(k).running_mean, None) for k in moments}
        losses = {k: squared(deepinv.Moments(*one), goals[k]) for k, one in moments.items()}
    rank = dist.get_rank()
    with FeatureStatistics(model, divergence=divergence) as stats:
        if rank < 2:  # the last rank does not run the model at all
            model(shards[rank], rank == 0)
    close(stats.moments(), moments)
    close(stats.layer_losses(), losses)
    stats.loss().backward()
    actual = grads_or_zeros(model)
    close([average(one) for one in actual], gradients(sum(losses.values()), model.parameters()))


@pytest.mark.parametrize("divergence", ["kl", squared])
def test_a_branch_that_one_rank_skips(ranks, divergence):
    ranks.run(check_skipped_branch, divergence)


def check_local():
    model, x = network(), randn(3, 2, 3, 3, seed=dist.get_rank())
    twin = ref.primitive(model)
    ddp = DDP(convert_sync_batchnorm(model))
    with Collectives() as collectives:
        with FeatureStatistics(model, sync=False) as stats:
            penalty = deepinv.jvp_penalty(ddp, x, x.cos(), sync=False)
        close(stats.loss(), ref.statistics_loss(twin, x))
        close(penalty, ref.penalty(twin, x, x.cos()))
        (penalty + stats.loss()).backward()
    assert collectives.count == 0


def test_sync_false_keeps_to_one_process(ranks):
    ranks.run(check_local)


def check_jvp(sizes, space, convert):
    group, twin = subgroups[len(sizes)], ref.primitive(network())
    model, whole = convert(network(), group), batch(sizes)
    tangent = batch(sizes, seed=1)
    local = mine(tangent, sizes)
    if space == "parameters":
        tangent = local = [randn(*weight.shape) for weight in model.parameters()]
    expected = ref.jvp(twin, whole, tangent, ref.log_softmax)
    with Collectives() as collectives:
        actual = deepinv.jvp(
            model, mine(whole, sizes), local, transform=lambda f, x: f(x).log_softmax(1)
        )
    assert collectives.count == 2  # one for each layer
    close(actual, [mine(one, sizes) for one in expected])
    close(model.state_dict(), twin.state_dict())
    found = gradients(actual[1].sin().sum() * len(sizes), model.parameters())
    wanted = gradients(expected[1].sin().sum(), twin.parameters())
    close([average(one, group) for one in found], wanted)


@pytest.mark.parametrize("sizes", SHARDS)
@pytest.mark.parametrize("space", ["input", "parameters"])
@pytest.mark.parametrize(
    "convert",
    [convert_sync_batchnorm, nn.SyncBatchNorm.convert_sync_batchnorm],
    ids=["ours", "stock"],
)
def test_jvp(ranks, sizes, space, convert):
    ranks.run(check_jvp, sizes, space, convert, size=len(sizes))


def check_other_routes(sizes):
    group, twin = subgroups[len(sizes)], ref.primitive(network())
    model, whole = convert_sync_batchnorm(network(), group), batch(sizes)
    x, direction = mine(whole, sizes), [randn(*weight.shape) for weight in model.parameters()]
    expected = ref.jvp(twin, whole, direction, ref.log_softmax)[1]
    trick = ref.jvp(model, x, direction, ref.log_softmax)[1]
    close(trick, mine(expected, sizes))
    if all(sizes):  # PyTorch cuts the third derivative's graph at an empty convolution
        found = gradients(trick.square().sum() * len(sizes), model.parameters())
        wanted = gradients(expected.square().sum(), twin.parameters())
        close([average(one, group) for one in found], wanted)
    slope = torch.func.jvp(model, (x,), (x.cos(),))[1]
    close(slope, mine(ref.jvp(twin, whole, whole.cos())[1], sizes))

    def input_gradient(f, x):
        return torch.func.grad(lambda z: f(z).sin().sum())(x)

    def by_autograd(f, x):
        return torch.autograd.grad(f(x).sin().sum(), x, create_graph=True)[0]

    curvature = deepinv.jvp(model, x, x.cos(), transform=input_gradient)[1]
    close(curvature, mine(ref.jvp(twin, whole, whole.cos(), by_autograd)[1], sizes))


@pytest.mark.parametrize("sizes", SHARDS[:3])
def test_double_backward_and_torch_func(ranks, sizes):
    ranks.run(check_other_routes, sizes, size=len(sizes))


def check_training(terms, find_unused):
    sizes, twin, teacher = (5, 1, 0), ref.primitive(network()), network(seed=1).eval()
    model = DDP(convert_sync_batchnorm(network()), find_unused_parameters=find_unused)
    stats = FeatureStatistics(model.module if find_unused else model)
    optimisers = [torch.optim.SGD(one.parameters(), lr=0.05) for one in (model, twin)]
    for step in range(3):
        whole, tangent = batch(sizes, step), batch(sizes, step + 10)
        x, v, loss, expected = mine(whole, sizes), mine(tangent, sizes), 0, 0
        for term in terms:
            if term == "task":
                loss += model(x).square().sum() * 3 / 6
                expected += twin(whole).square().sum() / 6
            elif term == "statistics":
                with stats:
                    model(x)
                loss += stats.loss()
                expected += ref.statistics_loss(twin, whole)
            else:
                guide = teacher if term == "match" else None
                loss += deepinv.jvp_penalty(model, x, v, teacher=guide)
                expected += ref.penalty(twin, whole, tangent, guide)
        close(average(loss), expected)
        loss.backward()
        for weight, grad in zip(
            twin.parameters(), gradients(expected, twin.parameters()), strict=True
        ):
            weight.grad = grad
        close(grads_or_zeros(model), grads(twin))
        for inner in optimisers:
            inner.step()
            inner.zero_grad()
    close(model.module.state_dict(), twin.state_dict())
    assert grads(teacher) == [None] * len(grads(teacher))


@pytest.mark.parametrize("find_unused", [False, True])
@pytest.mark.parametrize(
    "terms", ["norm", "match", "statistics", "task+norm", "norm+task", "statistics+match"]
)
def test_three_steps_under_ddp(ranks, terms, find_unused):
    ranks.run(check_training, terms.split("+"), find_unused)


def check_own_group(convert, wrapped, given):
    """The third rank is a group by itself, with other data."""
    groups = [subgroups[2], dist.new_group([2])]
    is_pair = dist.get_rank() < 2
    group, whole = groups[not is_pair], batch([6], seed=int(is_pair))
    x, model = mine(whole, (5, 1, 0)) if is_pair else whole, network().train(convert is not None)
    twin, inner = ref.primitive(model), convert(model, group) if convert else model
    if wrapped:
        model = DDP(inner, process_group=group)
    with FeatureStatistics(model if given == "wrapper" else inner) as stats:
        penalty = deepinv.jvp_penalty(model, x, x.cos())
    expected = ref.statistics_loss(twin, whole) + ref.penalty(twin, whole, whole.cos())
    close(average(loss := stats.loss() + penalty, group), expected)
    loss.backward()
    found = [one if wrapped else average(one, group) for one in grads_or_zeros(inner)]
    close(found, gradients(expected, twin.parameters()))
    twin.load_state_dict(inner.state_dict())
    kernel, vector = ref.ntk(twin.eval(), whole[:2]), randn(2, 3)
    close(deepinv.ntk(model.eval(), whole[:2]), kernel)
    product = deepinv.ntk_vector_product(model, whole[:2], vector)
    close(product, torch.einsum("nmab,mb->na", kernel, vector))


@pytest.mark.parametrize(
    ("convert", "wrapped", "given"),
    [
        (convert_sync_batchnorm, True, "wrapper"),
        (convert_sync_batchnorm, False, "module"),
        (nn.SyncBatchNorm.convert_sync_batchnorm, False, "module"),
        (None, True, "wrapper"),
        (None, True, "module"),
    ],
)
def test_a_model_on_a_subgroup_brings_its_group(ranks, convert, wrapped, given):
    ranks.run(check_own_group, convert, wrapped, given)


def check_job_on_own_group():
    model = DDP(convert_sync_batchnorm(kinds.build(), subgroups[2]), process_group=subgroups[2])
    options = {"images": torch.rand(4, 3, 8, 12), "steps": 1, "batch_size": 4, "eval_holdout": 0}
    with no_exports():
        result = deepinv.distill(model, kinds.build(width=2), **kinds.FED, **options)
    assert result.summary["world_size"] == 2


def test_a_job_keeps_to_its_models_group(ranks):
    ranks.run(check_job_on_own_group, size=2)


def check_unused_head():
    class Headed(Branching):
        def forward(self, x):
            return self.stem(x).tanh()

    plain, whole = trained(Headed()), randn(6, 3)
    model = DDP(convert_sync_batchnorm(copy.deepcopy(plain)), find_unused_parameters=True)
    twin, x = ref.primitive(plain), mine(whole, (5, 1, 0))
    deepinv.jvp(model, x, x.cos())[1].square().sum().mul(3 / 6).backward()
    expected = gradients(ref.penalty(twin, whole, whole.cos()), twin.stem.parameters())
    close(grads(model.module.stem), expected)
    assert grads(model.module.auxiliary) == [None] * 4


def test_an_unused_head_keeps_no_gradient(ranks):
    ranks.run(check_unused_head)


def check_running_statistics(kind, momentum):
    stock = trained(kind(2, momentum=momentum))
    layer = convert_sync_batchnorm(copy.deepcopy(stock))
    for sizes in [(5, 1, 0), (0, 2, 2)]:
        close(layer(mine(batch(sizes), sizes)), mine(stock(batch(sizes)), sizes))
        close(layer.state_dict(), stock.state_dict())
    layer(batch([0]).requires_grad_()).sum().backward()
    close(layer.state_dict(), stock.state_dict())
    assert not layer.weight.grad.any()


class Shifted(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x).relu() + 1


@pytest.mark.parametrize("momentum", [0.3, None])
@pytest.mark.parametrize("kind", [nn.BatchNorm2d, Shifted])
def test_running_statistics(ranks, kind, momentum):
    ranks.run(check_running_statistics, kind, momentum)


class StockSubclass(nn.SyncBatchNorm):
    def forward(self, x):
        return super().forward(x).tanh()


def check_stock_subclass():
    model, whole = trained(StockSubclass(2)), batch([6])
    expected = ref.jvp(ref.primitive(model), whole, whole.cos(), lambda f, x: f(x).tanh())
    x = mine(whole, (5, 1, 0))
    close(deepinv.jvp(model, x, x.cos()), [mine(one, (5, 1, 0)) for one in expected])
    assert type(model) is StockSubclass


def test_a_subclass_of_the_stock_synchronized_layer(ranks):
    ranks.run(check_stock_subclass)


def check_collectives():
    group = Group.of()
    for total in range(8):
        whole = randn(total, 2)
        close(gather_shards(whole[group.shard(total)], total, group), whole)

    def mix(x):
        return gather(x.sin(), group).prod(0)

    whole = randn(3, 4, 2).requires_grad_()
    x = whole[group.rank].detach()
    close(torch.func.vmap(mix, in_dims=1, out_dims=1)(x), whole.sin().prod(0))
    expected = 3 * gradients(whole.sin().prod(0).sum(), [whole])[0][group.rank]
    close(torch.func.vmap(torch.func.grad(lambda row: mix(row).sum()))(x), expected)


def test_collectives(ranks):
    ranks.run(check_collectives)

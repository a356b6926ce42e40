"""Per-class and per-sample statistics, carry and micro-batches, against one float64 process."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

from deepinv import FeatureStatistics, record_statistics
from deepinv.statistics import reduction
from deepinv.synthesis.compiled import CompiledTeacher
from tests import reference as ref
from tests.by_class import (
    CLASSES,
    DATA,
    LABELS,
    RUNS,
    WHERE,
    batch,
    class_gap,
    gap,
    moments,
    racing,
    recorder,
)
from tests.layers import frozen
from tests.ranks import Collectives, average, mine
from tests.reference import close, gradients, network, randn, trained


@pytest.mark.parametrize("where", WHERE)
@pytest.mark.parametrize("run", RUNS)
def test_each_class_against_its_own_target(run, where):
    model, x = network().eval(), batch()
    with recorder(model, where) as stats:
        RUNS[run](model, x)
    for loss, expected in (
        (stats.loss(), gap(model, x, DATA)),
        (stats.loss(labels=LABELS), class_gap(model, x)),
    ):
        close(loss, expected)
        close(torch.autograd.grad(loss, x, retain_graph=True), gradients(expected, [x]))
    if run != "twice":
        rows = next(iter(stats.sample_moments().values()))
        close(rows, (9, model[0](x).mean((2, 3)), model[0](x).var((2, 3), correction=0)))


def test_second_derivatives_and_a_callable():
    model, x = frozen(network()), randn(3, 2, 2, 2).requires_grad_()
    stats = recorder(model, divergence=lambda a, b: ref.divergence("kl", *a[1:], *b[1:], 1e-5))

    def loss(x):
        with stats:
            model(x)
        return stats.loss([0, 1, 0])

    close(loss(x), class_gap(model, x, torch.tensor([0, 1, 0])))
    assert torch.autograd.gradgradcheck(loss, x, fast_mode=True)
    assert torch.autograd.gradcheck(loss, x, check_forward_ad=True, fast_mode=True)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("dtype", "offset", "tolerance"),
    [(torch.float64, 0, 1e-9), (torch.float32, 1000, 1e-3), (torch.bfloat16, 0, 1e-2)],
)
def test_large_samples(layout, dtype, offset, tolerance):
    x = (randn(3, 8, 64, 64) + offset).to(dtype).contiguous(memory_format=layout).requires_grad_()
    with FeatureStatistics(layer := nn.Identity(), layers="", per_sample=True) as stats:
        layer(x)
    expected = torch.var_mean(x.double(), (2, 3), correction=0)[::-1]
    found = stats.sample_moments()[""][1:]
    pulled = [gradients((mean.sin() + var**2).sum(), [x])[0] for mean, var in (found, expected)]
    for pair in (*zip(found, expected, strict=True), pulled):
        assert ref.relative_error(pair[0], pair[1].double()) < tolerance


def test_running_statistics_beside_class_targets_match_the_whole_batch():
    model, x = network().eval(), batch()
    targets = record_statistics(model, [(DATA, CLASSES)], layers="1", by_class=True)
    with FeatureStatistics(model, targets=targets, layers=["1", "4"]) as stats:
        model(x)
    close(stats.layer_losses(LABELS)["4"], ref.statistics(model, lambda f: f(x))[1]["4"])


def test_bad_labels():
    model = network().eval()
    with recorder(model) as stats, FeatureStatistics(model) as plain:
        model(batch())
    for call, message in (
        (lambda: stats.loss(LABELS[:5]), r"5 samples or labels.*\[7\] rows"),
        (lambda: stats.loss(LABELS + 7), "no class 6"),
        (lambda: plain.loss(LABELS), "by_class=True"),
        (plain.sample_moments, "per_sample=True"),
    ):
        with pytest.raises((ValueError, RuntimeError), match=message):
            call()


def step(stats, model, x, labels, size):
    """The loss, after its backward pass."""
    if size is None:
        with stats:
            model(x)
        (loss := stats.loss(labels)).backward()
        return loss.detach()
    parts = stats.micro_batches(
        model, x.split(size), labels if labels is None else labels.split(size)
    )
    shares = [share for _, share in parts]
    sum(shares).backward()
    close(sum(shares), parts.loss)
    return parts.loss


def check_steps(sizes, by_class, size, carry, wrap=lambda model: model):
    model, twin, past = network().eval(), network().eval(), None
    stats, run = recorder(model, "convolutions", carry=carry), wrap(model)
    for seed in range(2):
        whole = batch(seed)
        expected = class_gap(twin, whole, past=past) if by_class else gap(twin, whole, DATA, past)
        x, labels = (mine(one, sizes) if sizes else one for one in (whole, LABELS))
        x = x.detach().requires_grad_()
        close(step(stats, run, x, labels if by_class else None, size), expected)
        wanted = gradients(expected, [whole, twin[0].weight])
        close(x.grad, mine(wanted[0], sizes) * len(sizes) if sizes else wanted[0])
        if past is None:  # the reference would also differentiate the past
            close(average(model[0].weight.grad) if sizes else model[0].weight.grad, wanted[1])
        past = whole if carry else None
        state = stats.state_dict()
        stats.close()
        (stats := recorder(model, "convolutions", carry=carry)).load_state_dict(state)
        model.zero_grad()


@pytest.mark.parametrize("wrap", [lambda model: model, racing], ids=["plain", "replicas"])
@pytest.mark.parametrize("carry", [0, 0.9])
@pytest.mark.parametrize("size", [None, 3])
@pytest.mark.parametrize("by_class", [False, True])
def test_carry_and_micro_batches(by_class, size, carry, wrap):
    check_steps(None, by_class, size, carry, wrap)


@pytest.mark.parametrize(("size", "carry"), [(None, 0.9), (2, 0), (2, 1)])
@pytest.mark.parametrize("by_class", [False, True])
def test_carry_and_micro_batches_on_ranks(ranks, by_class, size, carry):
    ranks.run(check_steps, (5, 2, 0), by_class, size, carry)


def test_earlier_batches_weigh_at_most_the_carry():
    layer = trained(nn.BatchNorm1d(1)).eval()
    for remember in (True, False):
        stats = FeatureStatistics(layer, carry=0.75, remember=remember)
        for value in (0, 0, 0, 0, 0, 0, 0, 8):
            with stats if remember else stats.remembering():
                layer(torch.full((4, 1), value, dtype=torch.float64))
            with stats:
                layer(torch.full((4, 1), value if remember else 99, dtype=torch.float64))
            stats.loss(), stats.loss()
        close(stats.state_dict()["all"][""], [32, torch.tensor([2.0]), torch.tensor([12.0])])


def test_a_batch_that_overflows_is_not_carried():
    model, x = network().eval(), batch()
    stats = FeatureStatistics(model, carry=0.9)
    assert step(stats, model, batch() * torch.inf, None, None).isnan()
    close(step(stats, model, x, None, None), ref.statistics_loss(model, x))


@pytest.mark.slow
def test_a_compiled_teacher(monkeypatch):
    stock = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **_: stock(f, fullgraph=True, backend="eager"))
    model, x = frozen(network()), batch()
    with recorder(model, "convolutions") as stats:
        (teacher := CompiledTeacher(model, stats, cuda_graphs=False))(x)
    assert not teacher.failed
    close(*(gradients(loss, [x]) for loss in (stats.loss(LABELS), class_gap(model, x))))


def test_micro_batches_repeat_the_models_draws_and_refuse_train_mode():
    model, x = nn.Sequential(nn.Dropout(), network().eval()), batch()
    torch.manual_seed(0)
    expected = ref.statistics_loss(model, *x.split(3))
    torch.manual_seed(0)
    close(step(FeatureStatistics(model), model, x, None, 3), expected)
    close(x.grad, gradients(expected, [x])[0])
    with pytest.raises(ValueError, match="train mode"):
        FeatureStatistics(model.train()).micro_batches(model, [x])


def check_classes(sizes, small_message):
    model, twin, whole = DDP(network().eval()), network().eval(), batch()
    own = [mine(one, (0, 11, 5)) for one in (DATA, CLASSES)]
    loader = list(zip(*(one.split(3) for one in own), strict=True))[: len(own[0])]
    targets = record_statistics(model, loader, by_class=True, **WHERE["convolutions"])
    close([one[1:] for one in targets.values()], moments(twin, DATA))
    close([one[1:] for one in targets.classes[3].values()], moments(twin, DATA[3::4]))
    x, expected = mine(whole, sizes).detach().requires_grad_(), class_gap(twin, whole)
    with FeatureStatistics(model, targets=targets) as stats:
        model(x)
    with mock.patch.object(reduction, "_SMALL_MESSAGE", small_message), Collectives() as forward:
        close(loss := stats.loss(labels=mine(LABELS, sizes)), expected)
        close(stats.loss(), gap(twin, whole, DATA))
    assert forward.count == (1 if small_message else 2)
    loss.backward()
    wanted = gradients(expected, [whole, twin[0].weight])
    close([x.grad, model.module[0].weight.grad], [3 * mine(wanted[0], sizes), wanted[1]])

    with FeatureStatistics(twin, layers="2", sync=True) as stats:  # only a call tells its width
        if dist.get_rank() == 1:
            twin(whole)
    close(stats.moments()["2"], ref.moments(twin[:2](whole)))


@pytest.mark.parametrize(("sizes", "small_message"), [((4, 3, 0), 2**19), ((0, 1, 6), 0)])
def test_classes_that_some_ranks_lack(ranks, sizes, small_message):
    ranks.run(check_classes, sizes, small_message)

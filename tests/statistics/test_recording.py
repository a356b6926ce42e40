"""The life of a recording, and its meeting with other features of PyTorch."""

import contextlib
import copy
import gc
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import deepinv
from deepinv import FeatureStatistics
from tests import reference as ref
from tests.layers import Frozen, Owner, reloaded
from tests.reference import close, gradients, network, randn, trained


def hooks(model):
    return sum(len(module._forward_pre_hooks) for module in model.modules())


def batch(seed=0):
    return randn(5, 2, 4, 4, seed=seed).requires_grad_()


def check(loss, x, model=None):
    expected = ref.statistics_loss(model or network().eval(), x)
    close(loss, expected)
    x.grad = None
    loss.backward()
    close(x.grad, gradients(expected, [x])[0])


def test_nothing_stays_behind():
    model, activations = network().eval(), []
    model[0].register_forward_hook(lambda *call: activations.append(weakref.ref(call[2])))
    stats = FeatureStatistics(model)
    assert hooks(model) == 0
    gc.disable()
    try:
        for step in range(100):
            with contextlib.suppress(ZeroDivisionError):
                with stats:
                    model(batch(step))
                    _ = 1 / (step - 50)
                if step % 2:
                    stats.loss().backward()
            assert all(one() is None for one in activations[:-1])
    finally:
        gc.enable()
    assert hooks(model) == 2
    stats.close()
    assert hooks(model) == 0


def test_backward_frees_the_activations():
    model, storages = network().eval(), []
    keep = torch.multiprocessing.reductions.StorageWeakRef
    model[0].register_forward_hook(lambda *call: storages.append(keep(call[2].untyped_storage())))
    with FeatureStatistics(model) as stats:
        model(batch())
    assert not storages[0].expired()
    stats.loss().backward()
    assert storages[0].expired()
    assert set(stats.layer_losses()) == {"1", "4"}


def test_a_failed_recording_cannot_be_read():
    model = network()
    with contextlib.suppress(KeyError), FeatureStatistics(model) as stats:
        model(batch())
        raise KeyError
    with pytest.raises(RuntimeError, match="no recording"):
        stats.loss()


def test_calls_outside_the_block_do_not_count():
    model, x = network().eval(), batch()
    with FeatureStatistics(model) as stats:
        model(x)
    model(batch(1))
    check(stats.loss(), x)


def test_reading_early_or_without_grad_spoils_nothing():
    model, x = network().eval(), batch()
    with FeatureStatistics(model) as stats:
        model(x[:2])
        stats.loss()
        model(x[2:])
    with torch.inference_mode():
        stats.layer_losses()
    check(stats.loss(), x)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_recording_without_gradients(mode):
    model, x = network().eval(), batch()
    with FeatureStatistics(model) as stats, mode():
        model(x)
    close(stats.loss(), ref.statistics_loss(model, x))
    with mode(), stats:
        model(x)
        close(stats.loss(), ref.statistics_loss(model, x))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
def test_copies_of_a_model_that_owns_its_recorder(duplicate):
    model, x = Owner(network()).eval(), batch()
    model(x)
    for _ in range(3):
        model = duplicate(model)
        check(model(x)[1], x)
    assert hooks(model) == 2
    model.stats.close()
    assert hooks(model) == 0


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
def test_a_copy_of_a_recorded_model_is_not_recorded(duplicate):
    model, x = network().eval(), batch()
    with FeatureStatistics(model, layer_weights={"1": 1}) as stats:
        model(x)
        duplicate(model)(batch(1))
    check(stats.loss(), x)


@pytest.mark.parametrize("backward_inside", [False, True])
def test_checkpointing(backward_inside):
    model, x = network().eval(), batch()
    with FeatureStatistics(model) as stats:
        output = checkpoint(model, x, use_reentrant=False)
        if backward_inside:
            output.sum().backward(retain_graph=True)
    assert stats.moments()["1"].count == 5 * 16
    check(stats.loss() + 0 * output.sum(), x)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_around_the_whole_recording(reentrant):
    x = batch()
    check(checkpoint(Owner(network()).eval(), x, use_reentrant=reentrant)[1], x)


def test_reentrant_checkpointing_is_refused():
    model = network().eval()
    with FeatureStatistics(model) as stats:
        checkpoint(model[2:], model[:2](batch()), use_reentrant=True)
    with pytest.raises(RuntimeError, match="'4' ran under reentrant checkpointing"):
        stats.loss()


@pytest.mark.parametrize("part", ["whole", "half", "owner"])
def test_a_model_already_compiled_and_run(part):
    torch.compiler.reset()
    model, x = network().eval(), batch()
    if part == "owner":
        compiled = torch.compile(Owner(model), backend="eager")
        for _ in range(2):
            check(compiled(x)[1], x)
        return
    if part == "whole":
        model = torch.compile(model, backend="eager")
    else:
        model = nn.Sequential(model[:2], torch.compile(model[2:], backend="eager"))
    model(x)
    stats = FeatureStatistics(model)
    for _ in range(2):
        with stats:
            model(x)
        check(stats.loss(), x)
        model(x)


class Overwriting(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(2, 3, 1), norm(3)

    def forward(self, x):
        x = self.conv(x)
        x += self.norm(x)
        return x


def test_input_of_a_frozen_layer_overwritten_later():
    model, x = trained(Overwriting(Frozen)), batch()
    with FeatureStatistics(model) as stats:
        model(x)
    check(stats.loss(), x, model)


def test_input_of_a_stock_layer_overwritten_later_raises_as_it_does_in_pytorch():
    model = trained(Overwriting(nn.BatchNorm2d))
    with FeatureStatistics(model) as stats:
        model(batch())
    with pytest.raises(RuntimeError, match="inplace"):
        stats.loss().backward()


@pytest.mark.parametrize("training", [False, True])
def test_a_jvp_inside_a_recording(training):
    model, x, tangent = network().train(training), batch(), randn(5, 2, 4, 4, seed=1)
    expected = ref.jvp(ref.primitive(model), x, tangent)[1]
    twin = ref.primitive(model)
    with FeatureStatistics(model, scope="replica") as stats:
        slope = deepinv.jvp(model, x[:5], tangent)[1]
    close(slope, expected)
    check(stats.loss(), x, twin)


def test_a_jvp_pools_with_a_plain_pass():
    model, x = network().eval(), batch()
    with FeatureStatistics(model, scope="replica") as stats:
        model(x[:2])
        deepinv.jvp(model, x[2:], x[2:])
    check(stats.loss(), x)


@pytest.mark.parametrize(
    "convert", [deepinv.convert_sync_batchnorm, nn.SyncBatchNorm.convert_sync_batchnorm]
)
def test_the_model_may_change_after_the_recorder_is_made(convert):
    model, x = network(seed=5).float(), batch()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model[1].reset_running_stats(), model[4].reset_running_stats()
        stats = FeatureStatistics(model)
        model.load_state_dict(network(seed=6).state_dict())
        with stats:
            model(x.float())
    convert(model.double()).load_state_dict(network().state_dict())
    with stats:
        model(x)
    check(stats.loss(), x, ref.primitive(network()))
    assert hooks(model) == 2

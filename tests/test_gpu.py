"""Real DataParallel, mixed devices and NCCL. One GPU is enough; more are used when present."""

import copy
import json
import shutil

import pytest
import torch
from torch import nn

import deepinv
from deepinv import FeatureStatistics
from deepinv.distributed.group import Group
from deepinv.distributed.launch import World
from deepinv.execution.context import Context
from deepinv.execution.precision import Precision
from deepinv.execution.rng import RngKey
from deepinv.synthesis.schedule import StepInfo
from tests import kinds
from tests import reference as ref
from tests.commands import ROOT, SMALL, launch, metrics, shared_figures, summary, synthesis_of
from tests.layers import LAYERS, Owner
from tests.reference import close, gradients, network, randn
from tests.threads import race, replicate

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
GPUS = torch.cuda.device_count()


def parallel(model):
    return nn.DataParallel(model.cuda(), device_ids=[0, 1 % GPUS])


@pytest.mark.parametrize("scope", ["global", "replica"])
def test_statistics_under_data_parallel(scope):
    model, plain = parallel(network().eval()), network().eval()
    x = randn(7, 2, 3, 3).requires_grad_()
    parts = [x] if scope == "global" else x.chunk(2)
    expected = sum(len(part) * ref.statistics_loss(plain, part) for part in parts) / 7
    with FeatureStatistics(model, scope=scope) as stats:
        model(x.cuda())
    assert len(stats.replica_losses()) == 2
    assert stats.loss().device == torch.device("cuda", 0)
    close(stats.loss(), expected)
    close(
        gradients(stats.loss(), [x, *model.parameters()]),
        gradients(expected, [x, *plain.parameters()]),
    )


@pytest.mark.filterwarnings("ignore:Was asked to gather")
def test_replicas_read_their_own_loss():
    model, plain = parallel(Owner(network()).eval()), network().eval()
    for step in range(50):
        x = randn(8, 2, 3, 3, seed=step).requires_grad_()
        losses = model(x.cuda())[1]
        expected = torch.stack([ref.statistics_loss(plain, part) for part in x.chunk(2)])
        close(losses, expected)
        close(gradients(losses.sum(), [x]), gradients(expected.sum(), [x]))


def test_replicas_on_mixed_devices():
    model, x = network().eval(), randn(7, 2, 3, 3).requires_grad_()
    on_gpu = replicate(model)
    for layer in on_gpu.modules():
        for table in (vars(layer), layer._buffers):
            table.update({k: v.cuda() for k, v in table.items() if torch.is_tensor(v)})
    with FeatureStatistics(model) as stats:
        race(lambda: on_gpu(x[:4].cuda()), lambda: replicate(model)(x[4:]))
    expected = ref.statistics_loss(model, x)
    assert {key.device.type for key in stats.replica_losses()} == {"cpu", "cuda"}
    assert all(key.device == loss.device for key, loss in stats.replica_losses().items())
    close(stats.loss(), expected)
    close(gradients(stats.loss(), [x]), gradients(expected, [x]))


@pytest.mark.parametrize("space", ["input", "parameters"])
def test_penalty_under_data_parallel(space):
    model, plain, x = parallel(network().eval()), ref.primitive(network().eval()), randn(7, 2, 3, 3)
    tangent = x.cos() if space == "input" else [randn(*w.shape) for w in plain.parameters()]
    penalty, expected = (
        deepinv.jvp_penalty(model, x.cuda(), tangent),
        ref.penalty(plain, x, tangent),
    )
    close(penalty, expected)
    close(gradients(penalty, model.parameters()), gradients(expected, plain.parameters()))


@pytest.mark.parametrize("name", ["batch", "sync", "ours", "layer", "attention", "multihead"])
def test_the_penalty_equals_the_cpu(name):
    layers = nn.Sequential(nn.Conv2d(2, 4, 1), copy.deepcopy(LAYERS[name]), nn.Tanh())
    results = []
    for device in ("cuda", "cpu"):
        model, x = ref.trained(copy.deepcopy(layers)).to(device), randn(3, 2, 4, 4).to(device)
        penalty = deepinv.jvp_penalty(model, x, x.cos())
        results.append((penalty, gradients(penalty + model(x).sum(), model.parameters())))
    close(*results)


def test_selfcheck_over_nccl(tmp_path):
    result = launch("scripts/selfcheck.py", cwd=tmp_path, ranks=GPUS, gpus=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "on cuda agree" in result.stdout


def test_the_job_over_nccl_equals_the_cpu(tmp_path):
    for name, ranks in (("cuda", GPUS), ("cpu", None)):
        overrides = [*SMALL, "precision=fp64", f"output_dir={name}"]
        result = launch("train.py", *overrides, cwd=tmp_path, ranks=ranks, gpus=name == "cuda")
        assert result.returncode == 0, result.stderr
        assert summary(tmp_path / name)["device"] == name
    close(shared_figures(tmp_path / "cuda"), shared_figures(tmp_path / "cpu"), 1e-6)


def gpu_synthesis(*overrides):
    device = torch.device("cuda", 0)
    context = Context(World(Group(), device), Precision("fp32", device), RngKey(0))
    synthesis = synthesis_of(context, "task=invert", *overrides)
    synthesis.begin(0, 32)
    return lambda step: synthesis.step(
        0, torch.arange(32) % 10, StepInfo(step, 9, range(9), (28, 28))
    )


@pytest.mark.filterwarnings("ignore:all running statistics", "ignore:Synchronization debug")
@pytest.mark.parametrize("source", ["pixels", "plain_pixels", "generator"])
def test_a_synthesis_step_never_waits_for_the_gpu(source):
    step = gpu_synthesis(f"synthesis={source}")
    step(0)
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = step(1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert losses["statistics"].isfinite()


@pytest.mark.filterwarnings("ignore:all running statistics")
@pytest.mark.parametrize("mode", ["true", "cuda_graphs"])
def test_compiled_steps_equal_plain_ones(mode, capsys):
    runs = []
    for setting in ("false", mode):
        torch.manual_seed(0)
        step = gpu_synthesis(f"compile={setting}")
        runs.append([step(index) for index in range(4)])
    assert "torch.compile failed" not in capsys.readouterr().err
    close(*runs, 1e-2)


@pytest.mark.parametrize("device", ["cpu", f"cuda:{max(GPUS - 1, 0)}"])
def test_an_inversion_keeps_to_the_models_device(device):
    def state():
        return [torch.get_rng_state(), *torch.cuda.get_rng_state_all()]

    others = [index for index in range(GPUS) if f"cuda:{index}" != device]
    model, before = kinds.build().to(device), state()
    allocations = [torch.cuda.memory_stats(i).get("allocation.all.allocated", 0) for i in others]
    deepinv.invert(model, 16, **kinds.FED, steps=2)
    assert all(map(torch.equal, before, state())) and torch.cuda.current_device() == 0
    for index, count in zip(others, allocations, strict=True):
        assert torch.cuda.memory_stats(index).get("allocation.all.allocated", 0) == count


def test_a_job_from_the_cpu_resumes_on_gpus(tmp_path):
    source = ROOT / "tests/files/runs/0.2/distill"
    expected = json.loads((shutil.copytree(source, tmp_path / "run") / "expected.json").read_text())
    overrides = [*expected["overrides"], "output_dir=run"]
    result = launch("train.py", *overrides, cwd=tmp_path, ranks=GPUS, gpus=True)
    assert "Resuming after step" in result.stdout, result.stderr
    close([row["loss"] for row in metrics(tmp_path / "run")], expected["losses"], 1e-6)

"""The Python functions on pretend GPUs, which raise where CUDA and NCCL would."""

from contextlib import ExitStack

import pytest
import torch
import torch.distributed as dist
from torch import nn

import deepinv
from deepinv.errors import UserError
from deepinv.modules.batchnorm_folding import with_folded_batchnorm
from deepinv.modules.outputs import all_values
from tests import kinds
from tests.commands import no_exports
from tests.reference import close, relative_error

ROUNDS = {"steps": 2, "batch_size": 3, "synthesis_steps": 2, "synthesis_batch_size": 3}
RECOVERY = {"steps": 2, "batch_size": 3, "eval_holdout": 0}
QUIET = {**kinds.FED, "progress": False}


def random_state():
    return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, range(2))]


def functions(gpus, kind, images):
    """On the second GPU, while the first is the current one."""
    form, output = kinds.KINDS.get(kind, (None, "auto"))
    model = (kinds.build(form) if form else kinds.transformer()).cuda(1)
    student, before = kinds.build(form or "logits", 4), random_state()
    common = {**QUIET, "output": output}
    scored = {**common, "eval_data": images}
    made, _ = deepinv.invert(model, 3, steps=2, **common)
    with no_exports():
        results = [
            deepinv.distill(model, student, **ROUNDS, jvp_every=1, eval_holdout=2, **scored),
            deepinv.prune(model, images=made, ratio=0.2, **RECOVERY, **scored),
            deepinv.quantize(model, images=made, eval_holdout=0, **scored),
        ]
    assert made.is_cpu and (gpus.used, gpus.current) == (1, 0)
    assert all(map(torch.equal, before, random_state()))
    for result in results:
        assert result.summary["device"] == "cuda"
        assert all_values(result.model(made.cuda(1))).isfinite().all()


@pytest.mark.parametrize("kind", [*kinds.KINDS, "transformer"])
def test_the_functions_on_each_kind_of_model(kind, pretend, class_folders):
    pretend.on_gpus(functions, kind, class_folders)


def functions_on_ranks(gpus):
    """The caller has made an NCCL group, and never chose a current device."""
    store, rank, size = next(dist.rendezvous("env://"))
    dist.init_process_group(
        "nccl", store=dist.PrefixStore("own", store), rank=rank, world_size=size
    )
    model, options = kinds.build(), {**QUIET, "precision": "fp64"}
    with pytest.raises(UserError, match=r"on the CPU.*NCCL"):
        deepinv.invert(model, 3, steps=2, **options)
    before = random_state()
    expected, _ = deepinv.invert(model, 3, steps=2, **options, sync=False)
    assert gpus.used is None and all(map(torch.equal, before, random_state()))
    made, _ = deepinv.invert(model.cuda(rank), 3, steps=2, **options)
    close(made, expected, 1e-7)
    with no_exports():
        deepinv.prune(model, images=made, **RECOVERY, **options)
    deepinv.quantize(model, images=made, eval_holdout=0, **options)
    assert (gpus.used, gpus.current) == (rank, 0)
    dist.destroy_process_group()


def test_the_functions_on_two_ranks_keep_to_the_models_device(pretend):
    pretend.on_gpus(functions_on_ranks, ranks=2)


def derivatives(model, x):
    direction = {"body.0.weight": torch.ones_like(model.body[0].weight)}
    with deepinv.FeatureStatistics(model) as statistics:
        model(x)
    labels, where = torch.tensor([0, 1, 0]), {"layers": "body.[02]", "at": "output"}
    targets = deepinv.record_statistics(model, [(x.cpu() ** 2, labels)], by_class=True, **where)
    aimed, losses = deepinv.FeatureStatistics(model, targets=targets, carry=0.9), []
    for _ in range(2):
        losses += [loss for _, loss in aimed.micro_batches(model, x.split(2), labels.split(2))]
    monitor = deepinv.DriftMonitor(model, [x.cpu() + i for i in range(7)], 3, 0.1)
    return [
        torch.autograd.grad(sum(losses), model.body[0].weight),
        [(report.score, report.threshold) for report in monitor.update(x)],
        statistics.loss(),
        deepinv.jvp(model, x, x.cos()),
        torch.autograd.grad(deepinv.jvp_penalty(model, x, direction), model.body[0].weight),
        deepinv.jacobian(model, x),
        deepinv.ntk(model, x),
    ]


def derivatives_on_gpu(gpus):
    model, x = kinds.build().double().eval(), torch.rand(3, 3, 8, 12).double()
    expected = derivatives(model, x)
    close(derivatives(model.cuda(1), x.cuda(1)), expected)


def test_the_derivatives_equal_the_cpus(pretend):
    pretend.on_gpus(derivatives_on_gpu)


def under_coarse_tf32(gpus):
    """With a mantissa of 2 bits, in products too, any comparison that is left to TF32 fails."""
    model, x = kinds.build(), torch.rand(4, 3, 8, 12)
    output, kernel, jacobian = model(x), deepinv.ntk(model, x), deepinv.jacobian(model, x)
    normalised = model((x - 0.5) / 0.25)
    model, x, gpus.tf32_bits = model.cuda(), x.cuda(), 2
    with ExitStack() as stack:
        stack.callback(torch.set_float32_matmul_precision, "highest")
        torch.set_float32_matmul_precision("high")
        assert relative_error(model(x).cpu(), output) > 1e-2
        close([deepinv.ntk(model, x), deepinv.jacobian(model, x)], [kernel, jacobian], 1e-4)
        folded = with_folded_batchnorm(model.requires_grad_(False), x)
        assert isinstance(folded.body[1], nn.Identity)
        options = {**QUIET, "images": x, "eval_holdout": 0, "precision": "fp32"}
        with no_exports():
            pruned = deepinv.prune(model, ratio=0.6, steps=1, batch_size=2, **options).model
        assert max(pruned.network.body[i].out_channels for i in (0, 3)) < 8
        quantized = deepinv.quantize(model, **options).model
        assert relative_error(quantized(x).cpu(), normalised) < 0.2
        model.body[2].register_forward_hook(lambda _, __, y: 2 * y)
        deepinv.invert(model, 2, steps=1, **QUIET)


def test_tf32_fails_no_equality_check(pretend):
    pretend.on_gpus(under_coarse_tf32)

"""The pretend GPUs refuse, round and wait as real ones do, or their jobs would show nothing."""

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional as F

from deepinv.distributed.launch import join
from deepinv.execution.precision import to_device
from tests.reference import relative_error


def refusals(gpus):
    host, gpu = torch.ones(2, 2), torch.ones(2, 2).cuda()
    assert (gpu.device, (gpu * host[0, 0]).sum().item()) == (torch.device("cuda", 0), 4)
    for message, mistake in [
        ("same device", lambda: gpu + host),
        ("same device", lambda: host[gpu.long()]),
        ("same device", lambda: host[0, 0].add_(gpu.sum())),
        ("cuda:1 is used beside cuda:0", lambda: host.cuda(1)),
        ("generator", lambda: gpu.normal_(generator=torch.Generator())),
        ("not implemented on CUDA", lambda: gpu.long() @ gpu.long()),
        ("numpy", lambda: gpu.numpy()),
    ]:
        with pytest.raises((RuntimeError, TypeError), match=message):
            mistake()


def waiting(gpus):
    host, gpu = torch.ones(2), torch.ones(2, device="cuda")
    to_device(host, gpu.device).mul(gpu).sum()
    assert not gpus.waits
    for count, wait in enumerate(
        [
            lambda: float(gpu[0]),
            lambda: gpu.tolist(),
            lambda: gpu[gpu > 0],
            lambda: gpu[[1]],
            lambda: host.to("cuda", non_blocking=True),
        ]
    ):
        wait()
        assert len(gpus.waits) == count + 1


def arithmetic(gpus):
    x, weight = torch.randn(2, 8, 4, 4), torch.randn(8, 8, 3, 3)
    assert (
        1e-4 < relative_error(F.conv2d(x.cuda(), weight.cuda()).cpu(), F.conv2d(x, weight)) < 1e-3
    )
    with torch.autocast("cuda", torch.bfloat16):
        maps = F.conv2d(x.cuda(), weight.cuda())
        formats = [one.dtype for one in (maps, maps.softmax(1), F.conv2d(x, weight))]
    assert formats == [torch.bfloat16, torch.float32, torch.float32]
    host, own = torch.get_rng_state(), torch.cuda.get_rng_state()
    torch.rand(2, device="cuda")
    assert host.equal(torch.get_rng_state()) and not own.equal(torch.cuda.get_rng_state())


@pytest.mark.parametrize("check", [refusals, waiting, arithmetic])
def test_the_rules_of_cuda(check, pretend):
    pretend.on_gpus(check)


def collectives(gpus):
    with join() as world:
        dist.all_reduce(total := torch.ones(1, device=world.device))
        assert (total.item(), total.device.index) == (2, world.group.rank)
        with pytest.raises(RuntimeError, match="NCCL takes only"):
            dist.all_reduce(torch.ones(1))
        with pytest.raises(RuntimeError, match="sender's GPU"):
            dist.broadcast_object_list([total], src=world.group.rank, group=world.gloo.handle)


def test_the_rules_of_nccl(pretend):
    pretend.on_gpus(collectives, ranks=2)

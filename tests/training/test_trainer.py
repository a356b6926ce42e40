"""The trainer's layouts and BatchNorm on each rank, against plain PyTorch in float64."""

import copy

import pytest
import torch
from torch import nn

from deepinv.distributed.group import Group
from deepinv.options import TrainingOptions
from deepinv.training.trainer import Trainer
from tests import reference as ref
from tests.commands import cpu_context
from tests.networks import Net
from tests.reference import close, randn

LOCAL = TrainingOptions(steps=1, batch_size=6, lr=0.1, weight_decay=0.0, sync_batchnorm=False)


def check_local_batchnorm(norm):
    group, shards = Group.of(), randn(12, 2, 3, 3).split(4)
    model = ref.network(norm=norm)
    twins = [ref.primitive(model) for _ in shards]
    for twin, shard in zip(twins, shards, strict=True):
        twin(shard).square().sum().backward()
    trainer = Trainer(model, shards[0], cpu_context("fp64", group), LOCAL)

    trainer.parallel(shards[group.rank]).square().sum().backward()
    for name, weight in model.named_parameters():
        close(weight.grad, sum(twin.get_parameter(name).grad for twin in twins) / 3)
    trainer.update(torch.zeros((), requires_grad=True))
    for name, buffer in model.named_buffers():
        close(buffer, sum(twin.get_buffer(name) for twin in twins) / 3)


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, nn.SyncBatchNorm])
def test_each_rank_normalises_its_own_images_and_all_keep_the_mean_statistics(norm, ranks):
    ranks.run(check_local_batchnorm, norm)


@pytest.mark.parametrize(
    ("flatten", "layout"),
    [
        (lambda m, x: x.flatten(1), torch.channels_last),
        (lambda m, x: x.view(len(x), -1), torch.contiguous_format),
        (lambda m, x: x.flatten(1) if m.training else x.view(len(x), -1), torch.contiguous_format),
    ],
)
def test_a_model_trains_channels_last_if_it_can(flatten, layout):
    model = ref.trained(Net(lambda m, x: flatten(m, m.conv(x)), conv=nn.Conv2d(2, 4, 3)))
    twin, x = copy.deepcopy(model), randn(3, 2, 5, 5)
    trainer = Trainer(model, x, cpu_context("fp64"), LOCAL)
    assert model.conv.weight.is_contiguous(memory_format=layout)
    trainer.update(trainer.parallel(x).sin().sum())
    twin(x).sin().sum().backward()
    torch.optim.Adam(twin.parameters(), 0.1).step()
    close(model.state_dict(), twin.state_dict())

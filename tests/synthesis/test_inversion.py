"""The plan of an inversion."""

import dataclasses

import pytest
import torch

from deepinv.distributed.group import Group
from deepinv.synthesis.inversion import warn_of_idle_gpus
from tests.commands import (
    composed,
    cpu_context,
)


@pytest.mark.parametrize(("images", "warned"), [(127, True), (128, False)])
def test_a_gpu_with_few_images_is_named(capsys, images, warned):
    context = cpu_context(group=Group(0, 8))
    world = dataclasses.replace(context.world, device=torch.device("cuda"))
    task = composed("experiment=invert_8gpu", f"task.images={images}").task
    warn_of_idle_gpus(task, dataclasses.replace(context, world=world))
    assert ("batch_size=512" in capsys.readouterr().err) == warned

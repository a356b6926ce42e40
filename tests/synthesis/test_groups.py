"""Groups that share a pass through the model are optimised as they are one by one."""

from dataclasses import replace

import pytest
import torch

import deepinv
from deepinv.distributed.group import Group
from deepinv.distributed.launch import World
from deepinv.execution.context import Context
from deepinv.execution.precision import Precision
from deepinv.execution.progress import Silent
from deepinv.execution.rng import RngKey
from deepinv.modules.copies import freeze
from deepinv.synthesis.builder import build_synthesis
from deepinv.synthesis.guidance import Guidance
from deepinv.synthesis.stack import Stack
from tests import kinds
from tests.commands import planned
from tests.ranks import Collectives
from tests.reference import close

# Eleven images make groups of 3, 4 and 4.
JOB = ["task=invert", "task.images=11", "task.batch_size=4", "task.steps=3", *kinds.OVERRIDES]
VARIANTS = {
    "pixels": [
        "synthesis.terms.jvp.weight=1",
        "+synthesis.terms.dark._target_=tests.terms.brightness",
        "+synthesis.terms.dark.weight=2",
    ],
    "published": ["experiment=deepinversion", "synthesis.min_size=4"],
    "drawn": ["synthesis=drawn"],
    "by class": [],
}


def synthesis_on(device, variant, groups_per_pass, ranks=None):
    plan = planned(*VARIANTS[variant], *JOB, model=kinds.build())
    context = Context(World(ranks or Group(), device), Precision("fp64", device), RngKey(0))
    model, targets = freeze(context.place(kinds.wrapped(kinds.build()))), {}
    if variant == "by class":
        images = torch.rand(12, 3, 8, 12, generator=torch.Generator().manual_seed(0)).double()
        batch = images.to(device), torch.arange(12) % 3
        targets = deepinv.record_statistics(model.network, [batch], by_class=True, sync=False)
    settings = replace(plan.task.synthesis_settings(plan), micro_batch=4 * groups_per_pass)
    return build_synthesis(settings, Guidance(model, targets), context)


def first_step(synthesis, groups):
    """The losses, summed over the images, and the gradient of each parameter."""
    stack = Stack(groups, synthesis.spans[groups.start : groups.stop], Group())
    optimizer, gradients = synthesis.optimizer, []
    optimizer.source.start(optimizer.rng, stack)
    weights = optimizer.source.optimizer._weights
    optimizer.source.update = lambda _: gradients.extend(
        x.grad for x in weights if x.grad is not None
    )
    labels = synthesis.labels_of(range(stack.images.start, stack.images.stop))
    losses = optimizer.step(stack, labels, next(optimizer.schedule.step_infos(3)))
    return {name: stack.total * loss.cpu() for name, loss in losses.items()}, gradients


def finished_images(synthesis):
    waves = []
    synthesis.run(
        len(synthesis.spans), Silent(), lambda wave: waves.append(wave.images.cpu()) or {}
    )
    return waves


def check_stacked_groups(gpus, variant):
    device = torch.device("cpu" if gpus is None else "cuda:0")
    losses, gradients = first_step(synthesis_on(device, variant, 3), range(3))
    alone = [first_step(synthesis_on(device, variant, 1), range(k, k + 1)) for k in range(3)]
    close(losses, {name: sum(part[name] for part, _ in alone) for name in losses}, 1e-9)
    for index, gradient in enumerate(gradients):
        assert gradient.abs().max() > 0
        close(gradient.cpu(), torch.cat([part[index].cpu() for _, part in alone]), 1e-9)
    stacked, separate = (finished_images(synthesis_on(device, variant, n)) for n in (3, 1))
    assert (len(stacked), len(separate)) == (1, 3)
    close(stacked[0], torch.cat(separate), 1e-9)


@pytest.mark.parametrize("variant", VARIANTS)
def test_stacked_groups_equal_separate_ones(variant):
    check_stacked_groups(None, variant)


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_stacked_groups_on_a_gpu(variant, pretend):
    pretend.on_gpus(check_stacked_groups, variant)


def check_no_collective():
    synthesis, counts = synthesis_on(torch.device("cpu"), "pixels", 1, Group.of()), []

    class Counting(Silent):
        def step(self, *_, **__):
            counts.append(collectives.count)

    with Collectives() as collectives:
        synthesis.run(3, Counting(), lambda _: {})
    assert counts[:2] == [0, 0]


def test_a_step_on_whole_groups_has_no_collective(ranks):
    ranks.run(check_no_collective)

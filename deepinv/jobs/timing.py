"""Estimate the time of some work from a few timed steps of it, on one rank and few images."""

import math
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor

from deepinv.compression.distillation.distiller import Distiller
from deepinv.compression.image_providers import NoiseImages, TrainingImages
from deepinv.distributed.group import Group
from deepinv.distributed.launch import World
from deepinv.evaluation.cost import latencies
from deepinv.execution.context import Context
from deepinv.execution.progress import Metrics, Silent, StepProgress
from deepinv.images.noise import noise_images
from deepinv.models.image_model import ImageModel
from deepinv.modules.copies import faithful_copy
from deepinv.synthesis.builder import build_synthesis, schedule_of
from deepinv.synthesis.guidance import Guidance
from deepinv.synthesis.schedule import Size
from deepinv.synthesis.settings import SynthesisSettings
from deepinv.synthesis.teacher import fastest_copy

_PIXELS_ON_A_CPU = 2**19  # in a timed step. From there on, a CPU's time grows with the images
_STEPS_AT_EACH_SIZE = 3  # the first also prepares kernels


class _StepTimer(Silent):
    """Notes when each step ends."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.ends = [time.perf_counter()]

    def step(
        self,
        losses: Mapping[str, Tensor],
        metrics: Callable[[], Metrics],
        *,
        images: int,
        count: int = 1,
        log: bool = False,
    ) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        self.ends.append(time.perf_counter())


def step_seconds(work: Callable[[StepProgress], object], context: Context) -> list[float]:
    """How long each step of ``work`` takes. The first includes whatever comes before it."""
    timer = _StepTimer(context.world.device)
    work(timer)
    return [end - start for start, end in pairwise(timer.ends)]


def alone(context: Context) -> Context:
    """The same, for work that this rank does by itself."""
    return replace(context, world=World(Group(), context.world.device))


def images_to_time(count: int, model: ImageModel, context: Context) -> int:
    """How many of the ``count`` images in a rank's step to take for a timed one."""
    if context.world.device.type == "cpu":
        count = min(count, _PIXELS_ON_A_CPU // math.prod(model.input_size[1:]))
    return max(2, count)


def forward_seconds(model: ImageModel, context: Context) -> float:
    """One image's forward pass on one rank, without autocast."""
    shard = slice(0, images_to_time(32, model, context))
    images = noise_images(model, context.rng.at("example"), shard, context)
    copy = fastest_copy(model, model.input_size, context.precision)
    (milliseconds,) = latencies([copy], images, turns=2)
    return milliseconds / 1000 / len(images)


def synthesis_seconds(
    settings: SynthesisSettings,
    guidance: Guidance,
    context: Context,
    student: ImageModel | None = None,
) -> float:
    """A few steps are timed at each size of the schedule, and stand for all at that size."""
    model, recipe, ranks = guidance.model, settings.recipe, context.group.size
    in_pass = max(settings.group_size, settings.micro_batch or 0)
    count = images_to_time(min(in_pass, math.ceil(settings.images / ranks)), model, context)
    schedule = schedule_of(recipe, model.input_size[1:])
    if recipe.source != "generator":
        recipe = recipe.model_copy(update={"stages": [(scale, 1.0) for scale, _ in recipe.stages]})
    steps = _STEPS_AT_EACH_SIZE * len(schedule.sizes())
    group_size = min(count, settings.group_size)
    miniature = replace(
        settings, recipe=recipe, images=count, group_size=group_size, steps=steps, compile=False
    )
    with closing(build_synthesis(miniature, guidance, alone(context), student)) as synthesis:
        groups = len(synthesis.spans)
        seconds = step_seconds(lambda timer: synthesis.run(groups, timer, lambda _: {}), context)
        infos = list(synthesis.optimizer.schedule.step_infos(steps))
        images_in_first_pass = synthesis.spans[min(groups, synthesis.groups_per_pass) - 1].stop
    fastest: dict[Size, float] = {}
    for info, duration in zip(infos, seconds, strict=False):
        fastest[info.size] = min(duration, fastest.get(info.size, math.inf))
    steps_by_size = Counter(info.size for info in schedule.step_infos(settings.steps))
    each_pass = sum(steps * fastest[size] for size, steps in steps_by_size.items())
    return each_pass / images_in_first_pass * settings.images / ranks


def training_seconds(distiller: Distiller, student: ImageModel) -> float:
    """Of all the steps of ``distiller``, with and without the jvp penalty."""
    training, jvp, context = distiller.training, distiller.jvp, distiller.context
    on_each_rank = math.ceil(training.batch_size / context.group.size)
    count = images_to_time(on_each_rank, student, context)
    miniature = Distiller(
        distiller.teacher,
        training.model_copy(update={"steps": 6, "batch_size": count}),
        jvp.model_copy(update={"every": 2}),
        alone(context),
        distiller.pruner,
    )
    images = TrainingImages(NoiseImages(student, context))
    trainee = faithful_copy(student).requires_grad_()
    seconds = step_seconds(lambda timer: miniature.fit(trainee, images, timer), context)
    # The even steps have the jvp, and the first also prepares kernels.
    with_jvp, without = min(seconds[2::2]), min(seconds[1::2])
    mean_step = (with_jvp + (jvp.every - 1) * without) / jvp.every
    return training.steps * mean_step * on_each_rank / count

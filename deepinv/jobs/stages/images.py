"""The images that a compression learns from or calibrates on, and those of its controls."""

import math

from deepinv.compression.baselines import Baselines
from deepinv.compression.image_providers import (
    DrawnProvider,
    ImageProvider,
    MixedProvider,
    TensorProvider,
    folder_provider,
    read_own_images,
)
from deepinv.compression.synthetic_providers import CalibrationProvider, ReplayProvider
from deepinv.events.job import Job
from deepinv.jobs.stage import OWN, Stage, State
from deepinv.modules.copies import faithful_copy
from deepinv.options import CompressionOptions, DistillOptions, InversionOptions, QuantizeOptions
from deepinv.synthesis.refinement import STEPS

_DRAWN_PIXELS = 2**25  # in the drawn images of a job that has no fixed number


class Images(Stage):
    """Fills ``state.images``, and ``state.models`` with what each compression starts from."""

    def __init__(self, state: State) -> None:
        super().__init__(state)
        plan, task = state.plan, state.plan.task_as(CompressionOptions)
        given = task.own_images if state.own_images is None else state.own_images
        with state.context.world.sync_errors():
            users = None if given is None else read_own_images(given, state.original, state.context)
        state.baselines = baselines = Baselines.of(state.original, plan, state.context, users)
        start = state.networks["student"] if task.name == "distill" else state.original
        for name in (OWN, *baselines.reruns):
            state.models[name] = faithful_copy(start) if plan.training else start
        own = baselines.own or self._provider()
        state.cleanup.callback(own.close)
        if users is not None:
            own = MixedProvider(own, users, state.original, state.context)
            state.summary["own_images"] = len(users.labels)
        state.images = {OWN: own, **baselines.reruns}
        for provider in state.images.values():
            state.inputs |= provider.inputs()
        self.steps, self.batch_size = own.steps, own.batch_size
        state.summary |= {"image_source": own.source, "control": task.control}
        state.lines["images"] = f"from {own.source}" + " (a control)" * (task.control != "none")

    def _provider(self) -> ImageProvider:
        state, plan = self.state, self.state.plan
        model, context, source = state.original, state.context, plan.synthesis.source
        with context.world.sync_errors():
            if state.given_images is not None:
                return TensorProvider(state.given_images, model, context)
            if source == "folder":
                return folder_provider(plan.synthesis, model, context)
        if source == "drawn":
            most = max(64, min(4096, _DRAWN_PIXELS // math.prod(model.input_size[1:])))
            count = getattr(plan.task, "images", None)
            count = count if isinstance(count, int) else most
            return DrawnProvider(model, count, context, state.guidance, self._refinement())
        if isinstance(plan.task, DistillOptions):
            return ReplayProvider(model, state.models[OWN], plan, context, state.guidance)
        return CalibrationProvider(model, plan, context, state.guidance)

    def _refinement(self) -> int:
        """The steps that a drawn image gets."""
        task = self.state.plan.task
        is_brief = isinstance(task, QuantizeOptions) and task.weight_bits == 8 and not task.ratio
        return task.steps if isinstance(task, QuantizeOptions) and is_brief else STEPS

    def seconds(self) -> float:
        state, task, recipe = self.state, self.state.plan.task, self.state.plan.synthesis
        if recipe.source == "drawn" and isinstance(task, InversionOptions):
            return 3 * task.images * self._refinement() * state.forward_seconds()
        if not recipe.is_optimised:
            return 0.0
        if isinstance(task, InversionOptions):
            return state.synthesis_seconds(recipe, task.images, task.steps)
        seconds = state.synthesis_seconds(recipe, state.images[OWN].made, recipe.steps)
        watched = state.forward_seconds("student") if recipe.terms.disagreement.weight else 0
        return seconds * (1 + watched / state.forward_seconds())

    def run(self, job: Job) -> None:
        self.state.images[OWN].prepare(job)
        self.state.gaps = self.state.images[OWN].gaps()

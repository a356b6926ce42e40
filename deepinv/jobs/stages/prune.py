"""Remove channels from each model, and refit the layers that read them."""

from dataclasses import dataclass, field
from functools import partial

from deepinv.compression.distillation.distiller import student_view
from deepinv.compression.image_providers import views_of
from deepinv.compression.pruning.pruner import Pruner
from deepinv.errors import UserError, error_context, setting
from deepinv.events.job import Job
from deepinv.execution import state as saved
from deepinv.images.noise import example_images
from deepinv.images.views import random_crops
from deepinv.jobs.ratio_search import BRIEF, RATIOS, TRIES, RatioSearch
from deepinv.jobs.stage import Stage, State
from deepinv.models.image_model import ImageModel
from deepinv.models.weights.channel_plan import Plan, apply_plan
from deepinv.options import CompressionOptions


@dataclass
class _Cut:
    """What a checkpoint holds of a pruning: the channels to remove, and the refits done."""

    model: ImageModel
    channels: Plan = field(default_factory=dict)
    refitted: int = 0

    def apply(self, channels: Plan) -> None:
        self.channels = channels
        apply_plan(self.model.eval().network, channels)

    def state_dict(self) -> saved.State:
        return {"plan": self.channels, "refitted": self.refitted, "tensors": self.model.tensors()}

    def load_state_dict(self, state: saved.State) -> None:
        if state["plan"]:
            with error_context("its channel plan does not fit the model"):
                self.apply(state["plan"])
        self.refitted = state["refitted"]
        if state["tensors"] is not None:  # or the next stage has them
            saved.fill(self.model.tensors(), state["tensors"])


class Prune(Stage):
    """Cuts ``state.models`` in place. The stage ``distill`` then lets them recover."""

    changes_models = True

    def __init__(self, state: State) -> None:
        super().__init__(state)
        task, training = state.plan.task_as(CompressionOptions), state.plan.training
        if task.ratio is None or training is None:
            raise UserError(f"the stage prune needs a {setting('ratio')}")
        example, world = example_images(state.original, state.context), state.context.world
        self._ratio = task.ratio if isinstance(task.ratio, float) else None
        least = self._ratio or RATIOS[0]
        self._pruner = Pruner(state.original, least, example, world, task.exclude)
        self._training, state.pruner = training, self._pruner
        lower = f"a lower {setting('ratio')}"
        state.remedies.append(lower if self._ratio else f"{lower} than the one that was found")

    def seconds(self) -> float:
        """Small images need more views, so the fits see about the same number of pixels."""
        views = max(600, 15_000_000 // self.state.original.input_size[1] ** 2)
        tried = views + 5.5 * BRIEF * self._training.steps * self._training.batch_size
        passes = views * len(self.state.models) + (0 if self._ratio else TRIES * tried)
        return passes * self.state.forward_seconds()

    def announce(self, job: Job) -> None:
        if not self._ratio and not self.state.trial(job)(self.state.original).responds:
            raise UserError(
                f"{setting('ratio')}=auto cannot tell a good cut from a bad one, since the model "
                "finds next to nothing in drawn images. Give a number"
            )

    def run(self, job: Job) -> None:
        state, training, step = self.state, self._training, self.first_step
        view = partial(student_view, training)
        crop = partial(random_crops, flip=training.flip, tint=training.colour)
        search = None if self._ratio else RatioSearch(state, job)
        for name, model in state.models.items():
            cut, images = _Cut(model.requires_grad_()), state.images[name]
            job.track(f"{name} cut".strip(), cut)
            fitted = views_of(images, view, state.original, state.context, "calibration")
            if not cut.channels:
                held_back = views_of(images, crop, state.original, state.context, "damage")
                choose = self._pruner.survey(fitted, held_back, job.progress)
                cut.apply(choose(search.best(choose, fitted) if search else self._ratio or 0.0))
            refits = self._pruner.refits(model, cut.channels, fitted)[cut.refitted :]
            with job.loop():
                for refit in job.progress("refitting layers", refits):
                    job.safe_point(step, ends_step=False, force=not cut.refitted)
                    refit()
                    cut.refitted += 1
                if refits:
                    job.safe_point(step, force=True)
            state.students[name] = model
        if search:
            search.report()

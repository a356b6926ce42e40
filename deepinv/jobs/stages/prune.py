"""Remove channels from the model, and refit the layers that read them."""

import math
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor

from deepinv.compression.distillation.distiller import Distiller, student_view
from deepinv.compression.least_squares import Views
from deepinv.compression.pruning.pruner import Pruner
from deepinv.errors import UserError, error_context, setting
from deepinv.execution import state as saved
from deepinv.images.noise import example_images, noise_images
from deepinv.images.views import random_crops
from deepinv.jobs import timing
from deepinv.jobs.compression_task import CompressionTask
from deepinv.jobs.job import Job
from deepinv.jobs.ratio_search import MAX_TRIES, RATIOS, RatioSearch, brief_training
from deepinv.jobs.stage import Setup, Stage, StageResult, State
from deepinv.models.image_model import ImageModel
from deepinv.models.weights.channel_plan import Plan, apply_plan


@dataclass
class _Cut:
    """What a checkpoint holds of a pruning: the channels to remove, and the refits done.

    The ``model`` is trained after the last refit. ``final_tensors`` keep it as it was before that,
    so that a resumed job can still tell whether the training did harm.
    """

    model: ImageModel
    channels: Plan = field(default_factory=dict)
    refitted: int = 0
    final_tensors: list[Tensor] | None = None

    def apply(self, channels: Plan) -> None:
        self.channels = channels
        apply_plan(self.model.eval().network, channels)

    def finish(self) -> None:
        self.final_tensors = [tensor.detach().clone() for tensor in self.model.tensors()]

    def state_dict(self) -> saved.State:
        tensors = self.final_tensors or self.model.tensors()
        return {"plan": self.channels, "refitted": self.refitted, "tensors": tensors}

    def load_state_dict(self, state: saved.State) -> None:
        if state["plan"]:
            with error_context("its channel plan does not fit the model"):
                self.apply(state["plan"])
        self.refitted = state["refitted"]
        saved.fill(self.model.tensors(), state["tensors"])


class Prune(Stage):
    """Cuts the module in ``state.models`` in place. The stage ``distill`` then lets it recover."""

    task_type = CompressionTask
    task: CompressionTask
    must_follow = ("images",)
    must_precede = ("distill", "quantize", "judge", "export")

    def __init__(self, setup: Setup, state: State) -> None:
        super().__init__(setup, state)
        task, training = self.task, self.task.training()
        if task.ratio is None or training is None:
            raise UserError(f"the stage prune needs a {setting('ratio')}")
        self._training = training
        smallest_ratio = RATIOS[0] if task.ratio == "auto" else task.ratio
        example = example_images(setup.original, self.context)
        self._pruner = Pruner(
            setup.original, smallest_ratio, example, self.context.world, task.exclude
        )
        state.pruner = self._pruner

    def seconds(self) -> float:
        model, context, trial = self.setup.original, self.context, self.state.trial
        assert trial is not None
        ranks = context.group.size
        shard = slice(0, timing.images_to_time(32, model, context))
        images = noise_images(model, context.rng.at("example"), shard, context)
        survey_seconds, refit_seconds = self._pruner.seconds(images)
        seconds = (survey_seconds + refit_seconds) / ranks + trial.seconds()
        if self.task.ratio != "auto":
            return seconds
        brief = brief_training(self._training, self.plan.hardware.gpus)
        distiller = Distiller(model, brief, self.plan.jvp, timing.alone(context))
        # If the search guesses well, a round does one more try for every doubling of the ranks.
        rounds = math.ceil(MAX_TRIES / (1 + math.log2(ranks)))
        return seconds + rounds * (refit_seconds + timing.training_seconds(distiller, model))

    def before_work(self, job: Job) -> None:
        trial = self.state.trial
        assert trial is not None
        if self.task.ratio == "auto" and not trial.compare(self.setup.original, job).responds:
            raise UserError(
                f"{setting('ratio')}=auto cannot tell a good cut from a bad one, since the model "
                "finds next to nothing in drawn images. Give a number"
            )

    def _views(self, stream: str, *, cropped: bool) -> Views:
        """Augmented batches of the job's images, from the random stream called ``stream``."""
        training, context = self._training, self.context
        view = partial(student_view, training)
        if cropped:
            view = partial(random_crops, flip=training.flip, tint=training.colour)
        assert self.state.images is not None
        size = self.setup.original.input_size
        return self.state.images.views(view, size, context.rng.at(stream), context.group)

    def run(self, job: Job) -> StageResult:
        ratio = self.task.ratio
        views = self._views("calibration", cropped=False)
        search = RatioSearch(self.task, self.setup, self.state, job) if ratio == "auto" else None
        cut = _Cut(self.state.models["module"].requires_grad_())
        job.track("cut", cut)
        if not cut.channels:  # or a checkpoint has restored them
            survey = self._pruner.survey(views, self._views("damage", cropped=True), job)
            chosen_ratio = search.best(survey, views) if search else float(ratio or 0)
            cut.apply(survey.plan(chosen_ratio))
        refits = self._pruner.refits(cut.model, cut.channels, views)[cut.refitted :]
        with job.loop():
            for refit in job.iterate("refitting layers", refits):
                job.safe_point(force=cut.refitted == 0)  # the first saves the choice of channels
                refit()
                cut.refitted += 1
            cut.finish()
            if refits:
                job.safe_point(force=True)
        if search is None:
            return StageResult()
        self.state.tries = search.visited()
        return search.result()

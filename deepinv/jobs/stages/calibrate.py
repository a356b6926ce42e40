"""``task=calibrate``: write a calibration set for another quantization toolchain."""

from functools import partial

import torch

from deepinv.compression.image_providers import DrawnProvider
from deepinv.distributed.group import even_batches
from deepinv.errors import setting, warn
from deepinv.events.job import Job
from deepinv.images.folders import write_array, write_list
from deepinv.images.loading import check_channels
from deepinv.jobs.stage import Stage, State
from deepinv.options import CalibrateOptions
from deepinv.synthesis.inversion import Inversion

# Images are good enough if their gap is at most this share of white noise's, or without statistics
# to judge by, if the model sees this percentage of them as their class.
_WIDEST_GAP, _FEWEST_RECOGNISED = 0.5, 75.0


def _doubt_of(inversion: Inversion, basis: str | None) -> str | None:
    """Why the images of a finished ``inversion`` cannot stand in for real ones, if so."""
    made, noise = inversion.synthetic.compute(), inversion.noise.compute()
    if basis != "classes" and made["gap"] > _WIDEST_GAP * noise["gap"]:
        return (
            f"the images did not reach the statistics "
            f"(gap {made['gap']:.2f}, noise {noise['gap']:.2f})"
        )
    if basis == "classes" and made["model_accuracy"] < _FEWEST_RECOGNISED:
        return f"the model sees only {made['model_accuracy']:.0f}% of the images as their class"
    return None


class Calibrate(Stage):
    """Delivers the images, and adds the list and the array that other toolchains read."""

    def __init__(self, state: State) -> None:
        super().__init__(state)
        plan, model = state.plan, state.original
        self._task = task = plan.task_as(CalibrateOptions)
        check_channels(model.input_size)
        self._inversion, self.steps, self.batch_size = None, 1, task.images
        if plan.synthesis.source != "drawn":
            self._inversion = Inversion(model, plan, state.context, state.guidance)
            self.steps, self.batch_size = self._inversion.steps, self._inversion.batch_size
        source = state.guidance.source(model) if self._inversion else DrawnProvider.source
        state.summary |= {"images": task.images, "layout": task.layout, "image_source": source}
        state.lines |= {
            "images": f"{task.images:,} from {source}, in images/ and listed in calibration.txt",
            "array": f"calibration.npy: float32, {task.layout}, normalised as the network takes it",
        }
        state.files["calibration.txt"] = partial(write_list, task.images)
        state.files["calibration.npy"] = partial(write_array, task.images, model, task.layout)

    def seconds(self) -> float:
        task, recipe = self._task, self.state.plan.synthesis
        return (
            self.state.synthesis_seconds(recipe, task.images, task.steps) if self._inversion else 0
        )

    def run(self, job: Job) -> None:
        state, task, inversion = self.state, self._task, self._inversion
        if inversion is None:
            drawn = DrawnProvider(state.original, task.images, state.context, state.guidance)
            drawn.prepare(job)
            for span in even_batches(task.images, task.batch_size):
                images = state.context.precision.from_uint8(drawn.data.read(span))
                job.deliver(span, images, torch.zeros(len(span), dtype=torch.long))
            state.summary["gap"] = None
            return
        inversion.run(job, job.deliver)
        if doubt := _doubt_of(inversion, state.guidance.basis(state.original)):
            warn(f"{doubt}. Raise {setting('steps')}")
        made, control = inversion.synthetic.moments, inversion.noise.moments
        state.gaps = {"synthetic": made.gaps, "noise": control.gaps}
        state.summary |= {"gap": made.gap, "gaps": made.gaps}
        state.summary["controls"] = {"noise": {"gap": control.gap, "gaps": control.gaps}}
        state.lines["gap"] = f"{made.gap:.3f} (control: noise {control.gap:.3f})"

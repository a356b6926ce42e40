"""``task=invert``: write labelled images that the model takes for its training data."""

from statistics import fmean
from typing import Any

from deepinv.events.job import Job
from deepinv.images.datasets import batches
from deepinv.images.loading import read_eval_images
from deepinv.jobs.stage import Stage, State
from deepinv.options import InversionOptions
from deepinv.synthesis.inversion import Inversion


class Invert(Stage):
    """Delivers the images, and judges them beside noise and any real images."""

    def __init__(self, state: State) -> None:
        super().__init__(state)
        plan, model, context = state.plan, state.original, state.context
        self._task = plan.task_as(InversionOptions)
        with context.world.sync_errors():
            self._real = read_eval_images(plan.eval.data, model, context)
        verifier = state.networks.get("verifier")
        self._inversion = Inversion(model, plan, context, state.guidance, verifier)
        self.steps, self.batch_size = self._inversion.steps, self._inversion.batch_size
        state.summary["image_source"] = state.guidance.source(model)

    def seconds(self) -> float:
        task = self._task
        return self.state.synthesis_seconds(self.state.plan.synthesis, task.images, task.steps)

    def run(self, job: Job) -> None:
        state, inversion, real = self.state, self._inversion, self._real
        inversion.run(job, job.deliver)
        sets = {"synthetic": inversion.synthetic.compute(), "noise": inversion.noise.compute()}
        if real is not None:
            control = inversion.evaluator()
            for images, labels in batches(real, inversion.most, state.context):
                control.add(images, labels)
            sets["real"] = control.compute()
            _share_classes(sets["synthetic"], sets["real"])
        state.summary |= {
            "images": self._task.images,
            **sets["synthetic"],
            "eval_images": 0 if real is None else len(real.labels),
            "controls": {name: one for name, one in sets.items() if name != "synthetic"},
        }
        state.gaps = {name: figures["gaps"] for name, figures in sets.items()}
        state.lines |= _lines(self._task, sets)


def _share_classes(synthetic: dict[str, Any], real: dict[str, Any]) -> None:
    """Average the real images' diversity over the classes that were made, where it has them."""
    shared = [
        v for label, v in real["class_diversity"].items() if label in synthetic["class_diversity"]
    ]
    if shared:
        real["diversity"] = fmean(shared)


def _lines(task: InversionOptions, sets: dict[str, dict[str, Any]]) -> dict[str, str]:
    def beside_controls(key: str, form: str, missing: str = "") -> str:
        known = {name: form.format(one[key]) for name, one in sets.items() if one[key] is not None}
        synthetic = known.pop("synthetic", missing)
        controls = ", ".join(f"{name} {text}" for name, text in known.items())
        return f"{synthetic} (controls: {controls})" if controls else synthetic

    return {
        "images": f"{task.images:,} in images/",
        "verifier": beside_controls(
            "verifier_accuracy", "{:.1f}%", "none; name one with verifier="
        ),
        "model": beside_controls("model_accuracy", "{:.1f}%", "has no classes"),
        "diversity": beside_controls("diversity", "{:.3f}", "needs two images of a class"),
        "gap": beside_controls("gap", "{:.3f}"),
    }

"""``task=invert``: write labelled images that the model takes for its training data."""

from statistics import fmean
from typing import Any

from torch import Tensor

from deepinv.config import Config, Invert
from deepinv.data.folders import write_images
from deepinv.data.images import batches
from deepinv.run.reporter import Reporter
from deepinv.runtime.context import Context
from deepinv.tasks.images import check_channels, evaluation_images
from deepinv.tasks.making import Inversion
from deepinv.tasks.models import build_model, build_verifier, inputs_of


def run(config: Config, context: Context) -> None:
    task, world = config.task, context.world
    assert isinstance(task, Invert)
    with world.together():
        model = build_model("model", config.model, context).eval()
        check_channels(model)
        verifier = build_verifier(config.verifier, model, context)
        real = evaluation_images(config, model, context)
    making = Inversion(config, model, context, verifier)

    def store(start: int, pixels: Tensor, labels: Tensor) -> None:
        with world.together():
            if world.is_main:
                write_images(reporter.path / "images", pixels, labels, start, model.classes)

    each = task.images * task.steps / making.steps
    inputs = inputs_of(config, model=model, verifier=verifier, student=making.student)
    with Reporter(config, context, making.steps, each, inputs) as reporter:
        making.make(reporter, store)
        sets = {"synthetic": making.ours.figures(), "noise": making.noise.figures()}
        if real is not None:
            control = making.assessment()
            for images, labels in batches(real, making.most, context):
                control.add(images, labels)
            sets["real"] = control.figures()
            _share_classes(sets["synthetic"], sets["real"])
        results = {
            "images": task.images,
            **sets["synthetic"],
            "eval_images": 0 if real is None else len(real.labels),
            "controls": {name: one for name, one in sets.items() if name != "synthetic"},
        }
        gaps = {name: figures["gaps"] for name, figures in sets.items()}
        reporter.finish(results, _lines(task, sets), gaps)


def _share_classes(ours: dict[str, Any], real: dict[str, Any]) -> None:
    """Average the real images' diversity over the classes that were made, where it has them."""
    shared = [v for label, v in real["class_diversity"].items() if label in ours["class_diversity"]]
    if shared:
        real["diversity"] = fmean(shared)


def _lines(task: Invert, sets: dict[str, dict[str, Any]]) -> dict[str, str]:
    def beside_controls(key: str, form: str, missing: str = "") -> str:
        known = {name: form.format(one[key]) for name, one in sets.items() if one[key] is not None}
        ours = known.pop("synthetic", missing)
        controls = ", ".join(f"{name} {text}" for name, text in known.items())
        return f"{ours} (controls: {controls})" if controls else ours

    return {
        "images": f"{task.images:,} in images/",
        "verifier": beside_controls(
            "verifier_accuracy", "{:.1f}%", "none; name one with verifier="
        ),
        "model": beside_controls("model_accuracy", "{:.1f}%"),
        "diversity": beside_controls("diversity", "{:.3f}", "needs two images of a class"),
        "gap": beside_controls("gap", "{:.3f}"),
    }

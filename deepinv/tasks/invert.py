"""``task=invert``: write labelled images that the model takes for its training data."""

from contextlib import closing
from functools import partial
from statistics import fmean
from typing import Any

from torch import Tensor

from deepinv.config import Config, Invert, defaults_of
from deepinv.data.folders import to_bytes, write_images
from deepinv.data.images import batches
from deepinv.errors import JobError
from deepinv.models.classifier import Classifier
from deepinv.run.pictures import Gallery
from deepinv.run.reporter import Reporter
from deepinv.runtime.context import Context
from deepinv.synthesis.loop import Synthesis
from deepinv.synthesis.objective import Losses
from deepinv.tasks.batches import Batches
from deepinv.tasks.images import check_channels, evaluation_images, noise_images
from deepinv.tasks.measuring import Assessment
from deepinv.tasks.models import build_model, build_verifier, statistics_targets
from deepinv.tasks.recipes import build_synthesis


def _student(config: Config, model: Classifier, context: Context) -> Classifier | None:
    """The trained student that the disagreement term needs. Also refuses idle settings."""
    options = config.synthesis
    defaults = defaults_of(f"synthesis/{options.source}")
    for key in ("steps", "batch_size", "every", "warmup_rounds"):
        if (value := getattr(options, key)) != defaults[key]:
            raise JobError(
                f"synthesis.{key}={value} is for the rounds of task=distill. task=invert has "
                "task.steps and task.batch_size"
            )
    weight = options.terms.disagreement.weight
    if weight and (config.student.pretrained or config.student.weights):
        return build_model("student", config.student, context, model)
    if weight not in (0, defaults["terms"]["disagreement"]["weight"]):
        raise JobError(
            f"synthesis.terms.disagreement.weight={weight} needs a trained student to disagree "
            "with. Give student.weights, or student.pretrained=true"
        )
    return None


def _step_figures(synthesis: Synthesis, losses: Losses) -> dict[str, Tensor | float]:
    return {"loss": sum(losses.values()), **synthesis.figures(losses)}


def run(config: Config, context: Context) -> None:
    task, world = config.task, context.world
    assert isinstance(task, Invert)
    with world.together():
        model = build_model("model", config.model, context).eval()
        check_channels(model)
        targets = statistics_targets(config, model)
        plan = Batches(task, model.classes, context)
        student = _student(config, model, context)
        verifier = build_verifier(config.verifier, model, context)
        real = evaluation_images(config, model, context)
    synthesis = build_synthesis(
        model, task, config.synthesis, config.statistics, context, targets=targets, student=student
    )
    most = min(
        config.eval.batch_size, task.micro_batch or -(-task.batch_size // context.group.size)
    )
    assessment = partial(Assessment, model, verifier, targets, context, most=most)
    ours, noise, gallery = assessment(), assessment(), Gallery(model.classes)
    steps, batch_size = task.steps * len(plan.spans), task.images / len(plan.spans)

    with closing(synthesis), Reporter(config, context, steps, batch_size) as reporter:

        def watch(batch: int, step: int, losses: Losses) -> None:
            done = batch * task.steps + step + 1
            if reporter.advance(done) and step + 1 < task.steps:
                reporter.log(done, _step_figures(synthesis, losses))

        for index, (span, made) in enumerate(plan.make(synthesis, watch)):
            values, pixels = _step_figures(synthesis, made.losses), to_bytes(made.images)
            with world.together():
                if world.is_main:
                    folder = reporter.path / "images"
                    write_images(folder, pixels, made.labels, span.start, model.classes)
            shard = context.group.shard(len(span))
            ours.add(context.precision.from_bytes(pixels[shard]), made.labels[shard])
            if index == 0:
                images = noise_images(model, context.draws.at("noise"), shard, context)
                noise.add(images, made.labels[shard])
            grown = gallery.add(pixels, made.labels)
            values |= {"images/written": span.stop, "images/gap": ours.tally.gap}
            reporter.log((index + 1) * task.steps, values, gallery if grown else None)

        sets = {"synthetic": ours.figures(), "noise": noise.figures()}
        if real is not None:
            control = assessment()
            for images, labels in batches(real, most, context):
                control.add(images, labels)
            sets["real"] = control.figures()
            _share_classes(sets["synthetic"], sets["real"])
        results = {
            "images": task.images,
            **sets["synthetic"],
            "targets": "measured" if targets else "running",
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

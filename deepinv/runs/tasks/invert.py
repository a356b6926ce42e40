"""``task=invert``: write labelled images that the model takes for its training data."""

from statistics import fmean
from typing import Any

from deepinv.execution.context import Context
from deepinv.images.datasets import batches
from deepinv.images.loading import check_channels, read_eval_images
from deepinv.reporting.output import JobOutput
from deepinv.reporting.report import Report, describe
from deepinv.runs.config import Config, InvertConfig
from deepinv.runs.image_writer import ImageWriter
from deepinv.runs.limits import check_checkpoint_size
from deepinv.runs.model_builders import build_guidance, build_teacher, build_verifier
from deepinv.runs.task_run import TaskRun
from deepinv.synthesis.inversion import Inversion


def run(config: Config, context: Context, run: TaskRun) -> JobOutput:
    task, world = config.task, context.world
    assert isinstance(task, InvertConfig)
    with world.sync_errors():
        model = build_teacher(config, context)
        check_channels(model)
        verifier = build_verifier(config, model, context)
        guidance = build_guidance(config, model, context)
        real = read_eval_images(config.eval.data, model, context)
    check_checkpoint_size(config, model, context)
    inversion = Inversion(model, task, config, context, guidance, verifier)
    models = {"model": model, "verifier": verifier}
    inputs = {role: one.tensors() for role, one in models.items() if one} | guidance.inputs()
    networks = models | {"prior": guidance.prior, "student": guidance.student}
    with run.job(inversion.steps, inversion.batch_size, inputs, networks).running() as job:
        job.callbacks.on_message(describe(model))
        classes = model.classes if model.kind.has_classes else None
        ImageWriter(run.path / "images", classes, job).fill(inversion, task.images)
    sets = {"synthetic": inversion.synthetic.compute(), "noise": inversion.noise.compute()}
    if real is not None:
        control = inversion.evaluator()
        for images, labels in batches(real, inversion.most, context):
            control.add(images, labels)
        sets["real"] = control.compute()
        _share_classes(sets["synthetic"], sets["real"])
    results = {
        "images": task.images,
        **sets["synthetic"],
        "eval_images": 0 if real is None else len(real.labels),
        "controls": {name: one for name, one in sets.items() if name != "synthetic"},
    }
    gaps = {name: figures["gaps"] for name, figures in sets.items()}
    return JobOutput(Report.of(job, config, model, results, _lines(task, sets), gaps), {})


def _share_classes(synthetic: dict[str, Any], real: dict[str, Any]) -> None:
    """Average the real images' diversity over the classes that were made, where it has them."""
    shared = [
        v for label, v in real["class_diversity"].items() if label in synthetic["class_diversity"]
    ]
    if shared:
        real["diversity"] = fmean(shared)


def _lines(task: InvertConfig, sets: dict[str, dict[str, Any]]) -> dict[str, str]:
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

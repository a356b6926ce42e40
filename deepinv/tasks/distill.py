"""``task=distill``: train a student on images recovered from the teacher's statistics."""

import copy
from collections.abc import Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import Tensor

from deepinv.config import Config, Distill, Folder, Student
from deepinv.data.images import fingerprint
from deepinv.data.scoring import Score, score
from deepinv.errors import JobError, blaming
from deepinv.models.classifier import Classifier
from deepinv.models.export import export_program
from deepinv.models.weights import load_weights, save_weights
from deepinv.pruning.pruner import Pruner
from deepinv.run.reporter import Reporter
from deepinv.runtime.context import Context
from deepinv.runtime.costs import count_macs, latencies
from deepinv.runtime.modules import frozen
from deepinv.tasks.controls import Controls
from deepinv.tasks.images import example_images
from deepinv.tasks.lessons import Lessons
from deepinv.tasks.models import build_model, inputs_of
from deepinv.tasks.supplies import StoredSupply, Supply, SyntheticSupply, folder_supply


def run(config: Config, context: Context) -> None:
    with context.world.together():
        teacher = build_model("model", config.model, context)
        if config.student.source == "pruned":
            with blaming("student=pruned cannot copy the model"):
                student = copy.deepcopy(teacher).requires_grad_()
        else:
            student = build_model("student", config.student, context, teacher)
    distil(teacher, student, config, context)


def _pruner(teacher: Classifier, example: Tensor, options: Student, task: Distill) -> Pruner | None:
    if options.source == "pruned":
        with blaming(f"student.ratio={options.ratio}"):
            if options.ratio is None or options.name or options.factory or options.weights:
                raise JobError("student=pruned is cut from the model, and takes only a ratio")
            return Pruner(teacher, options.ratio, example)
    for key, value in (
        ("student.ratio", options.ratio),
        ("task.feature_weight", task.feature_weight),
    ):
        if value:
            raise JobError(f"{key}={value} is for student=pruned")
    return None


def distil(teacher: Classifier, student: Classifier, config: Config, context: Context) -> None:
    """Train ``student`` and write the run folder. ``teacher`` is left as it was."""
    task, world = config.task, context.world
    assert isinstance(task, Distill)
    example = example_images(teacher, context)
    controls = Controls.of(config, teacher, context)
    with world.together():
        lessons = Lessons(teacher, _pruner(teacher, example, config.student, task), config, context)
        if world.is_main and config.student.source != "fashion":
            with blaming("torch.export cannot write the student"), TemporaryDirectory() as folder:
                export_program(student, Path(folder, "trial.pt2"), like=student)
        supply = controls.own
        if supply is None and isinstance(config.synthesis, Folder):
            supply = folder_supply(config.synthesis, teacher, context)
    supply = supply or SyntheticSupply(teacher, student, config, context)
    evaluate = partial(
        score, data=controls.held_out, context=context, batch_size=config.eval.batch_size
    )
    untrained = copy.deepcopy(student)

    latest: list[Score] = []

    def watch(step: int, terms: Mapping[str, Tensor | float]) -> None:
        if reporter.advance(step):
            values = {f"loss/{name}": float(term) for name, term in terms.items()}
            figures, gallery = {"loss": sum(values.values()), **values, **supply.figures()}, None
            if reporter.evaluates(step):
                latest[:] = [evaluate(student)]
                figures |= latest[0].figures()
                gallery = supply.gallery() if world.is_main else None
            reporter.log(step, figures, gallery)

    inputs = inputs_of(config, model=teacher, student=untrained if config.student.weights else None)
    if isinstance(real := controls.reruns.get("real"), StoredSupply):
        inputs["task.data" if task.data else "eval.data"] = fingerprint(real.data)
    if isinstance(supply, StoredSupply):
        inputs["task.data" if controls.own is not None else "synthesis.data"] = fingerprint(
            supply.data
        )
    reporter = Reporter(config, context, task.steps, task.batch_size, inputs)
    with frozen(teacher), closing(supply), reporter:
        lessons.give(student, supply, reporter, watch)
        ours = latest[0] if latest else evaluate(student)
        with world.together():
            if world.is_main:
                save_weights(student.network, reporter.path / "student.safetensors")
                reloaded = copy.deepcopy(untrained)
                load_weights(reloaded.network, reporter.path / "student.safetensors")
                with blaming("student.safetensors is saved, but torch.export failed"):
                    export_program(reloaded, reporter.path / "student.pt2", like=student)

        def rerun(name: str, images: Supply) -> Classifier:
            reporter.say(f"control: the same student on {name} images")
            control = copy.deepcopy(untrained)
            lessons.give(control, images, reporter, control=name)
            if world.is_main:
                save_weights(control.network, reporter.control_path(name) / "student.safetensors")
            return control

        compared, control_line = controls.compare(student, rerun, config, context)
        theirs = evaluate(teacher)
        costs = _costs(student, teacher, example)
        results = {"teacher_accuracy": theirs.accuracy, "teacher_parameters": theirs.parameters}
        label = "" if controls.own is None else f" (control: trained on {task.control} images)"
        cost = "{:,} multiply-accumulates, {:.2f} ms".format
        reporter.finish(
            {**ours._asdict(), **results, **costs, "control": task.control, **compared},
            {
                "student": f"{ours}, {cost(costs['macs'], costs['latency_ms'])}{label}",
                "teacher": f"{theirs}, {cost(costs['teacher_macs'], costs['teacher_latency_ms'])}",
                **control_line,
            },
        )


def _costs(student: Classifier, teacher: Classifier, example: Tensor) -> dict[str, Any]:
    with frozen(student):
        ours, theirs = latencies([student, teacher], example[:1])
        return {
            "macs": count_macs(student, example),
            "teacher_macs": count_macs(teacher, example),
            "latency_ms": ours,
            "teacher_latency_ms": theirs,
        }

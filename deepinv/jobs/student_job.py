"""The job behind ``distill`` and ``prune``: train a student and its controls, and score them."""

from collections.abc import Mapping
from contextlib import closing
from functools import partial
from pathlib import Path

from torch import Tensor

from deepinv.callbacks.base import Callback, Job, StepMetrics
from deepinv.compression.baselines import Baselines
from deepinv.compression.distillation.distiller import Distiller
from deepinv.compression.distillation.forecast import plan_text
from deepinv.compression.holdout import make_holdout
from deepinv.compression.pruning.pruner import Pruner
from deepinv.compression.synthetic_providers import ReplayProvider
from deepinv.errors import error_context, setting
from deepinv.evaluation.accuracy import score
from deepinv.execution.context import Context
from deepinv.images.noise import example_images
from deepinv.jobs.arguments import Arguments
from deepinv.jobs.comparison import Comparison, advice
from deepinv.jobs.providers import existing_images
from deepinv.jobs.result import Result
from deepinv.jobs.session import settings_text
from deepinv.jobs.student_costs import measure_costs
from deepinv.models import program as export
from deepinv.models.image_model import ImageModel
from deepinv.models.weights.channel_plan import apply_plan, plans_of
from deepinv.models.weights.loading import save_weights
from deepinv.modules.copies import faithful_copy
from deepinv.options import DistillOptions
from deepinv.reporting.output import JobOutput, Writer
from deepinv.reporting.report import Report, VerdictSection, describe
from deepinv.synthesis.guidance import Guidance


def train_student(
    teacher: ImageModel,
    untrained: ImageModel,
    pruner: Pruner | None,
    images: Tensor | None,
    guidance: Guidance,
    arguments: Arguments[DistillOptions],
    context: Context,
    callbacks: Callback,
) -> Result:
    """Train copies of ``untrained``, on ``images`` if given. Every rank must call this."""
    task, options = arguments.task, arguments.options
    baselines = Baselines.of(teacher, task, options, context)
    with context.world.sync_errors(), error_context("torch.export cannot write the student"):
        if context.world.is_main:
            export.export_program(untrained)
    student = faithful_copy(untrained)
    provider = existing_images(images, baselines, teacher, options, guidance, context)
    provider = provider or ReplayProvider(teacher, student, task, options, context, guidance)
    comparison = Comparison(
        teacher, baselines.eval_images, task, options.eval, context, is_smaller=True
    )
    distiller = Distiller(teacher, pruner, task, options.jvp, context)
    evaluate = partial(
        score, data=baselines.eval_images, context=context, batch_size=options.eval.batch_size
    )

    def metrics(own: Mapping[str, Tensor | float], evaluates: bool) -> StepMetrics:
        values = {**own, **provider.metrics()}
        if not evaluates:
            return StepMetrics(values)
        return StepMetrics(values | evaluate(student).metrics(), provider.gallery())

    inputs = {
        "model": teacher.tensors(),
        **guidance.inputs(),
        **baselines.inputs(),
        **provider.inputs(),
    }
    job = Job(
        "distill", task.steps, task.batch_size, context, callbacks, inputs, settings_text(arguments)
    )
    job.networks = {
        "model": teacher,
        "prior": guidance.prior,
        "student": None if pruner else untrained,
    }
    controls = {name: faithful_copy(untrained) for name in baselines.reruns}
    with closing(provider), job.running():
        callbacks.on_message(describe(teacher, provider.source))
        callbacks.on_message(plan_text(teacher, untrained, task, options, provider.made, context))
        provider.prepare(job)
        distiller.fit(student, provider, job, metrics)
        for name, control in controls.items():
            callbacks.on_message(f"control: the same student on {name} images")
            distiller.fit(control, baselines.reruns[name], job, control=name)
        holdout = make_holdout(teacher, task, options, guidance, job)
    plain = with_stock_layers(student, untrained)
    evidence = comparison.evidence(plain, holdout)
    compared, control_line = baselines.compare(
        {"synthetic": student, **controls}, teacher, context, options.eval
    )
    costs = measure_costs(plain, teacher, example_images(teacher, context), context.world)
    results = comparison.summary(evidence, "teacher") | costs.figures
    results |= {"image_source": provider.source, "control": task.control, **compared}
    smaller = f"a lower {setting('ratio')}" if pruner else "a larger student"
    verdict = VerdictSection(
        comparison.table(evidence) + costs.table(),
        advice(evidence, f"more {setting('steps')}, or {smaller}"),
        costs.slowdown(),
    )
    lines = {
        "images": f"from {provider.source}" + ("" if baselines.own is None else " (a control)")
    }
    writers: dict[str, Writer] = {"student.safetensors": partial(save_weights, plain.network)}
    for name, control in controls.items():
        writers[f"controls/{name}/student.safetensors"] = partial(save_weights, control.network)
    writers["student.pt2"] = partial(_write_program, plain)
    if costs.onnx_file is not None:
        writers["student.onnx"] = partial(Path.write_bytes, data=costs.onnx_file)
    report = Report.of(job, options, teacher, results, lines | control_line, verdict=verdict)
    return Result(plain.for_user(), JobOutput(report, writers, context.group.rank))


def with_stock_layers(trained: ImageModel, untrained: ImageModel) -> ImageModel:
    """The trained weights in the caller's architecture, whose BatchNorm is not synchronized."""
    plain = faithful_copy(untrained)
    for plan in plans_of(trained.network)[len(plans_of(plain.network)) :]:
        apply_plan(plain.network, plan)
    plain.load_state_dict(trained.state_dict())
    return plain.eval()


def _write_program(student: ImageModel, path: Path) -> None:
    with error_context("student.safetensors is saved, but torch.export failed"):
        program = export.export_program(student)
    path.write_bytes(program)

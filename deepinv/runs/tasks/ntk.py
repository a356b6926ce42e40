"""``task=ntk``: the tangent kernel of a model on a folder of images, and a student's beside it."""

import json
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from deepinv.callbacks.base import StepMetrics
from deepinv.defaults import defaults_of
from deepinv.distributed.group import even_spans
from deepinv.errors import UserError, error_context, oom_hint, warn
from deepinv.execution.context import Context
from deepinv.execution.state import State
from deepinv.files import save_tensors
from deepinv.images.datasets import Images, Subset
from deepinv.images.folders import ImageFolder
from deepinv.images.gallery import gallery_as_seen
from deepinv.images.loading import read_images
from deepinv.images.provenance import are_synthetic
from deepinv.models.class_names import class_index
from deepinv.models.image_model import ImageModel
from deepinv.models.weights.loading import load_weights
from deepinv.modules.copies import faithful_copy
from deepinv.reporting.kernel_summary import summarise_kernels
from deepinv.reporting.output import JobOutput
from deepinv.reporting.report import Report
from deepinv.runs.config import Config, NtkConfig
from deepinv.runs.model_builders import build_model, build_student, keys_of
from deepinv.runs.task_run import TaskRun
from deepinv.tangent_kernel.kernel import ntk, trace_of

_MOST_VALUES = 2**31
_MOST_STEPS = 10
_MANY_LOGITS = 100


class _Logits(nn.Module):
    def __init__(self, model: ImageModel, chosen: Sequence[int]) -> None:
        super().__init__()
        self.model, self.chosen = model, list(chosen)

    def forward(self, images: Tensor) -> Tensor:
        return self.model.kind.scores(self.model(images))[:, self.chosen]


class _Kernels(dict[str, Tensor]):
    """The kernel of each model, over the logits done so far."""

    def state_dict(self) -> State:
        return dict(self)

    def load_state_dict(self, state: State) -> None:
        self.update(state)


def _models(config: Config, context: Context) -> dict[str, ImageModel]:
    model, options = build_model(config.model, context), config.student
    models = {"model": model}
    if options.source == "none" and (options.name or options.factory or options.weights):
        # As in the other tasks, a student with no source is the bundled one.
        given = {"name": options.name} if options.name else {}
        options = options.model_copy(update=defaults_of("student/fashion") | given)
    if options.source == "pruned":
        if options.weights is None:
            raise UserError("student=pruned needs its student.safetensors as student.weights")
        models["student"] = faithful_copy(model)
        with keys_of("student"):
            network, trust = models["student"].network, options.trust_pickle
            load_weights(network, options.weights, trust=trust, key=options.weights_key)
    elif options.source != "none":
        models["student"] = build_student(options, model, context)
    return {role: one.eval().requires_grad_() for role, one in models.items()}


def _chosen_logits(task: NtkConfig, model: ImageModel, images: int) -> list[int]:
    if not model.kind.has_classes:
        raise UserError(f"task=ntk needs logits, and the model's output is {model.kind.name}")
    given = task.classes or range(len(model.classes))
    logits = list(dict.fromkeys(class_index(one, model.classes) for one in given))
    values = images**2 * len(logits) ** {"trace": 0, "diagonal": 1, "full": 2}[task.kind]
    if values > _MOST_VALUES:
        raise UserError(
            f"task.kind={task.kind} on {images:,} images and {len(logits):,} logits has "
            f"{values:,} values, and the limit is {_MOST_VALUES:,}. Lower task.images, or name "
            "a few task.classes"
        )
    if len(logits) > _MANY_LOGITS and task.classes is None:
        warn(f"each of {len(logits):,} logits takes a backward pass. task.classes names fewer")
    return logits


def _evenly_spaced(data: Images, most: int) -> list[int]:
    order = data.labels.argsort(stable=True).tolist()
    return [order[span.start] for span in even_spans(len(order), most)]


def run(config: Config, context: Context, run: TaskRun) -> JobOutput:
    task, world = config.task, context.world
    assert isinstance(task, NtkConfig)
    folder = task.data or config.eval.data
    if folder is None:
        raise UserError("task=ntk needs a folder of images as task.data")

    def kernel_of(model: ImageModel, x: Tensor, chosen: Sequence[int], sync: bool) -> Tensor:
        with context.precision.autocast(), oom_hint("task.micro_batch"):
            options = {"kind": task.kind, "chunk_size": task.micro_batch}
            return ntk(_Logits(model, chosen), x, **options, sync=sync)  # type: ignore[arg-type]

    with world.sync_errors():
        models = _models(config, context)
        model, argument = models["model"], "data" if task.data else "eval_data"
        data = read_images(argument, folder, "t10k", model, context, labelled=False, streamed=True)
        indices = _evenly_spaced(data, task.images)
        logits = _chosen_logits(task, model, len(indices))
        images = context.precision.from_uint8(data.read(indices))
        for role, one in models.items():
            with error_context(f"{role} has no tangent kernel"):
                kernel_of(one, images[:2], logits[:1], sync=False)
        gallery = gallery_as_seen(
            Subset(data, indices), model, context.precision, are_synthetic(data)
        )

    # The trace and the diagonal are apart by logit, which gives the job its steps.
    spans = even_spans(len(logits), 1 if task.kind == "full" else _MOST_STEPS)
    work = [(role, span) for role in models for span in spans]
    kernels = _Kernels()
    inputs = {role: one.tensors() for role, one in models.items()} | {argument: [images]}
    with run.job(len(work), len(indices) / len(spans), inputs, models).running() as job:
        job.callbacks.on_state("kernels", kernels)
        with job.callbacks.around_loop():
            for step, (role, span) in enumerate(work[job.done :], job.done + 1):
                part = kernel_of(models[role], images, logits[span.start : span.stop], True).cpu()
                if role in kernels:
                    is_sum = task.kind == "trace"
                    part = kernels[role] + part if is_sum else torch.cat((kernels[role], part), 2)
                kernels[role] = part
                values = {f"ntk/{role}_diagonal": trace_of(part).diagonal().mean()}
                metrics = StepMetrics(values, gallery if step == len(work) else None)
                job.callbacks.on_step(step, lambda _, metrics=metrics: metrics, log=True)  # type: ignore[misc]
                job.callbacks.on_safe_point(step)
    with oom_hint("task.images", "the kernel's spectrum"):
        summary = summarise_kernels(kernels, task.kind)
    lines = {"images": f"{len(indices):,} of the {len(data.labels):,} in {folder}", **summary.lines}
    lines.setdefault("alignment", "none; name a student with student= or student.weights=")
    report = Report.of(job, config, model, summary.results, lines)
    with world.sync_errors():
        report.more_charts = summary.charts() if world.is_main else {}
    tensors = {"indices": torch.tensor(indices), "classes": torch.tensor(logits), **summary.tensors}
    paths = [data.paths[i] for i in indices] if isinstance(data, ImageFolder) else []
    files = [path.relative_to(folder).as_posix() for path in paths]
    writer = partial(save_tensors, tensors, metadata={"files": json.dumps(files)})
    return JobOutput(report, {"ntk.safetensors": writer})

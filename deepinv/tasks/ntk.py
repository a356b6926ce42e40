"""``task=ntk``: the tangent kernel of a model on a folder of images, and a student's beside it."""

import copy
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from deepinv.config import Config, Ntk, defaults_of
from deepinv.data.folders import ImageFolder
from deepinv.data.images import Images, Subset
from deepinv.distributed.group import even_spans
from deepinv.errors import JobError, blaming, sized_by, warn
from deepinv.models.classifier import Classifier
from deepinv.models.weights import load_weights
from deepinv.run.reporter import Reporter
from deepinv.runtime.context import Context
from deepinv.runtime.signals import signals
from deepinv.runtime.state import State
from deepinv.runtime.tensor_files import save_tensors
from deepinv.tangent_kernel.figures import alignment, centred, trace_of
from deepinv.tangent_kernel.kernel import ntk
from deepinv.tasks.batches import class_index
from deepinv.tasks.images import evaluation_folder, read_images
from deepinv.tasks.models import build_model, inputs_of
from deepinv.tasks.supplies import seen_gallery

_MOST_VALUES = 2**31
_MOST_STEPS = 10
_MANY_LOGITS = 100


class _Logits(nn.Module):
    def __init__(self, model: Classifier, chosen: Sequence[int]) -> None:
        super().__init__()
        self.model, self.chosen = model, list(chosen)

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images)[:, self.chosen]


class _Kernels(dict[str, Tensor]):
    """By role, over the logits done so far."""

    def state_dict(self) -> State:
        return dict(self)

    def load_state_dict(self, state: State) -> None:
        self.update(state)


def _models(config: Config, context: Context) -> dict[str, Classifier]:
    model, options = build_model("model", config.model, context), config.student
    models = {"model": model}
    if options.source == "none" and (options.name or options.factory or options.weights):
        # As in the other tasks, a student with no source is the bundled one.
        given = {"name": options.name} if options.name else {}
        options = options.model_copy(update=defaults_of("student/fashion") | given)
    if options.source == "pruned":
        if options.weights is None:
            raise JobError("student=pruned needs its student.safetensors as student.weights")
        models["student"] = copy.deepcopy(model)
        load_weights(models["student"].network, options.weights)
    elif options.source != "none":
        models["student"] = build_model("student", options, context, model)
    return {role: one.eval().requires_grad_() for role, one in models.items()}


def _chosen_logits(task: Ntk, model: Classifier, images: int) -> list[int]:
    given = task.classes or range(len(model.classes))
    logits = list(dict.fromkeys(class_index(one, model.classes) for one in given))
    values = images**2 * len(logits) ** {"trace": 0, "diagonal": 1, "full": 2}[task.kind]
    if values > _MOST_VALUES:
        raise JobError(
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


def _save(tensors: Mapping[str, Tensor], files: Sequence[Path], path: Path) -> None:
    metadata = {"files": json.dumps([str(file) for file in files])}
    with blaming(f"cannot write {path}"):
        save_tensors({k: v.cpu().contiguous() for k, v in tensors.items()}, path, metadata)


def run(config: Config, context: Context) -> None:
    task, world = config.task, context.world
    assert isinstance(task, Ntk)
    folder = task.data or evaluation_folder(config)
    if folder is None:
        raise JobError("task=ntk needs a folder of images as task.data")

    def kernel_of(model: Classifier, x: Tensor, chosen: Sequence[int], sync: bool) -> Tensor:
        with context.precision.autocast(), sized_by("task.micro_batch"):
            options = {"kind": task.kind, "chunk_size": task.micro_batch}
            return ntk(_Logits(model, chosen), x, **options, sync=sync)  # type: ignore[arg-type]

    with world.together():
        models = _models(config, context)
        model, key = models["model"], "task.data" if task.data else "eval.data"
        data = read_images(key, folder, "t10k", model, context, labelled=False, streamed=True)
        indices = _evenly_spaced(data, task.images)
        logits = _chosen_logits(task, model, len(indices))
        images = context.precision.from_bytes(data.read(indices))
        for role, one in models.items():
            with blaming(f"{role} has no tangent kernel"):
                kernel_of(one, images[:2], logits[:1], sync=False)
        gallery = seen_gallery(Subset(data, indices), model, context.precision.from_bytes)

    # The trace and the diagonal are apart by logit, which gives the job its steps.
    spans = even_spans(len(logits), 1 if task.kind == "full" else _MOST_STEPS)
    work = [(role, span) for role in models for span in spans]
    kernels = _Kernels()
    inputs = inputs_of(config, **models) | {key: [images]}
    with Reporter(config, context, len(work), len(indices) / len(spans), inputs) as reporter:
        reporter.keeper.track("kernels", kernels)
        with signals.deferred():
            for step, (role, span) in enumerate(work[reporter.done :], reporter.done + 1):
                part = kernel_of(models[role], images, logits[span.start : span.stop], True).cpu()
                if role in kernels:
                    is_sum = task.kind == "trace"
                    part = kernels[role] + part if is_sum else torch.cat((kernels[role], part), 2)
                kernels[role] = part
                reporter.advance(step)
                values = {f"ntk/{role}_diagonal": trace_of(part).diagonal().mean()}
                reporter.log(step, values, gallery if step == len(work) else None)
                reporter.keeper.point(step)
        with world.together():
            if world.is_main:
                files = [data.paths[i] for i in indices] if isinstance(data, ImageFolder) else []
                tensors = {"indices": torch.tensor(indices), "classes": torch.tensor(logits)}
                source = f"{len(indices):,} of the {len(data.labels):,} in {folder}"
                _finish(reporter, task, kernels, tensors, files, source)


def _finish(
    reporter: Reporter,
    task: Ntk,
    kernels: Mapping[str, Tensor],
    tensors: dict[str, Tensor],
    files: Sequence[Path],
    source: str,
) -> None:
    from deepinv.run import charts  # Matplotlib takes half a second, which only rank 0 should pay

    traces = {role: trace_of(kernel) for role, kernel in kernels.items()}
    spectra = {role: torch.linalg.eigvalsh(trace).flip(0) for role, trace in traces.items()}
    for role, kernel in kernels.items():
        prefix = "" if role == "model" else f"{role}_"
        tensors |= {f"{prefix}kernel": kernel, f"{prefix}eigenvalues": spectra[role]}
    _save(tensors, files, reporter.path / "ntk.safetensors")

    ours, values = traces["model"], spectra["model"]
    rank = float(values.sum().square() / values.square().sum().clamp(min=math.ulp(0)))
    lines = {
        "images": source,
        "kernel": f"{task.kind}, of shape {tuple(kernels['model'].shape)}",
        "spectrum": f"largest eigenvalue {values[0]:.4g}, effective rank {rank:.1f}",
        "alignment": "none; name a student with student= or student.weights=",
    }
    plain = about_mean = None
    if "student" in traces:
        plain = alignment(ours, traces["student"])
        about_mean = alignment(centred(ours), centred(traces["student"]))
        texts = ("undefined" if one is None else f"{one:.4f}" for one in (plain, about_mean))
        lines["alignment"] = "{} with the student; centred, {}".format(*texts)
    results = {
        "images": len(ours),
        "kind": task.kind,
        "largest_eigenvalue": float(values[0]),
        "effective_rank": rank,
        "alignment": plain,
        "centred_alignment": about_mean,
    }
    pictures = {"kernel": charts.heat_maps(traces), "spectrum": charts.spectra(spectra)}
    reporter.finish(results, lines, more_charts=pictures)

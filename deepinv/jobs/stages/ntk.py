"""``task=ntk``: the tangent kernel of a model on a folder of images, and a student's beside it."""

import json
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from deepinv.distributed.group import Group, even_spans
from deepinv.errors import UserError, error_context, oom_hint, setting, warn
from deepinv.events.job import Job, StepMetrics
from deepinv.execution.state import DictState
from deepinv.files import save_tensors
from deepinv.images.datasets import Images, Subset
from deepinv.images.folders import ImageFolder
from deepinv.images.gallery import gallery_as_seen
from deepinv.images.loading import read_images
from deepinv.images.provenance import are_synthetic
from deepinv.jobs.stage import Stage, State
from deepinv.models.class_names import class_index
from deepinv.models.image_model import ImageModel
from deepinv.options import NtkOptions
from deepinv.reporting.kernel_summary import summarise_kernels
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


def _chosen_logits(task: NtkOptions, model: ImageModel, images: int) -> list[int]:
    if not model.kind.has_classes:
        raise UserError(f"task=ntk needs logits, and the model's output is {model.kind.name}")
    given = task.classes or range(len(model.classes))
    logits = list(dict.fromkeys(class_index(one, model.classes) for one in given))
    values = images**2 * len(logits) ** {"trace": 0, "diagonal": 1, "full": 2}[task.kind]
    if values > _MOST_VALUES:
        raise UserError(
            f"{setting('kind')}={task.kind} on {images:,} images and {len(logits):,} logits has "
            f"{values:,} values, and the limit is {_MOST_VALUES:,}. "
            f"Lower {setting('images')}, or name a few {setting('classes')}"
        )
    if len(logits) > _MANY_LOGITS and task.classes is None:
        fewer = f"{setting('classes')} names fewer"
        warn(f"each of {len(logits):,} logits takes a backward pass. {fewer}")
    return logits


def _evenly_spaced(data: Images, most: int) -> list[int]:
    order = data.labels.argsort(stable=True).tolist()
    return [order[span.start] for span in even_spans(len(order), most)]


class Ntk(Stage):
    """Its steps are groups of logits, by which the trace and the diagonal fall apart."""

    def __init__(self, state: State) -> None:
        super().__init__(state)
        model, context = state.original, state.context
        self._task = task = state.plan.task_as(NtkOptions)
        if task.data is None:
            raise UserError(f"task=ntk needs a folder of images as {setting('data')}")
        with context.world.sync_errors():
            self._data = data = read_images(
                "data", task.data, "t10k", model, context, labelled=False, streamed=True
            )
            self._indices = _evenly_spaced(data, task.images)
            self._logits = _chosen_logits(task, model, len(self._indices))
            self._images = context.precision.from_uint8(data.read(self._indices))
            for role, one in state.networks.items():
                with error_context(f"{role} has no tangent kernel"):
                    self._kernel(one.eval().requires_grad_(), self._images[:2], range(1), Group())
            chosen = Subset(data, self._indices)
            self._gallery = gallery_as_seen(chosen, model, context.precision, are_synthetic(data))
        spans = even_spans(len(self._logits), 1 if task.kind == "full" else _MOST_STEPS)
        self._work = [(role, span) for role in state.networks for span in spans]
        self.steps, self.batch_size = len(self._work), len(self._indices) / len(spans)
        state.inputs["data"] = [self._images]

    def seconds(self) -> float:
        each = sum(map(self.state.forward_seconds, self.state.networks))
        return 5 * len(self._indices) * len(self._logits) * each

    def _kernel(self, model: ImageModel, x: Tensor, span: range, group: Group) -> Tensor:
        logits, task = _Logits(model, self._logits[span.start : span.stop]), self._task
        with self.state.context.precision.autocast(), oom_hint(setting("micro_batch")):
            return ntk(logits, x, kind=task.kind, chunk_size=task.micro_batch, **group.options)

    def run(self, job: Job) -> None:
        state, task, indices, data = self.state, self._task, self._indices, self._data
        kernels = DictState[Tensor]()  # of each model, over the logits done so far
        job.track("kernels", kernels)
        with job.loop():
            for step, (role, span) in enumerate(self._work[job.done :], job.done + 1):
                part = self._kernel(state.networks[role], self._images, span, job.context.group)
                part = part.cpu()
                if role in kernels:
                    is_sum = task.kind == "trace"
                    part = kernels[role] + part if is_sum else torch.cat((kernels[role], part), 2)
                kernels[role] = part
                values = {f"ntk/{role}_diagonal": trace_of(part).diagonal().mean()}
                metrics = StepMetrics(values, self._gallery if step == self.steps else None)
                job.step(step, lambda _, metrics=metrics: metrics, log=True)  # type: ignore[misc]
                job.safe_point(step)

        with oom_hint(setting("images"), "the kernel's spectrum"):
            summary = summarise_kernels(kernels, task.kind)
        state.summary |= summary.results
        state.lines["images"] = f"{len(indices):,} of the {len(data.labels):,} in {task.data}"
        state.lines |= summary.lines
        state.lines.setdefault("alignment", "none; name a student with student=")
        with state.context.world.sync_errors():
            state.charts = summary.charts() if state.context.world.is_main else {}
        tensors = {"indices": torch.tensor(indices), "classes": torch.tensor(self._logits)}
        paths = [data.paths[i] for i in indices] if isinstance(data, ImageFolder) else []
        files = json.dumps([path.relative_to(task.data or "").as_posix() for path in paths])
        state.files["ntk.safetensors"] = partial(
            save_tensors, tensors | summary.tensors, metadata={"files": files}
        )

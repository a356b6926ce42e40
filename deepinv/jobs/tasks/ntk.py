"""``task=ntk``: the tangent kernel of a model on a folder of images, and a student's beside it."""

import json
import time
from collections.abc import Sequence
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from deepinv.distributed.group import Group, even_spans
from deepinv.errors import UserError, error_context, oom_hint, setting, warn
from deepinv.execution.state import DictState
from deepinv.files import save_tensors
from deepinv.images.datasets import Images, Subset
from deepinv.images.folders import ImageFolder
from deepinv.images.gallery import gallery_as_seen
from deepinv.images.loading import read_images
from deepinv.images.provenance import are_synthetic
from deepinv.jobs import timing
from deepinv.jobs.folder_task import FolderTask
from deepinv.jobs.job import Job
from deepinv.jobs.networks import Networks
from deepinv.jobs.settings import Settings
from deepinv.jobs.stage import Setup, Stage, StageResult, State
from deepinv.models.class_names import class_index
from deepinv.models.image_model import ImageModel
from deepinv.options import AUTO, ClassChoice, Count
from deepinv.reporting.kernel_summary import summarise_kernels
from deepinv.tangent_kernel.kernel import ntk, trace_of

_MOST_VALUES = 2**31  # in a kernel
_MOST_STEPS = 10  # for each network
_MANY_LOGITS = 100  # with more, the user is warned of the time


class Ntk(FolderTask):
    """The empirical neural tangent kernel."""

    images: Count = 1000  # at most; of a larger folder, evenly spaced ones
    kind: Literal["trace", "diagonal", "full"] = "trace"  # which part of the kernel is saved
    classes: ClassChoice | None = None  # the logits to differentiate. By default all
    micro_batch: Count | None = None  # the most images whose Jacobian a rank holds at once

    shared_keys = ("student", "eval.data")

    def load_networks(self, outline: Settings, networks: Networks) -> None:
        networks.load_model(may_be_random=True)
        networks.check_runs_in_pytorch()
        if "student" in networks.modules or outline.student.source not in (AUTO, "none"):
            networks.load_student(outline.student, will_train=False)

    def stage_classes(self) -> dict[str, type[Stage]]:
        return {"ntk": NtkStage}


class _Logits(nn.Module):
    """The ``chosen`` logits of ``model``."""

    def __init__(self, model: ImageModel, chosen: Sequence[int]) -> None:
        super().__init__()
        self.model, self.chosen = model, list(chosen)

    def forward(self, images: Tensor) -> Tensor:
        return self.model.kind.scores(self.model(images))[:, self.chosen]


def _chosen_logits(task: Ntk, model: ImageModel, images: int) -> list[int]:
    """The indices of the logits to differentiate. A kernel that would be too large is refused."""
    if not model.kind.has_classes:
        raise UserError(f"task=ntk needs logits, and the model's output is {model.kind.name}")
    choices = task.classes or range(len(model.classes))
    logits = list(dict.fromkeys(class_index(choice, model.classes) for choice in choices))
    logit_axes = {"trace": 0, "diagonal": 1, "full": 2}[task.kind]
    values = images**2 * len(logits) ** logit_axes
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


def _evenly_spaced(data: Images, count: int) -> list[int]:
    """The indices of up to ``count`` images, in the order of their classes."""
    order = data.labels.argsort(stable=True).tolist()
    return [order[span.start] for span in even_spans(len(order), count)]


class NtkStage(Stage):
    """Computes each network's kernel.

    Each step takes some of the logits, since the trace and the diagonal split by logit.
    """

    task: Ntk

    def __init__(self, setup: Setup, state: State) -> None:
        super().__init__(setup, state)
        task, model, context = self.task, setup.original, self.context
        with context.world.sync_errors():
            data = read_images(
                "data", task.folder, "t10k", model, context, labelled=False, streamed=True
            )
            self._data = data
            self._indices = _evenly_spaced(data, task.images)
            self._logits = _chosen_logits(task, model, len(self._indices))
            self._images = context.precision.from_uint8(data.read(self._indices))
            for role, network in setup.networks.items():
                with error_context(f"{role} has no tangent kernel"):
                    network.eval().requires_grad_()
                    self._kernel(network, self._images[:2], span=range(1), group=Group())
            chosen = Subset(data, self._indices)
            self._gallery = gallery_as_seen(chosen, model, context.precision, are_synthetic(data))
        spans = even_spans(len(self._logits), 1 if task.kind == "full" else _MOST_STEPS)
        self._work = [(role, span) for role in setup.networks for span in spans]
        self.steps = len(self._work)
        self.image_source = str(task.folder)
        self.inputs = {"data": [self._images]}

    def seconds(self) -> float:
        count = timing.images_to_time(min(32, len(self._images)), self.setup.original, self.context)
        start = time.perf_counter()
        for network in self.setup.networks.values():
            self._kernel(network, self._images[:count], range(1), Group()).cpu()
        passes = len(self._images) * len(self._logits) / self.context.group.size
        return (time.perf_counter() - start) * passes / count

    def _kernel(self, model: ImageModel, images: Tensor, span: range, group: Group) -> Tensor:
        """The kernel of the logits in ``span``."""
        logits, task = _Logits(model, self._logits[span.start : span.stop]), self.task
        with self.context.precision.autocast(), oom_hint(setting("micro_batch")):
            return ntk(logits, images, kind=task.kind, chunk_size=task.micro_batch, **group.options)

    def _kernels(self, job: Job) -> dict[str, Tensor]:
        """The kernel of each network, by role."""
        group = self.context.group
        kernels = DictState[Tensor]()  # over the logits done so far
        job.track("kernels", kernels)
        done = DictState[int](steps=0)
        job.track("kernel steps", done)
        local_images = group.shard_sizes(len(self._images))[group.rank]
        with job.loop():
            for role, span in self._work[done["steps"] :]:
                part = self._kernel(self.setup.networks[role], self._images, span, group).cpu()
                if role not in kernels:
                    kernels[role] = part
                elif self.task.kind == "trace":
                    kernels[role] = kernels[role] + part
                else:
                    kernels[role] = torch.cat((kernels[role], part), 2)
                done["steps"] += 1
                if done["steps"] == self.steps:
                    job.show(self._gallery)
                metrics = {f"ntk/{role}_diagonal": trace_of(kernels[role]).diagonal().mean()}
                job.step({}, metrics.copy, images=local_images, log=True)
        return kernels

    def _file_names(self) -> list[str]:
        if not isinstance(self._data, ImageFolder):
            return []
        paths = (self._data.paths[index] for index in self._indices)
        return [path.relative_to(self.task.folder).as_posix() for path in paths]

    def run(self, job: Job) -> StageResult:
        kernels, world = self._kernels(job), self.context.world
        with oom_hint(setting("images"), "the kernel's spectrum"):
            summary = summarise_kernels(kernels, self.task.kind)
        with world.sync_errors():
            charts = summary.charts() if world.is_main else {}
        count, total = len(self._indices), len(self._data.labels)
        lines = {"images": f"{count:,} of the {total:,} in {self.task.folder}", **summary.lines}
        lines.setdefault("alignment", "none; name a student with student=")
        tensors = {"indices": torch.tensor(self._indices), "classes": torch.tensor(self._logits)}
        metadata = {"files": json.dumps(self._file_names())}
        writer = partial(save_tensors, tensors | summary.tensors, metadata=metadata)
        return StageResult(
            summary=summary.results, lines=lines, charts=charts, files={"ntk.safetensors": writer}
        )

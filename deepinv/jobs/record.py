"""What a running job has done and logged so far."""

import math
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import psutil
import torch
from torch import Tensor

from deepinv.distributed.collectives import all_gather_objects
from deepinv.errors import UserError, setting, warn
from deepinv.execution.context import Context
from deepinv.execution.progress import Metrics
from deepinv.execution.state import State
from deepinv.images.gallery import Gallery
from deepinv.jobs.loss_check import LossCheck, not_finite
from deepinv.jobs.settings import Settings
from deepinv.models.image_model import ImageModel

Row = dict[str, float]
_MOST_ROWS = 4000  # in memory, for the report's curves


class Steps(NamedTuple):
    """The job's steps that ended together: more than one if groups are made side by side."""

    done: int  # all steps so far
    number: int  # how many of them have just ended, which is none for work beside the job's steps
    is_closing: bool = False  # they stand for the stages that have no steps, such as a quantization

    def completes(self, period: int) -> bool:
        """Whether they end a period, which is ``period`` times as many steps as they are."""
        length = period * self.number
        return self.number > 0 and self.done // length > (self.done - self.number) // length


class ImageSet(NamedTuple):
    """The ``total`` images of a job's result, and the ``classes`` whose folders they go in."""

    total: int
    classes: tuple[str, ...] | None = None


def _merged_row(by_rank: list[Row], step: int) -> Row:
    """For each name, the mean over the ranks that report it."""
    reports: dict[str, list[float]] = {}
    for row in by_rank:
        for name, value in row.items():
            reports.setdefault(name, []).append(value)
    broken = [name for name, values in reports.items() if not all(map(math.isfinite, values))]
    if broken:
        terms = [name for name in broken if name.startswith("loss/")]
        if terms:
            raise not_finite(terms, step)
        raise UserError(f"{', '.join(broken)} not finite at step {step}")
    # A value that all ranks share is not rounded by a mean.
    return {
        name: values[0] if len(set(values)) == 1 else fmean(values)
        for name, values in reports.items()
    }


def _memory_gigabytes(device: torch.device) -> float:
    """The peak on a GPU, and the present resident size on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 1e9
    return psutil.Process().memory_info().rss / 1e9


@dataclass
class JobRecord:
    """A job's length, how far it has come, and what it has logged.

    Attributes:
        steps: The job's length, or ``None`` for as long as that is unknown.
        networks, inputs, folders: What must not change before the job resumes. They go by role,
            by Python argument and by key.
        gaps: The last logged gap of each layer.
        gallery: The latest images to show.
    """

    plan: Settings
    context: Context
    steps: int | None = 0
    networks: Mapping[str, ImageModel] = field(default_factory=dict)
    inputs: Mapping[str, Iterable[Tensor]] = field(default_factory=dict)
    folders: Mapping[str, Path] = field(default_factory=dict)
    image_set: ImageSet | None = None
    done: int = 0
    resumed: bool = False
    rows: list[Row] = field(default_factory=list)
    gaps: dict[str, float] = field(default_factory=dict)
    gallery: Gallery | None = None

    def __post_init__(self) -> None:
        self.losses = LossCheck(self.context.world.host_group)
        self._started = time.perf_counter()
        self._shown = 0  # how many images of the gallery have gone with a row
        self.restart_throughput()

    @property
    def seconds(self) -> float:
        """Over all starts."""
        return time.perf_counter() - self._started

    @property
    def last_step(self) -> float:
        return math.inf if self.steps is None else self.steps

    def restart_throughput(self) -> None:
        self._measured_from = self.done, time.perf_counter()
        self._images = 0  # that this rank has taken a step on since then

    def advance(self, steps: int, images: int) -> Steps:
        self.done += steps
        self._images += images
        return Steps(self.done, steps)

    def show(self, gallery: Gallery) -> None:
        if gallery is not self.gallery:
            self.gallery, self._shown = gallery, 0

    def take_new_gallery(self) -> Gallery | None:
        """The gallery, if it has images that have not yet gone with a row."""
        if self.gallery is None or len(self.gallery) == self._shown:
            return None
        self._shown = len(self.gallery)
        return self.gallery

    def log(self, metrics: Metrics) -> Row:
        """The row of the latest step, from each rank's ``metrics``. Every rank must call this."""
        world = self.context.world
        local = {name: float(value) for name, value in metrics.items()}
        self.losses.check()
        first_step, start = self._measured_from
        seconds = time.perf_counter() - start
        throughput = self._images / seconds, _memory_gigabytes(world.device)
        rows, throughputs = zip(
            *all_gather_objects((local, throughput), world.host_group), strict=True
        )

        row = {"step": self.done, **_merged_row(list(rows), self.done)}
        row["throughput/steps_per_second"] = (self.done - first_step) / seconds
        row["throughput/images_per_second"] = sum(rate for rate, _ in throughputs)
        for rank, (rate, gigabytes) in enumerate(throughputs):
            row[f"throughput/rank_{rank}/images_per_second"] = rate
            row[f"throughput/rank_{rank}/memory_gb"] = gigabytes
        self.restart_throughput()

        self.gaps = {
            name.removeprefix("gap/"): row[name] for name in row if name.startswith("gap/")
        }
        if len(self.rows) >= _MOST_ROWS:
            del self.rows[1::2]  # halves the resolution of the curves
        self.rows.append(row)
        return row

    def state_dict(self) -> State:
        return {
            "done": self.done,
            "seconds": self.seconds,
            "precision": self.context.precision.name,
            "gaps": self.gaps,
            "gallery": self.gallery.state_dict() if self.gallery else None,
        }

    def load_state_dict(self, state: State) -> None:
        self.done, self.gaps, self.resumed = state["done"], state["gaps"], True
        self._started = time.perf_counter() - state["seconds"]
        self.gallery = Gallery.from_state(state["gallery"]) if state["gallery"] else None
        self._shown = len(self.gallery or ())
        before, now = state["precision"], self.context.precision.name
        if now != before:
            warn(f"{setting('precision')}=auto was {before} so far, and is {now} on this hardware")

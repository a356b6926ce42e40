"""A pool of the latest synthetic images, which grows while a student learns from it."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from deepinv.compression.image_providers import ImageProvider
from deepinv.compression.pool_schedule import PoolSchedule
from deepinv.distributed.collectives import exchange_rows
from deepinv.distributed.group import Group
from deepinv.errors import oom_hint, setting
from deepinv.execution.context import Context
from deepinv.execution.precision import to_device
from deepinv.execution.progress import Metrics, Silent, StepProgress
from deepinv.execution.rng import RngKey
from deepinv.execution.state import Blob, PerRank, State, rank_metrics
from deepinv.images.folders import to_uint8
from deepinv.images.gallery import Gallery
from deepinv.synthesis.engine import Synthesis, Wave

_SHOWN = 128  # of the latest round's images, as many as could fill a gallery
# The student's loss has terms of these names too, as may synthesis or a term of the user's.
_STUDENT_TERMS = ("loss/jvp", "loss/distillation", "loss/features")


class ImageRing:
    """The latest ``capacity`` images, as bytes on ``device``.

    The ``ranks`` hold the slots in turn. If there are several, they must sample together, each its
    shard of ``batch_size`` images.
    """

    def __init__(self, capacity: int, device: torch.device, ranks: Group, batch_size: int) -> None:
        self._capacity, self._device = capacity, device
        self._ranks, self._batch_size = ranks, batch_size
        self._images = torch.empty(0)
        self._added = 0
        self._blocks: list[range] = []  # the numbers of the images that came together

    def __len__(self) -> int:
        return min(self._added, self._capacity)

    def _slots(self, numbers: range) -> np.ndarray:
        return np.arange(numbers.start, numbers.stop) % self._capacity

    def _index(self, values: np.ndarray) -> Tensor:
        return to_device(torch.from_numpy(values), self._device)

    def add(self, pixels: Tensor) -> Blob:
        """Every rank must add the same images. Returns their block of the state."""
        self._added += max(0, len(pixels) - self._capacity)  # which the rest would overwrite
        pixels, ranks = pixels[-self._capacity :].to(self._device), self._ranks
        if not len(self._images):
            local_capacity = math.ceil(self._capacity / ranks.size)
            with oom_hint(f"{setting('pool_size')}, or {setting('images')} if it is set"):
                self._images = pixels.new_empty(local_capacity, *pixels.shape[1:])
        numbers = range(self._added, self._added + len(pixels))
        rows, holders = np.divmod(self._slots(numbers), ranks.size)
        local = np.flatnonzero(holders == ranks.rank)
        self._images[self._index(rows[local])] = pixels[self._index(local)]
        self._added = numbers.stop
        oldest = self._added - self._capacity
        self._blocks = [block for block in (*self._blocks, numbers) if block.stop > oldest]
        return Blob(f"pool-{numbers.start}", pixels.cpu)

    def sample(self, rng: RngKey, shard: slice) -> Tensor:
        """The same images for ``shard``, however many ranks hold the pool."""
        if not len(self):
            raise RuntimeError("the pool is empty")
        ranks = self._ranks
        if ranks.size == 1:
            return self._images.index_select(0, self._index(rng.integers(shard, len(self)).numpy()))
        # Every rank draws the whole batch, and so knows what to send and what will arrive.
        slots = rng.integers(slice(0, self._batch_size), len(self)).numpy()
        rows, holders = np.divmod(slots, ranks.size)
        readers = np.repeat(np.arange(ranks.size), ranks.shard_sizes(self._batch_size))
        is_held_here = holders == ranks.rank
        arrived = exchange_rows(
            self._images.index_select(0, self._index(rows[is_held_here])),
            sent=np.bincount(readers[is_held_here], minlength=ranks.size).tolist(),
            received=np.bincount(holders[shard], minlength=ranks.size).tolist(),
            group=ranks,
        )
        order_of_arrival = holders[shard].argsort(kind="stable")
        place_in_arrivals = order_of_arrival.argsort()  # the inverse permutation
        return arrived.index_select(0, self._index(place_in_arrivals))

    def _read(self, numbers: range) -> Tensor:
        assert self._ranks.size == 1, "the blocks of a sharded pool are written as they are added"
        return self._images[self._index(self._slots(numbers))]

    def state_dict(self) -> State:
        """Loading adds the blocks in order, so newer images overwrite the oldest block's again."""
        blocks = [Blob(f"pool-{block.start}", partial(self._read, block)) for block in self._blocks]
        return {"first": self._blocks[0].start if blocks else 0, "batches": blocks}

    def load_state_dict(self, state: State) -> None:
        self._added = state["first"]
        for block in state["batches"]:
            self.add(block.read())


class ReplayPool(ImageProvider):
    """The images of ``synthesis``, made when ``schedule`` says. Call ``start`` first.

    A student samples ``batch_size`` of them at a time. ``classes`` are the names of the labels.
    """

    def __init__(
        self,
        synthesis: Synthesis,
        schedule: PoolSchedule,
        context: Context,
        *,
        batch_size: int,
        classes: tuple[str, ...],
    ) -> None:
        self._synthesis, self._schedule = synthesis, schedule
        self._context, self._classes = context, classes
        ranks = context.group if schedule.is_sharded else Group()
        self._ring = ImageRing(schedule.capacity, context.world.device, ranks, batch_size)
        self._metrics: dict[str, float] = {}  # the last step's, averaged over the latest round
        self._latest: list[Tensor] = []  # some bytes of the last wave, and their labels
        self._progress: StepProgress = Silent()

    def state_dict(self) -> State:
        return {
            "synthesis": self._synthesis.state_dict(),
            "pool": self._ring.state_dict(),
            "latest": self._latest,
            "figures": PerRank(self._metrics),
        }

    def load_state_dict(self, state: State) -> None:
        self._synthesis.load_state_dict(state["synthesis"])
        self._ring.load_state_dict(state["pool"])
        self._latest = state["latest"]
        self._metrics = rank_metrics(state["figures"], self._context.group)

    def _average_metrics(self, first_group: int, wave: Wave) -> None:
        """Over the round from ``first_group`` on, so that they are the same on any ranks."""
        images_so_far = wave.span.stop - self._synthesis.spans[first_group].start
        weight = len(wave.span) / images_so_far
        for name, value in self._synthesis.mean_metrics(wave).items():
            if name in _STUDENT_TERMS:
                name = name.replace("loss/", "loss/synthesis_")
            if name != "loss":
                self._metrics[name] = weight * value + (1 - weight) * self._metrics.get(name, value)

    def _keep(self, first_group: int, wave: Wave) -> Metrics:
        self._average_metrics(first_group, wave)
        pixels = self._synthesis.gather_wave(wave, to_uint8(wave.images))
        self._latest = [pixels[:_SHOWN].cpu(), self._synthesis.labels_of(wave.span[:_SHOWN])]
        first_kept = self._synthesis.spans[self._schedule.warmup_groups].start
        if wave.span.stop > first_kept:
            kept = pixels[max(0, first_kept - wave.span.start) :]
            self._progress.write_ahead(self._ring.add(kept))
        return {}

    def start(self, progress: StepProgress) -> None:
        """Make the images that come before the first step. Later rounds report to ``progress``."""
        self._progress, due = progress, self._schedule.made_before(0)
        progress.track("supply", self)
        if self._synthesis.finished < due:
            with progress.loop():
                keep = partial(self._keep, 0)
                self._synthesis.run_with_bar("synthesising images", due, progress, keep)
                progress.safe_point(force=True)

    def refill(self, step: int) -> None:
        due = self._schedule.made_before(step)
        if self._synthesis.finished < due:
            self._progress.safe_point()  # resets how often the ranks poll, for slower steps
            keep = partial(self._keep, self._schedule.made_before(step - 1))
            self._synthesis.run(due, self._progress, keep)

    def sample(self, rng: RngKey, shard: slice) -> Tensor:
        return self._context.precision.from_uint8(self._ring.sample(rng, shard))

    def metrics(self) -> Metrics:
        return self._metrics | {"pool/images": len(self._ring)}

    def gallery(self) -> Gallery:
        gallery = Gallery(self._classes, is_synthetic=True)
        gallery.add(*self._latest)
        return gallery

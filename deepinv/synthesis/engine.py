"""The synthesis loop, which shares groups of images among the ranks. Every job uses it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from deepinv.distributed.collectives import all_gather_objects, gather_rows
from deepinv.distributed.group import Group
from deepinv.distributed.launch import World
from deepinv.errors import UserError, oom_hint, setting
from deepinv.execution.progress import Metrics, StepProgress
from deepinv.execution.state import PerRank, State
from deepinv.synthesis.image_optimizer import ImageOptimizer
from deepinv.synthesis.loss import Losses
from deepinv.synthesis.stack import Stack
from deepinv.synthesis.unfinished import UnfinishedGroup, join_groups


class Wave(NamedTuple):
    """The groups that the ranks have just finished side by side.

    Attributes:
        span: The numbers of all their images. The ranks hold consecutive parts, in rank order.
        numbers, images, labels: This rank's part, which may be empty. The images are in [0, 1].
        metrics: This rank's losses and gaps at the last step.
    """

    span: range
    numbers: range
    images: Tensor
    labels: Tensor
    metrics: Metrics


@dataclass(eq=False)
class Synthesis:
    """Makes groups of images, in the order of their numbers. Every rank must make the same calls.

    Groups are independent, so a rank takes whole ones, up to ``groups_per_pass`` at a time, and
    its steps need no collective. With ``splits_groups``, all ranks work on one group instead, and
    merge its moments exactly.

    Attributes:
        spans: For each group, the numbers of its images.
        classes: The target classes, which take turns.
        steps: For each group.
        finished: How many groups are done.
    """

    optimizer: ImageOptimizer
    world: World
    image_size: tuple[int, int, int]
    spans: Sequence[range]
    classes: Sequence[int]
    steps: int
    splits_groups: bool
    groups_per_pass: int = 1
    finished: int = 0

    def __post_init__(self) -> None:
        self._stack: Stack | None = None  # this rank's part of the wave that is being made
        self._local_count = 0  # the images in that part
        self._steps_done = 0  # of that wave
        self._waiting: dict[int, UnfinishedGroup] = {}  # from a checkpoint, and not yet resumed
        self._steps_reported = 0  # of all groups together

    @property
    def wave_size(self) -> int:
        """How many groups the ranks make side by side."""
        return 1 if self.splits_groups else self.world.group.size * self.groups_per_pass

    def labels_of(self, numbers: range) -> Tensor:
        turns = torch.arange(numbers.start, numbers.stop) % len(self.classes)
        return torch.tensor(self.classes)[turns]

    def all_images(self, wave: Wave, local: Tensor) -> Tensor:
        """A tensor with a row for each image of ``wave``, from each rank's ``local`` rows."""
        counts = all_gather_objects(len(wave.numbers), self.world.host_group)
        return gather_rows(local, counts, self.world.group)

    def run(self, until: int, progress: StepProgress, keep: Callable[[Wave], Metrics]) -> None:
        """Make the groups below number ``until``. ``keep`` gets each wave, and adds to its log.

        The job's steps count the steps of each group, so their total is the same on any ranks.
        """
        while self.finished < until:
            groups = self._next_wave(until)
            with oom_hint(setting("micro_batch")):
                losses = self._optimise(groups, progress)
            progress.check_losses(losses)
            wave = self._finish(groups, losses)
            metrics = {**wave.metrics, **keep(wave)}
            self._report({}, metrics.copy, groups, progress, ends_wave=True)

    def run_as_phase(
        self, label: str, until: int, progress: StepProgress, keep: Callable[[Wave], Metrics]
    ) -> None:
        """``run``, with the waves counted off under ``label``."""
        for first in progress.iterate(label, range(self.finished, until, self.wave_size)):
            self.run(min(until, first + self.wave_size), progress, keep)

    def _next_wave(self, until: int) -> range:
        """The groups to make next, which have all had the same number of steps."""
        first = self.finished
        if self.splits_groups or first not in self._waiting:
            return range(first, min(until, first + self.wave_size))
        steps = self._waiting[first].steps
        alike = [group for group in self._waiting.values() if group.steps == steps]
        return range(first, min(until, first + len(alike), first + self.world.group.size))

    def _local_stack(self, wave: range) -> Stack | None:
        """This rank's part of ``wave``, if there are enough groups for it to have one."""
        if self.splits_groups:
            return Stack(wave, self.spans[wave.start : wave.stop], self.world.group)
        groups = wave[self.world.group.shard(len(wave))]
        return Stack(groups, self.spans[groups.start : groups.stop], Group()) if groups else None

    def _begin(self, wave: range) -> None:
        source, rng = self.optimizer.source, self.optimizer.rng
        resumed = {number: self._waiting.pop(number) for number in wave if number in self._waiting}
        self._steps_done = resumed[wave.start].steps if resumed else 0
        self._stack = stack = self._local_stack(wave)
        if stack is not None and resumed:
            source.resume(rng, stack, resumed[stack.groups.start].rows(stack.shard))
        elif stack is not None:
            source.start(rng, stack)
        self._local_count = len(self._local_numbers())

    def _optimise(self, groups: range, progress: StepProgress) -> Losses:
        """Take the steps of a wave. The last is not reported yet, and its losses are returned."""
        self._begin(groups)
        stack, losses = self._stack, Losses()
        labels = self.labels_of(self._local_numbers())
        for info in islice(self.optimizer.schedule.step_infos(self.steps), self._steps_done, None):
            if stack is not None:
                losses = self.optimizer.step(stack, labels, info)
            self._steps_done += 1
            if self._steps_done < self.steps:
                self._report(losses, partial(self._metrics, losses), groups, progress)
        return losses

    def _local_numbers(self) -> range:
        if self._stack is None:
            return range(0)
        return range(self._stack.images.start, self._stack.images.stop)

    def _metrics(self, losses: Losses) -> Metrics:
        if self._stack is None or not losses:
            return {}
        metrics = {f"loss/{name}": loss for name, loss in losses.items()}
        layers = self.optimizer.layer_metrics(self._stack, self.world.group.rank)
        return {"loss": sum(losses.values()), **metrics, **layers}

    def _finish(self, groups: range, losses: Losses) -> Wave:
        numbers, metrics = self._local_numbers(), self._metrics(losses)
        labels = self.labels_of(numbers)
        if self._stack is None:
            images = self.optimizer.loss.precision.place(torch.empty(0, *self.image_size))
        else:
            images = self.optimizer.finish(labels)
        if not all(all_gather_objects(bool(images.isfinite().all()), self.world.host_group)):
            raise UserError(
                f"images not finite at the end of group {groups.stop}. Lower the learning rates, "
                "or use a wider precision"
            )
        self._stack = None
        span = range(self.spans[groups[0]].start, self.spans[groups[-1]].stop)
        self.finished, self._steps_done = groups.stop, 0
        return Wave(span, numbers, images, labels, metrics)

    def _report(
        self,
        losses: Losses,
        metrics: Callable[[], Metrics],
        groups: range,
        progress: StepProgress,
        *,
        ends_wave: bool = False,
    ) -> None:
        """Tell of one step of ``groups``. Steps that a resumed job repeats count only once."""
        steps = self.finished * self.steps + len(groups) * self._steps_done
        steps += sum(group.steps for group in self._waiting.values())
        new_steps = max(0, steps - self._steps_reported)
        self._steps_reported += new_steps
        progress.step(losses, metrics, count=new_steps, images=self._local_count, log=ends_wave)

    def state_dict(self) -> State:
        """A pass of several groups is too large to save, and takes a GPU only seconds to repeat."""
        unfinished = []
        if self._stack is not None and self.groups_per_pass == 1:
            number, image_state = self._stack.groups.start, self.optimizer.source.image_state()
            unfinished.append(UnfinishedGroup(number, self._steps_done, image_state))
        if self.world.is_main:
            unfinished += self._waiting.values()
        return {
            "finished": self.finished,
            "steps_reported": self._steps_reported,
            "unfinished": PerRank([group._asdict() for group in unfinished]),
            "optimizer": self.optimizer.state_dict(),
        }

    def load_state_dict(self, state: State) -> None:
        self.finished, self._steps_reported = state["finished"], state["steps_reported"]
        self._waiting = join_groups(state["unfinished"])
        self.optimizer.load_state_dict(state["optimizer"])

    def close(self) -> None:
        self.optimizer.close()

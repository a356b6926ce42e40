"""The synthesis loop, which shares groups of images among the ranks. Every job uses it.

A *group* is the images that share one statistics loss, and its *span* is their numbers in the job.
A *stack* is the groups that one rank passes through the model together, and a *wave* is the stacks
of all ranks. The class ``Group`` is something else, a process group: here it is always ``ranks``.
"""

from collections import Counter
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
from deepinv.synthesis.unfinished import UnfinishedGroup, join_groups, split_stack, stacked_state

# A GPU's stack of many groups takes gigabytes to save. With fewer steps, repeating it is cheaper.
_MIN_STEPS_TO_SAVE_STACKS = 500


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
        classes: The target classes. Image ``i`` gets ``classes[i % len(classes)]``.
        steps: The optimisation steps of each group.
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
        self._groups = range(0)  # those of the wave that is being made
        self._stack: Stack | None = None  # this rank's part of that wave
        self._local_count = 0  # the images in that part
        self._steps_done = 0  # of that wave
        self._restored: dict[int, UnfinishedGroup] = {}  # by number, until they are resumed
        self._steps_reported = 0  # of all groups together

    @property
    def wave_size(self) -> int:
        """How many groups the ranks make side by side."""
        return 1 if self.splits_groups else self.world.group.size * self.groups_per_pass

    def labels_of(self, numbers: range) -> Tensor:
        turns = torch.arange(numbers.start, numbers.stop) % len(self.classes)
        return torch.tensor(self.classes)[turns]

    def gather_wave(self, wave: Wave, local: Tensor) -> Tensor:
        """A tensor with a row for each image of ``wave``, from each rank's ``local`` rows."""
        counts = all_gather_objects(len(wave.numbers), self.world.host_group)
        return gather_rows(local, counts, self.world.group)

    def mean_metrics(self, wave: Wave) -> dict[str, float]:
        """The metrics of ``wave``, averaged over the images of all ranks."""
        weight = 1 if self.splits_groups else len(wave.numbers)  # a shard's are weighted already
        local = {name: float(value) for name, value in wave.metrics.items()}
        sums, weights = Counter[str](), Counter[str]()
        for rank_weight, metrics in all_gather_objects((weight, local), self.world.host_group):
            sums.update({name: rank_weight * value for name, value in metrics.items()})
            weights.update(dict.fromkeys(metrics, rank_weight))
        return {name: total / weights[name] for name, total in sums.items()}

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
            self._report({}, partial(dict, metrics), groups, progress, ends_wave=True)

    def run_with_bar(
        self, label: str, until: int, progress: StepProgress, keep: Callable[[Wave], Metrics]
    ) -> None:
        """``run``, with a progress bar of its own, which has ``label`` and counts the waves."""
        for first in progress.iterate(label, range(self.finished, until, self.wave_size)):
            self.run(min(until, first + self.wave_size), progress, keep)

    def _steps_of(self, group: int) -> int:
        """How many an earlier start has taken on it."""
        return self._restored[group].steps if group in self._restored else 0

    def _next_wave(self, until: int) -> range:
        """The consecutive groups to make next, which have all had the same number of steps."""
        first = self.finished
        end = min(until, first + self.wave_size)
        for group in range(first + 1, end):
            if self._steps_of(group) != self._steps_of(first):
                return range(first, group)
        return range(first, end)

    def _local_stack(self, groups: range) -> Stack | None:
        """This rank's part of a wave, if that has enough ``groups`` for it to have one."""
        if self.splits_groups:
            return Stack(groups, self.spans[groups.start : groups.stop], self.world.group)
        local = groups[self.world.group.shard(len(groups))]
        return Stack(local, self.spans[local.start : local.stop], Group()) if local else None

    def _begin(self, groups: range) -> None:
        source, rng = self.optimizer.source, self.optimizer.rng
        self._groups, self._steps_done = groups, self._steps_of(groups.start)
        self._stack = stack = self._local_stack(groups)
        if stack is not None and self._steps_done:
            source.resume(rng, stack, stacked_state(self._restored, stack))
        elif stack is not None:
            source.start(rng, stack)
        for group in groups:
            self._restored.pop(group, None)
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
        steps += sum(group.steps for group in self._restored.values())
        new_steps = max(0, steps - self._steps_reported)
        self._steps_reported += new_steps
        progress.step(losses, metrics, count=new_steps, images=self._local_count, log=ends_wave)

    def state_dict(self) -> State:
        has_stacks = len(self._groups) > self.world.group.size
        is_worth_saving = not has_stacks or self._steps_done >= _MIN_STEPS_TO_SAVE_STACKS
        unfinished = []
        if self._stack is not None and is_worth_saving:
            image_state = self.optimizer.source.image_state()
            unfinished += split_stack(self._stack, self._steps_done, image_state)
        if self.world.is_main:
            unfinished += self._restored.values()
        return {
            "finished": self.finished,
            "steps_reported": self._steps_reported,
            "unfinished": PerRank([group._asdict() for group in unfinished]),
            "optimizer": self.optimizer.state_dict(),
        }

    def load_state_dict(self, state: State) -> None:
        self.finished, self._steps_reported = state["finished"], state["steps_reported"]
        self._restored = join_groups(state["unfinished"])
        self.optimizer.load_state_dict(state["optimizer"])

    def close(self) -> None:
        self.optimizer.close()

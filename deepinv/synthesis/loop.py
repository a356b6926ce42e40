"""The synthesis loop: optimise an image source against an objective, a batch at a time."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from deepinv.distributed.collectives import gather_objects, gather_shards
from deepinv.errors import JobError, sized_by
from deepinv.runtime.state import State
from deepinv.statistics.tally import Tally
from deepinv.synthesis.augment import View
from deepinv.synthesis.objective import Losses, Objective
from deepinv.synthesis.schedule import Schedule, Tick
from deepinv.synthesis.source import Source


class Round(NamedTuple):
    """The whole batch, on every rank, and this rank's weighted losses at the last step."""

    images: Tensor
    labels: Tensor
    losses: Losses


class Synthesis:
    """With a ``history``, each batch is matched together with those before it."""

    def __init__(
        self,
        source: Source,
        view: View,
        schedule: Schedule,
        objective: Objective,
        history: Tally | None = None,
    ) -> None:
        self._source, self._view, self._schedule = source, view, schedule
        self.objective, self._history, self._made = objective, history, 0
        self._unfinished: list[int] | None = None  # a batch's number, its size and its steps done

    def state_dict(self) -> State:
        has_source = self._unfinished is not None or self._source.outlives_batches
        return {
            "made": self._made,
            "history": self._history and self._history.state_dict(),
            "unfinished": self._unfinished,
            "source": self._source.state_dict() if has_source else None,
        }

    def load_state_dict(self, state: State) -> None:
        self._made, self._unfinished = state["made"], state["unfinished"]
        if self._history is not None:
            self._history.load_state_dict(state["history"])
        if self._unfinished is not None:
            self.begin(*self._unfinished[:2])
        if state["source"] is not None:
            self._source.load_state_dict(state["source"])

    def begin(self, index: int, count: int) -> None:
        """Start batch number ``index``, of ``count`` images."""
        context = self.objective.context
        self._source.restart(context.draws.at("source", index), context.group.shard(count))
        if self._history is not None:
            share = min(self._history.memory, self._made / (self._made + count))
            self.objective.statistics.carry(self._history.moments, share)

    def step(self, index: int, labels: Tensor, tick: Tick) -> Losses:
        source, context = self._source, self.objective.context
        draws = context.begin("synthesis", index, tick.step)
        images = source.render(tick)
        views = self._view(images, draws, context.group.shard(len(labels)), tick)
        losses = self.objective.backward(images, views, labels, draws, source.descent)
        source.update(tick)
        return losses

    def run(
        self,
        index: int,
        labels: Tensor,
        steps: int,
        watch: Callable[[int, Losses], None] | None = None,
    ) -> Round:
        """Make or finish batch number ``index``, an image for each of ``labels``, on all ranks.

        ``watch`` follows each step. After all but the last, it may take a ``state_dict``.
        """
        done = 0 if self._unfinished is None else self._unfinished[2]
        with sized_by("task.micro_batch"):
            if not done:
                self.begin(index, len(labels))
            for tick in islice(self._schedule.ticks(steps), done, None):
                losses = self.step(index, labels, tick)
                self._unfinished = [index, len(labels), tick.step + 1]
                if watch is not None:
                    watch(tick.step, losses)
        self._unfinished = None
        images, group = self._source.result(), self.objective.context.group
        self._check(images, losses, index)
        self._remember(images, len(labels))
        return Round(gather_shards(images, len(labels), group), labels, losses)

    def _check(self, images: Tensor, losses: Losses, index: int) -> None:
        values = {f"loss/{name}": loss for name, loss in losses.items()} | {"images": images}
        own = {name for name, value in values.items() if not value.isfinite().all()}
        if broken := set().union(*gather_objects(own, self.objective.context.group)):
            raise JobError(
                f"{', '.join(sorted(broken))} not finite at the end of batch {index + 1}. Lower "
                "the learning rates, or use a wider precision"
            )

    def _remember(self, images: Tensor, total: int) -> None:
        self._made += total
        if self._history is not None:
            with self._history.record():
                for part in images.split(self.objective.micro_batch or total)[: len(images)]:
                    self.objective.teacher(part)

    def figures(self, losses: Losses) -> dict[str, Tensor | float]:
        """What to log of the latest step, whose ``losses`` these are."""
        stats, rank = self.objective.statistics, self.objective.context.group.rank
        values: dict[str, Tensor | float] = {f"loss/{name}": one for name, one in losses.items()}
        values |= {f"gap/{name}": gap for name, gap in stats.layer_losses().items()}
        for loss in stats.replica_losses().values():
            values[f"replica/{rank}/statistics"] = loss.detach()
        return values

    def close(self) -> None:
        self.objective.statistics.close()


def balanced_labels(start: int, count: int, classes: Sequence[int]) -> Tensor:
    """Labels for images ``start`` to ``start + count`` of a run: the classes in turn."""
    return torch.tensor([classes[index % len(classes)] for index in range(start, start + count)])

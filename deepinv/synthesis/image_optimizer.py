"""The synthesis loop: optimise an image source against an objective, a batch at a time."""

from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from deepinv.distributed.collectives import all_gather_objects, gather_shards
from deepinv.errors import UserError, oom_hint, setting
from deepinv.execution.state import State
from deepinv.images.views import View
from deepinv.synthesis.image_source import ImageSource
from deepinv.synthesis.loss import Losses, SynthesisLoss
from deepinv.synthesis.schedule import Schedule, StepInfo


class SyntheticBatch(NamedTuple):
    """The whole batch, on every rank, and this rank's weighted losses at the last step."""

    images: Tensor
    labels: Tensor
    losses: Losses


class ImageOptimizer:
    """Gradient descent on images: render, augment, take the loss, and update the source.

    If the statistics ``carry``, each batch is matched together with those before it.
    """

    def __init__(
        self,
        source: ImageSource,
        view: View,
        schedule: Schedule,
        loss_fn: SynthesisLoss,
        carry: bool = False,
    ) -> None:
        self._source, self._view, self._schedule = source, view, schedule
        self.loss_fn, self._carry, self._made = loss_fn, carry, 0
        self._unfinished: list[int] | None = None  # a batch's number, its size and its steps done

    def state_dict(self) -> State:
        has_source = self._unfinished is not None or self._source.outlives_batches
        return {
            "made": self._made,
            "history": self.loss_fn.statistics.state_dict() if self._carry else None,
            "unfinished": self._unfinished,
            "source": self._source.state_dict() if has_source else None,
        }

    def load_state_dict(self, state: State) -> None:
        self._made, self._unfinished = state["made"], state["unfinished"]
        history = state["history"] or {}
        if "moments" in history:  # version 0.3 and earlier counted values, and not images
            history = {"all": {k: [self._made, *x[1:]] for k, x in history["moments"].items()}}
        self.loss_fn.statistics.load_state_dict(history)
        if self._unfinished is not None:
            self.begin(*self._unfinished[:2])
        if state["source"] is not None:
            self._source.load_state_dict(state["source"])

    def begin(self, index: int, count: int) -> None:
        """Start batch number ``index``, of ``count`` images."""
        context = self.loss_fn.context
        self._source.restart(context.rng.at("source", index), context.group.shard(count))

    def step(self, index: int, labels: Tensor, info: StepInfo) -> Losses:
        source, context = self._source, self.loss_fn.context
        rng = context.begin("synthesis", index, info.step)
        images = source.render(info)
        views = self._view(images, rng, context.group.shard(len(labels)), info.size, info.progress)
        losses = self.loss_fn.backward(images, views, labels, rng, source.optimizer)
        source.update(info)
        return losses

    def run(
        self,
        index: int,
        labels: Tensor,
        steps: int,
        on_step: Callable[[int, Losses], None] | None = None,
    ) -> SyntheticBatch:
        """Make or finish batch number ``index``, an image for each of ``labels``, on all ranks.

        ``on_step`` follows each step. After all but the last, it may take a ``state_dict``.
        """
        done = 0 if self._unfinished is None else self._unfinished[2]
        with oom_hint(setting("micro_batch")):
            if not done:
                self.begin(index, len(labels))
            for info in islice(self._schedule.step_infos(steps), done, None):
                losses = self.step(index, labels, info)
                self._unfinished = [index, len(labels), info.step + 1]
                if on_step is not None:
                    on_step(info.step, losses)
        self._unfinished = None
        images, group = self._source.result(), self.loss_fn.context.group
        self._check(images, losses, index)
        self._remember(images, labels)
        return SyntheticBatch(gather_shards(images, len(labels), group), labels, losses)

    def _check(self, images: Tensor, losses: Losses, index: int) -> None:
        values = {f"loss/{name}": loss for name, loss in losses.items()} | {"images": images}
        own = {name for name, value in values.items() if not value.isfinite().all()}
        if broken := set().union(*all_gather_objects(own, self.loss_fn.context.group)):
            raise UserError(
                f"{', '.join(sorted(broken))} not finite at the end of batch {index + 1}. Lower "
                "the learning rates, or use a wider precision"
            )

    def _remember(self, images: Tensor, labels: Tensor) -> None:
        self._made += len(labels)
        if self._carry:
            own = self.loss_fn.statistics_labels(labels)
            with torch.no_grad(), self.loss_fn.statistics.remembering(own):
                for part in images.split(self.loss_fn.micro_batch or len(labels))[: len(images)]:
                    self.loss_fn.teacher(part)

    def metrics(self, losses: Losses) -> dict[str, Tensor | float]:
        """What to log of the latest step, whose ``losses`` these are."""
        stats, rank = self.loss_fn.statistics, self.loss_fn.context.group.rank
        values: dict[str, Tensor | float] = {f"loss/{name}": one for name, one in losses.items()}
        values |= {f"gap/{name}": gap for name, gap in stats.layer_losses().items()}
        for loss in stats.replica_losses().values():
            values[f"replica/{rank}/statistics"] = loss.detach()
        return values

    def close(self) -> None:
        self.loss_fn.statistics.close()

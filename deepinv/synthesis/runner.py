"""Drive synthesis batch by batch, and tell the job of each step. Every job uses this."""

from collections.abc import Sequence

import torch
from torch import Tensor

from deepinv.events.job import Job, StepMetrics
from deepinv.synthesis.image_optimizer import ImageOptimizer, SyntheticBatch
from deepinv.synthesis.loss import Losses

_STUDENT_TERMS = ("jvp", "distillation", "features")


class SynthesisRunner:
    """The driver of synthesis.

    Makes batch after batch, in ``steps`` steps each. The ``classes`` take turns.
    """

    def __init__(self, optimizer: ImageOptimizer, classes: Sequence[int], steps: int) -> None:
        self.optimizer, self._classes, self._steps = optimizer, classes, steps
        self.batches = 0
        self.metrics: dict[str, Tensor | float] = {}

    def next_batch(self, span: range, job: Job, inside: int | None = None) -> SyntheticBatch:
        """Make or finish the images with the numbers in ``span``. Every rank must call this.

        Its steps are the job's own, unless they run ``inside`` a step of a student's training.
        The last is left for the caller to announce, with ``metrics``, once the images are stored.
        """

        def named(losses: Losses) -> Losses:
            clashes = () if inside is None else _STUDENT_TERMS
            return {f"synthesis_{k}" if k in clashes else k: v for k, v in losses.items()}

        def metrics(losses: Losses) -> dict[str, Tensor | float]:
            total = {"loss": sum(losses.values())} if inside is None else {}
            return {**total, **self.optimizer.metrics(named(losses))}

        def on_step(step: int, losses: Losses) -> None:
            number = self.batches * self._steps + step + 1 if inside is None else inside
            job.losses(number, named(losses))
            if step + 1 == self._steps:
                job.check_losses()
            elif inside is None:
                job.step(number, lambda _: StepMetrics(metrics(losses)))
                job.safe_point(number)
            else:
                job.safe_point(inside - 1, ends_step=False)

        labels = torch.tensor([self._classes[index % len(self._classes)] for index in span])
        batch = self.optimizer.run(self.batches, labels, self._steps, on_step)
        self.metrics = metrics(batch.losses)
        self.batches += 1
        return batch

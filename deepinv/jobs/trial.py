"""The images on which a stage chooses between results. Those of the verdict stay unseen."""

import math

from deepinv.compression.holdout import drawn_set
from deepinv.evaluation.fidelity import Agreement, Comparison
from deepinv.evaluation.verdict import PASSING_ERROR
from deepinv.events.job import Job
from deepinv.models.image_model import ImageModel, ModelBase
from deepinv.options import CompressionOptions
from deepinv.statistics.targets import Targets

_PIXELS, _FEWEST, _MOST, _STEPS = 2**19, 12, 32, 6


class Trial:
    """Compares models with ``original`` on drawn images. Every rank must make the same calls."""

    def __init__(self, original: ImageModel, job: Job, targets: Targets | None) -> None:
        task, self._kind = job.plan.task_as(CompressionOptions), original.kind
        self.mark = self._kind.passing_fidelity if task.min_fidelity is None else task.min_fidelity
        count = min(_MOST, max(_FEWEST, _PIXELS // math.prod(original.input_size[1:])))
        images = drawn_set(
            original,
            count,
            job.context,
            "trial",
            steps=_STEPS,
            targets=targets,
            micro_batch=getattr(task, "micro_batch", None),
            progress=job.progress,
        )
        how = {"held_back": True, "retrained": task.ratio is not None}
        self._compare = Comparison(original, images, job.context, job.plan.eval.batch_size, **how)

    def __call__(self, model: ModelBase) -> Agreement:
        return self._compare(model)

    def is_enough(self, seen: Agreement, margin: float | None) -> bool:
        """Whether it would pass with ``margin`` times the error, or without one, not fail."""
        factor = margin * self._compare.uncertainty if margin else 1.0
        clears = self._kind.scaled(seen.fidelity.value, factor) >= self.mark or not seen.responds
        return clears and factor * seen.error.value <= PASSING_ERROR

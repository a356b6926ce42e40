"""Where a student's images come from: synthesis, or the noise and real data of a control."""

import math

from torch import Tensor

from deepinv.config import Config, Distill
from deepinv.data.folders import to_bytes
from deepinv.data.images import Images
from deepinv.distillation.pool import ReplayPool
from deepinv.errors import JobError
from deepinv.models.classifier import Classifier
from deepinv.run.pictures import Gallery
from deepinv.runtime.context import Context
from deepinv.runtime.draws import Draws
from deepinv.synthesis.loop import balanced_labels
from deepinv.tasks.images import noise_images, read_images
from deepinv.tasks.models import statistics_targets
from deepinv.tasks.recipes import build_synthesis


class Supply:
    def sample(self, draws: Draws, shard: slice) -> Tensor:
        """Images in [0, 1] for the global indices in ``shard``."""
        raise NotImplementedError

    def refill(self, step: int) -> None:
        """Called on every rank before each of the student's steps."""

    def figures(self) -> dict[str, Tensor | float]:
        return {}

    def gallery(self) -> Gallery | None:
        return None

    def close(self) -> None:
        pass


class SyntheticSupply(Supply):
    """A replay pool that gains a synthetic batch every few steps."""

    def __init__(
        self, teacher: Classifier, student: Classifier, config: Config, context: Context
    ) -> None:
        task, options = config.task, config.synthesis
        assert isinstance(task, Distill)
        self._options, self._classes = options, teacher.classes
        with context.world.together():
            targets = statistics_targets(config, teacher)
        self._synthesis = build_synthesis(
            teacher, task, options, config.statistics, context, targets=targets, student=student
        )
        rounds = math.ceil(task.steps / options.every)
        self._pool = ReplayPool(min(task.pool_size, rounds * options.batch_size))
        self._rounds = 0

    def refill(self, step: int) -> None:
        options = self._options
        if step % options.every:
            return
        for _ in range(1 + (options.warmup_rounds if step == 0 else 0)):
            start = self._rounds * options.batch_size
            labels = balanced_labels(start, options.batch_size, range(len(self._classes)))
            self._latest = self._synthesis.run(self._rounds, labels, options.steps)
            self._rounds += 1
        self._pool.add(self._latest.images)

    def sample(self, draws: Draws, shard: slice) -> Tensor:
        return self._pool.sample(draws, shard)

    def figures(self) -> dict[str, Tensor | float]:
        """Those of the last synthesis step."""
        taken = ("jvp", "distillation")  # by the student's own terms
        losses = {f"synthesis_{k}" if k in taken else k: v for k, v in self._latest.losses.items()}
        return self._synthesis.figures(losses) | {"pool/images": len(self._pool)}

    def gallery(self) -> Gallery:
        gallery = Gallery(self._classes)
        gallery.add(to_bytes(self._latest.images), self._latest.labels)
        return gallery

    def close(self) -> None:
        self._synthesis.close()


class NoiseSupply(Supply):
    def __init__(self, teacher: Classifier, context: Context) -> None:
        self._teacher, self._context = teacher, context

    def sample(self, draws: Draws, shard: slice) -> Tensor:
        return noise_images(self._teacher, draws, shard, self._context)


class RealSupply(Supply):
    def __init__(self, data: Images, context: Context) -> None:
        self._data, self._precision = data, context.precision

    def sample(self, draws: Draws, shard: slice) -> Tensor:
        chosen = draws.integers(shard, len(self._data.labels)).tolist()
        return self._precision.from_bytes(self._data.read(chosen))


def control_supply(task: Distill, teacher: Classifier, context: Context) -> Supply | None:
    if (task.control == "real") != (task.data is not None):
        raise JobError(
            f"task.control={task.control} with task.data={task.data or 'null'}: real training "
            "images are for task.control=real, and it needs them. To score on a folder, set "
            "eval.data"
        )
    if task.data is not None:
        return RealSupply(read_images("task.data", task.data, "train", teacher, context), context)
    return NoiseSupply(teacher, context) if task.control == "noise" else None

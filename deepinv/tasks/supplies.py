"""Where a student's images come from: synthesis, or the noise and real data of a control."""

import math
from functools import partial

import torch
from PIL.Image import Image
from torch import Tensor

from deepinv.config import Config, Distill
from deepinv.distillation.pool import ReplayPool
from deepinv.errors import JobError
from deepinv.models.classifier import Classifier
from deepinv.run.pictures import class_grid
from deepinv.runtime.context import Context
from deepinv.runtime.draws import Draws
from deepinv.statistics.layers import are_untrained, find_layers
from deepinv.statistics.recorder import FeatureStatistics
from deepinv.synthesis import terms
from deepinv.synthesis.augment import jitter
from deepinv.synthesis.generator import Generator
from deepinv.synthesis.loop import Synthesis, balanced_labels
from deepinv.tasks.images import read_images


class Supply:
    def sample(self, draws: Draws, shard: slice) -> Tensor:
        """Images in [0, 1] for the global indices in ``shard``."""
        raise NotImplementedError

    def refill(self, step: int) -> None:
        """Called on every rank before each of the student's steps."""

    def figures(self) -> dict[str, Tensor | float]:
        return {}

    def grid(self) -> Image | None:
        return None

    def close(self) -> None:
        pass


def _recorder(teacher: Classifier, config: Config) -> FeatureStatistics:
    try:
        layers = find_layers(teacher.network, ())
    except ValueError as error:
        raise JobError(f"model: {error}") from error
    if are_untrained(layers):
        raise JobError(
            "model: all running statistics are still 0 and 1, so it remembers nothing. Give "
            "model.weights, or model.pretrained=true"
        )
    options = config.statistics
    return FeatureStatistics(teacher.network, divergence=options.divergence, scope=options.scope)


class SyntheticSupply(Supply):
    """A replay pool that gains a batch from the generator every few steps."""

    def __init__(
        self, teacher: Classifier, student: Classifier, config: Config, context: Context
    ) -> None:
        task, options = config.task, config.synthesis
        assert isinstance(task, Distill)
        self._options, self._classes, self._rank = options, teacher.classes, context.group.rank
        self._statistics = _recorder(teacher, config)
        context.draws.at("weights", "generator").seed_torch()
        source = context.place(Generator(teacher.input_size, options.batch_size, options.width))
        weights = [weight for weight in source.parameters() if weight is not source.latents]
        groups = [{"params": weights}, {"params": [source.latents], "lr": options.latent_lr}]
        # With less momentum, rounding errors grow some hundredfold per round instead of tenfold.
        optimiser = torch.optim.Adam(groups, options.lr, betas=(0.8, 0.99))  # type: ignore[arg-type]
        augment = partial(jitter, shift=task.shift, flip=task.flip)
        self._synthesis = Synthesis(teacher, self._statistics, source, optimiser, augment, context)
        self._terms: dict[str, tuple[float, terms.Term]] = {
            "statistics": (options.terms.statistics.weight, terms.statistics),
            "class": (options.terms.class_.weight, terms.class_targets),
            "disagreement": (options.terms.disagreement.weight, terms.disagreement(student)),
        }
        rounds = math.ceil(task.steps / options.every)
        self._pool = ReplayPool(min(task.pool_size, rounds * options.batch_size))
        self._rounds = 0

    def refill(self, step: int) -> None:
        options = self._options
        if step % options.every:
            return
        for _ in range(1 + (options.warmup_rounds if step == 0 else 0)):
            start = self._rounds * options.batch_size
            labels = balanced_labels(start, options.batch_size, len(self._classes))
            self._latest = self._synthesis.run(self._rounds, labels, options.steps, self._terms)
            self._rounds += 1
        self._pool.add(self._latest.images)

    def sample(self, draws: Draws, shard: slice) -> Tensor:
        return self._pool.sample(draws, shard)

    def figures(self) -> dict[str, Tensor | float]:
        """Those of the last synthesis step."""
        stats = self._statistics
        values: dict[str, Tensor | float] = {f"loss/{k}": v for k, v in self._latest.losses.items()}
        values |= {f"gap/{name}": gap for name, gap in stats.layer_losses().items()}
        for loss in stats.replica_losses().values():
            values[f"replica/{self._rank}/statistics"] = loss.detach()
        return values | {"pool/images": len(self._pool)}

    def grid(self) -> Image:
        return class_grid(self._latest.images, self._latest.labels, self._classes)

    def close(self) -> None:
        self._statistics.close()


class NoiseSupply(Supply):
    """Fresh Gaussian noise with the mean and spread of the teacher's normalisation."""

    def __init__(self, teacher: Classifier, context: Context) -> None:
        self._teacher, self._precision = teacher, context.precision

    def sample(self, draws: Draws, shard: slice) -> Tensor:
        noise = self._precision.place(draws.normal(shard, self._teacher.input_size))
        return (noise * self._teacher.std + self._teacher.mean).clamp(0, 1)


class RealSupply(Supply):
    def __init__(self, images: Tensor, context: Context) -> None:
        self._images, self._precision = images, context.precision

    def sample(self, draws: Draws, shard: slice) -> Tensor:
        return self._precision.from_bytes(self._images[draws.integers(shard, len(self._images))])


def control_supply(task: Distill, teacher: Classifier, context: Context) -> Supply | None:
    if (task.control == "real") != (task.data is not None):
        raise JobError(
            f"task.control={task.control} with task.data={task.data or 'null'}: real training "
            "images are for task.control=real, and it needs them. To score on a folder, set "
            "eval.data"
        )
    if task.data is not None:
        return RealSupply(read_images("task.data", task.data, "train", teacher).images, context)
    return NoiseSupply(teacher, context) if task.control == "noise" else None

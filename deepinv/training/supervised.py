"""Supervised training on real, labelled images, which is how a teacher is made."""

from collections.abc import Callable
from functools import lru_cache, partial

from torch import Tensor
from torch.nn import functional as F

from deepinv.evaluation.accuracy import Score
from deepinv.events.job import Job, StepMetrics
from deepinv.execution.precision import to_device
from deepinv.images.datasets import Images
from deepinv.images.gallery import Gallery
from deepinv.images.noise import example_images
from deepinv.images.views import jitter
from deepinv.models.image_model import ImageModel
from deepinv.modules.channels import upcast
from deepinv.options import TrainingOptions
from deepinv.training.trainer import Trainer
from deepinv.training.training_mode import set_training_mode


def train_supervised(
    model: ImageModel,
    data: Images,
    options: TrainingOptions,
    job: Job,
    evaluate: Callable[[], Score],
) -> Score:
    """Train ``model`` in place, and return its last score. Every rank must call this."""
    context, labels, size = job.context, data.labels, options.batch_size
    shard, share = context.group.shard(size), context.group.share(size)
    trainer = Trainer(set_training_mode(model), example_images(model, context), context, options)
    scores: list[Score] = []

    @lru_cache(maxsize=2)
    def order(epoch: int) -> list[int]:
        return context.rng.at("epoch", epoch).permutation(len(labels)).tolist()

    def metrics(loss: Tensor, shown: list[int], evaluates: bool) -> StepMetrics:
        values, gallery = dict.fromkeys(("loss", "loss/class"), float(loss.detach())), None
        if shown:
            gallery = Gallery(model.classes, caption="real: ")
            gallery.add(data.read(shown), labels[shown])
        if evaluates:
            scores[:] = [evaluate()]
            values |= scores[0].metrics()
        return StepMetrics(values, gallery)

    job.track("trainer", trainer)
    with job.loop():
        for step in range(trainer.done, options.steps):
            rng, positions = context.begin("pretrain", step), range(step * size, (step + 1) * size)
            chosen = [order(i // len(labels))[i % len(labels)] for i in positions[shard]]
            batch = context.precision.from_uint8(data.read(chosen))
            batch = jitter(batch, rng, shard, shift=options.shift, flip=options.flip)
            with context.precision.autocast():
                logits = upcast(trainer.parallel(batch))
            targets = to_device(labels[chosen], logits.device)
            loss = F.cross_entropy(logits, targets, reduction="sum") * share
            trainer.update(loss)
            job.losses(step + 1, {"class": loss})
            job.step(step + 1, partial(metrics, loss, [] if step else chosen))
            job.safe_point(step + 1, force=step + 1 == options.steps)
    return scores[0] if scores else evaluate()

"""Supervised training on real, labelled images, which is how a teacher is made."""

from collections.abc import Callable
from functools import lru_cache, partial

from torch import Tensor
from torch.nn import functional as F

from deepinv.execution.context import Context
from deepinv.execution.precision import to_device
from deepinv.execution.progress import Metrics, StepProgress
from deepinv.images.datasets import Images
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
    context: Context,
    progress: StepProgress,
    more_metrics: Callable[[], Metrics] = dict,
) -> None:
    """Train ``model`` in place. Every rank must call this."""
    count, batch_size = len(data.labels), options.batch_size
    shard, share = context.group.shard(batch_size), context.group.share(batch_size)
    trainer = Trainer(set_training_mode(model), example_images(model, context), context, options)

    @lru_cache(maxsize=2)
    def order(epoch: int) -> list[int]:
        return context.rng.at("epoch", epoch).permutation(count).tolist()

    def metrics(loss: Tensor) -> Metrics:
        return {"loss": loss, "loss/class": loss, **more_metrics()}

    progress.track("trainer", trainer)
    with progress.loop():
        for step in range(trainer.done, options.steps):
            rng = context.begin("pretrain", step)
            positions = range(step * batch_size, (step + 1) * batch_size)[shard]
            chosen = [order(position // count)[position % count] for position in positions]
            batch = context.precision.from_uint8(data.read(chosen))
            batch = jitter(batch, rng, shard, shift=options.shift, flip=options.flip)
            with context.precision.autocast():
                logits = upcast(trainer.parallel(batch))
            labels = to_device(data.labels[chosen], logits.device)
            loss = F.cross_entropy(logits, labels, reduction="sum") * share
            trainer.update(loss)
            progress.step({"class": loss}, partial(metrics, loss.detach()), images=len(batch))
            if step + 1 == options.steps:
                progress.safe_point(force=True)

"""``task=pretrain``: train a teacher on real, labelled images."""

from functools import lru_cache

from torch import Tensor
from torch.nn import functional as F

from deepinv.config import Config, Pretrain
from deepinv.data.scoring import score
from deepinv.distillation.training import Trainer
from deepinv.models.weights import save_weights
from deepinv.run.pictures import Gallery
from deepinv.run.reporter import Reporter
from deepinv.runtime.channels import widened
from deepinv.runtime.context import Context
from deepinv.runtime.precision import sent
from deepinv.synthesis.augment import jitter
from deepinv.tasks.images import evaluation_images, example_images, read_images
from deepinv.tasks.models import build_model


def run(config: Config, context: Context) -> None:
    task = config.task
    assert isinstance(task, Pretrain)
    with context.world.together():
        model = build_model("model", config.model.model_copy(update={"pretrained": False}), context)
        data = read_images("task.data", task.data, "train", model, context)
        held_out = evaluation_images(config, model, context)
    labels = data.labels
    shard, share = context.group.shard(task.batch_size), context.group.share(task.batch_size)

    @lru_cache(maxsize=2)
    def order(epoch: int) -> list[int]:
        return context.draws.at("epoch", epoch).permutation(len(labels)).tolist()

    with Reporter(config, context, task.steps, task.batch_size) as reporter:
        options = task.model_dump(include={"steps", "lr", "weight_decay"})
        trainer = Trainer(model.train(), example_images(model, context), context, **options)
        for step in range(task.steps):
            draws = context.begin("pretrain", step)
            positions = range(step * task.batch_size, (step + 1) * task.batch_size)[shard]
            chosen = [order(i // len(labels))[i % len(labels)] for i in positions]
            batch = context.precision.from_bytes(data.read(chosen))
            batch = jitter(batch, draws, shard, shift=task.shift, flip=task.flip)
            with context.precision.autocast():
                logits = widened(trainer.parallel(batch))
            loss = (
                F.cross_entropy(logits, sent(labels[chosen], logits.device), reduction="sum")
                * share
            )
            trainer.update(step, loss)
            if reporter.advance(step + 1):
                values: dict[str, Tensor | float] = dict.fromkeys(
                    ("loss", "loss/class"), loss.detach()
                )
                gallery = None
                if step == 0:
                    gallery = Gallery(model.classes, caption="real: {}")
                    gallery.add(data.read(chosen), labels[chosen])
                if reporter.evaluates(step + 1):
                    result = score(model, held_out, context, config.eval.batch_size)
                    values |= result.figures()
                reporter.log(step + 1, values, gallery)
        if context.world.is_main:
            save_weights(model.network, reporter.path / "model.safetensors")
        reporter.finish(result._asdict(), {"model": str(result)})

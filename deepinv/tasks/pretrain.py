"""``task=pretrain``: train a teacher on real, labelled images."""

from functools import lru_cache

from torch import Tensor
from torch.nn import functional as F

from deepinv.config import Config, Pretrain
from deepinv.data.images import fingerprint
from deepinv.data.scoring import score
from deepinv.distillation.training import Trainer
from deepinv.models.weights import save_weights
from deepinv.run.pictures import Gallery
from deepinv.run.reporter import Reporter
from deepinv.runtime.channels import widened
from deepinv.runtime.context import Context
from deepinv.runtime.precision import sent
from deepinv.runtime.signals import signals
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

    def loss_at(step: int) -> tuple[Tensor, list[int]]:
        draws = context.begin("pretrain", step)
        positions = range(step * task.batch_size, (step + 1) * task.batch_size)[shard]
        chosen = [order(i // len(labels))[i % len(labels)] for i in positions]
        batch = context.precision.from_bytes(data.read(chosen))
        batch = jitter(batch, draws, shard, shift=task.shift, flip=task.flip)
        with context.precision.autocast():
            logits = widened(trainer.parallel(batch))
        targets = sent(labels[chosen], logits.device)
        return F.cross_entropy(logits, targets, reduction="sum") * share, chosen

    options = task.model_dump(include={"steps", "lr", "weight_decay"})
    trainer = Trainer(model.train(), example_images(model, context), context, **options)
    inputs, result = {"task.data": fingerprint(data)}, None
    with Reporter(config, context, task.steps, task.batch_size, inputs) as reporter:
        reporter.keeper.track("trainer", trainer)
        with signals.deferred():
            for step in range(trainer.done + 1, task.steps + 1):
                loss, chosen = loss_at(step - 1)
                trainer.update(loss)
                reporter.keeper.losses.add(step, {"class": loss})
                if reporter.advance(step):
                    values = dict.fromkeys(("loss", "loss/class"), float(loss.detach()))
                    gallery = None
                    if step == 1:
                        gallery = Gallery(model.classes, caption="real: ")
                        gallery.add(data.read(chosen), labels[chosen])
                    if reporter.evaluates(step):
                        result = score(model, held_out, context, config.eval.batch_size)
                        values |= result.figures()
                    reporter.log(step, values, gallery)
                reporter.keeper.point(step, force=step == task.steps)
        result = result or score(model, held_out, context, config.eval.batch_size)
        if context.world.is_main:
            save_weights(model.network, reporter.path / "model.safetensors")
        reporter.finish(result._asdict(), {"model": str(result)})

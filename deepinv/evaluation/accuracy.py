"""Top-1 accuracy, with the images shared among the ranks."""

import math
from typing import NamedTuple

import torch
from torch import nn

from deepinv.distributed.collectives import gather
from deepinv.errors import UserError, oom_hint, setting
from deepinv.execution.context import Context
from deepinv.images.datasets import Images, Subset, batches, has_labels
from deepinv.models.image_model import ImageModel
from deepinv.modules.copies import frozen

_FEWEST_CHECKED, _MOST_CHECKED = 8, 128


class Score(NamedTuple):
    """A model's top-1 accuracy in percent, if there were images to score it on, and its size."""

    accuracy: float | None
    eval_images: int
    parameters: int

    @property
    def text(self) -> str:
        if self.accuracy is None and self.eval_images:
            return "no labels to score on"
        if self.accuracy is None:
            return f"not scored for lack of {setting('eval_data')}"
        return f"{self.accuracy:.2f}% on {self.eval_images:,} images"

    def __str__(self) -> str:
        return f"{self.text}, {self.parameters:,} parameters"

    def metrics(self) -> dict[str, float]:
        return {} if self.accuracy is None else {"accuracy": self.accuracy}


@torch.no_grad()
def score(model: nn.Module, data: Images | None, context: Context, batch_size: int) -> Score:
    """The percentage that ``model`` gets right, and its size. Every rank must call this."""
    parameters = sum(weight.numel() for weight in model.parameters())
    if data is None or not has_labels(data):
        return Score(None, 0 if data is None else len(data.labels), parameters)
    correct = torch.zeros(1, dtype=torch.long, device=context.world.device)
    with frozen(model), oom_hint(setting("eval_batch_size")):
        for images, labels in batches(data, batch_size, context):
            if len(images):
                correct += (model(images).argmax(1) == labels).sum()
    count = len(data.labels)
    return Score(100 * int(gather(correct, context.group).sum()) / count, count, parameters)


def beats_chance(model: ImageModel, data: Images, context: Context, batch_size: int) -> bool:
    """Whether it clearly does, on some of labelled ``data``. Labels that it misses are refused."""
    some = Subset(data, context.rng.permutation(len(data.labels))[:_MOST_CHECKED].tolist())
    accuracy, count, _ = score(model, some, context, min(32, batch_size))
    chance = 100 / len(model.classes)
    if accuracy is None or count < _FEWEST_CHECKED:
        return False
    if accuracy <= chance + (100 - chance) / 10:
        raise UserError(
            f"the original gets {accuracy:.1f}% of {count} images in {setting('eval_data')} right, "
            f"and guessing gets {chance:.3g}%. Check the labels, which count from 0, and the "
            f"preprocessing: {setting('mean')}, {setting('std')} and {setting('channel_order')}. "
            "Images that all lie in one folder need no labels"
        )
    return accuracy > chance + 2.5 * math.sqrt(chance * (100 - chance) / count)

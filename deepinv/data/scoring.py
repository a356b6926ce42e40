"""Top-1 accuracy, with the images shared among the ranks."""

from typing import NamedTuple

import torch
from torch import nn

from deepinv.data.images import Images, batches
from deepinv.distributed.collectives import gather
from deepinv.errors import sized_by
from deepinv.runtime.context import Context
from deepinv.runtime.modules import frozen


class Score(NamedTuple):
    accuracy: float | None
    eval_images: int
    parameters: int

    @property
    def text(self) -> str:
        if self.accuracy is None:
            return "not scored for lack of eval.data"
        return f"{self.accuracy:.2f}% on {self.eval_images:,} images"

    def __str__(self) -> str:
        return f"{self.text}, {self.parameters:,} parameters"

    def figures(self) -> dict[str, float]:
        return {} if self.accuracy is None else {"accuracy": self.accuracy}


@torch.no_grad()
def score(model: nn.Module, data: Images | None, context: Context, batch_size: int) -> Score:
    """The percentage that ``model`` gets right, and its size. Every rank must call this."""
    parameters = sum(weight.numel() for weight in model.parameters())
    if data is None:
        return Score(None, 0, parameters)
    correct = torch.zeros(1, dtype=torch.long, device=context.world.device)
    with frozen(model), sized_by("eval.batch_size"):
        for images, labels in batches(data, batch_size, context):
            if len(images):
                correct += (model(images).argmax(1) == labels).sum()
    count = len(data.labels)
    return Score(100 * int(gather(correct, context.group).sum()) / count, count, parameters)

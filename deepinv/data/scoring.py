"""Top-1 accuracy, with the images shared among the ranks."""

from typing import NamedTuple

import torch
from torch import nn

from deepinv.data.idx import LabelledImages
from deepinv.distributed.collectives import gather
from deepinv.runtime.context import Context
from deepinv.runtime.modules import frozen


class Score(NamedTuple):
    accuracy: float
    eval_images: int
    parameters: int

    def __str__(self) -> str:
        return (
            f"{self.accuracy:.2f}% on {self.eval_images:,} images, {self.parameters:,} parameters"
        )


@torch.no_grad()
def accuracy(model: nn.Module, data: LabelledImages, context: Context, batch_size: int) -> float:
    """The percentage that ``model`` gets right. Every rank must call this."""
    shard, device = context.group.shard(len(data.labels)), context.world.device
    batches = (column[shard].split(batch_size) for column in data)
    correct = torch.zeros(1, dtype=torch.long, device=device)
    with frozen(model):
        for images, labels in zip(*batches, strict=True):
            logits = model(context.precision.place(images) / 255)
            correct += (logits.argmax(1) == labels.to(device)).sum()
    return 100 * int(gather(correct, context.group).sum()) / len(data.labels)

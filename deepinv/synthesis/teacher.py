"""The copy of a model that synthesis runs, which leaves the model itself as it was."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from deepinv.core.modules import Model, shadow
from deepinv.core.precision import Precision
from deepinv.synthesis.schedule import Size
from deepinv.torch_internals import buffer_table, replace_tables


def frozen_copy(model: nn.Module, precision: Precision, channels_last: bool = False) -> nn.Module:
    """``model`` in evaluation mode, with placed tensors that need no gradient. Hooks are shared."""

    def placed(tensor: Tensor) -> Tensor:
        tensor = precision.place(tensor.detach()) if tensor.is_floating_point() else tensor
        if channels_last and tensor.ndim == 4:
            return tensor.contiguous(memory_format=torch.channels_last)
        return tensor

    copy = shadow(model, {id(weight): placed(weight) for weight in model.parameters()})
    for layer in copy.modules():
        replace_tables(
            layer,
            buffers={k: v if v is None else placed(v) for k, v in buffer_table(layer).items()},
        )
    return copy.eval()


def fastest_copy(model: Model, size: Sequence[int], precision: Precision) -> Model:
    """Channels-last, unless the model cannot take it, as one that calls ``view`` cannot."""
    copy = frozen_copy(model, precision, channels_last=True)
    fits = answer_shape(copy, size, precision) is not None
    return cast(Model, copy if fits else frozen_copy(model, precision))


class AnySize(nn.Module):
    """Enlarges images to ``size`` where ``model`` cannot take them as they are."""

    def __init__(self, model: nn.Module, size: Size, accepted: Sequence[Size] = ()) -> None:
        super().__init__()
        self.model, self.size, self.accepted = model, size, {size, *accepted}

    def forward(self, images: Tensor) -> Tensor:
        if images.shape[2:] not in self.accepted:
            images = F.interpolate(images, self.size, mode="bilinear")
        return self.model(images)


@torch.no_grad()
def answer_shape(model: nn.Module, size: Sequence[int], precision: Precision) -> torch.Size | None:
    """The shape of the logits for three images, or None if the model cannot take them."""
    try:
        return model(precision.place(torch.zeros(3, *size))).shape
    except Exception:  # a user's model may raise anything at a size that it was not built for
        return None

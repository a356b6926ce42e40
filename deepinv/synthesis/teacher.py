"""The copy of a model that synthesis runs, which leaves the model itself as it was."""

import inspect
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from deepinv.execution.hardware_errors import is_hardware_error
from deepinv.execution.precision import Precision
from deepinv.models.image_model import ImageModel
from deepinv.models.trial_images import white_noise
from deepinv.modules.copies import Model, own_buffers, shadow
from deepinv.modules.copy_checks import check_copy
from deepinv.modules.outputs import Output, tensors_of
from deepinv.synthesis.schedule import Size

_PATCH_SIDES = (1, 16, 32, 14)  # any size, and then the patches of vision transformers


def frozen_copy(model: nn.Module, precision: Precision, channels_last: bool = False) -> nn.Module:
    """``model`` in evaluation mode, with placed tensors that need no gradient."""

    def placed(tensor: Tensor) -> Tensor:
        tensor = precision.place(tensor.detach()) if tensor.is_floating_point() else tensor
        if channels_last and tensor.ndim == 4:
            return tensor.contiguous(memory_format=torch.channels_last)
        return tensor

    copy = shadow(model, {id(weight): placed(weight) for weight in model.parameters()})
    own_buffers(copy, placed).eval()  # a user's eval() may return nothing
    return copy


def fastest_copy(model: Model, size: Sequence[int], precision: Precision) -> Model:
    """Channels-last, unless the model cannot take it, as one that calls ``view`` cannot."""
    example = white_noise(2, size)
    plain = frozen_copy(model, precision)
    check_copy(model, plain, precision.place(example))
    copy = frozen_copy(model, precision, channels_last=True)
    fits = output_shapes(copy, size, precision) is not None
    return cast(Model, copy if fits else plain)


class AnySize(nn.Module):
    """Resizes images to ``size``, or to the size that ``accepted`` has for their own."""

    def __init__(self, model: nn.Module, size: Size) -> None:
        super().__init__()
        self.model, self.size = model, size
        self.accepted: dict[Size, Size] = {}

    def forward(self, images: Tensor) -> Output:
        size = self.accepted.get((images.shape[2], images.shape[3]), self.size)
        if images.shape[2:] != size:
            images = F.interpolate(images, size, mode="bilinear")
        return self.model(images)


@torch.no_grad()
def output_shapes(
    model: nn.Module, size: Sequence[int], precision: Precision
) -> list[torch.Size] | None:
    """The shapes of the outputs for three images, or None if the model cannot take them."""
    try:
        return [x.shape for x in tensors_of(model(precision.place(torch.zeros(3, *size))))]
    except Exception as error:  # a model may raise anything at a size that it was not built for
        if is_hardware_error(error):
            raise
        return None


def accept_sizes(
    resizer: AnySize, channels: int, sizes: Iterable[Size], precision: Precision
) -> None:
    """Let the model see each of ``sizes`` as it is where it can, or else in whole patches."""
    model = resizer.model
    is_vector = isinstance(model, ImageModel) and not model.kind.is_spatial
    other_sizes = set(sizes) - {resizer.size}
    if not other_sizes:
        return
    # An output that is no map must keep its shape.
    needed = output_shapes(model, (channels, *resizer.size), precision) if is_vector else None
    for height, width in other_sizes:
        for patch in _PATCH_SIDES:
            near = max(1, round(height / patch)) * patch, max(1, round(width / patch)) * patch
            shapes = output_shapes(model, (channels, *near), precision)
            if shapes is not None and (needed is None or shapes == needed):
                resizer.accepted[height, width] = near
                break


def free_position_embeddings(copy: nn.Module) -> None:
    """Let the vision transformers of timm and Hugging Face in a frozen copy take other sizes."""
    for module in copy.modules():
        embedding: Any = getattr(module, "patch_embed", None)
        if (
            type(module).__name__ == "VisionTransformer"
            and getattr(module, "dynamic_img_size", None) is False
            and type(embedding).__name__ == "PatchEmbed"
        ):
            vars(module)["dynamic_img_size"] = True
            vars(embedding).update(
                strict_img_size=False, flatten=False, output_fmt=type(embedding.output_fmt).NHWC
            )
    network: Any = getattr(copy, "network", copy)
    if "interpolate_pos_encoding" in inspect.signature(network.forward).parameters:
        network.forward = partial(network.forward, interpolate_pos_encoding=True)

"""Name the size or the tensor that makes a network useless, before a job blames something else."""

import math
from collections.abc import Sequence
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from deepinv.errors import UserError, setting
from deepinv.models.image_model import ImageModel
from deepinv.models.trial_images import white_noise
from deepinv.modules.copies import faithful_copy, named_layers
from deepinv.modules.randomness import random_layer
from deepinv.statistics.layers import (
    Layer,
    are_untrained,
    has_running_statistics,
    has_statistics,
    running_statistics,
)

_ADVICE = "Its weights are damaged, or its training diverged"
_CHEAP_VALUES = 2**22  # in an image that is simply tried
_COPIES = 64  # of an image in a job: a batch of 16, its gradient and Adam's two averages


def is_cheap_to_try(size: Sequence[int]) -> bool:
    return math.prod(size) <= _CHEAP_VALUES


def check_size(model: ImageModel, device: torch.device) -> None:
    """Try a very large image on meta tensors, which have shapes and take no memory."""
    if is_cheap_to_try(model.input_size):
        return
    advice = f"Set {setting('input_size')} to the size that it was trained on"
    image = model.mean.new_empty(1, *model.input_size, device="meta", requires_grad=True)
    saved: list[Tensor] = []  # for the backward pass
    try:
        twin = faithful_copy(model).to("meta")
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: image):
            twin.network(twin.normalise(image))
    except Exception as error:  # a network that reads values can only be tried for real
        if not isinstance(error, NotImplementedError) and "meta" not in str(error).lower():
            raise UserError(f"{str(error).rstrip('.')}. {advice}") from error
    needed = _COPIES * image.nbytes + sum(tensor.nbytes for tensor in set(saved))
    is_gpu = device.type == "cuda"
    total = torch.cuda.mem_get_info(device)[1] if is_gpu else psutil.virtual_memory().total
    if needed > total:
        raise UserError(
            f"a job needs about {needed / 1e9:,.0f} GB of memory, and the {device} device has "
            f"{total / 1e9:.0f}. {advice}"
        )


def check_statistics(role: str, network: nn.Module) -> None:
    """Refuse running statistics that no data can have."""
    for name, module in network.named_modules():
        if not has_running_statistics(module):
            continue
        mean, var = running_statistics(module)
        for key, values in (("running_mean", mean), ("running_var", var)):
            if not values.isfinite().all():
                raise UserError(f"{role}: {name}.{key} is not finite. {_ADVICE}")
        if (lowest := float(var.min())) <= -Layer(name, module).eps:
            raise UserError(f"{role}: {name}.running_var is negative ({lowest:.3g}). {_ADVICE}")


def check_weights(role: str, network: nn.Module, *, has_finite_output: bool) -> None:
    """Refuse NaN weights. Masks hold infinities by design, so those count only if they do harm."""
    for name, weight in network.named_parameters():
        if weight.isnan().any() or not (has_finite_output or weight.isfinite().all()):
            raise UserError(f"{role}: {name} is not finite. {_ADVICE}")
    for name, buffer in () if has_finite_output else network.named_buffers():
        if buffer.isnan().any():
            raise UserError(f"{role}: {name} is not finite. {_ADVICE}")


def check_repeatable(role: str, model: ImageModel) -> None:
    """Refuse a network that answers at random: no export or cut of it could be checked."""
    images = white_noise(2, model.input_size)
    name = random_layer(model.network, model.normalise(images.to(model.mean)))
    if name is not None:
        kind = type(dict(named_layers(model.network))[name]).__name__
        place = f"layer {name!r} ({kind})" if name else f"the forward of {kind}"
        raise UserError(
            f"{role} gives another output on each call, since {place} draws random numbers in "
            "evaluation mode. If it calls F.dropout, pass that training=self.training"
        )


def _has_moved(weight: Tensor, bias: Tensor) -> bool:
    """Whether a layer has left its start: a constant bias, or PyTorch's draws within a bound."""
    bound = weight[0].numel() ** -0.5
    reach, sizes = float(bias.abs().max()) / bound, weight.flatten()[:65536].abs().float() / bound
    is_drawn = reach < 1.01 and reach ** len(bias) > 1e-4  # the chance that all are so small
    has_spread = 0.4 < sizes.median() < 0.6 and sizes.max() > 1.01
    return bool(bias.min() < bias.max() and (has_spread or not is_drawn))


@torch.no_grad()
def has_learned(network: nn.Module) -> bool:
    """Whether ``network``'s weights have been trained, judged by the weights alone.

    The biases of normalisation layers start all equal. Without those, most other layers must have
    moved. And the largest singular value of a random m x n matrix is about (sqrt(m) + sqrt(n))
    times its spread, which a long training leaves far behind.
    """
    layers: list[Any] = [x for x in network.modules() if torch.is_tensor(getattr(x, "bias", None))]
    norm_biases = [layer.bias for layer in layers if "Norm" in type(layer).__name__]
    if any(bias.min() < bias.max() for bias in norm_biases):
        return True
    plain: list[Any] = [layer for layer in layers if isinstance(layer, nn.Linear | nn.Conv2d)]
    if not norm_biases and sum(_has_moved(x.weight, x.bias) for x in plain) > len(plain) / 2:
        return True
    matrices = [x.flatten(1) for x in network.parameters() if x.ndim > 1 and len(x) > 3]
    small = [matrix[:256, :256].cpu().float() for matrix in matrices[:: len(matrices) // 16 + 1]]
    ratios = [
        torch.linalg.matrix_norm(x, 2) / (x.square().mean().sqrt() * sum(n**0.5 for n in x.shape))
        for x in small
        if x.isfinite().all() and x.any()
    ]
    return bool(ratios) and float(torch.stack(ratios).median()) > 1.1


def has_blank_statistics(network: nn.Module) -> bool:
    """Whether its weights are trained, but its running statistics are all still 0 and 1.

    That is what training in evaluation mode leaves. Such statistics say nothing about the data.
    """
    norms = [Layer("", layer) for layer in network.modules() if has_running_statistics(layer)]
    return are_untrained(norms) and has_learned(network)


def has_usable_statistics(network: nn.Module) -> bool:
    """Whether a job should match its running statistics."""
    return has_statistics(network) and not has_blank_statistics(network)

"""The convolutions and linear layers of a network: what they cost, and which can be refitted."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from deepinv.compression.least_squares.regression import WIDEST, Regression
from deepinv.core.conv_patches import ConvGeometry
from deepinv.statistics.layers import Layer, has_running_statistics
from deepinv.torch_internals import ConvBase, conv_padding, parameter_table

Weighted = ConvBase | nn.Linear


@contextmanager
def watching(
    layers: Mapping[str, nn.Module], see: Callable[[str, Tensor, Tensor], None]
) -> Iterator[None]:
    """Call ``see(name, input, output)`` after each call of one of ``layers``."""

    def hook(
        name: str, _: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor], output: Tensor
    ) -> None:
        see(name, (*args, *kwargs.values())[0], output)

    with ExitStack() as stack:
        for name, layer in layers.items():
            stack.enter_context(layer.register_forward_hook(partial(hook, name), with_kwargs=True))
        yield


def geometry(layer: Weighted) -> ConvGeometry:
    if isinstance(layer, nn.Linear):
        return ConvGeometry()
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    padding = conv_padding(layer)
    return ConvGeometry(
        layer.kernel_size, layer.stride, layer.dilation, padding, layer.groups, mode
    )


def regression(layer: Weighted) -> Regression:
    return Regression(geometry(layer).matrix(layer.weight, layer.bias), layer.bias is not None)


def patches(layer: Weighted, x: Tensor) -> Tensor:
    return geometry(layer).patches(x, layer.bias is not None)


class TracedLayer(NamedTuple):
    """A convolution or linear layer, as one forward pass showed it.

    ``is_plain``: it runs once, and is the matrix product that its settings describe.

    ``gain`` is the factor on each output channel of a BatchNorm that comes straight after it.
    """

    module: Weighted
    macs: int
    is_plain: bool
    gain: Tensor | None = None


def _is_plain(layer: Weighted, x: Tensor, output: Tensor) -> bool:
    if "weight" not in parameter_table(layer) or layer.weight[0].numel() > WIDEST:
        return False
    shape = geometry(layer)
    try:
        product = patches(layer, x) @ shape.matrix(layer.weight, layer.bias).mT
        return bool((product - shape.rows(output)).norm() <= 1e-2 * output.norm())
    except RuntimeError:  # a subclass that pads or reshapes by itself, or a transposed convolution
        return False


@torch.no_grad()
def trace(model: nn.Module, network: nn.Module, images: Tensor) -> dict[str, TracedLayer]:
    """The layers of ``network``, in the order in which ``model`` runs them."""
    layers = {name: one for name, one in network.named_modules() if isinstance(one, Weighted)}
    norms = {name: one for name, one in network.named_modules() if has_running_statistics(one)}
    traced: dict[str, TracedLayer] = {}
    latest: list[Any] = []

    def see(name: str, x: Tensor, output: Tensor) -> None:
        layer, before = layers[name], traced.get(name)
        values = x if getattr(layer, "transposed", False) else output
        macs = values.numel() * layer.weight[0].numel() // len(images)
        is_plain = before is None and _is_plain(layer, x, output)
        traced[name] = TracedLayer(layer, macs + (before.macs if before else 0), is_plain)
        latest[:] = name, output

    def see_norm(name: str, x: Tensor, _: Tensor) -> None:
        norm: Any = norms[name]
        if latest and x is latest[1] and len(norm.running_var) == len(layers[latest[0]].weight):
            gain = (norm.running_var + Layer(name, norm).eps).rsqrt()
            gain = gain if getattr(norm, "weight", None) is None else gain * norm.weight
            traced[latest[0]] = traced[latest[0]]._replace(gain=gain)

    with watching(layers, see), watching(norms, see_norm):
        model(images)
    return traced

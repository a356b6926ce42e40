"""The convolutions and linear layers of a network: what they cost, and which can be refitted."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from deepinv.compression.least_squares import WIDEST, Regression, rows_needed, sample_rows
from deepinv.errors import is_out_of_memory
from deepinv.execution.precision import exact_fp32, to_device
from deepinv.modules.conv_patches import ConvGeometry
from deepinv.modules.outputs import all_values, reader_counts
from deepinv.statistics.layers import has_running_statistics
from deepinv.torch_internals import ConvBase, conv_padding, parameter_table

Weighted = ConvBase | nn.Linear

_MOST_VIEWS = 512
_STOCK_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d)


def is_hardware_error(error: Exception) -> bool:
    """Whether ``error`` says nothing of the model, so that another rank may not meet it."""
    words = "CUDA", "cuDNN", "CUBLAS", "NCCL", "device-side"
    return (
        is_out_of_memory(error)
        or isinstance(error, torch.AcceleratorError)
        or any(word in str(error) for word in words)
    )


@contextmanager
def watching(
    layers: Mapping[str, nn.Module], see: Callable[[str, Tensor, Tensor], Tensor | None]
) -> Iterator[None]:
    """Call ``see(name, input, output)`` after each call of a layer. It may give a new output."""

    def hook(
        name: str, _: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor], output: Tensor
    ) -> Tensor | None:
        return see(name, (*args, *kwargs.values())[0], output)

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


def kept_outputs(output: Tensor, layer: nn.Module, channels: Sequence[int]) -> Tensor:
    """Some channels of the ``output`` of ``layer``."""
    indices = to_device(torch.tensor(channels), output.device)
    return output.index_select(-1 if isinstance(layer, nn.Linear) else 1, indices)


class TracedLayer(NamedTuple):
    """A convolution or linear layer, as one forward pass showed it.

    ``is_plain``: it runs once, and is the matrix product that its settings describe.

    ``norm`` names a BatchNorm that alone reads its output, and runs once.
    """

    module: Weighted
    macs: int
    is_plain: bool
    norm: str | None = None

    @property
    def width(self) -> int:
        """The values in one patch of its input."""
        return self.module.weight[0].numel()

    @property
    def has_offset(self) -> bool:
        """Whether a constant can be added to its outputs, in a bias or in that BatchNorm."""
        return self.module.bias is not None or self.norm is not None

    def views_needed(self, pixels: int) -> int:
        """The images, of so many ``pixels``, that give a fit enough rows, within bounds."""
        positions = max(1, self.macs // self.module.weight.numel())
        return min(_MOST_VIEWS, max(64, 2**19 // pixels, rows_needed(self.width) // positions))


class LayerFit(Regression):
    """The normal equations of a traced layer, or of ``module``, a cut copy of it."""

    def __init__(self, layer: TracedLayer, module: Weighted, views: int) -> None:
        self._geometry, self._views, bias = geometry(module), views, module.bias
        if bias is None and layer.has_offset:
            bias = module.weight.new_zeros(len(module.weight))
        super().__init__(self._geometry.matrix(module.weight, bias), layer.has_offset)

    def add_batch(self, x: Tensor, errors: Tensor, images: int, seed: int, solve: bool) -> None:
        """Add some rows of a batch. Without ``solve``, ``errors`` gives only its shape."""
        count = 2 * rows_needed(self.gram.shape[-1]) * images // self._views
        patches, rows = sample_rows(self._geometry, x, errors, max(1, count), seed)
        patches = F.pad(patches, (0, int(self.with_bias)), value=1.0)
        self.add(patches, rows if solve else None)


@torch.no_grad()
def _is_plain(layer: Weighted, x: Tensor, output: Tensor) -> bool:
    if "weight" not in parameter_table(layer) or layer.weight[0].numel() > WIDEST:
        return False
    shape = geometry(layer)
    try:
        product = (
            shape.patches(x, layer.bias is not None) @ shape.matrix(layer.weight, layer.bias).mT
        )
        return bool((product - shape.rows(output)).norm() <= 1e-2 * output.norm())
    except RuntimeError as error:  # a subclass that pads or reshapes, or a transposed convolution
        if is_hardware_error(error):
            raise
        return False


@torch.enable_grad()
@exact_fp32()
def trace(model: nn.Module, network: nn.Module, images: Tensor) -> dict[str, TracedLayer]:
    """The layers of ``network``, in the order in which ``model`` runs them."""
    layers = {name: one for name, one in network.named_modules() if isinstance(one, Weighted)}
    norms = {name: one for name, one in network.named_modules() if has_running_statistics(one)}
    traced: dict[str, TracedLayer] = {}
    makers: dict[Any, str] = {}  # by autograd node, which an in-place operator replaces
    normalised: dict[str, list[Tensor]] = defaultdict(list)

    def see(name: str, x: Tensor, output: Tensor) -> None:
        layer, before = layers[name], traced.get(name)
        values = x if getattr(layer, "transposed", False) else output
        macs = values.numel() * layer.weight[0].numel() // len(images)
        is_plain = before is None and _is_plain(layer, x, output)
        traced[name] = TracedLayer(layer, macs + (before.macs if before else 0), is_plain)
        makers[output.grad_fn] = name

    with watching(layers, see), watching(norms, lambda name, x, _: normalised[name].append(x)):
        readers = reader_counts(all_values(model(images.detach().requires_grad_())))
    for norm, (x, *others) in normalised.items():
        name = makers.get(x.grad_fn) if readers[x.grad_fn] == 1 and not others else None
        if name is None or not isinstance(norms[norm], _STOCK_NORMS):
            continue
        if x.ndim == 2 or not isinstance(layers[name], nn.Linear):  # the same channel axis
            traced[name] = traced[name]._replace(norm=norm)
    return traced

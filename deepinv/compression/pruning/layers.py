"""The convolutions and linear layers of a network: what they cost, and which can be refitted."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from deepinv.compression.least_squares import WIDEST, Regression, rows_needed, sample_rows
from deepinv.execution.hardware_errors import is_hardware_error
from deepinv.execution.precision import exact_fp32, to_device
from deepinv.modules.conv_patches import ConvGeometry
from deepinv.modules.copies import faithful_copy
from deepinv.modules.outputs import all_values, reader_counts
from deepinv.modules.watching import watching, watching_products
from deepinv.statistics.layers import has_running_statistics
from deepinv.torch_internals import ConvBase, conv_padding, parameter_table

Weighted = ConvBase | nn.Linear

_MIN_VIEWS = 64  # so that even a fit on a large map sees varied content
_MAX_VIEWS = 512  # bounds the time for a layer that has one row for each image
_MIN_PIXELS = 2**19  # in all the views of a fit: small images are cheap, so they get more
_TOLERANCE = 1e-2  # the relative difference up to which two ways of computing a layer agree


def rows_to_sample(width: int) -> int:
    """The most rows that a fit samples from all its views, if a patch has ``width`` values."""
    return 2 * rows_needed(width)


def geometry(layer: Weighted) -> ConvGeometry:
    """The settings with which ``layer`` can be written as a matrix product."""
    if isinstance(layer, nn.Linear):
        return ConvGeometry()
    return ConvGeometry(
        kernel=layer.kernel_size,
        stride=layer.stride,
        dilation=layer.dilation,
        padding=conv_padding(layer),
        groups=layer.groups,
        padding_mode="constant" if layer.padding_mode == "zeros" else layer.padding_mode,
    )


def kept_outputs(output: Tensor, layer: nn.Module, channels: Sequence[int]) -> Tensor:
    """Some channels of the ``output`` of ``layer``."""
    channel_axis = -1 if isinstance(layer, nn.Linear) else 1
    return output.index_select(channel_axis, to_device(torch.tensor(channels), output.device))


class TracedLayer(NamedTuple):
    """A convolution or linear layer, as one forward pass showed it.

    ``macs`` are its multiply-accumulates for one image.

    ``is_plain``: it runs once, and is the matrix product that its settings describe.

    ``norm`` names a BatchNorm that alone reads its output, and runs once.
    """

    module: Weighted
    macs: int
    is_plain: bool
    norm: str | None = None

    @property
    def width(self) -> int:
        """The number of values in one patch of its input."""
        return self.module.weight[0].numel()

    @property
    def positions(self) -> float:
        """At how many places of one image it is applied."""
        return self.macs / self.module.weight.numel()

    @property
    def has_offset(self) -> bool:
        """Whether a constant can be added to its outputs, in a bias or in its BatchNorm."""
        return self.module.bias is not None or self.norm is not None

    def views_needed(self, pixels: int) -> int:
        """The number of images, of so many ``pixels`` each, that give a fit enough rows."""
        for_enough_rows = rows_needed(self.width) // max(1, int(self.positions))
        return min(_MAX_VIEWS, max(_MIN_VIEWS, _MIN_PIXELS // pixels, for_enough_rows))


def modules_of(layers: Mapping[str, TracedLayer]) -> dict[str, Weighted]:
    return {name: layer.module for name, layer in layers.items()}


class LayerFit(Regression):
    """The normal equations of ``module``, which is the traced ``layer`` or a cut copy of it.

    A row is one patch of the input, with the output there. The rows are sampled evenly from
    ``view_count`` images.
    """

    def __init__(self, layer: TracedLayer, module: Weighted, view_count: int) -> None:
        self._geometry = geometry(module)
        self._view_count = view_count
        bias = module.bias
        if bias is None and layer.has_offset:
            bias = module.weight.new_zeros(len(module.weight))
        super().__init__(self._geometry.matrix(module.weight, bias), layer.has_offset)

    def add_inputs(self, x: Tensor, output: Tensor, image_count: int, seed: int) -> None:
        """Add some rows of a batch to the Gram matrix alone."""
        patches, _ = self._sample(x, output, image_count, seed)
        self.add(patches)

    def add_errors(self, x: Tensor, errors: Tensor, image_count: int, seed: int) -> None:
        """Add some rows of a batch. ``errors`` is the wanted output less the actual one."""
        self.add(*self._sample(x, errors, image_count, seed))

    def _sample(self, x: Tensor, y: Tensor, image_count: int, seed: int) -> tuple[Tensor, Tensor]:
        """Patches of ``x`` and the same rows of ``y``, both shaped (groups, rows, values)."""
        rows_in_all = rows_to_sample(self.gram.shape[-1])
        rows_in_batch = max(1, rows_in_all * image_count // self._view_count)
        patches, rows = sample_rows(self._geometry, x, y, rows_in_batch, seed)
        if self.with_bias:
            patches = F.pad(patches, (0, 1), value=1.0)
        return patches, rows


@torch.no_grad()
def _is_matrix_product(layer: Weighted, x: Tensor, output: Tensor) -> bool:
    """Whether ``output`` is what the layer's weights and settings give for the input ``x``.

    It is false, without a check, for a layer that computes its weight or is too wide to refit.
    """
    if "weight" not in parameter_table(layer) or layer.weight[0].numel() > WIDEST:
        return False
    layout = geometry(layer)
    try:
        patches = layout.patches(x, with_bias=layer.bias is not None)
        product = patches @ layout.matrix(layer.weight, layer.bias).mT
        difference = product - layout.rows(output)
    except RuntimeError as error:  # the shapes do not fit, as for a transposed convolution
        if is_hardware_error(error):
            raise
        return False
    return bool(difference.norm() <= _TOLERANCE * output.norm())


@torch.no_grad()
def _can_take_offsets(norm: Any, layer: Weighted, x: Tensor) -> bool:
    """Whether an offset in each channel of ``layer`` can go into the running mean of ``norm``.

    This is found by experiment, since a frozen BatchNorm can be of any class. ``x`` is the layer's
    output.
    """
    channel_count = len(layer.weight)
    has_channels_first = x.ndim == 2 or not isinstance(layer, nn.Linear)
    if not has_channels_first or norm.running_mean.numel() != channel_count:
        return False
    offsets = (norm.running_var.flatten() + 1e-5).sqrt()  # large enough to show in every channel
    shifted_norm = faithful_copy(norm)
    shifted_norm.running_mean -= offsets.view_as(norm.running_mean)
    shifted_input = (x.movedim(1, -1) + offsets).movedim(-1, 1)
    expected = norm(shifted_input)
    difference = shifted_norm(x.clone()) - expected
    return bool(difference.norm() <= _TOLERANCE * expected.norm())


def _with_tied_weights(modules: Mapping[str, nn.Module]) -> set[str]:
    """The names of the ``modules`` that share a parameter with another."""
    owners = defaultdict(set)
    for name, module in modules.items():
        for weight in module.parameters(recurse=False):
            owners[weight].add(name)
    return {name for names in owners.values() if len(names) > 1 for name in names}


@torch.enable_grad()
@exact_fp32()
def trace(model: nn.Module, network: nn.Module, images: Tensor) -> dict[str, TracedLayer]:
    """The layers of ``network``, in the order in which ``model`` runs them."""
    modules = dict(network.named_modules())
    layers = {name: module for name, module in modules.items() if isinstance(module, Weighted)}
    norms = {name: module for name, module in modules.items() if has_running_statistics(module)}
    tied = _with_tied_weights(modules)  # a refit of one would overwrite the other
    traced: dict[str, TracedLayer] = {}
    # Outputs are known by their autograd nodes, since an in-place operator makes a new node.
    layer_by_node: dict[Any, str] = {}
    norm_inputs: dict[str, list[Tensor]] = defaultdict(list)

    def record_layer(name: str, x: Tensor, output: Tensor) -> None:
        layer = layers[name]
        # A row of the weight is used once for each output value, or input value if transposed.
        values = x if getattr(layer, "transposed", False) else output
        macs = values.numel() * layer.weight[0].numel() // len(images)
        if name in traced:
            traced[name] = TracedLayer(layer, traced[name].macs + macs, is_plain=False)
        else:
            is_plain = name not in tied and _is_matrix_product(layer, x, output)
            traced[name] = TracedLayer(layer, macs, is_plain)
        layer_by_node[output.grad_fn] = name

    def record_norm(name: str, x: Tensor, _: Tensor) -> None:
        norm_inputs[name].append(x)

    with watching_products(layers, record_layer), watching(norms, record_norm):
        outputs = model(images.detach().requires_grad_())
    readers_by_node = reader_counts(all_values(outputs))

    for norm_name, inputs in norm_inputs.items():
        node = inputs[0].grad_fn
        if len(inputs) == 1 and node in layer_by_node and readers_by_node[node] == 1:
            name = layer_by_node[node]
            if _can_take_offsets(norms[norm_name], layers[name], inputs[0]):
                traced[name] = traced[name]._replace(norm=norm_name)
    return traced

"""Catch the calls in which a parameter's gradient follows from a layer's input and output.

A rule then maps the gradient of such a call's output to each sample's gradient of its parameters.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from deepinv.execution.global_modes import is_transformed
from deepinv.modules.channels import folded, scale_and_shift, upcast
from deepinv.modules.conv_patches import ConvGeometry
from deepinv.torch_internals import (
    has_gradient_hooks,
    has_saved_tensor_hooks,
    is_view,
    tensor_version,
)

_CONVOLUTION = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_STATISTICS = ("input", "running_mean", "running_var", "weight", "bias")
# The names of the leading arguments, and the axis at which the output has the bias's.
_LAYERS: dict[Callable[..., Any], tuple[tuple[str, ...], int]] = {
    F.linear: (("input", "weight", "bias"), -1),
    F.conv1d: (_CONVOLUTION, 1),
    F.conv2d: (_CONVOLUTION, 1),
    F.conv3d: (_CONVOLUTION, 1),
    F.batch_norm: ((*_STATISTICS, "training", "momentum", "eps"), 1),
    F.instance_norm: ((*_STATISTICS, "use_input_stats", "momentum", "eps"), 1),
    F.group_norm: (("input", "num_groups", "weight", "bias", "eps"), 1),
    F.layer_norm: (("input", "normalized_shape", "weight", "bias", "eps"), -1),
    F.rms_norm: (("input", "normalized_shape", "weight", "eps"), -1),
}
_ON_THE_GRAPH = (
    *(torch.autograd.grad, torch.autograd.backward, Tensor.backward, Tensor.register_hook),
    *(Tensor.data.__get__, Tensor.data.__set__, Tensor.grad_fn.__get__, Tensor.detach_),  # type: ignore
    *(Tensor.numpy, Tensor.data_ptr),  # which also allow writes that no version counts
)


@dataclass(frozen=True, eq=False)
class Use:
    """One call. ``weight`` and ``bias`` are indices of counted parameters, or None.

    With a ``geometry`` the layer is a matrix product, and ``input`` is its input. Otherwise it
    scales and shifts, and ``input`` is what it scales. The output has this ``shape``, and ``width``
    values at each position. Its gradient is the one at ``edge``, times any ``scale``.
    """

    weight: int | None
    bias: int | None
    input: Tensor
    geometry: ConvGeometry | None
    axis: int
    width: int
    shape: torch.Size
    edge: GradientEdge
    scale: Tensor | None = None

    @property
    def parameters(self) -> set[int]:
        return {index for index in (self.weight, self.bias) if index is not None}

    def positions(self, samples: int) -> int:
        return self.shape.numel() // (samples * self.width)


class _Convolution(NamedTuple):
    """A call that can be made again, unless its input or output has been written to since."""

    use: Use
    func: Callable[..., Any]
    arguments: dict[str, Any]
    output: Tensor
    versions: tuple[int, int]

    def gave(self, x: Tensor) -> bool:
        is_intact = self.versions == (tensor_version(self.arguments["input"]), tensor_version(x))
        return x is self.output and is_intact and not has_gradient_hooks(x)


def _geometry(arguments: dict[str, Any]) -> ConvGeometry:
    kernel = arguments["weight"].shape[2:]
    if not kernel:
        return ConvGeometry()

    def each(name: str, default: int) -> list[int]:
        given = torch.tensor(arguments.get(name, default))
        return given.expand(len(kernel)).tolist()

    dilation, padding = each("dilation", 1), arguments.get("padding")
    if isinstance(padding, str):
        spans = zip(kernel, dilation, strict=True)
        totals = [step * (size - 1) * (padding == "same") for size, step in spans]
    else:
        totals = [2 * side for side in each("padding", 0)]
    sides = [side for total in reversed(totals) for side in (total // 2, total - total // 2)]
    return ConvGeometry(kernel, each("stride", 1), dilation, sides, arguments.get("groups", 1))


class Uses(TorchFunctionMode):
    """A mode that runs the known layers on detached parameters, and lists those calls.

    A parameter that is still in the output's graph afterwards has some other use as well. So has
    one in ``crossed``, through whose layer the block itself took a gradient.

    ``fold`` recomputes a convolution together with its BatchNorm. That is right only for a model
    that never ``touches_graph``.
    """

    def __init__(self, parameters: Sequence[Tensor], channels_last: bool, fold: bool) -> None:
        super().__init__()
        self._channels_last, self._fold = channels_last, fold
        self.folded = self.touches_graph = False
        self._last: _Convolution | None = None
        self._indices = {id(weight): index for index, weight in enumerate(parameters)}
        self.found: list[Use] = []
        self.crossed: set[int] = set()
        self._hooks: list[RemovableHandle] = []

    def __exit__(self, *error: Any) -> None:
        for hook in self._hooks:
            hook.remove()
        self._last = None
        super().__exit__(*error)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        self.touches_graph |= func in _ON_THE_GRAPH
        if func in _LAYERS and torch.is_grad_enabled() and not has_saved_tensor_hooks():
            arguments = dict(zip(_LAYERS[func][0], args, strict=False)) | kwargs
            if (output := self._record(func, arguments)) is not None:
                return output
        return func(*args, **kwargs)

    def _record(self, func: Callable[..., Any], arguments: dict[str, Any]) -> Tensor | None:
        (names, axis), x = _LAYERS[func], arguments["input"]
        given = {name: arguments[name] for name in ("weight", "bias") if name in arguments}
        indices = {k: self._indices[id(v)] for k, v in given.items() if id(v) in self._indices}
        if not indices or not x.numel() or is_transformed(x, *given.values()):
            return None
        is_product, some = names[1] == "weight", given[next(iter(indices))]
        if is_product:
            weight, bias = given["weight"], given.get("bias")
            fits = weight.ndim == 2 <= x.ndim if func is F.linear else weight.ndim == x.ndim
            if not fits or (bias is not None and bias.shape != weight.shape[:1]):
                return None
        elif x.ndim <= some.ndim:
            return None
        with torch.no_grad():
            kept = x.clone() if is_product else func(**arguments | dict.fromkeys(given))
        arguments = arguments | {name: given[name].detach() for name in indices}
        if func is F.conv2d and self._channels_last:
            arguments["weight"] = arguments["weight"].to(memory_format=torch.channels_last)
        last, scale = self._last, None
        if func is F.batch_norm and not arguments.get("training") and last and last.gave(x):
            output, scale = _folded(last, arguments)
            self.folded = True
        else:
            output = func(**arguments)
        # Writing to a view in place would take its node out of the graph.
        if is_view(output) or not output.requires_grad:
            output = output + output.new_zeros((), requires_grad=True)
        geometry = _geometry(arguments) if is_product else None
        width, edge = len(some) if is_product else some.numel(), get_gradient_edge(output)
        places = indices.get("weight"), indices.get("bias")
        uses = [Use(*places, kept, geometry, axis, width, output.shape, edge)]
        if last and scale is not None:
            uses.append(replace(last.use, edge=edge, scale=scale.detach()))
        if self._fold and geometry and geometry.kernel:
            versions = tensor_version(x), tensor_version(output)
            self._last = _Convolution(uses[0], func, arguments, output, versions)
        self.found += uses
        counted = [index for use in uses for index in use.parameters]
        self._hooks.append(edge.node.register_prehook(lambda _: self.crossed.update(counted)))
        return output


def _folded(convolution: _Convolution, norm: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Both layers as one convolution, which spares every backward pass a step, and the scale."""
    arguments = convolution.arguments
    mean, var, gain, offset = map(norm.get, _STATISTICS[1:])
    scale, shift = scale_and_shift(mean, var, gain, offset, norm.get("eps", 1e-5))
    weight, bias = folded(arguments["weight"], arguments.get("bias"), scale, shift)
    return convolution.func(**arguments | {"weight": weight, "bias": bias}), scale


Rule = Callable[[Tensor], Tensor]


def _by_position(use: Use, values: Tensor, count: int) -> Tensor:
    """(samples, positions, values of a bias)."""
    return values.movedim(use.axis, -1).reshape(count, -1, use.width)


def _scaled(use: Use, values: Tensor) -> Tensor:
    return values if use.scale is None else values * use.scale


def bias_rule(use: Use, count: int) -> Rule:
    return lambda gradient: _scaled(use, _by_position(use, gradient, count).sum(1))


def _convolution_rule(use: Use, geometry: ConvGeometry, count: int) -> Rule:
    """The samples stand side by side, as groups of one convolution."""
    x, axes = F.pad(upcast(use.input), geometry.padding), len(geometry.kernel)
    shape = count * use.width, x.shape[1] // geometry.groups, *geometry.kernel
    # Whichever is larger, the images or the weights, keeps its order in memory.
    channels_last = axes == 2 and use.shape[1:].numel() > shape[1] * use.width * 4

    def side_by_side(values: Tensor) -> Tensor:
        values = values.unflatten(0, (count, -1)).transpose(0, 1)
        if channels_last:
            return values.permute(0, 3, 4, 1, 2).flatten(3).contiguous().permute(0, 3, 1, 2)
        return values.flatten(1, 2).contiguous()

    x, zeros = side_by_side(x), [0] * axes
    options = geometry.stride, zeros, geometry.dilation, False, zeros, count * geometry.groups
    layout = torch.channels_last if channels_last else torch.contiguous_format

    def rule(gradient: Tensor) -> Tensor:
        unread = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout)
        arguments = side_by_side(gradient), x, unread, None, *options, [False, True, False]
        return torch.ops.aten.convolution_backward(*arguments)[1].unflatten(0, (count, -1))

    return rule


def weight_rule(use: Use, count: int) -> Rule:
    """It leaves out ``use.scale``."""
    if use.geometry is None:
        return lambda gradient: _by_position(use, gradient * use.input, count).sum(1)
    if use.geometry.kernel:
        return _convolution_rule(use, use.geometry, count)
    x = input_factor(use, count)[:, 0]
    return lambda gradient: _by_position(use, gradient, count).mT @ x


def input_factor(use: Use, count: int) -> Tensor:
    x, geometry = upcast(use.input), use.geometry
    assert geometry is not None
    if geometry.kernel:
        x = geometry.windows(x).unflatten(1, (geometry.groups, -1))
        x = x.movedim(2, 2 + len(geometry.kernel)).unflatten(0, (count, -1)).transpose(1, 2)
    return x.reshape(count, geometry.groups, use.positions(count), -1)


def gradient_factor(use: Use, gradient: Tensor, count: int) -> Tensor:
    assert use.geometry is not None
    rows = _scaled(use, _by_position(use, gradient, count))
    return rows.unflatten(2, (use.geometry.groups, -1)).transpose(1, 2)

"""Choose the layers to measure, and find the channel axis of their inputs or outputs."""

import fnmatch
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from deepinv.modules.copies import named_layers, shadow
from deepinv.modules.outputs import tensors_of
from deepinv.torch_internals import (
    BatchNormBase,
    ConvBase,
    InstanceNormBase,
    buffer_table,
    replace_tables,
)

# The axis of the channels, or a function from what a layer takes or returns to (N, C, ...).
View = int | Callable[[Any], Tensor]

_TRANSFORMERS = (
    nn.TransformerEncoderLayer,
    nn.TransformerDecoderLayer,
    nn.TransformerEncoder,
    nn.TransformerDecoder,
    nn.Transformer,
)
_SEQUENTIAL = nn.RNNBase, nn.MultiheadAttention, *_TRANSFORMERS
_SAMPLES_FIRST = BatchNormBase, ConvBase, InstanceNormBase, nn.GroupNorm
_PLAIN_AUTHORS = ("torch", "torchvision", "timm", "transformers", "deepinv")


def as_written(forward: Any) -> Callable[..., Any]:
    """``forward`` without the wrapper through which a recorder sees direct calls."""
    return getattr(forward, "as_written", forward)


def running_buffers(module: nn.Module) -> tuple[Any, Any]:
    """Its ``running_mean`` and ``running_var``, or ``None`` for each."""
    table = buffer_table(module)  # much faster than the attributes
    if "running_mean" in table and "running_var" in table:
        return table["running_mean"], table["running_var"]
    return getattr(module, "running_mean", None), getattr(module, "running_var", None)


def has_running_statistics(module: nn.Module) -> bool:
    """True of all BatchNorm that tracks them, frozen kinds included, whatever their class."""
    return not isinstance(module, InstanceNormBase) and all(
        isinstance(buffer, Tensor) and buffer.ndim > 0 for buffer in running_buffers(module)
    )


def has_statistics(model: nn.Module) -> bool:
    return any(map(has_running_statistics, model.modules()))


def is_sample_norm(module: nn.Module) -> bool:
    """Whether it is GroupNorm, or LayerNorm over one axis."""
    is_layer_norm = isinstance(module, nn.LayerNorm) and len(module.normalized_shape) == 1
    return is_layer_norm or isinstance(module, nn.GroupNorm)


def _is_rms_norm(module: nn.Module) -> bool:
    """PyTorch's over one axis, or one of the many that other libraries define."""
    shape = getattr(getattr(module, "weight", None), "shape", ())
    is_named_so = "rmsnorm" in type(module).__name__.lower()
    return is_named_so and len(getattr(module, "normalized_shape", shape)) == 1


def _is_channel_norm(module: nn.Module) -> bool:
    """Whether it normalises its input, and says how many channels that has."""
    return (
        isinstance(module, BatchNormBase | InstanceNormBase)
        or has_running_statistics(module)
        or is_sample_norm(module)
        or _is_rms_norm(module)
    )


def norm_layers(model: nn.Module) -> list[str]:
    return [name for name, module in named_layers(model) if _is_channel_norm(module)]


def _is_batch_first(module: nn.Module) -> bool:
    flags = (part.batch_first for part in module.modules() if hasattr(part, "batch_first"))
    return bool(next(flags, True))


def passes_tokens_first(parent: nn.Module) -> bool:
    """Whether it is a transformer of PyTorch's whose children get (tokens, samples, channels)."""
    is_stock = isinstance(parent, _TRANSFORMERS) and type(parent).forward.__module__.startswith(
        "torch."
    )
    return is_stock and not _is_batch_first(parent)


@dataclass(eq=False)
class Layer:
    """Where one layer of the model is measured. Its replicas and shadows run the same hook."""

    name: str
    module: nn.Module
    at: str = "input"
    view: View | None = None
    per_sample: bool = False
    gets_tokens_first: bool = False  # from its parent
    _axes: dict[int, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        module = self.module
        is_batchnorm = isinstance(module, BatchNormBase) or has_running_statistics(module)
        is_plain = self.at == "input" and self.view is None
        # Whether what is measured is what a BatchNorm, LayerNorm or GroupNorm normalises.
        self.is_norm_input = is_plain and (is_batchnorm or is_sample_norm(module))

    @property
    def channels(self) -> int:
        """Their number, or 0 if only a call of the layer can tell."""
        layer: Any = self.module
        side = "in" if self.at == "input" else "out"
        if self.view is not None:
            return 0
        if self.has_own_target or has_running_statistics(layer):
            return running_buffers(layer)[0].numel()
        if _is_channel_norm(layer):
            count = getattr(layer, "num_channels", 0) or getattr(layer, "num_features", 0)
            return count or (getattr(layer, "normalized_shape", None) or layer.weight.shape)[0]
        if isinstance(layer, nn.Linear | ConvBase) and not self._is_rewritten:
            return getattr(layer, f"{side}_features", 0) or getattr(layer, f"{side}_channels", 0)
        return 0

    @property
    def eps(self) -> float:
        # DETR's frozen layers keep 1e-5 inside their forward. With 0, a dead channel is infinite.
        eps = getattr(self.module, "eps", None)
        return (float(eps) or 1e-12) if isinstance(eps, float | int | Tensor) else 1e-5

    @property
    def has_samples_first(self) -> bool:
        """Whether its kind, its parent or its view says which axis holds the samples."""
        is_known_kind = isinstance(self.module, _SAMPLES_FIRST) and self.view is None
        return is_known_kind or self.has_own_target or self.gets_tokens_first or callable(self.view)

    @cached_property
    def has_own_target(self) -> bool:
        return self.is_norm_input and has_running_statistics(self.module)

    @cached_property
    def forward(self) -> Callable[..., Any]:
        """The ``forward`` that the layer's author wrote, also after conversion to SyncBatchNorm."""
        return as_written(getattr(self.module, "converted_from", type(self.module)).forward)

    @cached_property
    def _is_rewritten(self) -> bool:
        author = str(self.forward.__module__).partition(".")[0]
        return author not in _PLAIN_AUTHORS or "forward" in vars(self.module)

    @property
    def is_custom(self) -> bool:
        """Whether its ``forward`` might change the input before it normalises that."""
        return self._is_rewritten and self.is_norm_input

    def channels_first(self, value: Any) -> Tensor:
        """The layer's input or output as (N, C, ...), safe to keep until the backward pass."""
        if self.is_norm_input:
            return self.samples_first(self._as_normalised(self._padded(value)))
        x = next(iter(tensors_of(self.view(value) if callable(self.view) else value)), None)
        if x is None or not x.is_floating_point():
            raise ValueError(
                f"the {self.at} of layer {self.name!r} is no floating-point tensor. Choose "
                "another layer, or give it a view"
            )
        x = self._padded(x)
        x = x.reshape(x.numel(), 1) if x.ndim < 2 else x
        x = x if callable(self.view) else self.samples_first(self._arranged(x))
        # The model may go on to overwrite it, as an in-place ReLU does.
        return x.clone() if x.requires_grad and torch.is_grad_enabled() else x

    def samples_first(self, x: Tensor) -> Tensor:
        """From (tokens, channels, samples), if that is how the layer's parent has left ``x``."""
        knows_its_order = isinstance(self.module, _SEQUENTIAL) and self.view is None
        if self.gets_tokens_first and x.ndim == 3 and not knows_its_order:
            return x.transpose(0, 2)
        return x

    def _padded(self, x: Tensor) -> Tensor:
        if x.is_nested:
            raise ValueError(
                f"the {self.at} of layer {self.name!r} is a nested tensor. Give the model a "
                "padded batch, or the layer a view that returns an ordinary tensor"
            )
        return x

    def _arranged(self, x: Tensor) -> Tensor:
        module = self.module
        if isinstance(self.view, int):
            if not 0 < abs(self.view) < x.ndim:
                raise ValueError(
                    f"view={self.view} is no axis of channels in the {self.at} of layer "
                    f"{self.name!r}, which has shape {tuple(x.shape)}"
                )
            return x.movedim(self.view, 1)
        if isinstance(module, _SEQUENTIAL) and x.ndim == 3:
            return x.mT if _is_batch_first(module) else x.permute(1, 2, 0)
        if isinstance(module, nn.Linear | nn.Embedding):
            return x.movedim(-1, 1)
        is_stock = self.forward in map(as_written, (nn.LayerNorm.forward, nn.RMSNorm.forward))
        if _is_rms_norm(module) or (isinstance(module, nn.LayerNorm) and is_sample_norm(module)):
            return x.movedim(-1 if is_stock else self._axis(x), 1)
        return x

    def _as_normalised(self, x: Tensor) -> Tensor:
        author = self.forward.__module__.partition(".")[0]
        if isinstance(self.module, BatchNormBase) and author in ("torch", "timm", "deepinv"):
            if x.ndim < 2 or x.shape[1] != self.channels:
                raise self._no_axis(x)
            return x
        if self.forward in map(as_written, (nn.LayerNorm.forward, nn.GroupNorm.forward)):
            return x.movedim(-1, 1) if isinstance(self.module, nn.LayerNorm) else x
        # Layers that do not save their input leave the model free to overwrite it.
        return x.movedim(self._axis(x), 1).clone()

    def _axis(self, x: Tensor) -> int:
        axes = [axis for axis in range(1, x.ndim) if x.shape[axis] == self.channels]
        if len(axes) == 1 or (axes and self.channels == 1):
            return axes[0]
        if self._axes.get(x.ndim) not in axes:
            axes = [axis for axis in axes if self._accepts(x, axis)]
            if len(axes) != 1:
                raise self._no_axis(x)
            self._axes[x.ndim] = axes[0]
        return self._axes[x.ndim]

    def _accepts(self, x: Tensor, axis: int) -> bool:
        """Whether the layer runs on a small tensor in which only ``axis`` has its channels."""
        shape = [3 if self.channels == 2 else 2] * x.ndim
        shape[axis] = self.channels
        probe = torch.zeros(shape, dtype=x.dtype, device=device_of(self.module))
        twin = shadow(self.module, {})
        twin.eval()  # a user's eval() may return nothing
        replace_tables(twin, forward_pre_hooks={}, forward_hooks={})
        try:
            with torch.no_grad():
                twin.forward(probe)
        except (RuntimeError, ValueError, TypeError, AssertionError):
            return False
        return True

    def _no_axis(self, x: Tensor) -> ValueError:
        return ValueError(
            f"cannot tell which axis holds the {self.channels} channels of layer {self.name!r} "
            f"({type(self.module).__name__}) in its {self.at} of shape {tuple(x.shape)}"
        )


def running_statistics(module: nn.Module) -> Tensor:
    """A copy of the running mean and variance, shaped (2, C)."""
    return torch.stack(running_buffers(module)).detach().flatten(1)


def are_untrained(layers: list[Layer]) -> bool:
    """Whether there are layers, and their running statistics are all still 0 and 1."""
    pairs = (running_statistics(layer.module) for layer in layers)
    return bool(layers) and all((mean == 0).all() and (var == 1).all() for mean, var in pairs)


def is_borrowed(layer: nn.Module, model: nn.Module) -> bool:
    """Whether a module holds a bound method of ``layer``, or its parent reads running means."""
    for module in model.modules():
        codes = (getattr(one, "__code__", None) for one in vars(type(module)).values())
        reads = any(code and "running_mean" in code.co_names for code in codes)
        holds = any(type(x) is MethodType and x.__self__ is layer for x in vars(module).values())
        if module is not layer and (holds or (reads and layer in module.modules())):
            return True
    return False


def device_of(module: nn.Module) -> torch.device:
    devices = (tensor.device for tensor in chain(module.buffers(), module.parameters()))
    return next(devices, torch.device("cpu"))


def _matches(names: Collection[str], pattern: str, option: str) -> list[str]:
    found = [pattern] if pattern in names else fnmatch.filter(filter(None, names), pattern)
    if not found:
        raise ValueError(
            f"{option} names unknown layers: none matches {pattern!r}. Names are those of "
            f"named_modules(), with no wrapper's prefix, such as {list(names)[1:6]}"
        )
    return found


def views_by_name(model: nn.Module, view: View | Mapping[str, View] | None) -> dict[str, View]:
    """From one view for all layers, or from views by name or glob, of which the last wins."""
    if view is None:
        return {}
    names = dict(named_layers(model))
    if not isinstance(view, Mapping):
        return dict.fromkeys(names, view)
    return {name: one for key, one in view.items() for name in _matches(names, key, "view")}


def find_layers(
    model: nn.Module, with_targets: Collection[str], patterns: Sequence[str] | None = None
) -> dict[str, nn.Module]:
    """The layers that ``patterns`` match, or else those with running statistics or a target.

    Each comes once, in the model's order.
    """
    modules = dict(named_layers(model))
    if unknown := [name for name in with_targets if name not in modules]:
        raise ValueError(f"targets names unknown layers {unknown}")
    if patterns is None:
        chosen = {*with_targets, *(k for k, v in modules.items() if has_running_statistics(v))}
    else:
        chosen = {name for pattern in patterns for name in _matches(modules, pattern, "layers")}
    found: dict[nn.Module, str] = {}
    for name, module in modules.items():
        if name in chosen:
            if isinstance(module, torch.jit.ScriptModule):
                raise ValueError(
                    f"layer {name!r} is TorchScript, which runs no hooks. Pass the eager model"
                )
            found.setdefault(module, name)
    if found:
        return {name: module for module, name in found.items()}
    if patterns is not None:
        raise ValueError("there is no layer to measure. Name at least one in layers")
    if any(isinstance(module, BatchNormBase) for module in modules.values()):
        raise ValueError(
            f"the BatchNorm layers of {type(model).__name__} keep no running statistics "
            "(track_running_stats=False). Pass moments measured on data as targets"
        )
    raise ValueError(
        f"{type(model).__name__} has no BatchNorm layer, so it holds no running statistics to "
        "match. Use a model with BatchNorm, as it was before any folding into convolutions, or "
        "record targets on data with deepinv.record_statistics"
    )

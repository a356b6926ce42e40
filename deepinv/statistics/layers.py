"""Find a model's normalisation layers, and the channel axis of what they are given."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from deepinv.modules.copies import named_layers, shadow
from deepinv.torch_internals import BatchNormBase, InstanceNormBase, replace_tables

_PLAIN_AUTHORS = ("torch", "torchvision", "timm", "transformers", "deepinv")


def as_written(forward: Any) -> Callable[..., Any]:
    """``forward`` without the wrapper through which a recorder sees direct calls."""
    return getattr(forward, "as_written", forward)


def has_running_statistics(module: nn.Module) -> bool:
    """True of all BatchNorm that tracks them, frozen kinds included, whatever their class."""
    buffers = (getattr(module, name, None) for name in ("running_mean", "running_var"))
    return not isinstance(module, InstanceNormBase) and all(
        isinstance(buffer, Tensor) and buffer.ndim > 0 for buffer in buffers
    )


def has_statistics(model: nn.Module) -> bool:
    return any(map(has_running_statistics, model.modules()))


def is_sample_norm(module: nn.Module) -> bool:
    """Whether it is GroupNorm, or LayerNorm over one axis. These count where they have a target."""
    is_layer_norm = isinstance(module, nn.LayerNorm) and len(module.normalized_shape) == 1
    return is_layer_norm or isinstance(module, nn.GroupNorm)


@dataclass(eq=False)
class Layer:
    """One layer of the original model. Its replicas and shadows run the same hook."""

    name: str
    module: nn.Module
    _axes: dict[int, int] = field(default_factory=dict)

    @property
    def channels(self) -> int:
        layer: Any = self.module
        if is_sample_norm(layer):
            return getattr(layer, "num_channels", 0) or layer.normalized_shape[0]
        return layer.num_features if layer.running_mean is None else layer.running_mean.numel()

    @property
    def eps(self) -> float:
        # DETR's frozen layers keep 1e-5 inside their forward. With 0, a dead channel is infinite.
        return float(getattr(self.module, "eps", 1e-5)) or 1e-12

    @property
    def forward(self) -> Callable[..., Any]:
        """The ``forward`` that the layer's author wrote, also after conversion to SyncBatchNorm."""
        return as_written(getattr(self.module, "converted_from", type(self.module)).forward)

    @property
    def is_custom(self) -> bool:
        """Whether its ``forward`` might change the input before it normalises that."""
        author = str(self.forward.__module__).partition(".")[0]
        return author not in _PLAIN_AUTHORS or "forward" in vars(self.module)

    def channels_first(self, x: Tensor) -> Tensor:
        """``x`` as (N, C, ...), safe to keep until the backward pass."""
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
        twin = shadow(self.module, {}).eval()
        replace_tables(twin, forward_pre_hooks={})
        try:
            with torch.no_grad():
                twin.forward(probe)
        except (RuntimeError, ValueError, TypeError, AssertionError):
            return False
        return True

    def _no_axis(self, x: Tensor) -> ValueError:
        return ValueError(
            f"cannot tell which axis holds the {self.channels} channels of layer {self.name!r} "
            f"({type(self.module).__name__}) in its input of shape {tuple(x.shape)}"
        )


def running_statistics(module: nn.Module) -> Tensor:
    """A copy of the running mean and variance, shaped (2, C)."""
    buffers = [getattr(module, name) for name in ("running_mean", "running_var")]
    return torch.stack(buffers).detach().flatten(1)


def are_untrained(layers: list[Layer]) -> bool:
    """Whether there are layers, and their running statistics are all still 0 and 1."""
    held = (running_statistics(layer.module) for layer in layers)
    return bool(layers) and all((mean == 0).all() and (var == 1).all() for mean, var in held)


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
    tensors = (*module.buffers(), *module.parameters())
    return tensors[0].device if tensors else torch.device("cpu")


def find_layers(model: nn.Module, with_targets: Collection[str]) -> list[Layer]:
    """Layers that have running statistics or a given target, each once, in the model's order."""
    found: dict[nn.Module, str] = {}
    untracked = False
    for name, module in named_layers(model):
        is_batchnorm = isinstance(module, BatchNormBase)
        if has_running_statistics(module) or (
            name in with_targets and (is_batchnorm or is_sample_norm(module))
        ):
            if isinstance(module, torch.jit.ScriptModule):
                raise ValueError(
                    f"layer {name!r} is TorchScript, which runs no hooks. Pass the eager model"
                )
            found.setdefault(module, name)
        untracked |= is_batchnorm
    if found:
        return [Layer(name, module) for module, name in found.items()]
    if untracked:
        raise ValueError(
            f"the BatchNorm layers of {type(model).__name__} keep no running statistics "
            "(track_running_stats=False). Pass moments measured on data as targets"
        )
    raise ValueError(
        f"{type(model).__name__} has no BatchNorm layer, so it holds no running statistics to "
        "match. Use a model with BatchNorm, as it was before any folding into convolutions"
    )

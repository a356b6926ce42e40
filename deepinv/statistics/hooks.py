"""Forward hooks that hand each call of a layer to the recording it belongs to.

Where a BatchNorm layer is a constant affine map, its hook measures and normalises in one autograd
node. The layer's gradient and that of its moments then take two passes over memory instead of five.
"""

import inspect
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.hooks import RemovableHandle

from deepinv.execution.global_modes import (
    is_transformed,
    needs_primitives,
    outside_checkpoints,
)
from deepinv.modules import channels
from deepinv.statistics.layers import Layer, as_written
from deepinv.statistics.moments import Moments, measure, plain_moments, pull_back, values_in
from deepinv.statistics.normalised_input import Watch, finish, is_watched
from deepinv.statistics.overrides import overriding
from deepinv.statistics.recording import Recording
from deepinv.torch_internals import (
    BatchNormBase,
    context_of_replica,
    has_hooks,
    has_saved_tensor_hooks,
    in_function_mode,
    is_batched,
    is_call_with_hooks,
    number_replicas,
    post_hook_table,
    pre_hook_table,
    remove_post_hook,
    remove_pre_hook,
    stop_numbering_replicas,
)

# These ask their input for its shape, and hand it to F.batch_norm.
_KNOWN = {
    (BatchNormBase.__module__, BatchNormBase.forward.__qualname__),
    ("timm.layers.norm_act", "BatchNormAct2d.forward"),
}

# A private recording belongs to the code inside its block, across awaits and asyncio.to_thread.
_private: ContextVar[tuple[Recording, ...]] = ContextVar("private recordings", default=())


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Any, per_sample: bool) -> tuple[Tensor, Tensor, Tensor]:
        mean, var, ctx.offset = plain_moments(x, per_sample)
        constants = layer.running_mean, layer.running_var, layer.weight, layer.bias
        ctx.scale = channels.scale_and_shift(*constants, layer.eps)[0]
        ctx.save_for_backward(x, mean)
        return F.batch_norm(x, *constants, eps=layer.eps), mean, var

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *of_moments: Tensor) -> tuple[Tensor, None, None]:
        x, mean = ctx.saved_tensors
        gradient = pull_back(x, mean, ctx.offset, *of_moments)
        scale = channels.per_channel(ctx.scale.to(x.dtype), x)
        if needs_primitives(grad) or is_batched(grad):
            return gradient.addcmul(grad, scale), None, None
        return gradient.addcmul_(grad, scale), None, None


class _Normalised:
    """Stands in for the layer's input, and answers its call of ``F.batch_norm``."""

    def __init__(self, output: Tensor) -> None:
        self.output, self.ndim, self.dim = output, output.ndim, output.dim

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Tensor:
        return args[0].output if func is F.batch_norm else NotImplemented


def fits(module: nn.Module, x: Tensor, hook: object) -> bool:
    """Whether the layer is frozen, and nothing but its known ``forward`` would see the stand-in."""
    forward = as_written(module.forward)
    weights = (getattr(module, name, None) for name in ("weight", "bias"))
    return (
        (forward.__module__, getattr(forward, "__qualname__", None)) in _KNOWN
        and not hasattr(forward, "__wrapped__")
        and type(module).__module__.partition(".")[0] in ("torch", "timm")
        and not module.training
        and module.running_mean is not None
        and type(x) is Tensor
        and x.grad_fn is not None
        and x.dtype != torch.float16  # too narrow for the scale
        and x.numel() > 0
        and torch.is_grad_enabled()
        and not any(one is not None and one.requires_grad for one in weights)
        and not is_transformed(x, module.weight, module.bias)  # type: ignore[arg-type]
        and not (has_saved_tensor_hooks() or in_function_mode())
        and next(reversed(pre_hook_table(module).values())) is hook
        and not has_hooks(module, before=False)
    )


class Hook:
    """A forward hook or pre-hook. Copying or saving a model leaves an orphan, which does nothing.

    Saved models name this class, so it keeps its name and its module.
    """

    def __init__(self, router: "Router | None" = None, layer: Layer | None = None) -> None:
        self.router, self.layer = router, layer

    def __call__(self, module: nn.Module, args: tuple[Any, ...], other: Any) -> Any:
        """``other`` is the keyword arguments before a call, and the output after it."""
        router, layer = self.router, self.layer
        if router is None or layer is None or not router.recordings_of(module):
            return None
        if layer.at == "output":
            router.route(layer, module, other)
            return None
        x = args[0] if args else other.get(list(inspect.signature(layer.forward).parameters)[1])
        if layer.is_custom:
            Watch(layer, module, x, partial(router.measure, layer, module)).start()
        elif len(args) == 1 and layer.view is None and fits(module, x, self):
            output, mean, var = _Fused.apply(layer.channels_first(x), module, layer.per_sample)
            router.route(layer, module, x, Moments(values_in(x, layer.per_sample), mean, var))
            return (_Normalised(output),), other
        else:
            router.route(layer, module, x)
        return None

    def __reduce__(self) -> tuple[Callable[[], "Hook"], tuple[()]]:
        return Hook, ()


def _own_hooks(table: dict[int, Any]) -> dict[int, Hook]:
    return {key: hook for key, hook in table.items() if isinstance(hook, Hook)}


def recorded_directly(forward: Callable[..., Any]) -> Callable[..., Any]:
    """``forward``, which also runs the recorders' hooks if it is called as ``layer.forward(x)``."""

    @wraps(forward)
    def wrapper(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        is_outermost = not torch.compiler.is_compiling() and type(self).forward is wrapper
        if not is_outermost or is_call_with_hooks() or is_watched(self):
            return forward(self, *args, **kwargs)
        output = None
        try:
            for hook in _own_hooks(pre_hook_table(self)).values():
                args, kwargs = hook(self, args, kwargs) or (args, kwargs)
            output = forward(self, *args, **kwargs)
        finally:
            finish(self, args, output)
        for hook in _own_hooks(post_hook_table(self)).values():
            hook(self, args, output)
        return output

    vars(wrapper)["as_written"] = forward
    return wrapper


def seeing_direct_calls(kind: type[nn.Module]) -> AbstractContextManager[None]:
    """Wraps the class's ``forward``. On an instance, DataParallel's replicas would inherit it."""
    return overriding(kind, "forward", recorded_directly(as_written(kind.forward)))


def _remove_orphans(module: nn.Module) -> None:
    """Those of a copy, and what serves the hooks once no ``Hook`` needs it."""
    for table, remove in ((pre_hook_table, remove_pre_hook), (post_hook_table, remove_post_hook)):
        for key, hook in _own_hooks(table(module)).items():
            if hook.router is None:
                remove(module, key)
    if not _own_hooks(pre_hook_table(module)):
        for key in [key for key, hook in post_hook_table(module).items() if hook is finish]:
            remove_post_hook(module, key)
        if not _own_hooks(post_hook_table(module)):
            stop_numbering_replicas(module)


class Router:
    """The hooks and the open recordings of one recorder. A copy of it starts empty."""

    def __init__(self) -> None:
        self.open: tuple[Recording, ...] = ()
        self.per_thread = threading.local()
        self.survey: Any = None  # the recorder's, which a copy must make anew
        self._hooked: dict[tuple[str, nn.Module], tuple[Hook, RemovableHandle]] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Callable[[], "Router"], tuple[()]]:
        return Router, ()

    @property
    def is_attached(self) -> bool:
        return bool(self._hooked)

    def attach(self, layers: list[Layer], is_private: bool = False) -> None:
        """Leave one hook on each of ``layers``, and none on layers that the model has lost."""
        wanted = {(layer.name, layer.module): layer for layer in layers}
        with self._lock:
            for key in self._hooked.keys() - wanted.keys():
                self._hooked.pop(key)[1].remove()
                _remove_orphans(key[1])
            for key, layer in wanted.items():
                if key not in self._hooked:
                    self._hooked[key] = self._hook(layer, is_private)
                hook, handle = self._hooked[key]
                hook.layer = layer
                if layer.is_custom and finish not in post_hook_table(layer.module).values():
                    layer.module.register_forward_hook(finish, prepend=True, always_call=True)
                # Hooks that were added since may change the layer's input or output.
                table = (pre_hook_table if layer.at == "input" else post_hook_table)(layer.module)
                if not isinstance(next(reversed(table.values())), Hook):
                    table[handle.id] = table.pop(handle.id)

    def _hook(self, layer: Layer, is_private: bool) -> tuple[Hook, RemovableHandle]:
        hook, module = Hook(self, layer), layer.module
        _remove_orphans(module)
        if layer.per_sample or is_private:
            number_replicas(module)
        if layer.at == "input":
            return hook, module.register_forward_pre_hook(hook, with_kwargs=True)
        return hook, module.register_forward_hook(hook)

    def detach(self, model: nn.Module) -> None:
        self.attach([])
        for module in model.modules():
            _remove_orphans(module)

    def start(self, recording: Recording) -> None:
        if recording.is_private:
            _private.set((*_private.get(), recording))
        with self._lock:
            self.open = (*self.open, recording)

    def stop(self, recording: Recording) -> None:
        if recording.is_private:
            _private.set(tuple(other for other in _private.get() if other is not recording))
        with self._lock:
            self.open = tuple(other for other in self.open if other is not recording)

    def recordings_of(self, module: nn.Module) -> Sequence[Recording]:
        """Those that this call of ``module`` belongs to.

        A thread with no recording of its own takes part in the others', unless they are private.
        """
        recordings = self.open
        if not recordings:
            return recordings
        thread = threading.current_thread()
        if not recordings[0].is_private:
            return [one for one in recordings if one.owner is thread] or recordings
        context = context_of_replica(module)
        entered = _private.get() if context is None else context.get(_private, ())
        if not entered:
            for recording in recordings:
                recording.has_missed_a_thread |= recording.owner is not thread
        return [one for one in entered if one in recordings]

    def measure(self, layer: Layer, module: nn.Module, normalised: Tensor) -> None:
        """Count a call in which the layer normalised something else than its input."""
        with outside_checkpoints():
            moments = measure(normalised.clone(), layer.per_sample)
            self.route(layer, module, normalised, moments)

    def route(
        self, layer: Layer, module: nn.Module, x: Any, moments: Moments | None = None
    ) -> None:
        """Count a call in the recordings that it belongs to."""
        recordings = self.recordings_of(module)
        contested = len({one.owner for one in recordings if not one.is_private}) > 1
        for recording in recordings:
            recording.add(layer, module, x, contested, moments)

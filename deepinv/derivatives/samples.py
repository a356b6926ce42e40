"""A model and a transform as one function of independent samples, with no side effects."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from deepinv.derivatives.jvp import Tangent, Transform, Transformed, as_module, push_forward
from deepinv.derivatives.mode import BACKWARD_PASSES, TrainableForwardMode
from deepinv.derivatives.sharding import refuse_sharded
from deepinv.execution.global_modes import eager
from deepinv.execution.hardware_errors import is_hardware_error
from deepinv.execution.precision import no_tf32
from deepinv.execution.recurrent_layers import allow_backward_in_eval
from deepinv.modules.copies import own_buffers, shadow, unwrap
from deepinv.modules.copy_checks import check_copy, refusing_stray_writes
from deepinv.modules.outputs import graph_of, leaves_of
from deepinv.torch_internals import BatchNormBase, has_gradient_hooks, has_hooks

_BATCH_NORMS = (F.batch_norm, torch.batch_norm, F.instance_norm, torch.instance_norm)


class _Inspect(TorchFunctionMode):
    """Notes whether a model takes gradients itself, and refuses lookups that have no derivative."""

    takes_gradients = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        self.takes_gradients |= func in BACKWARD_PASSES
        if func is F.embedding or func is F.embedding_bag:
            given = inspect.signature(func).bind(*args, **kwargs).arguments
            if given.get("max_norm") is not None:
                raise ValueError(
                    "an embedding with max_norm overwrites its weights when it runs. Set its "
                    "max_norm to None"
                )
            if given.get("scale_grad_by_freq") and given["weight"].requires_grad:
                raise ValueError(
                    "an embedding with scale_grad_by_freq has a gradient that depends on the "
                    "whole batch. Set that to False"
                )
        return func(*args, **kwargs)


def _contiguous(x: Tensor | None) -> Any:
    """``x.contiguous()`` would leave the strides of axes of size 1 as they are."""
    return None if x is None else x.clone(memory_format=torch.contiguous_format)


class _SingleSample(TorchFunctionMode):
    """Keeps BatchNorm's backward kernel on the CPU from misreading the strides of one sample."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func not in _BATCH_NORMS:
            return func(*args, **kwargs)
        output = func(_contiguous(args[0] if args else kwargs.pop("input")), *args[1:], **kwargs)
        if output.grad_fn is not None:
            output.grad_fn.register_prehook(lambda gradients: tuple(map(_contiguous, gradients)))
        return output


_COUPLED = "the samples of a batch are coupled, so no sample has derivatives of its own"
_VALUES_AT_ONCE = 2**20


def noise_like(x: Tensor) -> Tensor:
    """Always the same, and leaves the random state alone."""
    return torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).to(x)


def tolerance(x: Tensor) -> float:
    """The relative error that rounding may leave in ``x``. ``per_sample`` keeps TF32 out."""
    kind = x.device.type
    is_cast = torch.is_autocast_enabled(kind) and x.dtype != torch.float64
    return float(torch.finfo(torch.get_autocast_dtype(kind) if is_cast else x.dtype).eps ** 0.6)


def agree(actual: Tensor, expected: Tensor) -> bool:
    """Whether two results differ by no more than rounding. Values that are not finite pass."""
    gap, size = ((x.nan_to_num(0, 0, 0)).abs().amax() for x in (actual - expected, expected))
    return bool(gap <= tolerance(actual) * size)


def check_batch(x: Any, name: str) -> None:
    if not isinstance(x, Tensor) or not x.ndim:
        raise TypeError(f"{name} must be a tensor with a sample in each row")


def checked_chunk_size(chunk_size: int | None, x: Tensor) -> int:
    """``chunk_size``, or as many samples like those of ``x`` as a modest memory holds."""
    if chunk_size is None:
        return min(1024, max(1, _VALUES_AT_ONCE // max(1, x.shape[1:].numel())))
    if not isinstance(chunk_size, int) or chunk_size < 1:
        raise ValueError(f"chunk_size must be a positive integer or None, not {chunk_size!r}")
    return chunk_size


def _random_state(device: torch.device) -> list[Tensor]:
    on_gpu = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return [torch.get_rng_state(), *on_gpu]


class PerSample:
    """Maps a batch to a flat output for each sample. ``shape`` is that output before flattening."""

    def __init__(self, model: Callable[..., Any], transform: Transform | None, x: Tensor) -> None:
        module = unwrap(as_module(model))
        refuse_sharded(module, "a Jacobian or a tangent kernel")
        for name, layer in module.named_modules():
            if isinstance(layer, torch.jit.ScriptModule):
                raise ValueError("TorchScript modules are not supported. Pass the eager model")
            if isinstance(layer, BatchNormBase) and (layer.training or layer.running_mean is None):
                advice = "keeps no running statistics"
                if layer.running_mean is not None:
                    advice = "is in train mode. Call model.eval()"
                raise ValueError(f"{_COUPLED}: BatchNorm layer {name!r} {advice}")
        # A hook on a parameter's gradient is no part of the derivative.
        self._hooked = [one for one in module.parameters() if has_gradient_hooks(one)]
        unhooked = {id(one): one.detach().requires_grad_(one.requires_grad) for one in self._hooked}
        twin: Any = own_buffers(shadow(Transformed(module, transform), unhooked))
        if x.is_cuda:
            allow_backward_in_eval(twin)
        self.model: nn.Module = twin.model
        self._transform: Transform | None = twin.transform
        x = x if len(x) else x.new_zeros(1, *x.shape[1:])
        with refusing_stray_writes(module, self.model):
            self._probe(x[[0, len(x) // 2, -1]])
        check_copy(module, self.model, x[[0, -1]])

    def _output(self, x: Tensor, mode: TorchFunctionMode | None = None) -> Tensor:
        x, transform = x.clone(), self._transform  # a model may overwrite its input
        # A transform may differentiate, and some stock functions have no second derivative.
        with (
            _SingleSample() if len(x) == 1 and x.is_cpu else nullcontext(),
            TrainableForwardMode({}) if transform else nullcontext(),
            mode or nullcontext(),
        ):
            output = self.model(x) if transform is None else transform(self.model, x)
        if not isinstance(output, Tensor) or not output.is_floating_point():
            raise TypeError(
                f"the output is a {getattr(output, 'dtype', type(output).__name__)}, not a "
                "floating-point tensor. Select one, as in transform=lambda f, x: f(x).logits"
            )
        return output

    def __call__(self, x: Tensor, mode: TorchFunctionMode | None = None) -> tuple[Tensor, Tensor]:
        """The leaf that stood for ``x``, and the outputs. ``mode`` sees each call first."""
        leaf = _leaf(x)
        return leaf, self._output(leaf, mode).reshape(len(x), self.shape.numel())

    def slopes(self, x: Tensor, tangent: Tangent) -> Tensor | None:
        """The outputs' derivative along ``tangent``, or None if forward mode cannot give it."""
        try:
            with torch.no_grad():
                slopes = push_forward(self.model, x, tangent, self._transform, None, False, True)[1]
        except RuntimeError as error:
            if is_hardware_error(error):
                raise
            return None
        return slopes.reshape(len(x), self.shape.numel())

    def _gives(self, x: Tensor, expected: Tensor) -> bool:
        output = self._output(_leaf(x)).detach()
        return output.shape[1:] == self.shape and agree(output[0].flatten(), expected)

    def _takes_channels_last(self, x: Tensor, expected: Tensor, output: Tensor) -> bool:
        """Whether images may come in the CPU's faster layout. A user's ``backward`` may not do."""
        if x.ndim != 4 or not x.is_cpu or any(map(has_hooks, self.model.modules())):
            return False
        if any(isinstance(node, BackwardCFunction) for node in graph_of(output)):
            return False
        try:
            return self._gives(x.contiguous(memory_format=torch.channels_last), expected)
        except Exception as error:  # as from a call of view, or a model's own assertion
            if is_hardware_error(error):
                raise
            return False

    def _probe(self, x: Tensor) -> None:
        """Find the output's shape, and refuse a function that is random or mixes samples."""
        before, leaf = _random_state(x.device), _leaf(x)
        output = self._output(leaf, inspected := _Inspect())
        if inspected.takes_gradients and self._transform is None:
            self._transform = lambda f, x: f(x)  # under a transform, they keep their graph
            return self._probe(x)
        if any(node.name().endswith("::Error") for node in graph_of(output)):
            raise ValueError(
                "the model or the transform takes a gradient through a once_differentiable "
                "Function, which has no second derivative"
            )
        if not all(map(torch.equal, before, _random_state(x.device))):
            raise ValueError(
                "the model draws random numbers, as dropout does in train mode, so it has no one "
                "Jacobian. Call model.eval()"
            )
        if output.shape[:1] != (3,) or not output.numel():
            raise ValueError(
                f"3 samples gave an output of shape {tuple(output.shape)}, not a row for each"
            )
        self.shape, self.dtype = output.shape[1:], output.dtype
        if self._hooked and leaves_of(output) & set(map(id, self._hooked)):
            raise ValueError(
                "a parameter has a hook on its gradient, which would change the result"
            )
        # Again among other samples, and fewer. The middle one is neither zero nor the greatest.
        values = output.detach().reshape(3, -1)
        middle = int(values.abs().amax(1).argsort()[1])
        pair = x[[middle, middle]]
        self.takes_channels_last = self._takes_channels_last(pair, values[middle], output)
        leaks = not (self.takes_channels_last or self._gives(pair, values[middle]))
        if leaf.requires_grad and output.requires_grad:
            weights = noise_like(output)
            weights[1] = 0
            (gradient,) = torch.autograd.grad(output, leaf, weights, allow_unused=True)
            leaks |= gradient is not None and bool(gradient[1].nan_to_num(0).any())
        if leaks:
            raise ValueError(
                f"{_COUPLED}: one sample's output depends on the others, on their number, as a "
                "mean over the batch does, or on earlier calls"
            )


def _leaf(x: Tensor) -> Tensor:
    """It requires grad, so that a transform can differentiate by it."""
    return x.detach().clone().requires_grad_(x.is_floating_point())


@contextmanager
def per_sample(
    model: Callable[..., Any], transform: Transform | None, x: Tensor
) -> Iterator[PerSample]:
    """Inside, autograd is on and TF32 is off. The random state is put back afterwards."""
    with (
        torch.random.fork_rng([x.device] if x.is_cuda else []),
        torch.inference_mode(False),
        torch.enable_grad(),
        eager.hold(),
        no_tf32.hold(),
    ):
        yield PerSample(model, transform, x)

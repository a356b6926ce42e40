"""The function mode under which a jvp runs, which swaps stock functions for others.

The primitive forms replace rules that cannot be trained through. The shortcuts here take fewer
operators than those forms, or than stock rules that compute on zeros wherever a tangent or gradient
is missing. Each gives None for a call that it does not fit.
"""

import re
from collections.abc import Callable, Mapping
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from deepinv.derivatives.primitives import FORMS
from deepinv.derivatives.stock_batchnorm import StockBatchNorm
from deepinv.derivatives.sync_batchnorm import update_buffers
from deepinv.execution.global_modes import is_transformed, outside_checkpoints
from deepinv.modules.channels import accumulation_dtype
from deepinv.modules.outputs import graph_of, tensors_of
from deepinv.torch_internals import (
    forward_grad_mode,
    has_saved_tensor_hooks,
    in_func_transform,
    is_autograd_functional_calling,
    is_custom_operator,
    is_view,
    is_zero_tensor,
    pytree,
    sequence_number,
)


class _Pair(torch.autograd.Function):
    """``value`` with a tangent. That of ``make_dual`` is a view, which is slow to write to."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, dual: Tensor, tangent: list[Tensor]) -> Tensor:
        ctx.tangent = tangent
        ctx.set_materialize_grads(False)
        return value.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        return grad, None, None

    @staticmethod
    def jvp(ctx: Any, *_: Tensor | None) -> Tensor:
        return ctx.tangent.pop()


def _convolve(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor | None:
    if len(args) < 3 or has_saved_tensor_hooks() or is_transformed(*args[1:3]):
        return None
    x, weight, _, *options = args
    tangent, kind = forward_ad.unpack_dual(x).tangent, x.device.type
    # A backward pass inside the jvp needs the saved input's tangent, which a cast or view drops.
    is_cast = torch.is_autocast_enabled(kind) and x.dtype != torch.get_autocast_dtype(kind)
    is_padded = any(isinstance(option, str) for option in (*options, *kwargs.values()))
    is_plain = x.is_floating_point() and x.ndim == weight.ndim and not (is_cast or is_padded)
    if tangent is None or tangent.dtype != x.dtype or not is_plain:
        return None
    with forward_grad_mode(False):
        value = function(*args, **kwargs)
        slope = function(tangent, weight, None, *options, **kwargs)
    return _Pair.apply(value, x, [slope])


class _MaskInPlace(torch.autograd.Function):
    """Zero ``x`` wherever ``gate``, a constant, is not positive."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor) -> Tensor:
        ctx.mark_dirty(x)
        ctx.save_for_backward(gate)
        return torch.ops.aten.threshold_backward.grad_input(x, gate, 0, grad_input=x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return torch.ops.aten.threshold_backward(grad, *ctx.saved_tensors, 0), None


def _relu(input: Tensor, inplace: bool = False) -> Tensor | None:
    if in_func_transform() or has_saved_tensor_hooks():
        return None
    tangent = forward_ad.unpack_dual(input).tangent
    if tangent is None or tangent.dtype != input.dtype or is_zero_tensor(tangent):
        return None
    if inplace and (is_view(input) or is_view(tangent)):
        return None
    with forward_grad_mode(False):
        value = F.relu(input, inplace)
        if inplace:
            _MaskInPlace.apply(tangent, value.detach())
            return value
        slope = torch.ops.aten.threshold_backward(tangent, value.detach(), 0)
    return _Pair.apply(value, input, [slope])


def _batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor | None:
    if not training or weight is None or bias is None or len(input) < 2 or not input.numel():
        return None
    if has_saved_tensor_hooks() or is_transformed(weight, bias):
        return None
    tangent = forward_ad.unpack_dual(input).tangent
    if tangent is None or tangent.dtype != input.dtype or is_zero_tensor(tangent):
        return None
    # The kernel checks neither shapes nor dtypes.
    expected = input.shape[1:2], accumulation_dtype(input.dtype)
    vectors = [x for x in (weight, bias, running_mean, running_var) if x is not None]
    if any((x.shape, x.dtype) != expected for x in vectors):
        return None
    return StockBatchNorm.apply(input, weight, bias, (running_mean, running_var), momentum, eps)


_SHORTCUTS: dict[Callable[..., Any], Callable[..., Tensor | None]] = {
    function: partial(_convolve, function) for function in (F.conv1d, F.conv2d, F.conv3d)
}
_SHORTCUTS[F.relu] = _relu
_SHORTCUTS[F.batch_norm] = _batch_norm


# These call softmax or a norm from Python. A mode sees only the outer call, unless it steps inside.
_COMPOSITES = (F.multi_head_attention_forward, F.softmin, F.gumbel_softmax, F.normalize)
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim", "x": "input", "a": "input"}
BACKWARD_PASSES = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)


@cache
def _body(function: Any) -> Callable[..., Any]:
    """``function`` without its opening check, which would hand it back to the mode."""
    checks = ("has_torch_function", "has_torch_function_unary", "has_torch_function_variadic")
    scope = function.__globals__ | dict.fromkeys(checks, lambda *_: False)
    return FunctionType(function.__code__, scope, argdefs=function.__defaults__)


class TrainableForwardMode(TorchFunctionMode):
    """The mode that swaps in forward rules which can be trained on.

    It reaches functional calls as well as modules. A gradient that is taken inside it keeps its
    graph, as with ``create_graph=True``, since it is about to be differentiated.

    ``weights`` replaces parameters by ``id`` wherever they are used. That covers the ones a
    model reaches through a closure or a plain list, which its shadow cannot replace.
    """

    def __init__(self, weights: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._weights = weights

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._weights:
            args, kwargs = pytree.tree_map_only(
                Tensor, lambda x: self._weights.get(id(x), x), (args, kwargs)
            )
        if func in BACKWARD_PASSES:
            return _differentiable_gradient(func, args, kwargs)
        cuts = func is Tensor.detach or func is Tensor.requires_grad_
        if cuts and args[0].requires_grad and is_autograd_functional_calling():
            return args[0].clone()  # it cuts the graph only for want of create_graph=True
        if func in _COMPOSITES:
            with self:
                return _body(func)(*args, **kwargs)
        if func is Tensor.add_ and in_func_transform() and _is_counter(*args):
            update_buffers(lambda counter: counter.add_(1), args[0])
            return args[0]
        if func in _SHORTCUTS and (output := _SHORTCUTS[func](*args, **kwargs)) is not None:
            return output
        if func in FORMS:
            func, kwargs = FORMS[func], {_NUMPY_NAMES.get(k, k): v for k, v in kwargs.items()}
        with outside_checkpoints():  # recomputation would run without tangents
            output = func(*args, **kwargs)
        if is_custom_operator(func) and _loses_tangent((args, kwargs), output):
            raise NotImplementedError(
                f"the operator {func} has no forward rule. Wrap it in deepinv.opaque, or detach "
                "its inputs if it is a constant"
            )
        return output


def _differentiable_gradient(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if func is not torch.autograd.grad and not kwargs.get("create_graph"):
        raise ValueError(
            "the model or the transform calls backward(), whose result cannot be differentiated. "
            "Take that gradient with torch.autograd.grad"
        )
    with outside_checkpoints():
        return func(*args, **kwargs | {"create_graph": True, "retain_graph": True})


def _loses_tangent(inputs: Any, output: Any) -> bool:
    """PyTorch raises for its own operators that lack a forward rule, and gives the others zeros."""
    floats = [x for x in tensors_of(output) if x.is_floating_point()]
    return bool(floats) and is_transformed(*tensors_of(inputs)) and not is_transformed(*floats)


def _is_counter(x: Tensor, step: object = None, *_: object) -> bool:
    """Whether this is BatchNorm's ``num_batches_tracked.add_(1)``."""
    return x.ndim == 0 and not x.is_floating_point() and type(step) is int and step == 1


_STOCK_NORM = re.compile(r"(Batch|Layer|Group)Norm\w*Backward\d")


def _refuse(_: Tensor) -> None:
    raise RuntimeError(
        "the gradient of this jvp would be wrong: a normalisation ran through TorchScript or "
        "a native operator. Call it through torch.nn or torch.nn.functional"
    )


def guard_stock_norms(values: Any, tangents: Any, inputs: Any, first_node: int) -> None:
    """Forbid backward through ``tangents`` if a stock normalisation ran out of the mode's sight.

    ``first_node`` is autograd's sequence number at the start of the pass. Each thread counts for
    itself, so that alone does not tell the pass from what another thread made its ``inputs`` of.
    """
    numbers, before = range(first_node, sequence_number()), {x.grad_fn for x in tensors_of(inputs)}
    nodes = graph_of(values, lambda node: sequence_number(node) in numbers and node not in before)
    if any(_STOCK_NORM.search(node.name()) for node in nodes):
        for tangent in tensors_of(tangents):
            if tangent.requires_grad:
                tangent.register_hook(_refuse)

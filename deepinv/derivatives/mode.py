"""Swap stock functions for their primitive forms while a jvp runs on this thread."""

import re
from collections.abc import Callable, Mapping
from functools import cache
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from deepinv.derivatives.batchnorm import update_buffers
from deepinv.derivatives.primitives import FORMS
from deepinv.derivatives.shortcuts import SHORTCUTS
from deepinv.execution.global_modes import is_transformed
from deepinv.execution.saved_tensor_hooks import outside_checkpoints
from deepinv.modules.outputs import tensors_of
from deepinv.torch_internals import (
    in_func_transform,
    is_autograd_functional_calling,
    is_custom_operator,
    pytree,
    sequence_number,
)

# Written in Python around softmax. A mode sees the outer call only, unless it steps inside.
_COMPOSITES = (F.multi_head_attention_forward, F.softmin, F.gumbel_softmax)
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim", "x": "input", "a": "input"}
BACKWARD_PASSES = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)


@cache
def _body(function: Any) -> Callable[..., Any]:
    """``function`` without its opening check, which would hand it back to the mode."""
    checks = ("has_torch_function", "has_torch_function_unary")
    scope = function.__globals__ | dict.fromkeys(checks, lambda _: False)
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
        if func in SHORTCUTS and (output := SHORTCUTS[func](*args, **kwargs)) is not None:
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


def graph_of(values: Any, is_inside: Callable[[Any], bool] = lambda _: True) -> set[Any]:
    """The autograd nodes behind the tensors in ``values``, as far as they are inside."""
    waiting, seen = list(_nodes(values)), set()
    while waiting:
        node: Any = waiting.pop()
        if node is not None and node not in seen and is_inside(node):
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return seen


def leaves_of(values: Any) -> set[int]:
    """The ``id`` of each tensor that a backward pass from ``values`` would give a gradient."""
    return {id(node.variable) for node in graph_of(values) if hasattr(node, "variable")}


def _nodes(values: Any) -> set[Any]:
    return {x.grad_fn for x in tensors_of(values)}


def guard_stock_norms(values: Any, tangents: Any, inputs: Any, first_node: int) -> None:
    """Forbid backward through ``tangents`` if a stock normalisation ran out of the mode's sight.

    ``first_node`` is autograd's sequence number at the start of the pass. Each thread counts for
    itself, so that alone does not tell the pass from what another thread made its ``inputs`` of.
    """
    numbers, before = range(first_node, sequence_number()), _nodes(inputs)
    nodes = graph_of(values, lambda node: sequence_number(node) in numbers and node not in before)
    if any(_STOCK_NORM.search(node.name()) for node in nodes):
        for tangent in tensors_of(tangents):
            if tangent.requires_grad:
                tangent.register_hook(_refuse)

"""A model's output: one tensor, or tensors in any tuple or dict, and its autograd graph."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from deepinv.modules.channels import upcast
from deepinv.torch_internals import pytree

Output = Any


def tensors_of(output: Output) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(output) if isinstance(leaf, Tensor)]


def all_values(output: Output) -> Tensor:
    """Every floating-point value, in one vector."""
    return torch.cat([upcast(x).flatten() for x in tensors_of(output) if x.is_floating_point()])


def graph_of(values: Any, is_inside: Callable[[Any], bool] = lambda _: True) -> set[Any]:
    """The autograd nodes behind the tensors in ``values``, as far as they are inside."""
    waiting, seen = [x.grad_fn for x in tensors_of(values)], set()
    while waiting:
        node: Any = waiting.pop()
        if node is not None and node not in seen and is_inside(node):
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return seen


def leaves_of(values: Any) -> set[int]:
    """The ``id`` of each tensor that a backward pass from ``values`` would give a gradient."""
    return {id(node.variable) for node in graph_of(values) if hasattr(node, "variable")}


def reader_counts(output: Tensor) -> Counter[Any]:
    """How often each autograd node behind ``output`` is read."""
    parents = [parent for node in graph_of(output) for parent, _ in node.next_functions]
    return Counter(node for node in (output.grad_fn, *parents) if node is not None)

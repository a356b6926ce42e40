"""Look inside a user's model, and vary it, without changing it."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from deepinv.torch_internals import (
    CHECKPOINTED_CHILD,
    COMPILED_CHILD,
    buffer_table,
    child_table,
    forget_compilation,
    parameter_table,
    pytree,
    replace_tables,
    replica_parameters,
)

Model = TypeVar("Model", bound=nn.Module)


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside any parallel, compiled or checkpointing wrappers."""
    if isinstance(module, nn.DataParallel | DistributedDataParallel):
        return unwrap(module.module)
    for name in (COMPILED_CHILD, CHECKPOINTED_CHILD):
        if name in child_table(module):
            return unwrap(module.get_submodule(name))
    return module


def named_layers(model: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Every module by every path to it, with no wrapper in the names."""
    model = unwrap(model)
    yield prefix, model
    for name, child in child_table(model).items():
        if child is not None:
            yield from named_layers(child, f"{prefix}.{name}" if prefix else name)


def named_weights(model: nn.Module) -> dict[str, Tensor]:
    """Parameters by every path to them, also on DataParallel replicas, which hide theirs."""
    return {
        f"{prefix}.{name}" if prefix else name: weight
        for prefix, layer in named_layers(model)
        for name, weight in replica_parameters(layer).items()
        if weight is not None
    }


def shallow_copy(module: nn.Module) -> nn.Module:
    """A second handle on ``module``, with its own table of children."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module))
    replace_tables(twin, modules=dict(child_table(module)))
    return twin


def shadow(model: nn.Module, weights: Mapping[int, Tensor]) -> nn.Module:
    """A copy of the module tree that shares hooks, buffers and parameters with ``model``.

    ``weights`` replaces parameters, by their ``id``. ``torch.func.functional_call`` would put
    them into the model itself, where other threads see them.
    """
    return _twin(model, weights, {})


def _twin(
    module: nn.Module, weights: Mapping[int, Tensor], twins: dict[int, nn.Module]
) -> nn.Module:
    if COMPILED_CHILD in child_table(module):
        return _twin(module.get_submodule(COMPILED_CHILD), weights, twins)
    if id(module) not in twins:
        twin = twins[id(module)] = shallow_copy(module)
        state = vars(twin)
        state.update({k: weights[id(v)] for k, v in state.items() if id(v) in weights})
        for key, value in vars(module).items():
            if isinstance(value, MethodType) and value.__self__ is module:
                state[key] = MethodType(value.__func__, twin)
        parameters = {k: weights.get(id(v), v) for k, v in parameter_table(module).items()}
        forget_compilation(twin)
        children = {
            name: None if child is None else _twin(child, weights, twins)
            for name, child in child_table(module).items()
        }
        replace_tables(twin, parameters=parameters, modules=children)
    return twins[id(module)]


def own_buffers(twin: nn.Module) -> nn.Module:
    """Give a shadow copies of the buffers, so that running it leaves no trace in the model."""
    for layer in twin.modules():
        replace_tables(
            layer,
            buffers={k: v if v is None else v.clone() for k, v in buffer_table(layer).items()},
        )
    return twin


def portable(model: Model) -> Model:
    """A copy to export: float32, contiguous, on the CPU and in evaluation mode."""
    model = copy.deepcopy(model).cpu().float().eval().requires_grad_(False)
    return model.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]


@contextmanager
def frozen(model: nn.Module) -> Iterator[nn.Module]:
    """Evaluation mode and no parameter gradients, with every flag put back afterwards."""
    modes = [(module, module.training) for module in model.modules()]
    flags = [(weight, weight.requires_grad) for weight in model.parameters()]
    try:
        yield model.eval().requires_grad_(False)
    finally:
        for module, training in modes:
            module.training = training
        for weight, requires_grad in flags:
            weight.requires_grad_(requires_grad)


@contextmanager
def recording_outputs(layers: Mapping[str, nn.Module]) -> Iterator[dict[str, Any]]:
    """Yields a dict that gains a copy of each layer's latest output, by its name in ``layers``."""
    outputs: dict[str, Any] = {}

    def keep(name: str, _: nn.Module, __: Any, output: Any) -> None:
        outputs[name] = pytree.tree_map_only(Tensor, Tensor.clone, output)

    with ExitStack() as stack:
        for name, layer in layers.items():
            stack.enter_context(layer.register_forward_hook(partial(keep, name)))
        yield outputs

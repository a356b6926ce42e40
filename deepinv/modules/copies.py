"""Look inside a user's model, and vary it, without changing it."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from deepinv.errors import UserError
from deepinv.execution.context import Model
from deepinv.modules.references import repoint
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


def shadow(model: nn.Module, tensors: Mapping[int, Tensor]) -> nn.Module:
    """A copy of the module tree that shares buffers and parameters with ``model``.

    ``tensors`` replaces parameters, by their ``id``. ``torch.func.functional_call`` would put
    them into the model itself, where other threads see them. Hooks and attributes are shared too,
    unless they refer to the model or to ``tensors``: the shadow's then refer to its own.
    """
    twins: dict[int, nn.Module] = {}
    twin = _twin(model, twins)
    repoint(twins.values(), {**tensors, **twins}, set(map(id, twins.values())))
    return twin


def _twin(module: nn.Module, twins: dict[int, nn.Module]) -> nn.Module:
    if id(module) in twins:
        return twins[id(module)]
    if COMPILED_CHILD in child_table(module):
        return twins.setdefault(id(module), _twin(module.get_submodule(COMPILED_CHILD), twins))
    twin = twins[id(module)] = shallow_copy(module)
    forget_compilation(twin)
    children = {k: v if v is None else _twin(v, twins) for k, v in child_table(module).items()}
    replace_tables(twin, parameters=dict(parameter_table(module).items()), modules=children)
    return twin


def own_buffers(twin: Model, copied: Callable[[Tensor], Tensor] = Tensor.clone) -> Model:
    """Give a shadow copies of the buffers, so that running it leaves no trace in the model."""
    layers = list(twin.modules())
    for layer in layers:
        replace_tables(layer, buffers=dict(buffer_table(layer).items()))
    if copies := {id(buffer): copied(buffer) for buffer in twin.buffers()}:
        repoint(layers, copies, set(map(id, layers)))
    return twin


class _Detaching(TorchFunctionMode):
    """Lets ``deepcopy`` take the tensors that a forward pass left behind, which have a graph."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **kwargs or {})


def faithful_copy(model: Model) -> Model:
    """``copy.deepcopy``, whose lambdas, closures and weak references point at the copy too.

    Its layers name no process group, since one cannot be copied.
    """
    groups = (getattr(layer, "process_group", None) for layer in model.modules())
    memo: dict[Any, Any] = {id(group): None for group in groups if group is not None}
    with _Detaching():
        twin = copy.deepcopy(model, memo)
    copies = {key: new for key, new in memo.items() if isinstance(key, int) and key != id(memo)}
    repoint([twin], copies, set(map(id, copies.values())))
    return twin


def portable(model: Model) -> Model:
    """A copy to export: float32, contiguous, on the CPU and in evaluation mode."""
    twin = faithful_copy(model)
    twin.to("cpu", memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    twin.float()
    return freeze(twin)


def refuse_exported(model: nn.Module) -> None:
    """The module of an exported program has neither layers nor an evaluation mode."""
    for layer in model.modules():
        if getattr(vars(layer).get("train"), "__module__", "").startswith("torch.export"):
            raise UserError(
                "the module of a torch.export program has operators in place of layers, and no "
                "evaluation mode. Pass the eager model that it was exported from, or an ONNX file"
            )


def freeze(model: Model) -> Model:
    """``model``, now in evaluation mode and without parameter gradients.

    The calls are not chained, since people override ``train`` and forget to return the module.
    """
    refuse_exported(model)
    model.eval()
    model.requires_grad_(False)
    return model


@contextmanager
def frozen(model: nn.Module) -> Iterator[nn.Module]:
    """Evaluation mode and no parameter gradients, with every flag put back afterwards."""
    modes = [(module, module.training) for module in model.modules()]
    flags = [(weight, weight.requires_grad) for weight in model.parameters()]
    try:
        yield freeze(model)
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

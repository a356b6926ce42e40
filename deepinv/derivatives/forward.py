"""The Jacobian-vector product of a user's model, through whatever wraps it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from deepinv.derivatives.directions import Tangent, by_parameter_name, matched
from deepinv.derivatives.dual import DualPass, Transform
from deepinv.distributed.ddp import tie
from deepinv.distributed.group import ProcessGroup
from deepinv.execution.global_modes import dual_level
from deepinv.modules.copies import shallow_copy
from deepinv.torch_internals import (
    COMPILED_CHILD,
    child_table,
    ddp_after_forward,
    ddp_before_forward,
    ddp_running,
    pytree,
)


class _Function(nn.Module):
    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def as_module(model: Callable[..., Any]) -> nn.Module:
    return model if isinstance(model, nn.Module) else _Function(model)


def push_forward(
    model: Callable[..., Any],
    x: Tensor,
    tangent: Tangent,
    transform: Transform | None,
    process_group: "ProcessGroup | None",
    sync: bool,
    constant: bool = False,
) -> tuple[Any, Any]:
    """``jvp``; with ``constant``, the model's parameters get no gradient."""
    if torch.is_inference_mode_enabled():
        raise RuntimeError("inference mode turns forward mode off. Use torch.no_grad() instead")
    if dual_level.held_here():
        raise RuntimeError("one jvp cannot run inside another: PyTorch has one forward-mode level")
    wrapper = as_module(model)
    if COMPILED_CHILD in child_table(wrapper):
        wrapper = wrapper.get_submodule(COMPILED_CHILD)
    is_parallel = isinstance(wrapper, nn.DataParallel | DistributedDataParallel)
    inner = wrapper.get_submodule("module") if is_parallel else wrapper
    if any(isinstance(module, torch.jit.ScriptModule) for module in inner.modules()):
        raise ValueError("a jvp cannot see into TorchScript modules. Pass the eager model")
    if isinstance(tangent, Tensor):
        inputs, directions = (x, matched(tangent, x, "the input")), {}
    else:
        inputs, directions = (x, None), by_parameter_name(inner, tangent)  # type: ignore[assignment]
    dual_pass = DualPass(inner, directions, transform, process_group, sync, constant)

    if isinstance(wrapper, nn.DataParallel):
        parallel = shallow_copy(wrapper)
        parallel.module = dual_pass
        return parallel(*inputs)
    if isinstance(wrapper, DistributedDataParallel) and sync and not constant:
        return _under_ddp(wrapper, dual_pass, inputs)
    return dual_pass(*inputs)


def _under_ddp(ddp: DistributedDataParallel, dual_pass: DualPass, inputs: Any) -> tuple[Any, Any]:
    """Run the jvp as a single DDP forward pass, however often the transform calls the model."""
    # A tangent does not depend on every parameter: not on the last bias, for one.
    trainable = [weight for weight in ddp.parameters() if weight.requires_grad]
    inputs = ddp_before_forward(ddp, *inputs)
    with ddp_running(ddp):
        result = dual_pass(*inputs)
    result = pytree.tree_map_only(
        Tensor, lambda x: tie(x, trainable) if x.is_floating_point() else x, result
    )
    return ddp_after_forward(ddp, result)


def jvp(
    model: Callable[..., Any],
    x: Tensor,
    tangent: Tangent,
    *,
    transform: Transform | None = None,
    process_group: "ProcessGroup | None" = None,
    sync: bool = True,
) -> tuple[Any, Any]:
    """The output ``model(x)`` and its derivative along ``tangent``, in one forward pass.

    Both results can be differentiated again. The model is left as it was, apart from the pass's
    ordinary update of running statistics. If it has SyncBatchNorm in train mode, ours or
    PyTorch's, or is wrapped in DDP, every rank must call this, and call ``backward``, even with
    an empty shard.

    Args:
        model: A module, plain or wrapped in DDP, DataParallel or ``torch.compile``.
        x: The batch.
        tangent: A tensor like ``x``, for a direction in input space. For one in parameter space,
            a dict by the unwrapped model's parameter names, in which missing ones stay fixed, or
            a sequence in ``parameters()`` order.
        transform: ``transform(f, x)`` returns the quantity to differentiate, where ``f`` maps a
            batch to the model's output. Its ``x`` requires grad.
        process_group: The ranks for SyncBatchNorm layers that name none; by default all.
        sync: ``False`` keeps the layers to this process, and bypasses DDP.

    Example:
        >>> model = nn.Linear(2, 1)
        >>> _ = nn.init.constant_(model.weight, 3.0)
        >>> _, slope = jvp(model, torch.zeros(1, 2), torch.ones(1, 2))
        >>> slope.item()
        6.0
    """
    return push_forward(model, x, tangent, transform, process_group, sync)

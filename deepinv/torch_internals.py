"""Every private PyTorch interface that deepinv relies on, where there is no public one.

``tests/test_torch_internals.py`` has a test for each name here. Run it first on a new PyTorch.
"""

import sys
import traceback
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from contextvars import Context, copy_context
from datetime import timedelta
from functools import partial
from itertools import count
from operator import attrgetter, methodcaller
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _pytree

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Key = TypeVar("_Key")
_Table = Callable[[nn.Module], dict[_Key, Any]]

# Base classes and trees of tensors

BatchNormBase = _BatchNorm
ConvBase = _ConvNd
InstanceNormBase = _InstanceNorm
pytree = _pytree

# A module's tables

BUFFER_TABLE = "_buffers"
COMPILED_CHILD = "_orig_mod"
CHECKPOINTED_CHILD = "_checkpoint_wrapped_module"

child_table: _Table[str] = attrgetter("_modules")
parameter_table: _Table[str] = attrgetter("_parameters")
pre_hook_table: _Table[int] = attrgetter("_forward_pre_hooks")
post_hook_table: _Table[int] = attrgetter("_forward_hooks")
conv_padding = attrgetter("_reversed_padding_repeated_twice")  # in the order that F.pad takes


def buffer_table(module: nn.Module) -> dict[str, Any]:
    """A function, since ``torch.compile`` meets it and cannot trace an ``attrgetter``."""
    return getattr(module, BUFFER_TABLE)


def replace_tables(module: nn.Module, **tables: Any) -> None:
    """Give ``module`` its own ``modules``, ``parameters``, ``buffers`` or ``forward_pre_hooks``."""
    vars(module).update({f"_{name}": table for name, table in tables.items()})


def saved_tensors(module: nn.Module) -> dict[str, Any]:
    """Its own parameters and buffers that its ``state_dict`` has, with no hook run."""
    tensors = {**replica_parameters(module), **module._buffers}
    return {k: x for k, x in tensors.items() if k not in module._non_persistent_buffers_set}


def remove_pre_hook(module: nn.Module, key: int) -> None:
    del module._forward_pre_hooks[key]
    module._forward_pre_hooks_with_kwargs.pop(key, None)


def remove_post_hook(module: nn.Module, key: int) -> None:
    del module._forward_hooks[key]
    module._forward_hooks_always_called.pop(key, None)


def has_hooks(module: nn.Module, before: bool = True) -> bool:
    """Whether a call of ``module`` runs hooks. Forward pre-hooks count only with ``before``."""
    kinds = ["forward", "backward", "backward_pre", *["forward_pre"] * before]
    return any(
        getattr(module, f"_{kind}_hooks") or getattr(nn.modules.module, f"_global_{kind}_hooks")
        for kind in kinds
    )


def is_call_with_hooks() -> bool:
    """Whether the ``forward`` that asks was reached through ``module(x)``, which runs the hooks."""
    return sys._getframe(2).f_globals is vars(nn.modules.module)


def forget_compilation(module: nn.Module) -> None:
    """Undo ``module.compile()``."""
    vars(module).pop("_compiled_call_impl", None)


def is_replica(module: nn.Module) -> bool:
    """Whether DataParallel made ``module``."""
    return getattr(module, "_is_replica", False)


_places = count()


def _numbered_replica(module: nn.Module) -> nn.Module:
    """Saved models name this function."""
    replica = type(module)._replicate_for_data_parallel(module)
    stop_numbering_replicas(replica)
    vars(replica).update(_place_in_batch=next(_places), _made_in=copy_context())
    return replica


def number_replicas(module: nn.Module) -> None:
    """From now on, DataParallel's replicas of it are numbered as they are made: in batch order."""
    vars(module)["_replicate_for_data_parallel"] = partial(_numbered_replica, module)


def stop_numbering_replicas(module: nn.Module) -> None:
    vars(module).pop("_replicate_for_data_parallel", None)


def place_in_batch(module: nn.Module) -> int:
    """The number of such a replica, or else one above all so far."""
    return vars(module).get("_place_in_batch", next(_places))


def context_of_replica(module: nn.Module) -> Context | None:
    """The context variables of the call that made such a replica. Its own thread has none."""
    return vars(module).get("_made_in")


def replica_parameters(module: nn.Module) -> dict[str, Any]:
    """Its own parameters, also on a DataParallel replica, which hides them."""
    return vars(module).get("_former_parameters", module._parameters)


def conv_forward(layer: nn.Conv2d, x: Tensor, weight: Tensor) -> Tensor:
    return layer._conv_forward(x, weight, layer.bias)


# Tensors and autograd

tensor_version = attrgetter("_version")  # how often a tensor was written in place
is_view = methodcaller("_is_view")
is_zero_tensor = methodcaller("_is_zerotensor")  # forward mode's zeros, which have no storage
is_batched = torch._C._functorch.is_legacy_batchedtensor  # a gradient under is_grads_batched
graph_task_id = torch._C._current_graph_task_id  # of the running backward pass, or -1
in_function_mode = torch._C._is_torch_function_mode_enabled
in_func_transform = torch._C._are_functorch_transforms_active


def has_gradient_hooks(x: Tensor) -> bool:
    return bool(x._backward_hooks)


def sequence_number(node: Any = None) -> int:
    """The place of an autograd node in this thread's order; by default, of the next one."""
    return torch.autograd._get_sequence_nr() if node is None else node._sequence_nr()


def has_saved_tensor_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None  # type: ignore


def is_autograd_functional_calling() -> bool:
    """Whether the call that a function mode is answering is ``torch.autograd.functional``'s."""
    for frame, _ in traceback.walk_stack(sys._getframe(1)):
        if not frame.f_code.co_name.endswith(("__torch_function__", "handle_torch_function")):
            return frame.f_globals is vars(torch.autograd.functional)
    return False


def is_custom_operator(func: object) -> bool:
    """Whether it is one of ``torch.ops`` that a library or a user has registered."""
    is_operator = isinstance(func, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
    return is_operator and not str(func).startswith("aten.")


# Forward mode

forward_grad_mode = forward_ad._set_fwd_grad_enabled
is_forward_grad_enabled = torch._C._is_fwd_grad_enabled  # not in an autograd.Function's forward
load_forward_rules = forward_ad._maybe_load_decompositions


def in_dual_level() -> bool:
    return forward_ad._current_level >= 0


# Kernels

weight_norm_kernel = torch._weight_norm
pack_sequence_kernel = torch._pack_padded_sequence

# The in-place methods of these names, on lists of tensors and in one kernel.
add_each_ = torch._foreach_add_
copy_each_ = torch._foreach_copy_
lerp_each_ = torch._foreach_lerp_
mul_each_ = torch._foreach_mul_


def divide_all(tensors: Iterable[Tensor], divisor: int) -> None:
    """In place, in one kernel."""
    torch._foreach_div_(list(tensors), divisor)


def copy_all(tensors: list[Tensor]) -> list[Tensor]:
    """In one kernel."""
    return list(torch._foreach_mul(tensors, 1))


def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    """``x @ weight.T`` through oneDNN."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


def cpu_has_bf16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


# torch.compile


def never_compiled(function: _Function) -> _Function:
    """``torch.compiler.disable``, without importing the compiler."""
    return cast(_Function, torch._disable_dynamo(function))


def is_compiler_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def recompile_limit(limit: int) -> AbstractContextManager[Any]:
    return torch._dynamo.config.patch(recompile_limit=limit)


# Process groups and DistributedDataParallel

running_ddp = DistributedDataParallel._get_active_ddp_module  # the one whose forward is running
ddp_running = methodcaller("_inside_ddp_forward")  # a block in which running_ddp gives this one


def sharding_hooks(table: dict[int, Any]) -> dict[int, Any]:
    """Those in a module's table of hooks through which ``fully_shard`` gathers its weights."""
    package = "torch.distributed.fsdp._fully_shard"
    return {k: v for k, v in table.items() if str(getattr(v, "__module__", "")).startswith(package)}


def group_timeout(group: Any) -> timedelta:
    """How long a collective of ``group`` waits. Backends that do not tell get NCCL's default."""
    options = getattr(group._get_backend(group._device_types[0]), "options", None)
    return getattr(options, "_timeout", timedelta(minutes=10))


def ddp_before_forward(ddp: DistributedDataParallel, *inputs: Any) -> Any:
    """What ``ddp`` does before it calls its module. Returns the inputs, on its device."""
    return ddp._pre_forward(*inputs)[0]


def ddp_after_forward(ddp: DistributedDataParallel, output: Any) -> Any:
    """What ``ddp`` does with its module's output, so that backward averages the gradients."""
    return ddp._post_forward(output)


def settle_ddp_buckets(ddp: DistributedDataParallel) -> None:
    """Fix the order of the buckets now, which DDP would change after one step."""
    ddp.reducer._push_all_rebuilt_params()  # type: ignore[attr-defined]
    ddp.reducer._rebuild_buckets()

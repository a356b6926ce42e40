"""``jvp`` and ``jvp_penalty``: one pass with dual tensors, through whatever wraps a model."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.parallel import DistributedDataParallel

from deepinv.derivatives.mode import TrainableForwardMode, guard_stock_norms
from deepinv.derivatives.sync_batchnorm import SyncBatchNorm, synchronize
from deepinv.distributed.collectives import gather
from deepinv.distributed.ddp import tie
from deepinv.distributed.group import Group, ProcessGroup
from deepinv.errors import is_out_of_memory
from deepinv.execution.global_modes import dual_level, eager
from deepinv.modules.channels import upcast
from deepinv.modules.copies import named_weights, own_buffers, shadow, shallow_copy
from deepinv.modules.copy_checks import refusing_stray_writes
from deepinv.modules.outputs import leaves_of, tensors_of
from deepinv.torch_internals import (
    COMPILED_CHILD,
    child_table,
    ddp_after_forward,
    ddp_before_forward,
    ddp_running,
    pytree,
    sequence_number,
)

Tangent = Tensor | Mapping[str, Tensor] | Sequence[Tensor]


def _matched(tangent: Tensor, point: Tensor, what: str) -> Tensor:
    """``tangent`` on the device and in the dtype of ``point``."""
    if not isinstance(tangent, Tensor):
        raise TypeError(f"the tangent of {what} must be a tensor, not {type(tangent).__name__}")
    if not point.is_floating_point():
        raise ValueError(f"{what} has dtype {point.dtype}, so it cannot have a tangent")
    if tangent.shape != point.shape:
        raise ValueError(
            f"the tangent has shape {tuple(tangent.shape)}, but {what} has {tuple(point.shape)}"
        )
    return tangent.to(point)


def _by_parameter_name(
    model: nn.Module, tangent: Mapping[str, Tensor] | Sequence[Tensor]
) -> dict[str, Tensor]:
    """A direction in parameter space, with one entry for each parameter that it moves."""
    weights = named_weights(model)
    first_names: dict[int, str] = {}
    for name, weight in weights.items():
        first_names.setdefault(id(weight), name)
    if not isinstance(tangent, Mapping):
        tangent = list(tangent)
        if len(tangent) != len(first_names):
            raise ValueError(
                f"the tangent has {len(tangent)} tensors, "
                f"but the model has {len(first_names)} parameters"
            )
        tangent = dict(zip(first_names.values(), tangent, strict=True))
    if unknown := [name for name in tangent if name not in weights]:
        raise ValueError(
            f"the tangent names unknown parameters {unknown}. Names carry no wrapper prefix"
        )
    directions: dict[str, Tensor] = {}
    for name, direction in tangent.items():
        first = first_names[id(weights[name])]
        direction = _matched(direction, weights[name], f"parameter {name!r}")
        if first in directions and not directions[first].equal(direction):
            raise ValueError(f"{name!r} is tied to {first!r}, but their tangents differ")
        directions[first] = direction
    return directions


Transform = Callable[[Callable[..., Any], Tensor], Any]
_SYNCHRONIZED = (nn.SyncBatchNorm, SyncBatchNorm)


class Transformed(nn.Module):
    """A model and its transform, which a shadow then points at the shadow's layers."""

    def __init__(self, model: nn.Module, transform: Transform | None) -> None:
        super().__init__()
        self.model = model
        vars(self)["transform"] = transform  # not as a child, even if it is a module

    def forward(self, x: Tensor) -> Any:
        transform: Any = self.transform
        return self.model(x) if transform is None else transform(self.model, x)


class _DualPass(nn.Module):
    """Maps ``(x, tangent)`` to ``(output, output tangent)``, and lets no dual tensor out.

    It is a module, and parameter directions are its buffers, so that DataParallel can
    replicate it with both. With ``constant``, the model's parameters get no gradient.
    """

    def __init__(
        self,
        model: nn.Module,
        directions: dict[str, Tensor],
        transform: Transform | None,
        process_group: "ProcessGroup | None",
        sync: bool,
        constant: bool,
    ) -> None:
        super().__init__()
        self.model = model
        self.names = list(directions)
        for index, direction in enumerate(directions.values()):
            self.register_buffer(f"direction{index}", direction)
        self.options = (transform, process_group, sync, constant)

    def forward(self, x: Tensor, tangent: Tensor | None) -> tuple[Any, Any]:
        transform, process_group, sync, constant = self.options
        # A transform may differentiate by its x, even under no_grad.
        keeps_graph, is_differentiable = torch.is_grad_enabled(), transform is not None
        needs_leaf = is_differentiable and x.is_floating_point() and not x.requires_grad
        leaf = x = x.detach().clone().requires_grad_() if needs_leaf else x
        with (
            dual_level.hold(),
            eager.hold(),
            torch.set_grad_enabled(keeps_graph or is_differentiable),
        ):
            weights = named_weights(self.model)
            swaps = {id(one): one.detach() for one in weights.values() if constant}
            for index, name in enumerate(self.names):
                direction = getattr(self, f"direction{index}")
                swaps[id(weights[name])] = forward_ad.make_dual(weights[name], direction)
            model: nn.Module = Transformed(self.model, transform)
            guard: AbstractContextManager[None] = nullcontext()
            synced = [one for one in model.modules() if isinstance(one, _SYNCHRONIZED)]
            as_asked = sync and process_group is None
            if swaps or not all(as_asked and isinstance(one, SyncBatchNorm) for one in synced):
                model = shadow(model, swaps)
                guard = refusing_stray_writes(self.model, model.get_submodule("model"))
                for layer in model.modules():
                    if isinstance(layer, _SYNCHRONIZED):
                        group = layer.process_group or process_group
                        synchronize(layer, group, sync and getattr(layer, "sync", True))
            first_node = sequence_number()
            inputs = [x, tangent, *weights.values(), *self.buffers(recurse=False)]
            # Copies, because a model may overwrite its input.
            x = x.clone() if tangent is None else forward_ad.make_dual(x.clone(), tangent.clone())
            with guard, TrainableForwardMode(swaps):
                output = model.forward(x)
            values, tangents = _unpack(output, needs_tangent=tangent is not None and x.numel() > 0)
        if not keeps_graph or (needs_leaf and leaves_of((values, tangents)) <= {id(leaf)}):
            return pytree.tree_map_only(Tensor, Tensor.detach, (values, tangents))
        guard_stock_norms(values, tangents, inputs, first_node)
        return values, tangents


def _unpack(output: Any, needs_tangent: bool) -> tuple[Any, Any]:
    leaves, structure = pytree.tree_flatten(output)
    pairs = [forward_ad.unpack_dual(x) if isinstance(x, Tensor) else (x, None) for x in leaves]
    if not tensors_of(leaves):
        raise TypeError(
            f"the output, a {type(output).__name__}, holds no tensor that a jvp can find. "
            "Select one, as in transform=lambda f, x: f(x).logits"
        )
    if needs_tangent and all(tangent is None for _, tangent in pairs):
        raise RuntimeError(
            "no tangent reached the output: the model or the transform detaches its input, "
            "leaves PyTorch, or runs in inference mode"
        )
    tangents = [
        torch.zeros_like(value) if tangent is None and isinstance(value, Tensor) else tangent
        for value, tangent in pairs
    ]
    values = [value for value, _ in pairs]
    return pytree.tree_unflatten(values, structure), pytree.tree_unflatten(tangents, structure)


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
        inputs, directions = (x, _matched(tangent, x, "the input")), {}
    else:
        inputs, directions = (x, None), _by_parameter_name(inner, tangent)  # type: ignore[assignment]
    dual_pass = _DualPass(inner, directions, transform, process_group, sync, constant)

    if isinstance(wrapper, nn.DataParallel):
        parallel = shallow_copy(wrapper)
        parallel.module = dual_pass
        return parallel(*inputs)
    if isinstance(wrapper, DistributedDataParallel) and sync and not constant:
        return _under_ddp(wrapper, dual_pass, inputs)
    return dual_pass(*inputs)


def _under_ddp(ddp: DistributedDataParallel, dual_pass: _DualPass, inputs: Any) -> tuple[Any, Any]:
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


def _floats(tree: Any) -> list[Tensor]:
    return [upcast(x) for x in tensors_of(tree) if x.is_floating_point()]


def jvp_penalty(
    model: Callable[..., Any],
    x: Tensor,
    tangent: Tangent | None = None,
    *,
    teacher: Callable[..., Any] | None = None,
    transform: Transform | None = None,
    generator: torch.Generator | None = None,
    return_output: bool = False,
    process_group: "ProcessGroup | None" = None,
    sync: bool = True,
) -> Any:
    """This rank's share of the mean over samples of ``|J v|**2``, or ``|J v - J_teacher v|**2``.

    These are Jacobian regularization (Hoffman et al. 2019) and Jacobian matching (Srinivas and
    Fleuret 2018). The share is local sum x world size / global count, so that after DDP's
    averaging the gradients are those of one process. Every rank must call this, and call
    ``backward``, even with an empty shard.

    Args:
        model: As in ``jvp``. The penalty covers every floating-point tensor that it returns.
        x: This rank's shard of the batch.
        tangent: The direction ``v``, as in ``jvp``. By default it is standard normal, which
            makes the expectation the squared Frobenius norm of the input Jacobian.
        teacher: A model whose Jacobian is the target. Its parameters get no gradient.
        transform: As in ``jvp``; applied to the teacher too.
        generator: The source of the default tangent.
        return_output: Return ``(output, penalty)``, from one forward pass.
        process_group: The ranks that share the batch. By default they are those of the model's DDP
            wrapper or SyncBatchNorm layers, or else all.
        sync: ``False`` keeps to this process, where the result is the local mean.

    Example:
        >>> model = torch.nn.Linear(2, 1)
        >>> _ = torch.nn.init.constant_(model.weight, 3.0)
        >>> jvp_penalty(model, torch.zeros(4, 2), torch.ones(4, 2)).item()
        36.0
    """
    if tangent is None:
        _matched(x, x, "the input")  # refuses integers
        device = x.device if generator is None else generator.device
        tangent = torch.randn(x.shape, generator=generator, dtype=x.dtype, device=device)
    if teacher is not None and not isinstance(tangent, Tensor):
        raise ValueError("a teacher needs a tangent in input space: its parameters are its own")
    options = (transform, process_group, sync)
    output, output_tangent = push_forward(model, x, tangent, *options)
    slopes = _floats(output_tangent)
    if teacher is not None:
        goals = _floats(push_forward(teacher, x, tangent, *options, constant=True)[1])
        shapes, expected = ([tuple(one.shape) for one in side] for side in (slopes, goals))
        if shapes != expected:
            raise ValueError(f"the model's outputs have shapes {shapes}, the teacher's {expected}")
        if isinstance(tangent, Tensor) and not (x.requires_grad or tangent.requires_grad):
            goals = [goal.detach() for goal in goals]
        slopes = [slope - goal.to(slope) for slope, goal in zip(slopes, goals, strict=True)]
    # Empty sums of the outputs give a zero gradient to parameters that move only the values.
    sums = [slope.square().sum() for slope in slopes]
    total = torch.stack(sums + [value.flatten()[:0].sum() for value in _floats(output)]).sum()
    group = Group.of(process_group, sync, model)
    count = gather(torch.full((1,), len(x), device=total.device), group).sum()
    penalty = total * group.size / count.clamp(min=1)
    return (output, penalty) if return_output else penalty


def penalty_obstacle(model: nn.Module, x: Tensor, teacher: nn.Module | None) -> str | None:
    """Why ``model`` cannot train on ``jvp_penalty``, if it cannot. The trial leaves no trace."""
    trial = own_buffers(shadow(model, {}))
    try:
        with torch.random.fork_rng([x.device] if x.is_cuda else []):
            penalty = jvp_penalty(trial, x, teacher=teacher, sync=False)
            weights = [weight for weight in trial.parameters() if weight.requires_grad]
            torch.autograd.grad(penalty, weights, allow_unused=True)
    except Exception as error:  # a user's own operators may raise anything
        if is_out_of_memory(error):
            raise
        return re.split(r"\. |\n", f"{type(error).__name__}: {error}")[0].rstrip(".")
    return None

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
from deepinv.derivatives.sharding import (
    is_sharded,
    refuse_sharded,
    share_parameters,
    splitting_tangents,
)
from deepinv.derivatives.sync_batchnorm import SyncBatchNorm, synchronize
from deepinv.distributed.collectives import gather
from deepinv.distributed.ddp import tie
from deepinv.distributed.group import Group, ProcessGroup
from deepinv.execution.global_modes import dual_level, eager
from deepinv.execution.hardware_errors import is_hardware_error
from deepinv.modules.channels import upcast
from deepinv.modules.copies import named_weights, own_buffers, shadow, shallow_copy
from deepinv.modules.copy_checks import refusing_stray_writes
from deepinv.modules.inputs import call, sample_count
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

Inputs = Tensor | Mapping[str, Any] | Sequence[Any]
Tangent = Inputs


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


def _is_float(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point()


def _in_input_space(model: nn.Module, x: Any, tangent: Any) -> bool:
    if isinstance(x, Tensor) or isinstance(tangent, Tensor):
        return isinstance(tangent, Tensor)
    if isinstance(x, Mapping) or isinstance(tangent, Mapping):
        return (
            isinstance(x, Mapping) and isinstance(tangent, Mapping) and any(k in x for k in tangent)
        )
    shapes = [getattr(one, "shape", None) for one in tangent]
    fits_inputs = shapes == [getattr(one, "shape", None) for one in x]
    return fits_inputs or shapes != [weight.shape for weight in model.parameters()]


def _by_input(x: Any, tangent: Any, what: str = "the input") -> list[Tensor | None]:
    """A direction in input space, with an entry for each tensor in ``x``."""
    if tangent is None:
        return [None] * len(tensors_of(x))
    if isinstance(x, Tensor):
        return [_matched(tangent, x, what)]
    if isinstance(x, Mapping) and isinstance(tangent, Mapping) and tangent.keys() <= x.keys():
        pairs = [(key, one, tangent.get(key)) for key, one in x.items()]
    elif all(isinstance(one, tuple | list) for one in (x, tangent)) and len(x) == len(tangent):
        pairs = [(index, *pair) for index, pair in enumerate(zip(x, tangent, strict=True))]
    else:
        raise ValueError(
            f"the tangent of {what} must have its structure, with None for what stays fixed"
        )
    return [leaf for key, one, v in pairs for leaf in _by_input(one, v, f"{what}[{key!r}]")]


def _by_parameter_name(
    model: nn.Module, tangent: Mapping[str, Tensor] | Sequence[Tensor]
) -> dict[str, Tensor]:
    """A direction in parameter space, with one entry for each parameter that it moves."""
    refuse_sharded(model, "a jvp in parameter space")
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


Transform = Callable[[Callable[..., Any], Any], Any]
_SYNCHRONIZED = (nn.SyncBatchNorm, SyncBatchNorm)


class Transformed(nn.Module):
    """A model and its transform, which a shadow then points at the shadow's layers."""

    def __init__(self, model: nn.Module, transform: Transform | None) -> None:
        super().__init__()
        self.model = model
        vars(self)["transform"] = transform  # not as a child, even if it is a module

    def forward(self, x: Inputs) -> Any:
        model, transform = self.model, vars(self)["transform"]
        if isinstance(x, Tensor):
            return model(x) if transform is None else transform(model, x)

        def function(*args: Any, **kwargs: Any) -> Any:
            if len(args) != 1 or kwargs:
                return model(*args, **kwargs)
            return call(model.function if isinstance(model, _Function) else model, args[0])

        return function(x) if transform is None else transform(function, x)


class _DualPass(nn.Module):
    """Maps the input's tensors and their tangents to ``(output, output tangent)``.

    It lets no dual tensor out. ``like`` is the whole input, which gives the tensors their places.
    It is a module, and parameter directions are its buffers, so that DataParallel can
    replicate it with both. With ``constant``, the model's parameters get no gradient.
    """

    def __init__(
        self,
        model: nn.Module,
        like: Inputs,
        directions: dict[str, Tensor],
        transform: Transform | None,
        process_group: "ProcessGroup | None",
        sync: bool,
        constant: bool,
    ) -> None:
        super().__init__()
        self.model = model
        self.like = like
        self.names = list(directions)
        for index, direction in enumerate(directions.values()):
            self.register_buffer(f"direction{index}", direction)
        self.options = (transform, process_group, sync, constant)

    def forward(self, *tensors: Any) -> tuple[Any, Any]:
        transform, process_group, sync, constant = self.options
        points, slopes = list(tensors[: len(tensors) // 2]), tensors[len(tensors) // 2 :]
        # A transform may differentiate by its x, even under no_grad.
        keeps_graph, is_differentiable = torch.is_grad_enabled(), transform is not None
        leaves = set()
        for index, x in enumerate(points):
            if is_differentiable and _is_float(x) and not x.requires_grad:
                points[index] = x.detach().clone().requires_grad_()
                leaves.add(id(points[index]))
        sharded = is_sharded(self.model)
        with (
            dual_level.hold(),
            eager.hold(),
            torch.set_grad_enabled(keeps_graph or is_differentiable),
            splitting_tangents(self.model) if sharded else nullcontext(),
        ):
            weights = named_weights(self.model)
            swaps = {id(one): one.detach() for one in weights.values() if constant and not sharded}
            for index, name in enumerate(self.names):
                direction = getattr(self, f"direction{index}")
                swaps[id(weights[name])] = forward_ad.make_dual(weights[name], direction)
            model: nn.Module = Transformed(self.model, transform)
            guard: AbstractContextManager[None] = nullcontext()
            synced = [one for one in model.modules() if isinstance(one, _SYNCHRONIZED)]
            as_asked = sync and process_group is None
            if swaps or not all(as_asked and isinstance(one, SyncBatchNorm) for one in synced):
                model = shadow(model, swaps)
                if sharded:
                    share_parameters(self.model, model.get_submodule("model"))
                guard = refusing_stray_writes(self.model, model.get_submodule("model"))
                for layer in model.modules():
                    if isinstance(layer, _SYNCHRONIZED):
                        group = layer.process_group or process_group
                        synchronize(layer, group, sync and getattr(layer, "sync", True))
            first_node = sequence_number()
            inputs = [*points, *slopes, *weights.values(), *self.buffers(recurse=False)]
            # Copies, because a model may overwrite its input.
            duals = (
                x.clone() if slope is None else forward_ad.make_dual(x.clone(), slope.clone())
                for x, slope in zip(points, slopes, strict=True)
            )
            whole = pytree.tree_map_only(Tensor, lambda _: next(duals), self.like)
            with guard, TrainableForwardMode(swaps):
                output = model.forward(whole)
            moves = any(slope is not None and slope.numel() for slope in slopes)
            values, tangents = _unpack(output, needs_tangent=moves)
        if not keeps_graph or (leaves and leaves_of((values, tangents)) <= leaves):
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


def _requires_grad(tree: Any) -> bool:
    return any(x.requires_grad for x in tensors_of(tree))


def _plain(x: Any) -> Any:
    """A mapping that is no dict, such as a tokenizer's output, as one."""
    return dict(x) if isinstance(x, Mapping) and not tensors_of(x) else x


def push_forward(
    model: Callable[..., Any],
    x: Inputs,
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
    if _in_input_space(inner, x, tangent):
        slopes, directions = _by_input(x, tangent), {}
    else:
        slopes, directions = _by_input(x, None), _by_parameter_name(inner, tangent)  # type: ignore[arg-type]
    inputs = *tensors_of(x), *slopes
    if (
        constant
        and is_sharded(inner)
        and _requires_grad(inputs)
        and _requires_grad([*inner.parameters()])
    ):
        raise ValueError(
            "a sharded teacher would get gradients along with the input. Call "
            "teacher.requires_grad_(False)"
        )
    dual_pass = _DualPass(inner, x, directions, transform, process_group, sync, constant)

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
    x: Inputs,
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
        model: A module, plain or wrapped in DDP, DataParallel or ``torch.compile``, or sharded by
            ``fully_shard``.
        x: The batch. A tuple or dict is passed as several arguments if ``forward`` takes them,
            and otherwise as one.
        tangent: A direction in input space is like ``x``, with ``None`` for inputs that stay
            fixed. One in parameter space is a dict by the unwrapped model's parameter names, in
            which missing ones stay fixed, or a sequence in ``parameters()`` order.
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
    return push_forward(model, _plain(x), tangent, transform, process_group, sync)


def _floats(tree: Any) -> list[Tensor]:
    return [upcast(x) for x in tensors_of(tree) if x.is_floating_point()]


def jvp_penalty(
    model: Callable[..., Any],
    x: Inputs,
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
        tangent: The direction ``v``, as in ``jvp``. By default it is standard normal for every
            floating-point input, which makes the expectation the squared Frobenius norm of the
            input Jacobian.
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
    x = _plain(x)
    samples = sample_count(x)

    def drawn(like: Any) -> Tensor | None:
        if not _is_float(like):
            return None
        device = like.device if generator is None else generator.device
        return torch.randn(like.shape, generator=generator, dtype=like.dtype, device=device)

    if tangent is None:
        if not _floats(x):
            _matched(first := tensors_of(x)[0], first, "the input")  # refuses integers
        tangent = pytree.tree_map(drawn, x)
    if teacher is not None and not _in_input_space(as_module(model), x, tangent):
        raise ValueError("a teacher needs a tangent in input space: its parameters are its own")
    options = (transform, process_group, sync)
    output, output_tangent = push_forward(model, x, tangent, *options)
    slopes = _floats(output_tangent)
    if teacher is not None:
        goals = _floats(push_forward(teacher, x, tangent, *options, constant=True)[1])
        shapes, expected = ([tuple(one.shape) for one in side] for side in (slopes, goals))
        if shapes != expected:
            raise ValueError(f"the model's outputs have shapes {shapes}, the teacher's {expected}")
        if not _requires_grad((x, tangent)):
            goals = [goal.detach() for goal in goals]
        slopes = [slope - goal.to(slope) for slope, goal in zip(slopes, goals, strict=True)]
    # Empty sums of the outputs give a zero gradient to parameters that move only the values.
    sums = [slope.square().sum() for slope in slopes]
    total = torch.stack(sums + [value.flatten()[:0].sum() for value in _floats(output)]).sum()
    group = Group.of(process_group, sync, model)
    count = gather(torch.full((1,), samples, device=total.device), group).sum()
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
        if is_hardware_error(error):
            raise
        return re.split(r"\. |\n", f"{type(error).__name__}: {error}")[0].rstrip(".")
    return None

"""The Jacobian regularizers: a model's own norm, or its distance from a teacher's."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from deepinv.derivatives.directions import Tangent
from deepinv.derivatives.dual import Transform
from deepinv.derivatives.forward import push_forward
from deepinv.distributed.collectives import gather
from deepinv.distributed.group import Group, ProcessGroup
from deepinv.errors import is_out_of_memory
from deepinv.modules.channels import upcast
from deepinv.modules.copies import own_buffers, shadow
from deepinv.torch_internals import pytree


def _floats(tree: Any) -> list[Tensor]:
    return [
        upcast(x) for x in pytree.tree_leaves(tree) if torch.is_tensor(x) and x.is_floating_point()
    ]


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
        if not x.is_floating_point():
            raise ValueError(f"the input has dtype {x.dtype}, so it cannot have a tangent")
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

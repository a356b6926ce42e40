"""``deepinv.opaque``: an outside kernel as a function that every transform can pass through.

The backward kernel is an ``autograd.Function`` too, with a ``vmap`` rule of its own. Called
straight from ``backward``, it would read one row of a batched gradient and repeat it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from deepinv.derivatives.kernel_calls import Call, Kernel, is_differentiable
from deepinv.torch_internals import forward_grad_mode, never_compiled

_NO_SECOND = (
    "an opaque kernel has no second derivative with respect to its inputs. Detach what comes "
    "before it, or write it in PyTorch operations"
)


def _looped(
    apply: Callable[..., tuple[Tensor, ...]], size: int, dims: Sequence[Any], args: Sequence[Any]
) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
    if not size:
        raise ValueError("an opaque kernel cannot be mapped over an empty batch")
    results = [
        apply(*(x if dim is None else x.select(dim, i) for x, dim in zip(args, dims, strict=True)))
        for i in range(size)
    ]
    return tuple(map(torch.stack, zip(*results, strict=True))), (0,) * len(results[0])


class _FirstOrder(torch.autograd.Function):
    """The identity, which refuses to be differentiated. Autograd runs it only if it has to."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        raise RuntimeError(_NO_SECOND)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> Tensor:
        raise RuntimeError(_NO_SECOND)


def _guarded(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [_FirstOrder.apply(x) if is_differentiable(x) else x for x in tensors]


class _Product(torch.autograd.Function):
    """Rows of vectors times the Jacobian or its transpose. Each is the other's backward.

    After the ticket come the kernel's tensors, and then the vectors.
    """

    @staticmethod
    def forward(call: Call, transposed: bool, ticket: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
        product = call.pull if transposed else call.push
        return product(int(ticket), rest[: call.count], rest[call.count :])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.call, ctx.transposed, *tensors = inputs
        ctx.save_for_backward(*tensors[: 1 + ctx.call.count])
        ctx.save_for_forward(*tensors[: 1 + ctx.call.count])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        point = ctx.saved_tensors
        products = _Product.apply(ctx.call, not ctx.transposed, *point, *grads)
        # Zeros, where None might let a transform skip the guard.
        zeros = (torch.zeros_like(x) if is_differentiable(x) else None for x in point)
        return None, None, *zeros, *products

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> tuple[Tensor, ...]:
        vectors = tangents[3 + ctx.call.count :]
        with forward_grad_mode(True):  # for an outer jvp
            return _Product.apply(ctx.call, ctx.transposed, *ctx.saved_tensors, *vectors)

    @staticmethod
    def vmap(info: Any, dims: Any, *args: Any) -> Any:
        fixed = 3 + args[0].count
        if any(dim is not None for dim in dims[:fixed]):
            return _looped(_Product.apply, info.batch_size, dims, args)
        vectors = [
            x.expand(info.batch_size, *x.shape) if dim is None else x.movedim(dim, 0)
            for x, dim in zip(args[fixed:], dims[fixed:], strict=True)
        ]
        products = _Product.apply(*args[:fixed], *(x.flatten(0, 1) for x in vectors))
        return tuple(x.unflatten(0, vectors[0].shape[:2]) for x in products), (0,) * len(products)


class _Forward(torch.autograd.Function):
    """Gives the output, and the ticket under which ``call`` keeps the residuals."""

    @staticmethod
    def forward(call: Call, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        output, ticket = call.run(tensors)
        return output, torch.tensor(ticket)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.call, *tensors = inputs
        ctx.is_constant = not is_differentiable(output[0])
        ctx.save_for_backward(output[1], *tensors)
        ctx.save_for_forward(output[1], *tensors)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        ticket, *tensors = ctx.saved_tensors
        rows = iter(_Product.apply(ctx.call, True, ticket, *_guarded(tensors), grad[None]))
        return None, *(next(rows)[0] if is_differentiable(x) else None for x in tensors)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor) -> tuple[Tensor | None, None]:
        if ctx.is_constant:
            return None, None
        ticket, *tensors = ctx.saved_tensors
        # PyTorch turns forward mode off here, which would give an outer jvp zeros.
        with forward_grad_mode(True):
            point = _guarded([forward_ad.unpack_dual(x).primal for x in tensors])
            pairs = zip(tensors, tangents, strict=True)
            vectors = [tangent[None] for x, tangent in pairs if is_differentiable(x)]
            return _Product.apply(ctx.call, False, ticket, *point, *vectors)[0][0], None

    @staticmethod
    def vmap(info: Any, dims: Any, *args: Any) -> Any:
        return _looped(_Forward.apply, info.batch_size, dims, args)


@dataclass(frozen=True)
class _Operator:
    """A class and not a closure, so that a model which holds one can be pickled."""

    kernel: Kernel

    @never_compiled
    def __call__(self, *inputs: Any) -> Tensor:
        tensors = [x for x in inputs if isinstance(x, Tensor)]
        return _Forward.apply(Call(self.kernel, inputs), *tensors)[0]


def opaque(
    forward: Callable[..., Any],
    backward: Callable[..., Any],
    jvp: Callable[..., Any] | None = None,
    *,
    residuals: bool = False,
    batched_backward: bool = False,
) -> Callable[..., Tensor]:
    """Make a C, CUDA or NumPy kernel work under autograd, ``vmap``, ``jacrev`` and ``jacfwd``.

    The kernels get plain, detached, contiguous tensors, and must not write to them. Under ``vmap``
    they run once for each element. A second derivative with respect to the inputs raises.

    Args:
        forward: ``forward(*inputs)`` returns a tensor. Inputs may be integer tensors or plain
            values.
        backward: ``backward(grad_output, *inputs)`` returns a gradient or ``None`` for each input.
        jvp: ``jvp(tangents, *inputs)`` returns the output's tangent, where ``tangents`` has an
            entry for each input: ``None`` unless it is a floating-point tensor. Without it,
            forward mode takes a row of ``backward`` for each value of the output.
        residuals: ``forward`` returns ``(output, *saved)``, and the other two get ``saved`` after
            the inputs. The wrapped function returns the output alone.
        batched_backward: ``backward`` takes many rows at once. ``grad_output`` then always has one
            more leading axis, and so must each gradient. The inputs do not.

    Example:
        >>> square = opaque(
        ...     lambda x: torch.from_numpy(x.numpy() ** 2),
        ...     lambda grad, x: (torch.from_numpy(2 * x.numpy() * grad.numpy()),),
        ... )
        >>> torch.func.jacrev(square)(torch.tensor([1.0, 2.0]))
        tensor([[2., 0.],
                [0., 4.]])
    """
    return _Operator(Kernel(forward, backward, jvp, residuals, batched_backward))

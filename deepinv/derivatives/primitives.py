"""Primitive forms of the functions whose stock forward rules cannot be trained through.

In a later backward pass, the stock rules of normalisations treat the batch's moments as constants,
and those of determinants and solvers a factorisation. Both give wrong gradients without an error.
The others raise.
"""

import math
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
from torch import Tensor, linalg
from torch.nn import functional as F

from deepinv.derivatives.recurrent import RECURRENT_FORMS
from deepinv.derivatives.sync_batchnorm import batch_norm, functional_arguments, update_buffers
from deepinv.modules.channels import per_channel, upcast
from deepinv.torch_internals import weight_norm_kernel

_Form = Callable[..., Tensor]


def _autocast_like(stock: Callable[[Tensor], Tensor]) -> Callable[[_Form], _Form]:
    """Answer in float32 where autocast makes ``stock`` do so, as it does on CUDA."""

    def decorate(form: _Form) -> _Form:
        @wraps(form)
        def cast(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            if input.dtype.itemsize == 2 and torch.is_autocast_enabled(input.device.type):
                probe = torch.ones(1, 1, 2, dtype=input.dtype, device=input.device)
                input = input.to(stock(probe).dtype)
            return form(input, *args, **kwargs)

        return cast

    return decorate


def _standardise(x: Tensor, axes: list[int], eps: float) -> Tensor:
    x = upcast(x)
    centred = x - x.mean(axes, keepdim=True)
    return centred * ((centred * centred).mean(axes, keepdim=True) + eps).rsqrt()


def _scale_and_shift(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight.to(x.dtype)
    return x if bias is None else x + bias.to(x.dtype)


@_autocast_like(lambda x: F.layer_norm(x, [2]))
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    axes = list(range(-len(normalized_shape), 0))
    return _scale_and_shift(_standardise(input, axes, eps), weight, bias).to(input.dtype)


@_autocast_like(lambda x: F.rms_norm(x, [2]))
def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    x = upcast(input)
    power = (x * x).mean(list(range(-len(normalized_shape), 0)), keepdim=True)
    x = x * (power + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt()
    return _scale_and_shift(x, weight, None).to(input.dtype)


@_autocast_like(lambda x: F.group_norm(x, 1))
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    groups = input.unflatten(1, (num_groups, input.shape[1] // num_groups))
    x = _standardise(groups, list(range(2, groups.ndim)), eps).flatten(1, 2)
    weight, bias = (None if vector is None else per_channel(vector, x) for vector in (weight, bias))
    return _scale_and_shift(x, weight, bias).to(input.dtype)


@_autocast_like(F.instance_norm)
def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if not use_input_stats:
        return batch_norm(input, running_mean, running_var, weight, bias, eps=eps)
    if running_mean is not None and len(input):
        update_buffers(
            lambda x: F.instance_norm(x, running_mean, running_var, momentum=momentum), input
        )
    return group_norm(input, input.shape[1], weight, bias, eps).to(input.dtype)


@_autocast_like(lambda x: x.logsumexp(0))
def logsumexp(input: Tensor, dim: Any, keepdim: bool = False) -> Tensor:
    x = upcast(input)
    peak = x.detach().amax(dim, keepdim=True).nan_to_num(0.0, 0.0, 0.0)
    total = (x - peak).exp().sum(dim, keepdim=True).log() + peak
    total = total.to(input.dtype) if input.is_floating_point() else total
    return total if keepdim else total.squeeze(dim)


@_autocast_like(lambda x: x.logcumsumexp(0))
def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    """A scan by doubling, since one peak for all prefixes would let the early ones underflow."""
    x = torch.atleast_1d(upcast(input)).movedim(dim, 0)
    lowest = torch.finfo(x.dtype).min
    x, step = x.clamp(min=lowest), 1
    while step < len(x):
        x = torch.cat((x[:step], logsumexp(torch.stack((x[step:], x[:-step])), 0)))
        step *= 2
    x = x.masked_fill(x == lowest, -math.inf)
    return x.movedim(0, dim).reshape(input.shape).to(input.dtype)


def _below_peak(input: Tensor, dim: int | None, dtype: torch.dtype | None) -> tuple[Tensor, int]:
    if dim is None:
        dim = 0 if input.ndim in (0, 1, 3) else 1  # the rule of the stock functions
    x = upcast(input.to(dtype or input.dtype))
    return (x - x.detach().amax(dim, keepdim=True) if x.numel() else x), dim


@_autocast_like(lambda x: x.softmax(0))
def softmax(
    input: Tensor, dim: int | None = None, dtype: torch.dtype | None = None, _stacklevel: int = 3
) -> Tensor:
    x, dim = _below_peak(input, dim, dtype)
    powers = x.exp()
    return (powers / powers.sum(dim, keepdim=True)).to(dtype or input.dtype)


@_autocast_like(lambda x: x.log_softmax(0))
def log_softmax(
    input: Tensor, dim: int | None = None, dtype: torch.dtype | None = None, _stacklevel: int = 3
) -> Tensor:
    x, dim = _below_peak(input, dim, dtype)
    return (x - x.exp().sum(dim, keepdim=True).log()).to(dtype or input.dtype)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    size_average: bool | None = None,
    reduce: bool | None = None,
) -> Tensor:
    if size_average is not None or reduce is not None:
        raise ValueError("under a jvp, cross_entropy takes reduction, not size_average or reduce")
    axis = min(1, input.ndim - 1)
    logs = log_softmax(upcast(input), axis).movedim(axis, -1)
    classes = logs.size(-1)
    weight = logs.new_ones(classes) if weight is None else weight
    if target.is_floating_point():
        wanted, count = target.movedim(axis, -1), logs.new_tensor(logs[..., 0].numel())
        losses = -(logs * weight * wanted).sum(-1)
        kept = torch.ones_like(losses, dtype=torch.bool)
    else:
        kept = target != ignore_index
        index = target.masked_fill(~kept, 0)
        losses = -logs.gather(-1, index.unsqueeze(-1)).squeeze(-1) * weight[index]
        count = (weight[index] * kept).sum()
    if label_smoothing:
        losses = (1 - label_smoothing) * losses - label_smoothing * (logs * weight).mean(-1)
    losses = losses.masked_fill(~kept, 0)
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / count}[reduction]


def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    # -1 stands for dim=None, where the forward rule of norm_except_dim gives the wrong shape.
    return v * (g / (v.square().sum().sqrt() if dim == -1 else torch.norm_except_dim(v, 2, dim)))


def glu(input: Tensor, dim: int = -1) -> Tensor:
    value, gate = input.unflatten(dim, (2, input.shape[dim] // 2)).unbind(dim % input.ndim)
    return value * gate.sigmoid()


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    output = F.relu6(input + 3) / 6
    return input.copy_(output) if inplace else output


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if enable_gqa:
        key, value = (x.repeat_interleave(query.size(-3) // x.size(-3), -3) for x in (key, value))
    scores = upcast(query @ key.mT) * (query.size(-1) ** -0.5 if scale is None else scale)
    if is_causal:
        causal = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
        scores = scores.masked_fill(~causal, -math.inf)
    if attn_mask is not None:
        is_flags = attn_mask.dtype == torch.bool
        scores = scores.masked_fill(~attn_mask, -math.inf) if is_flags else scores + attn_mask
    blind = scores.detach().isneginf().all(-1, keepdim=True)  # such queries give 0, as stock
    weights = softmax(scores.masked_fill(blind, 0), -1).masked_fill(blind, 0)
    return F.dropout(weights, dropout_p).to(value.dtype) @ value


def _from_low_level(form: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda *args, **kwargs: form(*functional_arguments(*args, **kwargs))


def det(input: Tensor) -> Tensor:
    permutation, _, upper = linalg.lu(input)
    return linalg.det(permutation.detach()) * upper.diagonal(0, -2, -1).prod(-1)


def slogdet(input: Tensor) -> Any:
    logs = linalg.lu(input)[2].diagonal(0, -2, -1).abs().log().sum(-1)
    stock = linalg.slogdet(input.detach())
    return type(stock)((stock.sign, logs))


def logdet(input: Tensor) -> Tensor:
    sign, logs = slogdet(input)
    return logs + sign.log()


def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    inverse = linalg.inv(A)
    if B.ndim == 1 or B.shape == A.shape[:-1]:  # the stock rule for vectors
        return (inverse @ B.unsqueeze(-1)).squeeze(-1)
    return inverse @ B if left else B @ inverse


def _with_l1(stock: Callable[..., Tensor], name: str) -> Callable[..., Tensor]:
    """``stock``, unless its order, the argument ``name``, is 1: that rule writes in place."""

    def total(
        x: Tensor, dim: Any = None, keepdim: bool = False, out: Any = None, dtype: Any = None
    ) -> Tensor:
        return x.abs().sum(dim, keepdim, dtype=dtype)

    def form(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if (args[0] if args else kwargs.get(name)) != 1:
            return stock(input, *args, **kwargs)
        return total(input, *args[1:], **{k: v for k, v in kwargs.items() if k != name})

    return form


_STOCK: dict[Callable[..., Tensor], tuple[Callable[..., Any], ...]] = {
    batch_norm: (F.batch_norm,),
    _from_low_level(batch_norm): (torch.batch_norm,),
    instance_norm: (F.instance_norm,),
    _from_low_level(instance_norm): (torch.instance_norm,),
    layer_norm: (F.layer_norm, torch.layer_norm),
    rms_norm: (F.rms_norm, torch.rms_norm),
    group_norm: (F.group_norm, torch.group_norm),
    softmax: (F.softmax, torch.softmax, Tensor.softmax, torch.special.softmax),
    log_softmax: (F.log_softmax, torch.log_softmax, Tensor.log_softmax, torch.special.log_softmax),
    logcumsumexp: (torch.logcumsumexp, Tensor.logcumsumexp),
    logsumexp: (torch.logsumexp, Tensor.logsumexp, torch.special.logsumexp),
    cross_entropy: (F.cross_entropy,),
    glu: (F.glu,),
    weight_norm: (weight_norm_kernel,),
    hardsigmoid: (F.hardsigmoid,),
    attention: (F.scaled_dot_product_attention,),
    det: (linalg.det, torch.det, Tensor.det),
    slogdet: (linalg.slogdet, torch.slogdet, Tensor.slogdet),
    logdet: (torch.logdet, Tensor.logdet),
    solve: (linalg.solve,),
    _with_l1(torch.norm, "p"): (torch.norm, Tensor.norm),
    _with_l1(linalg.vector_norm, "ord"): (linalg.vector_norm,),
}
FORMS = {stock: form for form, functions in _STOCK.items() for stock in functions}
FORMS |= RECURRENT_FORMS

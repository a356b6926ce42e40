"""Muon (Jordan et al. 2024): momentum whose update of a weight matrix is made orthogonal.

It moves all directions of a layer equally fast, so a short training gets much further than with
Adam. ``torch.optim.Muon`` takes no convolutions and always rounds to bf16, so it cannot serve here.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from deepinv.execution.optimizer import adam
from deepinv.execution.precision import Precision
from deepinv.torch_internals import (
    BatchNormBase,
    ConvBase,
    add_each_,
    copy_each_,
    lerp_each_,
    mul_each_,
    parameter_table,
)

_MOMENTUM = 0.9
_POLYNOMIAL = (3.4445, -4.775, 2.0315)  # Jordan's coefficients
_ITERATIONS = 4  # which bring most singular values within a third of 1
_GAIN = 4.0  # a step, in learning rates times the matrix's first size
_GAIN_WITH_BATCHNORM = 16.0  # batch statistics forgive longer steps
_MIN_SIZE = 0.1  # so that a matrix that starts at zero moves too


def orthogonalized(matrices: Tensor) -> Tensor:
    """A stack of ``matrices`` with singular values brought near 1, by a Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalized(matrices.mT).mT
    a, b, c = _POLYNOMIAL
    x = matrices / torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp(min=1e-30)
    for _ in range(_ITERATIONS):
        gram = torch.bmm(x, x.mT)
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def hidden_matrices(model: nn.Module) -> list[Tensor]:
    """The weights of dense convolutions and linear layers, except the last, which is the head's."""
    layers = [layer for layer in model.modules() if isinstance(layer, ConvBase | nn.Linear)]
    dense_layers = [layer for layer in layers[:-1] if getattr(layer, "groups", 1) == 1]
    weights = [parameter_table(layer).get("weight") for layer in dense_layers]
    return [weight for weight in weights if weight is not None]


class _Stack:
    """Room for the updates of ``weights``, whose matrices have one shape.

    ``updates`` has a view of ``matrices`` for each weight. It is laid out as that weight is, since
    a kernel for many tensors needs equal strides, and the order of the columns does not matter.
    """

    def __init__(self, weights: list[Tensor]) -> None:
        self.weights = weights
        self.matrices = weights[0].new_zeros(len(weights), len(weights[0]), weights[0][0].numel())
        self.updates: dict[Tensor, Tensor] = {}
        for weight, matrix in zip(weights, self.matrices, strict=True):
            if weight.is_contiguous(memory_format=torch.channels_last):
                self.updates[weight] = matrix.as_strided(weight.shape, weight.stride())
            else:
                self.updates[weight] = matrix.view(weight.shape)


class MuonAdamW(torch.optim.AdamW):
    """Muon for the ``hidden_matrices`` of a model, and AdamW for its other parameters.

    A matrix moves in proportion to its typical singular value at the start, so one learning rate
    suits layers of any width, however they were initialised or trained.
    """

    def __init__(
        self, model: nn.Module, lr: float, weight_decay: float, precision: Precision
    ) -> None:
        parameters = list(model.parameters())
        # The loss scaling of fp16 leaves the gradients of a fused optimiser scaled.
        is_fused = precision.name != "fp16" and adam(parameters, lr).defaults["fused"]
        super().__init__(
            parameters, lr, weight_decay=weight_decay, fused=is_fused, foreach=not is_fused
        )
        by_shape = defaultdict(list)
        for weight in dict.fromkeys(hidden_matrices(model)):
            if weight.requires_grad:
                by_shape[len(weight), weight[0].numel()].append(weight)
        self._stacks = [_Stack(weights) for weights in by_shape.values()]
        self._updates = {
            weight: update for stack in self._stacks for weight, update in stack.updates.items()
        }
        is_normalised = any(
            isinstance(layer, BatchNormBase) and layer.training for layer in model.modules()
        )
        self._gain = _GAIN_WITH_BATCHNORM if is_normalised else _GAIN
        self._dtype = torch.bfloat16 if precision.name == "bf16" else precision.dtype

    def _start(self, weight: Tensor) -> None:
        size = weight.norm() / min(len(weight), weight[0].numel()) ** 0.5
        self.state[weight].update(
            step=torch.zeros(()), exp_avg=torch.zeros_like(weight), size=size.clamp(min=_MIN_SIZE)
        )

    def _move_matrices(self) -> None:
        """Use up their gradients, so that AdamW passes over them."""
        weights = [weight for weight in self._updates if weight.grad is not None]
        if not weights:
            return
        for weight in self._updates:
            if not self.state[weight]:
                self._start(weight)
        gradients: list[Any] = [weight.grad for weight in weights]
        momenta = [self.state[weight]["exp_avg"] for weight in weights]
        updates = [self._updates[weight] for weight in weights]

        lerp_each_(momenta, gradients, 1 - _MOMENTUM)
        copy_each_(updates, gradients)
        lerp_each_(updates, momenta, _MOMENTUM)  # Nesterov's look ahead
        for stack in self._stacks:
            sizes = torch.stack([self.state[weight]["size"] for weight in stack.weights])
            directions = orthogonalized(stack.matrices.to(self._dtype))
            torch.mul(directions, sizes.view(-1, 1, 1), out=stack.matrices)

        lr, decay = self.param_groups[0]["lr"], self.param_groups[0]["weight_decay"]
        mul_each_(weights, 1 - lr * decay)
        add_each_(weights, updates, alpha=-lr * self._gain)
        for weight in weights:
            weight.grad = None

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        self._move_matrices()
        return super().step(closure)

"""Muon (Jordan et al. 2024): momentum whose update of a weight matrix is made orthogonal.

It moves all directions of a layer equally fast, so a short training gets much further than with
Adam. ``torch.optim.Muon`` takes no convolutions and always rounds to bf16, so it cannot serve here.
"""

from typing import Any

import torch
from torch import Tensor, nn

from deepinv.execution.precision import Precision
from deepinv.torch_internals import BatchNormBase, ConvBase, parameter_table

_MOMENTUM = 0.9
_POLYNOMIAL, _ITERATIONS = (3.4445, -4.775, 2.0315), 4
# A step, in learning rates times the matrix's first size. Batch statistics forgive longer ones.
_GAIN, _GAIN_WITH_BATCHNORM, _LEAST_SIZE = 4.0, 16.0, 0.1


def orthogonalized(matrix: Tensor) -> Tensor:
    """``matrix`` with its singular values brought near 1, by a Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalized(matrix.T).T
    x, (a, b, c) = matrix / matrix.norm().clamp(min=1e-30), _POLYNOMIAL
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def hidden_matrices(model: nn.Module) -> list[Tensor]:
    """The weights of dense convolutions and linear layers, except the last, which is the head's."""
    layers = [one for one in model.modules() if isinstance(one, ConvBase | nn.Linear)]
    weights = [
        parameter_table(k).get("weight") for k in layers[:-1] if getattr(k, "groups", 1) == 1
    ]
    return [one for one in weights if one is not None]


class MuonAdamW(torch.optim.AdamW):
    """Muon for the ``hidden_matrices`` of a model, and AdamW for its other parameters.

    A matrix moves in proportion to its typical singular value at the start, so one learning rate
    suits layers of any width, however they were initialised or trained.
    """

    def __init__(
        self, model: nn.Module, lr: float, weight_decay: float, precision: Precision
    ) -> None:
        super().__init__(
            model.parameters(), lr, weight_decay=weight_decay, fused=False, foreach=True
        )
        self._matrices = list(dict.fromkeys(hidden_matrices(model)))
        is_normalised = any(isinstance(k, BatchNormBase) and k.training for k in model.modules())
        self._gain = _GAIN_WITH_BATCHNORM if is_normalised else _GAIN
        self._dtype = torch.bfloat16 if precision.name == "bf16" else precision.dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        lr, decay = self.param_groups[0]["lr"], self.param_groups[0]["weight_decay"]
        for weight in self._matrices:
            if (gradient := weight.grad) is None:
                continue
            if not (state := self.state[weight]):
                size = weight.norm() / min(len(weight), weight[0].numel()) ** 0.5
                state.update(step=torch.zeros(()), exp_avg=torch.zeros_like(weight))
                state["size"] = size.clamp(min=_LEAST_SIZE)
            ahead = gradient.lerp(state["exp_avg"].lerp_(gradient, 1 - _MOMENTUM), _MOMENTUM)
            update = orthogonalized(ahead.flatten(1).to(self._dtype))
            update = update.view(weight.shape).to(weight.dtype)
            weight.mul_(1 - lr * decay).addcmul_(update, state["size"], value=-lr * self._gain)
            weight.grad = None  # so AdamW passes over it
        return super().step(closure)

"""Data-parallel training of a model, with one schedule for every task."""

import math

import torch
from torch import Tensor, nn

from deepinv.derivatives.sync_batchnorm import convert_sync_batchnorm
from deepinv.execution.context import Context
from deepinv.execution.optimizer import ScaledOptimizer, adam
from deepinv.execution.state import State, fill
from deepinv.modules.copies import own_buffers, shadow
from deepinv.modules.outputs import all_values
from deepinv.options import TrainingOptions
from deepinv.training.muon import MuonAdamW


def schedule(step: int, steps: int) -> float:
    """The learning rate's factor at ``step``, from 0: a tenth of warm-up, then half a cosine."""
    warmup = math.ceil(steps / 10)
    if step < warmup:
        return (step + 1) / warmup
    return (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2


def _freeze_unused(model: nn.Module, example: Tensor) -> None:
    """DDP waits for every parameter that needs a gradient, an auxiliary head's too."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    trial = own_buffers(shadow(model, {}))
    gradients = torch.autograd.grad(all_values(trial(example)).sum(), weights, allow_unused=True)
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.requires_grad_(gradient is not None)


class Trainer:
    """AdamW or Muon on ``model``, which is converted to SyncBatchNorm.

    Call it through ``parallel``. ``example`` is a batch that it takes. It keeps its mode.
    """

    def __init__(
        self,
        model: nn.Module,
        example: Tensor,
        context: Context,
        options: TrainingOptions,
        optimizer: str = "adamw",
    ) -> None:
        _freeze_unused(model, example)
        self.parallel = context.world.data_parallel(
            convert_sync_batchnorm(model, **context.group.options)
        )
        inner = (
            MuonAdamW(model, options.lr, options.weight_decay, context.precision)
            if optimizer == "muon"
            else adam(list(model.parameters()), options.lr, weight_decay=options.weight_decay)
        )
        self._optimizer = ScaledOptimizer(inner, context.precision)
        self._model, self._steps, self._lr = model, options.steps, options.lr
        self.done = 0

    def update(self, loss: Tensor) -> None:
        self._optimizer.set_lr(self._lr * schedule(self.done, self._steps))
        self._optimizer.step(loss)
        self.done += 1

    def state_dict(self) -> State:
        buffers = list(self._model.buffers())
        return {"done": self.done, "descent": self._optimizer.state_dict(), "buffers": buffers}

    def load_state_dict(self, state: State) -> None:
        self.done = state["done"]
        self._optimizer.load_state_dict(state["descent"])
        fill(self._model.buffers(), state["buffers"])

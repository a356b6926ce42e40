"""Data-parallel training of a model, with one schedule for every task."""

import math
import warnings

import torch
from torch import Tensor, nn

from deepinv.derivatives.sync_batchnorm import convert_sync_batchnorm
from deepinv.execution.context import Context
from deepinv.execution.optimizer import ScaledOptimizer, adam
from deepinv.execution.state import State, fill
from deepinv.modules.copies import own_buffers, shadow
from deepinv.modules.outputs import all_values
from deepinv.options import TrainingOptions
from deepinv.torch_internals import BatchNormBase
from deepinv.training.channels_last import prefer_channels_last
from deepinv.training.local_batchnorm import average_running_statistics, keep_batchnorm_local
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
    """AdamW or Muon on ``model``, whose BatchNorm and layout are changed in place.

    Call it through ``parallel``. ``example`` is a batch that it takes. It keeps its mode. After
    each ``update``, all ranks have the same weights and the same running statistics.
    """

    def __init__(
        self,
        model: nn.Module,
        example: Tensor,
        context: Context,
        options: TrainingOptions,
        optimizer: str = "adamw",
    ) -> None:
        keep_batchnorm_local(model)  # at least for these trials
        _freeze_unused(model, example)
        prefer_channels_last(model, example)
        self._local_norms = []
        if options.sync_batchnorm is False:
            norms = [layer for layer in model.modules() if isinstance(layer, BatchNormBase)]
            self._local_norms = [layer for layer in norms if layer.training]
        else:
            convert_sync_batchnorm(model, **context.group.options)
        self.parallel = context.world.data_parallel(model)
        inner = (
            MuonAdamW(model, options.lr, options.weight_decay, context.precision)
            if optimizer == "muon"
            else adam(list(model.parameters()), options.lr, weight_decay=options.weight_decay)
        )
        self._optimizer = ScaledOptimizer(inner, context.precision)
        self._model, self._steps, self._lr = model, options.steps, options.lr
        self._group = context.group
        self.done = 0

    def update(self, loss: Tensor) -> None:
        self._optimizer.set_lr(self._lr * schedule(self.done, self._steps))
        with warnings.catch_warnings():
            # Autograd lays out each gradient as its weight. DDP also compares the strides of axes
            # of size 1, which mean nothing, and which kernels for channels-last choose freely.
            warnings.filterwarnings("ignore", "Grad strides do not match bucket view strides")
            self._optimizer.step(loss)
        average_running_statistics(self._local_norms, self._group)
        self.done += 1

    def state_dict(self) -> State:
        buffers = list(self._model.buffers())
        return {"done": self.done, "descent": self._optimizer.state_dict(), "buffers": buffers}

    def load_state_dict(self, state: State) -> None:
        self.done = state["done"]
        self._optimizer.load_state_dict(state["descent"])
        fill(self._model.buffers(), state["buffers"])

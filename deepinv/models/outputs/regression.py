"""Models that measure something, such as an age, an angle or the places of landmarks."""

import torch
from torch import Tensor
from torch.nn import functional as F

from deepinv.execution.precision import to_device
from deepinv.models.outputs.channels import with_floor, worst_error
from deepinv.models.outputs.head import REGRESSION_WEIGHT
from deepinv.models.outputs.kind import OutputKind, Shown
from deepinv.models.outputs.structure import rows


class Regression(OutputKind):
    """A row of numbers. Each one's error is measured against how much it varies between images.

    Fidelity is 100 less the root mean square of those errors, in percent. ``spread`` is each
    output's standard deviation on the images that ``adapt`` saw.
    """

    name = "regression"
    passing_fidelity = 85.0
    measure = "100 less the error of the values, in percent of their spread between images"
    spread: Tensor

    def adapt(self, output: Tensor, images: Tensor) -> None:
        variance, mean = torch.var_mean(rows(output.detach()), 0)
        self.spread = with_floor(variance, mean.square()).sqrt().cpu()

    def shaped(self, output: Tensor) -> Tensor:
        return output[:, None] if output.ndim < 2 else output.flatten(1)

    def distillation_loss(self, student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
        """The squared error in spreads. Beyond one it grows linearly, since it may start huge."""
        errors = rows(student) - rows(teacher)
        errors = errors / to_device(self.spread, errors.device, errors.dtype)
        squares = 2 * F.huber_loss(errors, torch.zeros_like(errors), reduction="none")
        return REGRESSION_WEIGHT * squares.mean(1)

    def agreement(self, output: Tensor, reference: Tensor) -> Tensor:
        """For each output: its squared error, the original's value, that value's square, and 1."""
        found, expected = rows(output).double(), rows(reference).double()
        squared_errors = (found - expected).square()
        ones = torch.ones_like(expected)
        return torch.stack((squared_errors, expected, expected.square(), ones), 2)

    def fidelity(self, counts: Tensor) -> Tensor:
        squared_error, mean, mean_square = (counts[..., :3] / counts[..., 3:]).unbind(-1)
        relative = squared_error / with_floor(mean_square - mean.square(), mean.square())
        worst = worst_error(relative.mean(-1), relative)
        return 100 * (1 - worst.nan_to_num(1)).clamp(min=0)

    def shown(self, output: Tensor) -> Shown:
        return Shown(values=output.flatten().tolist())

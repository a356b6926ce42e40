"""What can steer a model's images: its statistics and classes, a prior, and the user's terms."""

import re
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor, nn

from deepinv.errors import UserError, error_context, setting
from deepinv.evaluation.image_evaluator import try_layers
from deepinv.models.checks import has_usable_statistics
from deepinv.models.feeding import check_origin
from deepinv.models.image_model import ImageModel
from deepinv.models.trial_images import white_noise
from deepinv.modules.outputs import all_values
from deepinv.statistics.recorder import FeatureStatistics
from deepinv.statistics.targets import Statistics, Targets
from deepinv.synthesis.borrowed_statistics import GuidedModel, PixelStatistics
from deepinv.synthesis.loss_terms import Term
from deepinv.synthesis.teacher import AnySize

# What chiefly shapes the images.
Basis = Literal["statistics", "prior", "classes"]

# How PyTorch says that an operator has no derivative.
_NO_DERIVATIVE = re.compile(
    r"derivative for .* is not implemented"
    r"|must implement either the backward or vjp"
    r"|no autograd formula"
    r"|don't support automatic differentiation"
    r"|numpy\(\) on Tensor that requires grad"
)


def check_targets(model: ImageModel, targets: Targets) -> None:
    """Refuse targets that do not fit ``model``, and statistics that cannot be read."""
    recorded = Statistics.of(targets)
    try:
        check_origin(recorded.origin, model)
        if targets or has_usable_statistics(model.network):
            FeatureStatistics(model.network, targets=targets)  # its constructor checks them
        if recorded.at:
            try_layers(model, bool(recorded.classes), layers=list(targets), targets=targets)
    except ValueError as error:
        subject = setting("statistics_targets") if targets else "model"
        raise UserError(f"{subject}: {error}") from error


def _missing_derivative(model: ImageModel, loss_of: Callable[[Tensor], Tensor]) -> str | None:
    """Why ``loss_of(images)`` gives the images no gradient, if so. Any other error is raised."""
    images = white_noise(2, model.input_size)
    images = images.to(model.mean).requires_grad_()
    with error_context("the model's backward pass fails"), torch.enable_grad():
        try:
            loss = loss_of(images)
            if not loss.requires_grad:
                return "it is detached from the images"
            torch.autograd.grad(loss, images, allow_unused=True)
        except RuntimeError as error:
            if not _NO_DERIVATIVE.search(str(error)):
                raise
            first_line = str(error).partition("\n")[0]
            return first_line.partition(". ")[0].rstrip(".")
    return None


@dataclass(frozen=True)
class Guidance:
    """What steers the synthesis of one frozen ``model``. ``targets`` replace running statistics."""

    model: ImageModel
    targets: Targets = field(default_factory=dict)
    prior: ImageModel | None = None
    terms: Mapping[str, tuple[float, Term]] = field(default_factory=dict)

    @cached_property
    def no_output_gradient(self) -> str | None:
        """Why the model's output cannot steer the images, if it cannot."""
        model = self.model
        return model.no_gradient or _missing_derivative(model, lambda x: all_values(model(x)).sum())

    @cached_property
    def has_statistics(self) -> bool:
        """Whether the model has statistics to match, and they give the images a gradient."""
        model = self.model
        if model.no_gradient or not (self.targets or has_usable_statistics(model.network)):
            return False
        if self.no_output_gradient is None:
            return True
        with closing(FeatureStatistics(model.network, targets=self.targets, sync=False)) as stats:

            def divergence(images: Tensor) -> Tensor:
                with stats:
                    model(images)
                return stats.loss()

            return _missing_derivative(model, divergence) is None

    @property
    def has_classes(self) -> bool:
        return self.model.kind.has_classes and self.no_output_gradient is None

    @property
    def basis(self) -> Basis | None:
        """What chiefly shapes the images. With none, they can only be drawn."""
        if self.has_statistics:
            return "statistics"
        if self.no_output_gradient is not None:
            return None
        if self.prior is not None:
            return "prior"
        return "classes" if self.has_classes or self.terms else None

    def of_model_alone(self) -> "Guidance":
        """Without the prior and the user's terms."""
        return Guidance(self.model, self.targets) if self.prior or self.terms else self

    def described(self, is_drawn: bool = False) -> str:
        """What shapes the images, in words for the summary."""
        parts = []
        if self.has_statistics:
            parts.append("the model's statistics")
        elif self.has_classes:
            parts.append("the model's classes")
        if self.prior is not None:
            parts.append(f"the statistics of the prior {self.prior.name}")
        basis, drawings = " and ".join(parts), "drawn shapes and strokes"
        if not is_drawn:
            return basis
        return f"{drawings}, refined on {basis}" if basis else drawings

    def guided_model(self) -> ImageModel:
        """The model, with the prior that it needs in order to have statistics to match."""
        prior: nn.Module
        if self.prior is not None:
            prior = AnySize(self.prior, self.prior.input_size[1:])
        elif self.has_statistics:
            return self.model
        else:
            prior = PixelStatistics(self.model.input_size).to(self.model.mean).eval()
        return GuidedModel(self.model, prior, measures_network=self.has_statistics)

"""What steers synthesis beside the model's classes: statistics, a prior, a student, own terms."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from deepinv.errors import UserError, setting
from deepinv.evaluation.image_evaluator import try_layers
from deepinv.execution.rng import RngKey
from deepinv.images.noise import pink_noise
from deepinv.models.checks import has_usable_statistics
from deepinv.models.image_model import ImageModel
from deepinv.modules.outputs import Output
from deepinv.options import Settings
from deepinv.statistics.recorder import FeatureStatistics
from deepinv.statistics.targets import Statistics, Targets, read_targets
from deepinv.synthesis.loss_terms import Term
from deepinv.synthesis.teacher import AnySize
from deepinv.torch_internals import child_table, replace_tables


def check_targets(model: ImageModel, targets: Targets) -> None:
    """Refuse targets that do not fit ``model``, and statistics that cannot be read."""
    try:
        if targets or has_usable_statistics(model.network):
            FeatureStatistics(model.network, targets=targets)
        if (recorded := Statistics.of(targets)).at:
            try_layers(model, bool(recorded.classes), layers=list(targets), targets=targets)
    except ValueError as error:
        subject = setting("statistics_targets") if targets else "model"
        raise UserError(f"{subject}: {error}") from error


class PixelStatistics(nn.Module):
    """The prior of a model that has no statistics: the contrast of brightness and of colour.

    Its layers hold moments of the pixels, and of their steps at two coarser scales. They are those
    of 1/f noise, made smoother and more colourful, as photographs are.
    """

    def __init__(self, size: tuple[int, int, int]) -> None:
        super().__init__()
        self.levels = nn.ModuleList()
        for x in self._features(pink_noise(size, RngKey(0), slice(0, 32), variety=1)):
            self.levels.append(layer := nn.BatchNorm2d(x.shape[1], affine=False))
            layer.running_var, layer.running_mean = torch.var_mean(x, (0, 2, 3))
            if len(self.levels) > 1:
                layer.running_var *= 0.4
            else:
                layer.running_var[1:] *= 2

    def _features(self, images: Tensor) -> list[Tensor]:
        brightness = images.mean(1, keepdim=True)
        x = torch.cat((brightness, images - brightness), 1) if images.shape[1] > 1 else images
        features = [F.avg_pool2d(x, 2, ceil_mode=True)]
        for _ in range(2):
            x = F.avg_pool2d(x, 2, ceil_mode=True)
            features.append(torch.cat([x - x.roll(1, axis) for axis in (2, 3)], 1))
        return features

    def forward(self, images: Tensor) -> None:
        for layer, x in zip(self.levels, self._features(images), strict=True):
            layer(x)


class GuidedModel(ImageModel):
    """A model that shows its images to a ``prior`` too, whose statistics count with its own."""

    def __init__(self, model: ImageModel, prior: nn.Module, *, measures_network: bool) -> None:
        vars(self).update(vars(model))
        self._measures_network = measures_network
        replace_tables(self, modules={**child_table(model), "prior": prior})

    def measured(self) -> nn.Module:
        layers = nn.Module()
        children = child_table(self.network) if self._measures_network else {}
        replace_tables(layers, modules={**children, "prior": self.prior})
        return layers

    def forward(self, images: Tensor) -> Output:
        self.get_submodule("prior")(images)
        return super().forward(images)


@dataclass(frozen=True)
class Guidance:
    """What steers one synthesis.

    ``targets`` replace running statistics, and the disagreement term needs the ``student``.
    """

    targets: Targets = field(default_factory=dict)
    prior: ImageModel | None = None
    student: ImageModel | None = None
    terms: Mapping[str, tuple[float, Term]] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        networks: Mapping[str, ImageModel],
        plan: Settings,
        targets: Targets | None,
        terms: Mapping[str, tuple[float, Term]] | None,
    ) -> "Guidance":
        """``targets`` and ``terms`` are the caller's own. A student in training is left out."""
        is_read = plan.task.name not in ("ntk", "pretrain")
        targets = targets or read_targets(plan.statistics.targets if is_read else None)
        check_targets(networks["model"], targets)
        student = None if plan.task.name == "distill" else networks.get("student")
        return cls(targets, networks.get("prior"), student, terms or {})

    def basis(self, model: ImageModel) -> str | None:
        """What chiefly shapes the images: ``statistics``, ``prior`` or ``classes``."""
        if model.no_gradient:
            return None
        if self.targets or has_usable_statistics(model.network):
            return "statistics"
        if self.prior is not None:
            return "prior"
        return "classes" if model.kind.has_classes or self.terms else None

    def source(self, model: ImageModel) -> str:
        """The same in words, for the summary. With no basis, the images are drawn."""
        own = "the model's classes" if model.kind.has_classes else None
        own = "the model's statistics" if self.basis(model) == "statistics" else own
        borrowed = None if self.prior is None else f"the statistics of the prior {self.prior.name}"
        return " and ".join(filter(None, (own, borrowed)))

    def guided(self, model: ImageModel) -> ImageModel:
        """``model``, with the prior that it needs in order to have statistics to match."""
        is_measured = self.basis(model) == "statistics"
        if self.prior is not None:
            prior: nn.Module = AnySize(self.prior, self.prior.input_size[1:])
        elif is_measured:
            return model
        else:
            prior = PixelStatistics(model.input_size).to(model.mean).eval()
        return GuidedModel(model, prior, measures_network=is_measured)

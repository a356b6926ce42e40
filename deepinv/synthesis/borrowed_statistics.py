"""Statistics for a model to match beside its own, or in their place."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from deepinv.execution.rng import RngKey
from deepinv.images.noise import pink_noise
from deepinv.models.image_model import ImageModel
from deepinv.modules.outputs import Output
from deepinv.torch_internals import child_table, replace_tables

# The variances of photographs, as multiples of those of 1/f noise.
_COLOUR_VARIANCE = 2.0
_DIFFERENCE_VARIANCE = 0.4


def _pixel_features(images: Tensor) -> list[Tensor]:
    """Brightness and colour, and then the differences of neighbours at two coarser scales."""
    x = images
    if images.shape[1] > 1:
        brightness = images.mean(1, keepdim=True)
        x = torch.cat((brightness, images - brightness), 1)
    features = [F.avg_pool2d(x, 2, ceil_mode=True)]
    for _ in range(2):
        x = F.avg_pool2d(x, 2, ceil_mode=True)
        features.append(torch.cat([x - x.roll(1, axis) for axis in (2, 3)], 1))
    return features


class PixelStatistics(nn.Module):
    """The prior of a model that has no statistics: the contrast of brightness and of colour.

    Its layers hold the moments of 1/f noise, made smoother and more colourful, as photographs are.
    """

    def __init__(self, size: tuple[int, int, int]) -> None:
        super().__init__()
        self.levels = nn.ModuleList()
        noise = pink_noise(size, RngKey(0), slice(0, 32), variety=1)
        for level, features in enumerate(_pixel_features(noise)):
            variance, mean = torch.var_mean(features, (0, 2, 3))
            if level == 0:
                variance[1:] *= _COLOUR_VARIANCE
            else:
                variance *= _DIFFERENCE_VARIANCE
            layer = nn.BatchNorm2d(len(mean), affine=False)
            layer.running_mean, layer.running_var = mean, variance
            self.levels.append(layer)

    def forward(self, images: Tensor) -> None:
        for layer, features in zip(self.levels, _pixel_features(images), strict=True):
            layer(features)


class GuidedModel(ImageModel):
    """A model that shows its images to a ``prior`` too, whose statistics count with its own."""

    def __init__(self, model: ImageModel, prior: nn.Module, *, measures_network: bool) -> None:
        vars(self).update(vars(model))  # a shallow copy, in place of the constructor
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

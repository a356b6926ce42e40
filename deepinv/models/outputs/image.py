"""Models that return a picture, such as denoisers and upscalers."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from deepinv.errors import UserError
from deepinv.models.outputs.head import last_activation
from deepinv.models.outputs.kind import OutputKind, Shown
from deepinv.models.outputs.structure import main_tensor, rows
from deepinv.modules.channels import upcast

# Black and white in the usual ranges. The last is that of ImageNet's normalisation.
_RANGES = ((0.0, 1.0), (-1.0, 1.0), (0.0, 255.0), (-2.0, 2.4))


def _as_pixels(output: Tensor, images: Tensor) -> Tensor:
    """With the channels first, wherever the model has them."""
    is_last = output.shape[3] == images.shape[1] != output.shape[1]
    return upcast(output.detach().movedim(3, 1) if is_last else output.detach())


class Picture(OutputKind):
    """Fidelity is the peak signal-to-noise ratio (PSNR) against the original's picture, in dB."""

    name = "image"
    passing_fidelity = 38.0
    precedence = 4
    is_spatial = True
    measure = "the PSNR against the original's picture, in dB"
    onnx_name = "image"
    black = 0.0
    white = 1.0
    axis = 1

    @classmethod
    def recognises(cls, output: Any, images: Tensor) -> bool:
        """An output that looks like the input, and is not merely a mask of its bright parts."""
        x = main_tensor(output)
        if x is None or x.ndim != 4 or not x.is_floating_point():
            return False
        pixels = _as_pixels(x, images)
        if pixels.shape[1] != images.shape[1] or pixels.shape[2] < images.shape[2]:
            return False
        pair = [F.adaptive_avg_pool2d(y.mean(1), 8).flatten() for y in (pixels, upcast(images))]
        if last_activation(x) and (pair[0] - pair[1]).abs().mean() > 0.15:
            return False
        return bool(torch.stack(pair).corrcoef()[0, 1] > 0.8)

    def adapt(self, output: Tensor, images: Tensor) -> None:
        if output.ndim != 4:
            raise UserError(f"its output has shape {tuple(output.shape)}, which is no picture")
        self.axis = 1 if _as_pixels(output, images).shape == output.shape else 3
        gain = max(float(output.detach().std() / images.std()), 1e-6)
        self.black, self.white = min(_RANGES, key=lambda r: abs(math.log((r[1] - r[0]) / gain)))

    def agreement(self, output: Tensor, reference: Tensor) -> Tensor:
        errors = (rows(output) - rows(reference)).square().mean(1) / (self.white - self.black) ** 2
        return torch.stack((errors.nan_to_num(1), torch.ones_like(errors)), 1)

    def fidelity(self, counts: Tensor) -> Tensor:
        return (-10 * (counts[..., 0] / counts[..., 1]).log10()).clamp(0, 100)

    def scaled(self, fidelity: float, factor: float) -> float:
        return min(100.0, max(0.0, fidelity - 20 * math.log10(factor)))

    def shown(self, output: Tensor) -> Shown:
        pixels = upcast(output).movedim(self.axis - 1, 0)
        return Shown(pixels=(pixels - self.black) / (self.white - self.black))

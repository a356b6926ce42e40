"""Fill a candidate's inputs from images, or refuse inputs that are not the original's."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from deepinv.errors import UserError
from deepinv.models.candidates.runtime import Input, Runtime
from deepinv.models.image_model import ImageModel
from deepinv.models.litert.runtime import Feeding
from deepinv.models.onnx.network import OnnxNetwork, fits_integers


def is_original_nhwc(original: ImageModel) -> bool:
    return isinstance(original.network, OnnxNetwork) and original.network.is_nhwc


def _takes(port: Input, size: Sequence[int]) -> bool:
    """Whether it takes a batch of images of that ``size``."""
    if len(port.shape) != 4:
        return False
    return all(taken in (0, given) for taken, given in zip(port.shape[1:], size, strict=True))


def _cast(x: Tensor, port: Input) -> Tensor:
    if port.dtype.kind in "iu" and x.is_floating_point():
        limits = np.iinfo(port.dtype)
        x = x.round().clamp(limits.min, limits.max)
    return x.to(getattr(torch, port.dtype.name)).contiguous()


class Inputs:
    """Turns RGB images in [0, 1], NCHW, into the inputs of a ``runtime``.

    Attributes:
        batch: How many images it is given at once. That is one, as on a device, unless the file
            asks for more.
        is_nhwc: Whether it takes their channels last.
    """

    def __init__(self, runtime: Runtime, original: ImageModel, feeding: Feeding) -> None:
        self._original = original
        self._feeding = feeding
        channels, height, width = original.input_size
        nchw, nhwc = (channels, height, width), (height, width, channels)
        network = original.network
        feed = network.whole_runtime.feed if isinstance(network, OnnxNetwork) else None
        other_names = list(feed.others) if feed and runtime.takes_other_inputs else []

        ports = {port.name: port for port in runtime.inputs}
        unfilled = [port for name, port in ports.items() if name not in other_names]
        has_same_inputs = len(unfilled) == 1 and ports.keys() >= set(other_names)
        if not has_same_inputs or not (_takes(unfilled[0], nchw) or _takes(unfilled[0], nhwc)):
            size = list(nhwc if is_original_nhwc(original) else nchw)
            taken = " and ".join(map(str, runtime.inputs)) or "nothing"
            expected = " and ".join([f"images of size {size}", *other_names])
            raise UserError(
                f"its inputs are not the original's. It takes {taken}, and the original {expected}"
            )
        self.images = unfilled[0]
        self.batch = self.images.shape[0] or 1
        self.is_nhwc = _takes(self.images, nhwc)
        if self.is_nhwc and _takes(self.images, nchw):  # its axes are free
            self.is_nhwc = feeding == "as_original" and is_original_nhwc(original)
        values = feed.other_values(self.batch) if feed else {}
        self._others = {
            name: _cast(torch.from_numpy(values[name]), ports[name]) for name in other_names
        }
        if self.images.dtype.kind in "iu":
            self._check_integers()

    def _values(self, images: Tensor) -> Tensor:
        if self._feeding == "rgb_0_to_1":
            return images
        return self._original.normalise(images.to(self._original.mean))

    def _check_integers(self) -> None:
        black_and_white = torch.arange(2.0).view(2, 1, 1, 1)
        values = self._values(black_and_white.expand(2, self._original.input_size[0], 1, 1))
        low, high = map(float, values.aminmax())
        if not fits_integers(low, high, self.images.dtype):
            raise UserError(
                f"it takes {self.images.dtype} with no scale, and the original takes floats from "
                f"{low:.3g} to {high:.3g}. Give a function that converts them and runs the file"
            )

    def __call__(self, images: Tensor) -> dict[str, Tensor]:
        """All inputs, for one batch of ``images``."""
        x = self._values(images)
        if self.is_nhwc:
            x = x.permute(0, 2, 3, 1)
        return {self.images.name: _cast(x, self.images), **self._others}

    def of_one(self, image: Tensor) -> dict[str, Tensor]:
        """All inputs, for a batch that is filled with one ``image``."""
        return self(image.expand(self.batch, *image.shape))

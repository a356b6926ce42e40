"""The mean and spread of a network's training inputs, from the moments of its first BatchNorm.

Whatever comes before that layer is only run, and must be affine. The layer's running mean is then
linear in the inputs' mean, which least squares solves for. Its running variance is a sum over the
textures that the inputs are made of, whose weights add up to the inputs' variance.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from deepinv.models.input_range.inside import Inside, Stem

# The height and width of the cells of each texture: from white noise to blocks, and stripes.
_CELLS = ((1, 1), (2, 2), (4, 4), (12, 12), (math.inf, 2), (2, math.inf))
_TEXTURE_PIXELS = 2**15  # of all images of one texture
_AMPLITUDE = 0.2  # of a trial input, as a share of the range. Twice that still lies inside it
_NONLINEAR_SHARE = 0.02  # of the stem's response. A file in float16 rounds by a tenth of that
_DEAD_FILTER = 1e-4  # its running variance, as a share of the largest
_BARELY_MOVED = (0.5, 2.0)  # running variances that are still this near their initial 1
_WORST_MEAN_MISFIT = 0.15  # in running deviations. Trained models have at most 0.08
_LEAST_MEAN_MISFIT = 0.02  # the error that is assumed even where few filters fit exactly
_WORST_VARIANCE_MISFIT = 0.5  # a median of logarithms. Trained models have at most 0.25
_PENALTY = 0.02  # on the variance, against the mean misfit. It lowers a known spread by about 5%
_ITERATIONS = 300


class Remembered(NamedTuple):
    """A network's training inputs, in its own units and order of channels.

    Attributes:
        mean, mean_error: For each channel. The error is huge if the filters cannot tell the mean.
        spread: The standard deviation of the values in a channel.
        least_spread: The smallest that fits about as well. It is much smaller if there are few
            filters, or if the running variances may not have converged.
    """

    mean: Tensor
    mean_error: Tensor
    spread: float
    least_spread: float


class NoClosedForm(Exception):
    """The network has no BatchNorm, or the first one gets no affine map of the image."""


def _by_channel(maps: Tensor) -> Tensor:
    return maps.transpose(0, 1).flatten(1)


def _textures(size: Sequence[int]) -> Iterator[Tensor]:
    """Batches of random cells of -1 and 1, first grey and then with independent channels."""
    channels, height, width = size
    count = math.ceil(_TEXTURE_PIXELS / max(height * width, 1024))
    generator = torch.Generator().manual_seed(0)
    for depth in sorted({1, channels}):
        for cell_height, cell_width in _CELLS:
            rows = (torch.arange(height) / cell_height).long()
            columns = (torch.arange(width) / cell_width).long()
            shape = (count, depth, int(rows[-1]) + 1, int(columns[-1]) + 1)
            signs = 2 * torch.randint(2, shape, generator=generator) - 1
            yield signs[:, :, rows][..., columns].float()


class _Responses:
    """What a stem makes of trial inputs between ``low`` and ``high``, for each of its filters."""

    def __init__(self, stem: Stem, size: Sequence[int], low: Tensor, high: Tensor) -> None:
        self._stem, self._size = stem, size
        self._centre = (low + high) / 2
        self._step = _AMPLITUDE * float((high - low).min())
        self._at_centre = self.to_flat(self._centre)

    def to_flat(self, values: Tensor) -> Tensor:
        """The maps for an image with one of ``values`` all over each channel."""
        return self._stem.run(values.float().view(1, -1, 1, 1).repeat(1, 1, *self._size[1:]))

    def _change(self, pattern: Tensor, steps: float = 1) -> Tensor:
        """The change of the maps, for each unit of ``pattern`` that is added to a grey image."""
        distance = steps * self._step
        x = self._centre.view(-1, 1, 1) + distance * pattern.expand(-1, *self._size)
        maps = self._stem.run(x)
        if len(self._at_centre) not in (1, len(maps)):  # the network makes several of each image
            raise NoClosedForm
        return _by_channel(maps - self._at_centre) / distance

    def is_affine(self) -> bool:
        noise = next(_textures(self._size))
        near, far = self._change(noise), self._change(noise, steps=-2)
        is_linear = (far - near).norm() <= _NONLINEAR_SHARE * near.norm()
        return self._at_centre.ndim > 2 and bool(is_linear)

    def mean_map(self) -> tuple[Tensor, Tensor]:
        """The matrix and the offset that give the filters' means from the channels' means."""
        units = torch.eye(self._size[0]).view(-1, 1, self._size[0], 1, 1)
        gains = torch.stack([self._change(unit).mean(1) for unit in units], 1).cpu().double()
        at_centre = _by_channel(self._at_centre).mean(1).cpu().double()
        return gains, at_centre - gains @ self._centre.double()

    def variances(self, gains: Tensor) -> Tensor:
        """A column for each texture. The last two are flat images, in grey and in colour."""
        columns = [self._change(x).square().mean(1).cpu().double() for x in _textures(self._size)]
        return torch.stack([*columns, gains.sum(1).square(), gains.square().sum(1)], 1)


def _mixture(shares: Tensor, fixed: Tensor, penalty: Tensor, upper: Tensor) -> Tensor:
    """Weights from 0 to ``upper``, for which ``shares @ weights + fixed`` is near 1 in each row.

    These are the multiplicative updates for the Itakura-Saito divergence, which compares
    variances by their ratio (Fevotte and Idier 2011, arXiv 1010.1763).
    """
    weights = (1 / shares.sum(1).mean()).repeat(shares.shape[1]).minimum(upper)
    for _ in range(_ITERATIONS):
        fitted = (shares @ weights + fixed)[:, None]
        rise, fall = (shares / fitted**2).mean(0), (shares / fitted).mean(0) + penalty
        weights = (weights * (rise / fall).nan_to_num(0).sqrt()).minimum(upper)
    return weights


def _least_variance(
    shares: Tensor, fixed: Tensor, var: Tensor, usual: float, initial_share: float
) -> tuple[float, float]:
    """The inputs' smallest variance, and the share of the initial 1 that goes with it."""
    textures = shares.shape[1]
    with_initial = torch.cat((shares, 1 / var[:, None]), 1)
    penalty = shares.new_tensor([_PENALTY / usual] * textures + [0])
    upper = shares.new_tensor([math.inf] * textures + [initial_share])
    weights = _mixture(with_initial, fixed, penalty, upper)
    return float(weights[:-1].sum()), float(weights[-1])


def remembered_inputs(
    inside: Inside, size: Sequence[int], low: Tensor, high: Tensor
) -> Remembered | None:
    """``None`` if no images explain the running moments, as after too short a training.

    The stem is tried on inputs from ``low`` to ``high``, which have a value for each channel.
    """
    stem = inside.stem(high.view(-1, 1, 1).expand(1, *size))
    if stem is None:
        raise NoClosedForm
    responses = _Responses(stem, size, low, high)
    if not responses.is_affine():
        raise NoClosedForm
    initial_share = min(1.0, stem.initial_share)
    lowest, highest = _BARELY_MOVED
    if initial_share >= lowest and stem.var.max() <= highest:
        return None
    gains, offset = responses.mean_map()
    variances = responses.variances(gains)
    is_live = (stem.var > _DEAD_FILTER * stem.var.max()) & (variances[:, 0] > 0)
    if not is_live.any():
        return None
    var = stem.var[is_live].double()

    # The means, in running deviations. The ridge only keeps too few filters from dividing by zero.
    matrix = gains[is_live] / var.sqrt()[:, None]
    target = (stem.mean - offset)[is_live] / var.sqrt()
    gram = matrix.T @ matrix
    ridge = 1e-9 * (gram.trace() + 1 / (high - low).min() ** 2)
    covariance = torch.linalg.inv(gram + ridge * torch.eye(size[0]))
    mean = covariance @ matrix.T @ target
    misfit = float((matrix @ mean - target).norm()) / math.sqrt(max(1, len(var) - size[0]))
    if not misfit <= _WORST_MEAN_MISFIT * math.sqrt(1 + target.square().mean()):
        return None

    # The variances, as shares of the running ones. Padding makes even a flat image vary.
    shares = variances[is_live] / var[:, None]
    padding = _by_channel(responses.to_flat(mean)).var(1, correction=0).cpu()[is_live] / var
    weights = _mixture(shares, padding, torch.zeros(()), torch.tensor(math.inf))
    if not (shares @ weights + padding).log().abs().median() <= _WORST_VARIANCE_MISFIT:
        return None
    variance = max(float(weights.sum()), 1e-30)
    least, initial = _least_variance(shares, padding, var, variance, initial_share)

    # A running mean that has not converged lacks that share of the stem's offset.
    lag = initial * covariance @ matrix.T @ (offset[is_live] / var.sqrt())
    error = 2 * max(misfit, _LEAST_MEAN_MISFIT) * covariance.diag().sqrt() + lag.abs()
    return Remembered(mean, error, math.sqrt(variance), math.sqrt(min(least, variance)))

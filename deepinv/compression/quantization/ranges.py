"""Observe activations, and choose their grids: a step for each channel, and one zero point."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from deepinv.compression.quantization.graph import Array, Arrays, Graph
from deepinv.compression.quantization.placement import Interval, Site
from deepinv.compression.quantization.probe import Probe
from deepinv.distributed.collectives import all_gather_objects
from deepinv.distributed.group import Group

MAX_SPREAD = 64  # the largest ratio between two channels' steps
_HEADROOM = 1.75  # a factor on a channel's range: photographs reach further than calibration images
_VALUES_PER_EXTREME = 64  # how many values an image's extreme in a channel is taken to stand for
TOP_CODE = 255
_MIDDLE_CODE = 128
_NO_RANGE = 1e-20  # a tensor with a narrower range is taken as all zeros


class Observed(NamedTuple):
    """What the calibration images showed of one tensor."""

    low: Tensor  # (images, channels)
    high: Tensor  # (images, channels)
    variance: Tensor  # (channels,)
    positions: int  # the number of values that one image gives one channel
    shape: tuple[int, ...]  # in which one number for each channel broadcasts to the tensor
    divisors: Tensor | None = None  # by which the channels were divided since, and so their bounds

    def max_magnitude(self, bounds: Interval = (-math.inf, math.inf)) -> Tensor:
        """Each channel's largest magnitude within the ``bounds``."""
        return torch.maximum(-self.low.clamp(*bounds), self.high.clamp(*bounds)).amax(0)

    def divided_by(self, factors: Tensor) -> "Observed":
        return self._replace(
            low=self.low / factors,
            high=self.high / factors,
            variance=self.variance / factors**2,
            divisors=factors,
        )


class Grid(NamedTuple):
    """The values ``(code - zero) * scale * factors`` for codes from 0 to 255."""

    scale: float
    zero: int
    factors: Tensor | None = None  # for each channel of an equalised grid, in ``Observed.shape``


_GRID_FOR_ZEROS = Grid(scale=1 / TOP_CODE, zero=_MIDDLE_CODE)


class _Summary(NamedTuple):
    """One batch of one tensor. ``positions`` and ``shape`` are as in ``Observed``."""

    statistics: Tensor  # the minimum, maximum, mean and mean square, each as (images, channels)
    positions: int
    shape: tuple[int, ...]


def _summarize(array: Array, axis: int, images: int) -> _Summary:
    x = torch.from_numpy(array)
    if axis == 1:
        shape = (-1,) + (1,) * (x.ndim - 2)
        x = x.flatten(2)
    else:
        shape = (-1,)
        channels = x.shape[-1]
        # A linear layer's rows need not be the same number for each image.
        x = x.reshape(math.gcd(x.numel() // channels, images), -1, channels).mT
    positions = x.shape[-1]  # x is now (images, channels, positions)
    mean_square = torch.linalg.vector_norm(x, dim=-1).square() / positions
    statistics = torch.stack((x.amin(-1), x.amax(-1), x.mean(-1), mean_square))
    return _Summary(statistics, positions, shape)


def observe(
    graph: Graph, sites: Mapping[str, Site], batches: Iterable[Arrays], group: Group
) -> dict[str, Observed]:
    """Observe the ``sites`` on the ``batches`` of all ranks. Every rank must call this."""
    probe = Probe(graph, list(sites))

    def summarize(batch: Arrays) -> dict[str, _Summary]:
        images = len(batch[graph.image_input])
        return {name: _summarize(x, sites[name].axis, images) for name, x in probe(batch).items()}

    by_rank = all_gather_objects([summarize(batch) for batch in batches], group)
    observed = {}
    for name in sites:
        summaries = [batch[name] for rank in by_rank for batch in rank]
        statistics = torch.cat([summary.statistics for summary in summaries], 1)
        low, high, mean, mean_square = statistics.double()
        variance = (mean_square.mean(0) - mean.mean(0).square()).clamp(min=0)
        observed[name] = Observed(low, high, variance, summaries[0].positions, summaries[0].shape)
    return observed


def _extents(observed: Observed, site: Site, headroom: float) -> tuple[Tensor, Tensor]:
    """How far the values go below and above zero within the bounds, each as (images, channels)."""
    # The fewer values an image gives, as after pooling, the further a new one may reach.
    headroom *= 1 + observed.positions**-0.5
    lowest, highest = site.bounds
    divisors = torch.ones(()) if observed.divisors is None else observed.divisors
    below = (observed.low * -headroom).minimum(-lowest / divisors).clamp(min=0)
    above = (observed.high * headroom).minimum(highest / divisors).clamp(min=0)
    return below, above


def _rounding_variance(step: Tensor) -> Tensor:
    """The variance of an error that is uniform over one ``step``."""
    return step.square() / 12


def _best_limit(extents: Tensor, width: float, positions: int) -> float:
    """Where to clip one side of a range of this ``width``, for the least squared error."""
    shrink_factors = torch.linspace(1, 0.2, steps=33, dtype=extents.dtype)
    limits = extents.max() * shrink_factors
    clipping = torch.stack([(extents - limit).clamp(min=0).square().mean() for limit in limits])
    steps = (width - extents.max() + limits) / TOP_CODE
    errors = _rounding_variance(steps) + clipping * _VALUES_PER_EXTREME / positions
    return float(limits[errors.argmin()])


def _grid_between(low: float, high: float) -> Grid:
    return Grid(scale=(high - low) / TOP_CODE, zero=round(TOP_CODE * -low / (high - low)))


def fixed_grids(sites: Mapping[str, Site]) -> dict[str, Grid]:
    """The grids of the sites that need no observing."""
    ranges = {name: site.fixed_range for name, site in sites.items()}
    return {name: _grid_between(*span) for name, span in ranges.items() if span is not None}


def plain_grid(observed: Observed, site: Site, is_symmetric: bool) -> Grid:
    """One step for all channels, with the range clipped to the least squared error."""
    below, above = _extents(observed, site, headroom=1)
    width = float(below.max() + above.max())
    if width < _NO_RANGE:
        return _GRID_FOR_ZEROS
    limit_below = _best_limit(below, width, observed.positions)
    limit_above = _best_limit(above, width, observed.positions)
    if is_symmetric:
        limit = max(limit_below, limit_above)
        return Grid(scale=limit / (TOP_CODE - _MIDDLE_CODE), zero=_MIDDLE_CODE)
    return _grid_between(-limit_below, limit_above)


def narrowed_grid(observed: Observed, site: Site, grid: Grid, share: float) -> Grid:
    """A plain grid that reaches only that ``share`` as far above zero as ``grid`` does."""
    below, _ = _extents(observed, site, headroom=1)
    above = (TOP_CODE - grid.zero) * grid.scale
    return _grid_between(-float(below.max()), share * above) if above else grid


def equalized_grid(observed: Observed, site: Site, is_symmetric: bool, strength: float) -> Grid:
    """A step for each channel that follows its range, raised to the power ``strength``.

    The channels share a zero point. It is the one that makes their steps finest on average.
    """
    below, above = _extents(observed, site, _HEADROOM)
    below, above = below.amax(0), above.amax(0)
    widest = (below + above).max()
    if widest < _NO_RANGE:
        return _GRID_FOR_ZEROS
    zeros = [_MIDDLE_CODE] if is_symmetric else range(TOP_CODE + 1)
    codes_below = torch.tensor(zeros, dtype=torch.float64)[:, None]
    codes_above = TOP_CODE - codes_below
    # The steps have a row for each zero point, and a column for each channel.
    steps = torch.maximum(below / codes_below.clamp(min=1e-9), above / codes_above.clamp(min=1e-9))
    steps = steps.clamp(min=widest / TOP_CODE / MAX_SPREAD)
    largest = steps.amax(1, keepdim=True)
    steps = largest * (steps / largest) ** strength
    best = int(steps.log().mean(1).argmin())
    factors = (steps[best] / largest[best]).float().reshape(observed.shape)
    return Grid(scale=float(largest[best]), zero=zeros[best], factors=factors)


def noise_share(observed: Observed, grid: Grid) -> float:
    """The share of rounding noise in a channel's variance, on average over those that vary."""
    factors = torch.tensor(1.0) if grid.factors is None else grid.factors.ravel()
    noise = _rounding_variance(grid.scale * factors)
    shares = noise / (noise + observed.variance)
    varies = observed.variance > 0
    return float(shares[varies].sum() / varies.sum().clamp(min=1))

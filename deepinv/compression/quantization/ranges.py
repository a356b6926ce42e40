"""Observe activations, and choose their grids: a step for each channel, and one zero point."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from deepinv.compression.quantization.graph import Array, Graph, Probe, Values
from deepinv.compression.quantization.placement import Site
from deepinv.distributed.collectives import all_gather_objects
from deepinv.distributed.group import Group

HEADROOM = 1.75  # photographs reach further in a channel than a few calibration images do
SPREAD = 64  # the largest ratio between two channels' steps
TAIL = 64  # the values that an image's extreme in a channel stands for


class Observed(NamedTuple):
    """Each channel's extremes in each image, its variance, and its count of values per image.

    ``shape`` is that in which one number for each channel broadcasts to the tensor.
    """

    low: Tensor
    high: Tensor
    variance: Tensor
    positions: int
    shape: tuple[int, ...]


class Grid(NamedTuple):
    """The values ``(code - zero) * scale * factors`` for codes from 0 to 255."""

    scale: float
    zero: int
    factors: Tensor | None = None


def _summary(value: Array, axis: int, images: int) -> tuple[Tensor, int, tuple[int, ...]]:
    x, shape = torch.from_numpy(value), (-1, *[1] * (value.ndim - 2 if axis == 1 else 0))
    if axis == 1:
        x = x.flatten(2)
    else:
        x = x.reshape(np.gcd(x.numel() // x.shape[-1], images), -1, x.shape[-1]).mT
    moments = x.mean(-1), torch.linalg.vector_norm(x, dim=-1).square() / x.shape[-1]
    return torch.stack((x.amin(-1), x.amax(-1), *moments)), x.shape[-1], shape


def observe(
    graph: Graph, sites: Mapping[str, Site], batches: Iterable[Values], group: Group
) -> dict[str, Observed]:
    """Over all ranks' ``batches``. Every rank must call this."""
    probe = Probe(graph, list(sites))
    summaries = [
        {k: _summary(x, sites[k].axis, len(batch[graph.input])) for k, x in probe(batch).items()}
        for batch in batches
    ]
    summaries = [one for part in all_gather_objects(summaries, group) for one in part]
    observed = {}
    for name in sites:
        low, high, mean, square = torch.cat([one[name][0] for one in summaries], 1).double()
        variance = (square.mean(0) - mean.mean(0).square()).clamp(min=0)
        observed[name] = Observed(low, high, variance, *summaries[0][name][1:])
    return observed


def _extents(seen: Observed, site: Site, headroom: float) -> tuple[Tensor, Tensor]:
    """How far below and above zero each channel goes in each image."""
    below, above = (seen.low * -headroom).clamp(min=0), (seen.high * headroom).clamp(min=0)
    return below.clamp(max=max(-site.bounds[0], 0)), above.clamp(max=max(site.bounds[1], 0))


def _scarcity(seen: Observed) -> float:
    """The fewer values an image gives, as after pooling, the further a new one may reach."""
    return 1 + seen.positions**-0.5


def _steps(below: Tensor, above: Tensor, zero: Tensor) -> Tensor:
    return torch.maximum(below / zero.clamp(min=1e-9), above / (255 - zero).clamp(min=1e-9))


def plain_grid(seen: Observed, site: Site, is_symmetric: bool) -> Grid:
    """One step for all channels, with the range clipped to the least squared error."""
    sides = _extents(seen, site, _scarcity(seen))
    width = float(sides[0].max() + sides[1].max())
    if width < 1e-20:
        return Grid(1 / 255, 128)
    ends = []
    for side in sides:
        limits = side.max() * torch.linspace(1, 0.2, 33, dtype=side.dtype)
        clipping = torch.stack([(side - one).clamp(min=0).square().mean() for one in limits])
        rounding = ((width - side.max() + limits) / 255).square() / 12
        ends.append(limits[(rounding + clipping * TAIL / seen.positions).argmin()])
    below, above = map(float, ends)
    if is_symmetric:
        return Grid(max(below, above) / 127, 128)
    return Grid((below + above) / 255, round(255 * below / (below + above)))


def equalized_grid(seen: Observed, site: Site, is_symmetric: bool, strength: float) -> Grid:
    """A step for each channel that follows its range, raised to the power ``strength``."""
    below, above = (side.amax(0) for side in _extents(seen, site, HEADROOM * _scarcity(seen)))
    if (below + above).max() < 1e-20:
        return Grid(1 / 255, 128)
    zeros = torch.tensor([128.0]) if is_symmetric else torch.arange(256.0)
    steps = _steps(below, above, zeros[:, None].double())
    floor = (below + above).max() / 255 / SPREAD
    steps = steps.clamp(min=floor)
    largest = steps.amax(1, keepdim=True)
    steps = largest * (steps / largest) ** strength
    best = int(steps.log().mean(1).argmin())
    factors = (steps[best] / largest[best]).float().reshape(seen.shape)
    return Grid(float(largest[best]), int(zeros[best]), factors)


def noise(seen: Observed, grid: Grid) -> float:
    """The rounding noise of a channel as a share of its variance, on average."""
    steps = grid.scale * torch.as_tensor(1.0 if grid.factors is None else grid.factors.ravel())
    power = steps.square() / 12
    live = seen.variance > 0
    return float((power / (power + seen.variance))[live].sum() / live.sum().clamp(min=1))

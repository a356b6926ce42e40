"""The grids between which the search chooses for each activation."""

from collections.abc import Mapping
from typing import NamedTuple

from deepinv.compression.quantization.equalization import Equalizer
from deepinv.compression.quantization.graph import Graph, producer_of
from deepinv.compression.quantization.placement import GRID_KEEPERS, Site
from deepinv.compression.quantization.ranges import (
    Grid,
    Observed,
    equalized_grid,
    narrowed_grid,
    noise_share,
    plain_grid,
)
from deepinv.compression.quantization.targets.rules import Target

# A dense reader is a layer that mixes channels, so any that is not depthwise. With one, the
# activation and the reader's weights each take half of the spread between the channels.
_DENSE_STRENGTH = 0.5
_4_BIT_LINEAR_STRENGTH = 0.25  # 4-bit weights can take less of that spread than 8-bit activations
# A channel's own range is a guess where an image gives it few values, and real images may pass it.
_CLIPPING_RISK = 0.4
# A dense reader also gains less, since the channels with small ranges hardly affect its output.
_DENSE_CLIPPING_RISK = 1.6
_MIN_GAIN = 0.25  # the share of the plain grid's noise that equalisation must remove
# The shares of their ranges that gated maps may keep. EfficientNet-B0 does best near the last.
_NARROWED_SHARES = (0.6, 0.4)


class Candidates(NamedTuple):
    """The grids for the sites, by tensor name."""

    free: dict[str, Grid]  # for every site, the best grid that does not slow the file
    paid: list[tuple[str, Grid]]  # better ones that each cost a Mul, the most useful first


def _strength(site: Site, has_dense_reader: bool, weight_bits: int) -> float:
    """How far a channel's step follows its range, from 0 to 1."""
    if not has_dense_reader:
        return 1
    if weight_bits == 4 and site.axis == -1:
        return _4_BIT_LINEAR_STRENGTH
    return _DENSE_STRENGTH


def _clipping_risk(site: Site, observed: Observed, has_dense_reader: bool) -> float:
    """The noise that an equalised grid is expected to add by clipping real images."""
    is_tokens = site.axis == -1 and observed.positions > 1
    if is_tokens:  # LayerNorm keeps them in range
        return 0
    risk = _DENSE_CLIPPING_RISK if has_dense_reader else _CLIPPING_RISK
    return risk / observed.positions


def find_candidates(
    graph: Graph,
    sites: Mapping[str, Site],
    observations: Mapping[str, Observed],
    target: Target,
    weight_bits: int,
) -> Candidates:
    """A plain grid for each site, and an equalised one where that removes enough noise."""
    equalizer = Equalizer(graph, sites)
    tensors = graph.tensors()
    free: dict[str, Grid] = {}
    paid: dict[str, Grid] = {}
    usefulness: dict[str, float] = {}
    for name, site in sites.items():
        if name not in observations:  # its grid is fixed
            continue
        observed = observations[name]
        plain = plain_grid(observed, site, target.is_symmetric)
        free[name] = plain

        # A pool or a reshaping stays in integers only if its input and its output have one grid.
        pool = producer_of(tensors[name], *(GRID_KEEPERS if site.is_shared else ["MaxPool"]))
        if pool is not None:
            input_grid = free.get(pool.inputs[0].name)
            if input_grid is not None and input_grid.factors is None:
                free[name] = input_grid

        if not equalizer.can_equalize(name, site.axis):
            continue
        has_dense_reader = equalizer.has_dense_reader(name)
        strength = _strength(site, has_dense_reader, weight_bits)
        equalized = equalized_grid(observed, site, target.is_symmetric, strength)
        plain_noise = noise_share(observed, plain)
        risk = _clipping_risk(site, observed, has_dense_reader)
        gain = plain_noise - noise_share(observed, equalized) - risk
        if gain <= _MIN_GAIN * plain_noise:
            continue
        is_fused = target.fuses_factors and not site.is_shared
        if is_fused or equalizer.needs_no_mul(name, site.axis):
            free[name] = equalized
        elif not target.is_integer_only:  # whose Mul would read a tensor that is rounded already
            paid[name] = equalized
            # Large maps come early, and all later layers inherit their noise.
            usefulness[name] = gain * observed.positions**0.5
    most_useful_first = sorted(paid, key=lambda name: -usefulness[name])
    return Candidates(free, [(name, paid[name]) for name in most_useful_first])


def find_narrowings(
    sites: Mapping[str, Site], observations: Mapping[str, Observed], free: Mapping[str, Grid]
) -> list[dict[str, Grid]]:
    """Sets of narrower grids, to be tried in turn, for the gated maps that are not equalised.

    A few outliers set the ranges of such maps, and leave most of their channels only a few steps.
    """
    names = []
    for name, observed in observations.items():
        is_equalized = observed.divisors is not None or free[name].factors is not None
        if sites[name].is_gated and observed.positions > 1 and not is_equalized:
            names.append(name)
    if not names:
        return []
    return [
        {name: narrowed_grid(observations[name], sites[name], free[name], share) for name in names}
        for share in _NARROWED_SHARES
    ]

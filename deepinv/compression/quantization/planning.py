"""Decide which activations are equalised, and which stay in float."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from deepinv.callbacks.base import Progress
from deepinv.compression.quantization.calibration import Calibration
from deepinv.compression.quantization.equalization import Equalizer
from deepinv.compression.quantization.graph import Graph
from deepinv.compression.quantization.placement import Placer
from deepinv.compression.quantization.qdq import quantize_activations
from deepinv.compression.quantization.ranges import Grid, equalized_grid, noise, observe, plain_grid
from deepinv.compression.quantization.residual_streams import equalize_streams, stream_factors
from deepinv.compression.quantization.sensitivity import Damage, DamageMeter, Measure, worst_tensors
from deepinv.compression.quantization.targets import Target
from deepinv.errors import UserError

RANGE_VIEWS = {"plain": 64, "ranges": 64}
DENSE_STRENGTH = 0.5  # shares a channel's range between the activation and the weights
COARSE_LINEAR_STRENGTH = 0.25  # 4-bit weights have less room for it than 8-bit tokens
FLOAT_SHARE = 0.15  # of the layers, at most
SLIGHT_ERROR, GRAVE_ERROR = 0.02, 0.06  # relative to the outputs' spread
ROUNDS = 3


def _price(damage: Damage) -> float:
    """The share of the loss that a step towards a slower file must remove."""
    return 0.08 if damage.error > GRAVE_ERROR else 0.7


def _is_worth_it(trial: Damage, damage: Damage) -> bool:
    """Whether ``trial`` removes enough of ``damage`` to justify a slower file."""
    return trial.loss < (1 - _price(damage)) * damage.loss


class Plan(NamedTuple):
    """The factors of residual streams, the quantizers' grids, and the sites that were given up."""

    stream_factors: dict[str, Tensor]
    grids: dict[str, Grid]
    in_float: list[str]


class Planner:
    """Plans the activations of ``graph``. Every rank must make the same calls."""

    def __init__(
        self,
        graph: Graph,
        target: Target,
        weight_bits: int,
        calibration: Calibration,
        measure: Measure,
        progress: Progress,
    ) -> None:
        self._target, self._weight_bits, self._progress = target, weight_bits, progress
        self._placer = Placer(graph, target.fuses_outputs)
        self._placement = self._placer.place()
        sites = self._placement.sites
        starts = [
            (i, name) for name, count in RANGE_VIEWS.items() for i in calibration.starts(count)
        ]
        batches = (calibration.batch(*one) for one in progress("measuring ranges", starts))
        observed = observe(graph, sites, batches, calibration.world.group)
        for name, seen in observed.items():
            if not (seen.low.isfinite().all() and seen.high.isfinite().all()):
                raise UserError(f"the {sites[name].label} is not finite on the calibration images")
        self._streams, self._observed = stream_factors(graph, observed)
        self._graph = equalize_streams(graph, self._streams)
        self._meter = DamageMeter(graph, calibration, measure)
        self._free, self._paid = self._candidates()

    def _damage(self, grids: Mapping[str, Grid], in_float: Collection[str] = ()) -> Damage:
        placement = self._placer.place(in_float) if in_float else self._placement
        return self._meter(quantize_activations(self._graph, placement, grids, self._target)[1])

    def _candidates(self) -> tuple[dict[str, Grid], list[tuple[str, Grid]]]:
        """The grids that cost no time, and those that cost a Mul, the most useful first."""
        sites, is_symmetric = self._placement.sites, self._target.is_symmetric
        equalizer = Equalizer(self._graph, sites)
        free, paid = dict[str, Grid](), dict[str, Grid]()
        gains, producers = {}, self._graph.producers()
        for name, site in sites.items():
            seen = self._observed[name]
            free[name] = plain = plain_grid(seen, site, is_symmetric)
            node = producers.get(name)
            if node is not None and node.op_type == "MaxPool" and node.input[0] in free:
                source = free[node.input[0]]  # only on one grid does the pool stay in integers
                free[name] = source if source.factors is None else plain
            is_coarse = self._weight_bits == 4 and site.axis == -1
            dense = COARSE_LINEAR_STRENGTH if is_coarse else DENSE_STRENGTH
            strength = dense if equalizer.has_dense_reader(name, site.axis) else 1
            grid = equalized_grid(seen, site, is_symmetric, strength)
            gains[name] = noise(seen, plain) - noise(seen, grid)
            if gains[name] > noise(seen, plain) / 4 and equalizer.is_possible(name, site.axis):
                (free if equalizer.is_free(name, site.axis) else paid)[name] = grid
        return free, sorted(paid.items(), key=lambda item: -gains[item[0]])

    def _equalized(self, in_float: Collection[str] = ()) -> tuple[dict[str, Grid], Damage]:
        """The grids with the fewest multiplications that do about as well as any."""
        trials = []
        for count in sorted({0, *(len(self._paid) >> halvings for halvings in range(4))}):
            grids = self._free | dict(self._paid[:count])
            trials.append((grids, self._damage(grids, in_float)))
            if trials[-1][1].error <= SLIGHT_ERROR:
                break
        least = min(damage.loss for _, damage in trials)
        enough = (one for one in trials if least >= (1 - _price(one[1])) * one[1].loss)
        return next(enough, trials[-1])

    def _suspects(self, grids: dict[str, Grid], in_float: list[str], damage: Damage) -> list[str]:
        def loss(names: Sequence[str]) -> float:
            return self._damage({name: grids[name] for name in names}, in_float).loss

        names = list(self._placer.place(in_float).sites)
        return worst_tensors(names, loss, _price(damage) * damage.loss)

    def plan(self) -> Plan:
        """The worst tensors hide all other gains, so each choice is repeated without them."""
        (grids, damage), in_float = self._equalized(), list[str]()
        fewest = (1 - FLOAT_SHARE) * len(self._placer.layers)
        before = math.inf
        for _ in self._progress("searching for sensitive activations", range(ROUNDS)):
            if damage.error <= SLIGHT_ERROR or damage.loss >= 0.75 * before:
                continue
            before = damage.loss
            for name in self._suspects(grids, in_float, damage):
                if len(self._placer.place([*in_float, name]).layers) >= fewest:
                    trial = self._damage(grids, [*in_float, name])
                    if _is_worth_it(trial, damage):
                        damage, in_float = trial, [*in_float, name]
        if in_float and damage.error > SLIGHT_ERROR:
            revised, trial = self._equalized(in_float)
            if _is_worth_it(trial, damage):
                grids = revised
        return Plan(self._streams, grids, in_float)

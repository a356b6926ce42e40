"""Decide which activations are equalised, and which stay in float."""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from deepinv.compression.quantization.calibration import Calibration
from deepinv.compression.quantization.equalization import (
    Equalizer,
    equalize_streams,
    stream_factors,
)
from deepinv.compression.quantization.graph import Graph, Probe, Values
from deepinv.compression.quantization.placement import Placer
from deepinv.compression.quantization.qdq import quantize_activations
from deepinv.compression.quantization.ranges import (
    Grid,
    Observed,
    equalized_grid,
    noise,
    observe,
    plain_grid,
)
from deepinv.compression.quantization.targets.rules import Target
from deepinv.distributed.collectives import all_gather_objects
from deepinv.errors import UserError
from deepinv.execution.progress import Progress
from deepinv.execution.state import State
from deepinv.models.outputs.channels import Channels

_HALVINGS, _BLOCKS, _SCALE_VIEWS = 12, 4, 8
DENSE_STRENGTH = 0.5  # shares a channel's range between the activation and the weights
COARSE_LINEAR_STRENGTH = 0.25  # 4-bit weights have less room for it than 8-bit tokens
# A channel's own range is a guess where an image gives it few values, and real images may pass it.
# A convolution that mixes channels also gains less, since it hardly hears its quietest ones.
_CLIPPING_RISK, _MIXED_CLIPPING_RISK = 0.4, 1.6
ROUNDS = 3
_TRIALS_PER_SAVE = 8


class Measure(NamedTuple):
    """How a graph's outputs are compared with the float graph's.

    ``loss`` gives each image's. ``compared`` picks the tensors for the channel error.
    """

    loss: Callable[[Sequence[Tensor], Sequence[Tensor]], Tensor]
    compared: Callable[[Sequence[Tensor]], Sequence[Tensor]]


class Damage(NamedTuple):
    """The mean loss of a graph, and its outputs' channel error."""

    loss: float
    error: float


class DamageMeter:
    """Compares graphs with ``reference`` on a few views. Every rank must make the same calls."""

    def __init__(self, reference: Graph, calibration: Calibration, measure: Measure) -> None:
        self._batches = list(calibration.batches("sensitivity", calibration.probe_views))
        self._measure, self._group = measure, calibration.world.group
        self._expected = self._outputs(reference, self._batches)
        # All ranks take the channels' scales from the same views.
        starts = range(0, _SCALE_VIEWS, calibration.batch_size)
        first = self._outputs(reference, [calibration.batch(k, "sensitivity") for k in starts])
        tensors = zip(*map(measure.compared, first), strict=True)
        self._channels = [Channels.of(torch.cat(parts)) for parts in tensors]

    def _outputs(self, graph: Graph, batches: Sequence[Values]) -> list[list[Tensor]]:
        probe = Probe(graph, graph.outputs)
        return [list(map(torch.from_numpy, probe(batch).values())) for batch in batches]

    def __call__(self, graph: Graph) -> Damage:
        rows = []
        for pair in zip(self._outputs(graph, self._batches), self._expected, strict=True):
            tensors = zip(self._channels, *map(self._measure.compared, pair), strict=True)
            counts = [one.counts(x, y).mean(0) for one, x, y in tensors]
            rows.append((float(self._measure.loss(*pair).float().mean()), counts))
        rows = [row for part in all_gather_objects(rows, self._group) for row in part]
        losses, counts = zip(*sorted(rows, key=lambda row: row[0]), strict=True)
        means = (torch.stack(parts).double().mean(0) for parts in zip(*counts, strict=True))
        errors = map(Channels.error, self._channels, means)
        return Damage(sum(losses) / len(losses), float(max(errors)))


def worst_tensors(
    names: Sequence[str], loss: Callable[[Sequence[str]], float], least: float
) -> list[str]:
    """The tensors whose own ``loss`` is over ``least``, worst first.

    Losses about add up, so blocks of neighbours are measured, and the worst is halved each time.
    """
    size = -(-len(names) // _BLOCKS)
    blocks = [tuple(names[start : start + size]) for start in range(0, len(names), size)]
    losses = {block: loss(block) for block in blocks}
    for _ in range(_HALVINGS):
        suspects = [block for block, own in losses.items() if len(block) > 1 and own > least]
        if not suspects:
            break
        block = max(suspects, key=losses.__getitem__)
        whole, half = losses.pop(block), len(block) // 2
        losses[block[:half]] = first = loss(block[:half])
        losses[block[half:]] = loss(block[half:]) if whole - first > least / 2 else 0.0
    found = {block[0]: own for block, own in losses.items() if len(block) == 1 and own > least}
    return sorted(found, key=lambda name: -found[name])


class Planner:
    """Plans the activations of ``graph``. Every rank must make the same calls.

    It keeps its candidate grids and the damage of each trial in ``found``, which the ``progress``'s
    checkpoints save. After a stop, the search retraces its steps without running the graph.
    """

    def __init__(
        self,
        graph: Graph,
        placer: Placer,
        target: Target,
        weight_bits: int,
        calibration: Calibration,
        measure: Measure,
        progress: Progress,
        found: State,
    ) -> None:
        self._target, self._weight_bits, self._progress = target, weight_bits, progress
        self._placer, self._effort = placer, calibration.effort
        self._placement = self._placer.place()
        if not found:
            streams, observed = stream_factors(graph, self._ranges(graph, calibration))
            free, paid = self._candidates(graph, observed)
            found.update(streams=streams, free=free, paid=paid, trials={})
            progress.safe_point(force=True)
        self._streams, self._trials = found["streams"], found["trials"]
        self._free = {name: Grid(*one) for name, one in found["free"].items()}
        self._paid = [(name, Grid(*one)) for name, one in found["paid"]]
        self._graph = equalize_streams(graph, self._streams)
        self._meter = DamageMeter(graph, calibration, measure)

    def _price(self, damage: Damage) -> float:
        """The share of the loss that a step towards a slower file must remove."""
        return 0.08 if damage.error > self._effort.grave_error else 0.7

    def _is_worth_it(self, trial: Damage, damage: Damage) -> bool:
        return trial.loss < (1 - self._price(damage)) * damage.loss

    def _ranges(self, graph: Graph, calibration: Calibration) -> dict[str, Observed]:
        sites = self._placement.sites
        own = calibration.starts(self._effort.range_views)
        starts = [(start, stream) for stream in ("plain", "ranges") for start in own]
        batches = (
            calibration.batch(*k) for k in self._progress.iterate("measuring ranges", starts)
        )
        observed = observe(graph, sites, batches, calibration.world.group)
        for name, seen in observed.items():
            if not (seen.low.isfinite().all() and seen.high.isfinite().all()):
                raise UserError(f"the {sites[name].label} is not finite on the calibration images")
        return observed

    def _damage(self, grids: Mapping[str, Grid], in_float: Sequence[str] = ()) -> Damage:
        trial = [*in_float, *((name, one.factors is None) for name, one in grids.items())]
        if (key := hashlib.sha256(repr(trial).encode()).hexdigest()) not in self._trials:
            placement = self._placer.place(in_float) if in_float else self._placement
            _, quantized = quantize_activations(self._graph, placement, grids, self._target)
            self._trials[key] = self._meter(quantized)
            is_due = len(self._trials) % _TRIALS_PER_SAVE == 0
            self._progress.safe_point(force=is_due)
        return Damage(*self._trials[key])

    def _candidates(
        self, graph: Graph, observed: Mapping[str, Observed]
    ) -> tuple[dict[str, Grid], list[tuple[str, Grid]]]:
        """The grids that cost no time, and those that cost a Mul, the most useful first."""
        sites, is_symmetric = self._placement.sites, self._target.is_symmetric
        equalizer = Equalizer(graph, sites)
        free, paid = dict[str, Grid](), dict[str, Grid]()
        gains, producers = {}, graph.producers()
        for name, site in sites.items():
            seen = observed[name]
            free[name] = plain = plain_grid(seen, site, is_symmetric)
            node = producers.get(name)
            if node is not None and node.op_type == "MaxPool" and node.input[0] in free:
                source = free[node.input[0]]  # only on one grid does the pool stay in integers
                free[name] = source if source.factors is None else plain
            is_coarse = self._weight_bits == 4 and site.axis == -1
            dense = COARSE_LINEAR_STRENGTH if is_coarse else DENSE_STRENGTH
            is_mixed = equalizer.has_dense_reader(name, site.axis)
            grid = equalized_grid(seen, site, is_symmetric, dense if is_mixed else 1)
            is_tokens = site.axis == -1 and seen.positions > 1  # LayerNorm keeps them in range
            risk = 0 if is_tokens else _MIXED_CLIPPING_RISK if is_mixed else _CLIPPING_RISK
            gain = noise(seen, plain) - noise(seen, grid) - risk / seen.positions
            gains[name] = gain * seen.positions**0.5  # later layers inherit an early one's noise
            if gain > noise(seen, plain) / 4 and equalizer.is_possible(name, site.axis):
                is_fused = self._target.fuses_factors and not site.is_shared
                (free if is_fused or equalizer.is_free(name, site.axis) else paid)[name] = grid
        return free, sorted(paid.items(), key=lambda item: -gains[item[0]])

    def _equalized(self, in_float: Sequence[str] = ()) -> tuple[dict[str, Grid], Damage]:
        """The grids with the fewest multiplications that do about as well as any."""
        trials = []
        for count in sorted({0, *(len(self._paid) >> halvings for halvings in range(4))}):
            grids = self._free | dict(self._paid[:count])
            trials.append((grids, self._damage(grids, in_float)))
            if trials[-1][1].error <= self._effort.slight_error:
                break
        least = min(damage.loss for _, damage in trials)
        enough = (one for one in trials if least >= (1 - self._price(one[1])) * one[1].loss)
        return next(enough, trials[-1])

    def _suspects(self, grids: dict[str, Grid], in_float: list[str], damage: Damage) -> list[str]:
        def loss(names: Sequence[str]) -> float:
            return self._damage({name: grids[name] for name in names}, in_float).loss

        names = list(self._placer.place(in_float).sites)
        return worst_tensors(names, loss, self._price(damage) * damage.loss)

    def plan(self) -> State:
        """The factors of residual streams, the quantizers' grids, and the sites that stay in float.

        The worst tensors hide all other gains, so each choice is repeated without them.
        """
        (grids, damage), in_float = self._equalized(), list[str]()
        fewest = (1 - self._effort.float_share) * len(self._placer.layers)
        before = math.inf
        for _ in self._progress.iterate("searching for sensitive activations", range(ROUNDS)):
            if damage.error <= self._effort.slight_error or damage.loss >= 0.75 * before:
                continue
            before = damage.loss
            suspects = self._suspects(grids, in_float, damage)
            # Neighbours may each be ruinous alone, so that only their leaving together helps.
            for names in (*([name] for name in suspects), *(suspects[:k] for k in (2, 3, 4))):
                more = list(dict.fromkeys([*in_float, *names]))
                if more != in_float and len(self._placer.place(more).layers) >= fewest:
                    trial = self._damage(grids, more)
                    if self._is_worth_it(trial, damage):
                        damage, in_float = trial, more
        if in_float and damage.error > self._effort.slight_error:
            revised, trial = self._equalized(in_float)
            if self._is_worth_it(trial, damage):
                grids = revised
        return {"stream_factors": self._streams, "grids": grids, "in_float": in_float}

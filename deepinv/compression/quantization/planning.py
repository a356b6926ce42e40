"""Decide which activations are equalised, and which stay in float."""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from deepinv.compression.quantization.calibration import Calibration
from deepinv.compression.quantization.candidates import find_candidates, find_narrowings
from deepinv.compression.quantization.damage import Damage, DamageMeter, Measure
from deepinv.compression.quantization.graph import Graph
from deepinv.compression.quantization.placement import Placer
from deepinv.compression.quantization.qdq import equalize_for, insert_quantizers
from deepinv.compression.quantization.ranges import Grid, Observed, observe
from deepinv.compression.quantization.streams import equalize_streams, stream_factors
from deepinv.compression.quantization.targets.rules import Target
from deepinv.errors import UserError
from deepinv.execution.progress import Progress
from deepinv.execution.state import State

_FIRST_BLOCKS = 4  # into which the search for the worst tensors first divides them
_MAX_HALVINGS = 12  # of those blocks. It bounds the number of trials, however deep the graph is
_ROUNDS = 3  # of that search, each without the tensors that earlier ones have left in float
_STALLED_SHARE = 0.75  # a round that leaves this share of the loss is the last
_GROUP_SIZES = (2, 3, 4)  # of the worst tensors that are tried in float together
# Of the grids that cost a Mul, the best eighth is tried, then a quarter, a half and all.
_PAID_DIVISORS = (8, 4, 2, 1)
# The share of the loss that a step towards a slower file must remove.
_REQUIRED_GAIN = 0.7
_REQUIRED_GAIN_IF_GRAVE = 0.08
_NARROWING_GAIN = 0.1  # the share of the loss that each narrowing of the gated maps must remove
_TRIALS_PER_SAVE = 8


def _grids_from(saved: State) -> dict[str, Grid]:
    return {name: Grid(*fields) for name, fields in saved.items()}


class ActivationPlan(NamedTuple):
    """The result of the search. A checkpoint holds it as a dict of these fields."""

    stream_factors: dict[str, Tensor]  # by the stream's name
    grids: dict[str, Grid]  # by the site's tensor
    in_float: list[str]  # the sites that get no quantizer after all

    @classmethod
    def from_state(cls, state: State) -> "ActivationPlan":
        return cls(state["stream_factors"], _grids_from(state["grids"]), state["in_float"])


def worst_tensors(
    names: Sequence[str], loss: Callable[[Sequence[str]], float], threshold: float
) -> list[str]:
    """The tensors whose own ``loss`` is over the ``threshold``, worst first.

    ``loss`` gives the loss when only the named tensors are quantized. Such losses roughly add up,
    so blocks of neighbours are measured, and the worst block is halved each time.
    """
    size = math.ceil(len(names) / _FIRST_BLOCKS)
    blocks = [tuple(names[start : start + size]) for start in range(0, len(names), size)]
    losses = {block: loss(block) for block in blocks}
    for _ in range(_MAX_HALVINGS):
        suspects = [block for block in losses if len(block) > 1 and losses[block] > threshold]
        if not suspects:
            break
        worst = max(suspects, key=lambda block: losses[block])
        middle = len(worst) // 2
        first, second = worst[:middle], worst[middle:]
        losses[first] = loss(first)
        unexplained = losses.pop(worst) - losses[first]
        if unexplained > threshold / 2:
            losses[second] = loss(second)
        else:  # the first half explains nearly all, which saves a trial
            losses[second] = 0.0
    singles = [block for block in losses if len(block) == 1 and losses[block] > threshold]
    singles.sort(key=lambda block: -losses[block])
    return [block[0] for block in singles]


def _observe_sites(
    graph: Graph, placer: Placer, calibration: Calibration, progress: Progress
) -> dict[str, Observed]:
    """Observe all sites on plain and on augmented views. Every rank must call this."""
    sites = {name: site for name, site in placer.place().sites.items() if not site.fixed_range}
    starts = calibration.starts(calibration.effort.range_views)
    wanted = [(start, stream) for stream in ("plain", "ranges") for start in starts]
    batches = (
        calibration.batch(start, stream)
        for start, stream in progress.iterate("measuring ranges", wanted)
    )
    observations = observe(graph, sites, batches, calibration.world.group)
    for name, observed in observations.items():
        if not (observed.low.isfinite().all() and observed.high.isfinite().all()):
            raise UserError(f"the {sites[name].label} is not finite on the calibration images")
    return observations


class Planner:
    """Plans the activations of ``graph``. Every rank must make the same calls.

    It keeps its candidate grids and the damage of each trial in ``saved``, which checkpoints hold.
    After a stop, the search retraces its steps without running the graph.
    """

    def __init__(
        self,
        graph: Graph,
        *,
        placer: Placer,
        target: Target,
        weight_bits: int,
        calibration: Calibration,
        measure: Measure,
        progress: Progress,
        saved: State,
    ) -> None:
        self._placer = placer
        self._target = target
        self._effort = calibration.effort
        self._progress = progress
        if not saved:
            observations = _observe_sites(graph, placer, calibration, progress)
            sites = placer.place().sites
            restored_share = 1.0 if target.is_integer_only else self._effort.restored_share
            streams, observations = stream_factors(
                graph, observations, sites, placer.integer_gates, restored_share
            )
            free, paid = find_candidates(graph, sites, observations, target, weight_bits)
            if not self._effort.may_undo_gates:
                paid = [(name, grid) for name, grid in paid if not sites[name].is_gated]
            narrowings = find_narrowings(sites, observations, free)
            saved.update(narrowings=narrowings, streams=streams, free=free, paid=paid, trials={})
            progress.safe_point(force=True)
        self._streams = saved["streams"]
        self._trials = saved["trials"]
        self._narrowings = [_grids_from(grids) for grids in saved.get("narrowings", [])]
        self._free = _grids_from(saved["free"])
        self._paid = [(name, Grid(*fields)) for name, fields in saved["paid"]]
        self._graph = equalize_streams(graph, self._streams, placer.integer_gates)
        self._meter = DamageMeter(graph, calibration, measure)

    def _damage(self, grids: Mapping[str, Grid], in_float: Sequence[str]) -> Damage:
        """Run one trial, with quantizers on the sites that have ``grids`` and are not in float."""
        # A site has at most one equalised grid, so this identifies the trial.
        forms = [(name, grid.scale, grid.factors is None) for name, grid in grids.items()]
        key = hashlib.sha256(repr([*in_float, *forms]).encode()).hexdigest()
        if key not in self._trials:
            placement = self._placer.place(in_float)
            graph = equalize_for(self._graph, placement, grids)
            insert_quantizers(graph, placement, grids, self._target)
            self._trials[key] = self._meter(graph)
            self._progress.safe_point(force=len(self._trials) % _TRIALS_PER_SAVE == 0)
        return Damage(*self._trials[key])

    def _is_slight(self, damage: Damage) -> bool:
        return damage.error <= self._effort.slight_error

    def _required_gain(self, damage: Damage) -> float:
        """The share of this damage's loss that a step towards a slower file must remove."""
        if damage.error > self._effort.grave_error:
            return _REQUIRED_GAIN_IF_GRAVE
        return _REQUIRED_GAIN

    def _is_worth_slowing(self, trial: Damage, damage: Damage) -> bool:
        """Whether the step from ``damage`` to ``trial`` is worth a slower file."""
        return trial.loss < (1 - self._required_gain(damage)) * damage.loss

    def _narrow_gated_maps(self) -> None:
        """Take each narrowing that removes enough of the loss."""
        for narrowing in self._narrowings:
            damage = self._damage(self._free, [])
            trial = self._damage(self._free | narrowing, [])
            if trial.loss < (1 - _NARROWING_GAIN) * damage.loss:
                self._free |= narrowing

    def _choose_grids(self, in_float: Sequence[str]) -> tuple[dict[str, Grid], Damage]:
        """The grids with the fewest Mul nodes that do about as well as any, and their damage."""
        paid_counts = {len(self._paid) // divisor for divisor in _PAID_DIVISORS}
        trials = []
        for count in sorted(paid_counts | {0}):
            grids = self._free | dict(self._paid[:count])
            damage = self._damage(grids, in_float)
            trials.append((grids, damage))
            if self._is_slight(damage):
                break
        best = min((damage for _, damage in trials), key=lambda damage: damage.loss)
        for grids, damage in trials:
            if math.isfinite(damage.loss) and not self._is_worth_slowing(best, damage):
                return grids, damage
        return trials[-1]

    def _leave_worst_in_float(
        self, grids: Mapping[str, Grid], in_float: list[str], damage: Damage
    ) -> tuple[list[str], Damage]:
        """One round of the search. Returns the sites in float after it, and their damage."""

        def loss_of(names: Sequence[str]) -> float:
            return self._damage({name: grids[name] for name in names}, in_float).loss

        sites = [name for name in self._placer.place(in_float).sites if name in grids]
        threshold = self._required_gain(damage) * damage.loss
        suspects = worst_tensors(sites, loss_of, threshold)
        alone = [[name] for name in suspects]
        # Each of several neighbours may ruin the outputs, so that all must stay in float to help.
        together = [suspects[:size] for size in _GROUP_SIZES]
        min_layers = (1 - self._effort.float_share) * len(self._placer.layers)
        for names in alone + together:
            extended = in_float + [name for name in names if name not in in_float]
            if extended == in_float or len(self._placer.place(extended).layers) < min_layers:
                continue
            trial = self._damage(grids, extended)
            if self._is_worth_slowing(trial, damage):
                in_float, damage = extended, trial
        return in_float, damage

    def plan(self) -> ActivationPlan:
        """Choose the grids, and then leave the most harmful sites in float, round by round."""
        self._narrow_gated_maps()
        if self._target.is_integer_only:  # which leaves nothing else to choose
            return ActivationPlan(self._streams, self._free, in_float=[])
        in_float: list[str] = []
        grids, damage = self._choose_grids(in_float)
        has_gates = any(site.is_gated for site in self._placer.place().sites.values())
        if has_gates and not self._effort.may_undo_gates:
            return ActivationPlan(self._streams, grids, in_float)
        previous_loss = math.inf
        for _ in self._progress.iterate("searching for sensitive activations", range(_ROUNDS)):
            has_stalled = damage.loss >= _STALLED_SHARE * previous_loss
            if not self._is_slight(damage) and not has_stalled:
                previous_loss = damage.loss
                in_float, damage = self._leave_worst_in_float(grids, in_float, damage)
        # The worst tensors hide all other gains, so the grids are chosen again without them.
        if in_float and not self._is_slight(damage):
            revised, trial = self._choose_grids(in_float)
            if self._is_worth_slowing(trial, damage):
                grids = revised
        return ActivationPlan(self._streams, grids, in_float)

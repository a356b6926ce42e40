"""Prune a copy of a model: rank channels, measure the damage of cuts, cut, and refit."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from deepinv.compression.exclusion import excluded_names
from deepinv.compression.least_squares import Views
from deepinv.compression.pruning.allocation import Cuts, allocate, max_saving
from deepinv.compression.pruning.channel_groups import ChannelGroup, plan_for
from deepinv.compression.pruning.damage import measure_damage, rank_groups
from deepinv.compression.pruning.duration import Pace
from deepinv.compression.pruning.group_search import Obstacle, find_channel_groups
from deepinv.compression.pruning.layers import TracedLayer, trace
from deepinv.compression.pruning.rare_outputs import layers_of_rare_outputs
from deepinv.compression.pruning.refit import loses_inputs, refit, stretches
from deepinv.distributed.collectives import broadcast_object
from deepinv.distributed.launch import World
from deepinv.errors import UserError, error_context, setting
from deepinv.evaluation.cost import count_macs
from deepinv.execution.progress import Progress
from deepinv.models.weights.channel_plan import Plan, apply_plan, computed_weights
from deepinv.modules.copies import faithful_copy

# These three were fitted on an ImageNet ResNet-18. See Pruner._hidden_damage_factor.
_CLASSES_SHOWN_PER_POSITION = 3
_MIN_POSITIONS = 16
_MAX_FACTOR_TO_TRAIN = 10  # a layer with a larger factor would forget classes in a recovery

_MAX_OBSTACLES_NAMED = 3  # in a refusal, which should stay a few lines long


class _Findings(NamedTuple):
    """What rank 0 finds out about the model and broadcasts, since rounding may differ by rank.

    ``norms`` maps a layer's name to that of the BatchNorm which can take its offsets.
    """

    groups: list[ChannelGroup]
    obstacles: list[Obstacle]
    rare_layers: list[str]
    plain_layers: list[str]
    norms: dict[str, str]


class Survey(NamedTuple):
    """Two functions of the ratio, which is the share of multiply-accumulates to remove.

    ``plan`` gives the channels to remove. Every rank must make the same calls of it. ``error``
    guesses the channel error of the model's output after that cut and a refit.
    """

    plan: Callable[[float], Plan]
    error: Callable[[float], float]


def _examine(
    teacher: Any, layers: Mapping[str, TracedLayer], excluded: set[str], example: Tensor
) -> _Findings:
    all_groups, obstacles = find_channel_groups(teacher, layers, example)
    groups = []
    for group in all_groups:
        excluded_members = [name for name in group.members if name in excluded]
        if excluded_members:
            reason = f"{setting('exclude')} keeps {excluded_members[0]} whole"
            obstacles.append(Obstacle.of(group, reason, layers))
        else:
            groups.append(group)
    return _Findings(
        groups=groups,
        obstacles=obstacles,
        rare_layers=layers_of_rare_outputs(teacher, layers, example),
        plain_layers=[name for name, layer in layers.items() if layer.is_plain],
        # A refit may not move the mean of an excluded BatchNorm.
        norms={
            name: layer.norm
            for name, layer in layers.items()
            if layer.norm is not None and layer.norm not in excluded
        },
    )


def _excluded_modules(network: nn.Module, exclude: Sequence[str]) -> set[str]:
    """The modules with weights or statistics that ``exclude`` covers under any of their names."""
    modules = {}
    for name, module in network.named_modules(remove_duplicate=False):
        tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
        if name and tensors:
            modules[name] = module
    excluded = {modules[name] for name in excluded_names(exclude, list(modules))}
    return {name for name, module in modules.items() if module in excluded}


def _max_positions_onwards(layers: Mapping[str, TracedLayer]) -> dict[str, float]:
    """For each layer, the largest number of positions that it or a later layer has.

    A squeeze-and-excitation gate has one position, but is no later than the map that it scales.
    """
    positions = {}
    largest = 0.0
    for name in reversed(list(layers)):
        largest = max(largest, layers[name].positions)
        positions[name] = largest
    return positions


def _ratio_too_large(ratio: float, max_ratio: float, obstacles: Sequence[Obstacle]) -> UserError:
    """The refusal of ``ratio``. It names the obstacles that hold back the most work."""
    message = (
        f"{setting('ratio')}={ratio}: at most {math.floor(1000 * max_ratio) / 1000} of this "
        "model's multiply-accumulates can be removed by whole channels"
    )
    largest_first = sorted(obstacles, key=lambda obstacle: -obstacle.macs)
    for obstacle in largest_first[:_MAX_OBSTACLES_NAMED]:
        message += f". The channels of {obstacle.layer} stay because {obstacle.reason}"
    return UserError(message)


class Pruner:
    """Structured pruning of copies of one model. Every rank must make the same calls.

    ``teacher`` has a ``network``. The modules in it that a glob in ``exclude`` covers keep their
    shapes and weights. ``example`` holds at least two images.

    ``max_ratio`` is the largest ratio that can be reached. A larger ``ratio`` is refused.
    """

    def __init__(
        self, teacher: Any, ratio: float, example: Tensor, world: World, exclude: Sequence[str] = ()
    ) -> None:
        with world.sync_errors(), error_context(f"{setting('ratio')}={ratio}"):
            self._teacher: Any = faithful_copy(teacher.with_all_outputs()).eval()
            # This plan cuts nothing, but makes parameters of computed weights, as of weight_norm.
            self._base_plan: Plan = {name: {} for name in computed_weights(teacher.network)}
            apply_plan(self._teacher.network, self._base_plan)
            self._excluded = _excluded_modules(self._teacher.network, exclude)
            layers = trace(self._teacher, self._teacher.network, example)
            local_findings = None
            if world.is_main:
                local_findings = _examine(self._teacher, layers, self._excluded, example)
            self._total_macs = count_macs(self._teacher.requires_grad_(False), example)

        findings = broadcast_object(local_findings, world.host_group)
        assert findings is not None
        self._groups = findings.groups
        self._rare_layers = findings.rare_layers
        self._layers = {
            name: layer._replace(
                is_plain=name in findings.plain_layers, norm=findings.norms.get(name)
            )
            for name, layer in layers.items()
        }
        self._positions = _max_positions_onwards(layers)
        self.max_ratio = self._max_ratio(self._groups)
        if ratio > self.max_ratio:
            raise _ratio_too_large(ratio, self.max_ratio, findings.obstacles)

    def seconds(self, images: Tensor) -> tuple[float, float]:
        """About how long the ``survey`` and the ``refits`` take one rank. ``images`` are timed."""
        pace = Pace.of(self._teacher, images)
        readers = {name: self._layers[name] for group in self._groups for name in group.readers}
        # The refits take longest if every group is cut, by however few channels.
        plan = plan_for((group, [0]) for group in self._groups)
        spared = self._layers_to_spare(plan)
        layers = {name: layer for name, layer in self._layers.items() if name not in spared}
        return pace.survey_seconds(readers), pace.refit_seconds(stretches(layers, plan))

    def survey(self, views: Views, held_out: Views, progress: Progress) -> Survey:
        """Find out which channels to remove for any ratio.

        Damage is measured on the ``held_out`` views, which no fit sees.
        """
        rankings = rank_groups(self._teacher, self._layers, self._groups, views, progress)
        measured = measure_damage(self._teacher, self._layers, rankings, held_out, progress)
        orders = {group: ranking.order for group, ranking in rankings.items()}
        damage = {}
        for group, damage_by_cut in measured.items():
            factor = self._hidden_damage_factor(group.readers)
            damage[group] = {cut: value * factor for cut, value in damage_by_cut.items()}

        def cuts_for(ratio: float) -> Cuts:
            candidates = {group: damage[group] for group in self._groups_to_cut(ratio)}
            return allocate(candidates, self._layers, ratio * self._total_macs)

        def plan(ratio: float) -> Plan:
            dropped = [(group, orders[group][:cut]) for group, cut in cuts_for(ratio).items()]
            return broadcast_object(self._base_plan | plan_for(dropped), views.group)

        def error(ratio: float) -> float:
            return math.sqrt(sum(measured[group][cut] for group, cut in cuts_for(ratio).items()))

        return Survey(plan, error)

    def refits(self, student: Any, plan: Plan, views: Views) -> list[Callable[[], None]]:
        """Functions to call in order, each of which refits some layers of ``student``.

        ``student`` is a copy of the teacher that ``plan`` has cut.
        """
        spared = self._excluded.union(self._layers_to_spare(plan))
        layers = {name: layer for name, layer in self._layers.items() if name not in spared}
        return [
            partial(refit, self._teacher, student, stretch, plan, views)
            for stretch in stretches(layers, plan)
        ]

    def fixed_layers(self, plan: Plan) -> list[str]:
        """The modules that the training after the cut must not change.

        They are the excluded ones, and layers that would forget the classes which no image shows.
        The latter do train if no other layer is left to.
        """
        with_few_positions = [
            name
            for name in self._layers
            if self._hidden_damage_factor([name]) > _MAX_FACTOR_TO_TRAIN
        ]
        forgetful = list(dict.fromkeys(with_few_positions + self._layers_to_spare(plan)))
        left_to_train = self._layers.keys() - self._excluded - set(forgetful)
        if not left_to_train:
            return sorted(self._excluded)
        return forgetful + sorted(self._excluded)

    def _max_ratio(self, groups: Iterable[ChannelGroup]) -> float:
        return max_saving(self._layers, groups) / max(self._total_macs, 1)

    def _groups_to_cut(self, ratio: float) -> list[ChannelGroup]:
        """The groups outside the layers of rare outputs, or all groups if ``ratio`` needs them."""
        rare_layers = set(self._rare_layers)
        ordinary = [group for group in self._groups if rare_layers.isdisjoint(group.members)]
        return ordinary if ratio <= self._max_ratio(ordinary) else self._groups

    def _layers_to_spare(self, plan: Plan) -> list[str]:
        """The layers after the last cut, and the uncut layers of rare outputs.

        They are best left as they are, since they know of classes that no image here shows.
        """
        after_last_cut = []
        for name in reversed(self._layers):
            if loses_inputs(plan, name):
                break
            after_last_cut.append(name)
        uncut_rare_layers = [name for name in self._rare_layers if not plan.get(name)]
        return after_last_cut + uncut_rare_layers

    def _hidden_damage_factor(self, names: Iterable[str]) -> float:
        """How many times worse an error in these layers is than it looks on synthetic images.

        The images show few of many classes. A layer with few positions has channels for the other
        classes, which stay silent.
        """
        positions = min(self._positions[name] for name in names)
        classes_shown = _CLASSES_SHOWN_PER_POSITION * max(positions, _MIN_POSITIONS)
        return (1 + len(self._teacher.classes) / classes_shown) ** 2

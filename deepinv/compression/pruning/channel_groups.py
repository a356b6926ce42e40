"""Channels that must go together, as Torch-Pruning traces them and a trial cut confirms."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice, product
from typing import Any

import torch
from torch import Tensor, nn

from deepinv.compression.least_squares import WIDEST
from deepinv.compression.pruning.layers import TracedLayer, is_hardware_error, kept_outputs
from deepinv.execution.precision import exact_fp32
from deepinv.models.weights.channel_plan import Plan, apply_plan, is_response_norm, kept
from deepinv.modules.copies import faithful_copy, recording_outputs
from deepinv.modules.outputs import all_values, tensors_of

_MULTIPLES = ((128, 16), (32, 8), (16, 4), (0, 1))  # from this width on, multiples of that
_MOST_VISITS = 64  # of one edge of the graph, while one group is traced


@dataclass(frozen=True, eq=False)
class ChannelGroup:
    """Channels that must be removed together.

    For each layer and side, the indices there of each of ``width`` channels: (width, m).
    """

    width: int
    indices: dict[tuple[str, str], Tensor]

    @property
    def readers(self) -> list[str]:
        return [name for name, side in self.indices if side == "in"]

    @property
    def cuts(self) -> list[int]:
        """How many channels may go, from none upwards.

        What stays is a multiple of the blocks in which processors' kernels take channels, and at
        least a sixteenth.
        """
        multiple = next(step for least, step in _MULTIPLES if self.width >= least)
        fewest = max(2, self.width // 16)
        left = [k for k in range(self.width - 1, fewest - 1, -1) if k % multiple == 0]
        return [0, *(self.width - k for k in left)]


def plan_for(dropped: Iterable[tuple[ChannelGroup, list[int]]]) -> Plan:
    plan: Plan = {}
    for group, channels in dropped:
        for (name, side), indices in group.indices.items() if channels else ():
            lost = plan.setdefault(name, {}).setdefault(side, [])
            lost[:] = sorted(lost + indices[channels].flatten().tolist())
    return plan


@contextmanager
def _bounded(graph: Any) -> Iterator[None]:
    """End a trace that goes round for ever, as it does where it takes Swin's rows for channels."""
    edges = [edge for node in graph.module2node.values() for edge in node.dependencies]
    visits: Counter[int] = Counter()

    def watch(edge: int, indices: list[Any]) -> list[Any]:
        visits[edge] += 1
        if visits[edge] > _MOST_VISITS or len(indices) > WIDEST:
            raise RecursionError("the channels cannot be followed")
        return indices

    for number, edge in enumerate(edges):
        edge.index_mapping.append(partial(watch, number))
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Maximum recursive depth")
            yield
    finally:
        for edge in edges:
            edge.index_mapping.pop()


def _trace_group(graph: Any, root: nn.Module, names: Mapping[nn.Module, str]) -> ChannelGroup:
    rule = graph.get_pruner_of_module(root)
    width = rule.get_out_channels(root)
    indices = {}
    for item in graph.get_pruning_group(root, rule.prune_out_channels, list(range(width))):
        layer = item.dep.target.module
        if layer in names:
            by_root = defaultdict(list)
            for index, channel in zip(item.idxs, item.root_idxs, strict=True):
                by_root[channel].append(index)
            side = "out" if graph.is_out_channel_pruning_fn(item.dep.handler) else "in"
            indices[names[layer], side] = torch.tensor([by_root[i] for i in range(width)]).long()
    return ChannelGroup(width, indices)


def _outputs(model: Any, names: Collection[str], images: Tensor) -> dict[str, Tensor]:
    """Those of the named layers, and under an empty name the model's own."""
    with recording_outputs({name: model.network.get_submodule(name) for name in names}) as seen:
        values = all_values(model(images))
    return seen | {"": values}


def _silence(channels: list[int], norm: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """Before a normalisation across channels, which would pass them on to the others."""
    axis, lost = getattr(norm, "channel_dim", -1), torch.tensor(channels, device=inputs[0].device)
    return inputs[0].index_fill(axis, lost, 0)


@torch.no_grad()
@exact_fp32()
def _holds(model: Any, groups: Sequence[ChannelGroup], images: Tensor) -> bool:
    """Whether cutting some channels gives what silencing them gives, at each reader and the end.

    The trace knows nothing of padded shortcuts, shuffles, heads or statistics across channels.
    """
    generator = torch.Generator().manual_seed(0)
    plan = plan_for(
        (one, torch.randperm(one.width, generator=generator)[: (one.width // 4) | 1].tolist())
        for one in groups
    )
    smaller, silenced = faithful_copy(model), faithful_copy(model)
    readers = {name: model.network.get_submodule(name) for one in groups for name in one.readers}
    apply_plan(smaller.network, plan)
    for name in readers:
        silenced.network.get_submodule(name).weight[:, plan[name]["in"]] = 0
    for name, sides in plan.items():
        if is_response_norm(norm := silenced.network.get_submodule(name)):
            norm.register_forward_pre_hook(partial(_silence, sides["out"]))
    cut, masked = _outputs(smaller, readers, images), _outputs(silenced, readers, images)
    for name, layer in readers.items():
        masked[name] = kept_outputs(masked[name], layer, kept(plan, name, "out", len(layer.weight)))
    return all(
        x.shape == masked[name].shape and (x - masked[name]).norm() <= 1e-4 * x.norm()
        for name, x in cut.items()
    )


@contextmanager
def _ruling_out() -> Iterator[None]:
    """What a model or the tracer raises only rules out a group. Ranks must all see the same."""
    try:
        yield
    except Exception as error:
        if is_hardware_error(error):
            raise


def _confirmed(model: Any, groups: Sequence[ChannelGroup], images: Tensor) -> list[ChannelGroup]:
    """Those that hold. All are tried at once, and only a set that fails is halved."""
    with _ruling_out():
        if not groups or _holds(model, groups, images):
            return list(groups)
    half = len(groups) // 2
    parts = (groups[:half], groups[half:]) if half else ()
    return [group for part in parts for group in _confirmed(model, part, images)]


def _through_shuffles(group: ChannelGroup, layers: Collection[str]) -> Iterator[ChannelGroup]:
    """The forms that ``group`` would have with a channel shuffle before one of its ``layers``.

    A shuffle interleaves equal parts, so it still holds once each part has lost the same channel.
    """
    keys = list(group.indices)
    places = [index for index, (name, _) in enumerate(keys) if index and name in layers]
    for parts, place in product((2, 3, 4, 8), places):
        if group.width % parts == 0 and group.width > 2 * parts:
            order = torch.arange(group.width)
            before, after = order.view(parts, -1).T, order.view(-1, parts)
            indices = {
                key: group.indices[key][before if index < place else after].flatten(1)
                for index, key in enumerate(keys)
            }
            yield ChannelGroup(group.width // parts, indices)


def _dependency_graph(model: Any, images: Tensor) -> Any:
    import torch_pruning

    graph, kinds = torch_pruning.DependencyGraph(), torch_pruning.ops.OPTYPE

    class Channelwise(torch_pruning.BasePruningFunc):  # type: ignore[misc]
        """Lets the trace pass a layer by its channels. ``apply_plan`` cuts it."""

        prune_out_channels = prune_in_channels = lambda self, layer, indices: layer
        get_out_channels = get_in_channels = lambda self, layer: layer.weight.shape[-1]

    own = {type(one): Channelwise() for one in model.modules() if is_response_norm(one)}
    with warnings.catch_warnings(), torch.enable_grad():
        warnings.simplefilter("ignore")
        try:
            graph.build_dependency(
                model.requires_grad_(),
                images,
                lambda f, x: [one for one in tensors_of(f(x)) if one.requires_grad],
                customized_pruners=own,
                verbose=False,
            )
        except ZeroDivisionError:
            # It cannot count the channels of a shuffle's reshapes. Let them pass through: a group
            # that this gets wrong fails its trial.
            for node in graph.module2node.values():
                node.type = kinds.ELEMENTWISE if node.type == kinds.RESHAPE else node.type
    return graph


def find_channel_groups(
    model: Any, layers: Mapping[str, TracedLayer], images: Tensor
) -> list[ChannelGroup]:
    """Those of ``model.network`` that can be cut. ``model`` is a copy, in evaluation mode."""
    graph = _dependency_graph(model, images)
    names = {layer: name for name, layer in model.network.named_modules()}
    groups: list[ChannelGroup] = []
    taken: set[tuple[str, str, int]] = set()
    for name, layer in layers.items():
        if (name, "out", 0) in taken:
            continue
        with _ruling_out(), _bounded(graph):
            group = _trace_group(graph, layer.module, names)
            own = {(*key, i) for key, at in group.indices.items() for i in at.flatten().tolist()}
            readers = [layers[reader] for reader in group.readers]
            if (
                readers
                and all(one.is_plain and getattr(one.module, "groups", 1) == 1 for one in readers)
                and taken.isdisjoint(own)
            ):
                groups.append(group)
                taken |= own
    groups = [group for group in groups if len(group.cuts) > 1]
    sound = _confirmed(model, groups, images)
    for group in (one for one in groups if one not in sound and len(one.readers) == 1):
        forms = (
            one for one in _through_shuffles(group, layers) if _confirmed(model, [one], images)
        )
        sound += islice(forms, 1)
    return sound

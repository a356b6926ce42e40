"""Follow a layer's channels through a network, with the Torch-Pruning library."""

import warnings
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from deepinv.compression.least_squares import WIDEST
from deepinv.compression.pruning.channel_groups import ChannelGroup
from deepinv.compression.pruning.layers import TracedLayer, modules_of
from deepinv.models.weights.channel_plan import channelwise_width
from deepinv.modules.copies import shallow_copy
from deepinv.modules.outputs import tensors_of
from deepinv.modules.watching import has_custom_forward, watching_products
from deepinv.torch_internals import replace_tables

_MAX_VISITS = 64  # of one edge, while one group is traced. A trace that makes more is in a loop


def _stand_in(layer: nn.Module) -> nn.Module:
    """A layer of the same class and sizes, which returns its input."""
    stand_in = shallow_copy(layer)
    replace_tables(stand_in, modules={}, forward_pre_hooks={}, forward_hooks=OrderedDict())
    stand_in.forward = lambda x: x
    return stand_in


def _channelwise_rules(network: nn.Module) -> dict[type, Any]:
    """Rules for the channelwise layers that the library does not know, such as a frozen BatchNorm.

    They only let the trace pass through such a layer. ``apply_plan`` cuts it.
    """
    import torch_pruning

    class Channelwise(torch_pruning.BasePruningFunc):  # type: ignore[misc]
        def prune_out_channels(self, layer: Any, indices: list[int]) -> Any:
            return layer

        def get_out_channels(self, layer: Any) -> int | None:
            return channelwise_width(layer)

        prune_in_channels = prune_out_channels
        get_in_channels = get_out_channels

    return {type(layer): Channelwise() for layer in network.modules() if channelwise_width(layer)}


class DependencyGraph:
    """Which channels of ``model.network`` are tied to which, as one forward pass shows it.

    The library assumes that a convolution or linear layer returns the product of its input and its
    weight. That is wrong for a subclass that goes on to normalise. So the library is told to ignore
    such a layer, and sees a stand-in that is called on the product instead.
    """

    def __init__(self, model: Any, layers: Mapping[str, TracedLayer], images: Tensor) -> None:
        import torch_pruning

        modules = modules_of(layers)
        custom = {name: module for name, module in modules.items() if has_custom_forward(module)}
        stand_ins = {name: _stand_in(module) for name, module in custom.items()}
        self._modules = dict(model.network.named_modules()) | stand_ins
        self._names = {module: name for name, module in self._modules.items()}

        def call_stand_in(name: str, _: Tensor, product: Tensor) -> None:
            stand_ins[name](product)

        def run_model(_: nn.Module, x: Tensor) -> list[Tensor]:
            with watching_products(custom, call_stand_in):
                outputs = tensors_of(model(x))
            return [output for output in outputs if output.requires_grad]

        self._graph = torch_pruning.DependencyGraph()
        with warnings.catch_warnings(), torch.enable_grad():
            warnings.simplefilter("ignore")  # they tell of guesses, which the trial cuts check
            try:
                self._graph.build_dependency(
                    nn.ModuleList([model, *stand_ins.values()]).requires_grad_(),
                    images,
                    forward_fn=run_model,
                    customized_pruners=_channelwise_rules(model.network),
                    ignored_layers=list(custom.values()),
                    verbose=False,
                )
            except ZeroDivisionError:
                # The library cannot count the channels of a shuffle's reshapes. Treat reshapes as
                # elementwise: a group that this gets wrong fails its trial cut.
                node_types = torch_pruning.ops.OPTYPE
                for node in self._graph.module2node.values():
                    if node.type == node_types.RESHAPE:
                        node.type = node_types.ELEMENTWISE

    def group_of(self, name: str) -> ChannelGroup:
        """The output channels of the layer ``name``, in every layer that has them."""
        root = self._modules[name]
        rule = self._graph.get_pruner_of_module(root)
        width = rule.get_out_channels(root)
        with self._stopping_loops():
            items = self._graph.get_pruning_group(root, rule.prune_out_channels, list(range(width)))
        indices = {}
        for item in items:
            layer = item.dep.target.module
            if layer not in self._names:  # an operator, such as an addition
                continue
            indices_by_channel = defaultdict(list)
            for index, channel in zip(item.idxs, item.root_idxs, strict=True):
                indices_by_channel[channel].append(index)
            rows = [indices_by_channel[channel] for channel in range(width)]
            side = "out" if self._graph.is_out_channel_pruning_fn(item.dep.handler) else "in"
            indices[self._names[layer], side] = torch.tensor(rows).long()
        return ChannelGroup(width, indices)

    @contextmanager
    def _stopping_loops(self) -> Iterator[None]:
        """Raise ``RecursionError`` if a trace in this block goes round for ever.

        That happens where the library mistakes another axis for the channels, as in Swin.
        """
        edges = [edge for node in self._graph.module2node.values() for edge in node.dependencies]
        visits: Counter[int] = Counter()

        def count_visit(edge_number: int, indices: list[Any]) -> list[Any]:
            visits[edge_number] += 1
            if visits[edge_number] > _MAX_VISITS or len(indices) > WIDEST:
                raise RecursionError("the channels cannot be followed")
            return indices

        for edge_number, edge in enumerate(edges):
            edge.index_mapping.append(partial(count_visit, edge_number))
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Maximum recursive depth")
                yield
        finally:
            for edge in edges:
                edge.index_mapping.pop()

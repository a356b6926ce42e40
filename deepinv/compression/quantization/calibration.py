"""The views that a graph is calibrated on, as many as its size allows, shared among the ranks."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
from torch import Tensor

from deepinv.compression.quantization.effort import Effort
from deepinv.compression.quantization.graph import Array, Graph, Probe, Values, is_float, reads
from deepinv.compression.quantization.layers import find_layers
from deepinv.distributed.launch import World

Sample = Callable[[str, slice], Tensor]

_WORK = 5e11 / 64  # multiplications for one view, above which a graph gets the fewest views
_CACHE_BYTES, _BATCH_BYTES = 3 * 2**27, 2**27
_NODES_AT_ONCE = 64


def live_tensors(graph: Graph) -> list[list[str]]:
    """Before each node and after the last, the tensors that are made and will still be read."""
    live: set[str] = set(graph.outputs)
    made, result = {*graph.inputs, *graph.producers()}, []
    for node in reversed(graph.nodes):
        live = live.difference(node.output) | made.intersection(reads(node))
        result.append(sorted(live))
    return [*result[::-1], graph.outputs]


class ActivationCache:
    """Keeps, for each batch, the tensors that are live where it stopped.

    The nodes before that point must not change any more. ``batch`` gives the graph's input.
    """

    def __init__(self, graph: Graph, batch: Callable[[int], Values]) -> None:
        self._graph, self._batch = graph, batch
        self._live = live_tensors(graph)
        self._kept: dict[int, Values] = {}

    def advance(self, position: int, name: str, starts: Iterable[int]) -> Iterator[Array]:
        """Run each batch up to the node at ``position``, and give its live tensor ``name``."""
        probe = Probe(self._graph, [name, *self._live[position]])
        for start in starts:
            self._kept[start] = probe(self._kept.get(start) or self._batch(start))
            yield self._kept[start][name]


def _survey(graph: Graph, values: Values) -> tuple[dict[str, float], set[str]]:
    """Each tensor's bytes per image, and the names of those in float, a few nodes at a time."""
    images, live = len(values[graph.input]), live_tensors(graph)
    sizes, floats = dict[str, float](), set[str]()
    for start in range(0, len(graph.nodes), _NODES_AT_ONCE):
        nodes = graph.nodes[start : start + _NODES_AT_ONCE]
        made = [name for node in nodes for name in node.output if name]
        values = Probe(graph, [*live[start], *made])(values)
        sizes |= {name: getattr(one, "nbytes", 0) / images for name, one in values.items()}
        floats |= {name for name, one in values.items() if is_float(one)}
        values = {name: values[name] for name in live[start + len(nodes)]}
    return sizes, floats


class Calibration:
    """Batches of ``sample``. Their sizes and counts do not depend on the number of ranks."""

    def __init__(self, graph: Graph, sample: Sample, world: World, effort: Effort) -> None:
        self.world, self._sample, self._feed = world, sample, graph.feed
        self.effort, (fewest, most, most_cheap), fixed = effort, effort.views, graph.feed.batch
        self.batch_size = fixed or 1
        sizes, self.float_tensors = _survey(graph, self.batch(0))
        self.sizes = sizes
        layers = find_layers(graph)
        work = sum(sizes[layer.output] / 4 * layer.width for layer in layers)
        observed = sum(sizes[layer.node.input[0]] + sizes[layer.output] for layer in layers)
        self.batch_size = fixed or 2 ** int(np.log2(np.clip(_BATCH_BYTES / observed, 1, 8)))
        cheap = 4 * _WORK / work
        self.probe_views = int(np.clip(cheap, 8, effort.probe_views))
        # A view gives a layer after pooling one row. A light graph affords one for each weight.
        wanted = min(cheap, max(layer.width for layer in layers), most_cheap)
        views = max(np.clip(fewest * _WORK / work, fewest, most), wanted)
        # Views only join as tensors shrink, so that none runs twice and the caches stay bounded.
        self._views: dict[str, int] = {}
        outputs = {layer.name: sizes[layer.output] for layer in layers}
        for node, live in zip(graph.nodes[::-1], live_tensors(graph)[-2::-1], strict=True):
            if node.name in outputs:
                held = sum(sizes[name] for name in live) + outputs[node.name]
                views = min(views, _CACHE_BYTES / held)
                self._views[node.name] = max(int(views / self.batch_size), 1) * self.batch_size

    def views_for(self, layer: str) -> int:
        """How many views this layer is fitted on."""
        return self._views[layer]

    def starts(self, count: int) -> range:
        """Where this rank's batches begin, of the whole ones that cover ``count`` views."""
        group = self.world.group
        return range(group.rank * self.batch_size, count, group.size * self.batch_size)

    def views(self, start: int, stream: str) -> Tensor:
        return self._sample(stream, slice(start, start + self.batch_size)).cpu()

    def batch(self, start: int, stream: str = "fit") -> Values:
        return self._feed(self.views(start, stream))

    def batches(self, stream: str, count: int) -> Iterator[Values]:
        """This rank's batches of the first ``count`` views of ``stream``."""
        return (self.batch(start, stream) for start in self.starts(count))

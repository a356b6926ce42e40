"""The views that a graph is calibrated on, as many as its size allows, shared among the ranks."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from torch import Tensor

from deepinv.compression.quantization.effort import Effort
from deepinv.compression.quantization.graph import (
    Array,
    Arrays,
    Graph,
    is_float,
    names_of,
    names_read_by,
)
from deepinv.compression.quantization.layers import Layer, find_layers
from deepinv.compression.quantization.probe import Probe
from deepinv.distributed.launch import World

# Takes the name of an endless stream of views, and gives a slice of it.
Sample = Callable[[str, slice], Tensor]

_COSTLY = 5e11 / 64  # multiplications for one view, above which a graph gets the fewest views
_PASS_BUDGET = 4 * _COSTLY  # multiplications for one pass over views that a graph could do without
_MIN_TRIAL_VIEWS = 8
_MAX_BATCH_SIZE = 8
_BATCH_BYTES = 128 * 2**20  # for the inputs and outputs of all layers, in one batch
_CACHE_BYTES = 384 * 2**20  # for the tensors that one ``ActivationCache`` keeps
_FLOAT_BYTES = 4
_NODES_AT_ONCE = 64  # whose outputs the survey has in memory


def live_tensors(graph: Graph) -> list[list[str]]:
    """Before each node and after the last, the tensors that are made and will still be read."""
    computed = graph.tensors().keys() - graph.constants.keys()
    live = set(graph.outputs)
    backwards = [graph.outputs]
    for node in reversed(graph.nodes):
        live.difference_update(names_of(node.outputs))
        live.update(computed.intersection(names_read_by(node)))
        backwards.append(sorted(live))
    return backwards[::-1]


class ActivationCache:
    """Keeps, for each batch, the tensors that are live where it stopped.

    The nodes before that point must not change any more. ``batch`` gives the graph's inputs for
    the batch that starts at a view.
    """

    def __init__(self, graph: Graph, batch: Callable[[int], Arrays]) -> None:
        self._graph = graph
        self._batch = batch
        self._live = live_tensors(graph)
        self._kept: dict[int, Arrays] = {}

    def advance(self, position: int, name: str, starts: Iterable[int]) -> Iterator[Array]:
        """Run each batch up to the node at ``position``, and give its live tensor ``name``."""
        probe = Probe(self._graph, [name, *self._live[position]])
        for start in starts:
            if start not in self._kept:
                self._kept[start] = self._batch(start)
            self._kept[start] = probe(self._kept[start])
            yield self._kept[start][name]


def _survey(graph: Graph, batch: Arrays) -> tuple[dict[str, float], set[str]]:
    """Each tensor's bytes per image, and the names of the tensors in float."""
    images = len(batch[graph.image_input])
    nodes = list(graph.nodes)
    live = live_tensors(graph)
    sizes: dict[str, float] = {}
    float_tensors: set[str] = set()
    known = batch
    for start in range(0, len(nodes), _NODES_AT_ONCE):
        stop = min(start + _NODES_AT_ONCE, len(nodes))
        outputs = [name for node in nodes[start:stop] for name in names_of(node.outputs)]
        known = Probe(graph, [*live[start], *outputs])(known)
        for name, value in known.items():
            sizes[name] = getattr(value, "nbytes", 0) / images  # a sequence of tensors has none
            if is_float(value):
                float_tensors.add(name)
        known = {name: known[name] for name in live[stop]}
    return sizes, float_tensors


class Calibration:
    """Batches of ``sample``. Their sizes and counts do not depend on the number of ranks.

    ``sizes`` has each tensor's bytes per image.
    """

    def __init__(self, graph: Graph, sample: Sample, world: World, effort: Effort) -> None:
        self.world = world
        self.effort = effort
        self._sample = sample
        self._feed = graph.feed
        self.batch_size = graph.feed.batch or 1  # until the sizes are known
        self.sizes, self.float_tensors = _survey(graph, self.batch(0))
        layers = find_layers(graph)
        if not graph.feed.batch:
            self.batch_size = self._largest_batch(layers)

        work = sum(self.sizes[layer.output] / _FLOAT_BYTES * layer.width for layer in layers)
        affordable = _PASS_BUDGET / work
        self.trial_views = int(np.clip(affordable, _MIN_TRIAL_VIEWS, effort.max_trial_views))
        views = np.clip(effort.min_views * _COSTLY / work, effort.min_views, effort.max_views)
        # A view gives a layer after pooling one row, and its fit wants one for each weight.
        widest = max(layer.width for layer in layers)
        views = max(views, min(widest, affordable, effort.max_views_if_wide))
        self._layer_views = self._views_within_cache(graph, layers, views)

    def _largest_batch(self, layers: Sequence[Layer]) -> int:
        """The largest power of two for which the layers' inputs and outputs fit in the budget."""
        image_bytes = sum(self.sizes[layer.input] + self.sizes[layer.output] for layer in layers)
        fitting = np.clip(_BATCH_BYTES / image_bytes, 1, _MAX_BATCH_SIZE)
        return 2 ** int(np.log2(fitting))

    def _views_within_cache(
        self, graph: Graph, layers: Sequence[Layer], views: float
    ) -> dict[str, int]:
        """For each layer, as many of the ``views`` as the cache holds there, in whole batches.

        No layer gets more than a later one. So a view that has joined stays, and runs only once.
        """
        live_before = dict(zip(graph.nodes, live_tensors(graph), strict=False))
        layer_views = {}
        for layer in reversed(layers):
            cached = [*live_before[layer.node], layer.output]
            views = min(views, _CACHE_BYTES / sum(self.sizes[name] for name in cached))
            batches = max(int(views / self.batch_size), 1)
            layer_views[layer.name] = batches * self.batch_size
        return layer_views

    def views_for(self, layer: str) -> int:
        """How many views this layer is fitted on."""
        return self._layer_views[layer]

    def starts(self, count: int) -> range:
        """Where this rank's batches begin, of the whole ones that cover ``count`` views."""
        group = self.world.group
        return range(group.rank * self.batch_size, count, group.size * self.batch_size)

    def views(self, start: int, stream: str) -> Tensor:
        """The images of the batch that begins at the view ``start``."""
        return self._sample(stream, slice(start, start + self.batch_size)).cpu()

    def batch(self, start: int, stream: str = "fit") -> Arrays:
        """All of the graph's inputs for that batch."""
        return self._feed(self.views(start, stream))

    def batches(self, stream: str, count: int) -> Iterator[Arrays]:
        """This rank's batches of the first ``count`` views of ``stream``."""
        return (self.batch(start, stream) for start in self.starts(count))

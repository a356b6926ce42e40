"""The views that a graph is calibrated on, as many as its size allows, shared among the ranks.

A view is one calibration image, augmented or not. A stream is a named, endless series of views.
"""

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

# Takes a stream's name and a slice of it, and gives those views as a batch of images.
Sample = Callable[[str, slice], Tensor]

# A graph that takes more multiplications than this for one view gets the fewest views.
_COSTLY_VIEW = 5e11 / 64
# The multiplications that one pass over the views may take, where more views are optional.
_PASS_BUDGET = 4 * _COSTLY_VIEW
_MIN_TRIAL_VIEWS = 8
_MAX_BATCH_SIZE = 8
_BATCH_BYTES = 128 * 2**20  # for the inputs and outputs of all layers, in one batch
_CACHE_BYTES = 384 * 2**20  # for the tensors that one ``ActivationCache`` keeps
_FLOAT_BYTES = 4
_NODES_AT_ONCE = 64  # whose outputs are in memory together while their sizes are measured


def live_tensors(graph: Graph) -> list[list[str]]:
    """Before each node and after the last, the live tensors: made already, and read later."""
    computed = graph.tensors().keys() - graph.constants.keys()
    live = set(graph.outputs)
    backwards = [graph.outputs]
    for node in reversed(graph.nodes):
        live.difference_update(names_of(node.outputs))
        live.update(computed.intersection(names_read_by(node)))
        backwards.append(sorted(live))
    return backwards[::-1]


class ActivationCache:
    """Runs batches through a graph step by step, and keeps their live tensors between the steps.

    The nodes that a batch has passed must not change any more. ``batch`` takes the index of a
    batch's first view, its *start*, and gives the graph's inputs for it.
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


def _measure_tensors(graph: Graph, batch: Arrays) -> tuple[dict[str, float], set[str]]:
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
    """The batches of views for one graph. Their sizes and counts are the same on any ranks.

    ``sizes`` has each tensor's bytes per image, and ``float_tensors`` the names of those in float.
    ``trial_views`` is the number of views for one trial of the sensitivity search.
    """

    def __init__(self, graph: Graph, sample: Sample, world: World, effort: Effort) -> None:
        self.world = world
        self.effort = effort
        self._sample = sample
        self._feed = graph.feed
        self.batch_size = graph.feed.batch or 1  # until the sizes are known
        self.sizes, self.float_tensors = _measure_tensors(graph, self.batch(0))
        layers = find_layers(graph)
        if not graph.feed.batch:
            self.batch_size = self._largest_batch(layers)

        multiplications_per_view = sum(
            self.sizes[layer.output] / _FLOAT_BYTES * layer.width for layer in layers
        )
        affordable_views = _PASS_BUDGET / multiplications_per_view
        self.trial_views = int(np.clip(affordable_views, _MIN_TRIAL_VIEWS, effort.max_trial_views))

        views = effort.min_views * _COSTLY_VIEW / multiplications_per_view
        views = np.clip(views, effort.min_views, effort.max_views)
        # A fit needs a row for each weight of an output. After global pooling, a view gives one.
        max_width = max(layer.width for layer in layers)
        views = max(views, min(max_width, affordable_views, effort.max_views_if_wide))
        self._layer_views = self._views_within_cache(graph, layers, views)

    def _largest_batch(self, layers: Sequence[Layer]) -> int:
        """The largest power of two for which the layers' inputs and outputs fit in the budget."""
        image_bytes = sum(self.sizes[layer.input] + self.sizes[layer.output] for layer in layers)
        max_images = np.clip(_BATCH_BYTES / image_bytes, 1, _MAX_BATCH_SIZE)
        return 2 ** int(np.log2(max_images))

    def _views_within_cache(
        self, graph: Graph, layers: Sequence[Layer], views: float
    ) -> dict[str, int]:
        """For each layer, as many of the ``views`` as the cache holds there, in whole batches.

        No layer gets more than a later one, so no view is dropped from the cache and run again.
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
        """The first view of each of this rank's batches, when all ranks cover ``count`` views."""
        group = self.world.group
        return range(group.rank * self.batch_size, count, group.size * self.batch_size)

    def views(self, start: int, stream: str) -> Tensor:
        """The images of the batch that begins at the view ``start``."""
        return self._sample(stream, slice(start, start + self.batch_size)).cpu()

    def batch(self, start: int, stream: str = "fit") -> Arrays:
        """All of the graph's inputs for the batch that begins at the view ``start``."""
        return self._feed(self.views(start, stream))

    def batches(self, stream: str, count: int) -> Iterator[Arrays]:
        """This rank's batches of the first ``count`` views of ``stream``."""
        return (self.batch(start, stream) for start in self.starts(count))

"""Run a graph up to one node after another, without starting from the images each time."""

from collections.abc import Callable, Iterable, Iterator

from deepinv.compression.quantization.graph import Array, Graph, Probe, Values, reads


def live_tensors(graph: Graph) -> list[list[str]]:
    """Before each node and after the last, the tensors that are made and will still be read."""
    live: set[str] = set(graph.outputs)
    made, result = {graph.input, *graph.producers()}, []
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

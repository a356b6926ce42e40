"""What a quantization has finished so far, which a checkpoint saves: its plan, then its layers."""

import zlib

import torch

from deepinv.compression.quantization.gptq_rounding import QParams
from deepinv.compression.quantization.graph import Graph
from deepinv.compression.quantization.layers import Layer
from deepinv.compression.quantization.planning import Plan
from deepinv.compression.quantization.ranges import Grid
from deepinv.execution.state import Blob, State


class FitState:
    """The state of one fit of ``graph``, the same on every rank.

    Its ``name`` follows the graph's structure: if another exporter writes another graph, the fit
    starts again. Each layer's weights are a block, so they are written once.
    """

    def __init__(self, graph: Graph, control: str) -> None:
        structure = [(node.name, *node.input, *node.output) for node in graph.nodes]
        self.name = f"quantizer-{control or 'own'}-{zlib.crc32(repr(structure).encode()):08x}"
        self.plan: Plan | None = None
        self._layers: list[State] = []

    @property
    def layers_done(self) -> int:
        return len(self._layers)

    def add(self, layer: Layer, grid: QParams | None) -> None:
        """Note that the next layer has its final weights."""
        matrix = Blob(f"{self.name}-{self.layers_done}", layer.matrix)
        self._layers.append({"matrix": matrix, "grid": grid})

    def restore(self, layers: list[Layer]) -> dict[str, QParams]:
        """Give the finished layers their weights, and return their grids. All ranks call this."""
        grids = {}
        for layer, saved in zip(layers, self._layers, strict=False):
            layer.store(saved["matrix"].read())
            if saved["grid"] is not None:
                grids[layer.name] = QParams(*saved["grid"])
        return grids

    def state_dict(self) -> State:
        if self.plan is None:
            return {"plan": None, "layers": []}
        grids = {
            name: [scale, zero, None if factors is None else torch.from_numpy(factors)]
            for name, (scale, zero, factors) in self.plan.grids.items()
        }
        return {"plan": self.plan._asdict() | {"grids": grids}, "layers": self._layers}

    def load_state_dict(self, state: State) -> None:
        self._layers = state["layers"]
        if (plan := state["plan"]) is not None:
            grids = {
                name: Grid(scale, zero, None if factors is None else factors.numpy())
                for name, (scale, zero, factors) in plan["grids"].items()
            }
            self.plan = Plan(plan["stream_factors"], grids, plan["in_float"])

"""What a runtime may ask of a quantized file."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from deepinv.compression.quantization.graph import Graph
from deepinv.compression.quantization.integer_forms import drop_idle_nodes
from deepinv.compression.quantization.integer_placement import IntegerPlacer
from deepinv.compression.quantization.layers import Layer, find_layers
from deepinv.compression.quantization.placement import Placer
from deepinv.models.onnx.opsets import OLDEST


class Target(NamedTuple):
    """The rules of one runtime.

    ``is_symmetric``: activations are INT8 with a zero point of 0, not UINT8 with any.
    ``fuses_outputs``: an integer kernel needs a quantizer on its output, and an INT32 bias.
    ``dense_bits``: the bits that 8-bit weights may use outside depthwise convolutions.
    ``weight_bits``: the widths in which it takes weights.
    ``placer_type``: says which nodes beside the layers compute in integers.
    ``integer_layers``: picks the layers that should compute in integers. It takes the graph, a
    placer for all layers, and each tensor's bytes per image. Without it, all layers do.
    ``folds_float_layers``: the other layers store their weights in a form that loads as float.
    ``fuses_factors``: a Mul before a quantizer costs no time, so equalisation is free.
    ``needs_fixed_size``: a module is exported for one height and width.
    ``oldest_opset``: the graph is brought up to it.
    ``writes_tflite``: the graph is only a step to a ``.tflite`` file, and never runs as it is.
    ``offers_integer_only``: it has a form without any float operator, which ``is_integer_only``.
    ``finish``: last edits to the finished graph, which keep its function.
    """

    is_symmetric: bool
    fuses_outputs: bool
    dense_bits: int
    weight_bits: tuple[int, ...]
    placer_type: type[Placer] = Placer
    integer_layers: Callable[[Graph, Placer, Mapping[str, float]], list[Layer]] | None = None
    folds_float_layers: bool = False
    fuses_factors: bool = False
    needs_fixed_size: bool = False
    oldest_opset: int = OLDEST
    writes_tflite: bool = False
    offers_integer_only: bool = False
    is_integer_only: bool = False
    finish: Callable[[Graph], None] | None = None

    @property
    def overflows_on_x86(self) -> bool:
        """Whether its weights use all 8 bits, so that ONNX Runtime must run it as ``exact``."""
        return self.dense_bits == 8

    def in_integers_only(self) -> "Target":
        """The same rules for a file in which every node computes in integers."""
        return self._replace(
            placer_type=IntegerPlacer,
            integer_layers=None,
            is_integer_only=True,
            finish=drop_idle_nodes,
        )

    def placer(self, graph: Graph, sizes: Mapping[str, float]) -> Placer:
        """The placer for the layers that compute in integers in this runtime."""
        for_all = self.placer_type(
            graph, find_layers(graph), fuses_outputs=self.fuses_outputs, sizes=sizes
        )
        if self.integer_layers is None:
            return for_all
        layers = self.integer_layers(graph, for_all, sizes)
        return self.placer_type(graph, layers, fuses_outputs=self.fuses_outputs, sizes=sizes)

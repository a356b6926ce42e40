"""What a runtime may ask of a quantized file."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from deepinv.compression.quantization.graph import Graph
from deepinv.compression.quantization.layers import Layer, find_layers
from deepinv.compression.quantization.placement import Placer


class Target(NamedTuple):
    """The rules of one runtime.

    ``is_symmetric``: activations are INT8 with a zero point of 0, not UINT8 with any.
    ``fuses_outputs``: an integer kernel needs a quantizer on its output, and an INT32 bias.
    ``dense_bits``: the bits that 8-bit weights may use outside depthwise convolutions.
    ``weight_bits``: the widths in which it takes weights.
    ``integer_layers``: picks the layers that should compute in integers. It takes the graph, a
    placer for all layers, and each tensor's bytes per image. Without it, all layers do.
    ``folds_float_layers``: the other layers store their weights in a form that loads as float.
    ``fuses_factors``: a Mul before a quantizer costs no time, so equalisation is free.
    ``needs_fixed_size``: a module is exported for one height and width.
    ``finish``: last edits to the finished graph, which keep its function.
    """

    is_symmetric: bool
    fuses_outputs: bool
    dense_bits: int
    weight_bits: tuple[int, ...]
    integer_layers: Callable[[Graph, Placer, Mapping[str, float]], list[Layer]] | None = None
    folds_float_layers: bool = False
    fuses_factors: bool = False
    needs_fixed_size: bool = False
    finish: Callable[[Graph], None] | None = None

    @property
    def overflows_on_x86(self) -> bool:
        """Whether its weights use all 8 bits, so that ONNX Runtime must run it as ``exact``."""
        return self.dense_bits == 8

    def placer(self, graph: Graph, sizes: Mapping[str, float]) -> Placer:
        """The placer for the layers that compute in integers in this runtime."""
        for_all = Placer(graph, find_layers(graph), fuses_outputs=self.fuses_outputs)
        if self.integer_layers is None:
            return for_all
        layers = self.integer_layers(graph, for_all, sizes)
        return Placer(graph, layers, fuses_outputs=self.fuses_outputs)

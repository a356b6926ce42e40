"""What a runtime may ask of a quantized file."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from deepinv.compression.quantization.graph import Graph
from deepinv.compression.quantization.layers import Layer
from deepinv.compression.quantization.placement import Placer


class Target(NamedTuple):
    """The rules of one runtime.

    ``is_symmetric``: activations are INT8 with a zero point of 0, not UINT8 with any.
    ``fuses_outputs``: an integer kernel needs a quantizer on its output, and an INT32 bias.
    ``dense_bits``: the bits that 8-bit weights may use outside depthwise convolutions.
    ``integer_layers``: those that should compute in integers, given each tensor's bytes per image.
    ``folds_float_layers``: the others store their weights in a form that loads as float.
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
    finish: Callable[[Graph], None] = lambda _: None

    def placer(self, graph: Graph, sizes: Mapping[str, float]) -> Placer:
        placer = Placer(graph, self.fuses_outputs)
        if self.integer_layers is not None:
            placer.layers = self.integer_layers(graph, placer, sizes)
        return placer

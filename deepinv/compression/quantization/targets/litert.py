"""LiteRT on a CPU, where XNNPACK runs the graph. ``models/litert/`` writes the file.

A sigmoid is a table there, so a SiLU stays in integers. A hard-swish or PReLU is faster in float,
but all maps are NHWC, so the conversions around it cost little, and only light blocks stay in
float. Those keep INT8 weights, which become float as the file loads.
"""

from collections.abc import Mapping
from itertools import takewhile

from deepinv.compression.quantization.graph import Graph
from deepinv.compression.quantization.integer_placement import GatePlacer
from deepinv.compression.quantization.layers import Layer
from deepinv.compression.quantization.placement import Placer
from deepinv.compression.quantization.targets.blocks import Costs, faster_layers
from deepinv.compression.quantization.targets.rules import Target
from deepinv.models.litert.conversion import OPSET

# From the times of single operators in LiteRT 2.4 on one x86 core, where a multiplication in
# integers saves 0.005 ns. A conversion takes 0.04 ns, and about half of them come with a Mul.
_COSTS = Costs(output=8, border=16, linear_border=16, has_hybrid_convolutions=True)
_LIGHT_STEM = 27  # weights for each output, as in a 3 by 3 filter over three colours


def _light_stem(layers: list[Layer]) -> list[Layer]:
    """A light first convolution and the depthwise ones after it.

    Integers save them next to no time, and every later layer would inherit their noise.
    """
    first, *later = layers
    if not first.is_convolution or first.width > _LIGHT_STEM:
        return []
    return [first, *takewhile(lambda layer: layer.is_depthwise, later)]


def _integer_layers(graph: Graph, placer: Placer, sizes: Mapping[str, float]) -> list[Layer]:
    after_stem = placer.layers[len(_light_stem(placer.layers)) :]
    return faster_layers(
        _COSTS, graph, GatePlacer(graph, after_stem, fuses_outputs=True, sizes=sizes), sizes
    )


RULES = Target(
    is_symmetric=False,  # the file's INT8 codes are the graph's UINT8 ones, less 128
    fuses_outputs=True,
    dense_bits=8,  # XNNPACK widens the products where a processor could overflow
    weight_bits=(8,),
    placer_type=GatePlacer,
    integer_layers=_integer_layers,
    needs_fixed_size=True,
    oldest_opset=OPSET,
    writes_tflite=True,
    offers_integer_only=True,
)

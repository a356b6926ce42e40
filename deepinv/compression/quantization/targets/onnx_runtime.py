"""ONNX Runtime on an x86 processor: integers only where they beat float.

It has no integer kernel for hard-swish, SiLU or PReLU. Around each, it converts the tensor to
float and back and changes its layout, which costs more than a light convolution saves. Such layers
keep INT8 weights, and compute in float.
"""

from functools import partial

import numpy as np
from onnx import TensorProto

from deepinv.compression.quantization.graph import Graph, new_node
from deepinv.compression.quantization.targets import generic
from deepinv.compression.quantization.targets.blocks import Costs, faster_layers

_COSTS = Costs(output=48, border=512, linear_border=96, has_hybrid_convolutions=False)
_SMALL_TABLE = 256  # with no more indices than this, a narrower type saves less than its Cast takes


def _narrow_indices(graph: Graph) -> None:
    """Store large INT64 constants in 8 or 16 bits, with a Cast that the runtime folds as it loads.

    Tables of indices, such as an adaptive pool's, can take more space than the INT8 weights.
    """
    for name, table in list(graph.constants.items()):
        if table.dtype != np.int64 or table.size <= _SMALL_TABLE:
            continue
        if np.abs(table).max() > np.iinfo(np.int16).max:
            continue
        fits_byte = table.min() >= 0 and table.max() <= np.iinfo(np.uint8).max
        narrow = table.astype(np.uint8 if fits_byte else np.int16)
        constant = graph.set_constant(f"{name}/narrow", narrow)
        cast = new_node("Cast", [constant], name, name="", to=TensorProto.INT64)
        graph.nodes.insert_before(graph.nodes[0], cast)
        graph.replace_constant_by(cast)


RULES = generic.RULES._replace(
    integer_layers=partial(faster_layers, _COSTS),
    folds_float_layers=True,
    offers_integer_only=False,
    finish=_narrow_indices,
)

"""The translation of each ONNX operator, as opset 20 defines it."""

from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from typing import NamedTuple

from deepinv.models.litert.operators import arithmetic, layers, movement, reductions, resampling
from deepinv.models.litert.operators.call import Call
from deepinv.models.litert.values import Value


class Integers(Enum):
    """What a translation does with INT8 inputs."""

    NEVER = auto()  # it gets them dequantized
    SLOWLY = auto()  # as FAST, but only in a file that must have no float operator
    FAST = auto()  # it computes in integers if all its inputs and its output are quantized
    ALWAYS = auto()  # it gets them as they are: it only moves values, or it is a layer


class Translation(NamedTuple):
    """``size_input`` is the index of an input whose values set the shape of the node's output."""

    write: Callable[[Call], Value | list[Value]]
    integers: Integers = Integers.NEVER
    size_input: int | None = None


_FAST, _SLOWLY, _ALWAYS = Integers.FAST, Integers.SLOWLY, Integers.ALWAYS
_sigmoid = partial(arithmetic.with_fixed_grid, "LOGISTIC", arithmetic.PROBABILITY_GRID)
_tanh = partial(arithmetic.with_fixed_grid, "TANH", arithmetic.TANH_GRID)

TRANSLATIONS = {
    "Abs": Translation(partial(arithmetic.unary, "ABS"), _SLOWLY),
    "Add": Translation(partial(arithmetic.folded, "ADD"), _FAST),
    "And": Translation(partial(arithmetic.folded, "LOGICAL_AND")),
    "ArgMax": Translation(partial(movement.extreme_index, "ARG_MAX"), _ALWAYS),
    "ArgMin": Translation(partial(movement.extreme_index, "ARG_MIN"), _ALWAYS),
    "AveragePool": Translation(resampling.average_pool, _FAST),
    "BatchNormalization": Translation(reductions.batch_normalization, _FAST),
    "Cast": Translation(movement.cast, _ALWAYS),
    "Ceil": Translation(partial(arithmetic.unary, "CEIL")),
    "Clip": Translation(arithmetic.clip, _FAST),
    "Concat": Translation(movement.concat, _FAST),
    "Conv": Translation(layers.conv, _ALWAYS),
    "ConvTranspose": Translation(layers.conv_transpose, _ALWAYS),
    "Cos": Translation(partial(arithmetic.unary, "COS")),
    "DepthToSpace": Translation(movement.depth_to_space, _ALWAYS),
    "Div": Translation(arithmetic.div, _FAST),
    "Dropout": Translation(movement.reshape, _ALWAYS),
    "Elu": Translation(arithmetic.elu, _FAST),
    "Equal": Translation(partial(arithmetic.comparison, "EQUAL")),
    "Erf": Translation(arithmetic.erf),
    "Exp": Translation(partial(arithmetic.unary, "EXP"), _SLOWLY),
    "Expand": Translation(movement.tile, _ALWAYS, size_input=1),
    "Flatten": Translation(movement.reshape, _ALWAYS),
    "Floor": Translation(partial(arithmetic.unary, "FLOOR")),
    "Gather": Translation(movement.gather, _ALWAYS),
    "GatherElements": Translation(movement.gather_elements, _ALWAYS),
    "GatherND": Translation(movement.gather_nd, _ALWAYS),
    "Gelu": Translation(arithmetic.gelu, _SLOWLY),
    "Gemm": Translation(layers.gemm, _ALWAYS),
    "GlobalAveragePool": Translation(partial(reductions.global_pool, "MEAN"), _FAST),
    "GlobalMaxPool": Translation(partial(reductions.global_pool, "REDUCE_MAX"), _ALWAYS),
    "Greater": Translation(partial(arithmetic.comparison, "GREATER")),
    "GreaterOrEqual": Translation(partial(arithmetic.comparison, "GREATER_EQUAL")),
    "HardSigmoid": Translation(arithmetic.hard_sigmoid, _FAST),
    "HardSwish": Translation(partial(arithmetic.unary, "HARD_SWISH"), _SLOWLY),
    "Identity": Translation(movement.reshape, _ALWAYS),
    "InstanceNormalization": Translation(reductions.instance_normalization),
    "LRN": Translation(reductions.lrn),
    "LayerNormalization": Translation(reductions.layer_normalization),
    "LeakyRelu": Translation(arithmetic.leaky_relu, _FAST),
    "Less": Translation(partial(arithmetic.comparison, "LESS")),
    "LessOrEqual": Translation(partial(arithmetic.comparison, "LESS_EQUAL")),
    "Log": Translation(partial(arithmetic.unary, "LOG")),
    "LogSoftmax": Translation(reductions.log_softmax),
    "LpNormalization": Translation(reductions.lp_normalization),
    "MatMul": Translation(layers.mat_mul, _ALWAYS),
    "Max": Translation(partial(arithmetic.extreme, "MAXIMUM"), _SLOWLY),
    "MaxPool": Translation(resampling.max_pool, _ALWAYS),
    "Mean": Translation(arithmetic.mean),
    "Min": Translation(partial(arithmetic.extreme, "MINIMUM"), _SLOWLY),
    "Mish": Translation(arithmetic.mish),
    "Mod": Translation(arithmetic.mod),
    "Mul": Translation(arithmetic.mul, _FAST),
    "Neg": Translation(arithmetic.neg, _FAST),
    "Not": Translation(partial(arithmetic.unary, "LOGICAL_NOT")),
    "Or": Translation(partial(arithmetic.folded, "LOGICAL_OR")),
    "PRelu": Translation(arithmetic.prelu, _SLOWLY),
    "Pad": Translation(movement.pad, _ALWAYS),
    "Pow": Translation(arithmetic.pow_),
    "Reciprocal": Translation(arithmetic.reciprocal),
    "ReduceL2": Translation(reductions.reduce_l2),
    "ReduceMax": Translation(partial(reductions.reduce, "REDUCE_MAX"), _ALWAYS),
    "ReduceMean": Translation(partial(reductions.reduce, "MEAN"), _FAST),
    "ReduceMin": Translation(partial(reductions.reduce, "REDUCE_MIN"), _ALWAYS),
    "ReduceProd": Translation(partial(reductions.reduce, "REDUCE_PROD")),
    "ReduceSum": Translation(partial(reductions.reduce, "SUM"), _FAST),
    "Relu": Translation(arithmetic.relu, _FAST),
    "Reshape": Translation(movement.reshape, _ALWAYS, size_input=1),
    "Resize": Translation(resampling.resize, _FAST, size_input=3),
    "Round": Translation(partial(arithmetic.unary, "ROUND")),
    "Sigmoid": Translation(_sigmoid, _FAST),
    "Sign": Translation(partial(arithmetic.unary, "SIGN")),
    "Sin": Translation(partial(arithmetic.unary, "SIN")),
    "Slice": Translation(movement.slice_, _ALWAYS),
    "Softmax": Translation(reductions.softmax, _SLOWLY),
    "Softplus": Translation(arithmetic.softplus),
    "SpaceToDepth": Translation(movement.space_to_depth, _ALWAYS),
    "Split": Translation(movement.split, _ALWAYS, size_input=1),
    "Sqrt": Translation(partial(arithmetic.unary, "SQRT")),
    "Squeeze": Translation(movement.reshape, _ALWAYS, size_input=1),
    "Sub": Translation(partial(arithmetic.folded, "SUB"), _FAST),
    "Sum": Translation(partial(arithmetic.folded, "ADD")),
    "Tanh": Translation(_tanh, _FAST),
    "Tile": Translation(movement.tile, _ALWAYS, size_input=1),
    "TopK": Translation(movement.top_k, size_input=1),
    "Transpose": Translation(movement.transpose, _ALWAYS),
    "Unsqueeze": Translation(movement.reshape, _ALWAYS, size_input=1),
    "Where": Translation(movement.where),
}

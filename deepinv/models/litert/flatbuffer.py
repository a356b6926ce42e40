"""Serialise tensors and the operators between them as a ``.tflite`` file."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from deepinv.errors import UserError
from deepinv.models.litert import package
from deepinv.models.litert.tensors import Array, Operator, Tensor

_SCHEMA_VERSION = 3
_IDENTIFIER = b"TFL3"
_SIGNATURE = "serving_default"  # the name that LiteRT's own converters give it
_ALIGNMENT = 16  # of a constant's bytes, as the schema asks
# The table of options of each operator that is written with some.
_OPTION_TABLES = {
    "ADD": "Add",
    "ARG_MAX": "ArgMax",
    "ARG_MIN": "ArgMin",
    "AVERAGE_POOL_2D": "Pool2D",
    "BATCH_MATMUL": "BatchMatMul",
    "CONCATENATION": "Concatenation",
    "CONV_2D": "Conv2D",
    "DEPTHWISE_CONV_2D": "DepthwiseConv2D",
    "DIV": "Div",
    "FULLY_CONNECTED": "FullyConnected",
    "GATHER": "Gather",
    "GELU": "Gelu",
    "LEAKY_RELU": "LeakyRelu",
    "LOCAL_RESPONSE_NORMALIZATION": "LocalResponseNormalization",
    "MAX_POOL_2D": "Pool2D",
    "MEAN": "Reducer",
    "MUL": "Mul",
    "REDUCE_MAX": "Reducer",
    "REDUCE_MIN": "Reducer",
    "REDUCE_PROD": "Reducer",
    "RESIZE_BILINEAR": "ResizeBilinear",
    "RESIZE_NEAREST_NEIGHBOR": "ResizeNearestNeighbor",
    "SOFTMAX": "Softmax",
    "SUB": "Sub",
    "SUM": "Reducer",
    "TRANSPOSE_CONV": "TransposeConv",
}
# The options whose values are given by name, each with the schema's class of those names.
_ENUMERATIONS = {
    "fusedActivationFunction": "ActivationFunctionType",
    "outputType": "TensorType",
    "padding": "Padding",
}


def _needed_operators(outputs: Iterable[Tensor]) -> list[Operator]:
    """The operators on which the ``outputs`` depend, in the order of execution."""
    needed: set[Operator] = set()
    pending = list(outputs)
    while pending:
        operator = pending.pop().producer
        if operator is not None and operator not in needed:
            needed.add(operator)
            pending.extend(operator.inputs)
    return sorted(needed, key=lambda operator: operator.position)


def _builder() -> Any:
    """A builder that aligns arrays, and stores equal ones once, such as rows of zero points."""
    offsets: dict[tuple[str, bytes], int] = {}

    class Builder(package.flatbuffers().Builder):  # type: ignore[misc]
        def CreateNumpyVector(self, array: Array) -> int:
            key = array.dtype.str, array.tobytes()
            if key not in offsets:
                if array.dtype == np.uint8:
                    self.Prep(_ALIGNMENT, array.nbytes)
                offsets[key] = super().CreateNumpyVector(array)
            return offsets[key]

    return Builder()


class _Tables:
    """The lists of a file, to which its other parts refer by index."""

    def __init__(self, names: Mapping[Tensor, str]) -> None:
        self._schema = package.schema()
        self._names = names
        self._indices: dict[Tensor, int] = {}
        self.tensors: list[Any] = []
        self.buffers = [self._schema.BufferT()]  # the first is empty, for tensors without data
        self.operator_names: list[str] = []

    def buffer_index(self, content: bytes) -> int:
        self.buffers.append(self._schema.BufferT(data=np.frombuffer(content, np.uint8)))
        return len(self.buffers) - 1

    def _quantization(self, tensor: Tensor) -> Any:
        if tensor.grid is not None:
            scales, zero, axis = np.array([tensor.grid.scale]), tensor.grid.zero, 0
        elif tensor.channel_scales is not None:
            scales, zero, axis = tensor.channel_scales.scales, 0, tensor.channel_scales.axis
        else:
            return None
        return self._schema.QuantizationParametersT(
            scale=scales.astype(np.float32),
            zeroPoint=np.full(len(scales), zero, np.int64),
            quantizedDimension=axis,
        )

    def tensor_index(self, tensor: Tensor) -> int:
        if tensor in self._indices:
            return self._indices[tensor]
        type_code = getattr(self._schema.TensorType, tensor.dtype.name.upper(), None)
        if type_code is None:
            raise UserError(f"LiteRT has no tensors of {tensor.dtype}")
        index = self._indices[tensor] = len(self.tensors)
        self.tensors.append(
            self._schema.TensorT(
                name=self._names.get(tensor, f"#{index}"),
                shape=np.array(tensor.shape, np.int32),
                type=type_code,
                buffer=0 if tensor.data is None else self.buffer_index(tensor.data.tobytes()),
                quantization=self._quantization(tensor),
            )
        )
        return index

    def operator(self, operator: Operator) -> Any:
        schema = self._schema
        if operator.name not in self.operator_names:
            self.operator_names.append(operator.name)
        written = schema.OperatorT(
            opcodeIndex=self.operator_names.index(operator.name),
            inputs=[self.tensor_index(tensor) for tensor in operator.inputs],
            outputs=[self.tensor_index(tensor) for tensor in operator.outputs],
        )
        if operator.name in _OPTION_TABLES:
            options = dict(operator.options)
            for key in options.keys() & _ENUMERATIONS.keys():
                options[key] = getattr(getattr(schema, _ENUMERATIONS[key]), options[key])
            table = f"{_OPTION_TABLES[operator.name]}Options"
            written.builtinOptionsType = getattr(schema.BuiltinOptions, table)
            written.builtinOptions = getattr(schema, f"{table}T")(**options)
        return written

    def operator_codes(self) -> list[Any]:
        operators = self._schema.BuiltinOperator
        largest_in_old_field = operators.PLACEHOLDER_FOR_GREATER_OP_CODES
        codes = [getattr(operators, name) for name in self.operator_names]
        return [
            self._schema.OperatorCodeT(
                builtinCode=code, deprecatedBuiltinCode=min(code, largest_in_old_field)
            )
            for code in codes
        ]

    def signature_entries(self, tensors: Mapping[str, Tensor]) -> list[Any]:
        return [
            self._schema.TensorMapT(name=name, tensorIndex=self.tensor_index(tensor))
            for name, tensor in tensors.items()
        ]


def serialize(
    inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor], metadata: Mapping[str, bytes]
) -> bytes:
    """The file that computes the ``outputs`` from the ``inputs``, which keep names and order."""
    schema = package.schema()
    tables = _Tables({tensor: name for name, tensor in (*outputs.items(), *inputs.items())})
    signature = schema.SignatureDefT(
        signatureKey=_SIGNATURE,
        inputs=tables.signature_entries(inputs),
        outputs=tables.signature_entries(outputs),
    )
    operators = [tables.operator(operator) for operator in _needed_operators(outputs.values())]
    entries = [
        schema.MetadataT(name=name, buffer=tables.buffer_index(content))
        for name, content in metadata.items()
    ]
    graph = schema.SubGraphT(
        name="main",
        tensors=tables.tensors,
        operators=operators,
        inputs=[entry.tensorIndex for entry in signature.inputs],
        outputs=[entry.tensorIndex for entry in signature.outputs],
    )
    model = schema.ModelT(
        version=_SCHEMA_VERSION,
        description="deepinv",
        operatorCodes=tables.operator_codes(),
        subgraphs=[graph],
        buffers=tables.buffers,
        metadata=entries,
        signatureDefs=[signature],
    )
    builder = _builder()
    builder.Finish(model.Pack(builder), _IDENTIFIER)
    return bytes(builder.Output())

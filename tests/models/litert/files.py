"""Build graphs, write them for LiteRT, and look into the files."""

import numpy as np
import onnx

from deepinv.models.litert import package
from deepinv.models.litert.conversion import OPSET, Example, convert
from deepinv.models.litert.runtime import LiteRtModule
from deepinv.models.onnx.runtime import Level, open_session


def graph_from(text, constants, shape, rng):
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : {OPSET}]> g (float{list(shape)} x) => (y) {{{text}}}'
    )
    read = {name for node in model.graph.node for name in node.input}
    for name in sorted(read & constants.keys()):
        value = constants[name]
        value = rng.standard_normal(value) if isinstance(value, tuple) else np.asarray(value)
        value = value.astype(np.float32) if value.dtype == np.float64 else value
        model.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
    return onnx.shape_inference.infer_shapes(model, data_prop=True)


def in_onnx_runtime(model, x):
    return open_session(model.SerializeToString(), Level.ORT_DISABLE_ALL).run(None, {"x": x})


def written(model, x, **options):
    return convert(model, Example({"x": x}, "x"), **options)


def in_litert(file, x):
    return LiteRtModule(file).run({"x": x.transpose(0, 2, 3, 1)})


def operators_of(file):
    """The name of each operator, and whether it reads or writes a float tensor."""
    schema = package.schema()
    model = schema.ModelT.InitFromPackedBuf(file)
    (graph,) = model.subgraphs
    names = {code: name for name, code in vars(schema.BuiltinOperator).items()}
    operators = []
    for operator in graph.operators:
        types = [graph.tensors[index].type for index in (*operator.inputs, *operator.outputs)]
        name = names[model.operatorCodes[operator.opcodeIndex].builtinCode]
        operators.append((name, schema.TensorType.FLOAT32 in types))
    return operators


def float_operators_of(file):
    return [name for name, is_float in operators_of(file) if is_float]

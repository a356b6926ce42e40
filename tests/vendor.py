"""An ONNX classifier as an old exporter writes it: a batch of 1, and weights among its inputs."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


def vendor_file(folder, opset, *, nhwc=False, folded=False, activation="Relu"):
    rng = np.random.default_rng(0)
    shapes = {
        "w": (6, 3, 3, 3),
        "b": (6,),
        "scale": (6,),
        "mean": (6,),
        "var": (6,),
        "head": (4, 6),
        "c": (4,),
    }
    weights = {k: rng.normal(0, 0.5, shape).astype(np.float32) for k, shape in shapes.items()}
    weights |= {"var": 1 + weights["var"] ** 2, "row": np.array([1, -1])}
    nodes = [
        helper.make_node("Transpose", ["data"], ["x"], perm=[0, 3, 1, 2] if nhwc else [0, 1, 2, 3]),
        helper.make_node("Conv", ["x", "w"], ["conv"], pads=[1] * 4, kernel_shape=[3, 3]),
        helper.make_node("Identity", ["conv"], ["norm"])
        if folded
        else helper.make_node(
            "BatchNormalization", ["conv", "scale", "b", "mean", "var"], ["norm"]
        ),
        helper.make_node(activation, ["norm"], ["maps"]),
        helper.make_node("GlobalAveragePool", ["maps"], ["pooled"]),
        helper.make_node("Reshape", ["pooled", "row"], ["features"]),
        helper.make_node("Gemm", ["features", "head", "c"], ["scores"], transB=1),
    ]
    constants = [
        numpy_helper.from_array(v, k)
        for k, v in weights.items()
        if any(k in one.input for one in nodes)
    ]

    def value(name, shape, kind=TensorProto.FLOAT):
        return helper.make_tensor_value_info(name, kind, shape)

    inputs = [value("data", [1, 8, 12, 3] if nhwc else [1, 3, 8, 12])]
    inputs += [value(one.name, one.dims, one.data_type) for one in constants] * (opset < 11)
    graph = helper.make_graph(
        nodes, "net", inputs, [value("scores", [1, 4]), value("maps", [1, 6, 8, 12])], constants
    )
    version = {9: 4, 13: 7, 21: 10}[opset]
    onnx.save(
        helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=version
        ),
        folder / "net.onnx",
    )
    return folder / "net.onnx"

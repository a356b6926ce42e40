"""ONNX files as exporters write them."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tests.compression.quantization.graphs import build


def vendor_file(folder, opset, *, nhwc=False, folded=False, activation="Relu"):
    """A classifier from an old exporter: a batch of 1, and weights among its inputs."""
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


def around(middle, opset=13, channels=8, first="", **constants):
    """``middle`` takes a to b, between two convolutions."""
    body = f"a = Conv{first}(x, wa) {middle} c = Conv(b, wc) y = Flatten(c)"
    return build(body, opset=opset, wa=(8, 3, 3, 3), wc=(2, channels, 1, 1), **constants)


def weights_in_nodes():
    """As Paddle writes them, with free axes, and with a scale and a hard-swish spelled out."""
    swish = "s = Mul(gain, a) t = Add(s, shift) u = Add(t, three) v = Clip(u, zero, six)"
    numbers = {"gain": [1.5], "shift": (8, 1, 1), "three": 3.0, "zero": 0.0, "six": 6.0}
    model = around(f"{swish} p = Mul(t, v) b = Div(p, six)", 12, **numbers)
    for one in model.graph.initializer:
        model.graph.node.insert(0, helper.make_node("Constant", [], [one.name], value=one))
    del model.graph.initializer[:]
    axes = model.graph.input[0].type.tensor_type.shape.dim
    axes[0].dim_value, axes[2].dim_param, axes[3].dim_param = -1, "height", "width"
    helper.set_model_props(model, {"character": "a\n/\n\\\nb"})
    return model


def yolo_style():
    """Nameless nodes, and some that the upgrade to opset 13 must rewrite."""
    middle = "l, r = Split<axis=1, split=[4,4]>(a) s = Softmax<axis=1>(l) b = Concat<axis=1>(s, r)"
    model = around(middle, 11)
    for index, node in enumerate(model.graph.node):
        node.name = "Conv_1" if index == 1 else ""
    return model


def bytes_and_a_factor():
    model = build(
        "f = Cast<to=1>(x) a = Conv(f, wa) r = Relu(a) c = Conv(r, wc) b = Flatten(c) "
        "y = Mul(b, factor)",
        opset=13,
        **{"wa": (8, 3, 3, 3), "wc": (2, 8, 1, 1)},
    )
    model.graph.input[0].type.tensor_type.elem_type = TensorProto.UINT8
    model.graph.input.insert(
        0, helper.make_tensor_value_info("factor", TensorProto.FLOAT, ["N", 1])
    )
    return model


_RESIZE = 'b = Resize<mode="linear", coordinate_transformation_mode="asymmetric">(a, , twice)'
FILES = {
    "weights_in_nodes": weights_in_nodes,
    "yolo_style": yolo_style,
    "shared_weights": lambda: around(
        "v = Identity(w) m = Conv(a, w) b = Conv(m, v)", w=(8, 8, 1, 1)
    ),
    "gelu": lambda: around("b = Gelu(a)", 20),
    "same_upper": lambda: around(
        'b = MaxPool<auto_pad="SAME_LOWER", kernel_shape=[2,2]>(a)',
        first='<auto_pad="SAME_UPPER", strides=[2,2]>',
    ),
    "one_bound": lambda: around("b = Clip(a, , six)", six=0.5),
    "asymmetric_resize": lambda: around(_RESIZE, twice=[1.0, 1, 2, 2]),
    "split": lambda: around("l, r = Split<axis=1, num_outputs=2>(a) b = Mul(l, r)", 18, 4),
    "depth_to_space": lambda: around('b = DepthToSpace<blocksize=2, mode="DCR">(a)', channels=2),
    "space_to_depth": lambda: around("b = SpaceToDepth<blocksize=2>(a)", channels=32),
    "group_norm": lambda: around(
        "b = GroupNormalization<num_groups=2>(a, g, s)", 21, g=(8,), s=(8,)
    ),
    "faint_sigmoid": lambda: build(
        "a = Conv(x, w, low) y = Sigmoid(a)", "float[N,1,8,8] y", w=(1, 3, 1, 1), low=[-13.0]
    ),
}
WITHOUT_GRADIENT = {
    "asymmetric_resize": "Resize",
    "depth_to_space": "DepthToSpace",
    "space_to_depth": "SpaceToDepth",
}

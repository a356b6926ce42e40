"""Tiny float graphs, and the means to quantize and run them."""

import zlib
from collections import Counter
from functools import cache

import numpy as np
import onnx
import torch

from deepinv.compression.quantization.damage import Measure
from deepinv.compression.quantization.graph import Graph
from deepinv.compression.quantization.quantizer import Quantizer
from deepinv.distributed.group import Group
from deepinv.distributed.launch import World
from deepinv.execution.progress import Silent
from deepinv.models.onnx.runtime import OnnxModule, open_session


def build(body, outputs="float[N,?] y", batch="N", opset=21, **constants):
    """A graph of the input ``x``. A tuple among the ``constants`` is the shape of random ones."""
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["" : {opset}]>'
        f"g (float[{batch},3,8,8] x) => ({outputs}) {{ {body} }}"
    )
    for node in model.graph.node:
        node.name = node.output[0]
    for name, value in constants.items():
        value = weights(name, *value) if isinstance(value, tuple) else np.asarray(value)
        value = value.astype(np.float32) if value.dtype == np.float64 else value
        model.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
    return model


def weights(name, *shape):
    values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape)
    return values / np.sqrt(np.prod(shape[1:]))


def residual():
    return build(
        """a = Conv<pads=[1,1,1,1]>(x, wa, ba)  ar = Relu(a)
        p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(ar)
        b = Conv<pads=[1,1,1,1]>(p, wb)  br = Relu(b)  c = Conv<pads=[1,1,1,1]>(br, wc)
        s = Add(c, p)  sr = Relu(s)  d = Conv(sr, wd)  dr = Relu(d)
        m = GlobalAveragePool(dr)  f = Flatten(m)  y = Gemm<transB=1>(f, we, be)""",
        **{"wa": (16, 3, 3, 3), "ba": (16,), "wb": (16, 16, 3, 3), "wc": (16, 16, 3, 3)},
        **{"wd": (16, 16, 1, 1), "we": (5, 16), "be": (5,)},
    )


def mobile(spread=50):
    """Channels whose ranges differ by ``spread``, around depthwise layers and a gate."""
    sizes = np.geomspace(1, spread, 8).reshape(8, 1, 1, 1)
    return build(
        """a = Conv(x, wa)  ah = HardSwish(a)  b = Conv<group=8, pads=[1,1,1,1]>(ah, wb)
        m = GlobalAveragePool(b)  g = Conv(m, wg)  gs = Sigmoid(g)  e = Mul(b, gs)
        c = Conv(e, wc)  cr = Relu(c)  d = Conv<group=8, pads=[1,1,1,1]>(cr, wd)
        h = Conv(d, wh)  hl = Clip(h, zero, six)  i = Conv(hl, wi)
        f = Flatten(i)  y = Gemm<transB=1>(f, we)""",
        wa=weights("wa", 8, 3, 1, 1) * sizes,
        wb=weights("wb", 8, 1, 3, 3) / sizes,
        wc=weights("wc", 8, 8, 1, 1) * sizes,
        wd=weights("wd", 8, 1, 3, 3) / sizes,
        **{"wg": (8, 8, 1, 1), "wh": (8, 8, 1, 1), "wi": (2, 8, 1, 1), "we": (5, 128)},
        **{"zero": 0.0, "six": 6.0},
    )


def transformer():
    """A block whose attention has an additive mask of -inf."""
    return build(
        """p = Conv<strides=[2,2]>(x, wp)  r = Reshape(p, shape)  t = Transpose<perm=[0,2,1]>(r)
        n = LayerNormalization(t, gain, shift)  q = MatMul(n, wq)  k = MatMul(n, wk)
        v = MatMul(n, wv)  kt = Transpose<perm=[0,2,1]>(k)  s = MatMul(q, kt)  m = Add(s, mask)
        a = Softmax(m)  o = MatMul(a, v)  u = MatMul(o, wu)  ub = Add(bu, u)  z = Add(t, ub)
        l = LayerNormalization(z, gain, shift)  h = MatMul(l, wh)  g = Gelu(h)  d = MatMul(g, wd)
        w = Add(l, d)  y = Flatten(w)""",
        shape=[0, 12, 16],
        mask=np.triu(np.full((16, 16), -np.inf), 1),
        gain=np.geomspace(0.1, 1.5, 12),
        shift=weights("shift", 12) / 10,
        **{"wp": (12, 3, 2, 2), "bu": (12,), "wh": (12, 20), "wd": (20, 12)},
        **dict.fromkeys(("wq", "wk", "wv", "wu"), (12, 12)),
    )


def detector():
    """A vendor's file: an old opset, one image at a time, a shuffle, and box arithmetic."""
    return build(
        """a = Conv<auto_pad="SAME_UPPER", strides=[2,2]>(x, wa)  p = PRelu(a, slope)
        n = BatchNormalization(p, gain, shift, shift, gain)  l, r = Split<axis=1>(n)
        b = Conv(r, wb)  c = Concat<axis=1>(l, b)  five = Reshape(c, groups)
        t = Transpose<perm=[0,2,1,3,4]>(five)  shape = Shape(c)  s = Reshape(t, shape)
        u = Resize(s, roi, scales)  d = Conv(u, wd)  scores = Sigmoid(d)
        e = Conv(u, we)  g = Tanh(e)  boxes = Add(g, anchors)  best = ArgMax<axis=1>(scores)""",
        "float[1,3,8,8] scores, float[1,4,8,8] boxes, int64[1,1,8,8] best",
        batch=1,
        opset=11,
        **{"wa": (8, 3, 3, 3), "slope": (8, 1, 1), "gain": np.linspace(0.5, 2, 8), "shift": (8,)},
        **{"wb": (4, 4, 1, 1), "wd": (3, 8, 1, 1), "we": (4, 8, 1, 1), "groups": [1, 2, 4, 4, 4]},
        **{"roi": np.zeros(0), "scales": [1.0, 1, 2, 2], "anchors": np.arange(8.0) * 100},
    )


def awkward():
    """Uneven padding, a dead filter, shared weights, and a grouped transposed convolution."""
    dead = weights("wa", 8, 3, 3, 2) * (np.arange(8) > 0).reshape(8, 1, 1, 1)
    return build(
        """a = Conv<pads=[1,0,0,1], strides=[2,1]>(x, wa, ba)
        b = Conv<group=8, dilations=[2,2], pads=[2,2,2,2]>(a, wb)
        c = Conv<group=2>(b, wc, ba)  r = Relu(c)  d = Conv<group=2>(r, wc, ba)
        u = ConvTranspose<group=2, strides=[2,2]>(d, wu, bu)
        n = BatchNormalization(u, gain, bu, bu, gain)  v = ConvTranspose<group=3>(n, wv, bu)
        m = GlobalAveragePool(v)  f = Flatten(m)  y = Gemm<alpha=2.0, beta=0.5>(f, we, be)""",
        **{"wa": dead, "ba": (8,), "wb": (8, 1, 3, 3), "wc": (8, 4, 1, 1), "wu": (8, 3, 2, 2)},
        **{"bu": (6,), "gain": np.linspace(0.5, 2, 6), "wv": (6, 2, 1, 1), "we": (6, 5)},
        be=(1, 5),
    )


def far_from_zero(start="t1 = Conv(x, w)", **constants):
    """A chain of convolutions, in which no grid can hold the input of t3."""
    chain = " ".join(f"t{i + 1} = Conv(t{i}, w{i})" for i in range(3, 10))
    return build(
        f"{start} t2 = Sub(t1, far) t3 = Conv(t2, w, back) {chain} y = Flatten(t10)",
        w=np.eye(3).reshape(3, 3, 1, 1),
        far=np.full((3, 1, 1), 500.0),
        back=np.full(3, 500.0),
        **{f"w{i}": np.linalg.qr(weights(f"{i}", 3, 3))[0][..., None, None] for i in range(3, 10)},
        **constants,
    )


def branching():
    """Tensors between layers that the graph also returns, or that a branch also reads."""
    sizes = np.geomspace(1, 50, 8).reshape(8, 1, 1, 1)
    return build(
        """a = Conv(x, wa)  ar = Relu(a)  b = Conv<group=8>(ar, wb)  br = Relu(b)
        c = Conv<group=8>(br, wc)  total = ReduceSum<keepdims=0>(x)  always = Greater(total, low)
        i = If<then_branch = t () => (float[N,8,8,8] p) { cr = Relu(c)  p = Add(cr, br) },
               else_branch = e () => (float[N,8,8,8] q) { q = Neg(c) }>(always)
        d = Conv(i, wd)  y = Flatten(d)""",
        "float[N,?] y, float[N,8,8,8] ar",
        wa=weights("wa", 8, 3, 1, 1) * sizes,
        wb=1 / sizes,
        **{"wc": (8, 1, 1, 1), "wd": (2, 8, 1, 1), "low": -1e9},
    )


GRAPHS = {
    make.__name__: make for make in (residual, mobile, transformer, detector, awkward, branching)
}


def sample(stream, indices):
    seeds = (zlib.crc32(f"{stream}{i}".encode()) for i in range(indices.start, indices.stop))
    return torch.stack(
        [torch.randn(3, 8, 8, generator=torch.Generator().manual_seed(seed)) for seed in seeds]
    )


def loss(outputs, reference):
    return (outputs[0] - reference[0]).flatten(1).square().sum(1) / reference[0].var()


def fit(
    model,
    bits=8,
    target="generic",
    group=None,
    progress=None,
    device="cpu",
    exclude=(),
    integer_only=False,
):
    world = World(group or Group(), torch.device(device))
    quantizer = Quantizer(
        model, weight_bits=bits, target=target, exclude=exclude, integer_only=integer_only
    )
    return quantizer.fit(
        sample, Measure(loss, lambda outputs: outputs[:1]), world, progress or Silent()
    )


@cache
def fitted(name, bits=8, target="generic"):
    return fit(GRAPHS[name](), bits, target)


def error(file, model):
    """The largest relative error of a float output, on fresh images."""
    images = sample("test", slice(0, 33))
    both = [OnnxModule(one)(images) for one in (file, model.SerializeToString())]
    pairs = zip(*(one if isinstance(one, tuple) else [one] for one in both), strict=True)
    return max(float((a - b).norm() / b.norm()) for a, b in pairs if b.is_floating_point())


def graph_of(file):
    return Graph.of(onnx.load_from_string(file))


def sources(graph, name):
    """The types of the nodes whose outputs the node ``name`` reads."""
    producers = [tensor.producer() for tensor in graph.nodes.node(name).inputs]
    return [producer.op_type for producer in producers if producer is not None]


def kernels(file, folder):
    """The operators that ONNX Runtime runs, after its own fusions."""
    open_session(file, save_as=folder / "fused.onnx")
    return Counter(node.op_type for node in onnx.load(folder / "fused.onnx").graph.node)

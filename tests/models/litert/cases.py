"""For each operator, small graphs that use it, on random shapes.

A case is ONNX text from the input ``x`` to ``y``, with its constants. A tuple among those is the
shape of random ones.
"""


def cases_of(rng):
    """By operator, its cases for an input whose shape is returned too."""
    c, h, w = 2 * rng.integers(3, 10), rng.integers(7, 12), rng.integers(7, 12)
    k, s = rng.integers(2, 4), rng.integers(1, 3)
    pads = f"pads={rng.integers(0, k, 4).tolist()}"
    window = f"kernel_shape=[{k},{k}], strides=[{s},2], {pads}"
    positive = "a = Abs(x) p = Add(a, one)"
    compared = "m = Greater(x, one) n = Less(x, k)"
    row = "r = Reshape(x, flat)"
    cases = {
        op: [(f"y = {op}(x)", {})]
        for op in (
            *("Abs", "Ceil", "Cos", "Dropout", "Erf", "Exp", "Flatten", "Floor", "HardSwish"),
            *("GlobalAveragePool", "GlobalMaxPool", "Identity", "Mish", "Neg", "Relu", "Round"),
            *("Sigmoid", "Sign", "Sin", "Softplus", "Tanh"),
        )
    }
    for op in ("Log", "Reciprocal", "Sqrt"):
        cases[op] = [(f"{positive} y = {op}(p)", {})]
    for op in ("Add", "Max", "Min", "Mul", "Sub"):
        cases[op] = [
            (f"y = {op}(x, k)", {"k": (c, 1, 1)}),
            (f"y = {op}(k, x)", {"k": (w,)}),
            (f"m = GlobalAveragePool(x) y = {op}(m, x)", {}),
        ]
    for op in ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"):
        cases[op] = [(f"r = Round(x) y = {op}(r, one)", {})]
    for op in ("And", "Or"):
        cases[op] = [(f"{compared} y = {op}(m, n)", {"k": (c, 1, w)})]
    for op in ("ArgMax", "ArgMin"):
        cases[op] = [(f"y = {op}<axis=1>(x)", {}), (f"y = {op}<axis=-2, keepdims=0>(x)", {})]
    for op in ("ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum"):
        cases[op] = [
            (f"y = {op}(x, axes)", {"axes": [1]}),
            (f"y = {op}<keepdims=0>(x, axes)", {"axes": [-1, 2]}),
        ]
    for op in ("LogSoftmax", "LpNormalization", "Softmax"):
        cases[op] = [(f"y = {op}<axis=1>(x)", {}), (f"y = {op}(x)", {})]
    for op in ("Mean", "Sum"):
        cases[op] = [(f"r = Relu(x) y = {op}(x, r, k)", {"k": (c, h, 1)})]
    cases |= {
        "AveragePool": [
            (f"y = AveragePool<{window}, ceil_mode={ceil}, count_include_pad={count}>(x)", {})
            for ceil in (0, 1)
            for count in (0, 1)
        ],
        "BatchNormalization": [
            (
                "y = BatchNormalization(x, g, b, b, v)",
                {"g": (c,), "b": (c,), "v": rng.random(c) + 1},
            )
        ],
        "Cast": [("t = Mul(x, x) y = Cast<to=6>(t)", {})],
        "Clip": [
            ("y = Clip(x, low, one)", {"low": -0.5}),
            ("a = Conv(x, k) y = Clip(a, low, high)", {"k": (4, c, 1, 1), "low": 0.0, "high": 6.0}),
        ],
        "Concat": [
            ("r = Relu(x) y = Concat<axis=1>(x, r)", {}),
            ("y = Concat<axis=-1>(k, x)", {"k": (1, c, h, 2)}),
        ],
        "Conv": [
            (f"y = Conv<strides=[{s},2], {pads}>(x, k, b)", {"k": (5, c, k, 3), "b": (5,)}),
            (f"y = Conv<group={c}, dilations=[2,1], {pads}>(x, k)", {"k": (2 * c, 1, k, k)}),
            (
                'y = Conv<group=2, strides=[2,2], auto_pad="SAME_LOWER">(x, k)',
                {"k": (4, c // 2, k, k)},
            ),
            ('y = Conv<strides=[2,2], auto_pad="SAME_UPPER">(x, k)', {"k": (4, c, k, k)}),
            ("r = Reshape(x, to) y = Conv<pads=[1,2]>(r, k)", {"to": [1, c, -1], "k": (4, c, 3)}),
        ],
        "ConvTranspose": [
            (
                f"y = ConvTranspose<strides=[2,{s}], {pads}>(x, k, b)",
                {"k": (c, 3, k, k), "b": (3,)},
            ),
            (
                f"y = ConvTranspose<group=2, strides=[2,3], output_padding=[1,2], {pads}>(x, k, b)",
                {"k": (c, 3, k, k), "b": (6,)},
            ),
            (f"y = ConvTranspose<group={c}, dilations=[2,2]>(x, k)", {"k": (c, 1, k, k)}),
            *(
                (f"y = ConvTranspose<strides=[2,2], {padding}>(x, k)", {"k": (c, 3, 3, k + 2)})
                for padding in (
                    'auto_pad="SAME_UPPER"',
                    'auto_pad="SAME_LOWER"',
                    f"output_shape=[{2 * h},{2 * w}]",
                    f"output_shape=[{2 * h},{2 * w}], output_padding=[1,0]",
                )
            ),
        ],
        "DepthToSpace": [
            (
                f'a = Conv(x, k) y = DepthToSpace<blocksize=2, mode="{mode}">(a)',
                {"k": (12, c, 1, 1)},
            )
            for mode in ("DCR", "CRD")
        ],
        "Div": [
            ("y = Div(x, k)", {"k": rng.random((c, 1, 1)) + 0.5}),
            (f"{positive} y = Div(x, p)", {}),
            ("i = ArgMax<axis=1>(x) y = Div(i, k)", {"k": 3}),
        ],
        "Elu": [("y = Elu(x)", {}), ("y = Elu<alpha=0.3>(x)", {})],
        "Expand": [("y = Expand(x, to)", {"to": [2, 1, 1, 1, 1]})],
        "Gather": [
            ("y = Gather<axis=1>(x, i)", {"i": [[3, 0], [-1, 2]]}),
            ("y = Gather<axis=2>(x, i)", {"i": -2}),
            ("i = ArgMax<axis=1>(x) y = Gather(k, i)", {"k": (c, 3)}),
        ],
        "GatherElements": [
            ("i = ArgMax<axis=1>(x) y = GatherElements<axis=1>(x, i)", {}),
            ("y = GatherElements<axis=2>(x, i)", {"i": rng.integers(-h, h, (1, c, 2, w))}),
        ],
        "GatherND": [
            ("y = GatherND(x, i)", {"i": [[[0, 1, 2], [0, -1, 0]]]}),
            ("t = Transpose(x) y = GatherND(t, i)", {"i": [[[3, 1], [3, 0]], [[-1, 1], [-1, 0]]]}),
        ],
        "Gelu": [("y = Gelu(x)", {}), ('y = Gelu<approximate="tanh">(x)', {})],
        "Gemm": [
            (f"{row} y = Gemm<transB=1>(r, k, b)", {"k": (5, w), "b": (5,)}),
            (f"{row} y = Gemm<alpha=0.5, beta=2.0>(r, k, b)", {"k": (w, 5), "b": (1, 5)}),
            (f"{row} y = Gemm<transA=1>(r, r)", {}),
        ],
        "HardSigmoid": [
            ("y = HardSigmoid(x)", {}),
            ("g = HardSigmoid<alpha=0.16666667>(x) y = Mul(g, x)", {}),
        ],
        "InstanceNormalization": [("y = InstanceNormalization(x, g, b)", {"g": (c,), "b": (c,)})],
        "LRN": [("y = LRN<size=3, alpha=0.5>(x)", {})],
        "LayerNormalization": [
            ("y = LayerNormalization(x, g, b)", {"g": (w,), "b": (w,)}),
            ("y = LayerNormalization<axis=2>(x, g)", {"g": (h, w)}),
        ],
        "LeakyRelu": [("y = LeakyRelu<alpha=0.2>(x)", {})],
        "MatMul": [
            ("m = MatMul(x, k) y = Add(b, m)", {"k": (w, 5), "b": (5,)}),
            ("t = Transpose<perm=[0,1,3,2]>(x) y = MatMul(x, t)", {}),
            ("y = MatMul(k, x)", {"k": (3, h)}),
            ("y = MatMul(x, k)", {"k": (w,)}),
        ],
        "MaxPool": [
            (f"y = MaxPool<{window}>(x)", {}),
            (f"y = MaxPool<{window}, ceil_mode=1>(x)", {}),
            (f"r = Relu(x) y = MaxPool<{window}>(r)", {}),
        ],
        "Mod": [("i = ArgMax<axis=1>(x) y = Mod(i, k)", {"k": 3})],
        "Not": [("m = Greater(x, one) y = Not(m)", {})],
        "PRelu": [("y = PRelu(x, k)", {"k": (c, 1, 1)}), ("y = PRelu(x, k)", {"k": [0.25]})],
        "Pad": [
            *(
                (f'y = Pad<mode="{mode}">(x, p)', {"p": [0, 0, 1, 2, 0, 0, 3, 0]})
                for mode in ("constant", "reflect", "edge")
            ),
            ("y = Pad(x, p, one, axes)", {"p": [1, -2, 0, 2], "axes": [1, -1]}),
        ],
        "Pow": [("y = Pow(x, k)", {"k": 2.0}), (f"{positive} y = Pow(p, k)", {"k": 1.5})],
        "Reshape": [
            ("y = Reshape(x, to)", {"to": [1, c * h, w]}),
            (
                "g = Reshape(x, to) t = Transpose<perm=[0,2,1,3,4]>(g) "
                "s = Shape(x) y = Reshape(t, s)",
                {"to": [1, 2, -1, h, w]},
            ),
        ],
        "Resize": [
            (
                f'y = Resize<mode="{mode}", coordinate_transformation_mode="{placing}", '
                f'nearest_mode="floor">(x, , {target})',
                {"scales": [1.0, 1, 2, 1.5], "sizes": [1, c, 2 * h, 3 * w]},
            )
            for mode in ("nearest", "linear")
            for placing in ("asymmetric", "half_pixel", "align_corners")
            for target in ("scales", ", sizes")
        ],
        "Slice": [
            ("y = Slice(x, a, b, axes)", {"a": [1, -5], "b": [4, 99], "axes": [1, 3]}),
            (
                "y = Slice(x, a, b, axes, by)",
                {"a": [1, -1], "b": [99, -99], "axes": [2, 1], "by": [2, -1]},
            ),
        ],
        "SpaceToDepth": [
            (
                "s = Slice(x, a, b, axes) y = SpaceToDepth<blocksize=2>(s)",
                {"a": [0, 0], "b": [4, 6], "axes": [2, 3]},
            )
        ],
        "Split": [
            ("a, b = Split<axis=1>(x, sizes) y = Concat<axis=1>(b, a)", {"sizes": [2, c - 2]})
        ],
        "Squeeze": [("y = Squeeze(x)", {})],
        "Tile": [("y = Tile(x, by)", {"by": [1, 2, 1, 3]})],
        "TopK": [("y, i = TopK<axis=1>(x, k)", {"k": [3]}), ("v, y = TopK(x, k)", {"k": [2]})],
        "Transpose": [("y = Transpose<perm=[2,0,3,1]>(x)", {}), ("y = Transpose(x)", {})],
        "Unsqueeze": [("y = Unsqueeze(x, axes)", {"axes": [2]})],
        "Where": [("m = Greater(x, one) y = Where(m, k, x)", {"k": (c, 1, 1)})],
    }
    shared = {"one": 1.0, "flat": [-1, w]}
    with_shared = {op: [(text, shared | given) for text, given in cases[op]] for op in cases}
    return with_shared, (1, int(c), int(h), int(w))

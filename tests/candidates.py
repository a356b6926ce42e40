"""Candidates for ``task=compare``, as other tools make them."""

from functools import cache

import numpy as np
import onnx
import torch

from deepinv.images.idx import read_idx
from deepinv.models import fashion
from deepinv.models.litert import package
from deepinv.models.onnx.runtime import Feed
from deepinv.models.program import quiet_exporter
from tests import tiny

FASHION = {"input_size": (1, 28, 28), "mean": 0.286, "std": 0.353, "progress": False}


@cache
def _built(factory):
    return factory()


def tiny_teacher(images):
    return _built(tiny.teacher).eval()(images)


def bundled_teacher(images):
    return _built(fashion.teacher)(images)


def ten_classes(images):
    return 4 * images.flatten(1)[:, :10] - 2


@cache
def fashion_images():
    """Real images, normalised."""
    return (read_idx(fashion.TEST_IMAGES, "t10k")[0][:32] / 255 - 0.286) / 0.353


def exported(model, example, path, *, outputs=("y",), inputs=("x",), is_fixed=False):
    free = {} if is_fixed else {name: {0: "batch"} for name in inputs}
    with quiet_exporter():
        torch.onnx.export(
            model.eval(),
            example if isinstance(example, tuple) else (example,),
            path,
            input_names=list(inputs),
            output_names=list(outputs),
            dynamic_axes=free,
            opset_version=17,
            dynamo=False,
        )
    return path


def quantized(source, path, images, form="QDQ"):
    """The file that ONNX Runtime's quantizer makes of ``source``."""
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        feeds = iter([Feed.of(onnx.load(source).graph)(images)])

        def get_next(self):
            return next(self.feeds, None)

    with quiet_exporter():
        quantization.quantize_static(
            source,
            path,
            Reader(),
            quant_format=quantization.QuantFormat[form],
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
        )
    return path


def linear_tflite(path, layer, size, *, in_integers=False, with_softmax=False):
    """A linear ``layer`` on flat NCHW images of that ``size``, as a file that takes NHWC."""
    import flatbuffers

    schema = package.schema()
    types, operators = schema.TensorType, schema.BuiltinOperator
    graph = schema.SubGraphT(tensors=[], operators=[])
    model = schema.ModelT(
        version=3, subgraphs=[graph], buffers=[schema.BufferT()], operatorCodes=[]
    )

    def tensor(shape, scale, values=None, dtype="int8", zero_point=0):
        dtype = dtype if in_integers else "float32"
        entry = schema.TensorT(
            shape=list(shape), type=getattr(types, dtype.upper()), name=f"t{len(graph.tensors)}"
        )
        if in_integers:
            entry.quantization = schema.QuantizationParametersT(
                scale=[scale], zeroPoint=[zero_point]
            )
        if values is not None:
            values = (values / scale).round() if in_integers else values
            data = np.frombuffer(values.detach().numpy().astype(dtype).tobytes(), np.uint8)
            entry.buffer = len(model.buffers)
            model.buffers.append(schema.BufferT(data=data))
        graph.tensors.append(entry)
        return len(graph.tensors) - 1

    def node(code, inputs, output, **options):
        index = len(model.operatorCodes)
        model.operatorCodes.append(
            schema.OperatorCodeT(deprecatedBuiltinCode=code, builtinCode=code)
        )
        graph.operators.append(schema.OperatorT(index, inputs, [output], **options))
        graph.outputs = [output]

    weight = layer.weight.detach().view(-1, *size).permute(0, 2, 3, 1).flatten(1)
    step, classes = float(weight.abs().max()) / 127, len(weight)
    graph.inputs = [tensor([1, *size[1:], size[0]], 1 / 60)]
    constants = [
        tensor(weight.shape, step, weight),
        tensor([classes], step / 60, layer.bias, "int32"),
    ]
    logits = tensor([1, classes], 1 / 4)
    node(operators.FULLY_CONNECTED, [*graph.inputs, *constants], logits)
    if with_softmax:
        node(
            operators.SOFTMAX,
            [logits],
            tensor([1, classes], 1 / 256, zero_point=-128),
            builtinOptionsType=schema.BuiltinOptions.SoftmaxOptions,
            builtinOptions=schema.SoftmaxOptionsT(beta=1.0),
        )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    path.write_bytes(builder.Output())
    return path

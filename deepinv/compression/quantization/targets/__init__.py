"""The forms of file that runtimes accelerate, with one file of rules for each."""

from deepinv.compression.quantization.targets import (
    generic,
    litert,
    onnx_runtime,
    open_vino,
    tensorrt,
)

TARGETS = {
    "generic": generic.RULES,
    "onnxruntime": onnx_runtime.RULES,
    "openvino": open_vino.RULES,
    "tensorrt": tensorrt.RULES,
    "litert": litert.RULES,
}

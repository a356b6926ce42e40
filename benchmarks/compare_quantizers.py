"""Our data-free INT8 file beside ONNX Runtime's and NNCF's, which both get real images.

    python benchmarks/compare_quantizers.py RUN [RUN ...] [--reduce-range]

Each RUN is a finished task=quantize of the same classifier, with labelled eval.data, as for each
task.target. The peers calibrate on every eighth of those images, and all are scored on the rest.
ONNX Runtime is set up as its manual advises: it prepares the graph, and uses reduce_range on an x86
processor without VNNI, or if you ask. It needs nncf and openvino. Run nothing beside it.
"""

import argparse
import json
import os
import platform
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import onnx
import torch
from benchmarking import opened
from torch import Tensor

from deepinv.evaluation.cost import latencies
from deepinv.images.loading import read_eval_images
from deepinv.models.onnx.graphs import ModelGraph
from deepinv.models.onnx.runtime import Feed, OnnxModule


def lacks_vnni() -> bool:
    """Whether this is an x86 processor on which sums of 8-bit products can overflow."""
    is_x86 = platform.machine().lower() in ("x86_64", "amd64")
    return is_x86 and "vnni" not in Path("/proc/cpuinfo").read_text()


def by_onnx_runtime(graph: onnx.ModelProto, images: Tensor, reduce_range: bool) -> bytes:
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):  # type: ignore[misc]
        feeds = map(Feed.of(graph.graph), images.split(1))

        def get_next(self) -> Any:
            return next(self.feeds, None)

    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
        onnx.save(graph, source)
        # Its symbolic inference of shapes is meant for transformers.
        quantization.quant_pre_process(source, source, skip_symbolic_shape=True)
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(
            source,
            result,
            Reader(),
            per_channel=True,
            activation_type=unsigned,
            reduce_range=reduce_range,
        )
        return result.read_bytes()


def by_nncf(graph: onnx.ModelProto, images: Tensor) -> bytes:
    import nncf

    data = nncf.Dataset(list(map(Feed.of(graph.graph), images.split(1))))
    result = nncf.quantize(
        graph, data, preset=nncf.QuantizationPreset.MIXED, subset_size=len(images)
    )
    return result.SerializeToString()


def in_openvino(file: bytes, image: Tensor) -> tuple[Any, str]:
    """The compiled model, and how many of its convolutions run on integers."""
    import openvino

    core = openvino.Core()
    settings = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "INFERENCE_PRECISION_HINT": "f32"}
    model = core.read_model(file)
    model.reshape(list(image.shape))
    compiled = core.compile_model(model, "CPU", settings)
    facts = [one.get_rt_info() for one in compiled.get_runtime_model().get_ops()]
    kinds = [
        one["runtimePrecision"].astype(str)
        for one in facts
        if one["layerType"].astype(str) == "Convolution"
    ]
    return compiled, f"{sum(kind in ('u8', 'i8') for kind in kinds)} of {len(kinds)}"


def call(compiled: Any, image: Tensor) -> Tensor:
    return torch.from_numpy(compiled(image.numpy())[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--reduce-range", action="store_true")
    options = parser.parse_args()
    runs, reduce_range = options.runs, options.reduce_range or lacks_vnni()
    os.environ["NNCF_CI"] = "1"  # no telemetry
    with opened(runs[0]) as (config, networks, context):
        model = networks["model"]
        data = read_eval_images(config.eval.data, model, context)
        assert data is not None
        images = (data.read(range(len(data.labels))) / 255).contiguous()
        source = ModelGraph(model, images[:2])
        graph, images = source.graph, source.feed(images).contiguous()
    targets = [json.loads((run / "summary.json").read_bytes())["target"] for run in runs]
    is_scored = torch.arange(len(images)) % 8 > 0
    runtime_name = "ONNX Runtime, reduce_range" if reduce_range else "ONNX Runtime"
    files = {
        "float": graph.SerializeToString(),
        **{
            f"deepinv, {k}": (run / "model.onnx").read_bytes()
            for k, run in zip(targets, runs, strict=True)
        },
        runtime_name: by_onnx_runtime(graph, images[~is_scored], reduce_range),
        "NNCF": by_nncf(graph, images[~is_scored]),
    }
    modules = [OnnxModule(one) for one in files.values()]
    compiled = [in_openvino(one, images[:1]) for one in files.values()]
    times = latencies([*modules, *(partial(call, one) for one, _ in compiled)], images[:1])
    print("| file | top-1 | MB | ms in ONNX Runtime | ms in OpenVINO | INT8 convolutions there |")
    print("| --- " * 6 + "|")
    for index, (name, file) in enumerate(files.items()):
        logits = torch.cat([modules[index](one) for one in images[is_scored].split(8)])
        accuracy = 100 * (logits.argmax(1) == data.labels[is_scored]).float().mean()
        print(
            f"| {name} | {accuracy:.1f}% | {len(file) / 1e6:.1f} | {times[index]:.2f} | "
            f"{times[len(files) + index]:.2f} | {compiled[index][1]} |"
        )


if __name__ == "__main__":
    main()

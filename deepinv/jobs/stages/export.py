"""The files of a compression, and what its result costs beside the original."""

import math
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from deepinv.distributed.collectives import broadcast_object
from deepinv.errors import UserError, error_context, setting, warn
from deepinv.evaluation.cost import count_macs, file_latencies, module_latencies
from deepinv.events.job import Job
from deepinv.images.noise import example_images
from deepinv.jobs.stage import OWN, Stage, State
from deepinv.models import program
from deepinv.models.image_model import ImageModel
from deepinv.models.onnx.graphs import ModelGraph, RuntimeModel
from deepinv.models.weights.loading import save_weights
from deepinv.models.wrapping import warn_of_lost_tail
from deepinv.modules.copies import frozen
from deepinv.options import CompressionOptions

_COUNT, _MILLISECONDS = "{:,}".format, "{:.2f} ms".format


def in_onnx_runtime(
    models: dict[str, ImageModel], example: Tensor, opset: int | None = None, *, warns: bool = True
) -> tuple[dict[str, float], bytes | None]:
    """The latency of each model that can be exported, and the file of the ``student``."""
    files = {}
    for role, model in models.items():
        try:
            source = ModelGraph(model, example, opset if role == "student" else None)
            files[role] = source.float_file(), source
        except UserError as error:  # the trained weights are worth saving without it
            if warns:
                warn(f"the {role} has no ONNX file, since {error}")
    times = file_latencies(list(files.values()), example[:1])
    file = files["student"][0] if "student" in files else None
    return dict(zip(files, times, strict=True)), file


def _write_program(student: ImageModel, path: Path) -> None:
    with error_context("student.safetensors is saved, but torch.export failed"):
        content = program.export_program(student)
    path.write_bytes(content)


class Export(Stage):
    """Fills ``state.files`` with a writer for each file, which ``Result.save`` calls.

    A PyTorch result is exported here, and tried at once so that a fault shows early. A quantized
    one is an ONNX file already: its stage has put its size and latency in ``state.summary``.
    """

    def __init__(self, state: State) -> None:
        super().__init__(state)
        self._is_quantized, world = state.quantizes, state.context.world
        with world.sync_errors(), error_context("torch.export cannot write the student"):
            if world.is_main and not self._is_quantized:
                program.export_program(state.models[OWN])
        if not self._is_quantized:
            warn_of_lost_tail(state.original)

    def seconds(self) -> float:
        return 0 if self._is_quantized else 10 + 130 * self.state.forward_seconds()

    def _costs(self) -> tuple[dict[str, Any], bytes | None]:
        """The summary's entries, and the student's ONNX file if the job exports one."""
        state, file = self.state, None
        student, example = state.students.get(OWN), example_images(state.original, state.context)
        if student is None:
            return {"parameters": sum(one.numel() for one in state.original.parameters())}, None
        models = {"student": student, "teacher": state.original}
        costs: dict[str, dict[str, Any]] = {
            "parameters": {k: sum(x.numel() for x in v.parameters()) for k, v in models.items()}
        }
        with frozen(student):
            costs["macs"] = {role: count_macs(model, example) for role, model in models.items()}
            if not self._is_quantized:
                opset = state.plan.task_as(CompressionOptions).opset
                costs["onnx_latency_ms"], file = in_onnx_runtime(models, example, opset)
                times = module_latencies(list(models.values()), example[:1])
                costs["latency_ms"] = dict(zip(models, times, strict=True))
        prefixes = {"student": "", "teacher": f"{state.original_name}_"}
        return {
            prefix + key: values.get(role)
            for role, prefix in prefixes.items()
            for key, values in costs.items()
        }, file

    def run(self, job: Job) -> None:
        state, world = self.state, self.state.context.world
        with world.sync_errors():
            costs = self._costs() if world.is_main else None
        figures, onnx_file = broadcast_object(costs, world.host_group)
        state.summary |= figures
        for name, model in state.models.items():
            folder = "" if name == OWN else f"controls/{name}/"
            if isinstance(model, RuntimeModel):
                state.files[f"{folder}model.onnx"] = partial(Path.write_bytes, data=model.file)
            if name in state.students and (name == OWN or not self._is_quantized):
                writer = partial(save_weights, state.students[name].network)
                state.files[f"{folder}student.safetensors"] = writer
        if not self._is_quantized:
            state.files["student.pt2"] = partial(_write_program, state.models[OWN])
        if onnx_file is not None:
            state.files["student.onnx"] = partial(Path.write_bytes, data=onnx_file)
        if state.verdict is not None:
            rows, slowdown = self._table()
            state.verdict = state.verdict._replace(
                table=state.verdict.table + rows, slowdown=slowdown
            )

    def _table(self) -> tuple[list[tuple[str, str, str]], str | None]:
        """The rows on cost of the before-and-after table, and a warning if the result is slower."""
        summary, original = self.state.summary, self.state.original_name
        deployed = "latency_ms" if self._is_quantized else "onnx_latency_ms"
        columns: dict[str, tuple[str, Any]] = {
            "parameters": ("parameters", _COUNT),
            "macs": ("multiply-accumulates", _COUNT),
            "bytes": ("size", lambda count: f"{count / 1e6:.2f} MB"),
            "latency_ms": ("latency in PyTorch", _MILLISECONDS),
        }
        columns[deployed] = "latency in ONNX Runtime", _MILLISECONDS
        rows = []
        for key, (title, form) in columns.items():
            if f"{original}_{key}" in summary:
                values = summary[f"{original}_{key}"], summary[key]
                before, after = ("n/a" if one is None else form(one) for one in values)
                rows.append((title, before, after))
        own, usual = summary.get(deployed), summary.get(f"{original}_{deployed}")
        target = summary.get("target")
        # A file for another runtime says little here, and one that computes in float is as fast.
        margin = {"openvino": math.inf, "tensorrt": math.inf, "onnxruntime": 1.1}.get(
            target or "", 1
        )
        is_uncut = summary.get("ratio") == 0 and not target
        if own is None or usual is None or own <= margin * usual or is_uncut:
            return rows, None
        what = "file is slower than float" if target else "student is slower than the original"
        advice = "Time it on the processor and runtime that you deploy on, or keep the original"
        if target == "generic":
            advice = f"{setting('target')}=onnxruntime writes a file that is not. {advice}"
        return rows, f"the {what} here, at {own:.2f} against {usual:.2f} ms. {advice}"

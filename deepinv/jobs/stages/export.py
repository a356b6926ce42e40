"""The files of a compression, and what its result costs beside the original."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from torch import Tensor, nn

from deepinv.distributed.collectives import broadcast_object
from deepinv.errors import UserError, error_context, warn
from deepinv.evaluation.cost import count_macs, file_latencies, module_latencies
from deepinv.images.noise import example_images
from deepinv.jobs import timing
from deepinv.jobs.compression_task import CompressionTask
from deepinv.jobs.job import Job
from deepinv.jobs.stage import Setup, Stage, StageResult, State, Writer
from deepinv.models import program
from deepinv.models.image_model import ImageModel
from deepinv.models.onnx.graphs import ModelGraph, RuntimeModel
from deepinv.models.weights.channel_plan import is_cut
from deepinv.models.weights.loading import save_weights
from deepinv.models.wrapping import warn_of_lost_tail
from deepinv.modules.copies import frozen
from deepinv.reporting.costs import count_row, latency_row, slowdown_warning

# The exports of a PyTorch result take about this long, and then this many timed passes follow.
_EXPORT_SECONDS = 10
_TIMED_PASSES = 130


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


def model_files(model: RuntimeModel | ImageModel) -> dict[str, Writer]:
    """The one file that holds a quantized or a trained model."""
    if isinstance(model, RuntimeModel):
        return {"model.onnx": partial(Path.write_bytes, data=model.file)}
    return {"student.safetensors": partial(save_weights, model.network)}


def _write_program(student: ImageModel, path: Path) -> None:
    with error_context("student.safetensors is saved, but torch.export failed"):
        content = program.export_program(student)
    path.write_bytes(content)


def _parameter_count(model: nn.Module) -> int:
    return sum(weight.numel() for weight in model.parameters())


class _Timings(NamedTuple):
    """The milliseconds of the student and the teacher by role, and the student's ONNX file."""

    in_pytorch: dict[str, float]
    in_onnx_runtime: dict[str, float]
    file: bytes | None


class Export(Stage):
    """Gives a writer for each file, which ``Result.save`` calls.

    A PyTorch result is exported here, and tried at once so that a fault shows early. A quantized
    one is an ONNX file already, whose size and latency its own stage has reported.
    """

    task_type = CompressionTask
    task: CompressionTask
    after = ("images",)

    def __init__(self, setup: Setup, state: State) -> None:
        super().__init__(setup, state)
        self._is_quantized, world = "quantize" in self.task.stages, self.context.world
        if self._is_quantized:
            return
        with world.sync_errors(), error_context("torch.export cannot write the student"):
            if world.is_main:
                program.export_program(state.models["module"])
        warn_of_lost_tail(setup.original)

    def seconds(self) -> float:
        if self._is_quantized:
            return 0.0
        return _EXPORT_SECONDS + _TIMED_PASSES * timing.forward_seconds(
            self.setup.original, self.context
        )

    def _sizes(self, student: ImageModel) -> StageResult:
        original, before = self.setup.original, self.task.original_name
        example = example_images(original, self.context)
        parameters = _parameter_count(original), _parameter_count(student)
        with frozen(student):
            macs = count_macs(original, example), count_macs(student, example)
        return StageResult(
            summary={
                "parameters": parameters[1],
                "macs": macs[1],
                f"{before}_parameters": parameters[0],
                f"{before}_macs": macs[0],
            },
            files=model_files(student),
            table=[count_row("parameters", *parameters), count_row("multiply-accumulates", *macs)],
        )

    def _timings(self, student: ImageModel) -> _Timings:
        """Rank 0 measures while the others wait, so that they do not compete with it."""
        world, timings = self.context.world, None
        models = {"student": student, "teacher": self.setup.original}
        with world.sync_errors(), frozen(student):
            if world.is_main:
                example = example_images(self.setup.original, self.context)
                in_onnx, file = in_onnx_runtime(models, example, self.task.opset)
                in_pytorch = module_latencies(list(models.values()), example[:1])
                timings = _Timings(dict(zip(models, in_pytorch, strict=True)), in_onnx, file)
        return broadcast_object(timings, world.host_group)

    def _exports(self, student: ImageModel) -> StageResult:
        """Those of a result that stays in float, with its latencies."""
        in_pytorch, in_onnx, file = self._timings(student)
        files: dict[str, Writer] = {"student.pt2": partial(_write_program, student)}
        if file is not None:
            files["student.onnx"] = partial(Path.write_bytes, data=file)
        before, after = in_onnx.get("teacher"), in_onnx.get("student")
        result = StageResult(
            summary={
                "onnx_latency_ms": after,
                "latency_ms": in_pytorch["student"],
                f"{self.task.original_name}_onnx_latency_ms": before,
                f"{self.task.original_name}_latency_ms": in_pytorch["teacher"],
            },
            files=files,
            table=[
                latency_row("PyTorch", in_pytorch["teacher"], in_pytorch["student"]),
                latency_row("ONNX Runtime", before, after),
            ],
        )
        is_unchanged = self.state.pruner is not None and not is_cut(student.network)
        if before is None or after is None or after <= before or is_unchanged:
            return result
        warning = slowdown_warning("student is slower than the original", after, before)
        return replace(result, slowdown=warning)

    def run(self, job: Job) -> StageResult:
        module = self.state.models["module"]
        if not self._is_quantized:
            return self._sizes(module).followed_by(self._exports(module))
        onnx_file = StageResult(files=model_files(self.state.models["onnx"]))
        if self.state.pruner is None:
            return replace(onnx_file, summary={"parameters": _parameter_count(module)})
        return onnx_file.followed_by(self._sizes(module))

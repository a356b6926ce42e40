"""The files of a compression, and what its result costs beside the original."""

import math
import time
from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import Tensor, nn

from deepinv.distributed.collectives import all_gather_objects, broadcast_object
from deepinv.errors import UserError, error_context, warn
from deepinv.evaluation.cost import FedFile, count_macs, file_latencies, module_latencies
from deepinv.files import Writer
from deepinv.images.noise import example_images
from deepinv.jobs import ratio_search, timing
from deepinv.jobs.compression_task import CompressionTask
from deepinv.jobs.job import Job
from deepinv.jobs.stage import Setup, Stage, StageResult, State
from deepinv.models import program
from deepinv.models.image_model import ImageModel
from deepinv.models.onnx.graphs import ModelGraph, RuntimeModel
from deepinv.models.weights.channel_plan import Plan, is_cut
from deepinv.models.weights.loading import save_weights
from deepinv.models.wrapping import warn_of_lost_tail
from deepinv.modules.copies import frozen
from deepinv.reporting.costs import count_row, latency_row, slowdown_warning

# An export's name is "program" for student.pt2. That of an ONNX file is "student", "teacher", or
# the ratio of a try.
Name = str | float
Outcome = FedFile | bytes | UserError  # of an export: an ONNX file, the program, or why it failed
Exporter = Callable[[], FedFile | bytes]

_ONNX_EXPORT = 2.5  # takes as long as so many exports of a program
_TIMED_PASSES = 130  # of one image, for all latencies together


def onnx_file(model: ImageModel, example: Tensor, opset: int | None = None) -> FedFile:
    source = ModelGraph(model, example, opset)
    return FedFile.of(source.float_file(), source, example)


def model_files(model: RuntimeModel | ImageModel) -> dict[str, Writer]:
    """The one file that holds a quantized or a trained model."""
    if isinstance(model, RuntimeModel):
        return {"model.onnx": partial(Path.write_bytes, data=model.file)}
    return {"student.safetensors": partial(save_weights, model.network)}


def _program(student: ImageModel) -> bytes:
    with error_context("student.safetensors is saved, but torch.export failed"):
        return program.export_program(student)


def _write_program(outcome: Outcome, path: Path) -> None:
    """A failure is raised only now, when the weights are safe."""
    if isinstance(outcome, UserError):
        raise outcome
    assert isinstance(outcome, bytes)
    path.write_bytes(outcome)


def _outcome_of(export: Exporter) -> Outcome:
    try:
        return export()
    except UserError as error:  # the trained weights are worth saving without this file
        return UserError(str(error))  # whose traceback does not keep the exporter's memory


def _parameter_count(model: nn.Module) -> int:
    return sum(weight.numel() for weight in model.parameters())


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
        self._example = example_images(setup.original, self.context)
        self._export_seconds = 0.0  # of one export, on rank 0
        if self._is_quantized:
            return
        with world.sync_errors(), error_context("torch.export cannot write the student"):
            if world.is_main:
                began = time.perf_counter()
                program.export_program(state.models["module"])
                self._export_seconds = time.perf_counter() - began
        warn_of_lost_tail(setup.original)

    def seconds(self) -> float:
        if self._is_quantized:
            return 0.0
        files = 2 + (ratio_search.TRIES - 1 if self.task.ratio == "auto" else 0)
        programs = 1 + _ONNX_EXPORT * math.ceil(files / self.context.group.size)
        forward = timing.forward_seconds(self.setup.original, self.context)
        return programs * self._export_seconds + _TIMED_PASSES * forward

    def _sizes(self, student: ImageModel) -> StageResult:
        original, before = self.setup.original, self.task.original_name
        parameters = _parameter_count(original), _parameter_count(student)
        with frozen(student):
            macs = count_macs(original, self._example), count_macs(student, self._example)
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

    def _export_of_cut(self, plan: Plan) -> FedFile:
        return onnx_file(ratio_search.cut_copy(self.setup.original, plan), self._example)

    def _exports_of_tries(self) -> dict[Name, Exporter]:
        """All but that of the ratio that was found, for which the student stands."""
        tries = self.state.tries
        return {
            ratio: partial(self._export_of_cut, tries[ratio]["plan"])
            for ratio in tries
            if ratio != ratio_search.found_ratio(tries)
        }

    def _outcomes(self, exports: Mapping[Name, Exporter]) -> dict[Name, Outcome]:
        """The ranks take turns at the ``exports``, and each gets all files."""
        world = self.context.world
        local_names = list(exports)[world.group.rank :: world.group.size]
        with world.sync_errors():
            local = {name: _outcome_of(exports[name]) for name in local_names}
        outcomes = ChainMap(*all_gather_objects(local, world.host_group))
        return {name: outcomes[name] for name in exports}

    def _undisturbed(self, measure: Callable[[], list[float]]) -> list[float]:
        """Rank 0 measures while the others wait, so that they do not compete with it."""
        world = self.context.world
        with world.sync_errors():
            latencies = measure() if world.is_main else None
        return broadcast_object(latencies, world.host_group)

    def _in_onnx_runtime(self, outcomes: Mapping[Name, Outcome]) -> dict[Name, float]:
        """The latencies of those that are files. They are timed together, to be comparable."""
        files = {name: file for name, file in outcomes.items() if isinstance(file, FedFile)}
        measure = partial(file_latencies, list(files.values()))
        return dict(zip(files, self._undisturbed(measure), strict=True))

    def _search_rows(self, latencies: Mapping[Name, float]) -> StageResult:
        tries = self.state.tries
        if not tries:
            return StageResult()
        by_ratio = {ratio: latencies.get(ratio) for ratio in tries}
        by_ratio[ratio_search.found_ratio(tries)] = latencies.get("student")
        by_ratio[0.0] = latencies.get("teacher")
        return StageResult(summary={"ratio_search": ratio_search.summary_rows(tries, by_ratio)})

    def _latencies(self, student: ImageModel, in_onnx: Mapping[Name, float]) -> StageResult:
        measure = partial(module_latencies, [self.setup.original, student], self._example[:1])
        with frozen(student):
            pytorch_before, pytorch_after = self._undisturbed(measure)
        before, after = in_onnx.get("teacher"), in_onnx.get("student")
        result = StageResult(
            summary={
                "onnx_latency_ms": after,
                "latency_ms": pytorch_after,
                f"{self.task.original_name}_onnx_latency_ms": before,
                f"{self.task.original_name}_latency_ms": pytorch_before,
            },
            table=[
                latency_row("PyTorch", pytorch_before, pytorch_after),
                latency_row("ONNX Runtime", before, after),
            ],
        )
        is_unchanged = self.state.pruner is not None and not is_cut(student.network)
        if before is None or after is None or after <= before or is_unchanged:
            return result
        warning = slowdown_warning("student is slower than the original", after, before)
        return replace(result, slowdown=warning)

    def _in_float(self, student: ImageModel) -> StageResult:
        """The files of a result that is not quantized, and its latencies."""
        exports: dict[Name, Exporter] = {
            "student": partial(onnx_file, student, self._example, self.task.opset),
            "teacher": partial(onnx_file, self.setup.original, self._example),
            **self._exports_of_tries(),
            "program": partial(_program, student),
        }
        with frozen(student):
            outcomes = self._outcomes(exports)
        files: dict[str, Writer] = {"student.pt2": partial(_write_program, outcomes.pop("program"))}
        if isinstance(outcomes["student"], FedFile):
            files["student.onnx"] = partial(Path.write_bytes, data=outcomes["student"].content)
        for role in ("student", "teacher"):
            if isinstance(outcomes[role], UserError):
                warn(f"the {role} has no ONNX file, since {outcomes[role]!s}")
        in_onnx = self._in_onnx_runtime(outcomes)
        costs = self._latencies(student, in_onnx).followed_by(self._search_rows(in_onnx))
        return replace(costs, files=files)

    def _tries_before_quantization(self) -> StageResult:
        """The quantization has exported the student and the teacher already."""
        if not self.state.tries:
            return StageResult()
        outcomes = self._outcomes(self._exports_of_tries())
        outcomes.update(self.state.float_files.items())
        return self._search_rows(self._in_onnx_runtime(outcomes))

    def run(self, job: Job) -> StageResult:
        module = self.state.models["module"]
        if not self._is_quantized:
            return self._sizes(module).followed_by(self._in_float(module))
        result = StageResult(files=model_files(self.state.models["onnx"]))
        if self.state.pruner is None:
            return replace(result, summary={"parameters": _parameter_count(module)})
        result = result.followed_by(self._sizes(module))
        return result.followed_by(self._tries_before_quantization())

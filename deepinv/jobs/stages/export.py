"""The files of a compression, and what its result costs beside the original."""

import math
import time
from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import Tensor, nn

from deepinv.distributed.collectives import all_gather_objects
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
from deepinv.models.litert.model import LiteRtModel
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

_ONNX_EXPORT_COST = 2.5  # the time of an export to ONNX, in exports by torch.export
_TIMED_PASSES = 130  # of one image, for all latencies together


def onnx_file(model: ImageModel, example: Tensor, opset: int | None = None) -> FedFile:
    source = ModelGraph(model, example, opset)
    return FedFile.of(source.float_file(), source, example)


def model_files(model: RuntimeModel | LiteRtModel | ImageModel) -> dict[str, Writer]:
    """The one file that holds a quantized or a trained model."""
    if isinstance(model, ImageModel):
        return {"student.safetensors": partial(save_weights, model.network)}
    return {model.file_name: partial(Path.write_bytes, data=model.file)}


def _program(student: ImageModel) -> bytes:
    with error_context("student.safetensors is saved, but torch.export failed"):
        return program.export_program(student)


def _write_program(outcome: Outcome, path: Path) -> None:
    """Write the program, or raise its export's error only now, when the weights are saved."""
    if isinstance(outcome, UserError):
        raise outcome
    assert isinstance(outcome, bytes)
    path.write_bytes(outcome)


def _outcome_of(export: Exporter) -> Outcome:
    try:
        return export()
    except UserError as error:  # the trained weights are worth saving without this file
        return UserError(str(error))  # a new one, as the traceback holds the exporter's memory


def _parameter_count(model: nn.Module) -> int:
    return sum(weight.numel() for weight in model.parameters())


class Export(Stage):
    """Gives a writer for each file, which ``Result.save`` calls.

    A PyTorch result is exported here, and tried at once so that a fault shows early. A quantized
    one is a file already, whose size and latency its own stage has reported.
    """

    task_type = CompressionTask
    task: CompressionTask
    must_follow = ("images",)

    def __init__(self, setup: Setup, state: State) -> None:
        super().__init__(setup, state)
        world = self.context.world
        self._is_quantized = "quantize" in self.task.stages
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
        onnx_files = 2  # the student's and the teacher's
        if self.task.ratio == "auto":
            onnx_files += ratio_search.MAX_TRIES - 1
        exports = 1 + _ONNX_EXPORT_COST * math.ceil(onnx_files / self.context.group.size)
        forward = timing.forward_seconds(self.setup.original, self.context)
        return exports * self._export_seconds + _TIMED_PASSES * forward

    def _sizes(self, student: ImageModel) -> StageResult:
        original, original_name = self.setup.original, self.task.original_name
        parameters_before = _parameter_count(original)
        parameters_after = _parameter_count(student)
        with frozen(student):
            macs_before = count_macs(original, self._example)
            macs_after = count_macs(student, self._example)
        return StageResult(
            summary={
                "parameters": parameters_after,
                "macs": macs_after,
                f"{original_name}_parameters": parameters_before,
                f"{original_name}_macs": macs_before,
            },
            files=model_files(student),
            table=[
                count_row("parameters", parameters_before, parameters_after),
                count_row("multiply-accumulates", macs_before, macs_after),
            ],
        )

    def _export_of_cut(self, plan: Plan) -> FedFile:
        return onnx_file(ratio_search.cut_copy(self.setup.original, plan), self._example)

    def _exports_of_tries(self) -> dict[Name, Exporter]:
        """An ONNX export for each try, except the chosen one: the student is timed in its place."""
        tries = self.state.tries
        return {
            ratio: partial(self._export_of_cut, tries[ratio]["plan"])
            for ratio in tries
            if ratio != ratio_search.found_ratio(tries)
        }

    def _run_exports(self, exports: Mapping[Name, Exporter]) -> dict[Name, Outcome]:
        """Share the ``exports`` among the ranks, and give every rank all the outcomes."""
        world = self.context.world
        local_names = list(exports)[world.group.rank :: world.group.size]
        with world.sync_errors():
            local = {name: _outcome_of(exports[name]) for name in local_names}
        outcomes = ChainMap(*all_gather_objects(local, world.host_group))
        return {name: outcomes[name] for name in exports}

    def _onnx_latencies(self, outcomes: Mapping[Name, Outcome]) -> dict[Name, float]:
        """The latency of each ONNX file. They are timed together, to be comparable."""
        files = {name: file for name, file in outcomes.items() if isinstance(file, FedFile)}
        measure = partial(file_latencies, list(files.values()), FedFile.example_run)
        return dict(zip(files, self.context.world.on_first_rank(measure), strict=True))

    def _search_rows(self, latencies: Mapping[Name, float]) -> StageResult:
        """The summary's rows on the search for a ratio, now with their ``latencies``."""
        tries = self.state.tries
        if not tries:
            return StageResult()
        by_ratio = {ratio: latencies.get(ratio) for ratio in tries}
        by_ratio[ratio_search.found_ratio(tries)] = latencies.get("student")
        by_ratio[0.0] = latencies.get("teacher")
        return StageResult(summary={"ratio_search": ratio_search.summary_rows(tries, by_ratio)})

    def _latency_result(
        self, student: ImageModel, onnx_latencies: Mapping[Name, float]
    ) -> StageResult:
        measure = partial(module_latencies, [self.setup.original, student], self._example[:1])
        with frozen(student):
            pytorch_before, pytorch_after = self.context.world.on_first_rank(measure)
        before, after = onnx_latencies.get("teacher"), onnx_latencies.get("student")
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

    def _float_result(self, student: ImageModel) -> StageResult:
        """The files of a result that is not quantized, and its latencies."""
        exports: dict[Name, Exporter] = {
            "student": partial(onnx_file, student, self._example, self.task.opset),
            "teacher": partial(onnx_file, self.setup.original, self._example),
            **self._exports_of_tries(),
            "program": partial(_program, student),
        }
        with frozen(student):
            outcomes = self._run_exports(exports)
        files: dict[str, Writer] = {"student.pt2": partial(_write_program, outcomes.pop("program"))}
        if isinstance(outcomes["student"], FedFile):
            files["student.onnx"] = partial(Path.write_bytes, data=outcomes["student"].content)
        for role in ("student", "teacher"):
            if isinstance(outcomes[role], UserError):
                warn(f"the {role} has no ONNX file, since {outcomes[role]!s}")
        onnx_latencies = self._onnx_latencies(outcomes)
        costs = self._latency_result(student, onnx_latencies)
        costs = costs.followed_by(self._search_rows(onnx_latencies))
        return replace(costs, files=files)

    def _tries_before_quantization(self) -> StageResult:
        """The rows on the tries, timed in float beside the files that the quantization exported."""
        if not self.state.tries:
            return StageResult()
        outcomes = self._run_exports(self._exports_of_tries())
        outcomes.update(self.state.float_files.items())
        return self._search_rows(self._onnx_latencies(outcomes))

    def run(self, job: Job) -> StageResult:
        module = self.state.models["module"]
        if not self._is_quantized:
            return self._sizes(module).followed_by(self._float_result(module))
        result = StageResult(files=model_files(self.state.models["onnx"]))
        if self.state.pruner is None:
            return replace(result, summary={"parameters": _parameter_count(module)})
        result = result.followed_by(self._sizes(module))
        return result.followed_by(self._tries_before_quantization())

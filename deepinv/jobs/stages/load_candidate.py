"""Hand another tool's model to the judge, and tell its cost and where its error grows."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from deepinv.errors import first_line, warn
from deepinv.evaluation.cost import module_latencies
from deepinv.execution.hardware_errors import is_hardware_error
from deepinv.images.loading import read_eval_images
from deepinv.jobs import candidate_plan
from deepinv.jobs.job import Job
from deepinv.jobs.stage import Setup, Stage, StageResult, State
from deepinv.jobs.tasks.compare import Compare, name_of_candidate
from deepinv.models.candidates.inputs import Inputs
from deepinv.models.candidates.layer_errors import LayerError, layer_errors
from deepinv.models.candidates.opening import open_original
from deepinv.models.candidates.runtime import Runtime
from deepinv.modules.outputs import tensors_of
from deepinv.reporting.costs import latency_row, size_row

_NAMED_LAYERS = 5
_LEAST_GROWTH = 0.005  # of the relative error. Less is not worth naming


def _digest(content: bytes) -> Tensor:
    return torch.tensor(list(hashlib.blake2b(content).digest()))


@contextmanager
def _warning_on_failure(consequence: str) -> Iterator[None]:
    """For a figure that the verdict does not need. A runtime may raise anything."""
    try:
        yield
    except Exception as error:
        if is_hardware_error(error):
            raise
        warn(f"{consequence}: {type(error).__name__}: {first_line(error)}")


class _TimedRun(nn.Module):
    """Runs on inputs that were made beforehand, so that their conversion is not timed."""

    def __init__(self, runtime: Runtime, inputs: Inputs, image: Tensor) -> None:
        super().__init__()
        self._run = partial(runtime.run, inputs.of_one(image))

    def forward(self, _: Tensor) -> Any:
        return self._run()


class LoadCandidate(Stage):
    """Puts ``task.candidate`` into ``state.models``. Its one step is the job's only one."""

    task_type = Compare
    task: Compare
    must_precede = ("judge",)
    steps = 1

    def __init__(self, setup: Setup, state: State) -> None:
        super().__init__(setup, state)
        self._model = candidate_plan.candidate_of(self.task, setup.probes)
        self._examples = candidate_plan.examples(setup.probes)
        self.image_source = setup.guidance.of_model_alone().described()
        state.models["module"] = self._model
        state.keeps_tail = self._model.keeps_tail
        with self.context.world.sync_errors():
            state.eval_images = read_eval_images(self.plan.eval.data, setup.original, self.context)
            self.inputs = {"candidate": self._fingerprint()}

    @torch.no_grad()
    def _fingerprint(self) -> list[Tensor]:
        """Of its files, or else of its answers, since a device may change behind a function."""
        files = self._model.runtime.files
        return list(map(_digest, files)) or tensors_of(self._model.run(self._examples))

    def before_work(self, job: Job) -> None:
        for name, ending in self._model.endings.items():
            usual = self._model.outputs.heads[name].ends_in
            warn(
                f"the candidate ends in {ending or 'logits'}, and the original in "
                f"{usual or 'logits'}. The verdict allows for that, and so must your program"
            )

    def _latencies(self) -> tuple[float | None, float | None]:
        """The original's and the candidate's, as far as they run in the candidate's runtime."""
        runtime, original, image = self._model.runtime, self.setup.original, self._examples[0]
        timed = runtime.for_timing()
        if timed is None:
            return None, None
        runs = [_TimedRun(timed, self._model.inputs, image)]
        with _warning_on_failure(f"the original is not timed, since it fails in {runtime.name}"):
            timed_original = runtime.original_for_timing(original.network)
            if timed_original is not None:
                inputs = Inputs(timed_original, original, "as_original")
                run = _TimedRun(timed_original, inputs, image)
                run(image)
                runs.append(run)
        after, *before = module_latencies(runs, image)
        return (before[0] if before else None), after

    def _costs(self) -> StageResult:
        runtime = self._model.runtime
        size_before = size_after = latency_before = latency_after = None
        with _warning_on_failure("the sizes are not compared"):
            size_after = runtime.size()
            size_before = open_original(self.setup.original.network).size()
        with _warning_on_failure("the candidate is not timed"):
            latency_before, latency_after = self._latencies()
        table = []
        if size_before and size_after:
            table.append(size_row(size_before, size_after))
        if latency_after is not None:
            table.append(latency_row(runtime.name, latency_before, latency_after))
        summary = {
            "bytes": size_after,
            "float_bytes": size_before,
            "latency_ms": latency_after,
            "float_latency_ms": latency_before,
        }
        return StageResult(summary=summary, table=table)

    def _layers(self) -> StageResult:
        """Tensors of one name hold the same thing only where the network is the same."""
        errors: list[LayerError] = []
        if self.task.made_by == "quantization":
            with _warning_on_failure("the layers' errors are not measured"):
                errors = layer_errors(self._model, self.setup.original, self._examples)
        growing = [error for error in errors if error.growth >= _LEAST_GROWTH]
        worst = sorted(growing, key=lambda error: error.growth, reverse=True)[:_NAMED_LAYERS]
        summary = {
            "layer_errors": {error.layer: error.after for error in errors},
            "error_growth": [error._asdict() for error in worst],
        }
        if not worst:
            return StageResult(summary=summary)
        texts = [f"{layer} ({before:.2f} to {after:.2f})" for layer, before, after in worst]
        line = f"the relative error grows most at {', '.join(texts)}"
        return StageResult(summary=summary, lines={"layers": line})

    def _description(self) -> StageResult:
        candidate, runtime = self.task.candidate, self._model.runtime.name
        name = candidate.name if isinstance(candidate, Path) else name_of_candidate(candidate)
        feeds = {"as_original": "as the original is", "rgb_0_to_1": "RGB from 0 to 1"}
        line = f"{name} in {runtime}, fed {feeds[self.task.feed]}, judged as a {self.task.made_by}"
        summary = {
            "candidate": name,
            "runtime": runtime,
            "feed": self.task.feed,
            "made_by": self.task.made_by,
        }
        return StageResult(summary=summary, lines={"candidate": line})

    def run(self, job: Job) -> StageResult:
        job.safe_point(force=True)  # with a checkpoint, a finished job can be scored again
        on_first_rank = self.context.world.on_first_rank
        result = self._description().followed_by(on_first_rank(self._layers))
        return result.followed_by(on_first_rank(self._costs))

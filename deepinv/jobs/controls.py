"""``controls=true``: the same compression again, on noise and on real images."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from deepinv.compression.baselines import real_control
from deepinv.errors import setting, warn
from deepinv.evaluation.fidelity import Comparison
from deepinv.files import Writer
from deepinv.images.datasets import fingerprint
from deepinv.jobs.compression_task import CompressionTask
from deepinv.jobs.job import Job
from deepinv.jobs.stage import Setup, Stage, StageResult, State, run_stages
from deepinv.jobs.stage_list import build_stages
from deepinv.jobs.stages.export import model_files
from deepinv.options import EvalOptions, Recipe

_FINAL_STAGES = ("judge", "export")  # the controls leave these out
_PRUNING_STAGES = ("prune", "distill")  # and these too, if the job found no cut


class Controls(Stage):
    """Runs the job's stages once more for each control, and scores all results on the same images.

    It comes after the job's own stages, and is constructed after them.
    """

    task: CompressionTask

    def __init__(self, setup: Setup, state: State) -> None:
        super().__init__(setup, state)
        self._real = real_control(
            setup.original,
            self.context,
            folder=self.task.data,
            eval_folder=self.plan.eval.data,
            eval_images=state.eval_images,
            count=self.task.image_count(),
        )
        self._names = ["noise", "pink"]
        self._eval_images = state.eval_images
        if self._real is not None:
            self._names.append("real")
            self._eval_images = self._real.unseen
            argument = "data" if self.task.data else "eval_data"
            self.inputs = {argument: fingerprint(self._real.images)}
        if self.task.data is not None:
            self.folders = {"task.data": self.task.data}
        if self._eval_images is None:
            warn(f"without {setting('eval_data')}, the controls are saved but cannot be scored")

    def seconds_from_stages(self, stage_seconds: Sequence[float]) -> float:
        """How long the controls take, given the seconds of each of the job's own stages."""
        by_stage = zip(self.task.stages, stage_seconds, strict=True)
        skipped = ("images", *_FINAL_STAGES)
        seconds_each = sum(seconds for name, seconds in by_stage if name not in skipped)
        return len(self._names) * seconds_each

    def _run_control(self, name: str, choices: Mapping[str, Any], job: Job) -> State:
        skipped = list(_FINAL_STAGES)
        if choices.get("ratio") == 0:
            skipped.extend(_PRUNING_STAGES)
        entries = [entry for entry in self.task.stages if entry not in skipped]
        changes = {**choices, "control": name, "own_images": None}
        plan = self.plan.model_copy(
            update={
                "task": self.task.model_copy(update=changes),
                "synthesis": Recipe(),
                "eval": EvalOptions(batch_size=self.plan.eval.batch_size),
            }
        )
        real_images = self._real.images if self._real else None
        setup = replace(
            self.setup, plan=plan, images=None, own_images=None, real_images=real_images
        )
        state = State(trial=self.state.trial)
        job.say(f"control: the same job on {name} images")
        run_stages(build_stages(entries, setup, state), job.for_control(name))
        return state

    def run_with_choices(self, job: Job, choices: Mapping[str, Any]) -> StageResult:
        """Run and score the controls, with the ``choices`` of the job's stages, such as a ratio."""
        models = {"synthetic": self.state.latest_model}
        files: dict[str, Writer] = {}
        for name in self._names:
            state = self._run_control(name, choices, job)
            models[name] = state.latest_model
            for file, writer in model_files(state.latest_model).items():
                files[f"controls/{name}/{file}"] = writer
        entries, line = self._scores(models)
        return StageResult(summary={"controls": entries}, lines={"controls": line}, files=files)

    def _scores(self, models: Mapping[str, Any]) -> tuple[dict[str, Any], str]:
        """The summary's entry for each model, and the report's line."""
        if self._eval_images is None:
            unscored = {name: {"accuracy": None, "eval_images": 0} for name in models}
            return unscored, f"in controls/, and not scored for lack of {setting('eval_data')}"
        count, batch_size = len(self._eval_images.labels), self.plan.eval.batch_size
        comparison = Comparison(self.setup.original, self._eval_images, self.context, batch_size)
        entries, texts = {}, []
        for name, model in models.items():
            agreement = comparison(model)
            accuracy, fidelity = agreement.accuracy, agreement.fidelity.value
            entries[name] = {"accuracy": accuracy, "eval_images": count, "real_fidelity": fidelity}
            score = f"fidelity {fidelity:.1f}" if accuracy is None else f"{accuracy:.2f}%"
            texts.append(f"{name} {score}")
        return entries, f"{', '.join(texts)}, on {count:,} images that none has seen"

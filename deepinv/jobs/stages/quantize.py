"""Turn each model into an INT8 ONNX file."""

from collections import Counter
from typing import Any

from deepinv.compression.holdout import drawn_set
from deepinv.compression.post_training import PostTrainingQuantization
from deepinv.errors import setting
from deepinv.evaluation.fidelity import Comparison
from deepinv.evaluation.verdict import PASSING_ERROR
from deepinv.events.job import Job
from deepinv.jobs.stage import OWN, Stage, State
from deepinv.models.onnx.graphs import RuntimeModel
from deepinv.options import QuantizeOptions

_PASSES = {"light": 1000, "full": 3000, "utmost": 5000}  # of one image, for the search and the fits
_TRIAL_IMAGES, _TRIAL_STEPS, _MARGIN = 12, 6, 1.35


class Quantize(Stage):
    """Replaces ``state.models`` by files in ONNX Runtime. Its one step is the job's last."""

    changes_models = True
    steps = 1

    def __init__(self, state: State) -> None:
        super().__init__(state)
        state.quantizes = True
        self._task = task = state.plan.task_as(QuantizeOptions)
        with state.context.world.sync_errors():
            self._method = PostTrainingQuantization(
                state.original, task, state.context, task.exclude
            )
        state.remedies += [f"{setting('weight_bits')}=8"] * (task.weight_bits == 4)
        state.remedies.append(f"more {setting('images')} and {setting('steps')}")

    def seconds(self) -> float:
        passes = _PASSES[self._task.attempts[0]] * (2 if self._task.weight_bits == 4 else 1)
        return len(self.state.models) * (5 + passes * self.state.forward_seconds())

    def _fit(self, job: Job, name: str, attempt: str) -> tuple[RuntimeModel, dict[str, Any]]:
        state = self.state
        changed = None if state.models[name] is state.original else state.models[name]
        model, figures = self._method.fit(state.images[name], job, changed, name, attempt)
        return model, figures | {"attempt": attempt}

    def _best(self, job: Job) -> tuple[RuntimeModel, dict[str, Any]]:
        """Make attempts until one is good enough, on images that the verdict never sees."""
        state, (first, *later) = self.state, self._task.attempts
        best = self._fit(job, OWN, first)
        if not later:
            return best
        images = drawn_set(
            state.original,
            _TRIAL_IMAGES,
            state.context,
            "trial",
            steps=_TRIAL_STEPS,
            targets=state.guidance.targets,
            micro_batch=self._task.micro_batch,
            progress=job.progress,
        )
        compare = Comparison(state.original, images, state.context, _TRIAL_IMAGES, held_back=True)
        kind, wanted, seen = state.original.kind, self._task.min_fidelity, compare(best[0])
        mark = kind.passing_fidelity if wanted is None else wanted
        for attempt in later:
            # A result that only just clears the mark would end unverified. The utmost attempt
            # makes the file slower, though, so it is kept for one that would fail.
            margin = 1.0 if attempt == "utmost" else _MARGIN * compare.uncertainty
            is_enough = kind.scaled(seen.fidelity.value, margin) >= mark or not seen.responds
            if is_enough and seen.error.value <= PASSING_ERROR:
                break
            job.say(
                f"fidelity is about {seen.fidelity.value:.1f}, so the {attempt} attempt follows"
            )
            state.images[OWN].improve(job)
            result = self._fit(job, OWN, attempt)
            if (own := compare(result[0])).error.value < seen.error.value:
                best, seen = result, own
        return best

    def run(self, job: Job) -> None:
        state = self.state
        job.say(f"fitting and rounding weights to {self._task.weight_bits} bits")
        state.models[OWN], own = self._best(job)
        state.summary |= own
        for name in state.baselines.reruns:
            job.say(f"control: the same quantization on {name} images")
            state.models[name] = self._fit(job, name, own["attempt"])[0]
        figures = state.summary
        widths, kinds = (
            Counter(figures[key].values()) for key in ("layer_bits", "float_operators")
        )
        state.last_row["quantization/logit_error"] = figures["logit_error"]
        state.lines |= {
            "weights": ", ".join(f"{n} layer(s) at {bits} bits" for bits, n in widths.items()),
            "quantized": f"{figures['quantized_convolutions']} of {figures['convolutions']} "
            f"convolutions, for target {figures['target']}",
            "in float": ", ".join(f"{n} {kind}" for kind, n in kinds.items()) or "nothing",
        }

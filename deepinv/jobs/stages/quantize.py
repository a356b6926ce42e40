"""Turn each model into an INT8 ONNX file."""

from collections import Counter
from typing import Any

from deepinv.compression.post_training import PostTrainingQuantization
from deepinv.errors import setting
from deepinv.events.job import Job
from deepinv.jobs.stage import OWN, Stage, State
from deepinv.models.onnx.graphs import RuntimeModel
from deepinv.options import QuantizeOptions

_PASSES = {"light": 1000, "full": 3000, "utmost": 5000}  # of one image, for the search and the fits
_MARGIN = 1.35  # a result that only just clears the mark would end unverified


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
        trial = state.trial(job)
        seen = trial(best[0])
        for attempt in later:
            # The utmost attempt makes the file slower, so it is kept for a result that would fail.
            if trial.is_enough(seen, None if attempt == "utmost" else _MARGIN):
                break
            job.say(
                f"fidelity is about {seen.fidelity.value:.1f}, so the {attempt} attempt follows"
            )
            state.images[OWN].improve(job)
            result = self._fit(job, OWN, attempt)
            if (own := trial(result[0])).error.value < seen.error.value:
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

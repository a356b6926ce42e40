"""Turn each model into an INT8 ONNX file."""

from collections import Counter

from deepinv.compression.post_training import PostTrainingQuantization
from deepinv.errors import setting
from deepinv.events.job import Job
from deepinv.jobs.stage import OWN, Stage, State
from deepinv.options import QuantizeOptions

_PASSES = 3000  # the search and the layer fits, in forward passes of one image, at 8 bits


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
        passes = _PASSES * (2 if self._task.weight_bits == 4 else 1)
        return len(self.state.models) * (5 + passes * self.state.forward_seconds())

    def run(self, job: Job) -> None:
        state = self.state
        for name, model in state.models.items():
            own = f"fitting and rounding weights to {self._task.weight_bits} bits"
            job.say(own if name == OWN else f"control: the same quantization on {name} images")
            changed = None if model is state.original else model
            state.models[name], figures = self._method.fit(state.images[name], job, changed, name)
            if name == OWN:
                state.summary |= figures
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

"""Turn the model into an INT8 file, for ONNX's runtimes or for LiteRT."""

import math
from collections import Counter
from dataclasses import replace

from deepinv.compression.image_providers import FixedImages
from deepinv.compression.post_training import PostTrainingQuantization, QuantizedModel
from deepinv.errors import setting
from deepinv.jobs import timing
from deepinv.jobs.job import Job
from deepinv.jobs.stage import Setup, Stage, StageResult, State
from deepinv.jobs.tasks import quantize
from deepinv.models.image_model import ImageModel
from deepinv.models.outputs.channels import LARGEST_ERROR
from deepinv.options import recipes
from deepinv.reporting.costs import latency_row, size_row, slowdown_warning
from deepinv.synthesis.image_sets import synthesise, unrefined_drawings
from deepinv.synthesis.settings import SynthesisSettings

# An attempt must pass with this many times its error, or the verdict might be unverified.
_MARGIN = 1.35
# By target, how many times float's latency a file may take without a warning. A file that
# computes in float is about as fast, and one for OpenVINO or TensorRT is timed in another runtime.
_TOLERATED_LATENCY = {"litert": 1.1, "onnxruntime": 1.1, "openvino": math.inf, "tensorrt": math.inf}


class Quantize(Stage):
    """Adds the quantized model to ``state.models``. Its one step is the job's last."""

    task_type = quantize.Quantize
    task: quantize.Quantize
    must_follow = ("images",)
    must_precede = ("judge", "export")
    steps = 1

    def __init__(self, setup: Setup, state: State) -> None:
        super().__init__(setup, state)
        with self.context.world.sync_errors():
            self._method = PostTrainingQuantization(
                setup.original,
                self.task,
                self.context,
                opset=self.task.opset,
                exclude=self.task.exclude,
                flip=self.task.flip,
            )

    @property
    def _reports_cost_of_integers(self) -> bool:
        return self.task.integer_only and self.task.control == "none"

    def seconds(self) -> float:
        """The time of the first attempt. After a light one, depthwise layers likely need more."""
        first, *later = self.task.attempts
        expects_second = first == "light" and later and self._method.has_depthwise_layers
        attempts = [first, later[0]] if expects_second else [first]
        if self._reports_cost_of_integers:
            attempts.append(attempts[-1])
        with self.context.world.sync_errors():
            seconds = sum(self._method.seconds(attempt) for attempt in attempts)
        if expects_second and self.plan.synthesis.source == "drawn":
            settings = self._better_settings()
            seconds += timing.synthesis_seconds(settings, self.setup.guidance, self.context)
        if later and not self.task.ratio:  # a pruning has counted the trial's images
            assert self.state.trial is not None
            seconds += self.state.trial.seconds()
        return seconds

    def _drawn_images(self) -> FixedImages | None:
        """The job's images, if they are drawn, in which case more are quick to make."""
        assert self.state.images is not None
        provider = self.state.images.provider
        is_drawn = self.plan.synthesis.source == "drawn"
        return provider if is_drawn and isinstance(provider, FixedImages) else None

    def _better_settings(self) -> SynthesisSettings:
        """The settings of the drawn images that each later attempt adds."""
        settings = self.task.synthesis_settings(self.plan)
        return replace(settings, steps=max(recipes()["drawn"]["steps"], 2 * settings.steps))

    def _add_better_images(self, attempt: str, job: Job) -> None:
        if drawn := self._drawn_images():
            settings, progress = self._better_settings(), job.uncounted("drawn", attempt)
            drawn.extend(synthesise(attempt, settings, self.setup.guidance, self.context, progress))

    def _changed_module(self) -> ImageModel | None:
        """What an earlier stage has made of the original, if anything."""
        module = self.state.models["module"]
        return None if module is self.setup.original else module

    def _fit(self, attempt: str, job: Job) -> QuantizedModel:
        assert self.state.images is not None
        return self._method.fit(self.state.images.sample, job, self._changed_module(), attempt)

    def _best(self, job: Job) -> tuple[QuantizedModel, str]:
        """Make attempts until one is good enough, on images that the verdict never sees."""
        best_attempt, *later = self.task.attempts
        best = self._fit(best_attempt, job)
        if not later:
            return best, best_attempt
        trial = self.state.trial
        assert trial is not None
        agreement = trial.compare(best.model, job)
        for attempt in later:
            # The utmost attempt makes the file slower, so it is kept for a result that would fail.
            if attempt == "utmost":
                is_enough = trial.is_enough(agreement, margin=None)
            else:
                is_enough = trial.is_surely_enough(agreement, _MARGIN)
            if is_enough:
                break
            fidelity = agreement.fidelity.value
            job.say(f"fidelity is about {fidelity:.1f}, so the {attempt} attempt follows")
            self._add_better_images(attempt, job)
            candidate = self._fit(attempt, job)
            candidate_agreement = trial.compare(candidate.model, job)
            if candidate_agreement.error.value < agreement.error.value:
                best, best_attempt, agreement = candidate, attempt, candidate_agreement
        return best, best_attempt

    def _cost_of_integers(self, result: QuantizedModel, attempt: str, job: Job) -> StageResult:
        """The ``result`` beside the file that the same attempt gives without ``integer_only``."""
        assert self.state.images is not None and self.state.trial is not None
        job.say("quantizing once more with float operators, to tell what integers alone cost")
        ordinary = self._method.fit_with_float_operators(
            self.state.images.sample, job.uncounted("ordinary"), self._changed_module(), attempt
        )
        costs = {}
        for name, (model, figures) in (("integer_only", result), ("ordinary", ordinary)):
            agreement = self.state.trial.compare(model, job)
            costs[name] = {
                "fidelity": agreement.fidelity.value,
                "channel_error": min(agreement.error.value, LARGEST_ERROR),
                "latency_ms": figures["latency_ms"],
            }
        with_it, without_it = costs.values()
        line = (
            f"fidelity is about {with_it['fidelity']:.1f} and the channel error "
            f"{with_it['channel_error']:.2f}, at {with_it['latency_ms']:.2f} ms. Without "
            f"{setting('integer_only')} they would be {without_it['fidelity']:.1f} and "
            f"{without_it['channel_error']:.2f}, at {without_it['latency_ms']:.2f} ms"
        )
        return StageResult(summary={"integer_only_cost": costs}, lines={"integers": line})

    def _slowdown(self, latency: float, float_latency: float) -> str | None:
        target = self.task.target
        if latency <= _TOLERATED_LATENCY.get(target, 1.0) * float_latency:
            return None
        remedy = f"{setting('target')}=onnxruntime writes a file that is not. "
        return slowdown_warning(
            "file is slower than float",
            latency,
            float_latency,
            remedy if target == "generic" and not self.task.integer_only else "",
        )

    def run(self, job: Job) -> StageResult:
        # Rounding errors add up in flat areas, which refinement covers with texture. So one
        # unrefined drawing is added for every two refined ones.
        if drawn := self._drawn_images():
            count = math.ceil(self.task.images / 2)
            drawn.extend(unrefined_drawings(count, self.setup.original, self.context))
        job.say(f"fitting and rounding weights to {self.task.weight_bits} bits")
        best, attempt = self._best(job)
        model, figures = best
        self.state.models["onnx"] = model
        self.state.layer_bits = figures["layer_bits"]
        if self.state.tries:
            self.state.float_files = {
                "student": self._method.float_body(self._changed_module()),
                "teacher": self._method.float_body(),
            }

        widths = Counter(figures["layer_bits"].values())
        kinds = Counter(figures["float_operators"].values())
        convolutions = f"{figures['quantized_convolutions']} of {figures['convolutions']}"
        latencies = figures["float_latency_ms"], figures["latency_ms"]
        result = StageResult(
            summary={**figures, "attempt": attempt},
            lines={
                "weights": ", ".join(f"{n} layer(s) at {bits} bits" for bits, n in widths.items()),
                "quantized": f"{convolutions} convolutions, for target {self.task.target}",
                "in float": ", ".join(f"{n} {kind}" for kind, n in kinds.items()) or "nothing",
            },
            metrics={"quantization/logit_error": figures["logit_error"]},
            table=[
                size_row(figures["float_bytes"], figures["bytes"]),
                latency_row(self._method.runtime_name, *latencies),
            ],
            slowdown=self._slowdown(figures["latency_ms"], figures["float_latency_ms"]),
            choices={"attempts": [attempt]},
        )
        if self._reports_cost_of_integers:
            return result.followed_by(self._cost_of_integers(best, attempt, job))
        return result

"""``task.ratio=auto``: bisect for the largest cut that is good enough after a brief recovery.

The job's own recovery is longer, which leaves a margin for the verdict.
"""

from collections.abc import Callable
from typing import TypedDict

from deepinv.compression.distillation.distiller import Distiller
from deepinv.compression.least_squares import Views
from deepinv.distributed.collectives import broadcast_object
from deepinv.errors import warn
from deepinv.execution.state import DictState
from deepinv.images.noise import example_images
from deepinv.jobs.compression_task import CompressionTask
from deepinv.jobs.job import Job
from deepinv.jobs.stage import Setup, StageResult, State
from deepinv.jobs.stages import export
from deepinv.models.image_model import ImageModel
from deepinv.models.weights.channel_plan import Plan, apply_plan
from deepinv.modules.copies import faithful_copy

RATIOS = (0.02, 0.035, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.45, 0.5, 0.55, 0.6, 0.7)
TRIES = 4  # the most that bisecting them takes
BRIEF = 0.25  # a try's share of the recovery's steps
# A try must pass with this many times its error, and with more if quantization will add its own.
_MARGIN = 1.1
_MARGIN_TO_QUANTIZE = 1.35


class _Try(TypedDict):
    plan: Plan
    fidelity: float
    is_enough: bool


class RatioSearch:
    """Every rank must make the same calls. A checkpoint holds each finished try."""

    def __init__(self, task: CompressionTask, setup: Setup, state: State, job: Job) -> None:
        training = task.training()
        assert training and state.pruner and state.trial and state.images
        self._setup, self._job = setup, job
        self._pruner, self._trial, self._images = state.pruner, state.trial, state.images
        self._training = training.model_copy(
            update={"steps": max(1, round(BRIEF * training.steps))}
        )
        self._margin = _MARGIN_TO_QUANTIZE if "quantize" in task.stages else _MARGIN
        self._tries = DictState[_Try]()  # by the ratio's text
        job.track("ratio search", self._tries)

    def _cut(self, plan: Plan) -> ImageModel:
        model = faithful_copy(self._setup.original).requires_grad_().eval()
        apply_plan(model.network, plan)
        return model

    def _try(self, ratio: float, plan: Plan, views: Views) -> _Try:
        setup, job, model = self._setup, self._job, self._cut(plan)
        refits = self._pruner.refits(model, plan, views)
        for refit in job.iterate(f"trying a ratio of {ratio}", refits):
            job.safe_point()
            refit()
        refitted = self._trial.compare(model, job)
        distiller = Distiller(
            setup.original, self._training, setup.plan.jvp, setup.context, self._pruner
        )
        distiller.fit(model, self._images, job.unsaved())
        recovered = self._trial.compare(model, job)
        best = min(refitted, recovered, key=lambda agreement: agreement.error.value)
        job.say(f"a ratio of {ratio} keeps a fidelity of about {best.fidelity.value:.1f}")
        is_enough = self._trial.is_enough(best, self._margin)
        return {"plan": plan, "fidelity": best.fidelity.value, "is_enough": is_enough}

    def best(self, choose: Callable[[float], Plan], views: Views) -> float:
        """The largest good ratio, or 0 if there is none. ``choose`` gives a ratio's cut."""
        ratios = [0.0, *(ratio for ratio in RATIOS if ratio <= self._pruner.most)]
        good, bad = 0, len(ratios)
        while bad - good > 1:
            middle = (good + bad) // 2
            ratio = ratios[middle]
            if str(ratio) not in self._tries:
                with self._job.loop():
                    self._tries[str(ratio)] = self._try(ratio, choose(ratio), views)
                    self._job.safe_point(force=True)
            if self._tries[str(ratio)]["is_enough"]:
                good = middle
            else:
                bad = middle
        return ratios[good]

    def result(self) -> StageResult:
        """Each try's fidelity and latency, and the ratio that was found."""
        original, context = self._setup.original, self._setup.context
        tried, latencies = sorted(self._tries, key=float), None
        with context.world.sync_errors():
            if context.world.is_main:
                models = {"0": original} | {
                    key: self._cut(self._tries[key]["plan"]) for key in tried
                }
                example = example_images(original, context)
                latencies, _ = export.in_onnx_runtime(models, example, warns=False)
        latencies = broadcast_object(latencies, context.world.host_group)
        fidelities = {"0": None} | {key: self._tries[key]["fidelity"] for key in tried}
        rows = [
            {"ratio": float(key), "fidelity": fidelity, "onnx_latency_ms": latencies.get(key)}
            for key, fidelity in fidelities.items()
        ]
        ratio = max((float(key) for key in tried if self._tries[key]["is_enough"]), default=0.0)
        if not ratio:
            warn(f"even a ratio of {tried[0]} loses too much, so nothing is pruned")
        return StageResult(
            summary={"ratio": ratio, "ratio_search": rows},
            lines={"ratio": f"{ratio:g}, after trying {', '.join(tried)}"},
            choices={"ratio": ratio},
        )

"""``task.ratio=auto``: bisect for the largest cut that is good enough after a brief recovery.

The job's own recovery is longer, which leaves a margin for the verdict.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from deepinv.compression.distillation.distiller import Distiller
from deepinv.compression.least_squares import Views
from deepinv.distributed.collectives import broadcast_object
from deepinv.errors import warn
from deepinv.events.job import Job, Observer
from deepinv.execution.state import DictState
from deepinv.images.noise import example_images
from deepinv.jobs.stage import OWN, State
from deepinv.jobs.stages import export
from deepinv.models.image_model import ImageModel
from deepinv.models.weights.channel_plan import Plan, apply_plan
from deepinv.modules.copies import faithful_copy

RATIOS = (0.02, 0.035, *(step / 20 for step in range(1, 12)), 0.6, 0.7)
TRIES, BRIEF = 4, 0.25  # the most ratios that are tried, and their share of the recovery's steps
_MARGIN, _MARGIN_TO_QUANTIZE = 1.1, 1.35


@dataclass
class _Unsaved(Observer):
    """Lets ``job`` stop or save during work that is no part of its checkpoint."""

    job: Job

    def on_safe_point(self, step: int, *, ends_step: bool, force: bool) -> None:
        self.job.safe_point(self.job.done, ends_step=False)


class RatioSearch:
    """Every rank must make the same calls. A checkpoint holds each finished try."""

    def __init__(self, state: State, job: Job) -> None:
        self._state, self._job, self._tries = state, job, DictState[dict[str, Any]]()
        job.track("ratio search", self._tries)

    def _cut(self, plan: Plan) -> ImageModel:
        model = faithful_copy(self._state.original).requires_grad_().eval()
        apply_plan(model.network, plan)
        return model

    def _try(self, ratio: float, plan: Plan, views: Views) -> dict[str, Any]:
        state, job, training = self._state, self._job, self._state.plan.training
        assert state.pruner is not None and training is not None
        model, trial = self._cut(plan), state.trial(job)
        for refit in job.progress(
            f"trying a ratio of {ratio}", state.pruner.refits(model, plan, views)
        ):
            job.safe_point(job.done, ends_step=False)
            refit()
        before = trial(model)
        brief = training.model_copy(update={"steps": max(1, round(BRIEF * training.steps))})
        Distiller(state.original, state.pruner, brief, state.plan.jvp, state.context).fit(
            model, state.images[OWN], Job(job.plan, job.context, observers=[_Unsaved(job)])
        )
        seen = min(before, trial(model), key=lambda one: one.error.value)
        is_enough = trial.is_enough(seen, _MARGIN_TO_QUANTIZE if state.quantizes else _MARGIN)
        job.say(f"a ratio of {ratio} keeps a fidelity of about {seen.fidelity.value:.1f}")
        return {"plan": plan, "fidelity": seen.fidelity.value, "is_enough": is_enough}

    def best(self, choose: Callable[[float], Plan], views: Views) -> float:
        """The largest good ratio, or 0 if there is none. ``choose`` gives a ratio's cut."""
        assert self._state.pruner is not None
        ratios = [0.0, *(one for one in RATIOS if one <= self._state.pruner.most)]
        low, high = 0, len(ratios)
        while high - low > 1:
            ratio = ratios[middle := (low + high) // 2]
            if str(ratio) not in self._tries:
                with self._job.loop():
                    self._tries[str(ratio)] = self._try(ratio, choose(ratio), views)
                    self._job.safe_point(self._job.done, ends_step=False, force=True)
            low, high = (middle, high) if self._tries[str(ratio)]["is_enough"] else (low, middle)
        return ratios[low]

    def report(self) -> None:
        """Put each try's fidelity and latency in the summary, and their chart in the report."""
        state, world, times = self._state, self._state.context.world, None
        ratios = sorted(self._tries, key=float)
        with world.sync_errors():
            if world.is_main:
                example = example_images(state.original, state.context)
                cuts = {k: self._cut(self._tries[k]["plan"]) for k in ratios}
                times = export.in_onnx_runtime({"0": state.original} | cuts, example, warns=False)[
                    0
                ]
        times = broadcast_object(times, world.host_group) or {}
        fidelities = {"0": None} | {k: self._tries[k]["fidelity"] for k in ratios}
        rows = [
            {"ratio": float(k), "fidelity": one, "onnx_latency_ms": times.get(k)}
            for k, one in fidelities.items()
        ]
        good = (float(k) for k in ratios if self._tries[k]["is_enough"])
        state.summary |= {"ratio": (ratio := max(good, default=0.0)), "ratio_search": rows}
        state.lines["ratio"] = f"{ratio:g}, after trying {', '.join(ratios)}"
        if not ratio:
            warn(f"even a ratio of {ratios[0]} loses too much, so nothing is pruned")

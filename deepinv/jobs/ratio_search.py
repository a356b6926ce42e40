"""``task.ratio=auto``: bisect for the largest cut that is good enough after a brief recovery.

The job's own recovery is longer, which leaves a margin for the verdict.

One rank does each try alone. While the first does the try that the bisection needs, the others do
those that it will most likely need next. A wrong guess wastes their time and changes no result.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from deepinv.compression.distillation.distiller import Distiller
from deepinv.compression.least_squares import Views
from deepinv.compression.pruning.pruner import Survey
from deepinv.distributed.collectives import broadcast_object
from deepinv.errors import warn
from deepinv.evaluation.fidelity import Comparison
from deepinv.execution.progress import StepProgress
from deepinv.execution.state import DictState
from deepinv.jobs import timing
from deepinv.jobs.compression_task import CompressionTask
from deepinv.jobs.job import Job
from deepinv.jobs.side_by_side import side_by_side
from deepinv.jobs.stage import Setup, StageResult, State
from deepinv.jobs.trial import TriedCut
from deepinv.models.image_model import ImageModel
from deepinv.models.weights.channel_plan import Plan, apply_plan
from deepinv.modules.copies import faithful_copy
from deepinv.options import StudentTraining

RATIOS = (0.02, 0.035, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.45, 0.5, 0.55, 0.6, 0.7)
MAX_TRIES = 4  # that a bisection of the RATIOS takes
_SHARE_OF_STEPS = 0.25  # of the job's own recovery, that a try trains for
# A try must pass with this many times its error, and with more if quantization will add its own.
_MARGIN = 1.1
_MARGIN_OF_FLIPS = 0.9  # set on ResNet-20, for which the estimate of flips is too harsh
_MARGIN_TO_QUANTIZE = 1.35
_ERROR_AFTER_RECOVERY = 0.85  # about this share of a refit's error is left in a try of a ResNet
_ODDS_EXPONENT = 4  # the odds that a ratio is good are (expected limit / ratio) to this power


def brief_training(training: StudentTraining, gpus: int) -> StudentTraining:
    """The training of a try. In a plan for several ``gpus``, its batch is the share of one."""
    steps = max(1, round(_SHARE_OF_STEPS * training.steps))
    batch_size = math.ceil(training.batch_size / max(1, gpus))
    return training.model_copy(update={"steps": steps, "batch_size": batch_size})


def cut_copy(original: ImageModel, plan: Plan) -> ImageModel:
    """A trainable copy of ``original``, without the channels that ``plan`` removes."""
    model = faithful_copy(original).requires_grad_().eval()
    apply_plan(model.network, plan)
    return model


def found_ratio(tries: Mapping[float, TriedCut]) -> float:
    """The largest good ratio among the ``tries`` of a bisection, or 0 if there is none."""
    return max((ratio for ratio in tries if tries[ratio]["is_enough"]), default=0.0)


def summary_rows(
    tries: Mapping[float, TriedCut], latencies: Mapping[float, float | None]
) -> list[dict[str, Any]]:
    """The summary's rows: one for the original, whose ratio is 0, and one for each try."""
    fidelities = {0.0: None} | {ratio: tries[ratio]["fidelity"] for ratio in sorted(tries)}
    return [
        {"ratio": ratio, "fidelity": fidelity, "onnx_latency_ms": latencies.get(ratio)}
        for ratio, fidelity in fidelities.items()
    ]


def chances_of_visit(
    ratios: Sequence[float], chance_of_good: Callable[[float], float]
) -> dict[float, float]:
    """The chance that a bisection tries each of the ``ratios``, for those that it may try.

    In the result's order, a ratio comes after those that would be tried before it.
    """
    if not ratios:
        return {}
    middle = (len(ratios) - 1) // 2
    good = chance_of_good(ratios[middle])
    chances = {ratios[middle]: 1.0}
    lower, higher = ratios[:middle], ratios[middle + 1 :]
    for half, chance_of_half in [(lower, 1 - good), (higher, good)]:
        if chance_of_half > 0:
            for ratio, chance in chances_of_visit(half, chance_of_good).items():
                chances[ratio] = chance_of_half * chance
    return chances


class RatioSearch:
    """The bisection of the ``RATIOS``. Every rank must make the same calls.

    A checkpoint holds each finished try.
    """

    def __init__(self, task: CompressionTask, setup: Setup, state: State, job: Job) -> None:
        training = task.training()
        assert training and state.pruner and state.trial and state.images
        self._setup, self._job = setup, job
        self._pruner, self._trial, self._images = state.pruner, state.trial, state.images
        self._alone = timing.alone(setup.context)
        training = brief_training(training, setup.plan.hardware.gpus)
        self._distiller = Distiller(
            setup.original, training, setup.plan.jvp, self._alone, state.pruner
        )
        self._margin = _MARGIN_OF_FLIPS if setup.original.kind.has_choices else _MARGIN
        if "quantize" in task.stages:
            self._margin = _MARGIN_TO_QUANTIZE
        self._must_pass = task.min_fidelity is not None  # or else the job exits with 3
        self._ratios = [ratio for ratio in RATIOS if ratio <= state.pruner.max_ratio]
        self._tries = DictState[TriedCut]()  # by str(ratio), since a checkpoint's keys are text
        job.track("ratio search", self._tries)

    def _try(
        self,
        ratio: float,
        progress: StepProgress,
        *,
        plans: Mapping[float, Plan],
        views: Views,
        compare: Comparison,
    ) -> TriedCut:
        """Cut, refit and briefly train a copy of the model, on this rank alone."""
        plan = plans[ratio]
        model = cut_copy(self._setup.original, plan)
        refits = self._pruner.refits(model, plan, views)
        for refit in progress.iterate(f"trying a ratio of {ratio}", refits):
            progress.safe_point()
            refit()
        refitted = compare(model)
        self._distiller.fit(model, self._images, progress)
        recovered = compare(model)
        best = min(refitted, recovered, key=lambda agreement: agreement.error.value)
        if self._must_pass:
            is_enough = self._trial.is_surely_enough(best, self._margin)
        else:
            is_enough = self._trial.is_enough(best, self._margin)
        return {"plan": plan, "fidelity": best.fidelity.value, "is_enough": is_enough}

    def _expected_limit(self, survey: Survey) -> float:
        """A guess at the largest good ratio. The error grows about as the ratio does."""
        fidelities = {float(key): tried["fidelity"] for key, tried in self._tries.items()}
        if not fidelities:
            middle = self._ratios[(len(self._ratios) - 1) // 2]
            error = _ERROR_AFTER_RECOVERY * survey.error(middle)
            fidelities = {middle: self._trial.expected_fidelity(error)}
        limits = {
            ratio: ratio * self._trial.headroom(fidelity, self._margin)
            for ratio, fidelity in fidelities.items()
        }
        # The try that is nearest to its own estimate has extrapolated the least.
        closest = min(limits, key=lambda ratio: abs(limits[ratio] - ratio))
        return limits[closest]

    def _chance_of_good(self, ratio: float, expected_limit: float = 0.0) -> float:
        """1 or 0 for a ratio that has been tried, and otherwise a guess."""
        if str(ratio) in self._tries:
            return float(self._tries[str(ratio)]["is_enough"])
        odds = (expected_limit / ratio) ** _ODDS_EXPONENT
        return odds / (1 + odds)

    def _next_ratios(self, survey: Survey) -> list[float]:
        """The ratios to try next: at most one for each rank, and the likeliest first.

        If there is none, the bisection is over.
        """
        ranks = self._setup.context.world.host_group
        chance_of_good = partial(self._chance_of_good, expected_limit=self._expected_limit(survey))
        chances = chances_of_visit(self._ratios, chance_of_good)
        untried = [ratio for ratio in chances if str(ratio) not in self._tries]
        untried.sort(key=lambda ratio: -chances[ratio])
        return broadcast_object(untried[: ranks.size], ranks)

    def best(self, survey: Survey, views: Views) -> float:
        """The largest good ratio, or 0 if there is none."""
        job, ranks = self._job, self._setup.context.world.host_group
        views = replace(views, group=self._alone.group)
        compare = self._trial.comparison(job).on(self._alone)
        while ratios := self._next_ratios(survey):
            plans = {ratio: survey.plan(ratio) for ratio in ratios}
            work = partial(self._try, plans=plans, views=views, compare=compare)
            with job.loop():
                tries = side_by_side(work, ratios, job, ranks)
                for ratio, tried in zip(ratios, tries, strict=True):
                    job.say(f"a ratio of {ratio} keeps a fidelity of about {tried['fidelity']:.1f}")
                    self._tries[str(ratio)] = tried
                job.safe_point(force=True)
        return found_ratio(self.visited())

    def visited(self) -> dict[float, TriedCut]:
        """The tries that the bisection has used, without those that were guessed wrongly."""
        path = chances_of_visit(self._ratios, self._chance_of_good)
        return {ratio: self._tries[str(ratio)] for ratio in path if str(ratio) in self._tries}

    def result(self) -> StageResult:
        """The ratio that was found, and each try's fidelity. The export adds their latencies."""
        tries = self.visited()
        ratio = found_ratio(tries)
        if not ratio:
            warn(f"even a ratio of {min(tries)} loses too much, so nothing is pruned")
        return StageResult(
            summary={"ratio": ratio, "ratio_search": summary_rows(tries, latencies={})},
            lines={"ratio": f"{ratio:g}, after trying {', '.join(map(str, sorted(tries)))}"},
            choices={"ratio": ratio},
        )

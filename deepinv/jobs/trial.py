"""Drawn images on which to compare a result with its original."""

import math
from functools import cached_property
from typing import TypedDict

from deepinv.compression.image_providers import unlabelled
from deepinv.evaluation.fidelity import Agreement, Comparison
from deepinv.evaluation.verdict import meets_thresholds, threshold_of
from deepinv.jobs import timing
from deepinv.jobs.compression_task import CompressionTask
from deepinv.jobs.job import Job
from deepinv.jobs.judged_task import JudgedTask
from deepinv.jobs.probes import Probes
from deepinv.jobs.recipe_plan import drawn_group_size
from deepinv.jobs.settings import Settings
from deepinv.models.image_model import ModelBase
from deepinv.models.weights.channel_plan import Plan
from deepinv.synthesis.image_sets import drawn_settings, held_out_settings, synthesise
from deepinv.synthesis.settings import SynthesisSettings

_TOTAL_PIXELS = 2**19  # in all images of a trial, as far as these limits allow
_MIN_IMAGES = 12
_MAX_IMAGES = 32
_MAX_IMAGES_OF_SEARCH = 128  # a ratio turns on a few percent of the estimate
_REFINING_STEPS = 6
_MIN_FIDELITY_LOSS = 0.01  # in points, so that a fidelity of 100 causes no division by zero


class TriedCut(TypedDict):
    """How one cut did in the search for a ratio."""

    plan: Plan
    fidelity: float
    is_enough: bool


def drawn_comparison(
    name: str, settings: SynthesisSettings, plan: Settings, probes: Probes, job: Job
) -> Comparison:
    """A comparison with the original, on drawn images from the random stream ``name``.

    Nothing but the model itself shapes them. They take little time, so a resumed job makes them
    again.
    """
    assert isinstance(plan.task, JudgedTask)
    guidance = probes.guidance.of_model_alone()
    settings = held_out_settings(settings, guidance, probes.tone)
    pixels = synthesise(name, settings, guidance, probes.context, job.without_checkpoints())
    return Comparison(
        probes.model,
        unlabelled(pixels),
        probes.context,
        plan.eval.batch_size,
        held_out=True,
        retrained=plan.task.is_pruned(),
        margins=probes.margins,
    )


class Trial:
    """Validation images, on which a stage chooses between results. The verdict's stay unseen.

    They are drawn when they are first needed. Every rank must make the same calls.
    """

    def __init__(self, task: CompressionTask, plan: Settings, probes: Probes) -> None:
        self._plan = plan
        self._probes = probes
        self._kind = probes.model.kind
        self._is_for_search = task.ratio == "auto"
        self._min_fidelity = task.min_fidelity
        self._comparison: Comparison | None = None

    @cached_property
    def settings(self) -> SynthesisSettings:
        """How the images are made. Each GPU adds a group, up to the number of held-out images."""
        count = _TOTAL_PIXELS // math.prod(self._probes.model.input_size[1:])
        group_size = drawn_group_size(self._probes)
        on_gpus = min(self._plan.eval.holdout, group_size * self._plan.hardware.gpus)
        if self._is_for_search:  # its images are refined as long as the verdict's
            most, steps = _MAX_IMAGES_OF_SEARCH, None
        else:
            most, steps = _MAX_IMAGES, _REFINING_STEPS
        return drawn_settings(max(min(count, most), _MIN_IMAGES, on_gpus), group_size, steps)

    def seconds(self) -> float:
        """About how long it takes to draw the images."""
        guidance = self._probes.guidance.of_model_alone()
        return timing.synthesis_seconds(self.settings, guidance, self._probes.context)

    def comparison(self, job: Job) -> Comparison:
        if self._comparison is None:
            self._comparison = drawn_comparison(
                "trial", self.settings, self._plan, self._probes, job
            )
        return self._comparison

    def compare(self, model: ModelBase, job: Job) -> Agreement:
        return self.comparison(job)(model)

    def is_clearly_worse(self, model: ModelBase, other: ModelBase, job: Job) -> bool:
        """Whether the interval of the error of ``model`` lies wholly above that of ``other``.

        An interval is widened by the doubt that drawn images stand for real ones. That doubt is
        the same for both models, so it is taken out again.
        """
        compare = self.comparison(job)
        lowest = compare(model).error.low * compare.uncertainty
        highest_of_other = compare(other).error.high / compare.uncertainty
        return lowest > highest_of_other

    def is_enough(self, agreement: Agreement, margin: float | None) -> bool:
        """Whether a model's estimate meets the threshold, even with ``margin`` times the error.

        With no margin, the doubt about the error is left out too.
        """
        assert self._comparison is not None
        factor = 1.0 if margin is None else margin * self._comparison.uncertainty
        return meets_thresholds(agreement, self._kind, self._min_fidelity, factor=factor)

    def is_surely_enough(self, agreement: Agreement, margin: float) -> bool:
        """Whether a model would pass, which takes the bad end of the intervals."""
        return meets_thresholds(
            agreement, self._kind, self._min_fidelity, factor=margin, at_bad_end=True
        )

    def expected_fidelity(self, error: float) -> float:
        """A guess at the fidelity of a model with that channel ``error``."""
        assert self._comparison is not None
        return self._comparison.expected_fidelity(error)

    def headroom(self, fidelity: float, margin: float) -> float:
        """About how many times larger the error at that ``fidelity`` could be, and still pass."""
        assert self._comparison is not None
        lost = margin * self._comparison.uncertainty * max(100 - fidelity, _MIN_FIDELITY_LOSS)
        return (100 - threshold_of(self._kind, self._min_fidelity)) / lost

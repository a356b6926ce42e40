"""Synthetic images that no fit, range or choice of a compression has seen."""

from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from deepinv.errors import setting
from deepinv.events.job import Job
from deepinv.models.image_model import ImageModel
from deepinv.options import (
    AUTO,
    CalibrateOptions,
    QuantizeOptions,
    Recipe,
    Settings,
    TrainingOptions,
    recipes,
)
from deepinv.synthesis.guidance import Guidance
from deepinv.synthesis.inversion import Inversion

# Images vouch if their gap is at most this share of white noise's, or without statistics to judge
# by, if the model sees this percentage of them as their class.
_WIDEST_GAP, _FEWEST_RECOGNISED = 0.5, 75.0
_MANY_IMAGES, _STEPS = 512, 32


class Holdout(NamedTuple):
    """The images as bytes, if there are any, and why they cannot vouch for a result, if so."""

    pixels: Tensor | None
    doubt: str | None


def doubt_of(inversion: Inversion, basis: str | None) -> str | None:
    """Why the images of a finished ``inversion`` cannot stand in for real ones, if so."""
    made, noise = inversion.synthetic.compute(), inversion.noise.compute()
    if basis != "classes" and made["gap"] > _WIDEST_GAP * noise["gap"]:
        return (
            f"the images did not reach the statistics "
            f"(gap {made['gap']:.2f}, noise {noise['gap']:.2f})"
        )
    if basis == "classes" and made["model_accuracy"] < _FEWEST_RECOGNISED:
        return f"the model sees only {made['model_accuracy']:.0f}% of the images as their class"
    return None


def holdout_recipe() -> Recipe:
    return Recipe(**recipes()["calibration"])


def _lengths(plan: Settings) -> list[int]:
    """The steps to try in turn: the usual ones, or fewer in a tiny job, and then a calibration's.

    More than the usual ones make a model too sure of the images, so they are a last resort.
    """
    if isinstance(task := plan.task, QuantizeOptions):
        first = _STEPS if task.images >= _MANY_IMAGES else min(_STEPS, task.steps)
        return sorted({first, max(first, task.steps)})
    rounds = 10 if plan.synthesis.steps == AUTO else plan.synthesis.steps
    return [min(_STEPS, plan.task_as(TrainingOptions).steps * rounds)]


def make_holdout(model: ImageModel, guidance: Guidance, job: Job) -> Holdout:
    """With the calibration recipe and a seed of their own, whatever the job's images were."""
    plan, count, basis = job.plan, job.plan.eval.holdout, guidance.basis(model)
    if not count:
        return Holdout(None, f"{setting('eval_holdout')}=0")
    if basis is None:
        return Holdout(None, "the model has neither statistics nor classes to make images from")
    own = plan.task.model_dump(include={"micro_batch", "flip"})
    context = replace(job.context, rng=job.context.rng.at("holdout"))
    for attempt, steps in enumerate(_lengths(plan)):
        job.say(f"synthesising {count} held-back images in {steps} steps")
        task = CalibrateOptions(images=count, steps=steps, batch_size=16, shift=0.1, **own)
        aside = Settings(task=task, synthesis=holdout_recipe(), eval=plan.eval, compile=False)
        inversion = Inversion(model, aside, context, replace(guidance, student=None))
        pixels = inversion.run_aside(job, f"{'longer-' * attempt}holdout-{count}")
        if (doubt := doubt_of(inversion, basis)) is None:
            break
    return Holdout(pixels, doubt)

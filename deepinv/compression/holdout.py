"""Synthetic images that no fit, range or choice of a compression has seen."""

from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from deepinv.callbacks.base import Job
from deepinv.defaults import job_defaults
from deepinv.errors import setting
from deepinv.models.image_model import ImageModel
from deepinv.options import (
    DistillOptions,
    InversionOptions,
    JobOptions,
    PyramidRecipe,
    QuantizeOptions,
    Recipe,
    StatisticsOptions,
)
from deepinv.synthesis.guidance import Guidance
from deepinv.synthesis.inversion import Inversion

# Images vouch if their gap is at most this share of white noise's, or without statistics to judge
# by, if the model sees this percentage of them as their class.
_WIDEST_GAP, _FEWEST_RECOGNISED = 0.5, 75.0
_MANY_IMAGES = 512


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


def _lengths(task: DistillOptions | QuantizeOptions, options: JobOptions, usual: int) -> list[int]:
    """The steps to try in turn: ``usual``, or fewer in a tiny job, and then a calibration's own.

    More than ``usual`` make a model too sure of the images, so they are a last resort.
    """
    if isinstance(task, QuantizeOptions):
        first = usual if task.images >= _MANY_IMAGES else min(usual, task.steps)
        return sorted({first, max(first, task.steps)})
    rounds = options.synthesis.steps if isinstance(options.synthesis, Recipe) else 10
    return [min(usual, task.steps * rounds)]


def make_holdout(
    model: ImageModel,
    task: DistillOptions | QuantizeOptions,
    options: JobOptions,
    guidance: Guidance,
    job: Job,
) -> Holdout:
    """With the calibration recipe and a seed of their own, whatever the job's images were."""
    count, basis = options.eval.holdout, guidance.basis(model)
    if not count:
        return Holdout(None, f"{setting('eval_holdout')}=0")
    if basis is None:
        return Holdout(None, "the model has neither statistics nor classes to make images from")
    usual = job_defaults("calibrate")
    own = {key: usual["task"][key] for key in InversionOptions.model_fields}
    own |= {"images": count, "micro_batch": task.micro_batch, "flip": task.flip}
    recipe: dict[str, object] = {
        "synthesis": PyramidRecipe(**usual["synthesis"]),
        "statistics": StatisticsOptions(**usual["statistics"]),
    }
    context = replace(job.context, rng=job.context.rng.at("holdout"))
    for attempt, steps in enumerate(_lengths(task, options, own["steps"])):
        job.callbacks.on_message(f"synthesising {count} held-back images in {steps} steps")
        inversion = Inversion(
            model,
            InversionOptions.model_validate(own | {"steps": steps}),
            options.model_copy(update=recipe | {"compile": False}),
            context,
            replace(guidance, student=None),
        )
        pixels = inversion.run_aside(job, f"{'longer-' * attempt}holdout-{count}")
        if (doubt := doubt_of(inversion, basis)) is None:
            break
    return Holdout(pixels, doubt)

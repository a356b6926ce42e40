"""State a distillation's plan, with an estimate of its time from a few forward passes."""

import math

from deepinv.evaluation.cost import latencies
from deepinv.execution.context import Context
from deepinv.images.noise import noise_images
from deepinv.models.image_model import ImageModel
from deepinv.modules.copies import frozen
from deepinv.options import DistillOptions, JobOptions, Recipe
from deepinv.synthesis.automatic import schedule_of
from deepinv.synthesis.teacher import fastest_copy

# In forward passes: with an input gradient and statistics, with a weight update, and with a jvp.
_SYNTHESIS, _TRAINING, _PENALTY = 3.0, 4.5, 6.0
_PIXELS_TIMED = 2**17


def _seconds_per_image(models: list[ImageModel], batch_size: int, context: Context) -> list[float]:
    """Of a forward pass, with the ranks sharing the batch."""
    own = context.group.shard_sizes(batch_size)[0]
    if context.world.device.type == "cpu":
        own = max(1, min(own, _PIXELS_TIMED // math.prod(models[0].input_size[1:])))
    images = noise_images(models[0], context.rng.at("example"), slice(0, own), context)
    with frozen(models[1]), context.precision.autocast():
        copies = [fastest_copy(one, one.input_size, context.precision) for one in models]
        return [one / 1000 / own / context.group.size for one in latencies(copies, images, 3)]


def _duration(seconds: float) -> str:
    if seconds < 90:
        return "a minute" if seconds > 30 else "under a minute"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.0f} hours"


def plan_text(
    teacher: ImageModel,
    student: ImageModel,
    task: DistillOptions,
    options: JobOptions,
    made: int,
    context: Context,
) -> str:
    """For a job that synthesises ``made`` images. The time leaves out pruning and scoring."""
    taught, own = _seconds_per_image([teacher, student], task.batch_size, context)
    passes = _TRAINING + (options.jvp.kind != "none") * _PENALTY / options.jvp.every
    seconds, text = task.steps * task.batch_size * (taught + passes * own), ""
    if made and isinstance(recipe := options.synthesis, Recipe):
        size = teacher.input_size[1:]
        infos = schedule_of(recipe, size).step_infos(recipe.steps)
        steps = sum(math.prod(one.size) for one in infos) / math.prod(size)
        watched = own if recipe.terms.disagreement.weight else 0
        seconds += made * steps * _SYNTHESIS * (taught + watched)
        text = f"synthesise {made:,} images in {recipe.steps} steps each, and "
    return (
        f"plan: {text}train for {task.steps:,} steps of {task.batch_size} images. "
        f"Estimated time for that: {_duration(seconds)}"
    )

"""Assemble an ``ImageOptimizer`` from a recipe: its source, views, schedule and loss."""

import math

from torch import nn

from deepinv.core.context import Context
from deepinv.errors import UserError, setting, warn
from deepinv.models.image_model import ImageModel
from deepinv.options import (
    DistillOptions,
    GeneratorRecipe,
    InversionOptions,
    JobOptions,
    PyramidRecipe,
    Recipe,
    StagedRecipe,
)
from deepinv.statistics.batches import BatchStatistics
from deepinv.statistics.layers import find_layers
from deepinv.statistics.running_moments import RunningMoments
from deepinv.statistics.targets import Targets, check_targets
from deepinv.synthesis.augment import Jitter, RandomDistortion, Roll, View
from deepinv.synthesis.compiled import CompiledTeacher
from deepinv.synthesis.convolutions import prepare_convolutions
from deepinv.synthesis.generator import GeneratorSource
from deepinv.synthesis.image_optimizer import ImageOptimizer
from deepinv.synthesis.image_source import GREY, ImageSource, freedom
from deepinv.synthesis.loss import SynthesisLoss
from deepinv.synthesis.loss_builder import (
    Terms,
    built_in_priors,
    built_in_terms,
    own_terms,
    try_out,
)
from deepinv.synthesis.pixels import PixelSource, PyramidSource
from deepinv.synthesis.schedule import Schedule
from deepinv.synthesis.teacher import AnySize, answer_shape, fastest_copy
from deepinv.torch_internals import BatchNormBase

_REPAID = 20_000  # steps for each image size


def _source(
    recipe: Recipe,
    task: DistillOptions | InversionOptions,
    batch_size: int,
    model: ImageModel,
    context: Context,
) -> tuple[ImageSource, View]:
    size = model.input_size
    if isinstance(recipe, GeneratorRecipe):
        keywords = recipe.model_dump(include={"width", "lr", "latent_lr", "meta_lr"})
        return GeneratorSource(size, batch_size, context, **keywords), Jitter(task.shift, task.flip)
    if isinstance(recipe, PyramidRecipe):
        reaches = recipe.model_dump(include={"zoom", "rotation", "colour", "noise"})
        keywords = {name: reach * freedom(size[1:]) for name, reach in reaches.items()}
        # Models of small images are trained on crops with black padding. Unless the views have
        # it too, its edges turn up as bars inside the images.
        fill = 0.0 if max(size[1:]) <= 64 else GREY
        pyramid = PyramidSource(size, context, lr=recipe.lr, weight_decay=recipe.weight_decay)
        return pyramid, RandomDistortion(task.shift, task.flip, **keywords, fill=fill)
    return PixelSource(size, model.mean, model.std, context, lr=recipe.lr), Roll(
        task.shift, task.flip
    )


def _any_size(model: ImageModel, schedule: Schedule, context: Context) -> nn.Module:
    def fits(size: tuple[int, int]) -> bool:
        shape = answer_shape(model, (model.input_size[0], *size), context.precision)
        return shape == (3, len(model.classes))

    coarse = set(schedule.sizes()) - {schedule.size}
    return AnySize(model, schedule.size, list(filter(fits, coarse)))


def _compiles(
    choice: bool | str,
    task: DistillOptions | InversionOptions,
    recipe: Recipe,
    schedule: Schedule,
    context: Context,
) -> bool:
    """``auto`` counts steps and not seconds, so that a job runs the same code on every start."""
    if choice != "auto":
        return bool(choice)
    if isinstance(task, InversionOptions):
        steps = task.steps * math.ceil(task.images / task.batch_size)
    else:
        rounds = task.images / recipe.batch_size if task.images else task.steps / recipe.every
        steps = recipe.steps * math.ceil(rounds)
    return context.world.device.type == "cpu" and steps >= _REPAID * len(set(schedule.sizes()))


def build_optimizer(
    model: ImageModel,
    task: DistillOptions | InversionOptions,
    options: JobOptions,
    context: Context,
    targets: Targets,
    *,
    student: nn.Module | None = None,
    more_terms: Terms | None = None,
) -> ImageOptimizer:
    """The optimiser for ``options.synthesis``, on a copy of ``model``. All ranks call this."""
    recipe, statistics, compile = options.synthesis, options.statistics, options.compile
    assert isinstance(recipe, Recipe)
    check_targets(model.network, targets)
    model, group = fastest_copy(model, model.input_size, context.precision), context.group
    prepare_convolutions(model, context.precision)
    batch_size = task.batch_size if isinstance(task, InversionOptions) else recipe.batch_size
    schedule = Schedule(model.input_size[1:])
    if isinstance(recipe, StagedRecipe):
        schedule = Schedule(model.input_size[1:], recipe.stages, recipe.min_size)
    teacher = _any_size(model, schedule, context)
    with context.world.sync_errors():
        context.rng.at("weights", "terms").seed_torch()
        own = own_terms(recipe.terms) | (more_terms or {})
        try_out(own, model, dict.fromkeys(schedule.sizes()), context)
    if statistics.carry and statistics.scope != "global":
        raise UserError(
            f"{setting('statistics_carry')}={statistics.carry} needs "
            f"{setting('statistics_scope')}=global"
        )
    if (task.micro_batch or group.size > 1) and any(
        isinstance(layer, BatchNormBase) and layer.running_mean is None for layer in model.modules()
    ):
        warn(
            "the model has BatchNorm without running statistics, which normalises each rank's "
            "images and each micro-batch by itself, so the result depends on the split"
        )

    layers = find_layers(model.network, targets)
    weight = recipe.terms.statistics.weight
    weight /= len(layers) if recipe.terms.statistics.layers == "mean" else 1
    recorder = BatchStatistics(
        model.network,
        divergence=statistics.divergence,
        scope=statistics.scope,
        layer_weights={layers[0].name: statistics.first_layer_weight},
        targets=targets,
        process_group=group.handle,
        sync=group.size > 1,
    )
    rival = None if student is None else AnySize(student, schedule.size)
    terms = built_in_terms(recipe.terms, teacher, rival) | own
    priors = built_in_priors(recipe.terms, model)
    # A user's term may differentiate the logits, which a compiled graph does not allow.
    if not (own and compile == "auto") and _compiles(compile, task, recipe, schedule, context):
        teacher = CompiledTeacher(teacher, recorder, cuda_graphs=compile == "cuda_graphs")
    objective = SynthesisLoss(teacher, recorder, weight, context, terms, priors, task.micro_batch)
    history = (
        RunningMoments(model.network, group, targets, statistics.carry)
        if statistics.carry
        else None
    )
    return ImageOptimizer(
        *_source(recipe, task, batch_size, model, context), schedule, objective, history
    )

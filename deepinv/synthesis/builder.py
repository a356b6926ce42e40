"""Assemble a ``Synthesis`` from its settings: the source, the views, the schedule and the loss."""

import math
from dataclasses import replace
from typing import NamedTuple

from torch import nn

from deepinv.distributed.group import Group, even_batches
from deepinv.errors import UserError, setting, warn
from deepinv.evaluation.image_evaluator import measured_layers
from deepinv.execution.context import Context
from deepinv.images.noise import GREY
from deepinv.models.class_names import class_index
from deepinv.models.image_model import ImageModel
from deepinv.modules.copies import frozen
from deepinv.options import Recipe
from deepinv.statistics.layers import find_layers
from deepinv.statistics.recorder import FeatureStatistics
from deepinv.statistics.targets import Statistics
from deepinv.synthesis import loss_builder
from deepinv.synthesis.borrowed_statistics import GuidedModel
from deepinv.synthesis.compiled import CompiledTeacher
from deepinv.synthesis.convolutions import prepare_convolutions
from deepinv.synthesis.engine import Synthesis
from deepinv.synthesis.generator import GeneratorSource
from deepinv.synthesis.guidance import Guidance
from deepinv.synthesis.image_optimizer import ImageOptimizer
from deepinv.synthesis.image_source import ImageSource
from deepinv.synthesis.loss import StatisticsTerm, SynthesisLoss
from deepinv.synthesis.pixels import DrawnSource, PixelSource, PyramidSource
from deepinv.synthesis.schedule import Schedule, Size
from deepinv.synthesis.settings import SynthesisSettings, are_groups_independent
from deepinv.synthesis.teacher import (
    AnySize,
    accept_sizes,
    fastest_copy,
    free_position_embeddings,
    output_shapes,
)
from deepinv.synthesis.views import Jitter, PooledJitter, RandomDistortion, Roll, View
from deepinv.torch_internals import BatchNormBase

# Up to this side, models are trained on crops with black padding. Unless the views have it too,
# its edges turn up as bars inside the images.
_PADDED_SIDE = 64


def schedule_of(recipe: Recipe, size: Size) -> Schedule:
    """The sizes at which the model sees images of ``size``."""
    if recipe.source == "generator":
        return Schedule(size)
    return Schedule(size, recipe.stages, recipe.min_size)


def _class_order(settings: SynthesisSettings, model: ImageModel, context: Context) -> list[int]:
    if settings.classes is None:
        classes = model.unmasked_classes
        return [classes[i] for i in context.rng.at("classes").permutation(len(classes)).tolist()]
    if not model.kind.has_classes:
        raise UserError(f"{setting('classes')} is set, but the model's output has no classes")
    classes = [class_index(choice, model.classes) for choice in settings.classes]
    for index in classes:
        if index in model.masked_classes:
            raise UserError(
                f"{setting('classes')} has {model.classes[index]}, which the model masks, so that "
                "no image can get it"
            )
    return classes


def _matches_statistics(recipe: Recipe, guidance: Guidance) -> bool:
    """Drawn images borrow no pixel statistics, since they begin with the contrast of real ones."""
    return recipe.source != "drawn" or guidance.has_statistics or guidance.prior is not None


def _frozen_model(recipe: Recipe, guidance: Guidance, context: Context) -> ImageModel:
    """A fast copy of the model, with the prior that it needs."""
    model = guidance.guided_model() if _matches_statistics(recipe, guidance) else guidance.model
    model = fastest_copy(model, model.input_size, context.precision)
    free_position_embeddings(model)
    prepare_convolutions(model, context.precision)
    return model


def _at_any_size(model: ImageModel, schedule: Schedule, context: Context) -> AnySize:
    """``model`` for every stage of ``schedule``. A prior inside it gets sizes of its own."""
    channels = model.input_size[0]
    teacher = AnySize(model, schedule.size)
    accept_sizes(teacher, channels, schedule.sizes(), context.precision)
    prior = model.prior if isinstance(model, GuidedModel) else None
    if isinstance(prior, AnySize):
        sizes = [schedule.size, *teacher.accepted.values()]
        accept_sizes(prior, channels, sizes, context.precision)
    # A view may come in an accepted size already.
    teacher.accepted |= {size: size for size in teacher.accepted.values()}
    return teacher


def _student_beside(teacher: AnySize, student: ImageModel, context: Context) -> AnySize:
    """``student`` for every stage. For maps, both are kept to the sizes at which theirs match."""
    resized = AnySize(student, teacher.size)
    if not student.kind.is_spatial:
        return resized

    def shapes(model: nn.Module, size: Size) -> object:
        return output_shapes(model, (student.input_size[0], *size), context.precision)

    with frozen(student):
        for stage, size in list(teacher.accepted.items()):
            if shapes(student, size) != shapes(teacher.model, size):
                del teacher.accepted[stage]
    resized.accepted = teacher.accepted
    return resized


def _source_and_view(
    settings: SynthesisSettings, model: ImageModel, teacher: AnySize, context: Context
) -> tuple[ImageSource, View]:
    recipe, size, precision = settings.recipe, model.input_size, context.precision
    if recipe.source == "generator":
        generator = GeneratorSource(size, settings.group_size, context, recipe)
        return generator, Jitter(settings.shift, settings.flip)
    if recipe.source == "drawn":
        drawings = DrawnSource(size, precision, recipe.lr, settings.tone)
        return drawings, PooledJitter(settings.shift, teacher.accepted)
    if recipe.source == "plain_pixels":
        pixels = PixelSource(size, precision, recipe.lr, mean=model.mean, std=model.std)
        return pixels, Roll(settings.shift, settings.flip)
    return PyramidSource(size, precision, recipe), RandomDistortion(
        shift=settings.shift,
        flip=settings.flip,
        zoom=recipe.zoom,
        rotation=recipe.rotation,
        colour=recipe.colour,
        noise=recipe.noise,
        fill=0.0 if max(size[1:]) <= _PADDED_SIDE else GREY,
    )


def _statistics_term(
    settings: SynthesisSettings,
    guidance: Guidance,
    model: ImageModel,
    ranks: Group,
    groups_per_pass: int,
) -> StatisticsTerm:
    """``ranks`` are those that share each group."""
    options, term, targets = settings.statistics, settings.recipe.terms.statistics, guidance.targets
    if options.carry and options.scope != "global":
        raise UserError(
            f"{setting('statistics_carry')}={options.carry} needs "
            f"{setting('statistics_scope')}=global"
        )
    layers = list(find_layers(model.measured(), targets, measured_layers(model, targets)))
    goes_by_class = options.scope == "global" and model.kind.has_classes
    classes_with_targets = set(Statistics.of(targets).classes) if goes_by_class else set()
    recorder = FeatureStatistics(
        model.measured(),
        layers=layers,
        divergence=options.divergence,
        scope=options.scope,
        layer_weights={layers[0]: options.first_layer_weight},
        targets=targets,
        per_sample=groups_per_pass > 1 or bool(classes_with_targets),
        carry=options.carry,
        remember=False,
        **ranks.options,
    )
    weight = term.weight / len(layers) if term.layers == "mean" else term.weight
    return StatisticsTerm(recorder, weight, classes_with_targets)


def _couples_images(model: nn.Module) -> bool:
    """Whether it has BatchNorm that normalises by the batch even in evaluation mode."""
    return any(
        isinstance(layer, BatchNormBase) and layer.running_mean is None for layer in model.modules()
    )


class _Sharing(NamedTuple):
    """Whether the ranks split each group among them, and otherwise how many go in a pass."""

    splits_groups: bool
    groups_per_pass: int = 1


def _sharing(settings: SynthesisSettings, groups: int, model: ImageModel, ranks: int) -> _Sharing:
    at_once = min(groups, settings.groups_at_once or groups)
    is_independent = are_groups_independent(settings.recipe, settings.statistics)
    splits_groups = at_once < ranks or not is_independent
    pass_size = settings.micro_batch or settings.group_size
    if _couples_images(model):
        if pass_size < settings.group_size or (splits_groups and ranks > 1):
            warn(
                "the model has BatchNorm without running statistics, which normalises each rank's "
                "images and each micro-batch by itself, so the result depends on the split"
            )
        return _Sharing(splits_groups)
    if splits_groups:
        return _Sharing(splits_groups=True)
    groups_per_pass = min(pass_size // settings.group_size, math.ceil(at_once / ranks))
    return _Sharing(splits_groups=False, groups_per_pass=max(1, groups_per_pass))


def _loss(
    settings: SynthesisSettings,
    guidance: Guidance,
    model: ImageModel,
    teacher: AnySize,
    statistics: StatisticsTerm | None,
    student: ImageModel | None,
    context: Context,
) -> SynthesisLoss:
    recipe, size = settings.recipe, teacher.size
    with context.world.sync_errors():
        context.rng.at("weights", "terms").seed_torch(context.world.device)
        added = loss_builder.added_terms(recipe.terms) | dict(guidance.terms)
        stage_sizes = dict.fromkeys(schedule_of(recipe, size).sizes())
        loss_builder.try_out(added, model, teacher, stage_sizes, context)
    built_in = {}
    if guidance.no_output_gradient is None:
        resized = None
        if student is not None and recipe.terms.disagreement.weight:
            resized = _student_beside(teacher, student, context)
        built_in = loss_builder.built_in_terms(recipe, model, teacher, resized, context.precision)
    network: nn.Module = teacher
    feature_layers = loss_builder.feature_layers(added, model)
    if settings.compile and feature_layers:
        warn("a term reads the model's layers through hooks, so the model is not compiled")
    elif settings.compile and statistics:
        cuda_graphs = settings.compile == "cuda_graphs"
        network = CompiledTeacher(teacher, statistics.recorder, cuda_graphs=cuda_graphs)
    return SynthesisLoss(
        network,
        context.precision,
        statistics=statistics,
        terms=built_in | added,
        priors=loss_builder.built_in_priors(recipe.terms, model),
        kind=model.kind,
        feature_layers=feature_layers,
        micro_batch=settings.micro_batch,
        memory_shares={
            stage: math.prod(accepted) / math.prod(size)
            for stage, accepted in teacher.accepted.items()
        },
    )


def build_synthesis(
    settings: SynthesisSettings,
    guidance: Guidance,
    context: Context,
    student: ImageModel | None = None,
) -> Synthesis:
    """The synthesis of images for ``guidance.model``, which runs on a copy. All ranks call this.

    The disagreement term watches the ``student``.
    """
    recipe, world = settings.recipe, context.world
    if recipe.source == "drawn":  # its few steps set ranges and verdicts, so they get no autocast
        context = replace(context, precision=context.precision.without_autocast())
    classes = _class_order(settings, guidance.model, context)
    spans = even_batches(settings.images, settings.group_size)
    model = _frozen_model(recipe, guidance, context)
    splits_groups, groups_per_pass = _sharing(settings, len(spans), model, world.group.size)

    schedule = schedule_of(recipe, model.input_size[1:])
    teacher = _at_any_size(model, schedule, context)
    statistics = None
    if _matches_statistics(recipe, guidance):
        ranks = world.group if splits_groups else Group()
        statistics = _statistics_term(settings, guidance, model, ranks, groups_per_pass)
    source, view = _source_and_view(settings, model, teacher, context)
    optimizer = ImageOptimizer(
        source=source,
        view=view,
        schedule=schedule,
        loss=_loss(settings, guidance, model, teacher, statistics, student, context),
        rng=context.rng,
        mean_group_size=settings.images / len(spans),
        carries=bool(settings.statistics.carry),
    )
    return Synthesis(
        optimizer,
        world,
        image_size=model.input_size,
        spans=spans,
        classes=classes,
        steps=settings.steps,
        splits_groups=splits_groups,
        groups_per_pass=groups_per_pass,
    )

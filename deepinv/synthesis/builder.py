"""Assemble an ``ImageOptimizer`` from a recipe: its source, views, schedule and loss."""

import math

import torch
from torch import Tensor, nn

from deepinv.errors import UserError, setting, warn
from deepinv.evaluation.image_evaluator import measured_layers
from deepinv.execution.context import Context
from deepinv.images.noise import GREY
from deepinv.images.views import Jitter, RandomDistortion, Roll, View
from deepinv.models.image_model import ImageModel
from deepinv.options import InversionOptions, Recipe, Settings, ViewOptions
from deepinv.statistics.layers import find_layers
from deepinv.statistics.recorder import FeatureStatistics
from deepinv.statistics.targets import Statistics
from deepinv.synthesis.compiled import CompiledTeacher
from deepinv.synthesis.convolutions import prepare_convolutions
from deepinv.synthesis.generator import GeneratorSource
from deepinv.synthesis.guidance import Guidance
from deepinv.synthesis.image_optimizer import ImageOptimizer
from deepinv.synthesis.image_source import ImageSource, freedom
from deepinv.synthesis.loss import SynthesisLoss
from deepinv.synthesis.loss_builder import (
    built_in_priors,
    built_in_terms,
    feature_layers,
    own_terms,
    try_out,
)
from deepinv.synthesis.pixels import PixelSource, PyramidSource
from deepinv.synthesis.schedule import Schedule, Size
from deepinv.synthesis.teacher import AnySize, accept_sizes, fastest_copy, free_position_embeddings
from deepinv.torch_internals import BatchNormBase

_BORROWED = 0.625  # the weight of a prior's statistics, which only roughly fit the model's images


def schedule_of(recipe: Recipe, size: Size) -> Schedule:
    """The sizes at which the model sees images of ``size``."""
    is_staged = recipe.source != "generator"
    return Schedule(size, recipe.stages, recipe.min_size) if is_staged else Schedule(size)


def _source(
    recipe: Recipe,
    task: ViewOptions,
    batch_size: int,
    model: ImageModel,
    context: Context,
) -> tuple[ImageSource, View]:
    size = model.input_size
    if recipe.source == "generator":
        keywords = recipe.model_dump(include={"width", "lr", "latent_lr", "meta_lr"})
        return GeneratorSource(size, batch_size, context, **keywords), Jitter(task.shift, task.flip)
    if recipe.source == "pixels":
        reaches = recipe.model_dump(include={"zoom", "rotation", "colour", "noise"})
        keywords = {name: reach * freedom(size[1:]) for name, reach in reaches.items()}
        # Models of small images are trained on crops with black padding. Unless the views have
        # it too, its edges turn up as bars inside the images.
        fill = 0.0 if max(size[1:]) <= 64 else GREY
        own = {"lr", "final_lr", "momentum", "weight_decay", "start", "window"}
        pyramid = PyramidSource(size, context, **recipe.model_dump(include=own))
        return pyramid, RandomDistortion(task.shift, task.flip, **keywords, fill=fill)
    return PixelSource(size, model.mean, model.std, context, lr=recipe.lr), Roll(
        task.shift, task.flip
    )


def _any_size(model: ImageModel, schedule: Schedule, context: Context) -> AnySize:
    """``model`` for every stage of ``schedule``. A prior inside it gets sizes of its own."""
    teacher = AnySize(model, schedule.size)
    accept_sizes(teacher, model.input_size[0], schedule.sizes(), context.precision)
    if isinstance(prior := getattr(model, "prior", None), AnySize):
        sizes = [schedule.size, *teacher.accepted.values()]
        accept_sizes(prior, model.input_size[0], sizes, context.precision)
    return teacher


def largest_micro_batch(
    model: ImageModel, batch_size: int, context: Context, cpu_bytes: int
) -> int | None:
    """How many images at a time, if a rank's share of a batch would take too much memory."""
    if math.prod(model.input_size[1:]) < 200**2:
        return None
    sizes = {}

    def pack(x: Tensor) -> Tensor:
        sizes[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x.detach()

    image = context.precision.place(torch.zeros(1, *model.input_size)).requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x), context.precision.autocast():
        output = model(image)  # noqa: F841  # it keeps the saved tensors apart
    weights = {one.untyped_storage().data_ptr() for one in model.tensors()}
    each = sum(size for pointer, size in sizes.items() if pointer not in weights)
    budget, count = cpu_bytes, context.group.shard_sizes(batch_size)[0]
    if image.is_cuda:
        budget = torch.cuda.get_device_properties(image.device).total_memory * 2 // 3
    return None if each * count <= budget else max(1, budget // 2 // each)


def build_optimizer(
    model: ImageModel, plan: Settings, context: Context, guidance: Guidance
) -> ImageOptimizer:
    """The optimiser for ``plan.synthesis``, on a copy of ``model``. All ranks call this."""
    task, recipe, statistics = plan.task_as(ViewOptions), plan.synthesis, plan.statistics
    basis, micro_batch = guidance.basis(model), getattr(task, "micro_batch", None)
    targets, student, group = guidance.targets, guidance.student, context.group
    model = fastest_copy(guidance.guided(model), model.input_size, context.precision)
    free_position_embeddings(model)
    prepare_convolutions(model, context.precision)
    batch_size = task.batch_size if isinstance(task, InversionOptions) else recipe.batch_size
    schedule = schedule_of(recipe, model.input_size[1:])
    resizer = _any_size(model, schedule, context)
    teacher: nn.Module = resizer
    with context.world.sync_errors():
        context.rng.at("weights", "terms").seed_torch(context.world.device)
        own = own_terms(recipe.terms) | dict(guidance.terms)
        try_out(own, model, teacher, dict.fromkeys(schedule.sizes()), context)
    if statistics.carry and statistics.scope != "global":
        raise UserError(
            f"{setting('statistics_carry')}={statistics.carry} needs "
            f"{setting('statistics_scope')}=global"
        )
    if (micro_batch or group.size > 1) and any(
        isinstance(layer, BatchNormBase) and layer.running_mean is None for layer in model.modules()
    ):
        warn(
            "the model has BatchNorm without running statistics, which normalises each rank's "
            "images and each micro-batch by itself, so the result depends on the split"
        )

    layers = list(find_layers(model.measured(), targets, measured_layers(model, targets)))
    classes = Statistics.of(targets).classes if statistics.scope == "global" else {}
    aimed_classes = set(classes) if model.kind.has_classes else set()
    weight = recipe.terms.statistics.weight * (1 if basis == "statistics" else _BORROWED)
    weight /= len(layers) if recipe.terms.statistics.layers == "mean" else 1
    recorder = FeatureStatistics(
        model.measured(),
        layers=layers,
        divergence=statistics.divergence,
        scope=statistics.scope,
        layer_weights={layers[0]: statistics.first_layer_weight},
        targets=targets,
        per_sample=bool(aimed_classes),
        carry=statistics.carry,
        remember=False,
        **group.options,
    )
    rival = None if student is None else AnySize(student, schedule.size)
    terms = built_in_terms(recipe.terms, model, teacher, rival) | own
    priors = built_in_priors(recipe.terms, model)
    if plan.compile:
        teacher = CompiledTeacher(teacher, recorder, cuda_graphs=plan.compile == "cuda_graphs")
    objective = SynthesisLoss(
        teacher,
        recorder,
        weight,
        context,
        terms,
        priors,
        micro_batch,
        model.kind,
        feature_layers(own, model),
        {k: math.prod(seen) / math.prod(schedule.size) for k, seen in resizer.accepted.items()},
        aimed_classes,
    )
    return ImageOptimizer(
        *_source(recipe, task, batch_size, model, context),
        schedule,
        objective,
        bool(statistics.carry),
    )

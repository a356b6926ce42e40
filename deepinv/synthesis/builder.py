"""Assemble an ``ImageOptimizer`` from a recipe: its source, views, schedule and loss."""

import math

import torch
from torch import Tensor, nn

from deepinv.errors import UserError, setting, warn
from deepinv.execution.context import Context
from deepinv.images.noise import GREY
from deepinv.images.views import Jitter, RandomDistortion, Roll, View
from deepinv.models.image_model import ImageModel
from deepinv.options import (
    DistillOptions,
    GeneratorRecipe,
    InversionOptions,
    JobOptions,
    PyramidRecipe,
    Recipe,
)
from deepinv.statistics.batches import BatchStatistics, RunningMoments
from deepinv.statistics.layers import find_layers
from deepinv.synthesis.automatic import for_size, schedule_of, with_optimizer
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
from deepinv.synthesis.schedule import Schedule
from deepinv.synthesis.teacher import AnySize, accept_sizes, fastest_copy, free_position_embeddings
from deepinv.torch_internals import BatchNormBase

_CPU_ACTIVATIONS = 6 * 10**9  # bytes
_BORROWED = 0.625  # the weight of a prior's statistics, which only roughly fit the model's images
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
    model: ImageModel, batch_size: int, context: Context, cpu_bytes: int = _CPU_ACTIVATIONS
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
    guidance: Guidance,
) -> ImageOptimizer:
    """The optimiser for ``options.synthesis``, on a copy of ``model``. All ranks call this."""
    statistics, compile = options.statistics, options.compile
    assert isinstance(options.synthesis, Recipe)
    basis = guidance.basis(model)
    recipe = for_size(with_optimizer(options.synthesis, basis), model.input_size[1:])
    targets, student, group = guidance.targets, guidance.student, context.group
    model = fastest_copy(guidance.guided(model), model.input_size, context.precision)
    free_position_embeddings(model)
    prepare_convolutions(model, context.precision)
    batch_size = task.batch_size if isinstance(task, InversionOptions) else recipe.batch_size
    schedule = schedule_of(recipe, model.input_size[1:], basis)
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
    micro_batch = task.micro_batch or largest_micro_batch(model, batch_size, context)
    if (micro_batch or group.size > 1) and any(
        isinstance(layer, BatchNormBase) and layer.running_mean is None for layer in model.modules()
    ):
        warn(
            "the model has BatchNorm without running statistics, which normalises each rank's "
            "images and each micro-batch by itself, so the result depends on the split"
        )

    layers = find_layers(model.measured(), targets)
    weight = recipe.terms.statistics.weight * (1 if basis == "statistics" else _BORROWED)
    weight /= len(layers) if recipe.terms.statistics.layers == "mean" else 1
    recorder = BatchStatistics(
        model.measured(),
        divergence=statistics.divergence,
        scope=statistics.scope,
        layer_weights={layers[0].name: statistics.first_layer_weight},
        targets=targets,
        **group.options,
    )
    rival = None if student is None else AnySize(student, schedule.size)
    terms = built_in_terms(recipe.terms, model, teacher, rival) | own
    priors = built_in_priors(recipe.terms, model)
    # A user's term may differentiate the logits, which a compiled graph does not allow.
    if not (own and compile == "auto") and _compiles(compile, task, recipe, schedule, context):
        teacher = CompiledTeacher(teacher, recorder, cuda_graphs=compile == "cuda_graphs")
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
    )
    history = (
        RunningMoments(model.measured(), group, targets, statistics.carry)
        if statistics.carry
        else None
    )
    return ImageOptimizer(
        *_source(recipe, task, batch_size, model, context), schedule, objective, history
    )

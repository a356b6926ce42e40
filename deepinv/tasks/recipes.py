"""Put together the synthesis that the settings under ``synthesis`` and ``statistics`` describe."""

import math
from collections.abc import Mapping

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from deepinv import config
from deepinv.errors import JobError, warn
from deepinv.models.classifier import Classifier
from deepinv.runtime.context import Context
from deepinv.statistics.batches import BatchStatistics
from deepinv.statistics.layers import find_layers
from deepinv.statistics.moments import Moments
from deepinv.statistics.tally import Tally
from deepinv.synthesis.augment import Distortion, Jitter, Roll, View
from deepinv.synthesis.compiled import Compiled
from deepinv.synthesis.convolutions import prepare_convolutions
from deepinv.synthesis.generator import GeneratorSource
from deepinv.synthesis.loop import Synthesis
from deepinv.synthesis.objective import Objective
from deepinv.synthesis.pixels import Pixels, Pyramid
from deepinv.synthesis.schedule import Schedule
from deepinv.synthesis.source import GREY, Source, freedom
from deepinv.synthesis.teacher import AnySize, answer_shape, fastest_copy
from deepinv.tasks.terms import Terms, built_in_priors, built_in_terms, own_terms, try_out

_REPAID = 20_000  # steps for each image size


def _source(
    options: config.Synthesis,
    task: config.Distill | config.Making,
    batch_size: int,
    model: Classifier,
    context: Context,
) -> tuple[Source, View]:
    size = model.input_size
    if isinstance(options, config.Generator):
        keywords = options.model_dump(include={"width", "lr", "latent_lr", "meta_lr"})
        return GeneratorSource(size, batch_size, context, **keywords), Jitter(task.shift, task.flip)
    if isinstance(options, config.Pixels):
        reaches = options.model_dump(include={"zoom", "rotation", "colour", "noise"})
        keywords = {name: reach * freedom(size[1:]) for name, reach in reaches.items()}
        # Models of small images are trained on crops with black padding. Unless the views have
        # it too, its edges turn up as bars inside the images.
        fill = 0.0 if max(size[1:]) <= 64 else GREY
        pyramid = Pyramid(size, context, lr=options.lr, weight_decay=options.weight_decay)
        return pyramid, Distortion(task.shift, task.flip, **keywords, fill=fill)
    return Pixels(size, model.mean, model.std, context, lr=options.lr), Roll(task.shift, task.flip)


def _any_size(model: Classifier, schedule: Schedule, context: Context) -> nn.Module:
    def fits(size: tuple[int, int]) -> bool:
        shape = answer_shape(model, (model.input_size[0], *size), context.precision)
        return shape == (3, len(model.classes))

    coarse = set(schedule.sizes()) - {schedule.size}
    return AnySize(model, schedule.size, list(filter(fits, coarse)))


def _compiles(
    setting: bool | str,
    task: config.Distill | config.Making,
    options: config.Synthesis,
    schedule: Schedule,
    context: Context,
) -> bool:
    """``auto`` counts steps and not seconds, so that a job runs the same code on every start."""
    if setting != "auto":
        return bool(setting)
    if isinstance(task, config.Making):
        steps = task.steps * math.ceil(task.images / task.batch_size)
    else:
        rounds = task.images / options.batch_size if task.images else task.steps / options.every
        steps = options.steps * math.ceil(rounds)
    return context.world.device.type == "cpu" and steps >= _REPAID * len(set(schedule.sizes()))


def build_synthesis(
    model: Classifier,
    task: config.Distill | config.Making,
    options: config.Synthesis,
    statistics: config.Statistics,
    context: Context,
    *,
    targets: Mapping[str, Moments],
    student: nn.Module | None = None,
    more_terms: Terms | None = None,
    compile: bool | str = False,
) -> Synthesis:
    """Every rank must call this. ``model`` is left as it is."""
    model, group = fastest_copy(model, model.input_size, context.precision), context.group
    prepare_convolutions(model, context.precision)
    batch_size = task.batch_size if isinstance(task, config.Making) else options.batch_size
    schedule = Schedule(model.input_size[1:])
    if isinstance(options, config.Staged):
        schedule = Schedule(model.input_size[1:], options.stages, options.min_size)
    teacher = _any_size(model, schedule, context)
    with context.world.together():
        context.draws.at("weights", "terms").seed_torch()
        own = own_terms(options.terms) | (more_terms or {})
        try_out(own, model, dict.fromkeys(schedule.sizes()), context)
    if statistics.carry and statistics.scope != "global":
        raise JobError(f"statistics.carry={statistics.carry} needs statistics.scope=global")
    if (task.micro_batch or group.size > 1) and any(
        isinstance(layer, _BatchNorm) and layer.running_mean is None for layer in model.modules()
    ):
        warn(
            "the model has BatchNorm without running statistics, which normalises each rank's "
            "images and each micro-batch by itself, so the result depends on the split"
        )

    layers = find_layers(model.network, targets)
    weight = options.terms.statistics.weight
    weight /= len(layers) if options.terms.statistics.layers == "mean" else 1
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
    terms = built_in_terms(options.terms, teacher, rival) | own
    priors = built_in_priors(options.terms, model)
    # A user's term may differentiate the logits, which a compiled graph does not allow.
    if not (own and compile == "auto") and _compiles(compile, task, options, schedule, context):
        teacher = Compiled(teacher, recorder, cuda_graphs=compile == "cuda_graphs")
    objective = Objective(teacher, recorder, weight, context, terms, priors, task.micro_batch)
    history = Tally(model.network, group, targets, statistics.carry) if statistics.carry else None
    return Synthesis(
        *_source(options, task, batch_size, model, context), schedule, objective, history
    )

"""``deepinv.distill`` and ``deepinv.prune``: a smaller network, trained on synthetic images."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from deepinv.compression.distillation.budget import planned, with_recipe
from deepinv.compression.distillation.inheritance import inherit_weights
from deepinv.compression.pruning.pruner import Pruner
from deepinv.defaults import defaults_of
from deepinv.distributed.collectives import broadcast_tensors
from deepinv.distributed.group import ProcessGroup
from deepinv.errors import UserError, setting, warn
from deepinv.execution.context import Context
from deepinv.images.noise import example_images
from deepinv.jobs.arguments import Arguments, resolve_arguments
from deepinv.jobs.providers import split_images
from deepinv.jobs.result import Result
from deepinv.jobs.session import (
    deep_copy,
    job_context,
    standard_callbacks,
    unspecified_model,
    working_guidance,
    working_model,
)
from deepinv.jobs.student_job import train_student
from deepinv.models.image_model import ImageModel
from deepinv.models.sources.metadata import network_info
from deepinv.models.wrapping import exportable, has_initial_statistics, trainee, wrap_student
from deepinv.modules.copies import faithful_copy
from deepinv.options import DistillOptions, DistillRequest, checked_ratio
from deepinv.statistics.layers import has_statistics


def _arguments(
    images: Any, keywords: dict[str, Any], student: str | None = None
) -> tuple[Arguments[DistillRequest], Tensor | None]:
    count, given = split_images(images)
    fixed: dict[str, Any] = (
        {} if count is None else {"images": None if count == "online" else count}
    )
    return resolve_arguments(DistillRequest, "distill", keywords, student, **fixed), given


def _planned(
    arguments: Arguments[DistillRequest], teacher: ImageModel, ratio: float | None
) -> Arguments[DistillOptions]:
    task = planned(arguments.task, teacher, ratio)
    return Arguments(task, with_recipe(arguments.options, teacher), arguments.model)


def _working_student(
    twin: nn.Module,
    is_trained: bool | None,
    teacher: ImageModel,
    task: DistillRequest,
    context: Context,
) -> ImageModel:
    """``twin`` as it is trained, starting from rank 0's weights.

    Unless the caller knows whether it ``is_trained``, only its running statistics can tell.
    """
    if is_trained is None and has_statistics(twin):
        is_trained = not has_initial_statistics(twin)
    if not isinstance(twin, ImageModel):
        options, trained = unspecified_model(), bool(is_trained)
        with context.world.sync_errors():
            twin = wrap_student(network_info(twin), options, teacher, context, trained=trained)
    twin = context.place(trainee(twin, teacher))
    if task.inherit is True or (task.inherit == "auto" and is_trained is False):
        inherit_weights(twin.network, teacher.network)
    broadcast_tensors(twin.tensors(), context.group)
    if not any(weight.requires_grad for weight in twin.parameters()):
        raise UserError("student has no parameter that requires grad")
    if is_trained and task.lr == defaults_of("task/distill")["lr"]:
        gentle = defaults_of("pairing/distill-pruned")["task"]["lr"]
        warn(
            f"the student is already trained, and {setting('lr')}={task.lr} is for one that "
            f"starts afresh. To build on what it knows, set {setting('lr')}={gentle}"
        )
    return twin


def distill(
    teacher: nn.Module,
    student: nn.Module,
    *,
    input_size: Sequence[int] | None = None,
    mean: Sequence[float] | Tensor | float | None = None,
    std: Sequence[float] | Tensor | float | None = None,
    steps: int | None = None,
    images: int | Tensor | Literal["online"] | None = None,
    prior: nn.Module | None = None,
    process_group: "ProcessGroup | None" = None,
    sync: bool = True,
    progress: bool = True,
    **settings: Any,
) -> Result:
    """Data-free knowledge distillation: train a copy of ``student`` to answer as ``teacher`` does.

    The work runs on the teacher's device. Every rank must call this with the same arguments. Both
    networks and the random state are left as they were, and no file is written until ``save``.

    Args:
        teacher: A network, plain or wrapped, in any mode.
        student: A network with the teacher's outputs. It is fed like the teacher, unless it is a
            trained timm or Hugging Face model. Parameters that do not require grad stay fixed.
        input_size, mean, std: Of the teacher, as for ``invert``.
        steps: The student's updates. Here and below, ``None`` follows from the teacher's size.
        images: How many to synthesise before the first step, ``"online"`` for a new batch every
            few steps, or a tensor of images in [0, 1] to use as it is.
        prior, process_group, sync, progress, **settings: As for ``quantize``.

    Returns:
        A result with ``model``, ``summary`` and ``save(folder)``.
    """
    more, is_trained = settings.pop("callbacks", ()), settings.pop("student_is_trained", None)
    keywords = {"input_size": input_size, "mean": mean, "std": std, "steps": steps}
    arguments, given = _arguments(images, keywords | settings)
    with torch.inference_mode(False):
        student = deep_copy("student", student)  # now, as it may share layers with the teacher
    with job_context(
        teacher, arguments.options, process_group, sync, allow_half=arguments.task.autocast
    ) as context:
        reference = exportable(working_model(teacher, arguments.model, context))
        guidance = working_guidance(reference, prior, arguments.options, context)
        callbacks = standard_callbacks(arguments.options, progress, more)
        return train_student(
            reference,
            _working_student(student, is_trained, reference, arguments.task, context),
            None,
            given,
            guidance,
            _planned(arguments, reference, None),
            context,
            callbacks,
        )


def prune(
    model: nn.Module,
    *,
    input_size: Sequence[int] | None = None,
    mean: Sequence[float] | Tensor | float | None = None,
    std: Sequence[float] | Tensor | float | None = None,
    ratio: float | None = None,
    steps: int | None = None,
    images: int | Tensor | Literal["online"] | None = None,
    prior: nn.Module | None = None,
    process_group: "ProcessGroup | None" = None,
    sync: bool = True,
    progress: bool = True,
    **settings: Any,
) -> Result:
    """Structured pruning: remove whole channels from a copy of ``model``, and let it recover.

    The work runs on the model's device. Every rank must call this with the same arguments. The
    model and the random state are left as they were, and no file is written until ``save``.

    Args:
        model, input_size, mean, std: As for ``quantize``.
        ratio: The share of multiply-accumulates to remove. ``None`` is the default in ``conf/``.
        steps, images: Of the recovery, as for ``distill``.
        prior, process_group, sync, progress, **settings: As for ``quantize``.

    Returns:
        A result with ``model``, ``summary`` and ``save(folder)``.
    """
    more = settings.pop("callbacks", ())
    keywords = {"input_size": input_size, "mean": mean, "std": std, "steps": steps}
    arguments, given = _arguments(images, keywords | settings, "pruned")
    ratio = checked_ratio(defaults_of("student/pruned")["ratio"] if ratio is None else ratio)
    with job_context(
        model, arguments.options, process_group, sync, allow_half=arguments.task.autocast
    ) as context:
        reference = exportable(working_model(model, arguments.model, context))
        pruner = Pruner(reference, ratio, example_images(reference, context), context.world)
        student = faithful_copy(reference).requires_grad_()
        guidance = working_guidance(reference, prior, arguments.options, context)
        callbacks = standard_callbacks(arguments.options, progress, more)
        chosen = _planned(arguments, reference, ratio)
        return train_student(
            reference, student, pruner, given, guidance, chosen, context, callbacks
        )

"""What every public job does around its work, so that the caller's state stays as it was."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import yaml
from torch import nn

from deepinv.callbacks.base import Callback, CallbackList
from deepinv.callbacks.metrics_logger import MetricsLogger
from deepinv.callbacks.non_finite_check import NonFiniteCheck
from deepinv.callbacks.progress_bar import ProgressBar
from deepinv.defaults import defaults_of
from deepinv.distributed.group import Group, ProcessGroup
from deepinv.distributed.launch import World
from deepinv.errors import UserError, collecting_warnings, error_context
from deepinv.execution.allocator import retain_freed_memory
from deepinv.execution.context import Context
from deepinv.execution.precision import Precision
from deepinv.execution.rng import RngKey
from deepinv.jobs.arguments import Arguments
from deepinv.models.image_model import ImageModel
from deepinv.models.sources.metadata import network_info
from deepinv.models.wrapping import wrap, wrap_prior
from deepinv.modules.copies import faithful_copy, frozen, shadow, unwrap
from deepinv.modules.copy_checks import check_copy, refusing_stray_writes
from deepinv.options import JobOptions, ModelOptions
from deepinv.statistics.layers import device_of
from deepinv.synthesis.guidance import Guidance
from deepinv.synthesis.teacher import frozen_copy


def _checked(role: str, model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise UserError(f"{role} must be a torch.nn.Module, not a {type(model).__name__}")
    return unwrap(model)


@contextmanager
def job_context(
    model: nn.Module,
    options: JobOptions,
    process_group: "ProcessGroup | None",
    sync: bool,
    *,
    allow_half: bool,
) -> Iterator[Context]:
    """A context on the model's device. Modes, flags and the random state are put back after it."""
    process_group = Group.of(process_group, sync, model).handle
    model = _checked("model", model)
    device, name = device_of(model), options.precision
    if name == "auto" and any(weight.dtype == torch.float64 for weight in model.parameters()):
        name = "fp64"
    precision = Precision.resolve(name, device, allow_half=allow_half)
    is_cuda = device.type == "cuda"
    with (
        torch.cuda.device(device) if is_cuda else nullcontext(),
        collecting_warnings(),
        retain_freed_memory(device),
        torch.random.fork_rng([device] if is_cuda else []),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        frozen(model),  # a closure in a copy may still call the original's layers
    ):
        yield Context(World.of(process_group, sync, device), precision, RngKey(options.seed))


def deep_copy(role: str, model: nn.Module) -> nn.Module:
    """A copy of the caller's ``model``, out of any wrapper, and with no gradients."""
    model = _checked(role, model)
    with error_context(f"{role} cannot be copied"):
        return faithful_copy(model)


def working_model(
    model: nn.Module, options: ModelOptions, context: Context, *, shares_weights: bool = False
) -> ImageModel:
    """The job's frozen copy of the caller's network, or of the ``model`` of an earlier result."""
    twin = (
        frozen_copy(unwrap(model), context.precision)
        if shares_weights
        else deep_copy("model", model)
    )
    if isinstance(twin, ImageModel):
        return context.place(twin.for_job()).eval().requires_grad_(False)
    with context.world.sync_errors():
        with refusing_stray_writes(model, twin):
            wrapped = wrap("model", network_info(twin), options, context)
        if wrapped.network is twin:
            _check_copies(unwrap(model), wrapped)
        return wrapped.eval().requires_grad_(False)


def _check_copies(network: nn.Module, wrapped: ImageModel) -> None:
    """On a shadow, which has the precision of the caller's ``network``, as the copy may not."""
    images = torch.rand(2, *wrapped.input_size, generator=torch.Generator().manual_seed(0))
    example = wrapped.normalise(images.to(wrapped.mean)).to(next(network.parameters(), images))
    check_copy(network, shadow(network, {}), example)


def unspecified_model() -> ModelOptions:
    """Options that leave everything to a network's metadata."""
    defaults = defaults_of("config")["model"]
    return ModelOptions(**{key: defaults[key] for key in ModelOptions.model_fields})


def working_guidance(
    model: ImageModel,
    prior: nn.Module | None,
    options: JobOptions,
    context: Context,
    student: ImageModel | None = None,
) -> Guidance:
    """What steers the synthesis of ``model``, with a copy of the caller's ``prior``."""
    twin: Any = None if prior is None else deep_copy("prior", prior)
    with context.world.sync_errors():
        if twin is not None and not isinstance(twin, ImageModel):
            twin = wrap_prior(network_info(twin), unspecified_model(), model, context)
        return Guidance.of(model, options, twin, student)


def standard_callbacks(
    options: JobOptions, progress: bool, more: Sequence[Callback]
) -> CallbackList:
    bar = [ProgressBar(sys.stderr)] if progress else []
    logger = MetricsLogger(options.log_every, options.eval.every)
    return CallbackList([NonFiniteCheck(), *more, *bar, logger])


def settings_text(arguments: Arguments[Any], **more: Any) -> str:
    """The resolved arguments, for the report."""
    task, options = (
        one.model_dump(mode="json", by_alias=True) for one in (arguments.task, arguments.options)
    )
    return yaml.safe_dump(more | task | options, sort_keys=False, allow_unicode=True)

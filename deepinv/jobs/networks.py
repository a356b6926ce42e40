"""A job's networks: built as its settings say, or copied from the caller's modules."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from deepinv.errors import UserError, error_context, setting, settings_named
from deepinv.execution.context import Context
from deepinv.models.checks import check_repeatable, has_blank_statistics, has_learned
from deepinv.models.image_model import ImageModel
from deepinv.models.sources.builders import SOURCES, Request
from deepinv.models.sources.metadata import NetworkInfo, is_detector, network_info
from deepinv.models.weights.loading import load_weights
from deepinv.models.wrapping import (
    exportable,
    has_initial_statistics,
    trainee,
    wrap,
    wrap_prior,
    wrap_student,
    wrap_verifier,
)
from deepinv.modules.copies import faithful_copy, freeze, frozen, refuse_exported, shadow, unwrap
from deepinv.modules.copy_checks import check_copy, refusing_stray_writes
from deepinv.options import (
    CompressionOptions,
    DistillOptions,
    InversionOptions,
    NetworkOptions,
    Settings,
    recipes,
)
from deepinv.statistics.layers import has_statistics
from deepinv.synthesis.teacher import frozen_copy


@dataclass
class Networks:
    """The networks by role. A student is *fresh* if nothing at all suggests earlier training."""

    by_role: dict[str, ImageModel]
    has_student_learned: bool = False
    is_student_fresh: bool = False

    @property
    def model(self) -> ImageModel:
        return self.by_role["model"]


def keys_of(role: str) -> AbstractContextManager[Any]:
    """A block whose messages name the keys under ``role``."""
    names = {key: f"{role}.{key}" for key in NetworkOptions.model_fields if key != "classes"}
    return settings_named(names | {"class_names": f"{role}.classes", "source": role})


def checked_module(role: str, module: Any) -> nn.Module:
    """The caller's ``module``, out of any wrapper."""
    if not isinstance(module, nn.Module):
        raise UserError(f"{role} must be a torch.nn.Module, not a {type(module).__name__}")
    with error_context(role):
        refuse_exported(module)
    return unwrap(module)


def _comes_with_names(options: NetworkOptions) -> bool:
    """Whether the source's class names are those of the weights that are used."""
    if options.weights is None or options.source == "fashion":
        return True
    folder = Path(options.name or "/", str(options.options.get("subfolder") or "")).expanduser()
    return options.weights.absolute().parent.resolve() == folder.resolve()


def _built(
    role: str,
    options: NetworkOptions,
    like: ImageModel | None,
    context: Context,
    *,
    may_have_new_layers: bool,
) -> NetworkInfo:
    """The network, with the same initial weights on every rank, and sized ``like`` a teacher."""
    if options.source not in SOURCES:
        raise UserError(f"{role}={options.source} gives no network, and this task needs one")
    key = {"custom": "factory", "onnx": "weights"}.get(options.source, "name")
    name = getattr(options, key) and str(getattr(options, key))
    if name is None:
        raise UserError(f"{role}={options.source} needs {role}.{key}")
    is_checkpoint = options.weights is not None and options.source != "onnx"
    if options.weights_key and not is_checkpoint:
        raise UserError(f"{role}.weights_key needs a checkpoint as {role}.weights")
    pretrained = options.pretrained and options.weights is None
    is_sized = like is not None and like.kind.has_classes and role != "prior"
    classes = options.classes or (like.classes if like and is_sized else ())
    size = options.input_size or (like.input_size if like else None)
    request = Request(
        name=name,
        pretrained=pretrained,
        options=options.options,
        classes=len(classes) if classes and not pretrained else None,
        channels=size[0] if size and not pretrained else None,
        inputs=options.inputs,
        has_checkpoint=is_checkpoint,
        may_have_new_layers=may_have_new_layers,
    )
    context.rng.at("weights", role).seed_torch(context.world.device)
    with error_context(f"{role}.{key}={name}"):
        info = SOURCES[options.source](request)
    if options.weights and is_checkpoint:
        load_weights(
            info.network, options.weights, trust=options.trust_pickle, key=options.weights_key
        )
    if options.source == "torchvision" and is_detector(info.network):
        info = network_info(info.network)
    if is_checkpoint and not _comes_with_names(options):
        info = info._replace(classes=None)
    return info._replace(name=name if key == "name" else Path(name).name)


def _check_trained(role: str, options: NetworkOptions, model: ImageModel) -> None:
    """Refuse random weights, unless they were asked for."""
    if not (options.pretrained or options.weights):
        return
    if has_initial_statistics(model) and not has_learned(model.network):
        raise UserError(
            f"{role}: its weights look random, and all running statistics are still 0 and 1. Give "
            f"trained weights as {role}.weights"
        )


def _copied_model(module: nn.Module, plan: Settings, context: Context) -> ImageModel:
    """An inversion changes no weight, so its copy shares them."""
    with error_context("model cannot be copied"):
        if plan.task.name in ("invert", "calibrate"):
            # In a container, whose eval() returns the copy even if the module's own does not.
            twin = frozen_copy(nn.Sequential(module), context.precision).get_submodule("0")
        else:
            twin = faithful_copy(module)
    if isinstance(twin, ImageModel):  # the result of an earlier job
        return context.place(twin.for_job())
    with refusing_stray_writes(module, twin):
        model = wrap("model", network_info(twin), plan.model, context)
    if model.network is twin:  # checked on a shadow, which has the caller's precision
        images = torch.rand(2, *model.input_size, generator=torch.Generator().manual_seed(0))
        example = model.normalise(images.to(model.mean)).to(next(module.parameters(), images))
        check_copy(module, shadow(module, {}), example)
    return model


def _model(plan: Settings, module: nn.Module | None, context: Context) -> ImageModel:
    task = plan.task
    if module is not None:
        model = _copied_model(module, plan, context)
    else:
        with keys_of("model"):
            is_trainee = task.name == "pretrain"
            info = _built("model", plan.model, None, context, may_have_new_layers=is_trainee)
            model = wrap("model", info, plan.model, context)
        has_other_images = getattr(task, "control", "none") != "none" or plan.synthesis.data
        if not (task.name in ("ntk", "pretrain") or plan.statistics.targets or has_other_images):
            _check_trained("model", plan.model, model)
    if task.name == "pretrain":
        return model if module is None else model.requires_grad_()
    freeze(model)
    return exportable(model) if isinstance(task, CompressionOptions) else model


def _needs_student(plan: Settings, has_module: bool) -> bool:
    """An inversion's disagreement term needs one that is trained."""
    task, options, recipe = plan.task, plan.student, plan.synthesis
    if not isinstance(task, InversionOptions):
        return task.name == "distill" or (task.name == "ntk" and options.source != "none")
    given = recipe.terms.disagreement.given()
    usual = recipes().get(recipe.recipe, {}).get("terms", {}).get("disagreement", {})
    is_trained = has_module or options.pretrained or options.weights
    if given.get("weight") and not is_trained:
        raise UserError(
            f"{setting('synthesis_terms')}.disagreement.weight={given['weight']} needs a trained "
            "student to disagree with. Give student.weights, or student.pretrained=true"
        )
    return bool(is_trained and (usual | given).get("weight"))


def _add_student(networks: Networks, plan: Settings, twin: Any, context: Context) -> None:
    options, teacher = plan.student, networks.model
    if options.source == "pruned":  # for task=ntk: the result of an earlier pruning
        if options.weights is None:
            raise UserError("student=pruned needs its student.safetensors as student.weights")
        twin = faithful_copy(teacher)
        load_weights(
            twin.network, options.weights, trust=options.trust_pickle, key=options.weights_key
        )
    elif options.source == "onnx" and plan.task.name == "distill":
        raise UserError("an ONNX file can be inverted, calibrated and quantized, but not trained")
    if twin is None:
        info = _built("student", options, teacher, context, may_have_new_layers=True)
    else:
        info = network_info(twin)
    # A module or a factory may hold trained weights without saying so.
    is_silent = twin is not None or options.source == "custom"
    learned = (
        options.pretrained is True
        or bool(options.weights)
        or (is_silent and has_learned(info.network))
    )
    has_run = has_statistics(info.network) and not has_initial_statistics(info.network)
    networks.has_student_learned, networks.is_student_fresh = learned, not (learned or has_run)
    if not isinstance(twin, ImageModel):
        twin = wrap_student(info, options, teacher, context, trained=not networks.is_student_fresh)
    is_trainee = isinstance(plan.task, DistillOptions)
    networks.by_role["student"] = context.place(trainee(twin, teacher) if is_trainee else twin)


def _second(
    role: str, options: NetworkOptions, twin: Any, model: ImageModel, context: Context
) -> Any:
    """The verifier or the prior, if there is one."""
    if isinstance(twin, ImageModel):
        return freeze(context.place(twin.for_job()))
    wrap_it = wrap_verifier if role == "verifier" else wrap_prior
    if twin is not None:
        return wrap_it(network_info(twin), options, model, context)
    if options.source == "none":
        if options.name or options.weights:
            raise UserError(f"the {role} has settings but no source. Add one, as in {role}=timm")
        return None
    info = _built(role, options, model, context, may_have_new_layers=role == "prior")
    second = wrap_it(info, options, model, context)
    _check_trained(role, options, second)
    return second


def load_networks(
    plan: Settings, modules: Mapping[str, nn.Module], context: Context, cleanup: ExitStack
) -> Networks:
    """Those that the outlined ``plan`` needs. It does not communicate.

    The caller's model stays frozen until ``cleanup``: a closure in a copy may still call it.
    """
    task, twins = plan.task, {}
    for role in modules.keys() - {"model"}:
        with error_context(f"{role} cannot be copied"):
            twins[role] = faithful_copy(modules[role])
    if "model" in modules:  # only now, as the student may share layers with it
        cleanup.enter_context(frozen(modules["model"]))
    if plan.model.source == "onnx" and (getattr(task, "ratio", None) or task.name == "pretrain"):
        raise UserError(
            "an ONNX file can be inverted, calibrated and quantized, but not pruned or trained"
        )
    networks = Networks({"model": _model(plan, modules.get("model"), context)})
    if _needs_student(plan, "student" in modules):
        with keys_of("student"):
            _add_student(networks, plan, twins.get("student"), context)
    if isinstance(task, CompressionOptions):
        exported = "student" if "student" in networks.by_role else "model"
        check_repeatable(exported, networks.by_role[exported])
    roles = ["verifier"] if task.name == "invert" else []
    if isinstance(task, DistillOptions | InversionOptions):
        roles.append("prior")
    for role in roles:
        with keys_of(role):
            second = _second(role, getattr(plan, role), twins.get(role), networks.model, context)
        if second is None:
            continue
        if role == "prior" and has_blank_statistics(second.network):
            raise UserError("prior: all running statistics are still 0 and 1, so it lends nothing")
        networks.by_role[role] = second
    return networks

"""A job's networks: built as its settings say, or copied from the caller's modules."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from deepinv.distributed.collectives import all_gather_objects
from deepinv.errors import UserError, error_context, first_line, setting, settings_named
from deepinv.execution.context import Context
from deepinv.execution.hardware_errors import is_hardware_error
from deepinv.images.noise import example_images
from deepinv.jobs.settings import Settings
from deepinv.models.checks import check_repeatable, has_blank_statistics, has_learned
from deepinv.models.feeding import preprocessing_of
from deepinv.models.image_model import ImageModel
from deepinv.models.input_range.memory import Memory
from deepinv.models.input_range.objections import objection_to
from deepinv.models.outputs.regression import Regression
from deepinv.models.sources.builders import SOURCES, Request
from deepinv.models.sources.metadata import NetworkInfo, is_detector, network_info
from deepinv.models.trial_images import white_noise
from deepinv.models.weights.loading import load_weights
from deepinv.models.wrapping import (
    exportable,
    filled_in,
    has_initial_statistics,
    is_fed_as_its_source_says,
    trainee,
    wrap,
    wrap_prior,
    wrap_student,
    wrap_verifier,
)
from deepinv.modules.copies import faithful_copy, freeze, frozen, refuse_exported, shadow, unwrap
from deepinv.modules.copy_checks import check_copy, refusing_stray_writes
from deepinv.options import NetworkOptions
from deepinv.statistics.layers import has_statistics
from deepinv.synthesis.teacher import frozen_copy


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
    if options.name is None:
        return False
    folder = Path(options.name, str(options.options.get("subfolder") or "")).expanduser()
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
    if getattr(options, key) is None:
        raise UserError(f"{role}={options.source} needs {role}.{key}")
    name = str(getattr(options, key))
    is_checkpoint = options.weights is not None and options.source != "onnx"
    if options.weights_key and not is_checkpoint:
        raise UserError(f"{role}.weights_key needs a checkpoint as {role}.weights")
    pretrained = options.pretrained and options.weights is None
    takes_classes = like is not None and like.kind.has_classes and role != "prior"
    classes = options.classes or (like.classes if like and takes_classes else ())
    outputs = len(classes) or None
    if like is not None and role == "student" and isinstance(like.kind, Regression):
        outputs = len(like.kind.spread)
    size = options.input_size or (like.input_size if like else None)
    request = Request(
        name=name,
        pretrained=pretrained,
        options=options.options,
        classes=None if pretrained else outputs,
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


def _guesses(model: ImageModel) -> dict[str, str]:
    """The settings that each rank may have guessed for itself, by key."""
    kind, fed = model.kind, preprocessing_of(model)
    output = kind.name if kind.also is None else f"{kind.name} or {kind.also.name}"
    return {"output": output, "mean": str(fed["mean"]), "std": str(fed["std"])}


class Networks:
    """A job's networks by role, which its task loads. Loading does not communicate.

    The caller's ``modules`` are copied. The model among them stays frozen until ``cleanup``, since
    a closure in a copy may still call it.

    Attributes:
        has_student_learned: Whether the student's weights are trained.
        is_student_fresh: Whether nothing at all suggests that, not even its statistics.
        notes: What there is to say of the model's preprocessing.
    """

    def __init__(
        self,
        outline: Settings,
        modules: Mapping[str, nn.Module],
        context: Context,
        cleanup: ExitStack,
    ) -> None:
        self.modules = modules
        self.by_role: dict[str, ImageModel] = {}
        self.has_student_learned = self.is_student_fresh = False
        self.notes: list[str] = []
        self._outline, self._context = outline, context
        self._is_preprocessing_in_doubt = False
        self._copies: dict[str, nn.Module] = {}
        for role in modules.keys() - {"model"}:
            with error_context(f"{role} cannot be copied"):
                self._copies[role] = faithful_copy(modules[role])
        if "model" in modules:  # only now, as the student may share layers with it
            cleanup.enter_context(frozen(modules["model"]))

    @property
    def model(self) -> ImageModel:
        return self.by_role["model"]

    @cached_property
    def memory(self) -> Memory:
        """What the model remembers of its training inputs."""
        return Memory.of(self.model, self._context)

    def load_model(
        self, *, may_be_random: bool = False, shares_weights: bool = False, will_train: bool = False
    ) -> None:
        """A job that changes no weight ``shares_weights`` with the caller's module."""
        options, context = self._outline.model, self._context
        if "model" in self.modules:
            model = self._copied_model(shares_weights=shares_weights)
            model.requires_grad_(will_train)
        else:
            with keys_of("model"):
                info = _built("model", options, None, context, may_have_new_layers=will_train)
                model = self._wrapped_model(info)
            if not (may_be_random or will_train or self._outline.statistics.targets):
                _check_trained("model", options, model)
        if will_train:  # it learns whatever preprocessing it is given
            self._is_preprocessing_in_doubt = False
        self.by_role["model"] = model if will_train else freeze(model)

    def _wrapped_model(self, info: NetworkInfo) -> ImageModel:
        options, context = self._outline.model, self._context
        filled = filled_in(info, options, context)
        if filled is not None:
            info, self.memory = filled.info, filled.memory
            self.notes.append(filled.note)
        model = wrap("model", info, options, context)
        self._is_preprocessing_in_doubt = not is_fed_as_its_source_says(model, info)
        return model

    def _copied_model(self, *, shares_weights: bool) -> ImageModel:
        module, context = self.modules["model"], self._context
        with error_context("model cannot be copied"):
            if shares_weights:
                twin = frozen_copy(module, context.precision)
            else:
                twin = faithful_copy(module)
        if isinstance(twin, ImageModel):  # the result of an earlier job
            return context.place(twin.for_job())
        with refusing_stray_writes(module, twin):
            model = self._wrapped_model(network_info(twin))
        if model.network is twin:  # checked on a shadow, which has the caller's precision
            images = white_noise(2, model.input_size)
            example = model.normalise(images.to(model.mean)).to(next(module.parameters(), images))
            check_copy(module, shadow(module, {}), example)
        return model

    def check_ranks_agree(self) -> None:
        """Refuse guesses that differ between the ranks, as rounding on unlike machines may cause.

        Those ranks would plan other jobs. Every rank must call this.
        """
        guesses = {role: _guesses(network) for role, network in self.by_role.items()}
        first, *others = all_gather_objects(guesses, self._context.world.host_group)
        for rank, other in enumerate(others, start=1):
            for role, values in first.items():
                keys = [key for key in values if values[key] != other[role][key]]
                if not keys:
                    continue
                names = [setting(key) if role == "model" else f"{role}.{key}" for key in keys]
                raise UserError(
                    f"the ranks guess differently about the {role}: {keys[0]} is {values[keys[0]]} "
                    f"on rank 0, and {other[role][keys[0]]} on rank {rank}. Give {', '.join(names)}"
                )

    def check_preprocessing(self, plan: Settings) -> None:
        """Refuse a ``mean``, ``std`` and ``scale`` that the model's weights rule out."""
        if not (plan.model.check_preprocessing and self._is_preprocessing_in_doubt):
            return
        objection = objection_to(self.model, self.memory, self._context)
        if objection is None:
            return
        if objection.is_decisive and plan.task.needs_right_preprocessing:
            raise UserError(
                f"{self.model.name} {objection.text}. If it really takes what you gave, set "
                f"{setting('check_preprocessing')}=false"
            )
        self.notes.append(f"It {objection.text}")

    def load_model_to_export(self, *, may_be_random: bool) -> None:
        self.load_model(may_be_random=may_be_random)
        exportable(self.model)

    def check_runs_in_pytorch(self) -> None:
        """Refuse an ONNX file that only ONNX Runtime can run."""
        if self.model.no_gradient:
            raise UserError(
                f"task={self._outline.task.name} needs {self.model.name} in PyTorch, but "
                f"{self.model.no_gradient}. The file can still be quantized"
            )

    @torch.no_grad()
    def autocast_obstacle(self) -> str | None:
        """Why one of the networks cannot run under the job's autocast, if so."""
        if self._context.precision.half is None:
            return None
        for role, network in self.by_role.items():
            images = example_images(network, self._context)[:2]
            try:
                with frozen(network), self._context.precision.autocast():
                    network(images)
            except (RuntimeError, TypeError) as error:  # it has run without autocast
                if is_hardware_error(error):
                    raise
                cause = first_line(error)
                return f"the {role} fails under autocast ({cause})"
        return None

    def check_repeatable(self, role: str) -> None:
        check_repeatable(role, self.by_role[role])

    def load_student(self, options: NetworkOptions, *, will_train: bool) -> None:
        with keys_of("student"):
            student = self._student(options)
            if will_train:
                student = trainee(student, self.model)
        self.by_role["student"] = self._context.place(student)

    def _student(self, options: NetworkOptions) -> ImageModel:
        teacher, context, network = self.model, self._context, self._copies.get("student")
        if options.source == "pruned":  # the result of an earlier pruning
            if options.weights is None:
                raise UserError("student=pruned needs its student.safetensors as student.weights")
            network = pruned = faithful_copy(teacher)
            load_weights(
                pruned.network, options.weights, trust=options.trust_pickle, key=options.weights_key
            )
        if network is None:
            info = _built("student", options, teacher, context, may_have_new_layers=True)
        else:
            info = network_info(network)
        says_trained = options.pretrained is True or options.weights is not None
        # A module or a factory may hold trained weights without saying so.
        may_be_trained = network is not None or options.source == "custom"
        self.has_student_learned = says_trained or (may_be_trained and has_learned(info.network))
        has_run = has_statistics(info.network) and not has_initial_statistics(info.network)
        self.is_student_fresh = not (self.has_student_learned or has_run)
        if isinstance(network, ImageModel):
            return network
        return wrap_student(info, options, teacher, context, trained=not self.is_student_fresh)

    def load_verifier(self) -> None:
        """If the settings name one."""
        self._load_optional("verifier", wrap_verifier)

    def load_prior(self) -> None:
        """If the settings name one."""
        self._load_optional("prior", wrap_prior)
        if "prior" in self.by_role and has_blank_statistics(self.by_role["prior"].network):
            raise UserError("prior: all running statistics are still 0 and 1, so it lends nothing")

    def _load_optional(self, role: str, wrapped: Callable[..., ImageModel]) -> None:
        options, network, context = (
            getattr(self._outline, role),
            self._copies.get(role),
            self._context,
        )
        with keys_of(role):
            if isinstance(network, ImageModel):
                self.by_role[role] = freeze(context.place(network.for_job()))
            elif network is not None:
                self.by_role[role] = wrapped(network_info(network), options, self.model, context)
            elif options.source != "none":
                info = _built(
                    role, options, self.model, context, may_have_new_layers=role == "prior"
                )
                self.by_role[role] = wrapped(info, options, self.model, context)
                _check_trained(role, options, self.by_role[role])
            elif options.name or options.weights:
                raise UserError(
                    f"the {role} has settings but no source. Add one, as in {role}=timm"
                )

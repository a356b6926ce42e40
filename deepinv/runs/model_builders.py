"""Build the models under the keys ``model``, ``student`` and ``verifier``."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from deepinv.defaults import recipes_of
from deepinv.errors import UserError, error_context, settings_named
from deepinv.execution.context import Context
from deepinv.models.image_model import ImageModel
from deepinv.models.sources.builders import SOURCES, Request
from deepinv.models.sources.metadata import NetworkInfo, is_detector, network_info
from deepinv.models.weights.loading import load_weights
from deepinv.models.wrapping import (
    has_initial_statistics,
    wrap,
    wrap_prior,
    wrap_student,
    wrap_verifier,
)
from deepinv.options import ImagesFromFolder, ModelOptions, Recipe
from deepinv.runs.config import Config, ModelConfig, OptionalModelConfig
from deepinv.synthesis.guidance import Guidance


def keys_of(role: str) -> AbstractContextManager[Any]:
    """A block whose messages name the keys under ``role``."""
    keys = (*ModelOptions.model_fields, "weights_key", "trust_pickle")
    names = {key: f"{role}.{key}" for key in keys if key != "classes"}
    return settings_named(names | {"class_names": f"{role}.classes", "source": role})


def _comes_with_names(config: ModelConfig) -> bool:
    """Whether the source's class names are those of the weights that are used."""
    if config.weights is None or config.source == "fashion":
        return True
    folder = Path(config.name or "/", str(config.options.get("subfolder") or "")).expanduser()
    return config.weights.absolute().parent.resolve() == folder.resolve()


def _load(
    role: str, config: ModelConfig, teacher: ImageModel | None, context: Context
) -> NetworkInfo:
    """The network, with the same initial weights on every rank."""
    if config.source not in SOURCES:
        raise UserError(f"{role}={config.source} gives no network, and this task needs one")
    key = {"custom": "factory", "onnx": "weights"}.get(config.source, "name")
    name = getattr(config, key) and str(getattr(config, key))
    if name is None:
        raise UserError(f"{role}={config.source} needs {role}.{key}")
    is_checkpoint = config.weights is not None and config.source != "onnx"
    if config.weights_key and not is_checkpoint:
        raise UserError(f"{role}.weights_key needs a checkpoint as {role}.weights")
    pretrained = config.pretrained and config.weights is None
    is_sized = teacher is not None and teacher.kind.has_classes and role != "prior"
    classes = config.classes or (teacher.classes if teacher and is_sized else ())
    size = config.input_size or (teacher.input_size if teacher else None)
    ends = (None, None) if pretrained else (len(classes) or None, size[0] if size else None)
    context.rng.at("weights", role).seed_torch(context.world.device)
    with error_context(f"{role}.{key}={name}"):
        info = SOURCES[config.source](Request(name, pretrained, config.options, *ends))
    if config.weights and is_checkpoint:
        load_weights(
            info.network, config.weights, trust=config.trust_pickle, key=config.weights_key
        )
    if config.source == "torchvision" and is_detector(info.network):
        info = network_info(info.network)
    if not _comes_with_names(config):
        info = info._replace(classes=None)
    return info._replace(name=name if key == "name" else Path(name).name)


def _check_trained(role: str, config: ModelConfig, model: ImageModel) -> None:
    """Refuse random weights, unless they were asked for."""
    if (config.pretrained or config.weights) and has_initial_statistics(model):
        raise UserError(
            f"{role}: all running statistics are still 0 and 1, so it remembers nothing. Give "
            f"trained weights as {role}.weights"
        )


def build_model(config: ModelConfig, context: Context) -> ImageModel:
    with keys_of("model"):
        return wrap("model", _load("model", config, None, context), config, context)


def build_teacher(config: Config, context: Context) -> ImageModel:
    """The model in evaluation mode, for a task that may aim at its running statistics."""
    model = build_model(config.model, context).eval()
    is_control = getattr(config.task, "control", "none") != "none"
    if not (
        config.statistics.targets or is_control or isinstance(config.synthesis, ImagesFromFolder)
    ):
        _check_trained("model", config.model, model)
    return model


def build_student(config: ModelConfig, teacher: ImageModel, context: Context) -> ImageModel:
    with keys_of("student"):
        info = _load("student", config, teacher, context)
        return wrap_student(
            info, config, teacher, context, trained=bool(config.pretrained or config.weights)
        )


def build_disagreeing_student(
    config: Config, model: ImageModel, context: Context
) -> ImageModel | None:
    """The trained student that an inversion's disagreement term needs, if it has that term."""
    if not isinstance(recipe := config.synthesis, Recipe):
        return None
    weight = recipe.terms.disagreement.weight
    if weight and (config.student.pretrained or config.student.weights):
        return build_student(config.student, model, context)
    defaults = [one["terms"]["disagreement"]["weight"] for one in recipes_of(recipe.source)]
    if weight not in (0, *defaults):
        raise UserError(
            f"synthesis.terms.disagreement.weight={weight} needs a trained student to disagree "
            "with. Give student.weights, or student.pretrained=true"
        )
    return None


def _build_optional(
    role: str, config: OptionalModelConfig | None, model: ImageModel, context: Context
) -> ImageModel | None:
    if config is None or config.source == "none":
        if config is not None and (config.name or config.factory or config.weights):
            raise UserError(f"the {role} has settings but no source. Add one, as in {role}=timm")
        return None
    with keys_of(role):
        wrap_it = wrap_verifier if role == "verifier" else wrap_prior
        second = wrap_it(_load(role, config, model, context), config, model, context)
    _check_trained(role, config, second)
    return second


def build_verifier(config: Config, model: ImageModel, context: Context) -> ImageModel | None:
    return _build_optional("verifier", config.verifier, model, context)


def build_prior(config: Config, model: ImageModel, context: Context) -> ImageModel | None:
    return _build_optional("prior", config.prior, model, context)


def build_guidance(config: Config, model: ImageModel, context: Context) -> Guidance:
    """What steers an inversion of ``model``."""
    student = build_disagreeing_student(config, model, context)
    return Guidance.of(model, config, build_prior(config, model, context), student)

"""Turn a recipe's terms into weighted callables."""

import fnmatch
import inspect
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import nn

from deepinv.errors import UserError, error_context, setting
from deepinv.execution.context import Context
from deepinv.execution.precision import Precision
from deepinv.execution.rng import RngKey
from deepinv.images.drawing import drawn_images
from deepinv.imports import resolve
from deepinv.models.image_model import ImageModel
from deepinv.models.outputs.channels import Channels
from deepinv.models.outputs.kind import OutputKind
from deepinv.modules.copies import recording_outputs
from deepinv.modules.outputs import tensors_of
from deepinv.options import DisagreementTermOptions, LossOptions, Recipe
from deepinv.synthesis import image_priors, loss_terms
from deepinv.synthesis.image_priors import ImagePrior
from deepinv.synthesis.loss_terms import Batch, Term
from deepinv.synthesis.schedule import Size

Terms = dict[str, tuple[float, Term]]


def _scored_outputs(model: ImageModel, precision: Precision) -> dict[int, Channels]:
    """The output tensors that hold scores and have a gradient, by their position."""
    images = drawn_images(model.input_size, RngKey(0), slice(0, 4))
    tensors = tensors_of(model(precision.place(images).requires_grad_()))
    candidates = {
        index: Channels.of(tensor)
        for index, tensor in enumerate(tensors)
        if tensor.requires_grad and tensor.ndim > 1
    }
    return {index: channels for index, channels in candidates.items() if channels.is_score.any()}


def _disagreement(options: DisagreementTermOptions, student: nn.Module, kind: OutputKind) -> Term:
    if not kind.is_classifier:
        return loss_terms.output_disagreement(student, kind)
    if options.form == "js":
        return loss_terms.js_disagreement(student, options.temperature)
    return loss_terms.kl_disagreement(student, options.temperature)


def built_in_terms(
    recipe: Recipe,
    model: ImageModel,
    teacher: nn.Module,
    student: nn.Module | None,
    precision: Precision,
) -> Terms:
    """The built-in terms for the kind of ``model``, which ``teacher`` runs at any size."""
    options, kind, terms = recipe.terms, model.kind, Terms()
    if kind.has_classes:
        term = loss_terms.class_targets(options.class_.margin, kind)
        terms["class"] = options.class_.weight, term
    elif recipe.source == "drawn" and (scored := _scored_outputs(model, precision)):
        terms["class"] = options.class_.weight, loss_terms.high_scores(scored)
    if student is not None:
        term = _disagreement(options.disagreement, student, kind)
        terms["disagreement"] = options.disagreement.weight, term
    if options.jvp.weight:
        if not kind.is_classifier:
            raise UserError(
                f"the jvp term needs a classifier, and the model's output is {kind.name}"
            )
        terms["jvp"] = options.jvp.weight, loss_terms.jvp_norm(teacher)
    return terms


def feature_layers(terms: Terms, model: ImageModel) -> dict[str, nn.Module]:
    """The layers whose outputs the ``terms`` ask for, by the patterns in their ``layers``."""
    modules = dict(model.network.named_modules())
    found: dict[str, nn.Module] = {}
    for name, (_, term) in terms.items():
        patterns = getattr(term, "layers", ())
        if not isinstance(patterns, list | tuple):  # an nn.Module may have other ``layers``
            continue
        for pattern in patterns:
            if not (matches := fnmatch.filter(modules, pattern)):
                raise UserError(f"term {name} asks for the layer {pattern}, which the model lacks")
            found |= {match: modules[match] for match in matches}
    return found


def built_in_priors(options: LossOptions, model: ImageModel) -> dict[str, tuple[float, ImagePrior]]:
    forms: dict[str, dict[str, ImagePrior]] = {
        "total_variation": {
            "scale_free": image_priors.total_variation,
            "published": image_priors.published_total_variation(model.std),
        },
        "image_norm": {
            "scale_free": image_priors.image_norm,
            "published": image_priors.published_image_norm(model.mean, model.std),
        },
    }
    chosen = {"total_variation": options.total_variation, "image_norm": options.image_norm}
    return {
        name: (term.weight, forms[name][term.form]) for name, term in chosen.items() if term.weight
    }


def _is_factory(target: Any, keywords: dict[str, Any]) -> bool:
    """Whether calling it with ``keywords`` makes a term. A term itself would need a batch too."""
    if inspect.isclass(target):
        return True
    try:
        inspect.signature(target).bind(**keywords)
    except TypeError:
        return False
    return True


def _instantiate(target: Any, keywords: dict[str, Any]) -> Term:
    if not keywords.pop("_partial_", False) and _is_factory(target, keywords):
        return target(**keywords)
    return partial(target, **keywords)


def added_terms(options: LossOptions) -> Terms:
    """The user's terms, which the settings name by ``_target_``."""
    terms = {}
    for name, term in (options.model_extra or {}).items():
        with error_context(f"{setting('synthesis_terms')}.{name}._target_={term.target}"):
            terms[name] = term.weight, _instantiate(resolve(term.target), dict(term.model_extra))
    return terms


def try_out(
    chosen: Terms, model: ImageModel, teacher: nn.Module, sizes: Iterable[Size], context: Context
) -> None:
    """Place a user's terms and run them at each size, so that a fault shows before the work."""
    if not chosen:
        return
    layers = feature_layers(chosen, model)
    for size in sizes:
        images = context.precision.place(torch.rand(3, model.input_size[0], *size)).requires_grad_()
        with recording_outputs(layers) as features:
            output = teacher(images)
        labels = torch.tensor([0, 1, 0], device=images.device) % len(model.classes)
        batch = Batch(
            images, labels, model.kind.scores(output), context.rng, slice(0, 3), output, features
        )
        for name, (_, term) in chosen.items():
            with (
                error_context(f"term {name}, on images of size {list(size)}"),
                context.precision.autocast(),
            ):
                if isinstance(term, nn.Module):
                    context.place(term)
                if not loss_terms.summed(term, batch).requires_grad:
                    raise UserError("its value has no gradient for the images or the logits")

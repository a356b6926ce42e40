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
from deepinv.imports import resolve
from deepinv.models.image_model import ImageModel
from deepinv.modules.copies import recording_outputs
from deepinv.options import LossOptions, PriorTermOptions
from deepinv.synthesis import image_priors, loss_terms
from deepinv.synthesis.image_priors import Prior
from deepinv.synthesis.image_source import freedom
from deepinv.synthesis.loss_terms import Batch, Term
from deepinv.synthesis.schedule import Size

Terms = dict[str, tuple[float, Term]]


def built_in_terms(
    options: LossOptions, model: ImageModel, teacher: nn.Module, student: nn.Module | None
) -> Terms:
    """Those that suit the kind of ``model``, which ``teacher`` runs at any size."""
    chosen: Terms = {}
    kind, given = model.kind, options.disagreement
    is_classifier = kind.is_classifier
    if kind.has_classes:
        chosen["class"] = (
            options.class_.weight,
            loss_terms.class_targets(options.class_.margin, kind),
        )
    if student is not None and is_classifier:
        form = loss_terms.disagreement if given.form == "kl" else loss_terms.competition
        chosen["disagreement"] = given.weight, form(student, given.temperature)
    elif student is not None and given.weight:
        chosen["disagreement"] = given.weight, loss_terms.mismatch(student, kind)
    if (
        student is not None and is_classifier and not given.weight
    ):  # logged, but the student is not run
        chosen["disagreement"] = 0.0, lambda batch: batch.logits.new_zeros(())
    if options.jvp.weight:
        if not is_classifier:
            raise UserError(
                f"the jvp term needs a classifier, and the model's output is {kind.name}"
            )
        chosen["jvp"] = options.jvp.weight, loss_terms.sensitivity(teacher)
    return chosen


def feature_layers(terms: Terms, model: ImageModel) -> dict[str, nn.Module]:
    """The layers whose outputs the ``terms`` ask for, by the patterns in their ``layers``."""
    modules = dict(model.network.named_modules())
    found: dict[str, nn.Module] = {}
    for name, (_, term) in terms.items():
        patterns = getattr(term, "layers", ())
        for pattern in patterns if isinstance(patterns, list | tuple) else ():
            if not (matches := fnmatch.filter(modules, pattern)):
                raise UserError(f"term {name} asks for the layer {pattern}, which the model lacks")
            found |= {match: modules[match] for match in matches}
    return found


def built_in_priors(options: LossOptions, model: ImageModel) -> dict[str, tuple[float, Prior]]:
    forms: dict[str, dict[str, Prior]] = {
        "total_variation": {
            "scale_free": image_priors.total_variation,
            "published": image_priors.published_total_variation(model.std),
        },
        "image_norm": {
            "scale_free": image_priors.image_norm,
            "published": image_priors.published_image_norm(model.mean, model.std),
        },
    }
    given: dict[str, PriorTermOptions] = {name: getattr(options, name) for name in forms}
    factors = {"scale_free": freedom(model.input_size[1:]), "published": 1.0}
    return {
        name: (one.weight * factors[one.form], forms[name][one.form])
        for name, one in given.items()
        if one.weight
    }


def _instantiate(target: Any, keywords: dict[str, Any]) -> Term:
    """A class or factory is called with ``keywords``. A function that needs more takes a batch."""
    if not keywords.pop("_partial_", False):
        try:
            inspect.signature(target).bind(**keywords)
        except TypeError:
            if inspect.isclass(target):
                raise
        else:
            return target(**keywords)
    return partial(target, **keywords)


def own_terms(options: LossOptions) -> Terms:
    found = {}
    for name, one in (options.model_extra or {}).items():
        with error_context(f"{setting('synthesis_terms')}.{name}._target_={one.target}"):
            found[name] = one.weight, _instantiate(resolve(one.target), dict(one.model_extra))
    return found


def try_out(
    chosen: Terms, model: ImageModel, teacher: nn.Module, sizes: Iterable[Size], context: Context
) -> None:
    """Place a user's terms and run them at each size, so that a fault shows before the work."""
    layers = feature_layers(chosen, model)
    for size in sizes if chosen else ():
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

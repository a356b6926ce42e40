"""Turn the settings under ``synthesis.terms`` into weighted callables."""

import inspect
from collections.abc import Iterable
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import nn

from deepinv import config
from deepinv.errors import JobError, blaming
from deepinv.models.classifier import Classifier
from deepinv.runtime.context import Context
from deepinv.runtime.imports import resolve
from deepinv.synthesis import priors, terms
from deepinv.synthesis.priors import Prior
from deepinv.synthesis.schedule import Size
from deepinv.synthesis.source import freedom
from deepinv.synthesis.terms import Batch, Term

Terms = dict[str, tuple[float, Term]]


def built_in_terms(options: config.Terms, teacher: nn.Module, student: nn.Module | None) -> Terms:
    chosen = {"class": (options.class_.weight, terms.class_targets(options.class_.margin))}
    if student is not None:
        given = options.disagreement
        form = terms.disagreement if given.form == "kl" else terms.competition
        chosen["disagreement"] = given.weight, form(student, given.temperature)
    if options.jvp.weight:
        chosen["jvp"] = options.jvp.weight, terms.sensitivity(teacher)
    return chosen


def built_in_priors(options: config.Terms, model: Classifier) -> dict[str, tuple[float, Prior]]:
    forms: dict[str, dict[str, Prior]] = {
        "total_variation": {
            "scale_free": priors.total_variation,
            "published": priors.published_total_variation(model.std),
        },
        "image_norm": {
            "scale_free": priors.image_norm,
            "published": priors.published_image_norm(model.mean, model.std),
        },
    }
    given: dict[str, config.PriorTerm] = {name: getattr(options, name) for name in forms}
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


def own_terms(options: config.Terms) -> Terms:
    found = {}
    for name, one in (options.model_extra or {}).items():
        with blaming(f"synthesis.terms.{name}._target_={one.target}"):
            found[name] = one.weight, _instantiate(resolve(one.target), dict(one.model_extra))
    return found


def try_out(chosen: Terms, model: Classifier, sizes: Iterable[Size], context: Context) -> None:
    """Place a user's terms and run them at each size, so that a fault shows before the work."""
    for (name, (_, term)), size in product(chosen.items(), sizes):
        shapes = (3, model.input_size[0], *size), (3, len(model.classes))
        images, logits = (context.precision.place(torch.rand(s)).requires_grad_() for s in shapes)
        labels = torch.tensor([0, 1, 0], device=images.device)
        batch = Batch(images, labels, logits, context.draws, slice(0, 3))
        with blaming(f"term {name}, on images of size {list(size)}"), context.precision.autocast():
            if isinstance(term, nn.Module):
                context.place(term)
            if not terms.summed(term, batch).requires_grad:
                raise JobError("its value has no gradient for the images or the logits")

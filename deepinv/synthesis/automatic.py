"""What synthesis takes from its model: its steps, its optimiser, and a recipe for its size.

A run folder saves the settings before these rules apply, so a change to them needs a migration.
"""

import math
from typing import Any, NamedTuple

from deepinv.defaults import defaults_of
from deepinv.errors import setting, warn
from deepinv.options import InversionOptions, InversionRequest, PyramidRecipe, Recipe, StagedRecipe
from deepinv.synthesis.image_source import freedom
from deepinv.synthesis.schedule import Schedule, Size

_SMALL_PIXELS = 64 * 64
_ROUNDS = ("every", "steps", "warmup_rounds", "batch_size")


class _Pace(NamedTuple):
    """The values of the keys that are ``auto``."""

    steps: int
    momentum: float
    final_lr: float
    stages: tuple[tuple[float, float], ...]


def _pace(basis: str | None) -> _Pace:
    """A model's own statistics lead the images there sooner."""
    if basis == "statistics":
        return _Pace(190, 0.6, 0.15, ((0.5, 0.78), (0.714, 0.15), (1.0, 0.07)))
    return _Pace(500, 0.8, 0.1, ((0.5, 0.78), (0.72, 0.16), (1.0, 0.06)))


def with_steps(task: InversionOptions, basis: str | None) -> InversionOptions:
    """``task`` with a number of steps."""
    if not isinstance(task, InversionRequest) or task.steps != "auto":
        return task
    return task.model_copy(update={"steps": max(1, round(task.effort * _pace(basis).steps))})


def with_optimizer(recipe: Recipe, basis: str | None) -> Recipe:
    """``recipe`` with numbers for Adam."""
    keys = (key for key in ("momentum", "final_lr") if getattr(recipe, key, None) == "auto")
    return recipe.model_copy(update={key: getattr(_pace(basis), key) for key in keys})


def schedule_of(recipe: Recipe, size: Size, basis: str | None = "statistics") -> Schedule:
    """The sizes at which the model sees images of ``size``."""
    if not isinstance(recipe, StagedRecipe):
        return Schedule(size)
    stages = _pace(basis).stages if recipe.stages == "auto" else recipe.stages
    return Schedule(size, stages, recipe.min_size)


def _replaced(own: Any, usual: Any, other: Any) -> Any:
    """``own``, with the values of ``other`` wherever it has the ``usual`` ones."""
    if not isinstance(usual, dict):
        return other if own == usual else own
    return own | {key: _replaced(own[key], one, other[key]) for key, one in usual.items()}


def _for_large_images(recipe: PyramidRecipe) -> PyramidRecipe:
    """The rounds of a distillation, and its disagreement term, stay as they are."""
    usual, other = defaults_of("synthesis/fields"), defaults_of(f"synthesis/{recipe.large}")
    usual = {key: one for key, one in usual.items() if key not in _ROUNDS}
    del usual["terms"]["disagreement"]
    own = recipe.model_dump(mode="json", by_alias=True)
    return PyramidRecipe.model_validate(_replaced(own, usual, other))


def for_size(recipe: Recipe, size: Size) -> Recipe:
    """``recipe`` after its keys ``large`` and ``vary_small``."""
    if isinstance(recipe, PyramidRecipe) and recipe.large and math.prod(size) > _SMALL_PIXELS:
        recipe = _for_large_images(recipe)
    return _varied(recipe, size)


def _varied(recipe: Recipe, size: Size) -> Recipe:
    """``recipe`` after its ``vary_small``, which acts fully at 32 pixels and not at all at 224.

    Small images that start alike and are pulled hard towards a class all end as its prototype.
    """
    if not isinstance(recipe, PyramidRecipe) or not recipe.vary_small:
        return recipe
    amount = min(1.0, (1 - freedom(size)) / (1 - freedom((32, 32))))
    usual = defaults_of("synthesis/pixels")
    for key, is_lost in (
        ("start", recipe.start < amount),
        ("window", recipe.window and amount == 1),
    ):
        if is_lost and getattr(recipe, key) != usual[key]:
            warn(
                f"{setting(f'synthesis_{key}')}={getattr(recipe, key)} has no effect at this "
                f"size, unless {setting('synthesis_vary_small')}=false"
            )
    term = recipe.terms.class_
    weight, margin = term.weight * (1 - 0.45 * amount), term.margin * (1 - 0.63 * amount)
    term = term.model_copy(update={"weight": weight, "margin": margin})
    return recipe.model_copy(
        update={
            "start": max(recipe.start, amount),
            "window": recipe.window * (1 - amount),
            "terms": recipe.terms.model_copy(update={"class_": term}),
        }
    )

"""What an inversion takes from its model: the number of steps, and more variety in small images.

A run folder saves the settings before these rules apply, so a change to them needs a migration.
"""

from deepinv.defaults import defaults_of
from deepinv.errors import setting, warn
from deepinv.options import InversionOptions, InversionRequest, PyramidRecipe, Recipe
from deepinv.synthesis.image_source import freedom
from deepinv.synthesis.schedule import Size

_STEPS, _STEPS_WITHOUT_STATISTICS = 220, 500


def with_steps(task: InversionOptions, basis: str | None) -> InversionOptions:
    """``task`` with a number of steps. A model's own statistics lead the images there sooner."""
    if not isinstance(task, InversionRequest) or task.steps != "auto":
        return task
    steps = _STEPS if basis == "statistics" else _STEPS_WITHOUT_STATISTICS
    return task.model_copy(update={"steps": max(1, round(task.effort * steps))})


def for_size(recipe: Recipe, size: Size) -> Recipe:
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
    term, kept = recipe.terms.class_, 1 - 0.7 * amount
    term = term.model_copy(update={"weight": kept * term.weight, "margin": kept * term.margin})
    return recipe.model_copy(
        update={
            "start": max(recipe.start, amount),
            "window": recipe.window * (1 - amount),
            "terms": recipe.terms.model_copy(update={"class_": term}),
        }
    )

"""The plan's rules for making images: which recipe, its values, and how much goes into a pass."""

import math
from typing import TYPE_CHECKING

from deepinv.errors import UserError, setting
from deepinv.jobs.settings import Settings
from deepinv.options import AUTO, GeneratorOptions, PyramidOptions, Recipe, RoundOptions, recipes
from deepinv.trees import Key, Tree, leaves, merged, nested

if TYPE_CHECKING:
    from deepinv.jobs.probes import Probes

SYNTHESIS_KEYS = ("synthesis", "statistics", "prior", "student", "compile", "hardware")

CIFAR_SIDE = 32
SMALL_SIDE = 64  # up to which images need no distortions, and are quick to synthesise
LARGE_SIDE = 160
_IMAGENET_SIDE = 224  # for which the recipes are written
_BORROWED_WEIGHT = 0.625  # of statistics that are not the model's own, and fit only roughly
# The shares by which the class term shrinks at CIFAR's size, as tuned on CIFAR-10.
_CLASS_WEIGHT_DROP = 0.45
_CLASS_MARGIN_DROP = 0.63

# What makes large images convince a second model. With statistics, a hard pull towards the class
# adds patterns that only this model believes.
_LARGE_WITH_STATISTICS: Tree = {
    "stages": [[0.43, 0.85], [0.64, 0.1], [1.0, 0.05]],
    "zoom": 0.35,
    "terms": {"class": {"weight": 0.6}, "total_variation": {"weight": 12.0}},
}
# Without them that pull is all that there is, and such a model tends to be lost at less than two
# thirds of its size.
_LARGE_WITHOUT_STATISTICS: Tree = {
    "stages": [[0.64, 0.92], [1.0, 0.08]],
    "zoom": 0.4,
    "terms": {"class": {"margin": 30.0}},
}

_GPU_MEMORY_SHARE = 2 / 3  # for a pass's activations. The rest is for weights, images and kernels
_LARGEST_PASS = 1024  # images. By then the host's time for a step is a small part of the GPU's
_MEASURED_FROM_SIDE = 200  # on a CPU, smaller images are taken to fit
_DRAWN_GROUP_BYTES = 3 * 10**9  # of activations, which any GPU has room for
_LARGEST_STATE = 250 * 10**9  # bytes
# For each value of an image: a third more floats in its pyramid, and Adam's two averages of those.
_BYTES_IN_MAKING = 16


def chosen_recipe(plan: Settings, usual: str) -> str:
    """The recipe that the settings name or imply, or else the ``usual`` one."""
    given = plan.synthesis
    source_of_recipe = recipes().get(given.recipe, {}).get("source")
    if given.source in recipes() and given.source != source_of_recipe:
        return given.source  # the recipe that is named after that source
    if given.recipe != AUTO:
        return given.recipe
    generator_keys = GeneratorOptions.model_fields.keys() - PyramidOptions.model_fields.keys()
    has_generator_key = not generator_keys.isdisjoint(given.model_fields_set)
    return "generator" if has_generator_key else usual


def with_source(plan: Settings, probes: "Probes", usual_recipe: str) -> Settings:
    """``plan``, with the source of its images and the name of its recipe."""
    given = plan.synthesis
    if probes.has_image_tensor:
        if "folder" in (given.recipe, given.source):
            raise UserError("images is a tensor, so neither a control nor a folder can replace it")
        return plan.with_section("synthesis", {"source": "tensor"})
    if given.source == "tensor":
        raise UserError(f"{setting('synthesis_source')}=tensor needs a tensor as images, in Python")
    name = chosen_recipe(plan, usual_recipe if probes.basis else "drawn")
    source = recipes()[name]["source"]
    if probes.basis is None and source not in ("drawn", "folder"):  # nothing could shape them
        return plan.with_section("synthesis", {"recipe": "drawn", "source": "drawn"})
    return plan.with_values(synthesis={"recipe": name, "source": source})


def regularisation(side: float) -> float:
    """How much an image needs regularising: 1 from 224 pixels up, and 0.38 at 32.

    Small images have little room for patterns that fool a model. Held as tightly as large ones,
    all of a class become one prototype.
    """
    return min(1.0, math.sqrt(side / _IMAGENET_SIDE))


def model_factors(recipe: Recipe, probes: "Probes") -> dict[Key, float]:
    """By key of ``recipe``, the factor that adapts its written value to the model."""
    by_size, factors = regularisation(probes.side), dict[Key, float]()
    if recipe.source == "pixels":
        for name in ("lr", "window", "zoom", "rotation", "colour", "noise"):
            factors[(name,)] = by_size
    for name in ("total_variation", "image_norm"):
        if getattr(recipe.terms, name).form == "scale_free":
            factors["terms", name, "weight"] = by_size
    if probes.basis != "statistics":
        factors["terms", "statistics", "weight"] = _BORROWED_WEIGHT
    return factors


def scaled(values: Tree, factors: dict[Key, float]) -> Tree:
    """``values`` times their ``factors``, to as many digits as a plan shows."""
    products = {
        key: float(f"{value * factors[key]:.4g}") for key, value in leaves(values) if key in factors
    }
    return merged(values, nested(products))


def _adapted_pixels_recipe(recipe: Tree, probes: "Probes") -> Tree:
    """The recipe ``pixels``, by the model's size and by what shapes its images."""
    if probes.basis != "statistics":
        recipe = recipe | {"momentum": 0.8, "final_lr": 0.1}  # calmer steps
    if probes.side < LARGE_SIDE:
        return recipe
    if probes.basis == "statistics":
        return merged(recipe, _LARGE_WITH_STATISTICS)
    recipe = merged(recipe, _LARGE_WITHOUT_STATISTICS)
    if probes.basis == "prior":
        return recipe
    # The statistics of mere pixels get less weight, or they would add clutter.
    return merged(recipe, {"terms": {"statistics": {"weight": 8.0}}})


def _with_calibration_values(recipe: Tree) -> Tree:
    """``recipe`` with the values of ``calibration``, apart from its rounds and its student.

    Large images that are not distorted end up black and white.
    """
    kept = {key: recipe[key] for key in RoundOptions.model_fields if key in recipe}
    kept["terms"] = {"disagreement": recipe["terms"]["disagreement"]}
    return merged(recipes()["calibration"], kept)


def _adapted_to_small_images(recipe: Tree, side: float) -> Tree:
    """``recipe`` with more varied starts and a weaker class term, the smaller the images are.

    Small images that start alike and are pulled hard towards a class end as its prototype.
    """
    smallness = min(1.0, (1 - regularisation(side)) / (1 - regularisation(CIFAR_SIDE)))
    pull = recipe["terms"]["class"]
    weaker_pull = {
        "weight": round(pull["weight"] * (1 - _CLASS_WEIGHT_DROP * smallness), 4),
        "margin": round(pull["margin"] * (1 - _CLASS_MARGIN_DROP * smallness), 4),
    }
    changes = {
        "start": max(recipe["start"], smallness),
        "window": recipe["window"] * (1 - smallness),
        "terms": {"class": weaker_pull},
    }
    return merged(recipe, changes)


def with_recipe_values(plan: Settings, probes: "Probes") -> Settings:
    """``plan``, with its recipe's values as the optimiser will use them on this model."""
    given = plan.synthesis
    if given.source == "tensor":
        return plan
    recipe = recipes()[given.recipe]
    if not given.is_optimised:
        return plan.with_defaults(synthesis=recipe)
    if given.recipe == "pixels":
        recipe = _adapted_pixels_recipe(recipe, probes)
    if given.recipe in ("fields", "pruning") and probes.side > SMALL_SIDE:
        recipe = _with_calibration_values(recipe)
    if given.source == "pixels" and (recipe | given.given())["vary_small"]:
        recipe = _adapted_to_small_images(recipe, probes.side)
    factors = model_factors(plan.with_defaults(synthesis=recipe).synthesis, probes)
    plan = plan.with_defaults(synthesis=scaled(recipe, factors))
    for name, term in (plan.synthesis.terms.model_extra or {}).items():
        if AUTO in (term.weight, term.target):
            key = f"{setting('synthesis_terms')}.{name}"
            raise UserError(f"{name} is no built-in term, so it needs {key}._target_ and .weight")
    return plan


def drawn_group_size(probes: "Probes") -> int:
    """Drawn images are never split into micro-batches, so their groups must fit as they are."""
    fitting = _DRAWN_GROUP_BYTES // max(1, probes.bytes_per_image)
    return max(1, min(recipes()["drawn"]["batch_size"], fitting))


def images_per_pass(
    plan: Settings, probes: "Probes", group_size: int, cpu_bytes: int
) -> int | None:
    """The default of ``task.micro_batch``, for groups of ``group_size``.

    A GPU takes as many groups as fit, in a power of two. A CPU gains nothing from that, and needs
    no limit unless one group's activations exceed ``cpu_bytes``.
    """
    is_on_gpus = plan.hardware.gpus > 0
    if not is_on_gpus and probes.side < _MEASURED_FROM_SIDE:
        return None
    budget = plan.hardware.gpu_memory * 2**30 * _GPU_MEMORY_SHARE if is_on_gpus else cpu_bytes
    fitting = int(budget // max(1, probes.bytes_per_image))
    if fitting < group_size:
        return max(1, fitting // 2)  # the whole group's images and gradients need room too
    if not is_on_gpus:
        return None
    groups = max(1, min(fitting, _LARGEST_PASS) // group_size)
    return group_size * 2 ** int(math.log2(groups))


def check_state_size(
    probes: "Probes", *, kept: tuple[str, int], in_making: tuple[str, int]
) -> None:
    """Refuse an absurd checkpoint. Each pair is a setting, and the images that it stands for."""
    size = probes.model.input_size
    (kept_setting, kept_images), (making_setting, making_images) = kept, in_making
    bytes_by_cause = {kept_setting: kept_images, making_setting: _BYTES_IN_MAKING * making_images}
    total = math.prod(size) * sum(bytes_by_cause.values())
    if total > _LARGEST_STATE:
        cause = max(bytes_by_cause, key=bytes_by_cause.__getitem__)
        raise UserError(
            f"{cause} and images of size {list(size)} make a checkpoint of {total / 1e9:,.0f} GB, "
            f"and the limit is {_LARGEST_STATE / 1e9:.0f}"
        )

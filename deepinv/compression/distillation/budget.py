"""The recipe and length of a distillation, from the teacher's input size and class count.

A run folder saves ``auto`` as it is, so a change to these rules needs a migration.
"""

import math

from deepinv.models.image_model import ImageModel
from deepinv.options import AutomaticRecipe, DistillOptions, DistillRequest, JobOptions

_CIFAR_SIDE, _CIFAR_VALUES, _CIFAR_CLASSES = 32, 3 * 32 * 32, 10


def _rounded(value: float, multiple: int) -> int:
    return multiple * max(1, round(value / multiple))


def _side(teacher: ImageModel) -> float:
    return math.sqrt(math.prod(teacher.input_size[1:]))


def with_recipe(options: JobOptions, teacher: ImageModel) -> JobOptions:
    """``options`` with the recipe that suits ``teacher``, if theirs is the automatic one.

    Images below CIFAR's size are centred glyphs and icons, which no colour field resembles.
    """
    if not isinstance(options.synthesis, AutomaticRecipe):
        return options
    recipe = options.synthesis.chosen(is_tiny=_side(teacher) < _CIFAR_SIDE)
    return options.model_copy(update={"synthesis": recipe})


def planned(request: DistillRequest, teacher: ImageModel, *, is_pruned: bool) -> DistillOptions:
    """``request`` with a number for each ``auto``.

    A student from scratch has more to learn of larger images and more classes. A pruned one only
    mends its layers, and a large image gives each of them many rows, so it needs fewer images.
    """
    side = _side(teacher)
    shrink = min(1.0, _CIFAR_SIDE / side)
    variety = (max(len(teacher.classes), _CIFAR_CLASSES) / _CIFAR_CLASSES) ** 0.25
    detail = math.sqrt(math.prod(teacher.input_size) / _CIFAR_VALUES)
    automatic = {
        "steps": 600 if is_pruned else _rounded(4000 * min(detail, detail**2) * variety, 100),
        "batch_size": 64
        if side <= 64
        else min(64, _rounded((3600 if is_pruned else 7200) / side, 8)),
        "images": _rounded(2048 * min(detail, 1) * shrink * variety**0.5, 64),
        # Models of CIFAR's size and up are trained on crops. Smaller images are centred glyphs.
        "shift": 0.125 if side >= _CIFAR_SIDE else 0.04,
    }
    values = {key: getattr(request, key) for key in DistillOptions.model_fields}
    return DistillOptions.model_validate(
        values | {k: v for k, v in automatic.items() if values[k] == "auto"}
    )

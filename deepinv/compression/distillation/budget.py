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


def _from_scratch(detail: float, variety: float, side: float) -> tuple[float, float, float]:
    """Steps, batch size and images. There is more to learn of larger images and more classes."""
    steps = 5000 * min(detail, detail**2.7) * variety
    return steps, min(64, 7200 / side), 2048 * min(detail, 1) * variety


def _recovery(ratio: float, variety: float, side: float) -> tuple[float, float, float]:
    """The same after pruning. A large image gives each layer many rows, so fewer are needed."""
    cut, shrink = max(ratio / 0.3, 1.0), min(1.0, _CIFAR_SIDE / side)
    return 500 * cut**2 * variety, min(32, 3600 / side), 512 * cut**2 * variety * shrink**0.5


def planned(request: DistillRequest, teacher: ImageModel, ratio: float | None) -> DistillOptions:
    """``request`` with a number for each ``auto``. A student with a ``ratio`` is pruned by it."""
    side = _side(teacher)
    variety = (max(len(teacher.classes), _CIFAR_CLASSES) / _CIFAR_CLASSES) ** 0.25
    detail = math.sqrt(math.prod(teacher.input_size) / _CIFAR_VALUES)
    steps, batch_size, images = (
        _from_scratch(detail, variety, side) if ratio is None else _recovery(ratio, variety, side)
    )
    automatic = {
        "steps": _rounded(request.effort * steps, 50),
        "batch_size": _rounded(batch_size, 8),
        "images": _rounded(request.effort * images, 64),
        # Models of CIFAR's size and up are trained on crops. Smaller images are centred glyphs.
        "shift": 0.125 if side >= _CIFAR_SIDE else 0.04,
        "backdrop": 0.4 if side >= _CIFAR_SIDE else 0.0,
    }
    values = {key: getattr(request, key) for key in DistillOptions.model_fields}
    return DistillOptions.model_validate(
        values | {k: v for k, v in automatic.items() if values[k] == "auto"}
    )

"""The plan's rules for training a student or a pruned model. It loads without PyTorch."""

import math
from typing import TYPE_CHECKING, NamedTuple

from deepinv.errors import setting
from deepinv.jobs.recipe_plan import CIFAR_SIDE
from deepinv.jobs.settings import Settings
from deepinv.trees import Tree

if TYPE_CHECKING:
    from deepinv.jobs.probes import Probes

# The rules were tuned on CIFAR-10, and are scaled from there.
_CIFAR_VALUES = 3 * 32 * 32
_CIFAR_CLASSES = 10
_FULL_BATCH_SIDE = 112.5  # larger images come in smaller batches
_MOST_REPLICATED_IMAGES = 32_768  # that more GPUs buy for a recovery, since each holds them all


def rounded(value: float, multiple: int) -> int:
    return multiple * max(1, round(value / multiple))


class Recovery(NamedTuple):
    """The values of a pruned model's ``training``, and the number of ``images`` for it."""

    training: Tree
    images: int


def _variety(probes: "Probes") -> float:
    """How much more there is to learn of more classes."""
    return (max(len(probes.model.classes), _CIFAR_CLASSES) / _CIFAR_CLASSES) ** 0.25


def _batches_and_views(plan: Settings, probes: "Probes", batch_size: int, lr: float) -> Tree:
    """``batch_size`` and ``lr`` are those for small images on one device."""
    devices = max(1, plan.hardware.gpus)
    # Models of CIFAR's size and up are trained on crops. Smaller images are centred glyphs.
    is_photograph = probes.side >= CIFAR_SIDE
    return {
        "batch_size": devices * rounded(batch_size * min(1, _FULL_BATCH_SIDE / probes.side), 8),
        "lr": float(f"{lr * min(devices, 8) ** 0.25:.2g}"),
        "shift": 0.125 if is_photograph else 0.04,
        "backdrop": 0.4 if is_photograph else 0.0,
    }


def student_training(plan: Settings, probes: "Probes") -> Tree:
    """The values for a new student. There is more to learn of larger images."""
    detail = math.sqrt(math.prod(probes.model.input_size) / _CIFAR_VALUES)
    steps = 5000 * min(detail, detail**2.7) * _variety(probes)
    lr = 0.001 if probes.networks.has_student_learned else 0.02
    values = {"steps": rounded(plan.task.effort * steps, 50), "weight_decay": 0.05}
    return values | _batches_and_views(plan, probes, batch_size=64, lr=lr)


def recovery(plan: Settings, probes: "Probes", ratio: float | str | None) -> Recovery:
    """After a cut by ``ratio``. A large image gives each layer many rows, so fewer are needed."""
    depth = max(1.0, ratio / 0.3) if isinstance(ratio, float) else 1.0
    steps = plan.task.effort * 500 * depth**2 * _variety(probes)
    images = rounded(512 / 500 * steps * min(1.0, CIFAR_SIDE / probes.side) ** 0.5, 64)
    images = max(images, min(images * plan.hardware.gpus, _MOST_REPLICATED_IMAGES))
    values = {"steps": rounded(steps, 50), "weight_decay": 0.0}
    return Recovery(values | _batches_and_views(plan, probes, batch_size=32, lr=0.001), images)


def with_jvp(plan: Settings, probes: "Probes", *, is_new_student: bool) -> Settings:
    """``plan`` with the jvp penalty, which by default only a new student gets."""
    plan = plan.with_defaults(jvp={"kind": "norm" if is_new_student else "none"})
    if plan.jvp.kind == "none":
        return plan
    obstacle = probes.jvp_obstacle(is_new_student, matches_teacher=plan.jvp.kind == "match")
    if obstacle is None:
        return plan.with_defaults(jvp={"output_scale": probes.jvp_output_scale})
    probes.note(
        f"The student trains with {setting('jvp_kind')}=none, because PyTorch cannot "
        f"differentiate its jvp penalty ({obstacle})"
    )
    return plan.with_values(jvp={"kind": "none"})

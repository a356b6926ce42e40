"""The plan's rules for training a student or a pruned model. It loads without PyTorch."""

import math
from typing import TYPE_CHECKING, NamedTuple

from deepinv.errors import setting, warn
from deepinv.jobs.recipe_plan import CIFAR_SIDE
from deepinv.jobs.settings import Settings
from deepinv.options import AUTO, StudentTraining, TrainingOptions
from deepinv.trees import Tree

if TYPE_CHECKING:
    from deepinv.jobs.probes import Probes
    from deepinv.models.image_model import ImageModel

# The rules were tuned on CIFAR-10, and are scaled from there.
_CIFAR_VALUES = 3 * 32 * 32
_CIFAR_CLASSES = 10
_CIFAR_STEPS = 5000
_STUDENT_BATCH = 64  # small images, on a CPU
_FULL_BATCH_SIDE = 112.5  # larger images come in smaller batches
_MOST_REPLICATED_IMAGES = 32_768  # that more GPUs buy for a recovery, since each holds them all

# An H100 trains ResNet-50 on 128 images of 224 pixels in about twice the host's time for the step.
_BUSY_BATCH = 256  # small images on each GPU
_USEFUL_GROWTH = 16  # of a CPU's batch, which for CIFAR gives the 1,024 of large-batch training
_GPU_MEMORY_SHARE = 2 / 3  # for a step's activations. The rest is for weights, the pool and kernels
_MEMORY_PER_ACTIVATION = 3  # the value, its slope under the jvp, and room for their gradients
_RATE_EXPONENT = 0.25  # the rate grows with this power of the batch
_MAX_RATE_GROWTH = 8  # the growth of the batch up to which it does
_MAX_SYNCED_LAYERS = 10  # half of ResNet-18's, and twice the bundled teacher's
_MIN_LOCAL_BATCH = 16  # with fewer images, BatchNorm loses accuracy (Wu and He 2018)
_HINT_EVERY_ON_GPUS = 4  # steps. Such a batch has the rows of at least four on a CPU


def rounded(value: float, multiple: int) -> int:
    return multiple * max(1, round(value / multiple))


class Recovery(NamedTuple):
    """The values of a pruned model's ``training``, and the number of ``images`` for it."""

    training: Tree
    images: int


def _variety(probes: "Probes") -> float:
    """How much more there is to learn of more classes."""
    return (max(len(probes.model.classes), _CIFAR_CLASSES) / _CIFAR_CLASSES) ** 0.25


def _detail(probes: "Probes") -> float:
    """How much more there is to learn of larger images."""
    return math.sqrt(math.prod(probes.model.input_size) / _CIFAR_VALUES)


def _fitting_batch(plan: Settings, network: "ImageModel") -> int:
    """The most images that one GPU can train ``network`` on."""
    from deepinv.evaluation.cost import activation_bytes  # it loads PyTorch

    bytes_each = _MEMORY_PER_ACTIVATION * max(1, activation_bytes(network))
    fitting = int(plan.hardware.gpu_memory * 2**30 * _GPU_MEMORY_SHARE / bytes_each)
    return max(2, 2 ** int(math.log2(max(1, fitting))))


def _batch_size(plan: Settings, probes: "Probes", network: "ImageModel", usual: int) -> int:
    """For training ``network``. The ``usual`` one is that for small images on a CPU."""
    by_size = min(1, _FULL_BATCH_SIDE / probes.side)
    smallest, gpus = rounded(usual * by_size, 8), plan.hardware.gpus
    if not gpus:
        return smallest
    busy = rounded(_BUSY_BATCH * by_size, 8)
    useful = rounded(_USEFUL_GROWTH * usual * _detail(probes) * _variety(probes) / gpus, 8)
    return gpus * min(max(smallest, min(busy, useful)), _fitting_batch(plan, network))


def batches(
    plan: Settings,
    probes: "Probes",
    network: "ImageModel",
    given: TrainingOptions,
    *,
    batch_size: int,
    lr: float,
) -> Tree:
    """The batch size for ``network`` on the plan's hardware, and the rate that goes with it.

    ``batch_size`` and ``lr`` are those on a CPU. ``given`` has the user's values.
    """
    chosen = given.batch_size
    if chosen == AUTO:
        chosen = _batch_size(plan, probes, network, batch_size)
    growth = min(max(1, chosen / batch_size), _MAX_RATE_GROWTH) if plan.hardware.gpus else 1
    return {"batch_size": chosen, "lr": float(f"{lr * growth**_RATE_EXPONENT:.2g}")}


def syncs_batchnorm(plan: Settings, network: "ImageModel", batch_size: int) -> bool:
    """Each layer would cost two collectives, so many keep to their GPU if it has enough images."""
    gpus = plan.hardware.gpus
    layers = sum(hasattr(layer, "running_mean") for layer in network.modules())
    return not gpus or layers <= _MAX_SYNCED_LAYERS or batch_size < _MIN_LOCAL_BATCH * gpus


def _views(probes: "Probes") -> Tree:
    """Models of CIFAR's size and up are trained on crops. Smaller images are centred glyphs."""
    if probes.side >= CIFAR_SIDE:
        return {"shift": 0.125, "backdrop": 0.4}
    return {"shift": 0.04, "backdrop": 0.0}


def _student_steps(probes: "Probes", *, is_on_gpus: bool) -> float:
    """At an effort of 1. A CPU saves time on small images, at the price of some accuracy."""
    detail = _detail(probes)
    length = max(1.0, detail) if is_on_gpus else min(detail, detail**2.7)
    return _CIFAR_STEPS * length * _variety(probes)


def _aids_for_glyphs(probes: "Probes", usual: StudentTraining, views: int) -> Tree:
    """Hints and tints make up for few ``views``, and for images that are unlike the real ones.

    Synthetic glyphs are much like real ones, so a student that sees more needs less of both.
    """
    views_on_a_cpu = _STUDENT_BATCH * _student_steps(probes, is_on_gpus=False)
    need = min(1.0, views_on_a_cpu / views) ** 0.5
    return {
        "feature_weight": float(f"{usual.feature_weight * need:.2g}"),
        "colour": float(f"{usual.colour * need:.2g}"),
    }


def student_training(plan: Settings, probes: "Probes", given: StudentTraining) -> Tree:
    """The values for a new student. ``given`` has the user's, which the others follow."""
    student, is_on_gpus = probes.networks.by_role["student"], plan.hardware.gpus > 0
    steps = given.steps
    if steps == AUTO:
        steps = rounded(plan.task.effort * _student_steps(probes, is_on_gpus=is_on_gpus), 50)
    lr = 0.001 if probes.networks.has_student_learned else 0.02
    if is_on_gpus:  # the rate falls with the root of a length beyond that for which it was tuned
        tuned_steps = min(_CIFAR_STEPS, _student_steps(probes, is_on_gpus=False))
        lr *= min(1.0, tuned_steps / steps) ** 0.5
    values = batches(plan, probes, student, given, batch_size=_STUDENT_BATCH, lr=lr)
    batch_size = values["batch_size"]
    if is_on_gpus and probes.side < CIFAR_SIDE:
        values |= _aids_for_glyphs(probes, given, steps * batch_size)
    return {
        **values,
        **_views(probes),
        "steps": steps,
        "weight_decay": 0.05,
        "sync_batchnorm": syncs_batchnorm(plan, student, batch_size),
        "hint_every": _HINT_EVERY_ON_GPUS if is_on_gpus else 1,
    }


def recovery(
    plan: Settings, probes: "Probes", given: TrainingOptions, ratio: float | str | None
) -> Recovery:
    """After a cut by ``ratio``. A large image gives each layer many rows, so fewer are needed."""
    depth = max(1.0, ratio / 0.3) if isinstance(ratio, float) else 1.0
    steps = plan.task.effort * 500 * depth**2 * _variety(probes)
    images = rounded(512 / 500 * steps * min(1.0, CIFAR_SIDE / probes.side) ** 0.5, 64)
    images = max(images, min(images * plan.hardware.gpus, _MOST_REPLICATED_IMAGES))
    values = {
        **batches(plan, probes, probes.model, given, batch_size=32, lr=0.001),
        **_views(probes),
        "steps": rounded(steps, 50),
        "weight_decay": 0.0,
    }
    return Recovery(values, images)


def with_jvp(plan: Settings, probes: "Probes", *, is_new_student: bool) -> Settings:
    """``plan`` with the jvp penalty, which by default only a new student gets."""
    plan = plan.with_defaults(jvp={"kind": "norm" if is_new_student else "none"})
    if plan.jvp.kind == "none":
        return plan
    obstacle = probes.jvp_obstacle(is_new_student, matches_teacher=plan.jvp.kind == "match")
    if obstacle is None:
        return plan.with_defaults(jvp={"output_scale": probes.jvp_output_scale})
    warn(
        f"the student trains without the jvp penalty, as with {setting('jvp_kind')}=none, because "
        f"PyTorch cannot differentiate it ({obstacle})"
    )
    return plan.with_values(jvp={"kind": "none"})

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
_SMALL_IMAGE_EXPONENT = 2.7  # on a CPU, it leaves Fashion-MNIST's size a sixth of CIFAR's steps
_STUDENT_BATCH = 64  # small images, on a CPU
_FULL_BATCH_SIDE = 112.5  # in pixels. Beyond it, the batch shrinks as the side grows
_MOST_REPLICATED_IMAGES = 32_768  # more GPUs add no images to a recovery beyond this: each has all

# An H100 trains ResNet-50 on 128 images of 224 pixels in about twice the host's time for the step.
_BUSY_BATCH = 256  # small images on each GPU
_USEFUL_GROWTH = 16  # times a CPU's batch, over all GPUs. For CIFAR that is the usual large 1,024
_GPU_MEMORY_SHARE = 2 / 3  # for a step's activations. The rest is for weights, the pool and kernels
_MEMORY_PER_ACTIVATION = 3  # the value, its slope under the jvp, and room for their gradients
_RATE_EXPONENT = 0.25  # the rate grows with this power of the batch
_MAX_BATCH_GROWTH_FOR_RATE = 8  # a batch that grows by more raises the rate no further
_MAX_SYNCED_LAYERS = 10  # half of ResNet-18's, and twice the bundled teacher's
_MIN_LOCAL_BATCH = 16  # with fewer images, BatchNorm loses accuracy (Wu and He 2018)
_HINT_EVERY_ON_GPUS = 4  # steps. A batch there has at least four times the images of a CPU's

_STUDENT_LR = 0.02
_TRAINED_STUDENT_LR = 0.001  # for a student that has learned something already

# A recovery at an effort of 1, on a CPU. Beyond this ratio, it grows with the ratio's square.
_RECOVERY_RATIO = 0.3
_RECOVERY_STEPS = 500
_RECOVERY_IMAGES = 512
_RECOVERY_BATCH = 32
_RECOVERY_LR = 0.001


def round_to_multiple(value: float, multiple: int) -> int:
    """The nearest positive multiple."""
    return multiple * max(1, round(value / multiple))


class Recovery(NamedTuple):
    """The values of a pruned model's ``training``, and the number of ``images`` for it."""

    training: Tree
    images: int


def _class_factor(probes: "Probes") -> float:
    """How much more there is to learn of more classes."""
    return (max(len(probes.model.classes), _CIFAR_CLASSES) / _CIFAR_CLASSES) ** 0.25


def _size_factor(probes: "Probes") -> float:
    """How much more there is to learn of larger images."""
    return math.sqrt(math.prod(probes.model.input_size) / _CIFAR_VALUES)


def _max_batch_on_a_gpu(plan: Settings, network: "ImageModel") -> int:
    """The most images that one GPU can train ``network`` on."""
    from deepinv.evaluation.cost import activation_bytes  # it loads PyTorch

    bytes_each = _MEMORY_PER_ACTIVATION * max(1, activation_bytes(network))
    fitting = int(plan.hardware.gpu_memory * 2**30 * _GPU_MEMORY_SHARE / bytes_each)
    return max(2, 2 ** int(math.log2(max(1, fitting))))


def _batch_size(plan: Settings, probes: "Probes", network: "ImageModel", usual: int) -> int:
    """The batch over all ranks for training ``network``. ``usual`` is for small images on a CPU.

    A GPU gets enough images to keep it busy, as far as training gains from them and they fit.
    """
    gpus = plan.hardware.gpus
    shrinkage = min(1, _FULL_BATCH_SIDE / probes.side)
    on_a_cpu = round_to_multiple(usual * shrinkage, 8)
    if not gpus:
        return on_a_cpu
    keeps_gpu_busy = round_to_multiple(_BUSY_BATCH * shrinkage, 8)
    useful_in_all = _USEFUL_GROWTH * usual * _size_factor(probes) * _class_factor(probes)
    useful_on_each = round_to_multiple(useful_in_all / gpus, 8)
    on_each_gpu = max(on_a_cpu, min(keeps_gpu_busy, useful_on_each))
    return gpus * min(on_each_gpu, _max_batch_on_a_gpu(plan, network))


def batch_size_and_lr(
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
    growth = 1.0
    if plan.hardware.gpus:
        growth = min(max(1, chosen / batch_size), _MAX_BATCH_GROWTH_FOR_RATE)
    return {"batch_size": chosen, "lr": float(f"{lr * growth**_RATE_EXPONENT:.2g}")}


def syncs_batchnorm(plan: Settings, network: "ImageModel", batch_size: int) -> bool:
    """Whether BatchNorm takes its statistics over all ranks.

    Each layer costs two collectives. So a network with many keeps them to each GPU, if that has
    enough images.
    """
    gpus = plan.hardware.gpus
    layers = sum(hasattr(layer, "running_mean") for layer in network.modules())
    return not gpus or layers <= _MAX_SYNCED_LAYERS or batch_size < _MIN_LOCAL_BATCH * gpus


def _augmentation(probes: "Probes") -> Tree:
    """The shift and the backdrop of a student's images.

    Models of CIFAR's size and up are trained on crops. Smaller images are centred glyphs.
    """
    if probes.side >= CIFAR_SIDE:
        return {"shift": 0.125, "backdrop": 0.4}
    return {"shift": 0.04, "backdrop": 0.0}


def _student_steps(probes: "Probes", *, is_on_gpus: bool) -> float:
    """A new student's steps at an effort of 1.

    On images below CIFAR's size a CPU takes far fewer, at the price of some accuracy.
    """
    size = _size_factor(probes)
    length = max(1.0, size) if is_on_gpus else min(size, size**_SMALL_IMAGE_EXPONENT)
    return _CIFAR_STEPS * length * _class_factor(probes)


def _aids_for_glyphs(probes: "Probes", usual: StudentTraining, views: int) -> Tree:
    """The weight of the feature loss and the colour jitter, for a student of ``views`` images.

    Both make up for few views, and for images that are unlike the real ones. Synthetic glyphs are
    much like real ones, so a student that sees more needs less of both.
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
        steps = round_to_multiple(
            plan.task.effort * _student_steps(probes, is_on_gpus=is_on_gpus), 50
        )
    lr = _TRAINED_STUDENT_LR if probes.networks.has_student_learned else _STUDENT_LR
    if is_on_gpus:  # beyond the steps for which it was tuned, the rate falls with their root
        tuned_steps = min(_CIFAR_STEPS, _student_steps(probes, is_on_gpus=False))
        lr *= min(1.0, tuned_steps / steps) ** 0.5
    values = batch_size_and_lr(plan, probes, student, given, batch_size=_STUDENT_BATCH, lr=lr)
    batch_size = values["batch_size"]
    if is_on_gpus and probes.side < CIFAR_SIDE:
        values |= _aids_for_glyphs(probes, given, steps * batch_size)
    return {
        **values,
        **_augmentation(probes),
        "steps": steps,
        "weight_decay": 0.05,
        "sync_batchnorm": syncs_batchnorm(plan, student, batch_size),
        "hint_every": _HINT_EVERY_ON_GPUS if is_on_gpus else 1,
    }


def recovery(
    plan: Settings, probes: "Probes", given: TrainingOptions, ratio: float | str | None
) -> Recovery:
    """The training after a cut by ``ratio``, and the number of images for it."""
    severity = max(1.0, ratio / _RECOVERY_RATIO) if isinstance(ratio, float) else 1.0
    steps = plan.task.effort * _RECOVERY_STEPS * severity**2 * _class_factor(probes)
    # A large image has many positions for each layer to learn from, so fewer are needed.
    shrinkage = min(1.0, CIFAR_SIDE / probes.side) ** 0.5
    images = round_to_multiple(_RECOVERY_IMAGES / _RECOVERY_STEPS * steps * shrinkage, 64)
    images = max(images, min(images * plan.hardware.gpus, _MOST_REPLICATED_IMAGES))
    values = {
        **batch_size_and_lr(
            plan, probes, probes.model, given, batch_size=_RECOVERY_BATCH, lr=_RECOVERY_LR
        ),
        **_augmentation(probes),
        "steps": round_to_multiple(steps, 50),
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

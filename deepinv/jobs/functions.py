"""The Python functions named after tasks. Each is ``run``, with its usual arguments spelled out."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal

from torch import Tensor, nn

from deepinv.distributed.group import ProcessGroup
from deepinv.errors import UserError, settings_named
from deepinv.jobs.pipeline import run
from deepinv.jobs.result import Result
from deepinv.options import LossOptions
from deepinv.statistics.moments import Moments

Source = nn.Module | str | PathLike[str]  # a path is that of an ONNX file
PerChannel = Sequence[float] | Tensor | float | None
Folder = str | PathLike[str]

# The keywords of ``run`` for which ``invert`` has shorter names.
_NAMES_IN_INVERT = {
    "images": "count",
    "statistics_carry": "carry",
    "statistics_targets": "targets",
    "synthesis_terms": "terms",
}


def _run(task: str, model: Source, settings: Mapping[str, Any]) -> Result:
    """``run`` would take the bundled networks in the place of ``None``."""
    if model is None:
        raise UserError("model must be a torch.nn.Module, not None")
    if "student" in settings and settings["student"] is None:
        raise UserError("student must be a torch.nn.Module, not None")
    return run(task, model, **settings)


def invert(
    model: Source,
    count: int,
    *,
    input_size: Sequence[int] | None = None,
    mean: PerChannel = None,
    std: PerChannel = None,
    classes: Sequence[int | str] | Tensor | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    micro_batch: int | None = None,
    targets: Mapping[str, Moments] | None = None,
    carry: float = 0.0,
    terms: Mapping[str, float | tuple[float, Callable[[Any], Tensor]]] | None = None,
    seed: int = 0,
    precision: str = "auto",
    process_group: "ProcessGroup | None" = None,
    sync: bool = True,
    **settings: Any,
) -> tuple[Tensor, Tensor]:
    """Recover ``count`` images from a model's BatchNorm statistics and classes (Yin et al. 2020).

    Args:
        model: A network of normalised images, plain or wrapped, in any mode, or an ONNX file.
        input_size: Channels, height and width.
        mean, std: Its normalisation of images in [0, 1], for each channel or for all. A timm or
            Hugging Face model brings these three itself.
        classes: The target classes, which repeat. By default all, in an order drawn from ``seed``.
        steps: For each group. Here and below, ``None`` leaves the value to the plan.
        batch_size: The images in a group, which share one statistics loss.
        micro_batch: The most images that a rank passes through the model at once.
        carry: The most that earlier batches weigh in the moments, from 0 to 1.
        terms: By name, a new weight for a built-in term, or ``(weight, function)`` for your own.
            The function gets a batch with ``images``, ``labels`` and ``logits``, and returns a
            value for each image.
        precision: ``"fp64"``, ``"fp32"``, ``"bf16"`` or ``"fp16"``. ``"auto"`` is fp64 for a
            float64 model, else bf16 where the hardware has it, else fp32.
        targets, process_group, sync, **settings: As for ``run``.

    Returns:
        Images in [0, 1], shaped ``(count, *input_size)``, and their labels: whole on every rank,
        and on the CPU. A model without classes gives every image the label 0.

    Example:
        >>> import torch
        >>> model = nn.Sequential(nn.Conv2d(1, 2, 8), nn.BatchNorm2d(2), nn.Flatten())
        >>> _ = model(torch.randn(16, 1, 8, 8))
        >>> images, labels = invert(model, 4, input_size=(1, 8, 8), mean=0.5, std=0.25, steps=3)
        >>> images.shape, labels.bincount()
        (torch.Size([4, 1, 8, 8]), tensor([2, 2]))
    """
    built_in = [field.alias or name for name, field in LossOptions.model_fields.items()]
    built_in.remove("disagreement")  # which needs a student
    weights, added = {}, {}
    for name, term in (terms or {}).items():
        if name in built_in and not isinstance(term, tuple):
            weights[name] = {"weight": term}
        elif name not in built_in and isinstance(term, tuple):
            added[name] = term
        else:
            raise UserError(
                f"terms[{name!r}] must be a weight for one of {built_in}, or (weight, function) "
                "under another name"
            )
    named = {
        "input_size": input_size,
        "mean": mean,
        "std": std,
        "images": count,
        "classes": classes,
        "steps": steps,
        "batch_size": batch_size,
        "micro_batch": micro_batch,
        "targets": targets,
        "statistics_carry": carry,
        "synthesis_terms": weights,
        "terms": added,
        "seed": seed,
        "precision": precision,
        "process_group": process_group,
        "sync": sync,
    }
    with settings_named(_NAMES_IN_INVERT):
        result = _run("invert", model, named | settings)
    return result.images, result.labels


def calibrate(
    model: Source,
    images: int | None = None,
    *,
    input_size: Sequence[int] | None = None,
    mean: PerChannel = None,
    std: PerChannel = None,
    steps: int | None = None,
    effort: float | None = None,
    seed: int | None = None,
    progress: bool = True,
    **settings: Any,
) -> Result:
    """Synthesise a calibration set for another quantization toolchain.

    ``result.images`` are in [0, 1]. ``result.save(folder)`` writes them as PNG files, and as
    ``calibration.npy``, which is normalised as the network takes it.

    Args:
        images: How many to make.
        input_size, mean, std, steps: As for ``invert``.
        effort: Multiplies the work that the plan chooses.
        seed, progress, **settings: As for ``run``.
    """
    named = {
        "images": images,
        "steps": steps,
        "input_size": input_size,
        "mean": mean,
        "std": std,
        "effort": effort,
        "seed": seed,
        "progress": progress,
    }
    return _run("calibrate", model, named | settings)


def quantize(
    model: Source,
    *,
    input_size: Sequence[int] | None = None,
    mean: PerChannel = None,
    std: PerChannel = None,
    weight_bits: int | None = None,
    target: str | None = None,
    images: int | Tensor | None = None,
    ratio: float | Literal["auto"] | None = None,
    exclude: str | Sequence[str] | None = None,
    own_images: Folder | Tensor | None = None,
    eval_data: Folder | None = None,
    effort: float | None = None,
    seed: int | None = None,
    progress: bool = True,
    **settings: Any,
) -> Result:
    """Quantize ``model`` to an INT8 ONNX model, calibrated on images that it synthesises.

    Args:
        model: A network, the path of an ONNX file, or the ``model`` of an earlier result.
        weight_bits: 8, the default, or 4.
        target: The runtime that the file is for: ``"generic"``, the default, ``"litert"``,
            ``"onnxruntime"``, ``"openvino"`` or ``"tensorrt"``.
        images: How many to synthesise, or a tensor of images in [0, 1] to use as it is.
        ratio: If given, the model is first pruned by it as in ``prune``, on the same images.
        exclude: Names or globs of layers to keep as they are.
        input_size, mean, std: As for ``invert``.
        own_images: A few of your unlabelled images, as a folder or a tensor, to use as well.
        eval_data: A folder of real images, on which the result is only scored.
        effort: Multiplies the work that the plan chooses.
        seed, progress, **settings: As for ``run``.

    Example:
        >>> import torch
        >>> model = nn.Sequential(nn.Conv2d(1, 2, 8), nn.BatchNorm2d(2), nn.Flatten())
        >>> _ = model(torch.randn(16, 1, 8, 8))
        >>> result = quantize(model, input_size=(1, 8, 8), mean=0.5, std=0.25, images=8, steps=3)
        >>> result.model(torch.rand(5, 1, 8, 8)).shape
        torch.Size([5, 2])
    """
    named = {
        "weight_bits": weight_bits,
        "target": target,
        "images": images,
        "ratio": ratio,
        "exclude": exclude,
        "input_size": input_size,
        "mean": mean,
        "std": std,
        "own_images": own_images,
        "eval_data": eval_data,
        "effort": effort,
        "seed": seed,
        "progress": progress,
    }
    return _run("quantize", model, named | settings)


def prune(
    model: nn.Module,
    *,
    input_size: Sequence[int] | None = None,
    mean: PerChannel = None,
    std: PerChannel = None,
    ratio: float | Literal["auto"] | None = None,
    steps: int | None = None,
    images: int | Tensor | None = None,
    exclude: str | Sequence[str] | None = None,
    own_images: Folder | Tensor | None = None,
    eval_data: Folder | None = None,
    effort: float | None = None,
    seed: int | None = None,
    progress: bool = True,
    **settings: Any,
) -> Result:
    """Structured pruning: remove whole channels from a copy of ``model``, and let it recover.

    Args:
        ratio: The share of multiply-accumulates to remove. By default 0.3. ``"auto"`` finds the
            largest that still passes, or that meets ``min_fidelity``.
        steps: Of the recovery.
        images, exclude: As for ``quantize``.
        input_size, mean, std: As for ``invert``.
        own_images: A few of your unlabelled images, as a folder or a tensor, to use as well.
        eval_data: A folder of real images, on which the result is only scored.
        effort: Multiplies the work that the plan chooses.
        seed, progress, **settings: As for ``run``.
    """
    named = {
        "ratio": ratio,
        "steps": steps,
        "images": images,
        "exclude": exclude,
        "input_size": input_size,
        "mean": mean,
        "std": std,
        "own_images": own_images,
        "eval_data": eval_data,
        "effort": effort,
        "seed": seed,
        "progress": progress,
    }
    return _run("prune", model, named | settings)


def distill(
    teacher: Source,
    student: nn.Module,
    *,
    input_size: Sequence[int] | None = None,
    mean: PerChannel = None,
    std: PerChannel = None,
    steps: int | None = None,
    images: int | Tensor | Literal["online"] | None = None,
    own_images: Folder | Tensor | None = None,
    eval_data: Folder | None = None,
    effort: float | None = None,
    seed: int | None = None,
    progress: bool = True,
    **settings: Any,
) -> Result:
    """Data-free knowledge distillation: train a copy of ``student`` to answer as ``teacher`` does.

    Args:
        student: A network with the teacher's outputs. It is fed like the teacher, unless it is a
            trained timm or Hugging Face model. Parameters that do not require grad stay fixed.
        steps: The student's updates. By default they follow from the teacher's size.
        images: How many to synthesise before the first step, ``"online"`` for a new group every
            few steps, or a tensor of images in [0, 1] to use as it is.
        input_size, mean, std: As for ``invert``.
        own_images: A few of your unlabelled images, as a folder or a tensor, to use as well.
        eval_data: A folder of real images, on which the result is only scored.
        effort: Multiplies the work that the plan chooses.
        seed, progress, **settings: As for ``run``.
    """
    named = {
        "student": student,
        "steps": steps,
        "images": images,
        "input_size": input_size,
        "mean": mean,
        "std": std,
        "own_images": own_images,
        "eval_data": eval_data,
        "effort": effort,
        "seed": seed,
        "progress": progress,
    }
    return _run("distill", teacher, named | settings)


def compare(
    model: Source,
    candidate: str | PathLike[str] | Callable[[Tensor], Any],
    *,
    input_size: Sequence[int] | None = None,
    mean: PerChannel = None,
    std: PerChannel = None,
    made_by: Literal["quantization", "pruning", "distillation"] | None = None,
    min_fidelity: float | None = None,
    eval_data: Folder | None = None,
    seed: int | None = None,
    progress: bool = True,
    **settings: Any,
) -> Result:
    """Give the verdict on a ``candidate`` that any tool has made from ``model``, with no data.

    Args:
        model: The original: a network, or the path of an ONNX file.
        candidate: The path of an ``.onnx``, ``.pt2``, ``.tflite`` or OpenVINO ``.xml`` file, a
            module, or a function that may wrap a device. A function gets a batch of one image,
            normalised as ``model`` takes it, and may return tensors or NumPy arrays.
        made_by: Which job's rules judge it. By default its number of weights decides.
        min_fidelity: Replaces the threshold of the verdict.
        input_size, mean, std: As for ``invert``.
        eval_data: A folder of real images, which then decide.
        seed, progress, **settings: As for ``run``.

    Example:
        >>> from deepinv.models import fashion
        >>> model = fashion.teacher()
        >>> inputs = dict(input_size=(1, 28, 28), mean=0.286, std=0.353, progress=False)
        >>> result = compare(model, lambda x: model(x).detach().numpy().round(2), **inputs)
        >>> result.summary["verdict"]
        'pass'
    """
    named = {
        "candidate": candidate,
        "input_size": input_size,
        "mean": mean,
        "std": std,
        "made_by": made_by,
        "min_fidelity": min_fidelity,
        "eval_data": eval_data,
        "seed": seed,
        "progress": progress,
    }
    return _run("compare", model, named | settings)

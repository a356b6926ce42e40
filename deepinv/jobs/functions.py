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


def _run(task: str, model: Source, **settings: Any) -> Result:
    """``run`` would take the bundled networks in the place of ``None``."""
    for role, module in (("model", model), ("student", settings.get("student", model))):
        if module is None:
            raise UserError(f"{role} must be a torch.nn.Module, not None")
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
        classes: Indices that take turns. By default all, in an order drawn from ``seed``.
        steps: For each batch. Here and below, ``None`` leaves the value to the plan.
        batch_size: Over all ranks.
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
    fields = LossOptions.model_fields.items()
    built_in = [field.alias or name for name, field in fields if name != "disagreement"]
    weights, own = dict[str, Any](), dict[str, Any]()
    for name, term in (terms or {}).items():
        if isinstance(term, tuple) == (name in built_in):
            raise UserError(
                f"terms[{name!r}] must be a weight for one of {built_in}, or (weight, function) "
                "under another name"
            )
        weights |= {name: {"weight": term}} if name in built_in else {}
        own |= {} if name in built_in else {name: term}
    given: dict[str, Any] = {"input_size": input_size, "mean": mean, "std": std, "classes": classes}
    given |= {"steps": steps, "batch_size": batch_size, "micro_batch": micro_batch, "seed": seed}
    given |= {"statistics_carry": carry, "synthesis_terms": weights, "precision": precision}
    given |= {"targets": targets, "terms": own, "process_group": process_group, "sync": sync}
    names = {"images": "count", "statistics_carry": "carry", "synthesis_terms": "terms"}
    with settings_named(names | {"statistics_targets": "targets"}):
        result = _run("invert", model, images=count, **(given | settings))
    return result.images, result.labels


def calibrate(model: Source, images: int | None = None, **settings: Any) -> Result:
    """Synthesise a calibration set for another quantization toolchain.

    ``result.images`` are in [0, 1]. ``result.save(folder)`` writes them as PNG files, and as
    ``calibration.npy``, which is normalised as the network takes it. ``settings`` are as for
    ``run``, with ``input_size``, ``mean`` and ``std`` as for ``invert``.
    """
    return _run("calibrate", model, images=images, **settings)


def quantize(
    model: Source,
    *,
    weight_bits: int | None = None,
    images: int | Tensor | None = None,
    ratio: float | Literal["auto"] | None = None,
    **settings: Any,
) -> Result:
    """Quantize ``model`` to an INT8 ONNX model, calibrated on images that it synthesises.

    Args:
        model: A network, the path of an ONNX file, or the ``model`` of an earlier result.
        weight_bits: 8, the default, or 4.
        images: How many to synthesise, or a tensor of images in [0, 1] to use as it is.
        ratio: If given, the model is first pruned by it as in ``prune``, on the same images.
        **settings: As for ``run``: for example ``input_size``, ``mean`` and ``std`` as for
            ``invert``, ``target``, ``exclude``, ``own_images`` and ``eval_data``.

    Example:
        >>> import torch
        >>> model = nn.Sequential(nn.Conv2d(1, 2, 8), nn.BatchNorm2d(2), nn.Flatten())
        >>> _ = model(torch.randn(16, 1, 8, 8))
        >>> result = quantize(model, input_size=(1, 8, 8), mean=0.5, std=0.25, images=8, steps=3)
        >>> result.model(torch.rand(5, 1, 8, 8)).shape
        torch.Size([5, 2])
    """
    return _run("quantize", model, weight_bits=weight_bits, images=images, ratio=ratio, **settings)


def prune(
    model: nn.Module,
    *,
    ratio: float | Literal["auto"] | None = None,
    steps: int | None = None,
    **settings: Any,
) -> Result:
    """Structured pruning: remove whole channels from a copy of ``model``, and let it recover.

    Args:
        ratio: The share of multiply-accumulates to remove. By default 0.3. ``"auto"`` finds the
            largest that still passes, or that meets ``min_fidelity``.
        steps: Of the recovery.
        **settings: As for ``quantize``.
    """
    return _run("prune", model, ratio=ratio, steps=steps, **settings)


def distill(
    teacher: Source,
    student: nn.Module,
    *,
    steps: int | None = None,
    images: int | Tensor | Literal["online"] | None = None,
    **settings: Any,
) -> Result:
    """Data-free knowledge distillation: train a copy of ``student`` to answer as ``teacher`` does.

    Args:
        student: A network with the teacher's outputs. It is fed like the teacher, unless it is a
            trained timm or Hugging Face model. Parameters that do not require grad stay fixed.
        steps: The student's updates. By default they follow from the teacher's size.
        images: How many to synthesise before the first step, ``"online"`` for a new batch every
            few steps, or a tensor of images in [0, 1] to use as it is.
        **settings: As for ``quantize``.
    """
    return _run("distill", teacher, student=student, steps=steps, images=images, **settings)

"""``deepinv.quantize``: post-training quantization with no real image."""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from deepinv.api.arguments import resolve_arguments
from deepinv.api.providers import existing_images, split_images
from deepinv.api.result import Result
from deepinv.api.session import job_context, settings_text, standard_callbacks, working_model
from deepinv.callbacks.base import Callback, Job, StepMetrics
from deepinv.compression.baselines import Baselines
from deepinv.compression.synthetic_providers import CalibrationProvider
from deepinv.distributed.group import ProcessGroup
from deepinv.errors import warn
from deepinv.evaluation.accuracy import Score, score
from deepinv.models.image_model import ImageModel
from deepinv.options import QuantizeOptions
from deepinv.reporting.output import JobOutput
from deepinv.reporting.report import Report

_ALARMING = 0.25


def quantize(
    model: nn.Module,
    *,
    input_size: Sequence[int] | None = None,
    mean: Sequence[float] | Tensor | float | None = None,
    std: Sequence[float] | Tensor | float | None = None,
    weight_bits: int | None = None,
    images: int | Tensor | None = None,
    process_group: "ProcessGroup | None" = None,
    sync: bool = True,
    progress: bool = True,
    **settings: Any,
) -> Result:
    """Quantize ``model`` to an INT8 ONNX model, calibrated on images that it synthesises.

    The work runs on the model's device. Every rank must call this with the same arguments. The
    model and the random state are left as they were, and no file is written until ``save``.

    Args:
        model: A network, plain or wrapped, in any mode, or the ``model`` of an earlier result.
        input_size, mean, std: As for ``invert``.
        weight_bits: 8 or 4. Here and below, ``None`` is the default in ``conf/``.
        images: How many to synthesise, or a tensor of images in [0, 1] to use as it is.
        process_group: The ranks that share the work; by default all.
        sync: ``False`` keeps to this process.
        progress: Whether to show a progress bar, on standard error.
        **settings: Any other key of the command line. Those of the task and the model go by their
            last part, as in ``steps=100``, and others as in ``seed=1`` or ``eval_data="photos"``.

    Returns:
        A result with ``model``, ``summary`` and ``save(folder)``.

    Example:
        >>> import torch
        >>> model = nn.Sequential(nn.Conv2d(1, 2, 8), nn.BatchNorm2d(2), nn.Flatten())
        >>> _ = model(torch.randn(16, 1, 8, 8))
        >>> result = quantize(model, input_size=(1, 8, 8), mean=0.5, std=0.25, images=8, steps=3)
        >>> result.model(torch.rand(5, 1, 8, 8)).shape
        torch.Size([5, 2])
    """
    from deepinv.compression.quantization.quantizer import Quantizer  # it loads ONNX Runtime

    callbacks: Sequence[Callback] = settings.pop("callbacks", ())
    student: ImageModel | None = settings.pop("disagreeing_student", None)
    count, given = split_images(images)
    keywords = {
        "input_size": input_size,
        "mean": mean,
        "std": std,
        "weight_bits": weight_bits,
        "images": count,
    }
    arguments = resolve_arguments(QuantizeOptions, "quantize", keywords | settings)
    task, options = arguments.task, arguments.options
    with job_context(model, options, process_group, sync, allow_half=True) as context:
        reference = working_model(model, arguments.model, context)
        baselines = Baselines.of(reference, task, options, context)
        provider = existing_images(given, baselines, reference, options, context)
        provider = provider or CalibrationProvider(reference, student, task, options, context)
        with context.world.sync_errors():
            quantizer = Quantizer(reference, task, context)
        inputs = {"model": reference.tensors(), **baselines.inputs(), **provider.inputs()}
        job = Job(
            "quantize",
            provider.steps + 1,
            min(task.batch_size, task.images),
            context,
            standard_callbacks(options, progress, callbacks),
            inputs,
            settings_text(arguments),
        )
        evaluate = partial(
            score, data=baselines.eval_images, context=context, batch_size=options.eval.batch_size
        )
        with closing(provider), job.running():
            provider.prepare(job)
            job.callbacks.on_message(f"fitting and rounding weights to {task.weight_bits} bits")
            quantized, figures = quantizer.fit(provider)
            if (change := figures["logit_error"]) > _ALARMING:
                warn(f"quantization changes the logits by {change:.0%}. Check its accuracy")
            after, before = evaluate(quantized), evaluate(reference)
            values = {"quantization/logit_error": change, **after.metrics()}
            job.callbacks.on_step(job.steps, lambda _: StepMetrics(values, provider.gallery()))
            controls = {}
            for name, other in baselines.reruns.items():
                job.callbacks.on_message(f"control: the same quantization on {name} images")
                controls[name] = quantizer.fit(other)[0]
        compared, control_line = baselines.compare(
            {"synthetic": quantized, **controls}, context, options.eval.batch_size
        )
        results: dict[str, Any] = {"accuracy": after.accuracy, "eval_images": after.eval_images}
        results |= {"float_accuracy": before.accuracy, "parameters": before.parameters}
        results |= {**figures, "control": task.control, **compared}
        lines = _lines(figures, after, before, task.control) | control_line
        report = Report.of(job, options, results, lines, provider.gaps())
    files = {"model.onnx": quantized} | {f"controls/{k}/model.onnx": v for k, v in controls.items()}
    writers = {name: partial(Path.write_bytes, data=one.file) for name, one in files.items()}
    return Result(quantized, JobOutput(report, writers, context.group.rank))


def _lines(figures: dict[str, Any], after: Score, before: Score, control: str) -> dict[str, str]:
    label = "" if control == "none" else f" (control: calibrated on {control} images)"
    cost = "{}, {:.2f} MB, {:.2f} ms".format
    widths = Counter(figures["layer_bits"].values())
    kinds = Counter(figures["float_operators"].values())
    return {
        "quantized": cost(after.text, figures["bytes"] / 1e6, figures["latency_ms"]) + label,
        "float": cost(before.text, figures["float_bytes"] / 1e6, figures["float_latency_ms"]),
        "weights": ", ".join(f"{count} layer(s) at {bits} bits" for bits, count in widths.items()),
        "logits": f"off by {figures['logit_error']:.1%} on the calibration images",
        "in float": ", ".join(f"{count} {kind}" for kind, count in kinds.items()) or "nothing",
    }

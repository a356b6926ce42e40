"""``deepinv.quantize``: post-training quantization with no real image."""

from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from deepinv.callbacks.base import Callback, Job, StepMetrics
from deepinv.compression.baselines import Baselines
from deepinv.compression.holdout import make_holdout
from deepinv.compression.synthetic_providers import CalibrationProvider
from deepinv.distributed.group import ProcessGroup
from deepinv.errors import setting
from deepinv.jobs.arguments import resolve_arguments
from deepinv.jobs.comparison import Comparison, advice
from deepinv.jobs.providers import existing_images, split_images
from deepinv.jobs.result import Result
from deepinv.jobs.session import (
    job_context,
    settings_text,
    standard_callbacks,
    working_guidance,
    working_model,
)
from deepinv.models.image_model import ImageModel
from deepinv.models.wrapping import exportable
from deepinv.options import QuantizeOptions
from deepinv.reporting.output import JobOutput, Writer
from deepinv.reporting.report import Report, VerdictSection, describe
from deepinv.synthesis.builder import largest_micro_batch

_CPU_ACTIVATIONS = 8 * 10**8  # bytes in synthesis, which then needs no more than the layer fits


def quantize(
    model: nn.Module,
    *,
    input_size: Sequence[int] | None = None,
    mean: Sequence[float] | Tensor | float | None = None,
    std: Sequence[float] | Tensor | float | None = None,
    weight_bits: int | None = None,
    target: str | None = None,
    images: int | Tensor | None = None,
    ratio: float | None = None,
    prior: nn.Module | None = None,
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
        target: ``"generic"``, for ONNX Runtime and OpenVINO, or ``"tensorrt"``.
        images: How many to synthesise, or a tensor of images in [0, 1] to use as it is.
        ratio: If given, the model is first pruned by it as in ``prune``, on the same images.
        prior: Another network with BatchNorm, whose statistics shape the images too.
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
    from deepinv.compression.post_training import PostTrainingQuantization
    from deepinv.jobs.pruning_stage import PruningStage  # these load ONNX Runtime

    callbacks: Sequence[Callback] = settings.pop("callbacks", ())
    student: ImageModel | None = settings.pop("disagreeing_student", None)
    count, given = split_images(images)
    keywords = {
        "input_size": input_size,
        "mean": mean,
        "std": std,
        "weight_bits": weight_bits,
        "target": target,
        "images": count,
    }
    kind = None if ratio is None else "pruned"
    arguments = resolve_arguments(QuantizeOptions, "quantize", keywords | settings, kind)
    task, options = arguments.task, arguments.options
    with job_context(model, options, process_group, sync, allow_half=True) as context:
        reference = exportable(working_model(model, arguments.model, context))
        guidance = working_guidance(reference, prior, options, context, student)
        micro_batch = task.micro_batch or largest_micro_batch(
            guidance.guided(reference), task.batch_size, context, _CPU_ACTIVATIONS
        )
        task = task.model_copy(update={"micro_batch": micro_batch})
        baselines = Baselines.of(reference, task, options, context)
        provider = existing_images(given, baselines, reference, options, guidance, context)
        provider = provider or CalibrationProvider(reference, task, options, context, guidance)
        with context.world.sync_errors():
            method = PostTrainingQuantization(reference, task, context)
        pruning = None if ratio is None else PruningStage(reference, ratio, task, options, context)
        comparison = Comparison(
            reference,
            baselines.eval_images,
            task,
            options.eval,
            context,
            is_smaller=pruning is not None,
        )
        inputs = {
            "model": reference.tensors(),
            **guidance.inputs(),
            **baselines.inputs(),
            **provider.inputs(),
        }
        job = Job(
            "quantize",
            provider.steps + (pruning.steps if pruning else 0) + 1,
            min(task.batch_size, task.images),
            context,
            standard_callbacks(options, progress, callbacks),
            inputs,
            settings_text(arguments),
            networks={"model": reference, "prior": guidance.prior, "student": guidance.student},
        )
        say, controls = job.callbacks.on_message, {}
        with closing(provider), job.running():
            say(describe(reference, provider.source))
            provider.prepare(job)
            pruned = pruning.run(provider, job) if pruning else None
            holdout = make_holdout(reference, task, options, guidance, job)
            say(f"fitting and rounding weights to {task.weight_bits} bits")
            quantized, figures = method.fit(provider, job, pruned)
            evidence = comparison.evidence(quantized, holdout)
            results = comparison.summary(evidence, "float") | figures
            values = {"quantization/logit_error": figures["logit_error"]}
            values |= {
                key: results[key] for key in ("accuracy", "fidelity") if results[key] is not None
            }
            if job.done < job.steps:  # a job that resumes inside a control has logged this
                job.callbacks.on_step(job.steps, lambda _: StepMetrics(values, provider.gallery()))
            for name, other in baselines.reruns.items():
                say(f"control: the same quantization on {name} images")
                cut = pruning.run(other, job, name) if pruning else None
                controls[name] = method.fit(other, job, cut, name)[0]
        compared, control_line = baselines.compare(
            {"synthetic": quantized, **controls}, reference, context, options.eval
        )
        results["parameters"] = sum(weight.numel() for weight in reference.parameters())
        results |= pruning.figures(pruned) if pruning and pruned else {}
        results |= {"image_source": provider.source, "control": task.control, **compared}
        verdict = VerdictSection(
            comparison.table(evidence) + _cost_rows(results),
            advice(evidence, _remedies(task, ratio)),
            _slowdown(figures),
        )
        lines = _lines(figures, provider.source, task.control) | control_line
        report = Report.of(job, options, reference, results, lines, provider.gaps(), verdict)
    files = {"model.onnx": quantized} | {f"controls/{k}/model.onnx": v for k, v in controls.items()}
    writers: dict[str, Writer] = {
        name: partial(Path.write_bytes, data=one.file) for name, one in files.items()
    }
    writers |= pruning.writers(pruned) if pruning and pruned else {}
    return Result(quantized.for_user(), JobOutput(report, writers, context.group.rank))


def _remedies(task: QuantizeOptions, ratio: float | None) -> str:
    wider = f"{setting('weight_bits')}=8, or " if task.weight_bits == 4 else ""
    gentler = f"a lower {setting('ratio')}, or " if ratio else ""
    return f"{gentler}{wider}more {setting('images')} and {setting('steps')}"


def _slowdown(figures: dict[str, Any]) -> str | None:
    latency, before = figures["latency_ms"], figures["float_latency_ms"]
    if latency <= before:
        return None
    remedy = "Time it on the processor and runtime that you deploy on, or keep the float model"
    return f"the file is slower than float here, at {latency:.2f} against {before:.2f} ms. {remedy}"


def _cost_rows(figures: dict[str, Any]) -> list[tuple[str, str, str]]:
    size, latency = "{:.2f} MB".format, "{:.2f} ms".format
    macs = [f"{figures[key]:,}" for key in ("float_macs", "macs") if key in figures]
    return [
        *([("multiply-accumulates", macs[0], macs[1])] if macs else []),
        ("size", size(figures["float_bytes"] / 1e6), size(figures["bytes"] / 1e6)),
        (
            "latency in ONNX Runtime",
            latency(figures["float_latency_ms"]),
            latency(figures["latency_ms"]),
        ),
    ]


def _lines(figures: dict[str, Any], source: str, control: str) -> dict[str, str]:
    widths = Counter(figures["layer_bits"].values())
    kinds = Counter(figures["float_operators"].values())
    weights = ", ".join(f"{count} layer(s) at {bits} bits" for bits, count in widths.items())
    return {
        "images": f"from {source}" + ("" if control == "none" else " (a control)"),
        "weights": weights,
        "quantized": f"{figures['quantized_convolutions']} of {figures['convolutions']} "
        f"convolutions, for target {figures['target']}",
        "in float": ", ".join(f"{count} {kind}" for kind, count in kinds.items()) or "nothing",
    }

"""``deepinv.invert``: recover images from a model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from deepinv.callbacks.base import Job
from deepinv.distributed.group import ProcessGroup
from deepinv.errors import UserError, settings_named
from deepinv.jobs.arguments import resolve_arguments
from deepinv.jobs.session import job_context, standard_callbacks, working_guidance, working_model
from deepinv.options import InversionRequest, LossOptions
from deepinv.statistics.moments import Moments
from deepinv.statistics.targets import check_targets
from deepinv.synthesis.image_optimizer import SyntheticBatch
from deepinv.synthesis.inversion import Inversion


def invert(
    model: nn.Module,
    count: int,
    *,
    input_size: Sequence[int] | None = None,
    mean: Sequence[float] | Tensor | float | None = None,
    std: Sequence[float] | Tensor | float | None = None,
    classes: Sequence[int | str] | Tensor | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    micro_batch: int | None = None,
    targets: Mapping[str, Moments] | None = None,
    carry: float = 0.0,
    terms: Mapping[str, float | tuple[float, Callable[[Any], Tensor]]] | None = None,
    prior: nn.Module | None = None,
    seed: int = 0,
    precision: str = "auto",
    process_group: "ProcessGroup | None" = None,
    sync: bool = True,
    progress: bool = True,
    **settings: Any,
) -> tuple[Tensor, Tensor]:
    """Recover ``count`` images from a model's BatchNorm statistics and classes (Yin et al. 2020).

    The work runs on the model's device, and each batch is sharded over the ranks. Every rank
    must call this with the same arguments. The model and the random state are left as they were.

    Args:
        model: A network of normalised images, plain or wrapped, in any mode.
        input_size: Channels, height and width.
        mean, std: Its normalisation of images in [0, 1], for each channel or for all. A timm or
            Hugging Face model brings these three itself.
        classes: Indices that take turns. By default all, in an order drawn from ``seed``.
        steps: For each batch. Here and below, ``None`` is the default in ``conf/task/invert.yaml``.
        batch_size: Over all ranks.
        micro_batch: The most images that a rank passes through the model at once.
        targets: Moments by layer name, to match in place of the running statistics.
        carry: The most that earlier batches weigh in the moments, from 0 to 1.
        terms: By name, a new weight for a built-in term, or ``(weight, function)`` for your own.
            The function gets a batch with ``images``, ``labels`` and ``logits``, and returns a
            value for each image.
        prior: Another network with BatchNorm, whose statistics shape the images too.
        precision: ``"fp64"``, ``"fp32"``, ``"bf16"`` or ``"fp16"``. ``"auto"`` is fp64 for a
            float64 model, else bf16 where the hardware has it, else fp32.
        process_group: The ranks that share the work; by default all.
        sync: ``False`` keeps to this process.
        progress: Whether to show a progress bar, on standard error.
        **settings: Any other key of the command line, as ``quantize`` takes them.

    Returns:
        Images in [0, 1], shaped ``(count, *input_size)``, and their labels: whole on every rank,
        and on the CPU. A model without classes gives every image the label 0.

    Example:
        >>> model = nn.Sequential(nn.Conv2d(1, 2, 8), nn.BatchNorm2d(2), nn.Flatten())
        >>> _ = model(torch.randn(16, 1, 8, 8))
        >>> images, labels = invert(model, 4, input_size=(1, 8, 8), mean=0.5, std=0.25, steps=3)
        >>> images.shape, labels.bincount()
        (torch.Size([4, 1, 8, 8]), tensor([2, 2]))
    """
    weights, own_terms = _split_terms(terms or {})
    keywords: dict[str, Any] = {
        "input_size": input_size,
        "mean": mean,
        "std": std,
        "classes": classes,
    }
    keywords |= {"steps": steps, "batch_size": batch_size, "micro_batch": micro_batch}
    keywords |= {
        "statistics_carry": carry,
        "synthesis_terms": weights,
        "seed": seed,
        "precision": precision,
    }
    with settings_named(
        {
            "images": "count",
            "statistics_carry": "carry",
            "synthesis_terms": "terms",
            "statistics_targets": "targets",
        }
    ):
        arguments = resolve_arguments(InversionRequest, "invert", keywords | settings, images=count)
        task, options = arguments.task, arguments.options
        with job_context(model, options, process_group, sync, allow_half=True) as context:
            teacher = working_model(model, arguments.model, context, shares_weights=True)
            guidance = replace(working_guidance(teacher, prior, options, context), terms=own_terms)
            if targets:
                check_targets(teacher.network, targets)
                guidance = replace(guidance, targets=targets)
            inversion = Inversion(teacher, task, options, context, guidance)
            images = torch.empty(count, *teacher.input_size, dtype=context.precision.dtype)
            labels = torch.empty(count, dtype=torch.long)

            def store(span: range, batch: SyntheticBatch) -> None:
                images[span.start : span.stop] = batch.images
                labels[span.start : span.stop] = batch.labels

            callbacks = standard_callbacks(options, progress, ())
            job = Job("invert", inversion.steps, inversion.batch_size, context, callbacks, {})
            with job.running():
                inversion.run(job, store)
    return images, labels


def _split_terms(terms: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The changes to the recipe's weights, and the caller's own terms."""
    fields = LossOptions.model_fields.items()
    built_in = [field.alias or name for name, field in fields if name != "disagreement"]
    for name, term in terms.items():
        if isinstance(term, tuple) == (name in built_in):
            raise UserError(
                f"terms[{name!r}] must be a weight for one of {built_in}, or (weight, function) "
                "under another name"
            )
    weights = {name: {"weight": term} for name, term in terms.items() if name in built_in}
    return weights, {name: term for name, term in terms.items() if name not in built_in}

"""``deepinv.invert``: the recipe of ``task=invert`` as one call."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn

from deepinv import config
from deepinv.distributed.group import Group, ProcessGroup
from deepinv.distributed.launch import World
from deepinv.errors import JobError
from deepinv.models.classifier import Classifier
from deepinv.runtime.context import Context
from deepinv.runtime.draws import Draws
from deepinv.runtime.memory import keeping_memory
from deepinv.runtime.modules import frozen, unwrap
from deepinv.runtime.precision import Precision, fastest_format
from deepinv.statistics.layers import device_of
from deepinv.statistics.moments import Moments
from deepinv.synthesis.teacher import frozen_copy
from deepinv.tasks.batches import Batches
from deepinv.tasks.models import count_classes
from deepinv.tasks.recipes import build_synthesis


class _Arguments(config.Section):
    count: config.ImageCount
    input_size: config.ImageSize
    mean: list[config.Number]
    std: list[config.Positive]
    seed: int
    precision: Literal["auto", "fp64", "fp32", "bf16", "fp16"]


def _values(given: Any) -> list[Any]:
    return torch.as_tensor(given).flatten().tolist() if type(given) is not list else given


def invert(
    model: nn.Module,
    count: int,
    *,
    input_size: Sequence[int],
    mean: Sequence[float] | Tensor | float,
    std: Sequence[float] | Tensor | float,
    classes: Sequence[int] | Tensor | None = None,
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
) -> tuple[Tensor, Tensor]:
    """Recover ``count`` images from a classifier's BatchNorm statistics (Yin et al. 2020).

    The work runs on the model's device, and each batch is sharded over the ranks. Every rank
    must call this with the same arguments. The model and the random state are left as they were.

    Args:
        model: A classifier of normalised images, plain or wrapped, in any mode.
        input_size: Channels, height and width.
        mean, std: Its normalisation of images in [0, 1], for each channel or for all.
        classes: Indices that take turns. By default all, in an order drawn from ``seed``.
        steps: For each batch. Here and below, ``None`` is the default of ``task=invert``.
        batch_size: Over all ranks.
        micro_batch: The most images that a rank passes through the model at once.
        targets: Moments by layer name, to match in place of the running statistics.
        carry: The most that earlier batches weigh in the moments, from 0 to 1.
        terms: By name, a new weight for a built-in term, or ``(weight, function)`` for your own.
            The function gets a batch with ``images``, ``labels`` and ``logits``, and returns a
            value for each image.
        precision: ``"fp64"``, ``"fp32"``, ``"bf16"`` or ``"fp16"``. ``"auto"`` is fp64 for a
            float64 model, else bf16 where the hardware has it, else fp32.
        process_group: The ranks that share the work; by default all.
        sync: ``False`` keeps to this process.

    Returns:
        Images in [0, 1], shaped ``(count, *input_size)``, and their labels: whole on every rank,
        and on the CPU.

    Example:
        >>> model = nn.Sequential(nn.Conv2d(1, 2, 8), nn.BatchNorm2d(2), nn.Flatten())
        >>> _ = model(torch.randn(16, 1, 8, 8))
        >>> images, labels = invert(model, 4, input_size=(1, 8, 8), mean=0.5, std=0.25, steps=3)
        >>> images.shape, labels.bincount()
        (torch.Size([4, 1, 8, 8]), tensor([2, 2]))
    """
    model = unwrap(model)
    device = device_of(model)
    given = {"count": count, "input_size": input_size, "seed": seed, "precision": precision}
    given |= {"mean": _values(mean), "std": _values(std)}
    sizes = {"images": count, "steps": steps, "batch_size": batch_size, "micro_batch": micro_batch}
    wanted: dict[str, Any] = {key: value for key, value in sizes.items() if value is not None}
    wanted |= {"classes": None if classes is None else torch.as_tensor(classes).tolist()}
    devices = [device] if device.type == "cuda" else []
    try:
        checked = config.checked(_Arguments, given)
        task = config.checked(config.Invert, config.defaults_of("task/invert") | wanted)
        settings = config.defaults_of("config")["statistics"] | {"carry": carry}
        statistics = config.checked(config.Statistics, settings)
        options, own = _recipe(terms or {})
        if precision == "auto":
            is_double = any(weight.dtype == torch.float64 for weight in model.parameters())
            precision = "fp64" if is_double else fastest_format(device)
        world = World(Group.of(process_group, sync), device)
        context = Context(world, Precision(precision, device), Draws(checked.seed))
        with (
            keeping_memory(),
            torch.random.fork_rng(devices),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(device.type, enabled=False),
            frozen(model),  # a closure in the copy may still call the original's layers
        ):
            fed = Classifier(model, checked.input_size, checked.mean, checked.std, ())
            fed = cast(Classifier, frozen_copy(fed, context.precision))
            fed.classes = tuple(map(str, range(count_classes("model", fed, context))))
            plan = Batches(task, fed.classes, context)
            synthesis = build_synthesis(
                fed, task, options, statistics, context, targets=targets or {}, more_terms=own
            )
            images = torch.empty(count, *fed.input_size, dtype=context.precision.dtype)
            labels = torch.empty(count, dtype=torch.long)
            with closing(synthesis):
                for span, made in plan.make(synthesis):
                    images[span.start : span.stop] = made.images
                    labels[span.start : span.stop] = made.labels
    except JobError as error:
        raise ValueError(str(error).replace("task.", "")) from error
    return images, labels


def _recipe(terms: Mapping[str, Any]) -> tuple[config.Pixels, dict[str, Any]]:
    """The default recipe with the weights in ``terms``, and the caller's own terms."""
    settings, own = config.defaults_of("synthesis/pixels"), {}
    built_in = [name for name in settings["terms"] if name != "disagreement"]
    for name, term in terms.items():
        if isinstance(term, tuple) == (name in built_in):
            raise JobError(
                f"terms[{name!r}] must be a weight for one of {built_in}, or (weight, function) "
                "under another name"
            )
        if name in built_in:
            settings["terms"][name]["weight"] = term
        else:
            own[name] = term
    return config.checked(config.Pixels, settings), own

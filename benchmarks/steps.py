"""Time a synthesis step against the published style, and against the bare network.

    python scripts/benchmark.py [--batch 16] [--rounds 9] [--output table.md] [--models ...]

Each model is a quoted list of overrides. It runs on a GPU if there is one, in under 16 GB.
"""

import argparse
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import torch
from benchmarking import composed
from timing import interleaved, interleaved_apart
from torch import Tensor, nn
from torch.nn import functional as F

from deepinv import FeatureStatistics, convert_sync_batchnorm, jvp_penalty, record_statistics
from deepinv.distributed.group import Group
from deepinv.distributed.machine import claim_device
from deepinv.execution.allocator import retain_freed_memory
from deepinv.execution.context import Context
from deepinv.execution.precision import fastest_format
from deepinv.jobs.settings import Settings
from deepinv.jobs.tasks.invert import Invert
from deepinv.models import fashion
from deepinv.models.image_model import ImageModel
from deepinv.synthesis.builder import build_synthesis
from deepinv.synthesis.guidance import Guidance
from deepinv.synthesis.schedule import StepInfo
from deepinv.synthesis.stack import Stack

Step = Callable[[], object]
MODELS = [
    "model=timm model.name=resnet50.a1_in1k",
    "model=timm model.name=resnet18.a1_in1k",
    "model=custom model.factory=deepinv.models.cifar:resnet18 model.pretrained=false "
    "model.input_size=[3,32,32] model.mean=[0.5] model.std=[0.25]",
]


def published(model: ImageModel, settings: Settings, context: Context, batch: int) -> Step:
    """Each hook permutes, copies and takes ``var``. The weights are not frozen, and all is NCHW."""
    network, gaps = model.network.to(memory_format=torch.contiguous_format), []  # type: ignore[call-overload]

    def hook(layer: nn.BatchNorm2d, inputs: tuple[Tensor], _: Tensor) -> None:
        rows = inputs[0].permute(1, 0, 2, 3).contiguous().flatten(1)
        mean, var = inputs[0].mean((0, 2, 3)), rows.var(1, correction=0)
        gaps.append((mean - layer.running_mean).norm() + (var - layer.running_var).norm())  # type: ignore[operator]

    for layer in network.requires_grad_().modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.register_forward_hook(hook)
    images = context.precision.place(torch.randn(batch, *model.input_size)).requires_grad_()
    labels = torch.arange(batch, device=images.device) % len(model.classes)
    inner = torch.optim.Adam([images], 0.25, (0.5, 0.9))

    def step() -> None:
        inner.zero_grad()
        network.zero_grad()
        x = images.roll((3, 5), (2, 3))
        with context.precision.autocast():
            loss = F.cross_entropy(network(x), labels) + 0.01 * sum(gaps)
        gaps.clear()
        (loss + 1e-4 * (x.diff(dim=2).norm() + x.diff(dim=3).norm()) + 1e-5 * x.norm()).backward()
        inner.step()

    return step


def bare(
    model: ImageModel, settings: Settings, context: Context, batch: int, record: str = ""
) -> Step:
    """Forward and input gradient of the frozen, channels-last network, and nothing else."""
    network = model.network.requires_grad_(False).to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    images = context.precision.place(torch.randn(batch, *model.input_size))
    images = images.contiguous(memory_format=torch.channels_last).requires_grad_()
    labels = torch.arange(batch, device=images.device) % len(model.classes)
    targets, classes = None, None
    if record == "by class":
        classes, data = torch.arange(batch) % 10, torch.randn(20, *model.input_size).to(images)
        targets = record_statistics(network, [(data, torch.arange(20) % 10)], by_class=True)
    statistics = [FeatureStatistics(network, targets=targets)] if record else []

    def step() -> None:
        with ExitStack() as stack:
            for block in (context.precision.autocast(), *statistics):
                stack.enter_context(block)  # type: ignore[arg-type]
            loss = F.cross_entropy(network(images), labels)
        torch.autograd.grad(sum((one.loss(classes) for one in statistics), loss), images)

    return step


def synthesis(model: ImageModel, settings: Settings, context: Context, batch: int) -> Step:
    """A step of ``task=invert`` at full size: rendering, views, all terms and the update."""
    assert isinstance(settings.task, Invert)
    loop = build_synthesis(settings.task.synthesis_settings(settings), Guidance(model), context)
    stack, labels = Stack(range(1), loop.spans, Group()), loop.labels_of(range(batch))
    loop.optimizer.source.start(context.rng, stack)
    info = StepInfo(250, 500, range(500), model.input_size[1:])
    return partial(loop.optimizer.step, stack, labels, info)


# The label of each row, its step, and whether it has deepinv's setting of the C allocator.
CONTENDERS: dict[str, tuple[Callable[..., Step], bool]] = {
    "published style": (published, False),
    "published style, our allocator": (published, True),
    "floor": (bare, True),
    "`FeatureStatistics`": (partial(bare, record="whole"), True),
    "`FeatureStatistics`, 10 classes": (partial(bare, record="by class"), True),
    "**synthesis step**": (synthesis, True),
}


def prepare(name: str, precision: str, overrides: list[str], batch: int, stack: ExitStack) -> Step:
    build, keeps = CONTENDERS[name]
    sizes = [f"task.batch_size={batch}", f"task.images={batch}", "task.steps=500"]
    job = composed("task=invert", *sizes, *overrides, precision=precision)
    settings, networks, context = stack.enter_context(job)
    model = networks["model"]
    if not (settings.model.pretrained or settings.model.weights):
        with torch.no_grad():  # gives it statistics to match
            model.train()(context.precision.place(torch.rand(batch, *model.input_size)))
    step = build(model.eval(), settings, context, batch)
    if keeps:
        stack.enter_context(retain_freed_memory(context.world.device))
    return step


def rows(overrides: list[str], batch: int, rounds: int, device: torch.device) -> list[str]:
    formats = dict.fromkeys(("fp32", fastest_format(device)))
    entries = [
        (name, precision)
        for precision in formats
        for name in CONTENDERS
        if precision == "fp32" or device.type == "cuda" or not name.startswith("published")
    ]
    makers = {entry: partial(prepare, *entry, overrides, batch) for entry in entries}
    if device.type == "cuda":  # in one process they share PyTorch's cache of the GPU's memory
        with ExitStack() as stack:
            steps = {entry: make(stack) for entry, make in makers.items()}
            costs = interleaved(steps, rounds, device)
    else:
        costs = interleaved_apart(makers, rounds, device)
    slowest = costs["published style", "fp32"].seconds
    return [
        f"| {name} | {precision} | {cost} | {slowest / cost.seconds:.1f} | "
        f"{cost.seconds / costs['floor', precision].seconds:.2f} |"
        for (name, precision), cost in costs.items()
    ]


def student_rows(rounds: int, device: torch.device) -> list[str]:
    """The default student's forward and backward pass. The teacher and the update cost the same."""
    student = convert_sync_batchnorm(fashion.build("student")).to(device)
    images, tangent = torch.rand(2, 64, *student.input_size, device=device)

    def regularised() -> None:
        logits, penalty = jvp_penalty(student, images, tangent, return_output=True)
        (logits.square().mean() + penalty).backward()

    steps = {
        "plain": lambda: student(images).square().mean().backward(),
        "with the Jacobian norm": regularised,
    }
    with retain_freed_memory(device):
        costs = interleaved(steps, 30 * rounds, device)
    return [
        "| student step | ms | peak MB | times a plain step |",
        "| --- | --- | --- | --- |",
        *(f"| {k} | {v} | {v.seconds / costs['plain'].seconds:.2f} |" for k, v in costs.items()),
        "",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", default=MODELS)
    parser.add_argument("--batch", type=int, help="by default 16, and on a GPU 64")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--output", type=Path, help="a file for the tables, which are printed too")
    options = parser.parse_args()
    device = claim_device()
    batch = options.batch or (64 if device.type == "cuda" else 16)
    lines = student_rows(options.rounds, device)
    print(*lines, sep="\n", flush=True)
    for model in options.models:
        table = [
            f"`{model}`, batch {batch}, {device.type}\n",
            "| step | precision | ms | peak MB | times faster | times the floor |",
            "| --- | --- | --- | --- | --- | --- |",
            *rows(model.split(), batch, options.rounds, device),
            "",
        ]
        print(*table, sep="\n", flush=True)
        lines += table
    if options.output:
        options.output.write_text("\n".join(lines), encoding="utf-8")


if __name__ == "__main__":
    main()

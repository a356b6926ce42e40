"""Run any job: load its networks, resolve its plan, and go through the plan's stages."""

import json
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from importlib import import_module
from pathlib import Path
from textwrap import TextWrapper
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from deepinv.distributed.group import Group, ProcessGroup
from deepinv.distributed.launch import World
from deepinv.errors import UserError, collecting_warnings, error_context, setting, warn
from deepinv.events.job import Job, Observer, StepMetrics
from deepinv.events.progress_bar import ProgressBar
from deepinv.execution.allocator import retain_freed_memory
from deepinv.execution.context import Context
from deepinv.execution.precision import Precision
from deepinv.execution.rng import RngKey
from deepinv.imports import resolve as import_object
from deepinv.jobs.networks import checked_module, load_networks
from deepinv.jobs.plan import outline, resolve
from deepinv.jobs.result import Result, class_folders
from deepinv.jobs.stage import OWN, Stage, State
from deepinv.jobs.unused import SECTIONS, check_request, name_of, unused_warnings
from deepinv.options import (
    CompressionOptions,
    ModelOptions,
    Settings,
    Tree,
    leaves,
    merged,
    validated,
)
from deepinv.privacy import without_secrets
from deepinv.reporting.report import Report
from deepinv.statistics.layers import device_of
from deepinv.statistics.moments import Moments
from deepinv.statistics.targets import target_tensors
from deepinv.synthesis.guidance import Guidance

Network = nn.Module | str | os.PathLike[str] | Mapping[str, Any] | None


def run(
    task: str | Mapping[str, Any],
    model: Network = None,
    *,
    student: Network = None,
    verifier: Network = None,
    prior: Network = None,
    images: int | str | Tensor | None = None,
    own_images: str | os.PathLike[str] | Tensor | None = None,
    targets: Mapping[str, Moments] | None = None,
    terms: Mapping[str, tuple[float, Callable[[Any], Tensor]]] | None = None,
    process_group: "ProcessGroup | None" = None,
    sync: bool = True,
    progress: bool = True,
    observers: Sequence[Observer] = (),
    keep_images: bool = True,
    **settings: Any,
) -> Result:
    """Run any task. The command line and the functions named after tasks all call this.

    The work runs on the model's device. Every rank must call this with the same arguments. The
    networks and the random state are left as they were, and no file is written until ``save``.

    Args:
        task: Its name, or a dict of the task's settings with the key ``name``.
        model, student, verifier, prior: Each a module, plain or wrapped and in any mode, the path
            of an ONNX file, or a dict of settings such as
            ``{"source": "timm", "name": "resnet18"}``.
        images: How many to synthesise, or a tensor of images in [0, 1] to use as it is.
        own_images: A few of your unlabelled images, as a folder or as such a tensor, for a
            compression to use beside the synthetic ones.
        targets: Moments by layer name, to match in place of the running statistics.
        terms: Loss terms to add to the synthesis, as ``(weight, function)`` by name.
        process_group: The ranks that share the work. By default the model's own group, or all.
        sync: ``False`` keeps to this process.
        progress: Whether to show the plan and a progress bar, on standard error.
        observers: Objects that hear the job's events, as the command line's run folder does.
        keep_images: Whether the result holds the images of an inversion or a calibration.
        **settings: Any other key of the command line. Those of the task and the model go by their
            last part, as in ``steps=100``, and others as in ``seed=1`` or ``eval_data="photos"``.
    """
    roles = {"model": model, "student": student, "verifier": verifier, "prior": prior}
    sections = {role: one for role, one in roles.items() if isinstance(one, Mapping)}
    for role, one in roles.items():
        if isinstance(one, os.PathLike) or (isinstance(one, str) and Path(one).suffix):
            sections[role] = {"source": "onnx", "weights": one}
    modules = {
        k: checked_module(k, v) for k, v in roles.items() if v is not None and k not in sections
    }
    tensor = images if isinstance(images, Tensor) else None
    given = {"images": images, "own_images": own_images}
    settings |= {key: one for key, one in given.items() if not isinstance(one, Tensor)}
    request = _request(task, settings | sections)
    if isinstance(own_images, Tensor) and not isinstance(request.task, CompressionOptions):
        raise UserError(f"own_images is for compressions, and not for task={request.task.name}")
    check_request(request, tensor is not None)
    world = _world(model, process_group, sync)
    weights = modules["model"].parameters() if "model" in modules else ()
    is_double = any(weight.dtype == torch.float64 for weight in weights)

    def outlined(request: Settings) -> Settings:
        return outline(request, modules, world.device, is_double=is_double)

    plan = outlined(request)  # enough to load the networks, which the whole plan then needs
    context = Context(world, Precision(plan.precision, world.device), RngKey(plan.seed))
    with _leaving_no_trace(world.device), ExitStack() as cleanup:
        with world.sync_errors():
            networks = load_networks(plan, modules, context, cleanup)
            guidance = Guidance.of(networks.by_role, plan, targets, terms)

        def resolved(request: Settings) -> tuple[Settings, dict[str, str]]:
            return resolve(outlined(request), networks, guidance, context, tensor is not None)

        plan, unused = resolved(request)
        warnings = unused_warnings(request, plan, unused)
        for observer in observers:
            plan = observer.on_plan(plan, lambda saved: resolved(saved)[0], world)
        state = State(plan, context, networks.by_role, guidance, tensor, cleanup)
        state.own_images = own_images if isinstance(own_images, Tensor) else None
        state.inputs |= target_tensors(guidance.targets)
        watchers = [*observers, *[ProgressBar(sys.stderr)] * progress]
        return _run_stages(state, watchers, warnings, keep_images)


def _request(task: str | Mapping[str, Any], keywords: Mapping[str, Any]) -> Settings:
    """The settings that the keywords stand for. ``None`` leaves one to its default."""
    tree: Tree = {"task": {"name": task} if isinstance(task, str) else dict(task)}
    for key, value in keywords.items():
        if isinstance(value, Tensor | np.ndarray | np.generic):
            value = value.tolist()
        if value is None:
            continue
        section, _, inner = key.partition("_")
        if key == "synthesis" and isinstance(value, str):
            change = {key: {"recipe": value}}
        elif key in Settings.model_fields:
            change = {key: value}
        elif key == "class_names" or (key in ModelOptions.model_fields and key != "classes"):
            value = np.ravel(value).tolist() if key in ("mean", "std") else value
            change = {"model": {"classes" if key == "class_names" else key: value}}
        else:
            change = {section: {inner: value}} if section in SECTIONS else {"task": {key: value}}
        tree = merged(tree, change)
    return validated(Settings, tree, name_of)


def _world(model: Network, process_group: "ProcessGroup | None", sync: bool) -> World:
    """The ranks, on the device of the caller's model, or else on this process's own."""
    if isinstance(model, nn.Module):
        return World.of(Group.of(process_group, sync, model).handle, sync, device_of(model))
    if torch.cuda.is_available():
        return World.of(process_group, sync, torch.device("cuda", torch.cuda.current_device()))
    return World.of(process_group, sync, torch.device("cpu"))


@contextmanager
def _leaving_no_trace(device: torch.device) -> Iterator[None]:
    """The modes that a job needs. The caller's modes, flags and random state come back after it."""
    is_cuda = device.type == "cuda"
    with (
        torch.cuda.device(device) if is_cuda else nullcontext(),
        collecting_warnings(),
        retain_freed_memory(device),
        torch.random.fork_rng([device] if is_cuda else []),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
    ):
        yield


def _stage(entry: str | dict[str, Any], state: State) -> Stage:
    """``entry`` is a name in ``stages/``, ``file.py:Class``, or a dict with a ``_target_``."""
    keywords = dict(entry) if isinstance(entry, dict) else {"_target_": entry}
    name = str(keywords.pop("_target_", None))
    with state.context.world.sync_errors(), error_context(f"{setting('stages')} has {name}"):
        if name.isidentifier():
            kind = getattr(
                import_module(f"deepinv.jobs.stages.{name}"), name.title().replace("_", "")
            )
        else:
            kind = import_object(name)
    return kind(state, **keywords)


def _duration(seconds: float) -> str:
    if seconds < 90:
        return "a minute" if seconds > 30 else "under a minute"
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.0f} hours"


def _plan_text(state: State, stages: Sequence[Stage]) -> str:
    model, words = state.original, dict[str, list[str]]()
    for (*sections, key), value in leaves(without_secrets(state.plan.given("json"))):
        text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
        shown = f"({len(value)} of them)" if isinstance(value, list) and len(value) > 20 else text
        words.setdefault("".join(sections[:1]), []).append(
            f"{'.'.join([*sections[1:], key])}={shown}"
        )
    lines = ["plan:"]
    for section, own in words.items():
        wrapper = TextWrapper(100, f"  {section:<12}", " " * 14, break_long_words=False)
        wrapper.break_on_hyphens = False
        lines += wrapper.wrap(" ".join(own))
    size = "x".join(map(str, model.input_size))
    source = state.summary.get("image_source") or getattr(state.plan.task, "data", None)
    reading = f"{model.name}: input {size}, output read as {model.kind.name}"
    lines.append(f"{reading}; images from {source}" if source else reading)
    lines += [f"It has no gradient, because {model.no_gradient}"] if model.no_gradient else []
    return "\n".join([*lines, f"Estimated time: {_duration(sum(one.seconds() for one in stages))}"])


class _ImageKeeper(Observer):
    """Collects the images that a job delivers in its result."""

    def __init__(self, result: Result) -> None:
        self._result = result

    def on_images(self, span: range, images: Tensor, labels: Tensor) -> None:
        result, count = self._result, self._result.plan["task"]["images"]
        if not len(result.images):
            result.images = torch.empty(count, *images.shape[1:], dtype=images.dtype)
            result.labels = torch.empty(count, dtype=torch.long)
        result.images[span.start : span.stop] = images
        result.labels[span.start : span.stop] = labels


def _run_stages(
    state: State, observers: list[Observer], warnings: list[str], keep_images: bool
) -> Result:
    plan, context = state.plan, state.context
    stages = [_stage(entry, state) for entry in plan.task.stages]
    result = Result(plan.given("json"), rank=context.group.rank)
    result.sources = [one.absolute() for k in state.networks if (one := getattr(plan, k).weights)]
    if plan.dry_run:
        for message in warnings:
            warn(message)
        text = _plan_text(state, stages)
        if context.world.is_main:
            print(text, flush=True)
        return result
    is_watched, steps = bool(observers), 0
    for stage in stages:
        stage.first_step, steps = steps, steps + stage.steps
    keepers = [_ImageKeeper(result)] * keep_images
    job = Job(plan, context, steps, [*observers, *keepers], state.networks, state.inputs)
    with job.running():
        for message in warnings:  # only now, so that a refused job prints just its error
            warn(message)
        if is_watched:
            job.say(_plan_text(state, stages))
        for stage in stages:
            stage.announce(job)
        for stage in stages:
            job.batch_size = stage.batch_size or job.batch_size
            stage.run(job)
        if job.done < job.steps:
            gallery = state.images[OWN].gallery() if state.images else None
            job.step(job.steps, lambda _: StepMetrics(state.last_row, gallery))
    model = state.models.get(OWN)
    result.model, result.files = None if model is None else model.for_user(), state.files
    result.report = Report.of(job, state.summary, state.lines, state.gaps, state.verdict)
    result.report.more_charts = state.charts
    result.classes = class_folders(job)
    return result

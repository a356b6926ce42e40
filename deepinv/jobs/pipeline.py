"""Run any job: load its networks, resolve its plan, and go through the plan's stages."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from deepinv.distributed.collectives import all_gather_objects
from deepinv.distributed.group import Group, ProcessGroup
from deepinv.distributed.launch import World
from deepinv.errors import UserError, collecting_warnings, warn
from deepinv.execution.allocator import retain_freed_memory
from deepinv.execution.context import Context
from deepinv.execution.precision import Precision
from deepinv.execution.rng import RngKey
from deepinv.jobs.controls import Controls
from deepinv.jobs.job import Job
from deepinv.jobs.keywords import request_of
from deepinv.jobs.networks import Networks, checked_module
from deepinv.jobs.observer import Observer
from deepinv.jobs.plan import Planner, outline
from deepinv.jobs.plan_text import duration_text, plan_text
from deepinv.jobs.probes import Probes
from deepinv.jobs.progress_bar import ProgressBar
from deepinv.jobs.record import JobRecord
from deepinv.jobs.result import ImageKeeper, Result
from deepinv.jobs.settings import Settings, Task
from deepinv.jobs.stage import Setup, Stage, StageResult, State, run_stages
from deepinv.jobs.stage_list import build_stages
from deepinv.jobs.summary import report_of
from deepinv.jobs.unused import unused_warnings
from deepinv.options import AUTO
from deepinv.statistics.layers import device_of
from deepinv.statistics.moments import Moments
from deepinv.statistics.targets import Statistics, read_targets, target_tensors
from deepinv.synthesis.guidance import Guidance, check_targets
from deepinv.trees import leaves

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
    modules, sections = _split_networks(
        model=model, student=student, verifier=verifier, prior=prior
    )
    tensors = {}
    for name, value in {"images": images, "own_images": own_images}.items():
        if isinstance(value, Tensor):
            tensors[name] = value
        else:
            settings[name] = value
    request = request_of(task, settings | sections)
    _check_inputs(request.task, [*tensors, "terms"] if terms else tensors)
    request = request.task.checked(request)

    world = _world(model, process_group, sync)
    weights = modules["model"].parameters() if "model" in modules else ()
    is_double = any(weight.dtype == torch.float64 for weight in weights)
    outlined = outline(request, modules, world.device, is_double=is_double)
    context = Context(world, Precision(outlined.precision, world.device), RngKey(outlined.seed))
    with _leaving_no_trace(world.device), ExitStack() as cleanup:
        with world.sync_errors():
            networks = Networks(outlined, modules, context, cleanup)
            outlined.task.load_networks(outlined, networks)
            guidance = _guidance(outlined, networks, targets, terms)
            obstacle = networks.autocast_obstacle() if request.precision == AUTO else None
        networks.check_ranks_agree()
        if obstacle is not None:
            context = replace(context, precision=context.precision.without_autocast())
        probes = Probes(networks, guidance, context, "images" in tensors)
        planner = Planner(probes, is_double, obstacle)
        plan, unused = planner.resolve(request)
        warnings = unused_warnings(request, plan, unused)
        for observer in observers:
            plan = observer.on_plan(plan, planner)
        with world.sync_errors():  # only now, since a job that resumes may be exempt
            networks.check_preprocessing(plan)

        setup = Setup(plan, probes, cleanup, tensors.get("images"), tensors.get("own_images"))
        state = State()
        stages = build_stages(plan.task.stages, setup, state)
        controls = Controls(setup, state) if plan.controls else None
        if plan.dry_run:
            return _dry_run(setup, stages, controls, warnings)
        watchers = [*observers, ProgressBar(sys.stderr)] if progress else list(observers)
        return _run_job(setup, state, stages, controls, watchers, warnings, keep_images)


def _check_inputs(task: Task, names: Iterable[str]) -> None:
    for name in names:
        if name not in task.python_inputs:
            form = "functions" if name == "terms" else "a tensor"
            raise UserError(f"task={task.name} cannot use {form} as {name}")


def _split_networks(**networks: Network) -> tuple[dict[str, nn.Module], dict[str, Any]]:
    """By role, those that are modules, and the settings that the others stand for."""
    modules, sections = {}, dict[str, Any]()
    for role, network in networks.items():
        if isinstance(network, Mapping):
            sections[role] = network
        elif isinstance(network, os.PathLike) or (
            isinstance(network, str) and Path(network).suffix
        ):
            sections[role] = {"source": "onnx", "weights": network}
        elif network is not None:
            modules[role] = checked_module(role, network)
    return modules, sections


def _guidance(
    outlined: Settings,
    networks: Networks,
    targets: Mapping[str, Moments] | None,
    terms: Mapping[str, tuple[float, Callable[[Any], Tensor]]] | None,
) -> Guidance:
    """``targets`` and ``terms`` are the caller's own."""
    uses_targets = outlined.task.uses(("statistics", "targets"))
    targets = targets or read_targets(outlined.statistics.targets if uses_targets else None)
    if outlined.statistics.any_model:
        targets = Statistics.of(targets).for_any_model()
    check_targets(networks.model, targets)
    return Guidance(networks.model, targets, networks.by_role.get("prior"), terms or {})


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


def _dry_run(
    setup: Setup, stages: Sequence[Stage], controls: Controls | None, warnings: Sequence[str]
) -> Result:
    world = setup.context.world
    for message in warnings:
        warn(message)
    if world.is_main:
        print(plan_text(setup, stages), flush=True)
    seconds = [stage.seconds() for stage in stages]
    total = sum(seconds) + (controls.seconds_from_stages(seconds) if controls else 0)
    slowest = max(all_gather_objects(total, world.host_group))
    if world.is_main:
        print(f"Estimated time: {duration_text(slowest)}", flush=True)
    return Result(setup.plan.given("json"))


def _record_of(setup: Setup, stages: Sequence[Stage], controls: Controls | None) -> JobRecord:
    inputs, folders = target_tensors(setup.guidance.targets), dict[str, Path]()
    for part in [*stages, controls] if controls else stages:
        inputs |= part.inputs
        folders |= part.folders
    is_open_ended = any(stage.is_open_ended for stage in stages)
    return JobRecord(
        setup.plan,
        setup.context,
        steps=None if is_open_ended else sum(stage.steps for stage in stages),
        networks=setup.networks,
        inputs=inputs,
        folders=folders,
        image_set=next((stage.image_set for stage in stages if stage.image_set), None),
    )


def _log_last_row(job: Job, state: State, outcome: StageResult) -> None:
    """Stages that have no steps to log get one row for all, which ends the job's count."""
    record = job.record
    if record.steps is None:  # its length was unknown until now
        record.steps = record.done + 1
    if record.done < record.steps:
        if record.gallery is None and state.images is not None:
            job.show(state.images.provider.gallery())
        steps = record.advance(record.steps - record.done, 0)
        job.announce(steps._replace(is_closing=True), lambda: outcome.metrics, log=True)


def _paths_in(plan: Settings) -> list[Path]:
    """The files and folders that a job reads."""
    return [value.absolute() for _, value in leaves(plan.given()) if isinstance(value, Path)]


def _run_job(
    setup: Setup,
    state: State,
    stages: Sequence[Stage],
    controls: Controls | None,
    observers: list[Observer],
    warnings: Sequence[str],
    keep_images: bool,
) -> Result:
    record, keeper = _record_of(setup, stages, controls), ImageKeeper()
    job = Job(record, [*observers, keeper] if keep_images else observers)
    with job.running():
        for message in warnings:  # only now, so that a refused job prints just its error
            warn(message)
        job.say(plan_text(setup, stages))
        for stage in stages:
            stage.before_work(job)
        outcome = run_stages(stages, job).followed_by(StageResult(summary=state.summary))
        if controls:
            outcome = outcome.followed_by(controls.run_with_choices(job, outcome.choices))
        _log_last_row(job, state, outcome)
    return Result(
        plan=setup.plan.given("json"),
        model=None if state.latest_model is None else state.latest_model.for_user(),
        images=keeper.images,
        labels=keeper.labels,
        report=report_of(record, outcome),
        files=outcome.files,
        classes=record.image_set.classes if record.image_set else None,
        rank=setup.context.group.rank,
        sources=_paths_in(setup.plan),
        has_dropped_images=record.image_set is not None and not keep_images,
    )

"""Construct the stages that ``task.stages`` names."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

from deepinv.errors import UserError, error_context, setting
from deepinv.imports import resolve
from deepinv.jobs.settings import Task, class_name
from deepinv.jobs.stage import Setup, Stage, State

Entry = str | dict[str, Any]  # a name, file.py:Class, or a dict with a _target_ and arguments


def name_of_stage(entry: Entry) -> str:
    return entry if isinstance(entry, str) else str(entry.get("_target_"))


def _stage_class(name: str, task: Task) -> type[Stage]:
    """The task's own stage of that name, or one from ``stages/``, or the user's."""
    if name in task.stage_classes():
        return task.stage_classes()[name]
    if name.isidentifier():
        return getattr(import_module(f"deepinv.jobs.stages.{name}"), class_name(name))
    return resolve(name)


def _check_order(name: str, stage: type[Stage], earlier: Sequence[str]) -> None:
    for needed in stage.must_follow:
        if needed not in earlier:
            raise UserError(f"{setting('stages')} needs {needed} before {name}")
    for later in stage.must_precede:
        if later in earlier:
            raise UserError(
                f"{setting('stages')} has {later} before {name}, and must have it after"
            )


def build_stages(entries: Sequence[Entry], setup: Setup, state: State) -> list[Stage]:
    """One stage for each entry, after a check of their order. Every rank must call this."""
    names = [name_of_stage(entry) for entry in entries]
    stages = []
    for position, (name, entry) in enumerate(zip(names, entries, strict=True)):
        with setup.context.world.sync_errors(), error_context(f"{setting('stages')} has {name}"):
            stage_class = _stage_class(name, setup.plan.task)
        _check_order(name, stage_class, names[:position])
        arguments = {} if isinstance(entry, str) else dict(entry)
        arguments.pop("_target_", None)
        stages.append(stage_class(setup, state, **arguments))
    return stages

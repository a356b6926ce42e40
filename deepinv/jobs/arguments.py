"""Fill a public job's keywords with their defaults, and check them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic

import numpy as np
from torch import Tensor

from deepinv.defaults import Settings, job_defaults, merged, recipe_names, recipes_of
from deepinv.errors import UserError, setting
from deepinv.options import InversionOptions, JobOptions, ModelOptions, Recipe, Schema, validated

_SECTIONS = ("synthesis", "statistics", "jvp", "eval")
_MODEL_KEYS = {
    ("class_names" if key == "classes" else key): key for key in ModelOptions.model_fields
}


@dataclass(frozen=True)
class Arguments(Generic[Schema]):
    """A job's own options, those that all jobs share, and the description of its model."""

    task: Schema
    options: JobOptions
    model: ModelOptions


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, Tensor | np.ndarray | np.generic) else value


def _per_channel(value: Any) -> Any:
    return value if value is None else np.ravel(_plain(value)).tolist()


def _name(path: list[str]) -> str:
    """The keyword behind a failed key, followed by any place inside its value."""
    depth = 2 if path[0] in _SECTIONS else 1
    return ".".join([setting("_".join(path[:depth])), *path[depth:]])


def refuse_round_settings(recipe: Recipe) -> None:
    """An inversion has no rounds, so a change to them would do nothing."""
    defaults = recipes_of(recipe.source)
    for key in ("steps", "batch_size", "every", "warmup_rounds"):
        if (value := getattr(recipe, key)) not in [one[key] for one in defaults]:
            raise UserError(
                f"{setting(f'synthesis_{key}')}={value} is for the rounds of a distillation. "
                f"This job has {setting('steps')} and {setting('batch_size')}"
            )


def resolve_arguments(
    schema: type[Schema],
    task: str,
    keywords: Mapping[str, Any],
    student: str | None = None,
    **fixed: Any,
) -> Arguments[Schema]:
    """A keyword that is ``None`` takes its default, while ``fixed`` task options are as given.

    A section such as ``jvp`` is changed by a dict, or one key of it as in ``jvp_kind``.
    """
    given = {key: value for key, value in keywords.items() if value is not None}
    recipe = given.pop("synthesis") if isinstance(given.get("synthesis"), str) else None
    if recipe not in (None, *recipe_names()):
        raise UserError(f"synthesis={recipe}: choose one of {', '.join(recipe_names())}")
    settings = job_defaults(task, student, recipe)
    for key, value in given.items():
        section, _, inner = key.partition("_")
        change: Settings = {"task": {key: _plain(value)}}
        if key in _MODEL_KEYS:
            value = _per_channel(value) if key in ("mean", "std") else _plain(value)
            change = {"model": {_MODEL_KEYS[key]: value}}
        elif key in JobOptions.model_fields:
            change = {key: _plain(value)}
        elif section in _SECTIONS:
            change = {section: {inner: _plain(value)}}
        settings = merged(settings, change)
    del settings["task"]["name"]
    arguments = Arguments(
        validated(schema, settings["task"] | fixed, _name),
        validated(JobOptions, {key: settings[key] for key in JobOptions.model_fields}, _name),
        validated(
            ModelOptions, {key: settings["model"][key] for key in _MODEL_KEYS.values()}, _name
        ),
    )
    made = arguments.options.synthesis
    is_built_here = isinstance(settings["synthesis"], dict)
    if issubclass(schema, InversionOptions) and isinstance(made, Recipe) and is_built_here:
        refuse_round_settings(made)
    return arguments

"""Decide whether a command goes on with the job that its run folder holds, and on which plan."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from deepinv.errors import UserError, error_context
from deepinv.jobs.plan import Planner
from deepinv.jobs.settings import Settings
from deepinv.options import ROLES, validated
from deepinv.privacy import is_hidden, without_secrets
from deepinv.runs.config import Config
from deepinv.runs.migration import migrated_settings, networks_of_0_4, with_released_scaling
from deepinv.runs.run_folder import SavedJob
from deepinv.trees import Key, leaves, merged, nested, section_of

# These only run or watch a job in another way.
_MAY_CHANGE = (
    "log_every",
    "eval",
    "task.micro_batch",
    "share_real_images",
    "dry_run",
    "statistics.any_model",
    *(f"{role}.check_preprocessing" for role in ROLES),
)
# The plan measures these. A job keeps its own, since another machine may find other values.
_MEASURED = ("hardware", "task.flip", "jvp.output_scale")
# These say which job it is, or name code to run. A saved value never replaces the command's.
_IDENTITY = (
    *ROLES,
    "task.name",
    "task.stages",
    "task.ratio",
    "task.control",
    "task.classes",
    "task.data",
    "task.own_images",
    "task.reference",
    "synthesis.data",
    "statistics.targets",
    "seed",
    "controls",
    "precision",
)
# Many other keys follow these, so a refusal names them alone.
_REPORTED_FIRST = (("task", "name"), ("synthesis", "recipe"))


def with_saved_networks(config: Config, job: SavedJob) -> Config:
    """``config`` with the ``job``'s own choices for its networks, which are built before the plan.

    Another version or machine may read a row of numbers otherwise, and a checkpoint's labels need
    their classes. A key that is given stays.
    """
    choices = networks_of_0_4(config, job.settings)
    for role in ROLES:
        kind = (job.settings.get(role) or {}).get("output")
        if kind in ("classification", "multilabel", "regression"):
            choices = merged(choices, {role: {"output": kind}})
    return validated(Config, merged(choices, config.given()))


def _comparable(plan: Settings) -> dict[Key, Any]:
    values = {}
    for key, value in leaves(plan.given()):
        plain = str(value.resolve()) if isinstance(value, Path) else value
        values[key] = without_secrets(plain, ".".join(key))
    return values


def differences(saved: Settings, plan: Settings, given: Collection[Key]) -> dict[Key, str]:
    """The keys that make ``plan`` another job, each with the text ``key=value (was saved)``."""
    old, new, free = _comparable(saved), _comparable(plan), [*_MAY_CHANGE, *plan.task.free_keys]
    if ("compile",) not in given:
        free.append("compile")
    may_be_automatic = saved.precision in ("fp32", "bf16")
    if may_be_automatic and ("precision",) not in given:
        free.append("precision")
    keys = [key for key in old | new if not section_of(key, free)]
    if plan.controls and ("task", "data") not in new:
        keys.append(("eval", "data"))  # the real control learns from it
    changes = {}
    for key in keys:
        is_secret = is_hidden(old.get(key)) or is_hidden(new.get(key))
        if old.get(key) != new.get(key) and not is_secret:
            changes[key] = f"{'.'.join(key)}={new.get(key, 'null')} (was {old.get(key, 'null')})"
    return changes


def _keys_that_must_match(typed: Collection[str], saved: Settings, plan: Settings) -> list[str]:
    """The keys and sections in which a command must agree with the job of another version."""
    added_terms = {
        *(saved.synthesis.terms.model_extra or ()),
        *(plan.synthesis.terms.model_extra or ()),
    }
    keys = [*_IDENTITY, "eval.data", *(f"synthesis.terms.{name}" for name in added_terms)]
    for key in typed:
        if key != "task":
            keys.append("synthesis.recipe" if key == "synthesis" else key)
    return keys


def _with_measurements_of(
    saved: Settings, config: Config, plan: Settings, planner: Planner
) -> Settings:
    """The ``plan`` of ``config``, as it would be on the machine that began the ``saved`` job.

    Only the size of a pass stays that for this machine's memory.
    """
    measured = {key: value for key, value in leaves(saved.given()) if section_of(key, _MEASURED)}
    if measured.items() <= dict(leaves(plan.given())).items():
        return plan
    request = validated(Settings, config.split()[0])
    as_begun = planner.resolve(request.with_defaults(**nested(measured))).plan
    if "micro_batch" not in plan.task.model_fields_set:
        return as_begun
    return as_begun.with_values(task={"micro_batch": plan.task.given()["micro_batch"]})


def resumed_plan(
    plan: Settings, config: Config, typed: Collection[str], job: SavedJob, planner: Planner
) -> Settings:
    """The plan of the ``job`` that is in ``output_dir``. A command for any other job is refused.

    Another version may have other defaults. Its job keeps the values that it began with, and only
    the keys that are ``typed`` in the command must agree, and not those that a file gives.
    """
    folder, given = config.output_dir or Path(), set(dict(leaves(config.given())))
    with error_context(f"cannot read {folder / 'config.yaml'}"):
        saved_config = validated(
            Config, migrated_settings(job.settings, plan, given, planner.probes)
        )
        saved = validated(Settings, saved_config.split()[0])
        saved = saved.task.checked(saved)
    if saved.task.name == plan.task.name:  # or it would need other networks
        saved = planner.resolve(saved).plan
        plan = _with_measurements_of(saved, config, plan, planner)
    if not job.is_same_version:
        plan = with_released_scaling(plan, saved, planner.probes)

    if not saved.model.check_preprocessing:
        plan = plan.with_values(model={"check_preprocessing": False})

    changes = differences(saved, plan, given)
    if job.is_same_version:
        refused = changes
    else:
        must_match = _keys_that_must_match(typed, saved, plan)
        refused = {key: text for key, text in changes.items() if section_of(key, must_match)}
    if refused:
        decisive = [refused[key] for key in _REPORTED_FIRST if key in refused and key in given]
        shown = ", ".join(decisive[:1] or refused.values())
        raise UserError(
            f"output_dir={folder} holds a job with other settings: {shown}. Set them back, or "
            "choose another folder"
        )
    if not changes:
        return plan
    print(
        f"Keeping the settings that the job began with, in place of {', '.join(changes.values())}."
    )
    values = {key: value for key, value in leaves(plan.given()) if key not in changes}
    values |= {key: value for key, value in leaves(saved.given()) if key in changes}
    return planner.resolve(validated(Settings, nested(values))).plan  # more keys may count now

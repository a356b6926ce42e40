"""Decide whether a command goes on with the job that its run folder holds, and on which plan."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from deepinv.errors import UserError, error_context
from deepinv.options import ROLES, TASKS, Key, Settings, Tree, leaves, nested, section_of, validated
from deepinv.privacy import is_hidden, without_secrets
from deepinv.runs.config import Config
from deepinv.runs.migration import migrated_settings

# These only run or watch a job in another way.
_FREE = ["log_every", "eval", "task.micro_batch", "share_real_images", "dry_run"]
# These say which job it is, or name code to run. A saved value never replaces the command's.
_IDENTITY = [*ROLES, "task.name", "task.stages", "task.ratio", "task.control", "task.data"]
_IDENTITY += ["task.classes", "seed", "controls", "synthesis.data", "statistics.targets"]
_IDENTITY += ["task.own_images", "task.reference", "precision"]
_DECISIVE = [("task", "name"), ("synthesis", "recipe")]  # many other keys follow these


def _comparable(plan: Settings) -> dict[Key, Any]:
    return {
        key: without_secrets(str(one.resolve()) if isinstance(one, Path) else one, ".".join(key))
        for key, one in leaves(plan.given())
    }


def differences(saved: Settings, plan: Settings, given: Collection[Key]) -> dict[Key, str]:
    """The keys that make ``plan`` another job, each with the text ``key=value (was saved)``."""
    old, new, free = _comparable(saved), _comparable(plan), list(_FREE)
    free += ["compile"] * (("compile",) not in given)  # these two follow the hardware
    if ("precision",) not in given and saved.precision in ("fp32", "bf16"):
        free.append("precision")
    keys = [key for key in old | new if not section_of(key, free)]
    if plan.controls and ("task", "data") not in new:
        keys.append(("eval", "data"))  # the real control learns from it
    return {
        key: f"{'.'.join(key)}={new.get(key, 'null')} (was {old.get(key, 'null')})"
        for key in keys
        if old.get(key) != new.get(key) and not any(is_hidden(one.get(key)) for one in (old, new))
    }


def resumed_plan(
    plan: Settings,
    config: Config,
    typed: Collection[str],
    saved_settings: Tree,
    resolve: Callable[[Settings], Settings],
    *,
    is_same_version: bool,
) -> Settings:
    """The plan of the job that is in ``output_dir``. A command for any other job is refused.

    Another version may have other defaults. Its job keeps the values that it began with, and only
    the keys that are ``typed`` in the command must agree.
    """
    folder, given = config.output_dir or Path(), set(dict(leaves(config.given())))
    with error_context(f"cannot read {folder / 'config.yaml'}"):
        saved_config = validated(Config, migrated_settings(saved_settings, plan, given))
    saved = validated(Settings, saved_config.split()[0])
    if TASKS[saved.task.name] is TASKS[plan.task.name]:  # or it would need other networks
        saved = resolve(saved)
    changes, kept, new = differences(saved, plan, given), saved.given(), dict(leaves(plan.given()))
    own_terms = {
        *(saved.synthesis.terms.model_extra or ()),
        *(plan.synthesis.terms.model_extra or ()),
    }
    asked = [*_IDENTITY, "eval.data", *(f"synthesis.terms.{name}" for name in own_terms)]
    asked += [f"{key}.recipe" if key == "synthesis" else key for key in typed if key != "task"]
    refused = {k: text for k, text in changes.items() if is_same_version or section_of(k, asked)}
    if refused:
        decisive = [refused[key] for key in _DECISIVE if key in refused and key in given]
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
    values = {key: one for key, one in new.items() if key not in changes}
    values |= {key: one for key, one in leaves(kept) if key in changes}
    return resolve(validated(Settings, nested(values)))  # a kept value may make more keys count

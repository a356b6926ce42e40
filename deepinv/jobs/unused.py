"""The settings that have no effect on a job: its plan leaves them out, and a warning names them."""

from collections.abc import Collection, Iterable
from typing import Any

from deepinv.errors import setting
from deepinv.jobs.keywords import name_of
from deepinv.jobs.settings import Settings
from deepinv.options import (
    AUTO,
    IMAGE_SOURCES,
    NETWORK_SOURCES,
    ROLES,
    ModelOptions,
    NetworkOptions,
    Options,
    Recipe,
)
from deepinv.trees import leaves, section_of

_KEYS_OF_EVERY_JOB = (
    "task",
    "model",
    "seed",
    "precision",
    "share_real_images",
    "log_every",
    "dry_run",
)
_SWITCHED_OFF: tuple[Any, ...] = (False, "none", [])  # a job that lacks a feature honours these


def _foreign_keys(section: str, full: type[Options], chosen: type[Options]) -> list[str]:
    """The keys of the ``full`` schema that the ``chosen`` one lacks."""
    names = full.model_fields.keys() - chosen.model_fields.keys() - {"source", "recipe"}
    return [f"{section}.{name}" for name in sorted(names)]


def _keys_of_other_tasks(plan: Settings) -> list[str]:
    used = (*_KEYS_OF_EVERY_JOB, *plan.task.shared_keys)
    keys = {key[:2] for key, _ in leaves(plan.model_dump(by_alias=True, warnings=False))}
    keys |= {(role, "options") for role in ROLES}  # an empty dict has no leaf
    return [".".join(key) for key in sorted(keys) if section_of(key, used) is None]


def _unused_network_keys(
    plan: Settings, role: str, is_loaded: bool, is_module: bool
) -> dict[str, str]:
    options: NetworkOptions = getattr(plan, role)
    if not is_loaded:
        has_none = options.source == "none" and role != "student"
        return {role: f"{role}=none" if has_none else f"task={plan.task.name}"}
    if is_module:
        keys = [f"{role}.source", *_foreign_keys(role, NetworkOptions, ModelOptions)]
        return dict.fromkeys(keys, f"{role}=a module")
    keys = _foreign_keys(role, NetworkOptions, NETWORK_SOURCES[options.source])
    unused = dict.fromkeys(keys, f"{role}={options.source}")
    if options.weights is None:
        cause = f"{name_of((role, 'weights'))}=null"
        unused |= dict.fromkeys([f"{role}.weights_key", f"{role}.trust_pickle"], cause)
    return unused


def _unused_synthesis_keys(recipe: Recipe) -> dict[str, str]:
    if recipe.source == AUTO:  # the job makes no images
        return {}
    keys = _foreign_keys("synthesis", Recipe, IMAGE_SOURCES[recipe.source])
    if recipe.source == "tensor":
        keys.append("synthesis.recipe")
    if not recipe.is_optimised:
        keys += ["compile", "statistics.scope", "statistics.carry", "statistics.first_layer_weight"]
    return dict.fromkeys(keys, f"{setting('synthesis')}={recipe.source}")


def unused_keys(
    plan: Settings, loaded: Collection[str], modules: Collection[str]
) -> dict[str, str]:
    """By key or section, the setting that leaves it without effect. The first cause counts.

    ``loaded`` are the roles that have a network, of which the caller passed the ``modules``.
    """
    findings: Iterable[dict[str, str]] = (
        dict.fromkeys(_keys_of_other_tasks(plan), f"task={plan.task.name}"),
        plan.task.unused_keys(plan),
        *(_unused_network_keys(plan, role, role in loaded, role in modules) for role in ROLES),
        _unused_synthesis_keys(plan.synthesis),
    )
    unused: dict[str, str] = {}
    for finding in findings:
        for key, cause in finding.items():
            unused.setdefault(key, cause)
    return unused


def _overruled_keys(request: Settings, plan: Settings) -> dict[str, str]:
    """The keys that stay in the plan, although the value that was given has no effect."""
    overruled, task = {}, plan.task
    scaled = task.effort_keys()
    if not scaled:
        overruled["task.effort"] = f"task={task.name}"
    elif scaled <= request.task.model_fields_set and not task.is_quick():
        overruled["task.effort"] = f"{setting('steps')}={request.task.given()['steps']}"
    asked, chosen = request.synthesis, plan.synthesis
    if chosen.source == "drawn" and not {asked.source, asked.recipe} <= {AUTO, "drawn"}:
        overruled["synthesis"] = "this model, whose images are drawn"
    return overruled


def unused_warnings(request: Settings, plan: Settings, unused: dict[str, str]) -> list[str]:
    """One line for each cause, with the keys that were given to no effect."""
    causes = unused | _overruled_keys(request, plan)
    given_in_vain: dict[str, list[str]] = {}
    for key, value in leaves(request.given()):
        section = section_of(key, causes)
        if section is None or value in _SWITCHED_OFF:
            continue
        is_choice = key[1:] in (("source",), ("recipe",))  # which is typed as in model=timm
        text = str(value).lower() if isinstance(value, bool) else value
        word = f"{name_of(key[:1] if is_choice else key)}={text}"
        given_in_vain.setdefault(causes[section], []).append(word)
    return [f"{', '.join(words)}: not used with {cause}" for cause, words in given_in_vain.items()]

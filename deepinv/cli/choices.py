"""Give Hydra the schema's keys and the choices of each group, and read back what the user set."""

from collections.abc import Collection
from typing import Any, get_args

from hydra.core.config_store import ConfigStore

from deepinv.options import AUTO, ROLES, TASKS, Source, Tree, leaves, merged, recipes, validated
from deepinv.privacy import without_secrets
from deepinv.runs.config import Config


def defaults_of(task: str) -> Tree:
    """Every key of a task, with those of the loss terms that only a recipe has."""
    tree = validated(Config, {"task": {"name": task}}).model_dump(
        mode="json", by_alias=True, warnings=False
    )
    for recipe in recipes().values():
        terms = {name: {"weight": AUTO} for name in recipe.get("terms", ())}
        tree = merged({"synthesis": {"terms": terms}}, tree)
    return tree


def register_choices() -> None:
    store = ConfigStore.instance()
    for name in TASKS:
        store.store(name, (tree := defaults_of(name)).pop("task"), "task")
    store.store("settings", tree, package="_global_")
    for name in (AUTO, *recipes()):
        store.store(name, {"recipe": name}, "synthesis")
    for role in ROLES:
        for source in get_args(Source) + ("none",) * (role != "model"):
            store.store(source, {"source": source}, role)


def checked(composed: Any, typed: Collection[str]) -> Config:
    """The request in Hydra's ``composed`` config: what is typed, or is no default."""
    without_secrets(composed)  # from here on, the output streams know them

    def given(values: Tree, usual: Tree, above: str) -> Tree:
        kept: Tree = {}
        for name, value in values.items():
            key, default = f"{above}{name}", usual.get(name, ...)
            if isinstance(value, dict) and isinstance(default, dict) and default:
                kept |= {name: inner} if (inner := given(value, default, f"{key}.")) else {}
            elif key in (*typed, "task.name") or (value, type(value)) != (default, type(default)):
                kept[name] = value
        return kept

    task = dict(leaves(composed)).get(("task", "name"))
    return validated(Config, given(composed, defaults_of(task if task in TASKS else "distill"), ""))

"""Give Hydra the schema's keys and the choices of each group, and read back what the user set."""

from collections.abc import Collection
from typing import Any, get_args

from hydra.core.config_store import ConfigStore
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf

from deepinv.jobs.settings import task_names
from deepinv.options import AUTO, ROLES, Source, recipes, validated
from deepinv.privacy import without_secrets
from deepinv.runs.config import Config
from deepinv.runs.signals import signals
from deepinv.trees import Tree, leaves, merged

DEFAULT_TASK = "distill"


def defaults_of(task: str) -> Tree:
    """Every key of a task, with those of the loss terms that only a recipe has."""
    with signals.exiting():  # the task's module may import PyTorch
        config = validated(Config, {"task": {"name": task}})
    tree = config.model_dump(mode="json", by_alias=True, warnings=False)
    for recipe in recipes().values():
        terms = {name: {"weight": AUTO} for name in recipe.get("terms", ())}
        tree = merged({"synthesis": {"terms": terms}}, tree)
    return tree


class TaskChoices(ConfigSource):
    """The group ``task``. Unlike Hydra's own store, it loads only the choice that is made."""

    @staticmethod
    def scheme() -> str:
        return "deepinv"

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return config_path.rstrip("/") in ("", "task")

    def is_config(self, config_path: str) -> bool:
        return config_path.removesuffix(".yaml") in [f"task/{name}" for name in task_names()]

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        if config_path == "":
            return [] if results_filter == ObjectType.CONFIG else ["task"]
        return (
            task_names()
            if self.is_group(config_path) and results_filter != ObjectType.GROUP
            else []
        )

    def load_config(self, config_path: str) -> ConfigResult:
        name = config_path.removeprefix("task/").removesuffix(".yaml")
        config = OmegaConf.create(defaults_of(name)["task"])
        return ConfigResult(self.provider, self.full_path(), config, header={"package": None})


def register_choices() -> None:
    Plugins.instance().register(TaskChoices)
    store, shared = ConfigStore.instance(), defaults_of(DEFAULT_TASK)
    del shared["task"]
    store.store("settings", shared, package="_global_")
    for name in (AUTO, *recipes()):
        store.store(name, {"recipe": name}, "synthesis")
    for role in ROLES:
        for source in get_args(Source):
            store.store(source, {"source": source}, role)
        if role != "model":
            store.store("none", {"source": "none"}, role)


def _given(values: Tree, defaults: Tree, typed: Collection[str], above: str = "") -> Tree:
    """Those of the ``values`` that are ``typed``, or are not their ``defaults``."""
    given: Tree = {}
    for name, value in values.items():
        key, default = f"{above}{name}", defaults.get(name, ...)
        if isinstance(value, dict) and isinstance(default, dict) and default:
            section = _given(value, default, typed, f"{key}.")
            if section:
                given[name] = section
        elif key in typed or value != default or type(value) is not type(default):
            given[name] = value
    return given


def checked(composed: Any, typed: Collection[str]) -> Config:
    """The request in Hydra's ``composed`` config."""
    without_secrets(composed)  # from here on, the output streams know them
    task = dict(leaves(composed)).get(("task", "name"))
    defaults = defaults_of(task if task in task_names() else DEFAULT_TASK)
    return validated(Config, _given(composed, defaults, [*typed, "task.name"]))

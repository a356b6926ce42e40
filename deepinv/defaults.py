"""The defaults of every job. They are written once, in ``conf/``, and read here without Hydra."""

import re
from collections.abc import Mapping
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Any

import yaml

Settings = dict[str, Any]

_parsed = cache(yaml.safe_load)


def conf_folder() -> Path:
    """``conf/``, which is inside the package in a wheel and beside it in a checkout."""
    package = Path(__file__).resolve().parent
    return package / "conf" if (package / "conf").is_dir() else package.parent / "conf"


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> Settings:
    """``base`` with ``changes`` applied at every depth."""
    result = dict(base)
    for key, value in changes.items():
        is_section = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        result[key] = merged(base[key], value) if is_section else value
    return result


def _read(name: str) -> Settings:
    return deepcopy(_parsed((conf_folder() / f"{name}.yaml").read_text(encoding="utf-8")))


def defaults_of(name: str) -> Settings:
    """The keys of one file, such as ``task/invert``, over those of the neighbours it extends."""
    own, base = _read(name), Settings()
    for entry in own.pop("defaults", []):
        if isinstance(entry, str) and entry != "_self_":
            base = merged(base, defaults_of(f"{name.rpartition('/')[0]}/{entry}"))
    return merged(base, own)


def recipe_names() -> list[str]:
    return sorted(path.stem for path in conf_folder().glob("synthesis/*.yaml"))


def recipes_of(source: str) -> list[Settings]:
    """The defaults of each recipe whose images come from ``source``."""
    recipes = (defaults_of(f"synthesis/{name}") for name in recipe_names())
    return [one for one in recipes if one["source"] == source]


def _recipe_of(files: list[str]) -> str:
    """The recipe that the defaults lists of ``files`` choose, as Hydra reads them."""
    choices: Settings = {
        re.split("[ /]", key.partition("@")[0])[-1]: value
        for name in files
        for entry in _read(name).get("defaults", [])
        if isinstance(entry, dict)
        for key, value in entry.items()
    }
    selects = re.fullmatch(r"\$\{oc\.select:(\w+),(\w+)\}", choices["synthesis"])
    return str(choices.get(selects[1], selects[2]) if selects else choices["synthesis"])


def job_defaults(task: str, student: str | None = None, recipe: str | None = None) -> Settings:
    """The defaults of ``task``, for a kind of student and a recipe of synthesis if given."""
    pairing = f"pairing/{task}-{student}"
    files = ["config", *([f"student/{student}"] if student else []), f"task/{task}"]
    files += [pairing] if (conf_folder() / f"{pairing}.yaml").exists() else []
    sections = {
        "task": defaults_of(f"task/{task}"),
        "synthesis": defaults_of(f"synthesis/{recipe or _recipe_of(files)}"),
    }
    settings = defaults_of("config") | sections
    return merged(settings, defaults_of(pairing)) if pairing in files else settings

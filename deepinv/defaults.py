"""The defaults of every job. They are written once, in ``conf/``, and read here without Hydra."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

Settings = dict[str, Any]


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
    return yaml.safe_load((conf_folder() / f"{name}.yaml").read_text(encoding="utf-8"))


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


def job_defaults(task: str, student: str | None = None, recipe: str | None = None) -> Settings:
    """The defaults of ``task``, for a kind of student and a recipe of synthesis if given."""
    pairing = f"pairing/{task}-{student}"
    files = ["config", *([f"student/{student}"] if student else []), f"task/{task}"]
    files += [pairing] if (conf_folder() / f"{pairing}.yaml").exists() else []
    entries = [
        one for name in files for one in _read(name).get("defaults", []) if type(one) is dict
    ]
    recipes = [name for one in entries for key, name in one.items() if key.endswith("synthesis")]
    sections = {
        "task": defaults_of(f"task/{task}"),
        "synthesis": defaults_of(f"synthesis/{recipe or recipes[-1]}"),
    }
    settings = defaults_of("config") | sections
    return merged(settings, defaults_of(pairing)) if pairing in files else settings

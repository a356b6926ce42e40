"""Compare a command's config with the one that its run folder saved."""

import hashlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from deepinv.defaults import conf_folder
from deepinv.privacy import is_hidden, with_secrets, without_secrets
from deepinv.runs.config import Config, parse
from deepinv.version import __version__

# These only run or watch a job otherwise.
_FREE = ["output_dir", "log_every", "checkpoint_every", "eval", "wandb", "task.micro_batch"]
_FREE += ["share_real_images"]
# These say which job it is. No new default changes them, so a difference is the user's.
_IDENTITY = ["task.name", "task.control", "task.data", "task.classes", "seed", "controls"]
_IDENTITY += ["synthesis.data", "statistics.targets", "eval.data", "model", "verifier", "prior"]
_IDENTITY += [f"student.{key}" for key in ("source", "name", "factory", "options", "weights")]


def flat_keys(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from flat_keys(inner, f"{key}.{name}" if key else str(name))
    else:
        yield key, str(value.resolve()) if isinstance(value, Path) else value


def _is_under(key: str, sections: Collection[str]) -> bool:
    return any(f"{key}.".startswith(f"{section}.") for section in sections)


def _settings(config: Config) -> dict[str, Any]:
    """As nested dicts, in which a network that is absent has no keys."""
    settings = config.model_dump(by_alias=True)
    for role in ("verifier", "prior"):
        if settings[role] is None or settings[role]["source"] == "none":
            del settings[role]
    return settings


def differences(saved: Config, given: Config) -> dict[str, str]:
    """The keys that make ``given`` another job, each with the text ``key=given (was saved)``."""
    old, new = (
        {key: without_secrets(value, key) for key, value in flat_keys(_settings(one))}
        for one in (saved, given)
    )
    keys = [key for key in old | new if not _is_under(key, _FREE)]
    if old["task.name"] != new["task.name"]:
        keys = ["task.name"]
    elif given.controls and new.get("task.data") is None:
        keys.append("eval.data")  # the real control learns from it
    return {
        key: f"{key}={_text(new.get(key))} (was {_text(old.get(key))})"
        for key in keys
        if old.get(key) != new.get(key) and not any(is_hidden(one.get(key)) for one in (old, new))
    }


def _text(value: Any) -> str:
    return "null" if value is None else str(value)


def defaults_digest() -> str:
    """A name for this version's defaults. Experiment files are left out: users edit those."""
    digest = hashlib.blake2b(__version__.encode(), digest_size=8)
    for path in sorted(conf_folder().rglob("*.yaml")):
        digest.update(b"" if path.parent.name == "experiment" else path.read_bytes())
    return digest.hexdigest()


def is_asked_for(key: str, typed: Collection[str]) -> bool:
    """Whether the command sets ``key``, where otherwise a default does."""
    chosen = [f"{one}.source" if one in ("synthesis", "student") else one for one in typed]
    return _is_under(key, [*_IDENTITY, *(one for one in chosen if one != "task")])


def on_saved_settings(saved: Config, given: Config) -> Config:
    """``saved``, run and watched as ``given`` says."""
    old, new = (one.model_dump(by_alias=True) for one in (saved, given))
    for section, _, key in (one.rpartition(".") for one in _FREE):
        if key in (source := new[section] if section else new):
            (old[section] if section else old)[key] = source[key]
    return parse(with_secrets(old, new))

"""Which changes of settings make another job, and which only run or watch it otherwise."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from deepinv.config import Config

_FREE = ("output_dir", "log_every", "checkpoint_every", "eval", "wandb", "task.micro_batch")


def _flat(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _flat(inner, f"{key}.{name}" if key else str(name))
    else:
        yield key, value.resolve() if isinstance(value, Path) else value


def differences(saved: Config, given: Config) -> list[str]:
    """Each as ``key=given (was saved)``."""
    old, new = (dict(_flat(one.model_dump(by_alias=True))) for one in (saved, given))
    keys = [key for key in old | new if not {key, key.partition(".")[0]} & {*_FREE}]
    if old["task.name"] != new["task.name"]:
        keys = ["task.name"]
    elif given.controls and new.get("task.data") is None:
        keys.append("eval.data")  # the real control learns from it
    return [
        f"{key}={_text(new.get(key))} (was {_text(old.get(key))})"
        for key in keys
        if old.get(key) != new.get(key)
    ]


def _text(value: Any) -> str:
    return "null" if value is None else str(value)

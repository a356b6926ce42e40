"""The Python keywords that stand for the keys of the settings, in requests and in messages."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from deepinv.errors import setting
from deepinv.jobs.settings import Settings
from deepinv.options import ROLES, ModelOptions, validated
from deepinv.trees import Key, Tree, merged

# The keywords of these sections' keys begin with the section's name, as in eval_data.
_PREFIXED = ("synthesis", "statistics", "jvp", "eval", "hardware")
# The model's classes are class_names, since the task has classes too.
_MODEL_KEYWORDS = {*ModelOptions.model_fields, "inputs"} - {"classes"}


def _key_of(keyword: str) -> Key:
    section, _, name = keyword.partition("_")
    if keyword in Settings.model_fields:
        return (keyword,)
    if keyword == "class_names":
        return "model", "classes"
    if keyword in _MODEL_KEYWORDS:
        return "model", keyword
    return (section, name) if section in _PREFIXED else ("task", keyword)


def keyword_of(key: Key) -> str:
    """The Python keyword for a key, followed by any place inside its value."""
    section, *rest = key
    if key[:2] == ("model", "classes"):
        return "class_names"
    if rest and section in ("task", "model"):
        return ".".join(rest)
    if rest and section in _PREFIXED:
        return f"{section}_{'.'.join(rest)}"
    return ".".join(key)


def name_of(key: Key) -> str:
    """A key as the user would write it, on the command line or in Python."""
    if key[0] in ROLES and key[0] != "model":  # Python gives these as dicts, with the same keys
        return ".".join(key)
    keyword, dot, inner = keyword_of(key).partition(".")
    return setting(keyword) + dot + inner


def request_of(task: str | Mapping[str, Any], keywords: Mapping[str, Any]) -> Settings:
    """The settings that the keywords stand for. ``None`` leaves one to its default."""
    tree: Tree = {"task": {"name": task} if isinstance(task, str) else dict(task)}
    for keyword, value in keywords.items():
        if value is None:
            continue
        if hasattr(value, "tolist"):  # a tensor or an array
            value = value.tolist()
        if keyword in ("mean", "std"):
            value = np.ravel(value).tolist()
        if keyword == "synthesis" and isinstance(value, str):
            value = {"recipe": value}
        for name in reversed(_key_of(keyword)):
            value = {name: value}
        tree = merged(tree, value)
    return validated(Settings, tree, name_of)

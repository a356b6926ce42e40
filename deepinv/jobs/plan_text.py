"""The plan as a job prints it."""

import json
import math
from collections.abc import Sequence
from textwrap import TextWrapper
from typing import Any

from deepinv.errors import setting
from deepinv.jobs.stage import Setup, Stage
from deepinv.models.outputs.kind import OutputKind
from deepinv.privacy import without_secrets
from deepinv.trees import leaves

_LONGEST_LIST = 20  # values. Of a longer one, such as the classes, only the length is shown


def _shown(value: Any) -> str:
    if isinstance(value, list) and len(value) > _LONGEST_LIST:
        return f"({len(value)} of them)"
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))


def _guess_text(kind: OutputKind) -> str:
    """Why the output is read as that ``kind``, and how to say otherwise."""
    key = setting("output")
    if kind.also:
        choices = f"{key}={kind.name} or {kind.also.name}"
        return f"The kind is unclear: {kind.reason}. A result must pass as both, or set {choices}"
    return f"It is read so because {kind.reason}. If that is wrong, set {key}"


def plan_text(setup: Setup, stages: Sequence[Stage]) -> str:
    """The settings by section, how the model is read, and the plan's notes."""
    words_by_section: dict[str, list[str]] = {}
    for key, value in leaves(without_secrets(setup.plan.given("json"))):
        section, inner = (key[0], key[1:]) if len(key) > 1 else ("", key)
        words_by_section.setdefault(section, []).append(f"{'.'.join(inner)}={_shown(value)}")
    lines = ["plan:"]
    for section, words in words_by_section.items():
        wrapper = TextWrapper(
            width=100,
            initial_indent=f"  {section:<12}",
            subsequent_indent=" " * 14,
            break_long_words=False,
            break_on_hyphens=False,
        )
        lines += wrapper.wrap(" ".join(words))

    model = setup.original
    size = "x".join(map(str, model.input_size))
    reading = f"{model.name}: input {size}, output read as {model.kind.name}"
    sources = [f"images from {stage.image_source}" for stage in stages if stage.image_source]
    lines.append("; ".join([reading, *sources]))
    if model.kind.reason:
        lines.append(_guess_text(model.kind))
    return "\n".join([*lines, *setup.probes.networks.notes, *setup.probes.notes])


def duration_text(seconds: float) -> str:
    if seconds == math.inf:
        return "until it is stopped"
    if seconds < 90:
        return f"{max(5, 5 * round(seconds / 5))} seconds"
    if seconds < 2 * 3600:
        return f"{seconds / 60:.0f} minutes"
    return f"{seconds / 3600:.0f} hours"

"""Read class names from a file, and find a class by any spelling of its name or by its index.

The settings are checked with this module, so it must not import PyTorch.
"""

import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from deepinv.errors import UserError, setting

_GAP = r"(?:\s*[:,;=]\s*|\s*[-.)]\s+|\s+)"
_NUMBERED = (
    re.compile(rf"(?P<number>[0-9]+){_GAP}(?P<name>.+)"),
    re.compile(rf"(?P<name>.+?){_GAP}(?P<number>[0-9]+)"),
)
_AFTER_WORDNET_ID = re.compile(rf"(n[0-9]{{8}}){_GAP}(.+)")


def _lines(text: str) -> list[str]:
    """Those that are not blank, or a line for each entry of a JSON or Python list or dict."""
    lines = text.splitlines()
    with suppress(yaml.YAMLError):
        if text.lstrip().startswith(("[", "{")):
            entries = yaml.load(text.replace("\t", " "), yaml.BaseLoader)  # all values stay text
            lines = [
                f"{key}: {' '.join(map(str, value)) if isinstance(value, list) else value}"
                for key, value in (
                    entries.items() if isinstance(entries, dict) else enumerate(entries)
                )
            ]
    return list(filter(None, map(str.strip, lines)))


def _in_numbered_order(lines: list[str]) -> list[str] | None:
    """The names without their numbers, or ``None`` unless each line has a class's number."""
    for pattern in _NUMBERED:
        found = [match for match in map(pattern.fullmatch, lines) if match]
        pairs = sorted((int(one["number"]), one["name"].strip("\"'")) for one in found)
        numbers, names = [number for number, _ in pairs], [name for _, name in pairs]
        # In "1 euro", "2 euro" and in "7 up", "747 jet", the numbers are parts of the names.
        if len(found) < len(lines) or 2 * len(set(names)) <= len(names) or numbers[0] > 1:
            continue
        for expected, (number, name) in enumerate(pairs, numbers[0]):
            if number != expected:
                raise ValueError(
                    f"its lines are numbered, but {name} has {number} where {expected} is due. "
                    "Give each of the model's outputs one line, or give the names as a list"
                )
        indices = list(map(str, numbers))
        if names != indices and set(names) == set(indices):
            raise ValueError("either column could be the index. Give the names alone, in order")
        return names
    return None


def read_class_file(value: Any) -> Any:
    """A path stands for the names in its file, in the order of their numbers if they have any."""
    if not isinstance(value, str | Path):
        return value
    try:
        content = Path(value).expanduser().read_bytes()
        lines = _lines(content.decode(json.detect_encoding(content)))  # by its BOM, or UTF-8
    except (OSError, UnicodeError) as error:
        raise ValueError(
            f"give a list, or a UTF-8 file with a name on each line: {error}"
        ) from error
    has_heading = len(lines) > 2 and re.fullmatch(r"#.*|\D+[,;\t]\D+", lines[0])
    return (len(lines) > 1 and _in_numbered_order(lines[1:] if has_heading else lines)) or lines


def split_wordnet_ids(classes: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
    """The names and the ids of classes that are all given like ``n01440764 tench``."""
    found = [match for match in map(_AFTER_WORDNET_ID.fullmatch, classes) if match]
    if len(found) < len(classes):
        return classes, []
    return [one[2] for one in found], [one[1] for one in found]


def plain(name: str) -> str:
    """Without letter case, accents, spaces and punctuation."""
    letters = unicodedata.normalize("NFKD", name).casefold()
    return "".join(filter(str.isalnum, letters)) or name


class ClassNames:
    """A model's class names, which may be mere indices."""

    def __init__(self, classes: Sequence[str]) -> None:
        self.classes = classes
        self.are_given = list(classes) != [str(index) for index in range(len(classes))]
        self._by_plain, self._by_first = defaultdict(list), defaultdict(list)
        for index, name in enumerate(classes):
            self._by_plain[plain(name)].append(index)
            self._by_first[plain(name.split(",")[0])].append(index)

    def find(self, name: str) -> list[int]:
        """The classes of that name, or with the same first synonym. An exact spelling wins."""
        if not self.are_given:
            return []
        first = self._by_first.get(plain(name.split(",")[0]), [])
        found = self._by_plain.get(plain(name), first)
        return [index for index in found if self.classes[index] == name] or found


def class_index(given: int | str, classes: Sequence[str]) -> int:
    found = ClassNames(classes).find(given) if isinstance(given, str) else []
    if not found and str(given).isdecimal() and int(given) < len(classes):
        return int(given)
    subject = f"{setting('classes')} has {given}"
    if len(found) > 1:
        raise UserError(f"{subject}, which names classes {found}. Give an index")
    if not found:
        raise UserError(
            f"{subject}, which is neither the name of a class nor an index from 0 to "
            f"{len(classes) - 1}"
        )
    return found[0]

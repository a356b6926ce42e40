"""Find a class by any spelling of its name, or by its index."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

from deepinv.errors import UserError, setting
from deepinv.models.class_files import GAP, WORDNET_ID

_AFTER_WORDNET_ID = re.compile(rf"({WORDNET_ID}){GAP}(.+)")


def split_wordnet_ids(classes: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
    """The names and the ids of classes that are all given like ``n01440764 tench``."""
    found = [match for match in map(_AFTER_WORDNET_ID.fullmatch, classes) if match]
    if len(found) < len(classes):
        return classes, []
    return [match[2] for match in found], [match[1] for match in found]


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

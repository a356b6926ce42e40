"""Find a class by its name, however it is spelled, or by its index."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence

from deepinv.errors import UserError, setting


def plain(name: str) -> str:
    """Without letter case, accents, spaces and punctuation."""
    letters = unicodedata.normalize("NFKD", name).casefold()
    return "".join(filter(str.isalnum, letters)) or name


class ClassNames:
    """A model's class names, which may be mere indices."""

    def __init__(self, classes: Sequence[str]) -> None:
        self._classes = classes
        self.are_given = list(classes) != [str(index) for index in range(len(classes))]
        self._by_plain = defaultdict(list)
        for index, name in enumerate(classes):
            self._by_plain[plain(name)].append(index)

    def find(self, name: str) -> list[int]:
        """The classes of that name, or of the first of its synonyms. An exact spelling wins."""
        if not self.are_given:
            return []
        found = self._by_plain.get(plain(name)) or self._by_plain.get(plain(name.split(",")[0]))
        return [index for index in found or () if self._classes[index] == name] or found or []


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

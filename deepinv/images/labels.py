"""Which of a model's classes a folder's name stands for."""

import re
import unicodedata
from collections.abc import Callable, Sequence

from deepinv.errors import UserError, setting, warn
from deepinv.models.class_names import ClassNames, plain

_WORDNET_ID = re.compile(r"(n\d{8})(?![a-z0-9])", re.IGNORECASE)
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}
_INDEX = re.compile(
    r"(?:(?:class|label)[ _-]?)?([0-9]+)(?:[ _.-]+(.*))?", re.IGNORECASE | re.DOTALL
)


def folder_name(label: int, classes: Sequence[str]) -> str:
    """The zero-padded index, then as much of the class name as any file system takes."""
    index, name = str(label).zfill(max(3, len(str(len(classes) - 1)))), classes[label]
    words = re.sub(r"[\W_]+", "_", unicodedata.normalize("NFC", name))[:48].strip("_")
    return f"{index}_{words}" if words and name != str(label) else index


def names_a_class(folder: str, names: ClassNames) -> bool:
    return bool(_WORDNET_ID.match(folder) or _readings(folder, names, {}))


def match_folders(
    folders: Sequence[str], classes: Sequence[str], wordnet_ids: Callable[[], Sequence[str]]
) -> list[int]:
    """The class of each folder, by class name, WordNet id or index, in that order."""
    names = ClassNames(classes)
    ids: dict[str, int] = {}
    if any(_WORDNET_ID.match(folder) and not names.find(folder) for folder in folders):
        ids = {name: index for index, name in enumerate(wordnet_ids())}
    numbered = [match for match in map(_INDEX.fullmatch, folders) if match and match[2]]
    if len(numbered) == len(folders) > 1 and all(
        int(k[1]) - 1 in names.find(k[2]) for k in numbered
    ):
        return [int(match[1]) - 1 for match in numbered]  # their names show that they count from 1
    readings = [_readings(folder, names, ids) for folder in folders]
    if not any(readings) and (splits := [one for one in folders if plain(one) in _SPLITS]):
        raise UserError(
            f"it holds the split(s) {', '.join(splits)}. Name the folder of one of them"
        )
    if not (names.are_given or any(readings)) and len(folders) == len(classes):
        return _in_sorted_order(folders)
    if unknown := [folder for folder, found in zip(folders, readings, strict=True) if not found]:
        raise UserError(
            f"{len(unknown)} folder(s) name none of the model's {len(classes)} classes: "
            f"{', '.join(unknown[:8])}. Name folders by class index from 0, WordNet id or class "
            f"name, or give the model's names as {setting('class_names')}"
        )
    for folder, found in zip(folders, readings, strict=True):
        if len(found) > 1:
            options = " or ".join(f"{index} ({classes[index]})" for index in found)
            raise UserError(f"folder {folder} could be class {options}. Name it by its index")
    labels = [found[0] for found in readings]
    _check_numbers(folders, labels, names)
    if not (names.are_given or ids):
        _doubt_indices(folders, labels, len(classes))
    return labels


def _readings(folder: str, names: ClassNames, ids: dict[str, int]) -> list[int]:
    if found := names.find(folder):
        return found
    if match := _WORDNET_ID.match(folder):
        known = ids.get(match[1].lower())
        return names.find(match[1]) if known is None else [known]
    if (match := _INDEX.fullmatch(unicodedata.normalize("NFKC", folder).strip())) and (
        index := int(match[1])
    ) < len(names.classes):
        named = names.find(match[2]) if match[2] else []
        return [index] if index in named else [index, *named]
    return []


def _check_numbers(folders: Sequence[str], labels: Sequence[int], names: ClassNames) -> None:
    """Classes that are named by numbers make a numbered folder mean two things."""
    numbered = [pair for pair in zip(folders, labels, strict=True) if pair[0].isdecimal()]
    if not (moved := [(folder, label) for folder, label in numbered if int(folder) != label]):
        return
    folder, label = moved[0]
    if others := [other for other, _ in numbered if not names.find(other)]:
        raise UserError(
            f"folder {folder} is the name of class {label}, but {others[0]} is only an index. "
            "Name all folders the same way"
        )
    warn(f"folders are read as class names, not as indices: {folder} is class {label}")


def _doubt_indices(folders: Sequence[str], labels: Sequence[int], count: int) -> None:
    """With no class names to check against, say where training may have counted otherwise."""
    in_text_order = [label for _, label in sorted(zip(folders, labels, strict=True))]
    if len(folders) == count and in_text_order != sorted(labels):
        warn(
            "folders are read as class indices. If the model was trained on them in sorted order "
            f"(0, 1, 10, 11, 2), as by torchvision's ImageFolder, give that as "
            f"{setting('class_names')}"
        )
    elif min(labels) == 1:
        warn("folders are read as class indices from 0, and the first here is 1")


def _in_sorted_order(folders: Sequence[str]) -> list[int]:
    """The labels that torchvision's ImageFolder gives, if letter case does not change them."""
    order = sorted(folders)
    if order != sorted(folders, key=str.casefold):
        raise UserError(
            "the model has no class names, and the order of the folders depends on letter case. "
            f"Give the names as {setting('class_names')}"
        )
    warn(
        "the model has no class names, so folders count in sorted order, from "
        f"{order[0]} to {order[-1]}. Give {setting('class_names')} if it was trained on "
        "another order"
    )
    return [order.index(folder) for folder in folders]

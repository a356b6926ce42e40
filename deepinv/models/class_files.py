"""Read class names from a file: plain or numbered lines, a table, JSON or YAML.

The settings are checked with this module, so it must not import PyTorch.
"""

import csv
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

GAP = r"(?:\s*[:,;=]\s*|\s*[-.)]\s+|\s+)"  # between a name and its number or id
WORDNET_ID = "n[0-9]{8}"
_NUMBERED = (
    re.compile(rf"(?P<number>[0-9]+){GAP}(?P<name>.+)"),
    re.compile(rf"(?P<name>.+?){GAP}(?P<number>[0-9]+)"),
)
# What columns and keys are called, in lower case and without punctuation. The likeliest is first.
_NAME_HEADINGS = (
    *("name", "classname", "labelname", "categoryname", "displayname"),
    *("class", "label", "category"),
)
_INDEX_HEADINGS = (
    *("index", "idx", "classindex", "classidx", "labelindex", "trainid"),
    *("classid", "labelid", "categoryid", "id", "class", "label"),
)
_LIST_KEYS = (
    *("names", "classnames", "labelnames", "id2label", "classes", "categories", "labels"),
    *("label2id", "classtoidx"),
)
_TITLE = re.compile(r"(.*[\s_])?(classes|labels|names|categories)|.+\w:", re.IGNORECASE)
_DOCUMENT_SUFFIXES = (".json", ".yaml", ".yml")
_TABLE_SUFFIXES = (".csv", ".tsv")
_DOCUMENT_LINE = re.compile(r"^(- +\S|---$|\w+: *\[|\w+: *\n[ \t]+\S)", re.MULTILINE)
_ADVICE = "Give the names alone, one on each line, in the order of the model's outputs"

Row = Sequence[str]


def _word(heading: str) -> str:
    return "".join(filter(str.isalnum, heading.lower()))


def _are_integers(cells: Sequence[str]) -> bool:
    return all(re.fullmatch("[0-9]+", cell) for cell in cells)


def _are_alike(names: Sequence[str]) -> bool:
    """True of what is left of "1 euro" and "2 euro" without the numbers."""
    return 2 * len(set(names)) <= len(names)


def _by_number(numbers: Sequence[str], names: Sequence[str]) -> list[str]:
    """``names`` in the order of their ``numbers``, which must count up from 0 or 1."""
    pairs = sorted(zip(map(int, numbers), names, strict=True))
    for expected, (number, name) in enumerate(pairs, min(pairs[0][0], 1)):
        if number != expected:
            raise ValueError(
                f"its lines are numbered, but {name} has {number} where {expected} is due. "
                "Give each of the model's outputs one line, or give the names as a list"
            )
    return [name for _, name in pairs]


def _from_numbered_lines(lines: Sequence[str]) -> list[str] | None:
    """The names without their numbers, or ``None`` unless each line has a class's number."""
    for pattern in _NUMBERED:
        matches = [match for match in map(pattern.fullmatch, lines) if match]
        if len(matches) < max(len(lines), 2):
            continue
        numbers = [match["number"] for match in matches]
        names = [match["name"].strip("\"'") for match in matches]
        if _are_alike(names) or min(map(int, numbers)) > 1:  # as in "7 up" and "747 jet"
            continue
        if names != numbers and set(names) == set(numbers):
            raise ValueError(f"either column could be the index. {_ADVICE}")
        return _by_number(numbers, names)
    return None


def _name_column(heading: Row, columns: Sequence[Row]) -> Row:
    """The column that is headed as the names, or the only one of text, after any WordNet ids."""
    ids = [cells for cells in columns if all(re.fullmatch(WORDNET_ID, cell) for cell in cells)]
    texts = [cells for cells in columns if cells not in ids and any(map(_has_letters, cells))]
    headed = dict(zip(map(_word, heading), columns, strict=False))
    named = [headed[word] for word in _NAME_HEADINGS if word in headed]
    candidates = [cells for cells in named if cells in texts][:1] or texts or ids or named[:1]
    if len(candidates) != 1:
        first_row = ", ".join(cells[0] for cells in columns)
        raise ValueError(
            f"it is unclear which column holds the name in {first_row!r}. Head that column 'name'"
        )
    names = candidates[0]
    if ids and names not in ids:
        return [f"{wordnet_id} {name}" for wordnet_id, name in zip(ids[0], names, strict=True)]
    return names


def _has_letters(cell: str) -> bool:
    return any(map(str.isalpha, cell))


def _from_table(heading: Row, rows: Sequence[Row]) -> list[str]:
    """The names, in the order of the column of indices if there is one."""
    columns = list(zip(*rows, strict=True))
    names = _name_column(heading, columns)
    integers = [cells for cells in columns if cells is not names and _are_integers(cells)]
    headed = dict(zip(map(_word, heading), columns, strict=False))
    for word in _INDEX_HEADINGS:
        if word in headed and headed[word] in integers:
            return _by_number(headed[word], names)
    # Other numbers may be counts or colours. Without a heading, the first are meant as indices.
    indices = [cells for cells in integers if min(map(int, cells)) <= 1]
    if heading:
        indices = [cells for cells in indices if _counts_up(cells)]
    elif len(columns) > 2:
        indices = [cells for cells in indices if _counts_up(cells) or cells is columns[0]]
    orders = {tuple(_by_number(cells, names)) for cells in indices}
    if len(orders) > 1:
        raise ValueError("several columns could be the index. Head the right one 'index'")
    if orders:
        return list(orders.pop())
    if not heading and any(list(cells) != sorted(cells, key=int) for cells in integers):
        raise ValueError(
            f"the numbers in lines such as {', '.join(rows[0])!r} are no indices from 0 or 1. "
            f"{_ADVICE}"
        )
    return list(names)


def _counts_up(cells: Row) -> bool:
    numbers = sorted(map(int, cells))
    return numbers == list(range(numbers[0], numbers[0] + len(numbers)))


def _is_heading(rows: Sequence[Row]) -> bool:
    """Whether the first row of a table names its columns."""
    first, *others = rows
    if not first[0]:  # pandas leaves the heading of its index empty
        return True
    for cell, column in zip(first, zip(*others, strict=True), strict=True):
        if _are_integers(column) and not _are_integers([cell]):
            return True
    is_named = any(_word(cell) in _NAME_HEADINGS for cell in first)
    return is_named and not any(cell.isdecimal() for cell in first)


def _from_delimited_lines(lines: Sequence[str]) -> list[str] | None:
    """``None`` unless the lines are a table. Names may hold commas, as in "tench, Tinca tinca"."""
    for delimiter in "\t;,":
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        rows = [[cell.strip() for cell in row] for row in reader]
        widths = {len(row) for row in rows}
        if len(rows) != len(lines) or len(widths) > 1 or widths == {1}:
            continue
        if len(rows) == 1:
            return list(filter(None, rows[0]))
        if _is_heading(rows):
            return _from_table(rows[0], rows[1:])
        columns = list(zip(*rows, strict=True))
        texts = [cells for cells in columns if any(map(_has_letters, cells))]
        if len(texts) == len(columns):
            return None
        if texts and not all(map(_are_alike, texts)):
            return _from_table([], rows)
    return None


def _without_comments(lines: list[str]) -> list[str]:
    """A recogniser's symbol "#" is no comment, and nor are hashtags."""
    lines = [line for line in lines if not re.match(r"#+\s+\S", line)]
    hashed = [line for line in lines if re.match(r"#\S", line)]
    return lines[1:] if hashed == lines[:1] else lines


def _without_title(lines: list[str], suffix: str) -> list[str]:
    """Plain names, without a heading over them."""
    word = _word(lines[0])
    if word in ("name", "label") and suffix not in _TABLE_SUFFIXES and ":" not in lines[0]:
        raise ValueError(
            f"its first line, {lines[0]!r}, could be a heading or a class. Remove a heading, or "
            "put the line 'classes' above a class"
        )
    is_title = _TITLE.fullmatch(lines[0]) and not any(map(_TITLE.fullmatch, lines[1:]))
    return lines[1:] if is_title or word in (*_NAME_HEADINGS, *_LIST_KEYS) else lines


def _from_lines(text: str, suffix: str) -> list[str]:
    lines = _without_comments([line for line in text.splitlines() if line.strip()])
    if not lines:
        return []
    if names := _from_delimited_lines(lines):
        return names
    lines = _without_title([line.strip() for line in lines], suffix)
    has_heading = len(lines) > 2 and re.fullmatch(r"\D+[,;\t]\D+|(?i:id|index)\s+\D+", lines[0])
    numbered = _from_numbered_lines(lines[1:] if has_heading else lines)
    return numbered or [_unquoted(line) for line in lines]


def _unquoted(line: str) -> str:
    quoted = re.fullmatch(r"""(["'])(.+)\1,?""", line)
    return quoted[2].replace('""', '"') if quoted else line


def _from_records(records: Sequence[dict[str, Any]]) -> list[str]:
    keys = [key for key in records[0] if all(isinstance(row.get(key), str) for row in records)]
    if not keys:
        raise ValueError(f"its records have no key in common, such as 'name'. {_ADVICE}")
    return _from_table(keys, [[record[key] for key in keys] for record in records])


def _from_list(entries: list[Any]) -> list[str]:
    if all(isinstance(entry, str) for entry in entries):
        return entries
    if all(isinstance(entry, dict) for entry in entries):
        return _from_records(entries)
    is_table = all(
        isinstance(entry, list)
        and len(entry) == len(entries[0])
        and all(isinstance(cell, str) for cell in entry)
        for entry in entries
    )
    if not is_table:
        odd = next(entry for entry in entries if not isinstance(entry, str))
        raise ValueError(f"its entry {odd} is no name. {_ADVICE}")
    return _from_table([], entries)


def _from_document(content: Any) -> list[str]:
    """The names in parsed JSON or YAML, all of whose values are text."""
    if isinstance(content, list):
        return _from_list(content)
    nested = {_word(key): part for key, part in content.items() if isinstance(part, list | dict)}
    for key in _LIST_KEYS:
        if key in nested:
            return _from_document(nested[key])
    if not nested:
        lines = [f"{key}: {value}" for key, value in content.items()]
        return _from_numbered_lines(lines) or _from_table([], list(content.items()))
    if _are_integers(list(content)):
        return _by_number(list(content), [_entry_name(entry) for entry in content.values()])
    if len(content) == 1:
        return _from_document(*nested.values())
    raise ValueError(f"none of its keys {list(content)[:8]} is 'names' or 'classes'. {_ADVICE}")


def _entry_name(entry: Any) -> str:
    """The name in a record, or in a list such as Keras's ``["n01440764", "tench"]``."""
    if isinstance(entry, dict):
        texts = {key: value for key, value in entry.items() if isinstance(value, str)}
        return _name_column(list(texts), [[value] for value in texts.values()])[0]
    return " ".join(map(str, entry)) if isinstance(entry, list) else str(entry)


def _parsed(text: str, suffix: str) -> Any:
    """The content of JSON, YAML or a Python literal, with numbers as text, or else ``None``."""
    with suppress(ValueError):
        return json.loads(text, parse_int=str, parse_float=str)
    with suppress(ValueError):  # JSON Lines
        records = [json.loads(line, parse_int=str) for line in text.splitlines() if line.strip()]
        if all(isinstance(record, dict) for record in records):
            return records
    is_declared = suffix in _DOCUMENT_SUFFIXES
    if not (is_declared or text.lstrip().startswith(("[", "{")) or _DOCUMENT_LINE.search(text)):
        return None
    try:
        return yaml.load(text.replace("\t", " "), yaml.BaseLoader)
    except yaml.YAMLError as error:
        # Plain names may begin with a bracket too, as "[background]" does.
        if is_declared or re.match(r"""\s*[\[{]\s*["'{\d]""", text):
            problem = " ".join(str(error).replace('in "<unicode string>", ', "").split())
            raise ValueError(f"it is neither valid JSON nor YAML: {problem}") from error
        return None


def read_class_file(value: Any) -> Any:
    """A path stands for the names in its file, in the order of their numbers if they have any."""
    if not isinstance(value, str | Path):
        return value
    path = Path(value).expanduser()
    try:
        content = path.read_bytes()
        text = content.decode(json.detect_encoding(content))  # by its BOM, or UTF-8
    except (OSError, UnicodeError) as error:
        raise ValueError(
            f"give a list, or a UTF-8 file with a name on each line: {error}"
        ) from error
    document = _parsed(text, path.suffix.lower())
    if document and isinstance(document, list | dict):
        return _from_document(document)
    return _from_lines(text, path.suffix.lower())

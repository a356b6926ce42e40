"""Class files as people keep them."""

import pytest

from deepinv.models.class_names import read_class_file

NAMES = ["airplane", "sea lion", "3 wheeler"]


def read(folder, text):
    (folder / "classes.txt").write_text(text)
    return read_class_file(folder / "classes.txt")


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize(
    "line", ["{} {}", "{}: {}", "{},{}", "{}\t{}", "{}. {}", "{:03} - {}", '{},"{}"', "{1},{0}"]
)
def test_numbered_lines_in_any_order(tmp_path, line, first):
    lines = [line.format(first + index, NAMES[index]) for index in (2, 0, 1)]
    assert read(tmp_path, "\n".join(lines)) == NAMES


@pytest.mark.parametrize(
    "text",
    [
        "id,name\n0,airplane\n1,sea lion\n2,3 wheeler\n",
        '["airplane", "sea lion", "3 wheeler"]',
        '{\n\t"1": "sea lion",\n\t"0": "airplane",\n\t"2": "3 wheeler"\n}',
        "{0: 'airplane',\n 1: 'sea lion',\n 2: '3 wheeler'}",
        '{"sea lion": 1, "airplane": 0, "3 wheeler": 2}',
    ],
)
def test_tables_and_dicts(tmp_path, text):
    assert read(tmp_path, text) == NAMES


@pytest.mark.parametrize(
    "names",
    [
        NAMES,
        ["3", "0", "1"],
        ["1 euro", "2 euro"],
        ["stage 1", "stage 0"],
        ["30 limit", "50 zone"],
        ["001.Albatross", "002.Auklet"],
        ["[background]", "cat"],
        ["tench, Tinca tinca", "cat", "dog"],
    ],
)
def test_numbers_that_are_parts_of_names_stay(tmp_path, names):
    assert read(tmp_path, "\n".join(names)) == names


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 cat\n2 dog\n4 fish", "fish has 4 where 3 is due"),
        ("0 cat\n0 dog", "dog has 0 where 1 is due"),
        ('{"0": 1, "1": 2, "2": 0}', "either column"),
    ],
)
def test_numbers_that_do_not_settle_the_order(tmp_path, refused, text, message):
    (tmp_path / "classes.txt").write_text(text)
    refused(f"model.classes=.*classes.txt: .*{message}", f"model.classes={tmp_path}/classes.txt")

"""Class files as people keep them."""

import pytest

from deepinv.models.class_files import read_class_file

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


FORMS = {
    "comment.txt": "# CIFAR-10\nairplane\n# the animals\nsea lion\n3 wheeler",
    "heading.txt": "class_name\nairplane\nsea lion\n3 wheeler",
    "title.txt": "CIFAR-10 classes:\nairplane\nsea lion\n3 wheeler",
    "spaces.txt": "id name\n1 sea lion\n0 airplane\n2 3 wheeler",
    "quoted.txt": "'airplane',\n'sea lion',\n'3 wheeler'",
    "yaml.txt": "- airplane\n- sea lion\n- 3 wheeler\n",
    "list.yaml": "# ours\n- airplane\n- 'sea lion'\n- 3 wheeler # rare\n",
    "yolo.yaml": "path: ../x\nnc: 3\nnames:\n  1: sea lion\n  0: airplane\n  2: 3 wheeler\n",
    "yolo5.yaml": "train: [a, b]\nnames: [airplane, sea lion, 3 wheeler]\n",
    "column.csv": 'name\r\n"airplane"\r\n"sea lion"\r\n"3 wheeler"\r\n',
    "row.csv": "airplane, sea lion, 3 wheeler\n",
    "pandas.csv": ",name\n0,airplane\n1,sea lion\n2,3 wheeler\n",
    "pandas_list.csv": ",0\n0,airplane\n1,sea lion\n2,3 wheeler\n",
    "pandas_sorted.csv": ",id,name\n0,2,3 wheeler\n1,0,airplane\n2,1,sea lion\n",
    "quote_all.csv": '"2","3 wheeler"\n"1","sea lion"\n"0","airplane"\n',
    "three.csv": "id,name,count\n0,airplane,500\n1,sea lion,500\n2,3 wheeler,500\n",
    "three_bare.csv": "1,sea lion,0\n0,airplane,7\n2,3 wheeler,500\n",
    "excel.csv": "\ufeffGroup;Class Name;Index\nb;sea lion;1\na;airplane;0\na;3 wheeler;2\n",
    "counts.tsv": "name\tcount\nairplane\t9\nsea lion\t4\n3 wheeler\t7\n",
    "rare.csv": "name,count\nairplane,9\nsea lion,1\n3 wheeler,7\n",
    "colours.csv": "r,g,b,name\n0,0,0,airplane\n128,0,0,sea lion\n0,128,0,3 wheeler\n",
    "records.json": '[{"id": 2, "name": "3 wheeler"}, {"id": 0, "name": "airplane"},'
    '{"id": 1, "name": "sea lion", "colour": [1, 2]}]',
    "records.jsonl": '{"label": "airplane"}\n{"label": "sea lion"}\n{"label": "3 wheeler"}\n',
    "coco.json": '{"images": [], "categories": [{"supercategory": "x", "id": 2, "name": "sea lion"}'
    ', {"supercategory": "y", "id": 1, "name": "airplane"},'
    '{"supercategory": "y", "id": 3, "name": "3 wheeler"}]}',
    "config.json": '{"depths": [1], "id2label": {"1": "sea lion", "0": "airplane", '
    '"2": "3 wheeler"}}',
    "pairs.json": '[[1, "sea lion"], [0, "airplane"], [2, "3 wheeler"]]',
    "keyed.json": '{"1": {"name": "sea lion"}, "0": {"name": "airplane"}, '
    '"2": {"name": "3 wheeler"}}',
}


@pytest.mark.parametrize("name", FORMS)
def test_files_as_other_programs_save_them(tmp_path, name):
    (tmp_path / name).write_text(FORMS[name], encoding="utf-8")
    assert read_class_file(tmp_path / name) == NAMES


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ('0,"tench, Tinca"\n1,cat', ["tench, Tinca", "cat"]),
        ("tench, Tinca\ngoldfish, Carassius", ["tench, Tinca", "goldfish, Carassius"]),
        ("- no\n- 007\n- null", ["no", "007", "null"]),
        ('#\n-\n"\n,\na', ["#", "-", '"', ",", "a"]),
        ("#cats\n#dogs", ["#cats", "#dogs"]),
        ("classes\nname\ndate", ["name", "date"]),
        ("id,name\n1,30\n0,50", ["50", "30"]),
        ('{"1": ["n00000002", "b"], "0": ["n00000001", "a"]}', ["n00000001 a", "n00000002 b"]),
        ("1,n00000002,b\n0,n00000001,a", ["n00000001 a", "n00000002 b"]),
    ],
)
def test_names_that_look_like_syntax(tmp_path, text, names):
    assert read(tmp_path, text) == names


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name\ncat\ndog", "first line, 'name', could be a heading"),
        ("0,cat,pet\n1,cow,farm", "which column holds the name in '0, cat, pet'"),
        ("0,cat,1\n1,cow,0", "several columns could be the index"),
        ("id,name\n0,cat\n2,cow", "cow has 2 where 1 is due"),
        ("cat,9\ncow,4", "'cat, 9' are no indices"),
        ('["cat", "cow"', "neither valid JSON nor YAML.*line 1"),
        ('{"train": ["a"], "val": ["b"]}', "none of its keys"),
    ],
)
def test_an_ambiguous_file_is_refused_with_its_line(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)

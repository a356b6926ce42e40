"""Settings that name a file."""

import pytest

from tests.commands import (
    composed,
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", " \r\n", "\n\n"])
def test_class_names_from_a_file(tmp_path, encoding, ending):
    names = ["café", "tench, Tinca tinca", "007", "no"]
    (path := tmp_path / "labels.txt").write_bytes(ending.join([*names, ""]).encode(encoding))
    assert composed(f"model.classes='{path}'").model.classes == names


@pytest.mark.parametrize("content", [None, "café\nthé".encode("latin-1")])
def test_a_file_of_class_names_that_cannot_be_read(tmp_path, refused, content):
    if content:
        (tmp_path / "labels.txt").write_bytes(content)
    refused("model.classes=.*labels.txt: .*UTF-8 file", f"model.classes={tmp_path}/labels.txt")

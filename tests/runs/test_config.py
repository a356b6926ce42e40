"""The files in ``conf/``."""

import pytest
import yaml

from deepinv.defaults import conf_folder
from deepinv.runs.config_diff import flat_keys
from tests.commands import (
    composed,
)


@pytest.mark.parametrize(
    "path", sorted(conf_folder().glob("*/*.yaml")), ids=lambda p: f"{p.parent.name}={p.stem}"
)
def test_every_config_file_meets_the_schema(path):
    choices = [f"{path.parent.name}={path.stem}"]
    if path.parent.name == "pairing":
        names = path.stem.split("-")
        is_of_task = (conf_folder() / "task" / f"{names[0]}.yaml").exists()
        groups = ("task", "student") if is_of_task else ("experiment", "task")
        choices = list(map("{}={}".format, groups, names))
    settings = composed(*choices)
    is_global = "@package _global_" in path.read_text()
    section = settings if is_global else getattr(settings, path.parent.name)
    own = yaml.safe_load(path.read_text())
    assert section.model_dump().keys() >= own.keys() - {"defaults"}
    if path.parent.name == "pairing":  # it is optional, so a wrong name would be passed over
        assert dict(flat_keys(settings.model_dump())).items() >= dict(flat_keys(own)).items()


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

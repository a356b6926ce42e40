"""The files in ``conf/``."""

import pytest
import yaml

from deepinv.defaults import conf_folder
from tests.jobs import (
    composed,
)


@pytest.mark.parametrize(
    "path", sorted(conf_folder().glob("*/*.yaml")), ids=lambda p: f"{p.parent.name}={p.stem}"
)
def test_every_config_file_meets_the_schema(path):
    choices = [f"{path.parent.name}={path.stem}"]
    if path.parent.name == "pairing":
        choices = map("{}={}".format, ("task", "student"), path.stem.split("-"))
    settings = composed(*choices)
    is_global = "@package _global_" in path.read_text()
    section = settings if is_global else getattr(settings, path.parent.name)
    keys = yaml.safe_load(path.read_text()).keys() - {"defaults"}
    assert section.model_dump().keys() >= keys

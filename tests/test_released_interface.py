"""What released versions exported and accepted still works."""

import importlib
import inspect
import json
from operator import attrgetter

import pytest
import yaml

import deepinv
from deepinv.app import cli
from deepinv.app.config import parse
from tests.jobs import ROOT, composed

FILES = ROOT / "tests" / "files"
INTERFACE = json.loads((FILES / "interface-0.2.json").read_text())


@pytest.mark.parametrize("name", INTERFACE["signatures"])
def test_a_released_call_still_binds(name):
    released = INTERFACE["signatures"][name]
    now = inspect.signature(attrgetter(name)(deepinv)).parameters
    for position, (argument, kind, default) in enumerate(released):
        assert now[argument].kind.name == kind
        assert kind == "KEYWORD_ONLY" or list(now)[position] == argument
        assert default in (None, repr(now[argument].default))
    for added in now.keys() - {argument for argument, *_ in released}:
        assert now[added].default is not inspect.Parameter.empty or "VAR" in now[added].kind.name


@pytest.mark.parametrize("choice", INTERFACE["keys"])
def test_a_released_config_group_still_has_its_keys(choice):
    settings = composed(*choice.split()).model_dump(by_alias=True)
    for key in INTERFACE["keys"][choice]:
        section = settings
        for part in key.split("."):
            assert part in section, key
            section = section[part]


def test_the_settings_of_the_first_release_still_parse():
    settings = parse(yaml.safe_load((FILES / "config-0.1.yaml").read_text()))
    assert (settings.synthesis.source, settings.verifier) == ("generator", None)
    assert settings.synthesis.terms == composed().synthesis.terms


def test_the_released_entry_point_still_imports():
    assert importlib.import_module("deepinv.cli").main is cli.main

"""What released versions exported and accepted still works."""

import inspect
import json
from operator import attrgetter

import pytest
import yaml

import deepinv
from deepinv.options import Settings, validated
from deepinv.runs.config import Config
from deepinv.runs.migration import migrated_settings
from tests.commands import ROOT, composed, planned, resolved
from tests.networks import network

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
    settings = composed(*choice.split()).model_dump(by_alias=True, warnings=False)
    for key in INTERFACE["keys"][choice]:
        section = settings
        for part in key.split("."):
            assert part in section, key
            section = section[part]


def test_the_settings_of_the_first_release_still_parse():
    saved = yaml.safe_load((FILES / "config-0.1.yaml").read_text())
    settings = validated(Config, migrated_settings(saved, planned(), set()))
    settings = resolved(validated(Settings, settings.split()[0]))[0]
    assert settings.synthesis.source == "generator"
    assert settings.synthesis.terms.statistics.layers == "sum"
    assert (settings.task.optimizer, settings.task.feature_weight) == ("adamw", 0)


@pytest.mark.parametrize(
    ("command", "source", "key", "value"),
    [
        ("synthesis.width=8", "generator", "width", 8),
        ("synthesis.latent_lr=0.5", "generator", "latent_lr", 0.5),
        ("synthesis=generator synthesis.lr=0.5", "generator", "lr", 0.5),
        ("synthesis.source=generator synthesis.steps=3", "generator", "steps", 3),
        ("synthesis.every=3", "pixels", "every", 3),
        ("student=pruned synthesis.zoom=0.5", "pixels", "zoom", 0.5),
    ],
)
def test_a_released_command_reaches_the_recipe_of_any_teacher(command, source, key, value):
    teacher = network(2, size=(3, 224, 224))
    recipe = planned(*command.split(), model=teacher, student=teacher).synthesis
    assert (recipe.source, getattr(recipe, key)) == (source, value)

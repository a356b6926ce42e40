"""What released versions exported and accepted still works."""

import inspect
import json
import shlex
from operator import attrgetter

import pytest
import yaml

import deepinv
from deepinv.cli.arguments import typed_keys
from deepinv.cli.choices import defaults_of
from deepinv.jobs.settings import Settings, task_class
from deepinv.options import ModelOptions, validated
from deepinv.runs.config import Config
from deepinv.runs.migration import migrated_settings
from deepinv.trees import leaves
from tests.commands import ROOT, composed, planned, probes_of, resolved
from tests.networks import any_size

FILES = ROOT / "tests" / "files"
RELEASES = {
    one: json.loads((FILES / f"interface-{one}.json").read_text()) for one in ("0.2", "0.3", "0.4")
}
REMOVED = {"task.features", "synthesis.large"}


def released(kind):
    return [(version, name) for version, one in RELEASES.items() for name in one.get(kind, ())]


@pytest.mark.parametrize(("version", "name"), released("signatures"))
def test_a_released_call_still_binds(version, name):
    signature = RELEASES[version]["signatures"][name]
    now = {**inspect.signature(attrgetter(name)(deepinv)).parameters}
    for added in now.keys() - {argument for argument, *_ in signature}:
        assert now[added].default is not inspect.Parameter.empty or "VAR" in now[added].kind.name
    passed_on = inspect.signature(deepinv.run).parameters if "settings" in now else {}
    for position, (argument, kind, default) in enumerate(signature):
        if own := now.get(argument) or passed_on.get(argument):
            assert own.kind.name == kind
            assert kind in ("KEYWORD_ONLY", "VAR_KEYWORD") or list(now)[position] == argument
            assert default in (None, repr(own.default))
        else:
            assert passed_on and (kind, default) == ("KEYWORD_ONLY", "None")
            assert argument in ModelOptions.model_fields | task_class(name).model_fields


@pytest.mark.parametrize(("version", "choice"), released("keys"))
def test_a_released_config_group_still_has_its_keys(version, choice):
    settings = defaults_of(composed(*choice.split()).task.name)
    for key in set(RELEASES[version]["keys"][choice]) - REMOVED:
        section = settings
        for part in key.split("."):
            assert part in section, key
            section = section[part]


@pytest.mark.parametrize(("version", "command"), released("commands"))
def test_a_command_of_a_released_manual_still_composes(version, command):
    words = shlex.split(command)
    given = [".".join(key) for key, _ in leaves(composed(*words).given())]
    for key in set(typed_keys(words)) - {"experiment"}:
        assert any(one.startswith(key) for one in given)


def test_the_settings_of_the_first_release_still_parse():
    saved = yaml.safe_load((FILES / "config-0.1.yaml").read_text())
    settings = validated(Config, migrated_settings(saved, planned(), set(), probes_of()))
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
    fed = "model.input_size=[3,224,224]", "model.mean=[0]", "model.std=[1]"
    recipe = planned(*fed, *command.split(), model=any_size(), student=any_size()).synthesis
    assert (recipe.source, getattr(recipe, key)) == (source, value)

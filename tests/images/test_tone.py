"""Held-out images for a model of dark, flat images."""

import pytest
import torch
from torch import nn

import deepinv
from deepinv.images.drawing import drawn_images
from deepinv.images.tone import Tone
from deepinv.models.input_range.memory import Memory
from deepinv.models.sources.metadata import NetworkInfo
from tests import kinds, measuring
from tests.commands import cpu_context

SIZE = (3, 16, 16)


def dark(images):
    return 0.05 + 0.2 * images


def with_statistics_of(images):
    network = measuring.trained("quarter").train()
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.reset_running_stats()
            layer.momentum = None
    with torch.no_grad():
        network(images)
    return network.eval()


@pytest.fixture(scope="module")
def drawings():
    return drawn_images(SIZE, cpu_context().rng, slice(0, 128))


def tone_of(network, mean=0.0, std=1.0):
    model = kinds.wrapped(network, NetworkInfo(network, SIZE, [mean], [std]))
    return Tone.of(model, Memory.of(model, cpu_context()))


def test_drawings_take_the_tone_that_the_first_batchnorm_remembers(drawings):
    assert tone_of(with_statistics_of(drawings)) is None
    toned = tone_of(with_statistics_of(dark(drawings)))(drawings)
    assert float(toned.mean()) == pytest.approx(float(dark(drawings).mean()), abs=0.02)
    assert float(toned.std()) == pytest.approx(float(dark(drawings).std()), rel=0.15)


def test_without_batchnorm_they_take_that_of_mean_and_std(drawings):
    toned = tone_of(nn.Sequential(nn.Flatten(), nn.Linear(768, 3)), mean=0.9, std=0.03)(drawings)
    assert float(toned.mean()) == pytest.approx(0.9, abs=0.02)
    assert float(toned.std()) == pytest.approx(0.03, rel=0.15)


def test_a_candidate_that_clips_only_what_its_images_never_hold_passes(drawings):
    network = with_statistics_of(dark(drawings))
    fed = {"input_size": SIZE, "mean": 0, "std": 1, "output": "classification", "progress": False}
    result = deepinv.compare(network, lambda x: network(x.clamp(0, 0.3)), **fed)
    assert result.summary["verdict"] == "pass"
    assert result.summary["input_range"] == "RGB from 0 to 1"
    assert "takes RGB from 0 to 1" in result.summary["verdict_reason"]


def test_a_candidate_is_tried_in_that_tone_before_its_feeding_is_guessed(drawings):
    network, brightest = with_statistics_of(dark(drawings)), []

    def candidate(x):
        brightest.append(float(x.max()))
        return network(x)

    fed = {"input_size": SIZE, "mean": 0, "std": 1, "output": "classification", "progress": False}
    deepinv.compare(network, candidate, eval_holdout=0, **fed)
    assert max(brightest) == pytest.approx(float(dark(drawings).max()), abs=0.05)

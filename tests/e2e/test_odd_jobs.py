"""Each job, on seeded random models of odd parts. The references are second builds of them."""

import copy
import re

import pytest
import torch

import deepinv
from deepinv.evaluation.cost import count_macs
from tests.commands import no_exports
from tests.odd_models import SEEDS, build, drawn
from tests.reference import close, gradients, relative_error

FED = {"input_size": (2, 6, 6), "mean": 0.5, "std": 0.25, "progress": False}
IMAGES = torch.rand(32, 2, 6, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
SHORT = {**FED, "images": IMAGES, "eval_holdout": 0}
X = (IMAGES - 0.5) / 0.25
BEYOND_THE_EXPORTER = {"hook: builtin": "no attribute 'mid'", "masked attention": "only 4D"}


@pytest.fixture(params=SEEDS)
def parts(request):
    return drawn(request.param)


@pytest.fixture
def built(parts):
    return lambda seed=0: build(parts, seed)


@pytest.fixture
def model(built):
    """It must be left as it was, with what its hooks last stored."""
    model = built()
    model(X[:3])
    before, stored = copy.deepcopy(model.state_dict()), stored_by(model)
    yield model
    close(model.state_dict(), before, 0)
    assert all(now is was for now, was in zip(stored_by(model), stored, strict=True))


def stored_by(model):
    return [getattr(layer, "mid", None) for layer in model.modules()]


def test_invert_follows_the_models_output_and_gradient(model, built):
    plain, calls = built(), []

    def check(batch):
        images = batch.images.detach().requires_grad_()
        logits = plain((images - 0.5) / 0.25)
        close(batch.logits, logits, 1e-8)
        (slope,) = torch.autograd.grad(batch.logits.square().sum(), batch.images, retain_graph=True)
        close([slope], list(gradients(logits.square().sum(), [images])), 1e-8)
        calls.append(batch)
        return batch.logits.sum(1)

    deepinv.invert(model, 3, **FED, steps=2, terms={"check": (1.0, check)})
    assert len(calls) >= 2


@no_exports()
def test_a_distilled_student_is_its_weights_in_a_new_build(model, built):
    student, fresh = built(99), built(98)
    result = deepinv.distill(model, student, steps=2, batch_size=4, inherit=False, **SHORT)
    fresh.load_state_dict(result.model.network.state_dict())
    close(result.model(IMAGES), fresh(X))
    assert relative_error(fresh(X), student(X)) > 1e-4


@no_exports()
def test_a_pruned_model_is_smaller_near_and_loads_into_a_new_build(model, built, tmp_path):
    try:
        result = deepinv.prune(model, ratio=0.03, steps=1, batch_size=4, lr=1e-6, **SHORT)
    except ValueError as error:
        assert "ratio=0.03: at most 0.0" in str(error)
        return
    name = "student.safetensors"
    result.files[name](tmp_path / name)
    loaded, plain = deepinv.load_pruned(built(99), tmp_path / name), built()
    close(result.model(IMAGES), loaded(X))
    assert count_macs(loaded, X) <= 0.97 * count_macs(plain, X)
    assert relative_error(loaded(X), plain(X)) < 0.2


def test_a_quantized_model_is_near(model, built, parts):
    try:
        result = deepinv.quantize(model, **SHORT)
    except ValueError as error:
        causes = [BEYOND_THE_EXPORTER[name] for name in parts if name in BEYOND_THE_EXPORTER]
        assert causes and re.fullmatch(
            f"the model cannot be exported .*({'|'.join(causes)}).*", str(error)
        )
        return
    assert relative_error(result.model(IMAGES.float()), built()(X)) < 0.05

"""The compression jobs on a model whose hooks hold a closure, a mask and tied weights."""

import copy

import pytest
import torch

import deepinv
from tests.jobs import no_exports
from tests.odd_models import build
from tests.reference import close, relative_error

PARTS = ["hook: closure", "block", "hook: method", "tied", "squashing norm"]
FED = {"input_size": (2, 6, 6), "mean": 0.5, "std": 0.25, "progress": False}
ROUNDS = {"steps": 2, "batch_size": 4, "synthesis_steps": 2, "synthesis_batch_size": 4}
JOBS = {
    "quantize": lambda model: deepinv.quantize(model, images=16, steps=2, **FED),
    "prune": lambda model: deepinv.prune(model, images=4, ratio=0.1, **ROUNDS, **FED),
    "distill": lambda model: deepinv.distill(model, build(PARTS, 1), images=4, **ROUNDS, **FED),
}


@pytest.mark.parametrize("job", JOBS)
def test_the_result_stands_alone(job):
    model, x = build(PARTS), torch.rand(4, 2, 6, 6, dtype=torch.float64)
    expected, before = model((x - 0.5) / 0.25), copy.deepcopy(model.state_dict())
    stored = model[3].mid
    with no_exports():
        result = JOBS[job](model)
    close(model.state_dict(), before, 0)
    found = result.model(x.float() if job == "quantize" else x)
    close(result.model(x[:2].float() if job == "quantize" else x[:2]), found[:2], 1e-5)
    assert model[3].mid is stored
    if job != "distill":
        assert relative_error(found, expected) < (0.05 if job == "quantize" else 0.5)

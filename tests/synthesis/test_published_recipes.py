"""The parts of FastDFKD and Adaptive DeepInversion."""

import torch
from torch import nn

from deepinv.synthesis import loss_terms
from deepinv.synthesis.generator import MetaWeights
from tests import reference
from tests.commands import (
    cpu_context,
)
from tests.reference import close


def test_meta_weights_move_towards_the_adapted_ones():
    weight = nn.Parameter(torch.zeros(3))
    meta = MetaWeights([weight], lr=0.1, precision=cpu_context().precision)
    weight.data, weight.grad = torch.tensor([2.0, -2.0, 2.0]), torch.tensor([0.0, 0.0, 5.0])
    meta.store_gradients()
    meta.learn_and_reset()
    close(weight.detach(), torch.tensor([0.1, -0.1, -0.1]), 1e-6)


def test_competition_is_one_minus_jensen_shannon():
    student, x = reference.network().eval(), reference.randn(5, 2, 4, 4).requires_grad_()
    logits = reference.network(1).eval()(x)
    values = loss_terms.js_disagreement(student, 3)(loss_terms.Batch(x, None, logits, None, None))
    p, q = (logits / 3).softmax(1), (student(x) / 3).softmax(1)
    expected = 1 - (p * (2 * p / (p + q)).log() + q * (2 * q / (p + q)).log()).sum(1) / 2
    close(values, expected)
    close(*(torch.autograd.grad(one.sum(), x, retain_graph=True) for one in (values, expected)))

"""Labelled batches, their losses by class in float64, and the ways to run a model on them."""

import time

import torch

import deepinv
from deepinv import FeatureStatistics, record_statistics
from tests import reference as ref
from tests.layers import frozen
from tests.reference import randn
from tests.threads import ThreadedParallel

DATA, CLASSES = randn(16, 2, 3, 3, seed=5), torch.arange(16) % 4
LABELS = torch.tensor([2, 0, 0, -1, 2, 0, 1])
WHERE = {"norms": {}, "convolutions": {"layers": ["[03]"], "at": "output"}}


def batch(seed=0):
    return randn(7, 2, 3, 3, seed=seed).requires_grad_()


def moments(model, x):
    """In this network the convolutions' outputs are the BatchNorm layers' inputs."""
    return [ref.moments(model[:end](x))[1:] for end in (1, 4)]


def gap(model, x, data, past=None):
    """With ``past`` images, of all together, with the gradient over the share of ``x``."""
    both = x if past is None else torch.cat((x, past.detach()))
    pairs = zip(moments(model, both), moments(model, data), strict=True)
    loss = sum(ref.divergence("kl", *a, *(x.detach() for x in b), 1e-5) for a, b in pairs)
    return loss.detach() + (loss - loss.detach()) * len(both) / len(x)


def class_gap(model, x, labels=LABELS, past=None):
    gaps = []
    for k in labels.unique():
        data = DATA if k < 0 else DATA[k == CLASSES]
        gaps.append(gap(model, x[labels == k], data, past if past is None else past[labels == k]))
    return sum(gaps) / len(gaps)


def recorder(model, where="norms", **options):
    targets = record_statistics(model, [(DATA, CLASSES)], by_class=True, sync=False, **WHERE[where])
    return FeatureStatistics(model, targets=targets, **options)


def racing(model):
    """Its replicas reach the first layer in reverse order."""
    parallel = ThreadedParallel(model, 3)
    apply = parallel.parallel_apply

    def late(replica, delay):
        return lambda *x: time.sleep(delay) or replica(*x)

    def reverse(replicas, *inputs):
        return apply([late(one, 0.02 * (2 - i)) for i, one in enumerate(replicas)], *inputs)

    parallel.parallel_apply = reverse
    return parallel


RUNS = {
    "plain": lambda model, x: model(x),
    "frozen": lambda model, x: frozen(model)(x),
    "in turns": lambda model, x: [model(part) for part in x.split([3, 0, 4])],
    "twice": lambda model, x: [model(x), model(x)],
    "replicas": lambda model, x: racing(model)(x),
    "replicas in turns": lambda model, x: [racing(model)(part) for part in x.split(4)],
    "jvp": lambda model, x: deepinv.jvp(model, x, x.cos()),
}

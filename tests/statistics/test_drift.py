"""The drift monitor: its score, its false alarms, and its windows."""

import pytest
import torch
from torch import nn

from deepinv import DriftMonitor
from deepinv.torch_internals import has_hooks
from tests.ranks import mine
from tests.reference import close, network, randn
from tests.threads import ThreadedParallel

REFERENCE, STREAM = randn(60, 2, 3, 3), randn(26, 2, 3, 3, seed=1)


def figures(reports):
    return [(one.drifted, one.score, one.threshold) for one in reports]


def test_the_score_and_the_windows():
    model = network().eval()

    def rows(x):
        inputs = model[0](x), model[:4](x)
        return [torch.cat((y.mean((2, 3)), y.std((2, 3), correction=0)), 1) for y in inputs]

    monitor = DriftMonitor(model, [(x, None) for x in REFERENCE.split(7)], window=8)
    assert not any(map(has_hooks, model.modules()))
    reports = [monitor.update(x) for x in STREAM.split([5, 0, 14, 7])]
    assert list(map(len, reports)) == [0, 0, 2, 1]
    pairs = zip(rows(STREAM[16:24]), rows(REFERENCE), strict=True)
    scores = [8 * ((a.mean(0) - b.mean(0)) ** 2 / b.var(0, correction=0)).mean() for a, b in pairs]
    close(reports[3][0].score, sum(scores).item() / 2, 1e-4)  # the spread has a floor
    other = DriftMonitor(ThreadedParallel(model, 3), REFERENCE, window=8)
    with other.watch() as watched:
        ThreadedParallel(model, 3)(STREAM)
    close(figures(watched), figures(reports[2] + reports[3]))


@pytest.mark.parametrize("size", [128, 1000])
def test_the_rate_of_false_alarms(size):
    model, rates = nn.Sequential(nn.ReLU(), nn.Identity()), []
    for seed in range(4):
        x = randn(size + 8000, 6, 4, seed=seed) - torch.arange(6).view(6, 1) / 3  # rare channels
        monitor = DriftMonitor(model, [x[:size]], 16, 0.05, layers="1")
        rates.append(sum(one.drifted for one in monitor.update(x[size:])) / 500)
    assert 0.015 < sum(rates) / 4 < 0.05


class Halves(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.GroupNorm(1, 1), nn.GroupNorm(1, 1)

    def forward(self, x):
        return self.left(x[:, :1]) + self.right(x[:, 1:])


def test_an_alarm_names_the_layers_that_moved():
    monitor = DriftMonitor(Halves().double(), [REFERENCE], window=8)
    moved, same, broken = REFERENCE[:8].clone(), REFERENCE[:8], REFERENCE[:8] * torch.nan
    moved[:, 1] += 2
    reports = monitor.update(torch.cat((moved, same, broken)))
    assert [one.layers for one in reports] == [["right"], [], ["left", "right"]]
    assert [one.drifted for one in reports] == [True, False, True]


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "60 samples.*at least 256"), ({"window": 0}, "window"), ({"false_alarms": 1}, "false_")],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        DriftMonitor(network(), [REFERENCE], **options)


def check_ranks():
    alone = DriftMonitor(network(), [REFERENCE], 8, sync=False)
    monitor = DriftMonitor(network(), mine(REFERENCE.flip(0), (0, 41, 19)).split(8), 8)
    for x in STREAM.split(13):
        close(figures(monitor.update(mine(x, (9, 4, 0)))), figures(alone.update(x)))


def test_ranks_give_the_reports_of_one_process(ranks):
    ranks.run(check_ranks)

"""Large windows, rare alarms and huge batches take bounded memory."""

import torch
from torch import nn

import deepinv
from deepinv.statistics import random_windows
from tests import kinds
from tests.reference import close, randn


def test_windows_of_blocks_score_as_windows_of_samples(monkeypatch):
    rows = randn(400, 6).exp()  # skewed, with a few far out
    rows, levels = (rows - rows.mean(0)) / rows.std(0), torch.tensor([0.5, 0.99, 0.999]).double()
    plain = random_windows.RandomWindows(400, 43, 100_000).scores(rows)
    monkeypatch.setattr(random_windows, "_MAX_DRAWN", 0)
    blocked = random_windows.RandomWindows(400, 43, 100_000).scores(rows)
    close(blocked.quantile(levels) / plain.quantile(levels), torch.ones(3), 0.03)


def test_a_large_window_with_rare_alarms():
    """A single normal feature varies, so the score is half a chi-squared with one degree."""
    monitor = deepinv.DriftMonitor(nn.BatchNorm1d(1), [torch.randn(4000, 1)], 1000, 0.0001)
    deviations = torch.special.ndtri(torch.tensor(1 - 0.0001 * 2 / 3 / 2).double())
    close(monitor.threshold, deviations.item() ** 2 / 2 * (1 + 1000 / 4000), 0.05)


def test_a_batch_far_larger_than_the_folder(class_folders):
    options = {"data": class_folders, "progress": False, **kinds.FED}
    model = kinds.build()
    huge, whole = (deepinv.run("inspect", model, batch_size=n, **options) for n in (65536, 7))
    assert huge.summary["controls"] == whole.summary["controls"]
    assert huge.summary["gaps"] == whole.summary["gaps"]

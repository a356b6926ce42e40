"""Layers that take tokens first, and encoders that drop their padding."""

import pytest
import torch
from torch import nn

from deepinv import DriftMonitor, FeatureStatistics, record_statistics
from tests import reference as ref
from tests.reference import close, randn, trained

TOKENS = 6


class Reader(nn.Module):
    """It takes (samples, tokens, channels), whichever order its ``body`` takes."""

    def __init__(self, body, batch_first):
        super().__init__()
        self.body, self.axis = body, 0 if batch_first else 1

    def forward(self, x):
        return self.body(x.transpose(0, self.axis).contiguous()).transpose(0, self.axis)


def stock(batch_first):
    layer = nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=batch_first)
    return trained(Reader(layer, batch_first)).eval()


def handwritten(batch_first):
    return trained(Reader(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)), batch_first)).eval()


def sentences(count, seed=0):
    return randn(count, TOKENS, 4, seed=seed) + torch.arange(TOKENS).view(-1, 1)


@pytest.mark.parametrize("size", [TOKENS, 5])
@pytest.mark.parametrize("layers", [None, ["*.linear2", "*.self_attn"]])
def test_pytorchs_layers_give_the_reports_of_their_batch_first_twins(size, layers):
    figures = []
    for batch_first in (True, False):
        monitor = DriftMonitor(stock(batch_first), sentences(30).split(size), 4, layers=layers)
        reports = monitor.update(sentences(size, seed=1))
        figures.append([(report.score, report.threshold) for report in reports])
    close(*figures)


def by_monitor(model, x, **where):
    return DriftMonitor(model, [x] * 4, 4, **where).measure(x)


def by_class(model, x, **where):
    return record_statistics(model, [(x, torch.arange(len(x)))], by_class=True, **where).classes


def by_sample(model, x, **where):
    with FeatureStatistics(model, layers="body.1", per_sample=True, **where) as stats:
        model(x)
    stats.moments()  # those of the whole batch need no rows
    return stats.sample_moments()


@pytest.mark.parametrize("measure", [by_monitor, by_class, by_sample])
def test_other_layers_with_as_many_samples_as_tokens(measure):
    x = sentences(TOKENS)
    with pytest.raises(ValueError, match=r"'body.1' does not hold the samples.*view"):
        measure(handwritten(batch_first=False), x)
    viewed = measure(handwritten(batch_first=False), x, view=lambda x: x.permute(1, 2, 0))
    close(viewed, measure(handwritten(batch_first=True), x))


class Padded(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)

    def forward(self, x):
        return self.encoder(x, src_key_padding_mask=(x == 0).all(2))[:, 0]


def test_a_padding_mask_gives_the_same_moments_with_and_without_gradients():
    model, x, inputs = trained(Padded()).eval(), sentences(24), []
    x[::2, 4:] = 0
    with model.encoder.layers[1].norm1.register_forward_pre_hook(lambda _, x: inputs.extend(x)):
        model(x)
    targets = record_statistics(model, x.split(8))
    close(targets["encoder.layers.1.norm1"], ref.moments(inputs[0].mT))
    monitor = DriftMonitor(model, x.split(8), window=4)
    scores = []
    for mode in (torch.enable_grad, torch.inference_mode):
        with mode(), monitor.watch() as reports:
            model(x[:4])
        scores.append(reports[0].score)
    close(*scores)
    assert model.encoder.use_nested_tensor

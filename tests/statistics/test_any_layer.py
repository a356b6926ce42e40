"""Statistics at any layer's input or output, recorded on a loader, and saved."""

import copy
import gc
import pickle
import threading

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.utils.checkpoint import checkpoint

import deepinv
from deepinv import FeatureStatistics, Moments, load_statistics, record_statistics
from deepinv.torch_internals import has_hooks
from tests import reference as ref
from tests.reference import close, gradients, network, randn, trained
from tests.threads import ThreadedParallel


def first(value):
    return value[0] if isinstance(value, tuple) else value


def channels_last(x):
    return x.movedim(-1, 1)


# A layer, the shape of a sample, and how its input and output become (N, C, ...).
KINDS = {
    "conv": (lambda: nn.Conv2d(2, 3, 1), (2, 3, 3), None),
    "conv3d": (lambda: nn.Conv3d(2, 3, 1), (2, 3, 3, 2), None),
    "linear": (lambda: nn.Linear(3, 4), (3,), None),
    "linear on tokens": (lambda: nn.Linear(3, 3), (3, 3), channels_last),
    "rms": (lambda: nn.RMSNorm(3), (3, 3), channels_last),
    "layer": (lambda: nn.LayerNorm(3), (3, 3), channels_last),
    "wide layer": (lambda: nn.LayerNorm((2, 3)), (2, 3), None),
    "instance": (lambda: nn.InstanceNorm2d(2, affine=True), (2, 3, 3), None),
    "group": (lambda: nn.GroupNorm(1, 2), (2, 3), None),
    "batch": (lambda: nn.BatchNorm1d(2), (2, 3), None),
    "in place": (lambda: nn.LeakyReLU(inplace=True), (2, 3), None),
    "one number": (nn.Tanh, (), lambda x: x[:, None]),
    "lstm": (lambda: nn.LSTM(3, 2, batch_first=True), (4, 3), channels_last),
    "time first": (lambda: nn.GRU(3, 2), (4, 3), lambda x: x.permute(1, 2, 0)),
}


class Around(nn.Module):
    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, x):
        return first(self.call(self.layer, x.sin())).clone().relu_()


CALLS = {
    "plain": lambda layer, x: layer(x),
    "direct": lambda layer, x: layer.forward(x),
    "checkpoint": lambda layer, x: checkpoint(lambda x: layer(x.clone()), x, use_reentrant=False),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("at", ["input", "output"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_layer(kind, at, call):
    build, shape, view = KINDS[kind]
    model, view = trained(Around(build(), CALLS[call])).eval(), view or (lambda x: x)
    data, x = randn(7, *shape, seed=1), randn(5, *shape).requires_grad_()

    def expected(x):
        return ref.moments(view(x.sin() if at == "input" else first(model.layer(x.sin()))))

    targets = record_statistics(model, [data], layers="la*", at=at)
    close(dict(targets), {"layer": expected(data)})
    with FeatureStatistics(model, targets=targets, divergence="l2") as stats:
        model(x)
    loss = ref.divergence("l2", *expected(x)[1:], *targets["layer"][1:], 0)
    close(stats.loss(), loss)
    close(gradients(stats.loss(), [x]), gradients(loss, [x]))
    stats.close()
    assert not has_hooks(model.layer)


def test_an_output_that_the_model_overwrites_under_a_jvp():
    model = trained(nn.Sequential(nn.Conv2d(2, 3, 1), nn.ReLU(inplace=True)))
    x = randn(4, 2, 3, 3).requires_grad_()
    for run in (model, lambda x: deepinv.jvp(model, x, x.cos())):
        with FeatureStatistics(model, layers=["0"], at="output") as stats:
            run(x)
        found, expected = stats.moments()["0"], ref.moments(model[0](x))
        close(found, expected)
        close(gradients(found.var.sum(), [x]), gradients(expected[2].sum(), [x]))
    with pytest.raises(ValueError, match=r"no target for the layers \['0'\].*record_statistics"):
        stats.loss()


def test_views_and_the_file(tmp_path):
    model, x, labels = network().eval(), randn(9, 2, 4, 4), torch.arange(9) % 3 * 2

    def patches(x):
        return x.unfold(2, 2, 2).unfold(3, 2, 2).flatten(2, 3).transpose(1, 2)

    where = {"layers": ["0", "3"], "at": "output", "view": {"0": patches, "3": -1}}
    loader = zip(x.split(4), labels.split(4), strict=True)
    targets = record_statistics(model, loader, by_class=True, **where)
    close(targets["0"], ref.moments(patches(model[0](x))))
    close(targets.classes[4]["3"], ref.moments(channels_last(model[:4](x[2::3]))))
    targets.save(tmp_path / "s.safetensors")
    loaded = load_statistics(str(tmp_path / "s.safetensors"))
    close((dict(loaded), loaded.classes), (dict(targets), targets.classes), 0)
    assert [path.name for path in tmp_path.iterdir()] == ["s.safetensors"]
    with pytest.raises(ValueError, match="'0' was recorded through a function"):
        FeatureStatistics(model, targets=loaded)
    with FeatureStatistics(model, targets=loaded, view={"0": patches}, divergence="l2") as stats:
        model(x)
    close(stats.loss(labels).item(), 0.0)


def test_the_released_file_and_a_damaged_one(tmp_path):
    tensors = {"1.count": torch.tensor(3), "1.mean": randn(4), "1.var": torch.ones(4)}
    save_file(tensors, tmp_path / "moments.safetensors")
    stats = FeatureStatistics(network(), targets=load_statistics(tmp_path))
    assert [layer.name for layer in stats.layers()] == ["1", "4"]
    for change, message in (
        ({"1.var": -torch.ones(4)}, "negative"),
        ({"1.var": torch.ones(3)}, "shapes"),
        ({"weight": torch.ones(3)}, "does not hold"),
    ):
        save_file(tensors | change, tmp_path / "bad")
        with pytest.raises(ValueError, match=message):
            load_statistics(tmp_path / "bad")


def test_a_recorder_that_a_release_saved_inside_a_model():
    model, x = network().eval(), randn(3, 2, 3, 3)
    stats = FeatureStatistics(model)
    kept = {k: vars(stats)[k] for k in ("_model", "_router", "_process_group", "_sync")}
    stats.__dict__ = kept | {
        "_divergence": "kl",
        "_scope": "global",
        "_weights": {},
        "_targets": {},
    }
    with pickle.loads(pickle.dumps(stats)) as stats:
        stats._model(x)
    close(stats.loss(), ref.statistics_loss(model, x))


def test_sums():
    model, x, labels = network(), randn(9, 2, 3, 3), torch.tensor([0, 0, 1, 1, 1, 1, 2, 2, -1])
    state = copy.deepcopy(model.state_dict())
    a, b, both = (
        record_statistics(model, [(x[span], labels[span])], by_class=True)
        for span in (slice(3), slice(3, 9), slice(9))
    )
    close((dict(a + b), (a + b).classes), (dict(both), both.classes))
    close([a["1"] + b["1"], sum([a["1"], b["1"]])], [ref.moments(model[0](x))] * 2)
    assert list(both.classes) == [0, 1, 2] and isinstance(a["1"] + b["1"], Moments)
    assert model.training and model[1].training
    close(model.state_dict(), state, 0)
    with pytest.raises(ValueError, match="shapes"):
        a["1"] + a["4"]


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Tanh(), nn.Tanh()

    def forward(self, x, y):
        return self.a(x + y) if len(x) > 2 else self.b(x)


def test_several_inputs_and_branches():
    x, y, labels = randn(5, 3), randn(5, 3, seed=1), torch.zeros(5).long()
    loader = [((x[:3], y[:3]), labels[:3]), {"x": x[3:], "y": y[3:], "labels": labels[3:]}]
    targets = record_statistics(Pair(), loader, layers="*", by_class=True)
    expected = {"a": ref.moments(x[:3] + y[:3]), "b": ref.moments(x[3:])}
    close([dict(targets), targets.classes[0]], [expected] * 2)


@pytest.mark.parametrize(
    ("loader", "options", "message"),
    [
        ([], {}, "no samples"),
        ([randn(2, 2, 3, 3)], {"layers": ["conv*"]}, r"none matches 'conv\*'"),
        ([randn(2, 2, 3, 3)], {"at": "after"}, "at must be"),
        ([randn(2, 2, 3, 3)], {"view": 0}, "no axis of channels"),
        ([randn(2, 2, 3, 3)], {"by_class": True}, r"batches of \(x, labels\)"),
        ([(randn(2, 2, 3, 3), [1])], {"by_class": True}, "2 samples and 1 labels"),
        ([(randn(2, 2, 3, 3), randn(2, 3))], {"by_class": True}, "one integer for each"),
        ([randn(2, 2, 3, 3) * torch.nan], {}, "not finite"),
        ([randn(2, 2, 3, 3), randn(2, 2, 3, 4)], {"view": -1}, "give the layer a view"),
    ],
)
def test_bad_recordings(loader, options, message):
    with pytest.raises(ValueError, match=message):
        record_statistics(network(), loader, **options)


def live_tensors():
    return sum(type(one) is torch.Tensor for one in gc.get_objects())


@pytest.mark.parametrize("kind", ["plain", "classes", "replicas", "loader"])
def test_a_stream_takes_constant_memory(kind):
    model, counts = trained(nn.Sequential(nn.BatchNorm1d(2))).eval(), []
    x, labels = randn(200, 4, 2, 3) + 100, torch.tensor([0, 1, 1, 0])

    def stream():
        for index, batch in enumerate(x):
            if index in (34, 194):  # just after the calls were pooled
                counts.append(live_tensors())
            yield batch, labels

    if kind == "loader":
        moments = record_statistics(model, stream(), by_class=True)
    else:
        targets = record_statistics(model, [(x[0], labels)], by_class=kind == "classes")
        run = ThreadedParallel(model, 2) if kind == "replicas" else model
        with FeatureStatistics(model, targets=targets) as stats, torch.no_grad():
            for batch, _ in stream():
                run(batch)
        moments = stats.moments()
    close(moments["0"], ref.moments(x.flatten(0, 1)))
    assert counts[1] <= counts[0] + 20


def test_recording_ignores_other_threads_that_use_the_model():
    model, x = network().eval(), randn(4, 2, 3, 3)

    def serve(*_):
        if threading.current_thread() is threading.main_thread():
            (thread := threading.Thread(target=model, args=[3 * x])).start()
            thread.join()

    model.register_forward_pre_hook(serve)
    close(record_statistics(model, [x])["1"], ref.moments(model[0](x)))

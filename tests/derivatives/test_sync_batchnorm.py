"""The synchronized layer and the conversion, in one process."""

import copy
import random

import pytest
import torch
from torch import nn

from deepinv import SyncBatchNorm, convert_sync_batchnorm
from tests import reference as ref
from tests.layers import Frozen, reloaded
from tests.reference import close, gradients, randn, trained


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes_and_layouts(seed):
    draw = random.Random(seed)
    channels, space = draw.randint(1, 4), [draw.randint(1, 3) for _ in range(draw.randint(0, 3))]
    x = randn(draw.randint(2, 5), *space, channels).movedim(-1, 1)
    x = (x.contiguous() if seed % 2 else x).requires_grad_()
    layer = trained(SyncBatchNorm(channels), seed)
    twin = ref.primitive(layer)
    output, expected = layer(x), twin(x)
    close(output, expected)
    close(layer.state_dict(), twin.state_dict())
    for reduce in (torch.sum, lambda y: y.sin().sum()):
        close(
            gradients(reduce(layer(x)), [x, *layer.parameters()]),
            gradients(reduce(twin(x)), [x, *twin.parameters()]),
        )


def test_higher_derivatives():
    layer, x = trained(SyncBatchNorm(2)), randn(3, 2, 2).requires_grad_()
    assert torch.autograd.gradcheck(layer, x, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(layer, x, check_fwd_over_rev=True)
    close(torch.func.jacrev(layer)(x), torch.autograd.functional.jacobian(ref.primitive(layer), x))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("cast_layer", [False, True])
def test_half_precision(dtype, cast_layer):
    layer, x = trained(SyncBatchNorm(3)).float(), randn(8, 3, 4, 4).to(dtype).requires_grad_()
    twin, output = ref.primitive(layer), (layer.to(dtype) if cast_layer else layer)(x)
    assert output.dtype == dtype
    close(output, twin(x), 2e-2)
    close(gradients(output.sin().sum(), [x]), gradients(twin(x).sin().sum(), [x]), 3e-2)


def test_conversion_keeps_everything_else():
    act = pytest.importorskip("timm.layers.norm_act").BatchNormAct2d
    shared, calls = nn.BatchNorm2d(2), []
    model = nn.Sequential(
        act(2),
        nn.Sequential(shared, Frozen(2)),
        nn.Sequential(shared),
        nn.BatchNorm2d(2).requires_grad_(False).eval(),
        nn.BatchNorm2d(2, momentum=None, affine=False, eps=0.1),
        nn.BatchNorm2d(2, track_running_stats=False),
    )
    original, weights = copy.deepcopy(trained(model)), list(model.parameters())
    handle = shared.register_forward_hook(lambda *_: calls.append(1))
    model = convert_sync_batchnorm(convert_sync_batchnorm(model))
    assert model[1][0] is model[2][0]
    assert sum(isinstance(layer, SyncBatchNorm) for layer in model.modules()) == 5
    assert all(a is b for a, b in zip(weights, model.parameters(), strict=True))
    assert [m.training for m in model.modules()] == [m.training for m in original.modules()]
    assert not model[3].weight.requires_grad
    for step in range(3):
        x = randn(4, 2, 3, 3, seed=step)
        close(model(x), original(x))
        close(model.state_dict(), original.state_dict())
    assert len(calls) == 6
    handle.remove()
    for twin in (model, copy.deepcopy(model), reloaded(model)):
        assert type(twin[0]) is type(model[0])
        close(twin.eval()(x), original.eval()(x))


@pytest.mark.parametrize(
    ("shape", "message"), [((1, 3), "more than 1 value"), ((4, 2), r"shape \(N, 3, ...\)")]
)
def test_bad_input(shape, message):
    with pytest.raises(ValueError, match=message):
        SyncBatchNorm(3)(torch.ones(shape))


def test_a_lazy_layer_is_refused():
    with pytest.raises(ValueError, match="still lazy"):
        convert_sync_batchnorm(nn.LazyBatchNorm2d())

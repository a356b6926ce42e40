"""The jvp with several inputs, recurrent layers and sharded weights."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

import deepinv
from deepinv.modules.outputs import tensors_of
from tests import reference as ref
from tests.networks import Net
from tests.ranks import average, mine
from tests.reference import close, gradients, network, randn, trained
from tests.threads import ThreadedParallel


class Spread(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(3, 2), nn.Embedding(4, 2)

    def forward(self, x, y, ids):
        return (self.a(x) * y + self.b(ids)).tanh()


class Whole(Spread):
    def forward(self, batch):
        return super().forward(**batch) if isinstance(batch, dict) else super().forward(*batch)


def check_inputs(kind, container, wrap, sizes=None):
    def packed(*parts):
        parts = [mine(one, sizes) if sizes and one is not None else one for one in parts]
        return dict(zip(("x", "y", "ids"), parts, strict=True)) if container is dict else parts

    model, twin = trained(kind()), trained(Spread())
    both, v, ids = randn(7, 5), randn(7, 5, seed=1), torch.arange(7) % 4
    x, tangent = packed(*both.split(3, 1), ids), packed(*v.split(3, 1), None)
    expected = ref.penalty(lambda z: twin(*z.split(3, 1), ids), both, v)
    wrapped = wrap(model)
    penalty = deepinv.jvp_penalty(wrapped, container(x), container(tangent))
    close(average(penalty) if sizes else penalty, expected)
    penalty.backward()
    close([one.grad for one in model.parameters()], gradients(expected, twin.parameters()))


@pytest.mark.parametrize("wrap", [lambda model: model, partial(ThreadedParallel, replicas=3)])
@pytest.mark.parametrize("container", [tuple, list, dict])
@pytest.mark.parametrize("kind", [Spread, Whole])
def test_several_inputs(kind, container, wrap):
    check_inputs(kind, container, wrap)


def test_several_inputs_on_ranks(ranks):
    ranks.run(check_inputs, Spread, dict, DDP, (5, 2, 0))


def test_several_inputs_with_each_kind_of_tangent():
    model, x, y, ids = trained(Spread()), randn(4, 3), randn(4, 2), torch.arange(4)
    named, expected = {"x": x, "y": y, "ids": ids}, ref.jvp(lambda y: model(x, y, ids), y, y.cos())
    close(deepinv.jvp(model, named, {"y": y.cos()}), expected)
    for transform in (lambda f, x: f(*x), lambda f, x: f(x)):
        close(deepinv.jvp(model, (x, y, ids), (None, y.cos(), None), transform=transform), expected)
    direction = [one.detach().cos() for one in model.parameters()]
    expected = ref.jvp(model, x, direction, lambda f, x: f(x, y, ids))
    close(deepinv.jvp(model, (x, y, ids), direction), expected)
    assert deepinv.jvp_penalty(model, named) > 0 == deepinv.jvp_penalty(model, named, teacher=model)
    with pytest.raises(ValueError, match="must have its structure"):
        deepinv.jvp(model, (x, y, ids), (x, y))
    with pytest.raises(ValueError, match=r"the input\['y'\] has \(4, 2\)"):
        deepinv.jvp(model, named, {"y": x})


def flat(output):
    return torch.cat([one.flatten() for one in tensors_of(output) if one.is_floating_point()])


def padded(m, x):
    return flat(m.layer(x))


def ragged(m, x):
    output, state = m.layer(pack_padded_sequence(x, [2, 4, 1, 4], True, enforce_sorted=False))
    return flat((pad_packed_sequence(output)[0], state))


def stepped(m, x):
    return flat(m.layer(x[1], m.layer(x[0])))


DEEP = {"num_layers": 2, "bidirectional": True}
RECURRENT = {
    "lstm": (nn.LSTM, {"batch_first": True}, padded),
    "deep lstm": (nn.LSTM, DEEP, padded),
    "projected": (nn.LSTM, DEEP | {"proj_size": 2}, ragged),
    "no bias": (nn.LSTM, {"proj_size": 2, "bias": False}, padded),
    "gru": (nn.GRU, DEEP, ragged),
    "unbatched": (nn.GRU, {"bias": False}, lambda m, x: flat(m.layer(x[0]))),
    "tanh": (nn.RNN, DEEP, padded),
    "relu": (nn.RNN, {"nonlinearity": "relu"}, ragged),
    "lstm cell": (nn.LSTMCell, {}, stepped),
    "gru cell": (nn.GRUCell, {"bias": False}, stepped),
    "plain cell": (nn.RNNCell, {}, stepped),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 1e-4)])
@pytest.mark.parametrize("name", RECURRENT)
def test_recurrent_layers(name, dtype, tolerance):
    kind, options, run = RECURRENT[name]
    twin, x = trained(Net(run, layer=kind(2, 3, **options))), randn(4, 4, 2)
    model = copy.deepcopy(twin).to(dtype)
    for tangent in (x.cos(), [one.detach().cos() for one in twin.parameters()]):
        found, expected = deepinv.jvp(model, x.to(dtype), tangent), ref.jvp(twin, x, tangent)
        close(found, expected, tolerance)
        wanted = gradients(expected[1].square().mean(), twin.parameters())
        close(gradients(found[1].square().mean(), model.parameters()), wanted, tolerance)


class Blocks(nn.Module):
    def __init__(self, checkpointed=False, seed=0):
        super().__init__()
        layers = network(seed)
        self.blocks, self.head = nn.ModuleList([layers[:3], layers[3:6]]), layers[6:]
        self.run = partial(checkpoint, use_reentrant=False) if checkpointed else lambda f, x: f(x)

    def forward(self, x):
        for block in self.blocks:
            x = self.run(block, x)
        return self.head(x)


def sharded(model):
    from torch.distributed.fsdp import fully_shard

    for part in (*model.blocks, model):
        fully_shard(part)
    return model


def check_sharded(convert, checkpointed, matched):
    sizes, twin, guide = (5, 1, 0), ref.primitive(Blocks()), Blocks(seed=1).eval()
    model = sharded(convert(Blocks(checkpointed)))
    teacher = sharded(copy.deepcopy(guide)) if matched else None
    optimizers = [torch.optim.SGD(one.parameters(), 0.1) for one in (model, twin)]
    for step in range(3):
        whole, v = randn(6, 2, 3, 3, seed=step).requires_grad_(), randn(6, 2, 3, 3, seed=9)
        x = mine(whole, sizes).detach().requires_grad_(step == 1 and not matched)
        expected = ref.penalty(twin, whole, v, guide if matched else None)
        if step == 2:
            loss = deepinv.jvp(model, x, mine(v, sizes))[1].square().sum() * 3 / 6
            expected = ref.penalty(twin, whole, v)
        else:
            loss = deepinv.jvp_penalty(model, x, mine(v, sizes), teacher=teacher)
        close(average(loss), expected)
        loss.backward()
        expected.backward()
        if x.requires_grad:
            close(x.grad, 3 * mine(whole.grad, sizes))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        close([one.full_tensor() for one in model.parameters()], list(twin.parameters()))
    assert not matched or all(one.grad is None for one in teacher.parameters())
    direction = {"head.8.bias": torch.ones(3)}
    for call in (deepinv.ntk, deepinv.jacobian, partial(deepinv.jvp, tangent=direction)):
        with pytest.raises(ValueError, match="needs whole parameters"):
            call(model.eval(), whole.detach())


def check_grouped_blocks_in_another_precision():
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    twin, model, whole = ref.primitive(Blocks()).eval(), Blocks().eval(), randn(6, 2, 3, 3)
    for buffer in model.buffers():
        buffer.data = buffer.float()
    for part in (list(model.blocks), model):
        fully_shard(part, mp_policy=MixedPrecisionPolicy(torch.float32))
    x = mine(whole, (5, 1, 0))
    deepinv.jvp_penalty(model, x, x.cos()).backward()
    expected = gradients(ref.penalty(twin, whole, whole.cos()), twin.parameters())
    close([one.grad.full_tensor() for one in model.parameters()], expected, 1e-6)


def test_grouped_blocks_in_another_precision(ranks):
    ranks.run(check_grouped_blocks_in_another_precision)


@pytest.mark.parametrize(
    ("convert", "checkpointed", "matched"),
    [
        (deepinv.convert_sync_batchnorm, False, False),
        (deepinv.convert_sync_batchnorm, torch.__version__ >= "2.14", True),
        (nn.SyncBatchNorm.convert_sync_batchnorm, False, False),
    ],
)
def test_blocks_that_are_sharded_one_by_one(ranks, convert, checkpointed, matched):
    ranks.run(check_sharded, convert, checkpointed, matched)

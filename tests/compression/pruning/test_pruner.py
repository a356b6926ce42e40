"""Which channels go together, what they cost, and the refit."""

import itertools
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from deepinv.compression.pruning import channel_groups, layers, sensitivity, trial_cuts
from deepinv.compression.pruning.allocation import allocate, macs_after
from deepinv.compression.pruning.group_search import find_channel_groups
from deepinv.compression.pruning.pruner import Pruner
from deepinv.compression.pruning.saliency import Saliency
from deepinv.evaluation.cost import count_macs
from deepinv.execution.rng import RngKey
from deepinv.models.image_model import ImageModel
from deepinv.models.outputs.channels import Channels
from deepinv.models.weights.channel_plan import apply_plan
from deepinv.modules.copies import faithful_copy
from tests.commands import cpu_context
from tests.compression.pruning.cutting import pruned, wrapped
from tests.reference import close, randn, relative_error, trained


def stage(inputs, outputs, kernel=3, groups=1):
    conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class Joined(nn.Module):
    """A stem, a block of two layers, and a head, joined in one of many ways."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.stem, self.first = kind, stage(2, 8), stage(8, 12)
        self.middle = {
            "depthwise": stage(12, 12, groups=12),
            "shuffle": nn.ChannelShuffle(2),
            "groupnorm": nn.GroupNorm(1, 12),
        }.get(kind, nn.Identity())
        self.second = stage(12, 16 if kind == "padded" else 8, 1)
        self.head = nn.Linear({"padded": 16, "concat": 16, "flatten": 32}.get(kind, 8), 3)

    def forward(self, x):
        x = self.stem(x)
        y = self.second(self.middle(self.first(x)))
        if self.kind == "concat":
            y = torch.cat((x, y), 1)
        elif self.kind != "flatten":
            y = y + (F.pad(x, (0, 0, 0, 0, 4, 4)) if self.kind == "padded" else x)
        return self.head(F.adaptive_avg_pool2d(y, 2 if self.kind == "flatten" else 1).flatten(1))


def classifier(kind):
    return ImageModel(trained(Joined(kind)), (2, 6, 6), [0.0], [1.0], "abc").double().eval()


def cut_of(group, plan):
    root = group.members[0]
    return len(plan.get(root, {}).get("out", [])) // group.indices[root, "out"].shape[1]


def layers_of(model, images):
    return layers.trace(model, model.network, images[:2])


def test_the_cost_of_a_channel_is_what_a_refit_cannot_recover():
    x, weights = randn(50, 8) @ randn(8, 8, seed=1), randn(3, 8, seed=2)
    reader = Saliency(weights, (x.T @ x).inverse(), torch.ones(3).double(), kernel=2)

    def miss(channels):
        rest = x[:, [column for column in range(8) if column // 2 not in channels]]
        return (
            (rest @ torch.linalg.lstsq(rest, x @ weights.T).solution - x @ weights.T).square().sum()
        )

    close(reader.costs(torch.arange(4)[:, None]), torch.stack([miss([i]) for i in range(4)]), 1e-7)
    reader.drop(torch.tensor([[1]]))
    close(reader.costs(torch.tensor([[0, 3]]))[0], miss([0, 1, 3]) - miss([1]), 1e-7)
    close((x @ reader.change().T).square().sum(), miss([1]), 1e-7)
    close(reader.change()[:, 2:4], -weights[:, 2:4], 0)


@pytest.mark.parametrize(
    ("kind", "readers"),
    [
        ("residual", [["first.0", "head"], ["second.0"]]),
        ("depthwise", [["first.0", "head"], ["second.0"]]),
        ("concat", [["first.0", "head"], ["second.0"], ["head"]]),
        ("flatten", [["first.0"], ["second.0"], ["head"]]),
        ("padded", [["second.0"]]),
        ("shuffle", [["first.0", "head"], ["second.0"]]),
        ("groupnorm", [["first.0", "head"]]),
    ],
)
def test_only_channels_that_can_go_are_cut(kind, readers):
    teacher, images = classifier(kind), randn(200, 2, 6, 6)
    traced = layers.trace(teacher, teacher.network, images[:2])
    groups, _ = find_channel_groups(teacher, traced, images[:2])
    assert [sorted(group.readers) for group in groups] == readers
    student, plan = pruned(teacher, 0.3, images)
    cuts = {group: cut_of(group, plan) for group in groups}
    assert count_macs(student, images) == pytest.approx(macs_after(traced, cuts))
    goal = 0.7 * count_macs(teacher, images)
    assert macs_after(traced, cuts) <= goal
    for group, cut in cuts.items():  # none of the cuts could be smaller
        assert cut == 0 or macs_after(traced, cuts | {group: cut - 1}) > goal
    without_refit = faithful_copy(teacher)
    apply_plan(without_refit.network, plan)
    errors = [relative_error(model(images), teacher(images)) for model in (student, without_refit)]
    assert errors[0] < errors[1] / 2


def test_channels_that_repeat_others_go_first_and_cost_nothing():
    teacher, images = classifier("padded"), randn(200, 2, 6, 6)
    for tensor in teacher.network.first.state_dict().values():
        if tensor.ndim:
            tensor[6:] = tensor[:6]
    student, plan = pruned(teacher, 0.4, images)
    assert len(plan["first.0"]["out"]) == 6
    assert relative_error(student(images), teacher(images)) < 0.02


class Block(nn.Module):
    calls = 0

    def __init__(self, width=6):
        super().__init__()
        self.inner, self.outer = stage(6, width), nn.Conv2d(width, 6, 1)

    def forward(self, x):
        Block.calls += 1
        return x + self.outer(self.inner(x))


def deep(blocks):
    ends = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 3)
    return trained(nn.Sequential(stage(2, 6), *(Block() for _ in range(blocks)), *ends))


@pytest.mark.slow
def test_the_work_is_linear_in_depth():
    calls = []
    for blocks in (5, 20):
        teacher, Block.calls = wrapped(deep(blocks)), 0
        pruned(teacher, 0.3, randn(4, 2, 6, 6))
        calls.append(Block.calls)
    assert calls[1] < 5 * calls[0]


def test_the_cut_goes_where_it_does_no_damage():
    teacher, images = wrapped(deep(3)), randn(200, 2, 6, 6)
    teacher.network[2].outer.weight.data *= 1e-3  # its own error is as large as the others'
    student, plan = pruned(teacher, 0.15, images)
    assert {name[0] for name in plan} == {"2"}
    assert relative_error(student(images), teacher(images)) < 0.01


def test_a_shift_is_the_first_order_change_of_the_output():
    teacher, images = classifier("residual"), randn(4, 2, 6, 6)
    traced = layers.trace(teacher, teacher.network, images)
    layer, step = traced["first.0"], 1e-7 * randn(12, 8 * 9 + 1)
    pullbacks = sensitivity.pull_back(teacher, {"first.0": layer}, images, seed=0)
    shifts = sensitivity.output_shifts(layer, pullbacks["first.0"], step[None])[:, 0]
    before = teacher(images)
    layer.module.weight.data += step[:, :-1].view(12, 8, 3, 3)
    teacher.network.first[1].running_mean -= step[:, -1]
    direction = RngKey(0).at(0).normal(slice(0, 1), before.shape)[0]
    direction = direction * Channels.of(before).weights(before)
    assert relative_error(shifts, ((teacher(images) - before) * direction).sum(1)) < 1e-4


@pytest.mark.parametrize("seed", range(5))
def test_an_allocation_reaches_its_goal_at_near_the_least_damage(seed):
    teacher, images = wrapped(deep(2)), randn(2, 2, 6, 6)
    traced = layers.trace(teacher, teacher.network, images)
    groups, _ = find_channel_groups(teacher, traced, images)
    scales = randn(len(groups), seed=seed).exp().tolist()
    damage = {k: {cut: v * cut**2 for cut in k.cuts} for k, v in zip(groups, scales, strict=True)}
    goal = (0.3 + 0.1 * seed) * macs_after(traced, {})
    choices = itertools.product(*(one.cuts for one in groups))
    enough = [dict(zip(groups, one, strict=True)) for one in choices]
    enough = [one for one in enough if macs_after(traced, one) <= goal]
    cuts = allocate(damage, traced, macs_after(traced, {}) - goal)
    harms = [sum(damage[k][cut] for k, cut in one.items()) for one in (cuts, *enough)]
    assert cuts in enough
    assert harms[0] <= 1.35 * min(harms)


def test_a_constant_channel_moves_into_the_next_batchnorm():
    teacher, images = classifier("padded"), randn(200, 2, 6, 6)
    teacher.network.first[1].weight.data[:5], teacher.network.first[1].bias.data[:5] = 0, 2
    student, plan = pruned(teacher, 0.4, images)
    assert plan["first.0"]["out"][:5] == [0, 1, 2, 3, 4]
    assert relative_error(student(images), teacher(images)) < 0.02


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize(
    "wrap",
    [
        nn.utils.weight_norm,
        nn.utils.parametrizations.weight_norm,
        lambda layer: nn.utils.prune.identity(layer, "weight"),
    ],
)
def test_computed_weights_are_pruned_like_plain_ones(wrap):
    plain, odd, images = classifier("residual"), classifier("residual"), randn(200, 2, 6, 6)
    wrap(odd.network.head), wrap(odd.network.first[0])
    before, (expected, _), (student, plan) = (
        odd(images),
        *(pruned(x, 0.3, images) for x in (plain, odd)),
    )
    close(student(images), expected(images), 1e-6)
    close(odd(images), before, 0)
    apply_plan(odd.network, plan)
    odd.load_state_dict(student.state_dict())


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("full"), RuntimeError("CUDA error: an illegal memory access")]
)
def test_a_hardware_error_does_not_just_rule_out_a_group(error):
    with (
        mock.patch.object(trial_cuts, "_first_difference", side_effect=error),
        pytest.raises(Exception, match=str(error)),
    ):
        pruned(classifier("residual"), 0.3, randn(4, 2, 6, 6))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["shufflenet_v2_x0_5", "mobilenet_v2", "mobilenet_v3_small"])
def test_mobile_networks_keep_widths_that_hardware_likes(name):
    network = pytest.importorskip("torchvision").models.get_model(name, num_classes=3)
    images = randn(16, 3, 32, 32).float()
    for layer in network.modules():
        layer.momentum = 1.0
    network(images)
    teacher = wrapped(network, (3, 32, 32)).float()
    student, plan = pruned(teacher, 0.2, images)
    assert 0.78 < count_macs(student, images) / count_macs(teacher, images) <= 0.8
    for cut in (layer for layer, sides in plan.items() if "out" in sides):
        before, after = (len(one.network.get_submodule(cut).weight) for one in (teacher, student))
        assert after % (8 if before >= 32 else 4 if before >= 16 else 1) == 0, cut


@pytest.mark.parametrize("channels_last", [False, True])
def test_silent_channels_under_a_response_norm_go_without_a_trace(channels_last):
    timm = pytest.importorskip("timm.layers")
    mlp = trained(timm.GlobalResponseNormMlp(2, 16, 3, use_conv=not channels_last)).double()
    mlp.grn.weight.data, mlp.grn.bias.data = randn(16), torch.zeros(16).double()
    mlp.fc1.weight.data[::2], mlp.fc1.bias.data[::2] = 0, 0
    teacher = wrapped(nn.Sequential(mlp, nn.AdaptiveAvgPool2d((3, 1)), nn.Flatten()), (2, 2, 2))
    images = randn(64, 2, 2, 2)
    (group,), _ = find_channel_groups(teacher, layers_of(teacher, images), images[:2])
    student = faithful_copy(teacher)
    apply_plan(student.network, channel_groups.plan_for([(group, list(range(0, 16, 2)))]))
    assert student.network[0].grn.weight.shape == (8,)
    close(student(images), teacher(images), 1e-5)


@pytest.mark.parametrize(
    ("between", "norm"),
    [(nn.Identity(), "2"), (nn.ReLU(inplace=True), None), ("shortcut", None)],
)
def test_an_offset_goes_only_into_a_batchnorm_that_alone_reads_the_layer(between, norm):
    class Network(nn.Sequential):
        def forward(self, x):
            x = self[1](self[0](x))
            return (self[2](x) + (x if between == "shortcut" else 0)).flatten(1)

    middle = nn.Identity() if between == "shortcut" else between
    model = wrapped(Network(nn.Conv2d(2, 4, 1, bias=False), middle, nn.BatchNorm2d(4)))
    assert layers.trace(model, model.network, randn(2, 2, 6, 6))["0"].norm == norm


def cut_by(network, ratio, size=(2, 6, 6)):
    """The plan, once it is known to save what was asked."""
    teacher, images = wrapped(network, size).requires_grad_(False), randn(8, *size)
    student, plan = pruned(teacher, ratio, images)
    assert count_macs(student, images) <= (1 - ratio) * count_macs(teacher, images)
    return plan


def test_a_transposed_convolution_saves_what_was_asked():
    up = nn.ConvTranspose2d(2, 12, 2, 2), nn.ReLU(), nn.Conv2d(12, 1, 1), nn.Flatten()
    assert list(cut_by(nn.Sequential(*up), 0.3)) == ["0", "2"]


def test_the_work_inside_fused_attention_is_counted():
    layer = nn.TransformerEncoderLayer(4, 2, 12, batch_first=True)
    network, tokens = nn.Sequential(nn.Flatten(1, 2), layer, nn.Flatten()), 6
    expected = tokens * 4 * (4 * 4 + 2 * tokens + 2 * 12)
    assert count_macs(wrapped(network, (2, 3, 4)), randn(2, 2, 3, 4)) == expected
    assert "1.linear1" in cut_by(network, 0.1, (2, 3, 4))


@pytest.mark.slow
def test_a_swin_transformer_loses_the_hidden_channels_of_its_mlps():
    swin = pytest.importorskip("torchvision.models.swin_transformer")
    parts = {"block": swin.SwinTransformerBlockV2, "downsample_layer": swin.PatchMergingV2}
    network = swin.SwinTransformer([2, 2], 4, [1, 1], [1, 2], [2, 2], num_classes=3, **parts)
    assert any("mlp" in name for name in cut_by(network, 0.1, (3, 8, 8)))


def test_an_early_gate_is_not_taken_for_a_late_layer():
    gate = pytest.importorskip("torchvision.ops").SqueezeExcitation(8, 4)
    tail = (nn.AdaptiveAvgPool2d(1), stage(8, 8, 1), nn.Flatten(), nn.Linear(8, 1000))
    network = nn.Sequential(stage(2, 8), gate, stage(8, 8), *tail)
    teacher = ImageModel(network, (2, 16, 16), [0.0], [1.0], list(map(str, range(1000))))
    pruner = Pruner(teacher.double().eval(), 0.2, randn(2, 2, 16, 16), cpu_context().world)
    assert pruner.fixed_layers({"6": {"in": [0, 1, 2, 3]}}) == ["4.0", "6"]

"""jvp and jvp_penalty in one process."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import deepinv
from tests import reference as ref
from tests.layers import LAYERS, Call
from tests.reference import close, gradients, network, randn, trained


def check_against_differences(model, x, step=1e-6, tolerance=1e-6):
    """The tangent against the stock model, then the penalty's gradient against the penalty."""
    v, stock = randn(*x.shape, seed=1), copy.deepcopy(model)
    output, slope = deepinv.jvp(model, x, v)
    close(output, stock(x))
    close(model.state_dict(), stock.state_dict())
    assert (
        ref.relative_error(slope, (stock(x + step * v) - stock(x - step * v)) / 2 / step)
        < tolerance
    )
    found = gradients(deepinv.jvp_penalty(model, x, v), model.parameters())
    directions = [randn(*weight.shape, seed=2) for weight in model.parameters()]
    ends = []
    with torch.no_grad():
        for move in (step, -2 * step):
            torch._foreach_add_(list(model.parameters()), directions, alpha=move)
            ends.append(deepinv.jvp_penalty(model, x, v))
    along = sum((grad * direction).sum() for grad, direction in zip(found, directions, strict=True))
    assert ref.relative_error(along, (ends[0] - ends[1]) / 2 / step) < tolerance


@pytest.mark.parametrize("name", LAYERS)
def test_the_penalty_trains_through(name):
    if "checkpoint" in name and hasattr(torch.utils.checkpoint, "_NoopSaveInputs"):
        pytest.skip("checkpoint has no forward rule in this version of PyTorch")
    model = nn.Sequential(nn.Conv2d(2, 4, 1), copy.deepcopy(LAYERS[name]), nn.Softsign())
    check_against_differences(trained(model), 3 * randn(3, 2, 4, 4))


@pytest.mark.parametrize(
    "name", ["mobilenetv3_small_050", "test_efficientnet", "test_vit", "test_convnext"]
)
def test_the_penalty_trains_through_timm(name):
    options = {"img_size": 32} if "vit" in name else {}
    model = pytest.importorskip("timm").create_model(name, num_classes=3, **options).double()
    check_against_differences(model, randn(8, 3, 32, 32), step=1e-9, tolerance=1e-4)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("smoothing", [0, 0.2])
@pytest.mark.parametrize("soft", [False, True])
def test_cross_entropy_with_its_options(reduction, smoothing, soft):
    target = randn(3, 4, 2).softmax(1) if soft else torch.tensor([[0, 3], [-100, 1], [2, 2]])
    options = {"weight": randn(4).exp(), "reduction": reduction, "label_smoothing": smoothing}
    model = Call(lambda x, f: F.cross_entropy(f(x), target, **options), nn.Conv1d(2, 4, 1))
    check_against_differences(trained(model), randn(3, 2, 2))


def test_a_normalisation_out_of_sight_raises_in_backward():
    model = trained(
        Call(lambda x, f: torch.native_layer_norm(f(x), [3], None, None, 0.1)[0], nn.Linear(3, 3))
    )
    penalty = deepinv.jvp_penalty(model, randn(4, 3))
    with pytest.raises(RuntimeError, match="would be wrong"):
        penalty.backward()


def test_a_stock_normalisation_before_the_jvp_is_fine():
    x = randn(4, 3).requires_grad_()
    assert torch.autograd.gradcheck(
        lambda x: deepinv.jvp_penalty(torch.sin, F.layer_norm(x, [3]), torch.ones(4, 3)), x
    )


def test_features_that_the_model_keeps_as_attributes():
    class Keeping(nn.Module):
        def forward(self, x):
            self.features = 2 * x
            return x

    model, x = Keeping(), randn(4, 3)
    close(deepinv.jvp(model, x, x, transform=lambda f, x: f(x) + model.features)[1], 3 * x)


def test_a_parameter_direction_through_weight_norm():
    model, x = trained(nn.utils.parametrizations.weight_norm(nn.Linear(3, 2))), randn(4, 3)
    tangent = [randn(*weight.shape) for weight in model.parameters()]
    close(deepinv.jvp(model, x, tangent), ref.jvp(model, x, tangent), 1e-7)


def test_stock_forward_mode_is_wrong_through_batchnorm():
    """The reason for the primitive forms, and for not using stock layers as the reference."""
    model, x, v = network(), randn(4, 2, 3, 3), randn(4, 2, 3, 3, seed=1)
    twin = ref.primitive(model)
    wanted = gradients(ref.penalty(twin, x, v), twin.parameters())[0]
    with torch.autograd.forward_ad.dual_level():
        output = model(torch.autograd.forward_ad.make_dual(x, v))
        stock = torch.autograd.forward_ad.unpack_dual(output).tangent.square().sum() / 4
    assert ref.relative_error(gradients(stock, model.parameters())[0], wanted) > 0.01
    close(gradients(deepinv.jvp_penalty(model, x, v), model.parameters())[0], wanted)


@pytest.mark.parametrize("form", ["sequence", "dict", "part"])
def test_parameter_directions(form):
    model, x = network(), randn(4, 2, 3, 3)
    directions = {name: randn(*weight.shape) for name, weight in model.named_parameters()}
    given = {"sequence": tuple(directions.values()), "dict": directions}.get(form)
    if form == "part":
        given = {"3.weight": directions["3.weight"]}
        directions = {name: given.get(name, 0 * one) for name, one in directions.items()}
    expected = ref.jvp(ref.primitive(model), x, list(directions.values()))
    close(deepinv.jvp(model, x, given), expected)


def test_tied_weights_and_a_layer_reached_through_a_closure():
    first, second, x = nn.Linear(3, 3), nn.Linear(3, 3), randn(4, 3)
    second.weight = first.weight
    model = trained(Call(lambda x, f, _: second(f(x).tanh()), first, second))
    tangent = [randn(*weight.shape) for weight in model.parameters()]
    close(deepinv.jvp(model, x, tangent), ref.jvp(model, x, tangent))
    with pytest.raises(ValueError, match="tied"):
        deepinv.jvp(model, x, {f"layers.{i}.weight": randn(3, 3, seed=i) for i in (0, 1)})


@pytest.mark.parametrize("training", [False, True])
def test_a_transform_that_takes_a_gradient(training):
    model, x, v = network().train(training), randn(4, 2, 3, 3), randn(4, 2, 3, 3, seed=1)
    twin = ref.primitive(model)
    expected = ref.jvp(
        twin, x, v, lambda f, x: torch.autograd.grad(f(x).sum(), x, create_graph=True)[0]
    )
    actual = deepinv.jvp(
        model, x, v, transform=lambda f, x: torch.func.grad(lambda z: f(z).sum())(x)
    )
    close(actual, expected)
    close(model.state_dict(), twin.state_dict())
    close(
        gradients(actual[1].square().sum(), model.parameters()),
        gradients(expected[1].square().sum(), twin.parameters()),
    )


def test_the_model_and_the_inputs_are_left_as_they_were():
    model = nn.Sequential(nn.ReLU(inplace=True), network(norm=nn.SyncBatchNorm))
    x, v = randn(4, 2, 3, 3), randn(4, 2, 3, 3, seed=1)
    before = [(type(module), dict(vars(module))) for module in model.modules()]
    deepinv.jvp_penalty(model, x, v)
    assert [(type(module), vars(module)) for module in model.modules()] == before
    assert model[1][1].num_batches_tracked == 1
    assert not model[1][1].running_mean.requires_grad
    close((x, v), (randn(4, 2, 3, 3), randn(4, 2, 3, 3, seed=1)))


def test_matching_trains_the_student_and_the_input_but_not_the_teacher():
    model, teacher = network(), network(seed=1).eval()
    x, v = randn(4, 2, 3, 3).requires_grad_(), randn(4, 2, 3, 3, seed=1)
    twin = ref.primitive(model)
    output, penalty = deepinv.jvp_penalty(model, x, v, teacher=teacher, return_output=True)
    wanted, slope = ref.jvp(twin, x, v)
    expected = (slope - ref.jvp(ref.primitive(teacher), x, v)[1]).square().sum() / 4
    close((output, penalty), (wanted, expected))
    penalty.backward()
    found = [one.grad for one in (x, *model.parameters())]
    close(found, gradients(expected, [x, *twin.parameters()]))
    assert all(weight.grad is None for weight in teacher.parameters())


def test_the_default_tangent_estimates_the_frobenius_norm():
    model, x = trained(nn.Linear(4, 3)), randn(20_000, 4)
    first, second = (
        deepinv.jvp_penalty(model, x, generator=torch.Generator().manual_seed(1)) for _ in range(2)
    )
    assert first == second
    assert ref.relative_error(first, model.weight.square().sum()) < 0.03


def test_dropout_uses_one_mask():
    output, slope = deepinv.jvp(nn.Dropout(0.5), torch.ones(4, 50), torch.ones(4, 50))
    assert 0 < output.count_nonzero() < 200
    assert output.equal(slope)


@pytest.mark.parametrize("norm", ["train", "eval", "frozen"])
def test_a_resnet_under_bf16_autocast(norm):
    vision = pytest.importorskip("torchvision")
    layer = vision.ops.FrozenBatchNorm2d if norm == "frozen" else nn.BatchNorm2d
    block = vision.models.resnet.BasicBlock
    stages = [block(8, 8, norm_layer=layer) for _ in range(2)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)]
    model = nn.Sequential(nn.Conv2d(3, 8, 3), *stages, *head).train(norm == "train")
    x, v = torch.randn(2, 8, 3, 12, 12)
    results = []
    for enabled in (True, False):
        with torch.autocast("cpu", torch.bfloat16, enabled=enabled):
            slope, penalty = deepinv.jvp(model, x, v)[1], deepinv.jvp_penalty(model, x, v)
        results.append((slope, penalty, gradients(penalty, model.parameters())[0]))
    assert results[0][1].dtype == torch.float32
    for half, full, tolerance in zip(*results, (0.15, 0.1, 0.3), strict=True):
        assert ref.relative_error(half, full) < tolerance


def test_structured_outputs():
    def model(x):
        return {"logits": 2 * x, "more": (3 * x, None, x.argmax(1))}

    x = randn(4, 3)
    close(deepinv.jvp(model, x, x)[1]["more"][0], 3 * x)
    close(deepinv.jvp_penalty(model, x, x), 13 * x.square().sum() / 4)


def test_a_model_already_compiled_and_run():
    torch.compiler.reset()
    model, x = torch.compile(network(), backend="eager"), randn(4, 2, 3, 3)
    model(x)
    close(deepinv.jvp(model, x, x.cos()), ref.jvp(ref.primitive(network()), x, x.cos()))


def test_an_empty_batch():
    model = network()
    penalty = deepinv.jvp_penalty(model, randn(0, 2, 3, 3))
    assert penalty == 0
    assert not any(grad.any() for grad in gradients(penalty, model.parameters()))


LINEAR, X = nn.Linear(3, 2), torch.ones(4, 3)


@pytest.mark.parametrize(
    ("model", "tangent", "options", "message"),
    [
        (LINEAR, X[:1], {}, r"shape \(1, 3\), but the input has \(4, 3\)"),
        (LINEAR, [X], {}, "1 tensors, but the model has 2"),
        (LINEAR, {"module.bias": X}, {}, "unknown parameters"),
        (LINEAR, {"bias": X}, {}, "parameter 'bias' has"),
        (LINEAR, {"bias": X[0, :2]}, {"teacher": LINEAR}, "input space"),
        (LINEAR, X, {"teacher": nn.Linear(3, 1)}, "the teacher's"),
        (lambda x: SimpleNamespace(logits=x), X, {}, "holds no tensor"),
        (lambda x: x.detach(), X, {}, "no tangent reached"),
        (lambda x: deepinv.jvp(LINEAR, x, x)[1], X, {}, "inside another"),
    ],
)
def test_bad_input(model, tangent, options, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        deepinv.jvp_penalty(model, X, tangent, **options)
    assert torch.autograd.forward_ad._current_level == -1


def test_inference_mode_is_refused():
    with torch.inference_mode(), pytest.raises(RuntimeError, match="inference mode"):
        deepinv.jvp(LINEAR, X, X)

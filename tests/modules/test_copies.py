"""Shadows and deep copies follow a model's hooks, or are refused."""

import pytest
import torch
from torch import nn

import deepinv
from deepinv.errors import UserError
from deepinv.modules.copies import faithful_copy, shadow
from tests import reference as ref
from tests.odd_models import HOOKS, Keeper, Tap, build
from tests.reference import close, randn
from tests.threads import race

X = randn(3, 4, 2, 2)
FED = {"input_size": (2, 6, 6), "mean": 0.5, "std": 0.25, "steps": 3, "progress": False}


def directions(model):
    return [randn(*weight.shape, seed=i) for i, weight in enumerate(model.parameters())]


@pytest.mark.parametrize("name", HOOKS)
@pytest.mark.parametrize("first", [faithful_copy, lambda model: shadow(model, {})])
@pytest.mark.parametrize("second", [faithful_copy, lambda model: shadow(model, {})])
def test_a_copy_of_a_copy_leaves_no_trace(name, first, second):
    model = Tap(HOOKS[name])
    between = first(model)
    output = second(between)(X)
    assert not hasattr(model, "mid") and not hasattr(between, "mid")
    close(output, model(X))


def test_the_callers_observers_still_see_a_shadow_run():
    model, seen = Tap(lambda owner: Keeper(owner)), []
    (keeper,) = model.first._forward_hooks.values()
    model.second.register_forward_hook(lambda layer, _, y: seen.append((model.training, y)))
    deepinv.jvp(model, X, directions(model))
    close(keeper.latest, nn.Conv2d.forward(model.first, X))
    assert len(seen) == 1 and keeper.owner is model


def test_a_transform_may_name_the_model_itself():
    model = Tap(HOOKS["method"])

    def middle(f, x):
        return f(x) * model.mid

    close(*(jvp(model, X, directions(model), transform=middle) for jvp in (deepinv.jvp, ref.jvp)))
    close(*(ntk(model, X, transform=middle) for ntk in (deepinv.ntk, ref.ntk)))


def test_threads_do_not_share_what_a_hook_stores():
    model = Tap(HOOKS["closure"])
    expected = [ref.jvp(model, i * X, directions(model)) for i in range(4)]
    close(
        race(*(lambda i=i: deepinv.jvp(model, i * X, directions(model)) for i in range(4))),
        expected,
    )


def test_invert_equals_that_of_a_model_with_no_hook():
    hooked, plain = build(["hook: closure"]), build(["hook: closure"])
    plain[3].first._forward_hooks.clear()
    plain[3].forward = lambda x, m=plain[3]: m.second((y := m.first(x)).tanh()) + y.sin()
    close(deepinv.invert(hooked, 2, **FED), deepinv.invert(plain, 2, **FED))
    assert not hasattr(hooked[3], "mid")


def _out_of_reach(owner):
    holder = type("Holder", (), {"owner": owner})
    return lambda layer, args, y: setattr(holder.owner, "mid", y)


CALLS = [
    lambda model, x: deepinv.jacobian(model, x),
    lambda model, x: deepinv.ntk(model, x),
    lambda model, x: deepinv.invert(model, 2, **FED),
    lambda model, x: deepinv.quantize(model, images=2, **FED),
]


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize(
    "call", [*CALLS, lambda model, x: deepinv.jvp(model, x, directions(model))]
)
def test_a_hook_that_writes_to_the_original_is_refused(call, has_run):
    model, x = build([]).insert(3, Tap(_out_of_reach)), randn(3, 2, 6, 6)
    if has_run:
        model(x)
    with pytest.raises(UserError, match=r"sets 3\.mid on the original"):
        call(model, x)


@pytest.mark.parametrize("call", CALLS)
def test_a_hook_that_tells_the_copy_from_the_model_is_refused(call):
    model = build([])
    gains = {id(model[0]): 2.0}
    model[0].register_forward_hook(lambda layer, _, y: y * gains.get(id(layer), 1.0))
    with pytest.raises(UserError, match="gives another output"):
        call(model, randn(3, 2, 6, 6))


def test_a_recorder_that_a_shadow_would_miss_is_refused():
    model, x = build([]), randn(3, 2, 3, 3)
    model[1].register_forward_pre_hook(lambda _, args: args[0] + model[0].bias.sum())
    stats = deepinv.FeatureStatistics(model)

    def loss(f, x):
        with stats:
            f(x)
        return stats.loss()

    with pytest.raises(UserError, match="gained a hook"):
        deepinv.jvp(model, x, directions(model), transform=loss)
    close(deepinv.jvp(model, x, directions(model), transform=loss)[0], loss(model, x))


def test_a_traced_model():
    model = torch.fx.symbolic_trace(ref.network().eval())
    x = randn(2, 2, 3, 3)
    close(faithful_copy(model)(x), model(x))
    close(deepinv.ntk(model, x), ref.ntk(model, x))

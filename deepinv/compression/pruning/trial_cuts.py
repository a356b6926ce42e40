"""Check traced groups: cutting some of their channels must give what zeroing them gives.

The trace knows nothing of padded shortcuts, shuffles, attention heads or statistics across
channels.
"""

import traceback
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from deepinv.compression.pruning.channel_groups import ChannelGroup, plan_for
from deepinv.compression.pruning.layers import kept_outputs
from deepinv.execution.hardware_errors import is_hardware_error
from deepinv.execution.precision import exact_fp32
from deepinv.models.weights.channel_plan import Plan, apply_plan, is_response_norm, kept
from deepinv.modules.copies import faithful_copy
from deepinv.modules.outputs import all_values
from deepinv.modules.watching import watching_products

_TOLERANCE = 1e-4  # relative. It allows for float32 sums in another order


def described(network: nn.Module, name: str) -> str:
    """A module of ``network`` as a message names it, such as ``layer1.norm (GroupNorm)``."""
    return f"{name or 'the model'} ({type(network.get_submodule(name)).__name__})"


def _trial_plan(groups: Sequence[ChannelGroup]) -> Plan:
    """A plan that removes about a quarter of each group's channels, at random.

    Their number is odd, so that an operator which splits the channels into equal parts fails. It
    differs between neighbours, so that two groups which must stay equally wide fail too.
    """
    generator = torch.Generator().manual_seed(0)
    dropped = []
    for position, group in enumerate(groups):
        count = group.width // 4
        if count % 2 == 0:
            count += 1
        if position % 2 == 1 and count + 2 < group.width:
            count += 2
        dropped.append((group, torch.randperm(group.width, generator=generator)[:count].tolist()))
    return plan_for(dropped)


def _zero_channels(channels: list[int], norm: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """A forward pre-hook that sets these ``channels`` of the input to zero."""
    (x,) = inputs
    channel_axis = getattr(norm, "channel_dim", -1)
    return x.index_fill(channel_axis, torch.tensor(channels, device=x.device), 0)


def _zeroed_copy(model: Any, plan: Plan) -> Any:
    """A copy of full size, in which no layer reads the channels that ``plan`` removes."""
    copy = faithful_copy(model)
    for name, sides in plan.items():
        layer = copy.network.get_submodule(name)
        if "in" in sides:
            layer.weight[:, sides["in"]] = 0
        if is_response_norm(layer):  # its mean over channels would pass them on to the others
            layer.register_forward_pre_hook(partial(_zero_channels, sides["out"]))
    return copy


def _run(model: Any, names: Sequence[str], images: Tensor) -> tuple[dict[str, Tensor], Tensor]:
    """The outputs of the named layers, in the order in which they run, and the model's own."""
    layer_outputs = {}

    def record(name: str, _: Tensor, output: Tensor) -> None:
        layer_outputs[name] = output.clone()  # an operator may change it in place

    with watching_products({name: model.network.get_submodule(name) for name in names}, record):
        model_output = all_values(model(images))
    return layer_outputs, model_output


def _agree(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape:
        return False
    return bool((actual - expected).norm() <= _TOLERANCE * actual.norm())


def _first_difference(cut_model: Any, zeroed_model: Any, plan: Plan, images: Tensor) -> str | None:
    """The first result that differs between the two copies, in words."""
    readers = [name for name, sides in plan.items() if "in" in sides]
    cut_outputs, cut_result = _run(cut_model, readers, images)
    zeroed_outputs, zeroed_result = _run(zeroed_model, readers, images)
    for name, output in zeroed_outputs.items():
        layer = zeroed_model.network.get_submodule(name)
        channels = kept(plan, name, "out", len(layer.weight))
        if not _agree(cut_outputs[name], kept_outputs(output, layer, channels)):
            return f"the others on their way to {name}"
    if not _agree(cut_result, zeroed_result):
        return "the model's output"
    return None


def _module_that_raised(error: Exception, network: nn.Module) -> str:
    """The name of the innermost module of ``network`` in the traceback of ``error``."""
    names = {id(module): name for name, module in network.named_modules()}
    innermost = ""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        innermost = names.get(id(frame.f_locals.get("self")), innermost)
    return innermost


@torch.no_grad()
@exact_fp32()
def trial_failure(model: Any, groups: Sequence[ChannelGroup], images: Tensor) -> str | None:
    """What goes wrong when all the ``groups`` lose some channels, or None if nothing does."""
    plan = _trial_plan(groups)
    cut_model = faithful_copy(model)
    try:
        apply_plan(cut_model.network, plan)
        difference = _first_difference(cut_model, _zeroed_copy(model, plan), plan, images)
    except Exception as error:  # a model that was cut wrongly may raise anything
        if is_hardware_error(error):
            raise
        culprit = described(model.network, _module_that_raised(error, cut_model.network))
        return f"{culprit} does not run with fewer of them"
    if difference is None:
        return None
    return f"removing some changes {difference}"

"""A channel plan: the indices that each layer loses, on its ``in`` or ``out`` side."""

from typing import Any

from torch import nn
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from deepinv.torch_internals import pre_hook_table, remove_pre_hook

Plan = dict[str, dict[str, list[int]]]


def plans_of(network: nn.Module) -> list[Plan]:
    """The cuts that ``network`` has been through, in order."""
    return vars(network).get("_channel_plans", [])


def _reparametrizing_hooks(layer: nn.Module) -> dict[int, Any]:
    hooks = pre_hook_table(layer).items()
    return {k: v for k, v in hooks if isinstance(v, WeightNorm | SpectralNorm | BasePruningMethod)}


def computed_weights(network: nn.Module) -> list[str]:
    """The layers that compute a weight from other tensors, as under ``weight_norm``."""
    return [
        name
        for name, layer in network.named_modules()
        if parametrize.is_parametrized(layer) or _reparametrizing_hooks(layer)
    ]


def _store_weights(layer: Any) -> None:
    """Make the weights that ``layer`` computes ordinary parameters, with their present values."""
    for key, hook in _reparametrizing_hooks(layer).items():
        hook.remove(layer)
        remove_pre_hook(layer, key)
    if parametrize.is_parametrized(layer):
        names, base = list(layer.parametrizations), type(layer).__bases__[0]
        values = [getattr(layer, name).detach() for name in names]
        # PyTorch's own removal edits a class that all copies of the layer share.
        del layer.parametrizations
        layer.__class__ = base
        for name, value in zip(names, values, strict=True):
            setattr(layer, name, nn.Parameter(value))


def is_response_norm(layer: nn.Module) -> bool:
    """Whether it is ConvNeXt V2's global response normalisation, in timm or Hugging Face."""
    return type(layer).__name__ in ("GlobalResponseNorm", "ConvNextV2GRN")


def _cut_response_norm(layer: Any, lost: list[int]) -> None:
    """It divides by a mean over the channels, so this is exact if the lost ones were silent."""
    count = layer.weight.shape[-1]
    left = sorted(set(range(count)) - set(lost))
    for name, factor in ("weight", count / len(left)), ("bias", 1.0):
        old = getattr(layer, name)
        setattr(layer, name, nn.Parameter(factor * old.detach()[..., left], old.requires_grad))


def apply_plan(network: nn.Module, plan: Plan) -> None:
    """Apply ``plan`` in place, with Torch-Pruning's rule for each kind of layer.

    A layer that it names no longer computes its weights, even if it loses nothing.
    """
    import torch_pruning

    rules = torch_pruning.DependencyGraph()
    for name, sides in plan.items():
        layer = network.get_submodule(name)
        _store_weights(layer)
        if is_response_norm(layer):
            _cut_response_norm(layer, sides.get("out", []))
            continue
        rule = rules.get_pruner_of_module(layer)
        for side, indices in sides.items():
            {"in": rule.prune_in_channels, "out": rule.prune_out_channels}[side](layer, indices)
    vars(network)["_channel_plans"] = [*plans_of(network), plan]


def kept(plan: Plan, name: str, side: str, count: int) -> list[int]:
    """Which of a layer's ``count`` channels survive."""
    return sorted(set(range(count)) - set(plan.get(name, {}).get(side, ())))


def is_cut(network: nn.Module) -> bool:
    """Whether the latest pruning of ``network`` removed any channel."""
    return any(plans_of(network)[-1].values())

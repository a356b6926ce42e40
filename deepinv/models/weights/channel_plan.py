"""A channel plan: the indices that each layer loses, on its ``in`` or ``out`` side."""

from typing import Any

from torch import Tensor, nn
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


def _non_scalar_tensors(layer: nn.Module) -> dict[str, Tensor]:
    tensors = [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]
    return {name: tensor for name, tensor in tensors if tensor.numel() > 1}


def channelwise_width(layer: nn.Module) -> int | None:
    """The channels of a layer that has one value for each in every tensor, or None for others.

    A frozen BatchNorm of any class is such a layer. Those that Torch-Pruning knows do not count.
    """
    from torch_pruning import ops

    if ops.module2type(layer) != ops.OPTYPE.ELEMENTWISE:
        return None
    if any(child.state_dict() for child in layer.children()):
        return None
    shapes = {tensor.squeeze().shape for tensor in _non_scalar_tensors(layer).values()}
    if len(shapes) != 1:
        return None
    (shape,) = shapes
    return shape[0] if len(shape) == 1 else None


def _cut_channelwise(layer: Any, width: int, lost: list[int]) -> None:
    remaining = sorted(set(range(width)) - set(lost))
    for name, old in _non_scalar_tensors(layer).items():
        shape = [len(remaining) if size == width else 1 for size in old.shape]
        new = old.detach().flatten()[remaining].view(shape)
        is_parameter = isinstance(old, nn.Parameter)
        setattr(layer, name, nn.Parameter(new, old.requires_grad) if is_parameter else new)
    for name, value in list(vars(layer).items()):
        if type(value) is int and value == width:  # such as num_features
            setattr(layer, name, len(remaining))
    if is_response_norm(layer):
        # It divides by a mean over the channels, so this is exact if the lost ones were silent.
        layer.weight.detach().mul_(width / len(remaining))


def apply_plan(network: nn.Module, plan: Plan) -> None:
    """Apply ``plan`` in place, with Torch-Pruning's rule for each kind of layer.

    A layer that it names no longer computes its weights, even if it loses nothing.
    """
    import torch_pruning

    rules = torch_pruning.DependencyGraph()
    for name, sides in plan.items():
        layer = network.get_submodule(name)
        _store_weights(layer)
        width = channelwise_width(layer)
        if width is not None:
            _cut_channelwise(layer, width, sides.get("out", []))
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

"""Start a student from its teacher's weights, where the shapes allow."""

from itertools import takewhile

import torch
from torch import Tensor, nn

from deepinv.torch_internals import buffer_table, parameter_table


def _tensors(network: nn.Module) -> dict[str, dict[str, Tensor]]:
    """By layer, its own weights and running statistics."""
    layers = {}
    for name, layer in network.named_modules():
        statistics = {k: v for k, v in buffer_table(layer).items() if k.startswith("running_")}
        if own := {k: v for k, v in (parameter_table(layer) | statistics).items() if v is not None}:
            layers[name] = own
    return layers


@torch.no_grad()
def inherit_weights(student: nn.Module, teacher: nn.Module) -> list[str]:
    """Copy the leading layers that match in shape, and any that match in name too.

    Returns the student's names for them. A layer with a frozen parameter is left as it is.
    """
    own, given = _tensors(student), _tensors(teacher)

    def fits(pair: tuple[str, str]) -> bool:
        shapes = [{k: v.shape for k, v in one.items()} for one in (own[pair[0]], given[pair[1]])]
        return shapes[0] == shapes[1]

    sources = {name: name for name in own if name in given and fits((name, name))}
    sources |= dict(takewhile(fits, zip(own, given, strict=False)))
    copied = []
    for name, source in sources.items():
        if all(one.requires_grad for one in own[name].values() if isinstance(one, nn.Parameter)):
            for key, tensor in own[name].items():
                tensor.copy_(given[source][key])
            copied.append(name)
    return copied

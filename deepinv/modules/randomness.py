"""Find the layer that makes a model answer at random in evaluation mode."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from deepinv.modules.copies import frozen, named_layers
from deepinv.modules.outputs import tensors_of

_ROUNDING = 1e-4  # relative. A model that only shuffles its tokens differs by less


def _random_state(device: torch.device) -> Tensor:
    states = [torch.get_rng_state()]
    if device.type == "cuda":
        states.append(torch.cuda.get_rng_state(device))
    return torch.cat(states)


def _differ(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return True
    first, second = first.double(), second.double()
    return bool((first - second).norm() > _ROUNDING * first.norm())


def _drawing_layer(model: nn.Module, example: Tensor) -> str:
    """The name of the first layer to draw random numbers in its own ``forward``."""
    start = _random_state(example.device)
    running: list[str] = [""]
    found: list[str] = []

    def look() -> None:
        if not (found or torch.equal(start, _random_state(example.device))):
            found.append(running[-1])

    def enter(name: str, *_: Any) -> None:
        look()
        running.append(name)

    def leave(*_: Any) -> None:
        look()
        running.pop()

    with ExitStack() as hooks:
        for name, layer in named_layers(model):
            if not isinstance(layer, torch.jit.ScriptModule):  # it takes no hooks
                hooks.enter_context(layer.register_forward_pre_hook(partial(enter, name)))
                hooks.enter_context(layer.register_forward_hook(leave))
        model(example.clone())
    return found[0] if found else ""


@torch.no_grad()
def random_layer(model: nn.Module, example: Tensor) -> str | None:
    """The name of a layer whose random numbers change the output, or ``None`` if there is none."""
    device = example.device
    with frozen(model), torch.random.fork_rng([device] if device.type == "cuda" else []):
        start = _random_state(device)
        first = tensors_of(model(example.clone()))
        if torch.equal(start, _random_state(device)):
            return None
        second = tensors_of(model(example.clone()))
        return _drawing_layer(model, example) if any(map(_differ, first, second)) else None

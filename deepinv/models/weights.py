"""Fit a checkpoint's tensors to a network, and save a network's own."""

import copy
import json
import os
from collections.abc import Collection, Iterator
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn

from deepinv.core.files import save_tensors
from deepinv.core.modules import unwrap
from deepinv.errors import UserError, error_context
from deepinv.models.channel_plan import apply_plan, plans_of
from deepinv.models.checkpoints import read_checkpoint

_PLANS = "channel_plans"


def save_weights(network: nn.Module, path: Path) -> None:
    state = network.state_dict()
    tensors = {k: v.cpu().clone(memory_format=torch.contiguous_format) for k, v in state.items()}
    plans = plans_of(network)
    save_tensors(tensors, path, {_PLANS: json.dumps(plans)} if plans else None)


def _cut_as_saved(network: nn.Module, path: Path) -> None:
    if path.suffix.lower() == ".safetensors":
        with error_context(f"the channel plan in {path} does not fit the model"):
            with safe_open(path, "pt") as file:
                plans = json.loads((file.metadata() or {}).get(_PLANS, "[]"))
            for plan in plans[len(plans_of(network)) :]:
                apply_plan(network, plan)


def _without(key: str, wrappers: Collection[str]) -> str:
    return ".".join(part for part in key.split(".") if part not in wrappers)


def _readings(saved: dict[str, Tensor], names: Collection[str]) -> Iterator[dict[str, Tensor]]:
    """``saved`` under the network's ``names``, by ever freer readings of its keys.

    Wrappers are dropped from both sides, so a layer that is really called ``module`` still meets
    its tensors. A reading under which two keys would become one is skipped.
    """
    for wrappers in ((), ("_orig_mod",), ("_orig_mod", "module")):
        own = {_without(name, wrappers): name for name in names}
        state = {_without(key, wrappers): tensor for key, tensor in saved.items()}
        while (len(own), len(state)) == (len(names), len(saved)):
            yield {own.get(key, key): tensor for key, tensor in state.items()}
            if len({key.partition(".")[0] for key in state}) > 1 or any(
                "." not in k for k in state
            ):
                break
            state = {key.partition(".")[2]: tensor for key, tensor in state.items()}


def _faults(state: dict[str, Tensor], own: dict[str, Tensor]) -> dict[str, list[str]]:
    filled = {id(own[key]) for key in state if key in own}  # one name suffices for a tied tensor
    faults = {
        "missing": [key for key, tensor in own.items() if id(tensor) not in filled],
        "surplus": [key for key in state if key not in own],
        "misshapen": [
            f"{key} {tuple(tensor.shape)} for {tuple(own[key].shape)}"
            for key, tensor in state.items()
            if key in own and tensor.shape != own[key].shape
        ],
    }
    return {kind: keys for kind, keys in faults.items() if keys}


def _weights_only(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Without BatchNorm's step counters, which old checkpoints and frozen layers lack."""
    return {
        key: tensor
        for key, tensor in state.items()
        if isinstance(tensor, Tensor) and not key.endswith("num_batches_tracked")
    }


def load_weights(
    network: nn.Module, path: Path, *, trust: bool = False, opt_in: str = "trust"
) -> None:
    """Fill every tensor of ``network`` from ``path``, or name the file and what does not fit.

    If the file is of a pruned network, ``network`` is cut to its channel plan first.
    """
    saved = _weights_only(read_checkpoint(path, trust=trust, opt_in=opt_in))
    _cut_as_saved(network, path)
    own = _weights_only(network.state_dict(keep_vars=True))
    state = min(_readings(saved, own), key=lambda one: sum(map(len, _faults(one, own).values())))
    if faults := _faults(state, own):
        lists = [
            f"{len(keys)} {kind}: {', '.join(keys[:8])}{', ...' * (len(keys) > 8)}"
            for kind, keys in faults.items()
        ]
        raise UserError(f"{path} does not fit the model. {'; '.join(lists)}")
    with torch.no_grad():
        for key, tensor in state.items():
            own[key].copy_(tensor)


def load_pruned(original: nn.Module, path: str | os.PathLike[str]) -> nn.Module:
    """A copy of ``original``, cut to the channel plan in a ``student.safetensors``, and loaded.

    ``original`` is the architecture that was pruned, plain or wrapped, with any weights. The copy
    is in evaluation mode, and takes the same normalised images. No code in the file is run.
    """
    network = copy.deepcopy(unwrap(original))
    try:
        load_weights(network, Path(path).expanduser())
    except UserError as error:
        raise ValueError(str(error)) from error
    return network.eval()

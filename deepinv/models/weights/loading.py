"""Fit a checkpoint's tensors to a network, and save a network's own."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn

from deepinv.errors import UserError, error_context, setting, warn
from deepinv.files import save_tensors
from deepinv.models.weights.channel_plan import apply_plan, plans_of
from deepinv.models.weights.checkpoints import is_safetensors, read_checkpoint
from deepinv.models.weights.weight_sets import WeightSet, choose_set, find_sets
from deepinv.modules.copies import faithful_copy, unwrap

_PLANS = "channel_plans"
_COUNTERS = ("num_batches_tracked", "total_ops", "total_params")


def save_weights(network: nn.Module, path: Path) -> None:
    state = network.state_dict()
    tensors = {k: v.cpu().clone(memory_format=torch.contiguous_format) for k, v in state.items()}
    plans = plans_of(network)
    save_tensors(tensors, path, {_PLANS: json.dumps(plans)} if plans else None)


def _cut_as_saved(network: nn.Module, path: Path) -> None:
    if is_safetensors(path):
        with error_context(f"the channel plan in {path} does not fit the model"):
            with safe_open(path, "pt") as file:
                plans = json.loads((file.metadata() or {}).get(_PLANS, "[]"))
            for plan in plans[len(plans_of(network)) :]:
                apply_plan(network, plan)


def _weights_only(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Without the counters of BatchNorm's steps and of thop, which only some checkpoints have."""
    return {
        key: tensor
        for key, tensor in state.items()
        if isinstance(tensor, Tensor) and not key.endswith(_COUNTERS)
    }


def _listed(keys: Sequence[str]) -> str:
    shown = ", ".join(keys[:8])
    return f"{shown}, ..." if len(keys) > 8 else shown


def _say_what_was_taken(
    path: Path, chosen: WeightSet, sets: list[WeightSet], key: str | None
) -> None:
    others = [other for other in sets if other is not chosen]
    if others:
        advice = "" if key else f". {setting('weights_key')} chooses"
        names = _listed([str(other) for other in others])
        warn(f"{path}: took the weights under {chosen}, and not those under {names}{advice}")
    unused = set(chosen.left_out).difference(*(other.keys for other in others))
    if unused:
        warn(f"{path}: left out {_listed(sorted(unused))}, which the model does not have")


def load_weights(
    network: nn.Module, path: Path, *, trust: bool = False, key: str | None = None
) -> None:
    """Fill every tensor of ``network`` from ``path``, or name the file and what does not fit.

    ``key`` chooses among several sets of weights. If the file is of a pruned network, ``network``
    is cut to its channel plan first.
    """
    checkpoint = read_checkpoint(path, trust=trust)
    saved = {place: _weights_only(state) for place, state in checkpoint.items()}
    _cut_as_saved(network, path)
    network_state = _weights_only(network.state_dict(keep_vars=True))
    sets = find_sets(saved, network_state)
    with error_context(str(path)):
        chosen = choose_set(sets, key)
    if chosen.faults:
        lists = [f"{len(keys)} {kind}: {_listed(keys)}" for kind, keys in chosen.faults.items()]
        place = f" (under {chosen})" if chosen.name else ""
        raise UserError(f"{path}{place} does not fit the model. {'; '.join(lists)}")
    _say_what_was_taken(path, chosen, sets, key)
    with torch.no_grad():
        for name, tensor in chosen.state.items():
            network_state[name].copy_(tensor.to_dense())


def load_pruned(original: nn.Module, path: str | os.PathLike[str]) -> nn.Module:
    """A copy of ``original``, cut to the channel plan in a ``student.safetensors``, and loaded.

    ``original`` is the architecture that was pruned, plain or wrapped, with any weights. The copy
    is in evaluation mode, and takes the same normalised images. No code in the file is run.
    """
    network = faithful_copy(unwrap(original))
    try:
        load_weights(network, Path(path).expanduser())
    except UserError as error:
        raise ValueError(str(error)) from error
    network.eval()
    return network

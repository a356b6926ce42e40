"""Find a network's weights among all that a checkpoint holds, under any key or prefix."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from deepinv.errors import UserError, setting

State = dict[str, Tensor]

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "module")
_USUAL_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "net", "network")
_QUANTIZED = (torch.int8, torch.uint8, torch.qint8, torch.quint8)
_TRAINING_ONLY = re.compile(r"[^.]*(loss|criterion|metric)[^.]*\.", re.IGNORECASE)


@dataclass(frozen=True)
class WeightSet:
    """Tensors under the network's names, which the file has under ``name``.

    ``keys`` are theirs in the file, and ``left_out`` the other keys of the same state dict.
    """

    name: str
    state: State
    keys: list[str]
    left_out: list[str]
    faults: dict[str, list[str]]
    matches: int

    def __str__(self) -> str:
        return self.name or "the top level"

    @property
    def fault_count(self) -> int:
        return sum(map(len, self.faults.values()))

    @property
    def oddness(self) -> int:
        """0 under the keys that usually hold the trained weights, and more for an EMA copy."""
        return sum(part not in ("", *_USUAL_KEYS) for part in self.name.lower().split("."))


def _without(key: str, wrappers: Collection[str]) -> str:
    return ".".join(part for part in key.split(".") if part not in wrappers)


def _faults(state: State, own: State) -> dict[str, list[str]]:
    filled = {id(own[key]) for key in state if key in own}  # one name suffices for a tied tensor
    faults = {
        "missing": [key for key, tensor in own.items() if id(tensor) not in filled],
        "surplus": [key for key in state if key not in own],
        "misshapen": [
            f"{key} {tuple(tensor.shape)} for {tuple(own[key].shape)}"
            for key, tensor in state.items()
            if key in own and tensor.shape != own[key].shape
        ],
        "quantized": [
            f"{key} ({tensor.dtype})"
            for key, tensor in state.items()
            if key in own and own[key].is_floating_point() and tensor.dtype in _QUANTIZED
        ],
        "saved without values": [key for key, tensor in state.items() if tensor.is_meta],
    }
    return {kind: keys for kind, keys in faults.items() if keys}


def _prefixes(keys: Collection[str], names: Collection[str]) -> list[str]:
    """No prefix, and those that many of the network's ``names`` follow in ``keys``."""
    counts = Counter(
        key[: dot.end()]
        for key in keys
        for dot in re.finditer(r"\.", key)
        if key[dot.end() :] in names
    )
    most = max(counts.values(), default=0)
    return ["", *(prefix for prefix, count in counts.items() if 2 * count >= most)]


def _readings(where: str, saved: State, own: State) -> Iterator[WeightSet]:
    """``saved`` under the network's names, by ever freer readings of its keys.

    Wrappers are dropped from both sides, so a layer that is really called ``module`` still meets
    its tensors. A reading under which two keys would become one is skipped.
    """
    for wrappers in ((), _WRAPPERS[:-1], _WRAPPERS):
        names = {_without(name, wrappers): name for name in own}
        keys = {_without(key, wrappers): key for key in saved}
        if (len(names), len(keys)) != (len(own), len(saved)):
            continue
        for prefix in _prefixes(keys, names):
            state, taken, left_out = {}, [], []
            for short, key in keys.items():
                rest = short.removeprefix(prefix)
                if short.startswith(prefix) and (rest in names or not _TRAINING_ONLY.match(rest)):
                    state[names.get(rest, rest)] = saved[key]
                    taken.append(key)
                else:
                    left_out.append(key)
            name = _without(f"{where}.{prefix}", ("", *_WRAPPERS))
            matches = len(state.keys() & own.keys())
            yield WeightSet(name, state, taken, left_out, _faults(state, own), matches)


def find_sets(checkpoint: Mapping[str, State], own: State) -> list[WeightSet]:
    """The best reading of each set that resembles the network, or else of the largest dict."""
    readings = [one for where, saved in checkpoint.items() for one in _readings(where, saved, own)]
    if not (most := max(one.matches for one in readings)):
        return [max(readings, key=lambda one: (-one.oddness, len(one.state)))]
    best: dict[str, WeightSet] = {}
    for one in sorted(readings, key=lambda one: (one.fault_count, len(one.left_out))):
        if 2 * one.matches > most:
            best.setdefault(one.name, one)
    return list(best.values())


def choose_set(sets: list[WeightSet], key: str | None) -> WeightSet:
    """Of the sets that have ``key`` in their name, the one that fits best and is the most usual."""
    names, wanted = ", ".join(map(str, sets)), _without((key or "").lower(), ("", "*", *_WRAPPERS))
    if wanted and not (sets := [one for one in sets if f".{wanted}." in f".{one.name.lower()}."]):
        raise UserError(
            f"nothing is under {setting('weights_key')}={key}. The weights are under {names}"
        )

    def rank(one: WeightSet) -> tuple[int, bool, int]:
        return one.fault_count, bool(wanted) and one.name.lower() != wanted, one.oddness

    chosen = min(sets, key=rank)
    if not chosen.faults and sum(rank(one) == rank(chosen) for one in sets) > 1:
        raise UserError(
            f"it holds several sets of weights: {names}. Choose one with {setting('weights_key')}"
        )
    return chosen

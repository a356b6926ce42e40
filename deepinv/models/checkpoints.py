"""Open a checkpoint as its author saved it, without running code from it."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from deepinv.errors import UserError

_MOST_BYTES = 50 * 10**9
_CONTAINERS = ("state_dict", "model_state_dict", "model_state", "model", "net", "network")


def _open(path: Path, trust: bool, opt_in: str) -> Any:
    try:
        with path.open("rb") as file:
            head, size = file.read(64), path.stat().st_size
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    if size > _MOST_BYTES:
        raise UserError(
            f"{path} has {size / 1e9:,.0f} GB, and the limit is {_MOST_BYTES / 1e9:.0f}"
        )
    if head.startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is a git-lfs pointer, not the weights. Run `git lfs pull`")
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        with torch.serialization.safe_globals([argparse.Namespace]):
            return torch.load(path, map_location="cpu", weights_only=not trust)
    except Exception as error:  # unpickling a damaged file can raise anything
        if "GLOBAL" in str(error) and not trust:
            raise UserError(
                f"{path} needs to run code to load. If you trust it, pass {opt_in}=true"
            ) from error
        reason = str(error).split(". ")[0] or type(error).__name__
        raise UserError(f"{path} is truncated, or is not a checkpoint: {reason}") from error


def _state_dicts(content: Any, where: str) -> dict[str, dict[str, Any]]:
    """Every state dict in ``content``, by where it lies."""
    if isinstance(content, nn.Module):
        content = content.state_dict()
    if not isinstance(content, Mapping):
        return {}
    found: dict[str, dict[str, Any]] = {}
    for key, value in content.items():
        if str(key).lower() in _CONTAINERS:
            found |= _state_dicts(value, f"{where}[{key!r}]")
    tensors = {str(key): value for key, value in content.items() if isinstance(value, Tensor)}
    return found or ({where: tensors} if tensors else {})


def read_checkpoint(path: Path, *, trust: bool, opt_in: str) -> dict[str, Tensor]:
    """The tensors in ``path``. ``opt_in`` names the setting behind ``trust``, for the message."""
    found = _state_dicts(_open(path, trust, opt_in), "")
    if not found:
        raise UserError(f"{path} holds no tensors, at its top or under {', '.join(_CONTAINERS)}")
    if len(found) > 1:
        raise UserError(f"{path} holds several sets of weights: {', '.join(found)}. Keep one")
    return next(iter(found.values()))

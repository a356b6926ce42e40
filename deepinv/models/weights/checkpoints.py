"""Open a checkpoint as its author saved it, without running code from it."""

import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from deepinv.errors import UserError, is_out_of_memory, setting
from deepinv.models.weights.stand_ins import stand_ins

_MAX_BYTES = 50 * 10**9  # the limit in docs/cluster.md
_MAX_DEPTH = 4  # of the containers in which weights are sought
_TORCH_MAGIC = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
_RESAVE = "save its state dict with torch.save"
_OTHER_FORMATS = {
    rb"version https://git-lfs": "a git-lfs pointer, not the weights. Run `git lfs pull`",
    rb"\x1f\x8b|BZh|\xfd7zXZ|7z\xbc\xaf|Rar!|.{257}ustar": "a packed archive. Unpack it first",
    rb"\x89HDF": f"an HDF5 file, as of Keras. Convert the model to PyTorch, and {_RESAVE}",
    rb"\x93NUMPY": f"a NumPy array. Load it into the model, and {_RESAVE}",
}


def _head(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(512)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error


def is_safetensors(path: Path) -> bool:
    return _head(path)[7:9] == b"\0{"


def _diagnosis(path: Path, error: Exception, trust: bool) -> str:
    """What a file that did not load is, and what to do about it."""
    head, members = _head(path), []
    opt_in = f"If you trust it, pass {setting('trust_pickle')}=true"
    for pattern, text in _OTHER_FORMATS.items():
        if re.match(pattern, head, re.DOTALL):
            return f"is {text}"
    if re.match(rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a]", head):
        return f"is an ONNX model, not a checkpoint. Open it with {setting('source')}=onnx"
    if re.match(rb"\x80[\x02-\x05]", head) and _TORCH_MAGIC not in head[:32]:
        return f"is a plain pickle, which torch.save did not write. Unpickle it, and {_RESAVE}"
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        members = [name.rpartition("/")[2] for name in archive.namelist()]
        if pickles := [name for name in archive.namelist() if name.endswith("/data.pkl")]:
            with archive.open(pickles[0]) as file:
                head = file.read(2)
    if {"archive_format", "serialized_exported_program.json"} & set(members):
        return (
            "is a torch.export program (.pt2), not a checkpoint. Give the weights that it was "
            f"exported from, or open it with torch.export.load and {_RESAVE}"
        )
    if "constants.pkl" in members and not trust:
        return f"is a TorchScript archive, which holds code. {opt_in}, to take its weights"
    if members and "data.pkl" not in members:
        return f"is a zip archive of other files, such as {max(members)}. Unpack or convert it"
    if re.match(rb"\x80[\x04\x05]", head) and not trust:
        return (
            f"was saved with pickle protocol {head[1]}, which PyTorch cannot load without letting "
            f"it run code. {opt_in}, or save it again with the default protocol"
        )
    if (needed := re.search(r"GLOBAL (\S+)", str(error))) and not trust:
        return f"needs to run code to load ({needed[1]}). {opt_in}"
    reason = str(error).split(". ")[0] or type(error).__name__
    return f"is truncated, or is not a checkpoint: {reason}"


def _open(path: Path, trust: bool) -> Any:
    is_safe = is_safetensors(path)
    if (size := path.stat().st_size) > _MAX_BYTES:
        raise UserError(f"{path} has {size / 1e9:,.0f} GB, and the limit is {_MAX_BYTES / 1e9:.0f}")
    try:
        if is_safe:
            return load_file(path)
        with (
            warnings.catch_warnings(),
            torch.serialization.safe_globals(stand_ins()),
            path.open("rb") as file,  # given a path, PyTorch would go by its suffix
        ):
            warnings.simplefilter("ignore")
            return torch.load(file, map_location="cpu", weights_only=not trust)
    except Exception as error:  # unpickling a damaged file can raise anything
        if is_out_of_memory(error):
            raise
        raise UserError(f"{path} {_diagnosis(path, error, trust)}") from error


def _state_dicts(content: Any, where: tuple[str, ...]) -> Iterator[tuple[str, dict[str, Tensor]]]:
    if isinstance(content, nn.Module):
        content = content.state_dict()
    if isinstance(content, list | tuple):
        content = {
            index: part
            for index, part in enumerate(content)
            if isinstance(part, Mapping | nn.Module)
        }
    if not isinstance(content, Mapping) or len(where) > _MAX_DEPTH:
        return
    if tensors := {str(key): part for key, part in content.items() if isinstance(part, Tensor)}:
        yield ".".join(where), tensors
    for key, value in content.items():
        yield from _state_dicts(value, (*where, str(key)))


def read_checkpoint(path: Path, *, trust: bool) -> dict[str, dict[str, Tensor]]:
    """Every dict of tensors in ``path``, by the keys that lead to it, joined by dots."""
    if not (found := dict(_state_dicts(_open(path, trust), ()))):
        raise UserError(f"{path} holds no tensors")
    return found

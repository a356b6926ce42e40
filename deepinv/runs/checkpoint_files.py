"""The files in ``checkpoint/``. Their format is described in docs/run-folder.md."""

import json
import re
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from deepinv.errors import UserError, error_context
from deepinv.execution.state import Blob, State
from deepinv.files import replacing, save_tensors

VERSION = 1
STATE = "state.safetensors"
_TENSOR, _BLOCK = "$tensor", "$block"


def _plain(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def _checksum(tensors: dict[str, Tensor], text: str = "") -> int:
    value = zlib.crc32(text.encode())
    for name, tensor in sorted(tensors.items()):
        value = zlib.crc32(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode(), value)
        flat = tensor.as_strided([tensor.numel()], [1])  # they are contiguous
        value = zlib.crc32(flat.view(torch.uint8).numpy().data, value)
    return value


def _verify(found: int, expected: int | None, name: str) -> None:
    """Version 0.2 wrote no checksums."""
    if expected not in (None, found):
        raise UserError(
            f"{name} is damaged, as its checksum shows. Restore it, or choose another output_dir"
        )


def encode(state: State) -> tuple[str, dict[str, Tensor], dict[str, Blob]]:
    """JSON in which each tensor and block is replaced by its name."""
    tensors: dict[str, Tensor] = {}
    blocks: dict[str, Blob] = {}

    def refer(value: Tensor | Blob) -> dict[str, str]:
        if isinstance(value, Blob):
            blocks[value.name] = value
            return {_BLOCK: value.name}
        tensors[name := str(len(tensors))] = _plain(value)
        return {_TENSOR: name}

    return json.dumps(state, default=refer), tensors, blocks


def decode(text: str, tensors: dict[str, Tensor], read_block: Callable[[str], Tensor]) -> State:
    def resolve(entry: dict[str, Any]) -> Any:
        if entry.keys() == {_BLOCK}:
            return Blob(entry[_BLOCK], partial(read_block, entry[_BLOCK]))
        return tensors[entry[_TENSOR]] if entry.keys() == {_TENSOR} else entry

    return json.loads(text, object_hook=resolve)


class CheckpointFiles:
    """One checkpoint on disk. Its blocks are written first, then its state replaces the old."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._blocks: dict[str, int | None] = {}  # the checksum of each, by name

    def _block_path(self, name: str) -> Path:
        if not re.fullmatch(r"[\w-]+", name):
            raise UserError(f"{name!r} is not the name of a block")
        return self._folder / f"block-{name}.safetensors"

    def read(self) -> tuple[str, dict[str, Tensor]] | None:
        if not (path := self._folder / STATE).exists():
            return None
        with error_context(f"cannot resume from {path}"), safe_open(path, "pt") as file:
            metadata = file.metadata()
            if (version := metadata["format_version"]) != str(VERSION):
                raise UserError(f"its format is {version}, and this deepinv reads {VERSION}")
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            text, sums = metadata["state"], json.loads(metadata.get("checksums", "{}"))
            _verify(_checksum(tensors, text), sums.get(STATE), "the file")
            self._blocks = {name: sums.get(name) for name in json.loads(metadata["blocks"])}
            json.loads(text)
            return text, tensors

    def read_block(self, name: str) -> Tensor:
        with error_context(f"cannot resume from {self._folder}"):
            tensors = load_file(path := self._block_path(name))
            _verify(_checksum(tensors), self._blocks.get(name), path.name)
            return tensors["values"]

    def write(self, text: str, tensors: dict[str, Tensor], blocks: dict[str, Blob]) -> None:
        sums = {name: self._blocks.get(name) for name in blocks}
        for name in blocks.keys() - self._blocks.keys():
            with replacing(self._block_path(name)) as draft:
                save_tensors(block := {"values": _plain(blocks[name].read())}, draft)
            sums[name] = _checksum(block)
        metadata = {"format_version": str(VERSION), "state": text, "blocks": json.dumps([*blocks])}
        metadata["checksums"] = json.dumps(sums | {STATE: _checksum(tensors, text)})
        with replacing(self._folder / STATE) as draft:
            save_tensors(tensors, draft, metadata)
        self._blocks = sums
        needed = set(map(self._block_path, blocks))
        # safetensors makes temporary files of its own, which a killed job leaves behind.
        for path in {*self._folder.glob("block-*"), *self._folder.glob(".tmp*")} - needed:
            path.unlink()

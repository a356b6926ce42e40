"""The files in ``checkpoint/``. Their format is described in docs/run-folder.md."""

import json
import re
import shutil
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from deepinv.errors import UserError
from deepinv.execution.state import Blob, State
from deepinv.files import DRAFT, replacing, save_tensors
from deepinv.runs.migration import released_block_path

VERSION = 1
STATE = "state.safetensors"
_SAVED = "saved.deepinv"  # tells a lost state from a job that has not saved yet
_BLOCK_SUFFIX = ".deepinv.safetensors"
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


def _damaged(path: Path, fault: str) -> UserError:
    return UserError(
        f"cannot resume from {path}: the file {fault}. Put it back from a copy, or start over in "
        "another output_dir"
    )


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except FileNotFoundError as error:
        raise _damaged(path, "is missing") from error
    except OSError as error:
        raise _damaged(path, f"cannot be read ({error})") from error
    except (SafetensorError, KeyError, TypeError, json.JSONDecodeError) as error:
        raise _damaged(path, "is truncated or damaged") from error


def _tensors(file: Any) -> dict[str, Tensor]:
    """Copies, since Windows cannot replace or delete a file while it is mapped into memory."""
    return {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118


def _verify(found: int, expected: int | None, path: Path) -> None:
    if expected not in (None, found):
        raise _damaged(path, "is damaged, as its checksum shows")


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
        self._blocks: dict[str, int | None] = {}  # the checksum of each that has one, by name
        self._writer = ThreadPoolExecutor(1)
        self._ahead: dict[str, Future[int]] = {}  # the blocks that are being written

    def _block_path(self, name: str) -> Path:
        if not re.fullmatch(r"[\w-]+", name):
            raise UserError(f"{name!r} is not the name of a block")
        path = self._folder / f"block-{name}{_BLOCK_SUFFIX}"
        released = released_block_path(self._folder, name)
        is_released = name in self._blocks and not path.exists() and released.exists()
        return released if is_released else path

    def read(self) -> tuple[str, dict[str, Tensor]] | None:
        if not ((path := self._folder / STATE).exists() or (self._folder / _SAVED).exists()):
            return None
        with _opened(path) as file:
            metadata = file.metadata()
            if (version := metadata["format_version"]) != str(VERSION):
                raise UserError(
                    f"cannot resume from {path}: its format is {version}, and this deepinv reads "
                    f"{VERSION}. Use the version that wrote it"
                )
            tensors = _tensors(file)
            text, sums = metadata["state"], json.loads(metadata.get("checksums", "{}"))
            _verify(_checksum(tensors, text), sums.get(STATE), path)
            self._blocks = {name: sums.get(name) for name in json.loads(metadata["blocks"])}
            json.loads(text)
            return text, tensors

    def check_blocks(self) -> None:
        """Refuse a missing or truncated block now, as the job may need it only hours later."""
        for name in self._blocks:
            with _opened(self._block_path(name)):
                pass

    def read_block(self, name: str) -> Tensor:
        with _opened(path := self._block_path(name)) as file:
            _verify(_checksum(tensors := _tensors(file)), self._blocks.get(name), path)
            return tensors["values"]

    def _write_block(self, name: str, values: Tensor) -> int:
        """Returns its checksum."""
        with replacing(self._block_path(name)) as draft:
            save_tensors({"values": values}, draft)
        return _checksum({"values": values})

    def write_ahead(self, block: Blob) -> None:
        """Write ``block`` in the background, so that the next checkpoint need not."""
        self._finish_writing()  # so that no more than one waits in memory
        values = _plain(block.read())
        self._ahead[block.name] = self._writer.submit(self._write_block, block.name, values)

    def _finish_writing(self) -> None:
        ahead, self._ahead = self._ahead, {}
        self._blocks |= {name: future.result() for name, future in ahead.items()}

    def close(self) -> None:
        self._writer.shutdown()

    def write(self, text: str, tensors: dict[str, Tensor], blocks: dict[str, Blob]) -> None:
        self._finish_writing()
        sums = {name: self._blocks.get(name) for name in blocks}
        for name in blocks.keys() - self._blocks.keys():
            sums[name] = self._write_block(name, _plain(blocks[name].read()))
        metadata = {"format_version": str(VERSION), "state": text, "blocks": json.dumps([*blocks])}
        metadata["checksums"] = json.dumps(sums | {STATE: _checksum(tensors, text)})
        with replacing(self._folder / STATE) as draft:
            save_tensors(tensors, draft, metadata)
        (self._folder / _SAVED).touch()
        # The folder may hold the user's files too. A killed job leaves unlisted blocks and drafts.
        own = {*map(self._block_path, self._blocks), *self._folder.glob(f"block-*{_BLOCK_SUFFIX}")}
        self._blocks = sums
        for path in own - set(map(self._block_path, blocks)):
            with suppress(OSError):  # on Windows another program may have it open
                path.unlink()
        for path in self._folder.glob(f".*{DRAFT}"):
            shutil.rmtree(path, ignore_errors=True)

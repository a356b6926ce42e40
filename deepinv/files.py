"""Files that are whole after any crash, their checksums, and temporary folders."""

import errno
import os
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from deepinv.errors import TemporaryFolderFull, error_context

Writer = Callable[[Path], object]  # writes a file to the path that it is given

DRAFT = ".deepinv.partial"  # ends the name of a folder that holds a file in the making
_PAUSES = (0.05, 0.2, 0.5, 2)  # seconds
_LOST_WRITES = (errno.EIO, errno.ENOSPC, errno.EDQUOT)  # how fsync(2) reports them


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    is_folder = path.is_dir()
    try:
        # Windows syncs only what is open for writing.
        descriptor = os.open(path, os.O_RDONLY if is_folder else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Windows cannot sync a folder, nor can some mounts.
        if not is_folder or error.errno in _LOST_WRITES:
            raise


def _rename(draft: Path, path: Path) -> Path:
    """Windows refuses while a virus scanner or an indexer has either file open."""
    for pause in _PAUSES:
        with suppress(PermissionError):
            return draft.replace(path)
        time.sleep(pause)
    return draft.replace(path)


@contextmanager
def replacing(path: Path, rank: int = 0) -> Iterator[Path]:
    """Yields the path of a draft, which takes the place of ``path`` if the block succeeds.

    The draft has a folder to itself, which also takes the temporary files of its writer.
    """
    folder = path.with_name(f".{path.name}.{rank}{DRAFT}")
    try:
        with error_context(f"cannot write {path}"):
            folder.mkdir(exist_ok=True)
            yield (draft := folder / path.name)
            flush(draft)
            _rename(draft, path)
            flush(path.parent)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """A folder under ``TMPDIR``. If the block fails for lack of room there, the error says so."""
    with _blaming_tmpdir():
        made = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    with made as folder:
        try:
            yield Path(folder)
        except Exception:
            # Native writers report a short write in words of their own, so try to write on.
            with _blaming_tmpdir():
                for path in (*filter(Path.is_file, Path(folder).iterdir()), Path(folder, "room")):
                    with path.open("ab") as file:
                        file.write(bytes(2**20))
            raise


@contextmanager
def _blaming_tmpdir() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TemporaryFolderFull(
            f"cannot write temporary files in {tempfile.tempdir or 'any folder'}: "
            f"{error.strerror}. Free some space there, or set TMPDIR to another folder"
        ) from error


def checksum_of_bytes(content: bytes, label: str = "") -> int:
    """What ``checksum`` gives for a file with this ``content``."""
    return zlib.crc32(content, zlib.crc32(os.fsencode(label)))


def checksum(path: Path, label: str = "") -> int:
    """The CRC-32 of ``label`` and the file's bytes."""
    value = zlib.crc32(os.fsencode(label))
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            value = zlib.crc32(chunk, value)
    return value


def write_text(path: Path, text: str) -> None:
    with replacing(path) as draft:
        draft.write_text(text, encoding="utf-8")


def save_tensors(
    tensors: dict[str, Tensor], path: Path, metadata: dict[str, str] | None = None
) -> None:
    """Write a safetensors file with ordinary permissions, where the library's own are private."""
    path.touch()
    mode = path.stat().st_mode
    save_file(tensors, path, metadata)
    path.chmod(mode)

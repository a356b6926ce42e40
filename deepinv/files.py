"""Files that are whole after any crash, their checksums, and temporary folders."""

import os
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from deepinv.errors import TemporaryFolderFull, error_context


def flush(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path, rank: int = 0) -> Iterator[Path]:
    """Yields the path of a draft, which takes the place of ``path`` if the block succeeds."""
    draft = path.with_name(f"{path.name}.partial{rank or ''}")
    try:
        with error_context(f"cannot write {path}"):
            yield draft
            flush(draft)
            draft.replace(path)
            flush(path.parent)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """A folder under ``TMPDIR``. If the block fails for lack of room there, the error says so."""
    with _blaming_tmpdir():
        made = tempfile.TemporaryDirectory()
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

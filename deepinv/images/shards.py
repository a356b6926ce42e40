"""WebDataset's tar shards: finding them, and reading the images of one."""

import glob
import gzip
from collections.abc import Iterator
from io import BufferedIOBase
from pathlib import Path, PurePath, PurePosixPath
from typing import Any, NamedTuple

from deepinv.errors import UserError, error_context, warn
from deepinv.images.folders import is_image, is_visible, visible_files
from deepinv.images.idx import has_idx_files

_SUFFIXES = (".tar", ".tar.gz", ".tgz")
_PATTERN_SIGNS = "{*?["
_LABEL = "cls"  # WebDataset's extension for the index of a sample's class
_END_BYTES = 1024  # the zeros with which a tar file ends
_PHOTOGRAPHS = ("jpg", "jpeg")  # the extensions to prefer, since a mask beside one is a PNG file


class Sample(NamedTuple):
    """An image as it is encoded, and the text of its class if it has one."""

    name: str
    content: bytes
    label: bytes | None


def is_shard(path: PurePath) -> bool:
    return path.name.lower().endswith(_SUFFIXES)


def _in_folder(folder: Path) -> list[Path]:
    """None if it has images of another kind, since an archive often lies beside its contents."""
    shards: list[Path] = []
    image = None
    for place, names in visible_files(folder):
        shards += [place / name for name in names if name.lower().endswith(_SUFFIXES)]
        image = image or next(filter(is_image, (place / name for name in names)), None)
    if shards and image is not None:
        warn(
            f"skipped {len(shards)} tar file(s), such as {shards[0]}, as there are image files "
            "too. To read shards, give a pattern that ends in *.tar"
        )
        return []
    return [] if has_idx_files(folder) else shards


def _matching(pattern: str) -> list[Path]:
    from webdataset.shardlists import expand_urls  # only a job on shards should pay for the import

    shards: list[Path] = []
    for name in expand_urls(pattern):
        matches = [name] if Path(name).exists() else sorted(glob.glob(name, recursive=True))  # noqa: PTH207
        matches = [match for match in matches if is_shard(Path(match))]
        if not matches:
            raise UserError(
                f"{name} matches no shard, which is a file that ends in .tar or .tar.gz"
            )
        shards += map(Path, matches)
    return list(dict.fromkeys(shards))


def find_shards(data: Path) -> list[Path]:
    """Those that a folder holds or a pattern matches. It is empty for any other kind of data."""
    if data.is_dir():
        return _in_folder(data)
    if is_shard(data) or any(sign in str(data) for sign in _PATTERN_SIGNS):
        return _matching(str(data))
    return []


class _EndCheck:
    """A file that remembers its last bytes. ``tarfile`` takes a damaged header for the end."""

    def __init__(self, file: BufferedIOBase) -> None:
        self._file, self._tail = file, b""

    def __repr__(self) -> str:
        return "the shard"

    def read(self, size: int) -> bytes:
        content = self._file.read(size)
        self._tail = (self._tail + content[-_END_BYTES:])[-_END_BYTES:]
        return content

    def is_at_the_end(self) -> bool:
        while content := self.read(2**20):
            if content.strip(b"\0"):
                return False
        return self._tail == bytes(_END_BYTES)


def _is_wanted(name: str) -> bool:
    path = PurePosixPath(name)
    is_image_or_label = is_image(path) or path.suffix.lower() == f".{_LABEL}"
    return is_image_or_label and all(map(is_visible, path.parts))


def _images_of(sample: dict[str, Any]) -> list[Sample]:
    """The image under a plain extension, or else all, such as ``left.png`` and ``right.png``."""
    extensions = [key for key in sample if is_image(PurePosixPath(f"sample.{key}"))]
    plain = [key for key in extensions if "." not in key]
    if plain:
        extensions = [min(plain, key=lambda key: key not in _PHOTOGRAPHS)]
    label = sample.get(_LABEL)
    return [Sample(f"{sample['__key__']}.{key}", sample[key], label) for key in extensions]


def read_shard(path: Path) -> Iterator[Sample]:
    """Its images in order. If it is damaged, a ``UserError`` follows those before the damage."""
    from webdataset.tariterators import group_by_keys, tar_file_expander

    errors: list[Exception] = []

    def stop_at(error: Exception) -> bool:
        errors.append(error)
        return False

    # The library's own opener would take a file's name for a URL or a command.
    open_file = gzip.open if path.suffix.lower() in (".gz", ".tgz") else open
    with error_context(f"cannot read all of {path}"), open_file(path, "rb") as file:
        stream = _EndCheck(file)
        source = {"url": path.name, "stream": stream}
        files = tar_file_expander([source], stop_at, select_files=_is_wanted)
        for sample in group_by_keys(files, handler=stop_at):
            yield from _images_of(sample)
        if errors:
            raise UserError(str(errors[0].args[0]))
        if not stream.is_at_the_end():
            raise UserError("it is cut short, or has a damaged header")

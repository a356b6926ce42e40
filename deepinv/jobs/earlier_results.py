"""Clear a folder of what an earlier result left there, and of nothing that is the user's."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from deepinv.errors import error_context
from deepinv.files import checksum

_NUMBER = "[0-9]" * 7


def _earlier_summary(folder: Path) -> dict[str, Any]:
    """The summary that deepinv wrote into ``folder``, if there is one."""
    try:
        summary = json.loads((folder / "summary.json").read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
    is_ours = isinstance(summary, dict) and "deepinv" in summary.get("versions", ())
    return summary if is_ours else {}


def _earlier_files(folder: Path) -> list[Path]:
    """The files that are as the earlier result wrote them."""
    summary = _earlier_summary(folder)
    if "checksums" in summary:
        sums = {folder / name: value for name, value in summary["checksums"].items()}
        inside = [path for path in sums if path.resolve().is_relative_to(folder.resolve())]
        return [path for path in inside if path.is_file() and checksum(path) == sums[path]]
    # A summary of version 0.4 lists no files, but tells how many images were numbered.
    if "image_source" not in summary:
        return []
    numbered = [*folder.glob(f"images/{_NUMBER}.png"), *folder.glob(f"images/[0-9]*/{_NUMBER}.png")]
    return [path for path in numbered if int(path.stem) < summary.get("images", 0)]


def remove_leftovers(folder: Path, keep: Iterable[Path]) -> None:
    """Delete the earlier result's files, and folders that become empty, but nothing in ``keep``."""
    kept = {path.resolve() for path in keep}
    # Another rank that saves the same result may delete a file first.
    with error_context(f"cannot clear {folder}"), suppress(FileNotFoundError):
        for path in _earlier_files(folder):
            if kept & {path.resolve(), *path.resolve().parents}:
                continue
            path.unlink(missing_ok=True)
            for parent in path.relative_to(folder).parents[:-1]:
                with suppress(OSError):  # it is not empty
                    (folder / parent).rmdir()

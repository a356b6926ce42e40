"""Which runs made the images in a folder, and whether real images steered those runs."""

import re
from collections.abc import Iterable
from pathlib import Path

import yaml

from deepinv.errors import error_context
from deepinv.images.datasets import Images, Subset
from deepinv.images.folders import ImageFolder


def is_run(folder: Path) -> bool:
    return all((folder / name).is_file() for name in ("config.yaml", "metrics.jsonl"))


def runs_behind(paths: Iterable[Path]) -> set[Path | None]:
    """The run folders whose ``images/`` hold these files, and ``None`` if some lie in none."""
    places = {(path.resolve() if path.is_symlink() else path).parent for path in paths}
    found: set[Path | None] = set()
    for place in map(Path.resolve, places):
        above = (one.parent for one in (place, *place.parents) if one.name == "images")
        found.add(next(filter(is_run, above), None))
    return found


def are_synthetic(data: Images) -> bool:
    """Whether a job of deepinv made every image, as its place and name show."""
    if not isinstance(data, ImageFolder):
        return False
    return all(re.fullmatch(r"\d{7}\.png", path.name) for path in data.paths) and all(
        run and (run / "checkpoint" / "run.json").is_file() for run in runs_behind(data.paths)
    )


def has_synthetic(data: Images) -> bool:
    """Whether a job of deepinv made any of the images."""
    if isinstance(data, Subset):
        return has_synthetic(data.whole)
    paths = data.paths if isinstance(data, ImageFolder) else ()
    return any(runs_behind(path for path in paths if re.fullmatch(r"\d{7}\.png", path.name)))


def had_measured_targets(run: Path) -> bool:
    with error_context(f"cannot read {run / 'config.yaml'}"):
        settings = yaml.safe_load((run / "config.yaml").read_bytes())
        return settings.get("statistics", {}).get("targets") is not None

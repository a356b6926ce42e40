"""The words of the command line: tidy them for Hydra, and repeat them for a resume."""

import os
import re
import shlex
from collections.abc import Iterable
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser

_FOLDER = re.compile(r"\+*output_dir=")
_NUMERIC_PATH = re.compile(r"^(\+*(?:output_dir|\w+\.(?:data|weights|targets))=)(\d[\d_.eE]*)$")


def _is_override(word: str) -> bool:
    return not word.startswith("-") and ("=" in word or word.startswith("~"))


def tidied(words: list[str]) -> list[str]:
    """Overrides first, as Hydra takes only one stretch of them. A path such as 1.10 stays text."""
    words = [word for word in words if not re.fullmatch(r"--local[-_]rank=\d+", word)]
    words = [_NUMERIC_PATH.sub(r"\1'\2'", word) for word in words]
    return sorted(words, key=lambda word: not _is_override(word))


def typed_keys(overrides: Iterable[str]) -> list[str]:
    return [word.partition("=")[0].lstrip("+~") for word in overrides]


def typed_folder(words: list[str]) -> str | None:
    return next((word.partition("=")[2] for word in reversed(words) if _FOLDER.match(word)), None)


def has_folder_for_each_job(words: list[str]) -> bool:
    """Whether a sweep's ``output_dir`` is swept itself, or names the job or all that is swept."""
    overrides = OverridesParser.create().parse_overrides(list(filter(_is_override, words)))
    swept = [one.key_or_group for one in overrides if one.is_sweep_override()]
    folder = typed_folder(words) or ""
    names_all = bool(swept) and all(f"${{{key}" in folder for key in swept)
    return names_all or "output_dir" in swept or "${hydra:job." in folder


def folder_override(folder: Path, suffix: str = "") -> str:
    """``suffix`` may be an interpolation."""
    if re.fullmatch(r"[A-Za-z0-9_./-]+", text := str(folder.resolve())) and not suffix:
        return f"output_dir={text}"
    return "output_dir='{}{}'".format(text.replace("'", r"\'").replace("${", r"\${"), suffix)


def command(argv: list[str], overrides: list[str]) -> str:
    """The same on one machine, with more ``overrides``. Those of ``output_dir`` replace its own."""
    program = ["-m", "deepinv"] if Path(argv[0]).name in ("__main__.py", "deepinv") else argv[:1]
    launcher = ["python"]
    if ranks := os.environ.get("LOCAL_WORLD_SIZE"):
        launcher = ["torchrun", f"--nproc_per_node={ranks}"]
    kept = [word for word in argv[1:] if not (typed_folder(overrides) and _FOLDER.match(word))]
    return shlex.join([*launcher, *program, *tidied([*kept, *overrides])])

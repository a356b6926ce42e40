"""The words of the command line: tidy them for Hydra, and repeat them for a resume."""

import os
import re
import shlex
import subprocess
from collections.abc import Iterable
from itertools import count
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from deepinv.privacy import HIDDEN, is_secret, masked

_FOLDER = re.compile(r"\+*output_dir=")
_PATH_KEY = re.compile(
    r"\+*(output_dir|\w+\.(candidate|data|own_images|reference|weights|targets|factory|metric))"
)


def _is_override(word: str) -> bool:
    return not word.startswith("-") and ("=" in word or word.startswith("~"))


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()


def _as_typed(value: str, is_path: bool, is_sweep: bool) -> str:
    """``value``, quoted where Hydra's grammar would refuse it, or read a path as something else."""
    try:
        parsed = OverridesParser.create().parse_override(f"key={value}")
    except HydraException:
        if is_sweep and "," in value and value[0] not in "[{":
            return ",".join(_as_typed(one, is_path, False) for one in value.split(","))
        if not is_path and re.fullmatch(r"\[[^\[\]{}]*\]", value):
            items = value[1:-1].split(",")
            return f"[{','.join(_as_typed(one.strip(), False, False) for one in items)}]"
        return value if not is_path and value.startswith(tuple("[{'\"")) else _quoted(value)
    if parsed.is_sweep_override():
        return _quoted(value) if is_path and not is_sweep else value
    return _quoted(value) if is_path and not isinstance(parsed.value(), str | None) else value


def tidied(words: list[str]) -> list[str]:
    """Overrides first, as Hydra takes only one stretch of them, and each value as it was typed."""
    words = [word for word in words if not re.fullmatch(r"--local[-_]rank=\d+", word)]
    is_sweep = not {"-m", "--multirun", "hydra.mode=MULTIRUN"}.isdisjoint(words)
    overrides = []
    for key, sign, value in (word.partition("=") for word in words if _is_override(word)):
        overrides.append(key + sign + _as_typed(value, bool(_PATH_KEY.fullmatch(key)), is_sweep))
    return overrides + [word for word in words if not _is_override(word)]


def sweep_file_in(folder: str) -> str:
    """Hydra has no switch for a sweep's ``multirun.yaml``, which would hold any secret."""
    return f"hydra.sweep.dir={_quoted(folder)}"


def typed_keys(words: Iterable[str]) -> list[str]:
    return [word.partition("=")[0].lstrip("+~") for word in words if _is_override(word)]


def typed_folder(words: list[str]) -> str | None:
    return next((word.partition("=")[2] for word in reversed(words) if _FOLDER.match(word)), None)


def has_folder_for_each_job(words: list[str]) -> bool:
    """Whether a sweep's ``output_dir`` is swept itself, or names the job or all that is swept."""
    overrides = OverridesParser.create().parse_overrides(list(filter(_is_override, words)))
    swept = [one.key_or_group for one in overrides if one.is_sweep_override()]
    folder = typed_folder(words) or ""
    names_all = bool(swept) and all(f"${{{key}" in folder for key in swept)
    names_job = re.search(r"\$\{hydra:job\.(num|id|override_dirname)\}", folder) is not None
    return names_all or names_job or "output_dir" in swept


def folder_override(folder: Path, suffix: str = "") -> str:
    """``suffix`` may be an interpolation."""
    if re.fullmatch(r"[A-Za-z0-9_./-]+", text := str(folder.resolve())) and not suffix:
        return f"output_dir={text}"
    return "output_dir=" + _quoted(text.replace("${", r"\${") + suffix)


def _secrets_from_environment(words: list[str]) -> list[str]:
    """``words``, which read their secrets from ``DEEPINV_SECRET_1``, ``_2`` and so on."""
    numbers, result = count(1), []
    for key, sign, value in (word.partition("=") for word in words):
        hidden = HIDDEN if is_secret(key, value) and value[:1] != "{" else masked(value)
        read = re.sub(HIDDEN, lambda _: f"${{oc.env:DEEPINV_SECRET_{next(numbers)},null}}", hidden)
        result.append(key + sign + read)
    return result


def command(argv: list[str], overrides: list[str]) -> str:
    """The same on one machine, with more ``overrides``. Those of ``output_dir`` replace its own."""
    program = ["-m", "deepinv"] if Path(argv[0]).name in ("__main__.py", "deepinv") else argv[:1]
    launcher = ["python"]
    if ranks := os.environ.get("LOCAL_WORLD_SIZE"):
        launcher = ["torchrun", f"--nproc_per_node={ranks}"]
    kept = [word for word in argv[1:] if not (typed_folder(overrides) and _FOLDER.match(word))]
    words = [*launcher, *program, *_secrets_from_environment(tidied([*kept, *overrides]))]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)

"""Read config files as editors save them, and name the line of one that is not YAML."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.core_plugins import file_config_source
from hydra._internal.sources_registry import SourcesRegistry
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, OmegaConf

from deepinv.defaults import Settings, job_defaults
from deepinv.errors import UserError, error_context
from deepinv.runs.config_diff import flat_keys

_experiments: dict[str, dict[str, str]] = {}


def experiment_settings(name: str | None) -> dict[str, str]:
    """The keys and groups that an experiment which has been read sets, as they would be typed."""
    return _experiments.get(str(name).removesuffix(".yaml"), {})


def _as_overrides(config: DictConfig) -> dict[str, str]:
    settings: Any = OmegaConf.to_container(config)
    choices = settings.pop("defaults", [])
    for choice in choices if isinstance(choices, list) else ():
        if isinstance(choice, dict):
            settings = {str(key).rpartition("/")[2]: one for key, one in choice.items()} | settings
    return {key: "null" if one is None else str(one) for key, one in flat_keys(settings)}


def _drop_empty_sections(config: DictConfig, defaults: Settings) -> None:
    """A section whose keys are all commented out changes nothing, though YAML reads it as null."""
    for key, value in config.items_ex(resolve=False):
        if isinstance(usual := defaults.get(str(key)), dict):
            if value is None:
                del config[key]
            elif isinstance(value, DictConfig):
                _drop_empty_sections(value, usual)


class _Files(file_config_source.FileConfigSource):
    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        if not path.is_file():
            return super().load_config(config_path)  # Hydra lists the choices
        with error_context(f"cannot read {path}"):
            text, config = deepcopy(_parsed(path.read_bytes()))
            header = self._get_header_dict(text)
        if path.parent.name == "experiment":  # its keys are top-level ones, with or without header
            header["package"] = header["package"] or "_global_"
            _drop_empty_sections(config, job_defaults("distill"))
            _experiments[path.stem] = _as_overrides(config)
        return ConfigResult(self.provider, f"{self.scheme()}://{self.path}", config, header)


@cache  # Hydra composes each job twice
def _parsed(content: bytes) -> tuple[str, DictConfig]:
    """YAML's own reader picks the encoding, by the byte-order mark."""
    try:
        text = content.decode(yaml.reader.Reader(content).encoding or "").removeprefix("\ufeff")
        config = OmegaConf.create(text)
    except yaml.reader.ReaderError as error:
        raise UserError(f"byte {error.position} is not text. Save the file as UTF-8") from error
    except yaml.MarkedYAMLError as error:
        if odd := re.search(r"(?m)^[^#\n]*:\xa0|^ *\xa0", text):  # as pasted from a web page
            number = text.count("\n", 0, odd.end())
            raise UserError(f"line {number + 1}: it has a non-breaking space") from error
        number = error.problem_mark.line if error.problem_mark else 0
        has_tab = "\t" in "".join(text.splitlines()[number : number + 1])
        problem = "it has a tab, and YAML takes only spaces" if has_tab else error.problem
        raise UserError(f"line {number + 1}: {problem}") from error
    if not isinstance(config, DictConfig):
        raise UserError("it holds a list, and settings are written as `key: value`")
    return text, config


@contextmanager
def reading_config_files() -> Iterator[None]:
    Plugins.instance()  # registers Hydra's own reader
    readers = SourcesRegistry.instance().types
    stock, readers["file"] = readers["file"], _Files
    try:
        yield
    finally:
        readers["file"] = stock


@contextmanager
def without_sweep_file() -> Iterator[None]:
    """Hydra has no switch for a sweep's ``multirun.yaml``, which would hold any secret in clear."""
    stock = vars(OmegaConf)["save"]

    def save(config: Any, f: Any, resolve: bool = False) -> None:
        if not (isinstance(f, Path) and f.name == "multirun.yaml"):
            stock(config, f, resolve)

    OmegaConf.save = staticmethod(save)  # type: ignore[method-assign]
    try:
        yield
    finally:
        OmegaConf.save = stock  # type: ignore[method-assign]

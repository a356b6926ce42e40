"""Read an experiment file as editors save it, and name the file and line of one that is broken."""

import re
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf
from yaml import MarkedYAMLError

from deepinv.cli.choices import DEFAULT_TASK, defaults_of
from deepinv.errors import UserError, error_context
from deepinv.options import conf_folder
from deepinv.trees import Tree


def _read(path: Path) -> Tree:
    try:
        text = path.read_text("utf-8-sig")
        tree: Any = OmegaConf.to_container(OmegaConf.create(text))
    except UnicodeError as error:
        raise UserError("it is in another encoding. Save it as UTF-8") from error
    except MarkedYAMLError as error:
        if odd := re.search(r"(?m)^[^#\n]*:\xa0|^ *(\xa0|\t)", text):
            problem = "a tab" if odd[1] == "\t" else "a non-breaking space"
            number, problem = text.count("\n", 0, odd.end()), f"it has {problem}"
        else:
            number, problem = getattr(error.problem_mark, "line", 0), str(error.problem)
        raise UserError(f"line {number + 1}: {problem}") from error
    if not isinstance(tree, dict):
        raise UserError("it holds a list, and settings are written as `key: value`")
    return tree


def _without_empty(tree: Tree, usual: Tree) -> Tree:
    """A section whose keys are all commented out changes nothing, though YAML reads it as null."""
    sections = {key for key, one in usual.items() if isinstance(one, dict)}
    return {
        key: _without_empty(one, usual[key]) if key in sections and isinstance(one, dict) else one
        for key, one in tree.items()
        if one is not None or key not in sections
    }


def with_stored_experiments(words: list[str]) -> list[str]:
    """``words``, in which each experiment is one that Hydra has been handed, read and cleaned."""
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config-dir", "-cd", nargs="?")
    parser.add_argument("-c", nargs="?")  # or it would be taken for the above
    folders = [conf_folder(), parser.parse_known_args(words)[0].config_dir or conf_folder()]

    def stored(found: re.Match[str]) -> str:
        name = found[0].removesuffix(".yaml")
        for path in (Path(folder, "experiment", f"{name}.yaml") for folder in folders):
            if path.is_file():
                with error_context(f"cannot read {path}"):
                    tree = _without_empty(_read(path), defaults_of(DEFAULT_TASK))
                group, _, own = f"experiment/{name}+".rpartition("/")
                ConfigStore.instance().store(own, tree, group, "_global_")
                return f"{name}+"  # under its own name, Hydra would prefer the file
        return found[0]

    return [
        re.sub(r"(?<=[=,])[^,]+", stored, word) if word.startswith("experiment=") else word
        for word in words
    ]

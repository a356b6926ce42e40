"""Import by name: a user's function or class, and optional packages."""

import importlib
import pkgutil
import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from deepinv.errors import UserError


def resolve(name: str) -> Any:
    """``name`` is ``file.py:function``, ``module:function`` or ``module.function``."""
    place, _, function = name.rpartition(":") if ":" in name else name.rpartition(".")
    if not (place and function) or function == "py":
        raise UserError("write it as file.py:function or module:function")
    path = Path(place).expanduser().resolve()
    is_file = path.suffix == ".py"
    # As if the user's script were run there, so that it finds its neighbours.
    if (folder := str(path.parent if is_file else Path.cwd())) not in sys.path:
        sys.path.insert(0, folder)
    if not is_file:
        return pkgutil.resolve_name(name)
    spec: Any = spec_from_file_location(f"_factory_{path.stem}", path)
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return getattr(module, function)


def import_optional(package: str, extra: str | None = None) -> Any:
    """A package that is not among the requirements, or a message on how to install it.

    ``extra`` names the extra of deepinv that brings it, where pip knows it by another name.
    """
    try:
        return importlib.import_module(package)
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError) and error.name == package:
            requirement = f'"deepinv-stats[{extra}]"' if extra else package
            raise UserError(f"{error}. Install it with `pip install {requirement}`") from error
        raise UserError(f"{package} is installed, but cannot be imported: {error}") from error

"""Find a user's function or class by the name that they typed."""

import pkgutil
import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from deepinv.errors import JobError


def resolve(name: str) -> Any:
    """``name`` is ``file.py:function``, ``module:function`` or ``module.function``."""
    place, _, function = name.rpartition(":") if ":" in name else name.rpartition(".")
    if not (place and function) or function == "py":
        raise JobError("write it as file.py:function or module:function")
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

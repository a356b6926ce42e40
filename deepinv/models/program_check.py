"""Refuse a ``.pt2`` file that could run code.

``torch.export.load`` unpickles, loads compiled libraries, evaluates the formulas of sizes, and
writes names from the file into Python source. So a file may hold only what is listed here.
"""

import json
import pickle
import re
import zipfile
from collections.abc import Iterator
from io import BytesIO
from typing import Any

import torch

from deepinv.errors import UserError, setting

_MEMBER = re.compile(
    r"""
    archive_format | archive_version | byteorder | \.data/(version|serialization_id)
    | models/model\.json
    | data/weights/(weight_\d+|model_weights_config\.json|model\.pt)
    | data/constants/(tensor_\d+|model_constants_config\.json|model\.pt)
    | data/sample_inputs/model\.pt
    | extra/[\w.-]+
    """,
    re.VERBOSE,
)
_OPERATOR = re.compile(
    r"""
    torch\.ops\.(aten|prims|quantized_decomposed|torchvision)
        \.((?!__|from_file|save)\w+|__i?(and|or|xor|[lr]shift)__)\.[A-Za-z]\w*
    | torch\.ops\.higher_order\.(wrap_with_set_grad_enabled|wrap_with_autocast|cond|while_loop)
    | _operator\.(getitem|add|sub|mul|floordiv|truediv|mod|neg|pos|pow|eq|ne|[lg][te]|and_|or_)
    | torch\._?sym_[a-z]+
    | math\.(trunc|floor|ceil)
    """,
    re.VERBOSE,
)
_NAME = re.compile(r"(?!.*__\w+__)[\w.+@/-]*")
# The two parts of a formula that hold a string. The rest is calls of SymPy's classes on numbers.
_QUOTING = re.compile(r"Symbol\('\w+'(, \w+=(True|False))*\)|Float\('[\d.e+-]+', precision=\d+\)")
_FORMULA_WORD = re.compile(r"[A-Z]\w*|\d*|floor|ceiling|true|false|oo|int_oo")
_CONTAINERS = (
    None,
    "builtins.tuple",
    "builtins.list",
    "builtins.dict",
    "collections.OrderedDict",
    "collections.namedtuple",
)
# These are only kept as notes, quoted as strings, or left unused by ``module(check_guards=False)``.
_INERT = ("metadata", "as_string", "as_strings", "guards_code", "torch_version")


def _is_plain_formula(text: str) -> bool:
    words = re.split(r"[(), -]", _QUOTING.sub("", text))
    return all(map(_FORMULA_WORD.fullmatch, words))


def _is_plain_tree(tree: dict[str, Any], *, may_have_keys: bool) -> bool:
    """Whether the containers of a program's inputs or outputs need no class to be imported."""
    context = str(tree["context"])
    is_plain = "{" not in context if may_have_keys else context in ("None", "null", "[]")
    children = (_is_plain_tree(x, may_have_keys=may_have_keys) for x in tree["children_spec"])
    return tree["type"] in _CONTAINERS and is_plain and all(children)


def _is_plain_text(key: str, text: str) -> bool:
    if key in ("target", "as_operator"):
        return _OPERATOR.fullmatch(text) is not None
    if key == "expr_str":
        return _is_plain_formula(text)
    if key in ("in_spec", "out_spec"):
        return _is_plain_tree(json.loads(text)[1], may_have_keys=key == "out_spec")
    if key == "path_name":
        return re.fullmatch(r"(weight|tensor)_\d+", text) is not None
    return _NAME.fullmatch(text) is not None


def _doubts(value: Any, key: str = "") -> Iterator[str]:
    """The parts of a JSON ``value`` that are not known to be harmless."""
    if key == "use_pickle" and value:
        yield "a pickled object"
    elif isinstance(value, str) and not _is_plain_text(key, value):
        yield repr(value[:60])
    elif isinstance(value, list):
        for part in value:
            yield from _doubts(part, key)
    elif isinstance(value, dict):
        has_free_keys = key == "config" or key.endswith("_values")  # weights and tensors by name
        for name, part in value.items():
            yield from _doubts(name)
            if has_free_keys or name not in _INERT:
                yield from _doubts(part, name)


def _doubts_of_member(name: str, content: bytes) -> Iterator[str]:
    if not _MEMBER.fullmatch(name):
        yield name
    elif name.startswith("extra/"):  # which is only read as text
        return
    elif name.endswith(".json"):
        yield from _doubts(json.loads(content))
    elif name.endswith(".pt") and content:
        try:
            torch.load(BytesIO(content), map_location="cpu", weights_only=True)
        except pickle.UnpicklingError:
            yield f"a pickled object in {name}"


def checked_program(file: bytes) -> bytes:
    """A new archive of what was checked, since PyTorch's reader might find more in the ``file``."""
    checked = BytesIO()
    with zipfile.ZipFile(BytesIO(file)) as source, zipfile.ZipFile(checked, "w") as target:
        names = {path.partition("/")[2]: path for path in source.namelist() if path[-1] != "/"}
        if "archive_format" not in names:
            raise UserError(
                "it is not a program that torch.export.save of PyTorch 2.8 or later wrote"
            )
        for name, path in names.items():
            content = source.read(path)
            for doubt in _doubts_of_member(name, content):
                raise UserError(
                    f"it holds {doubt}, with which it could run code. If you trust it, pass "
                    f"{setting('trust_candidate')}=true"
                )
            target.writestr(f"archive/{name}", content)
    return checked.getvalue()

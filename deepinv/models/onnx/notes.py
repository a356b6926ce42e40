"""The doc strings and metadata of an ONNX file: which are the user's, and which an exporter's.

The user's stay byte for byte, since a deployment may read class names from them. An exporter's go,
since they hold source lines and absolute paths.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import filterfalse
from typing import Any

import onnx

# Packages write their metadata under "pkg.", and PyTorch adds each node's module as "namespace".
_EXPORTER_KEY = re.compile(r"pkg\.|namespace$")
_EXPORTER_TEXT = re.compile(
    r"""
    File\ ".+",\ line\ \d+  # a Python traceback
    | (\.py|>)\(\d+\):  # a frame from PyTorch's tracer, as in net.py(7): or <stdin>(1):
    | \.py:\d+:\d+  # a place in TorchScript's source
    | ^converted\ from\ \S*[/\\]  # the path that tf2onnx was given
    """,
    re.VERBOSE,
)


def _parts(message: Any) -> Iterator[Any]:
    """The graphs, nodes, attributes and tensors inside a protobuf ``message``, at any depth."""
    for field in message.DESCRIPTOR.fields:
        if field.message_type is None or "doc_string" not in field.message_type.fields_by_name:
            continue
        content = getattr(message, field.name)
        if not isinstance(content, Sequence):
            content = [content] if message.HasField(field.name) else []
        for part in content:
            yield part
            yield from _parts(part)


def _has_notes(part: Any) -> bool:
    return bool(part.doc_string or getattr(part, "metadata_props", ()))


def _identity(part: Any) -> tuple[str, ...]:
    """What stays of a part when its graph is converted or folded. A node need not have a name."""
    if isinstance(part, onnx.NodeProto) and not part.name:
        return "unnamed node", *part.output
    return type(part).__name__, part.name


def _is_exporter_text(text: str | bytes) -> bool:
    """Protobuf gives bytes for a text that is not UTF-8, such as a path from Windows."""
    return _EXPORTER_TEXT.search(str(text)) is not None


def _is_exporter_entry(entry: onnx.StringStringEntryProto) -> bool:
    return _EXPORTER_KEY.match(str(entry.key)) is not None or _is_exporter_text(entry.value)


def copy_user_notes(source: onnx.ModelProto, target: onnx.ModelProto) -> None:
    """Give ``target``, which is made from ``source``, the user's notes and no others.

    The doc string and the metadata of the model as a whole always count as the user's.
    """
    target.ClearField("metadata_props")  # ONNX's converter has sorted them
    target.metadata_props.extend(source.metadata_props)
    originals = {_identity(part): part for part in _parts(source) if _has_notes(part)}
    for part in _parts(target):
        part.ClearField("doc_string")
        if isinstance(part, onnx.AttributeProto):  # which has no metadata
            continue
        part.ClearField("metadata_props")
        original = originals.get(_identity(part))
        if original is None:
            continue
        if original.doc_string and not _is_exporter_text(original.doc_string):
            part.doc_string = original.doc_string
        part.metadata_props.extend(filterfalse(_is_exporter_entry, original.metadata_props))

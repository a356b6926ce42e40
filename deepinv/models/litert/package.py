"""The optional package ``ai-edge-litert``, which is imported only when it is used."""

import importlib
from typing import Any

from deepinv.imports import import_optional


def _module(name: str) -> Any:
    import_optional("ai_edge_litert", extra="litert")
    return importlib.import_module(f"ai_edge_litert.{name}")


def interpreter() -> Any:
    """The module with LiteRT's ``Interpreter``."""
    return _module("interpreter")


def schema() -> Any:
    """The module with the classes that read and write the parts of a ``.tflite`` file."""
    return _module("schema_py_generated")


def flatbuffers() -> Any:
    """The package that serialises those parts, and comes with LiteRT."""
    return import_optional("flatbuffers", extra="litert")

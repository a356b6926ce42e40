"""The entry point that copies of version 0.2's ``train.py``, and its installed command, import."""

from deepinv.app.cli import main

__all__ = ["main"]

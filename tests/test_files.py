"""Temporary files that find no room."""

import resource
import tempfile

import pytest

from deepinv.errors import UserError, error_context
from deepinv.files import temporary_folder


def native_writer():
    with error_context("the export failed"), temporary_folder() as folder:
        (folder / "graph").write_bytes(bytes(1000))
        raise RuntimeError("serialization failed")


def test_a_full_temporary_folder_is_named_as_the_cause(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(UserError, match=r"^the export failed: RuntimeError: serialization"):
        native_writer()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(UserError, match=f"^cannot write temporary files in {tmp_path}.*TMPDIR"):
            native_writer()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())

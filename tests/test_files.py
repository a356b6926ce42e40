"""Temporary files that find no room."""

import errno
import os
import resource
import stat
import tempfile

import pytest

from deepinv.errors import UserError, error_context
from deepinv.files import temporary_folder, write_text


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


def test_a_folder_that_fails_to_reach_the_disk_is_an_error(tmp_path, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "fsync", fsync)
    number = errno.EINVAL  # a mount that cannot sync folders
    write_text(tmp_path / "a", "text")
    number = errno.EIO
    with pytest.raises(UserError, match="Input/output error"):
        write_text(tmp_path / "a", "text")

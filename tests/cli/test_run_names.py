"""The names of launches."""

import pytest

from deepinv.cli.run_names import launch_name


@pytest.fixture(autouse=True)
def _home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))


def test_a_launch_has_its_own_name_and_its_restarts_find_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert launch_name() != launch_name()
    monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", "/logs/none_abc/attempt_0/0/error.json")
    earlier = f"2001-01-01_00-00-00_{launch_name().rpartition('_')[2]}"
    (tmp_path / "outputs" / earlier).mkdir(parents=True)
    monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", "/logs/none_abc/attempt_1/0/error.json")
    assert launch_name() == earlier
    monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", "/logs/none_xyz/attempt_0/0/error.json")
    assert launch_name() != earlier

"""The process around a job: its imports, its output and its first seconds."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import deepinv
from tests.commands import INVERT, ROOT, finish, start, summary, train
from tests.tiny import TEACHER


def python(code, cwd):
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.run(
        [sys.executable, "-c", code], cwd=cwd, env=env, capture_output=True, text=True
    )


def test_help_and_bad_settings_need_no_pytorch(tmp_path):
    code = """
import sys
from deepinv.cli.entry import main
for word in ("--help", "--cfg=job", "task.stepz=3", "+task.stepz=3", "task=distil", "seed=x"):
    sys.argv = ["deepinv", word]
    try:
        main()
    except SystemExit:
        pass
assert not {"torch", "numpy", "wandb"} & sys.modules.keys()
"""
    result = python(code, tmp_path)
    assert result.returncode == 0, result.stderr
    assert "Usage" in result.stdout
    assert [line[:6] for line in result.stderr.splitlines()] == ["error:"] * 4


def test_type_checkers_and_dir_see_the_lazy_names():
    nodes = ast.walk(ast.parse(Path(deepinv.__file__).read_text()))
    imports = (node for node in nodes if isinstance(node, ast.ImportFrom))
    declared = {name.name: node.module for node in imports for name in node.names}
    for name in deepinv.__all__:
        assert name in dir(deepinv)
        assert getattr(deepinv, name) is getattr(sys.modules[declared[name]], name)
    assert not hasattr(deepinv, "nothing")


@pytest.mark.parametrize("module", ["hydra", "torch"])
def test_ctrl_c_during_an_import(module, tmp_path):
    code = f"""
import os, signal, sys
sys.addaudithook(
    lambda event, args: event == "import" and args[0] == "{module}" and signal.raise_signal(2)
)
from deepinv.cli.entry import main
main()
"""
    result = python(code, tmp_path)
    assert (result.returncode, result.stderr) == (130, "stopped by SIGINT\n")


def test_the_job_outlives_the_reader_of_its_output(tmp_path):
    overrides = [*INVERT, "task.images=2", "wandb.mode=disabled", "output_dir=runs/é=1"]
    process = start("train.py", *overrides, cwd=tmp_path)
    assert re.match("invert on", process.stdout.readline())
    process.stdout.close()
    process.stderr.close()
    assert finish(process).returncode == 0
    assert summary(tmp_path / "runs" / "é=1")["images"] == 2


def test_an_unused_setting_reaches_the_summary(tmp_path, capsys):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "mine.yaml").write_text("controls: true")
    overrides = [*INVERT, *TEACHER, "experiment=mine", "jvp.every=2", f"--config-dir={tmp_path}"]
    train(tmp_path / "run", *overrides)
    warning = "jvp.every=2, controls=true: not used with task=invert"
    assert capsys.readouterr().err == f"warning: {warning}\n"
    assert summary(tmp_path / "run")["warnings"] == [warning]

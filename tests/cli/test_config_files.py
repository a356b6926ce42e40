"""Experiment files as editors save them."""

import pytest
import yaml

from tests.commands import train

TEXT = "# @package _global_\n# é\ndefaults:\n  - override /task: invert\ntask:\n  steps: 17\n"


def settings_of(content, tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "mine.yaml").write_bytes(content)
    return "experiment=mine", f"--config-dir={tmp_path}"


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode(),
        f"# my run\n{TEXT}".encode(),
        TEXT.partition("\n")[2].encode(),
        f"{TEXT}wandb:\n  # name: mine\nsynthesis:\n  terms:\n".encode(),
    ],
    ids=["byte-order mark", "windows", "comment first", "no header", "empty sections"],
)
def test_it_reads_as_the_plain_one(content, tmp_path, capsys):
    train(tmp_path, *settings_of(content, tmp_path), "--cfg=job")
    task = yaml.safe_load(capsys.readouterr().out)["task"]
    assert (task["name"], task["steps"]) == ("invert", 17)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT.replace("  steps", "\tsteps").encode(), "mine.yaml: line 6: it has a tab"),
        (f"{TEXT}task:\n  images: 2\n".encode(), "mine.yaml: line 7: found duplicate key task"),
        (f"{TEXT}  shift: [1\n".encode(), r"mine.yaml: line \d: .*expected"),
        (TEXT.encode("latin-1"), "mine.yaml: .*as UTF-8"),
        (TEXT.encode("utf-16"), "mine.yaml: .*as UTF-8"),
        (b"- 1\n", "mine.yaml: it holds a list"),
        (b"defaults: invert\n", "defaults"),
        (f"{TEXT}seed:\xa01\nlog_every: 2\n".encode(), "line 7: it has a non-breaking space"),
        (TEXT.replace("17", '"17"').encode(), "task.steps=17: .*integer, without quotes"),
    ],
    ids=["tab", "twice", "open list", "latin-1", "utf-16", "list", "defaults", "nbsp", "quoted"],
)
def test_a_broken_one_gets_one_line(content, message, tmp_path, refused):
    refused(message, *settings_of(content, tmp_path))

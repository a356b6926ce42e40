"""What was stored with either bundled student opens without its name."""

import pytest
import torch
import yaml

from deepinv.models import fashion
from deepinv.models.weights.loading import save_weights
from tests.commands import SMALL, networks_of, train


@pytest.mark.parametrize("name", ["slim", "student"])
def test_weights_choose_the_student_that_they_fit(name, tmp_path):
    saved, path = fashion.build(name).eval(), tmp_path / "student.safetensors"
    save_weights(saved.network, path)
    loaded = networks_of("task=ntk", f"student.weights={path}")["student"].eval()
    images = torch.rand(2, 1, 28, 28, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(loaded(images), saved(images))


@pytest.mark.parametrize("typed", [[], ["student=fashion"]])
def test_a_folder_keeps_the_student_that_it_began_with(typed, tmp_path, capsys):
    train(tmp_path, *SMALL, "student.name=student")
    (tmp_path / "summary.json").unlink()
    train(tmp_path, *SMALL, *typed)
    assert "Resuming after step 4" in capsys.readouterr().out
    assert yaml.safe_load((tmp_path / "config.yaml").read_text())["student"]["name"] == "student"
    with pytest.raises(SystemExit, match="2"):
        train(tmp_path, *SMALL, "student.name=slim")
    assert "student.name=slim (was student)" in capsys.readouterr().err

"""Values mean what was typed."""

from pathlib import Path

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser

from deepinv.cli.arguments import folder_override, tidied
from tests.commands import composed

PATHS = ["~/net.pth", "epoch=3-step=40.ckpt", "runs/é", "模型/a b", "net (1).pth", "bob's/a.pt"]
PATHS += ["a,b", "[new]", "{a}", "1.10", "1e3", "true", "a#b&c;d", "C:\\runs\\é", "range(3)"]


@pytest.mark.parametrize("path", PATHS)
def test_a_path(path):
    words = tidied([f"model.weights={path}", f"output_dir={path}"])
    config = composed(*words)
    assert config.model.weights == config.output_dir == Path(path).expanduser()
    assert tidied(words) == words
    again = composed(*tidied([folder_override(config.output_dir)]))
    assert again.output_dir == config.output_dir.resolve()


def test_other_values_keep_their_meaning():
    words = ["task=invert", "task.classes=[café, 2,T-shirt/top]", "wandb.name=lr=0.1 é", "seed=3"]
    config = composed(*tidied([*words, "output_dir=é/${seed}", "eval.data=null"]))
    assert config.task.classes == ["café", 2, "T-shirt/top"]
    assert (config.wandb.name, config.output_dir) == ("lr=0.1 é", Path("é/3"))
    assert config.eval.data is None


def test_a_sweep_over_paths():
    word, _ = tidied(["--multirun", "model.weights=~/a.pt,epoch=1.ckpt,b.pt"])
    values = OverridesParser.create().parse_override(word).sweep_string_iterator()
    paths = [composed(f"model.weights={one}").model.weights for one in values]
    assert paths == [Path.home() / "a.pt", Path("epoch=1.ckpt"), Path("b.pt")]

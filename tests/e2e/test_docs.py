"""The examples in the manual run, its commands compose, and its links lead somewhere."""

import re
import shlex

import pytest
import torch

import deepinv
from deepinv.jobs import tasks
from deepinv.models import fashion
from tests.commands import ROOT, composed, summary, train
from tests.ranks import average

PAGES = {
    page: page.read_text("utf-8") for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
}
EXAMPLES = {
    page.name: blocks
    for page, text in PAGES.items()
    if (blocks := re.findall(r"```python\n(.*?)```", text, re.DOTALL))
}
COMMANDS = [
    shlex.split(line, comments=True)
    for text in PAGES.values()
    for block in re.findall(r"```sh\n(.*?)```", text, re.DOTALL)
    for line in re.findall(r"train\.py(.*)", block.replace("\\\n", " "))
]


@pytest.mark.parametrize("page", EXAMPLES)
def test_the_examples_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NNCF_CI", "1")  # no telemetry
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    scope = {}
    for code in EXAMPLES[page]:
        for package in set(re.findall(r"^import (nncf|timm)", code, re.MULTILINE)):
            pytest.importorskip(package)
        if file := re.match(r"# (\w+\.py)\n", code):  # later examples name it
            (tmp_path / file[1]).write_text(code)
        exec(code, scope)
        if "result = deepinv." in code:
            assert scope["result"].summary["verdict"] in ("pass", "fail", "unverified")
        elif ".backward()" in code and "\nassert " not in code:
            gradient = next(scope["model"].parameters()).grad
            assert torch.isfinite(gradient).all() and gradient.std() > 0


@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_a_command_meets_the_schema(words):
    assert composed(*[word for word in words if "=" in word and not word.endswith("=...")]).task


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (page.parent / file).resolve() if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", PAGES[target], re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in titles
            ]


def test_a_new_task_takes_one_file(tmp_path, monkeypatch):
    (code,) = [block for block in EXAMPLES["architecture.md"] if block.startswith("# sparsity.py")]
    (tmp_path / "sparsity.py").write_text(code)
    monkeypatch.setattr(tasks, "__path__", [*tasks.__path__, str(tmp_path)])
    train(tmp_path / "run", "task=sparsity", "task.threshold=0.01", report=True)
    weights = torch.cat([weight.flatten() for weight in fashion.teacher().parameters()])
    expected = float((weights.abs() < 0.01).float().mean())
    assert summary(tmp_path / "run")["sparsity"] == pytest.approx(expected)
    plan = deepinv.run("sparsity", progress=False).plan
    assert plan["task"]["threshold"] == pytest.approx(float(weights.abs().max()) / 100)


def check_adaptation():
    setting, _, _, adaptation, _ = EXAMPLES["recipes.md"]
    exec(setting, scope := {})
    exec(adaptation, scope)
    weight = scope["adapted"][1].weight
    assert scope["ranks"] == 3 and torch.allclose(average(weight), weight)


def test_the_recipe_for_several_ranks(ranks):
    ranks.run(check_adaptation)

"""The Python examples in the manual run."""

import re

import pytest
import torch

from tests.jobs import ROOT

EXAMPLES = {
    f"{page.name}-{index}": code
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    for index, code in enumerate(
        re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    )
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_ends_with_gradients(name):
    scope = {}
    exec(EXAMPLES[name], scope)
    gradient = next(scope["model"].parameters()).grad
    assert torch.isfinite(gradient).all()
    assert gradient.any()

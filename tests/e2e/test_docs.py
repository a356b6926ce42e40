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
def test_an_example_holds_or_ends_with_gradients_or_images(name):
    scope = {}
    exec(EXAMPLES[name], scope)
    if "\nassert " not in EXAMPLES[name]:
        result = scope["images"] if "labels" in scope else next(scope["model"].parameters()).grad
        assert torch.isfinite(result).all()
        assert result.std() > 0

"""The tests can be found by the path of what they test, and stand alone."""

import re

from tests.commands import ROOT


def test_each_folder_of_tests_mirrors_a_package():
    for path in (ROOT / "tests").rglob("test_*.py"):
        folder = path.parent.relative_to(ROOT / "tests")
        assert folder.name == "e2e" or (ROOT / "deepinv" / folder).is_dir(), path


def test_no_test_module_imports_another():
    for path in (ROOT / "tests").rglob("*.py"):
        assert not re.search(
            r"^\s*(from|import) tests\b.*\btest_", path.read_text(), re.MULTILINE
        ), path

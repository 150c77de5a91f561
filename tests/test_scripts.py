"""The benchmarks and experiments are too slow to run here, and mypy does not cover them."""

from importlib import import_module

import pytest

from tests.runs import PROJECT_ROOT

SCRIPT_PATHS = [*PROJECT_ROOT.glob("benchmarks/*.py"), *PROJECT_ROOT.glob("experiments/*.py")]


@pytest.mark.parametrize("path", sorted(SCRIPT_PATHS), ids=lambda path: path.stem)
def test_script_imports_only_names_that_exist(path):
    assert import_module(f"{path.parent.name}.{path.stem}").__file__ == str(path)

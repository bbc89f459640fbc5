import sys

import pytest


@pytest.fixture
def here(tmp_path, monkeypatch):
    """A working directory whose plug-in modules are forgotten afterwards."""
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    for path in tmp_path.glob("*.py"):
        sys.modules.pop(path.stem, None)

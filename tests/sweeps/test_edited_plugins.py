"""A resumed sweep never reuses the points of a plug-in's earlier code."""

import sys
from types import ModuleType

import pytest

import kvreplay

CODE = """import kvreplay
class Policy(kvreplay.EvictionPolicy):
    def rank(self, prefix):
        return SIGN * prefix.last_used
SIGN = 1
"""


@pytest.fixture
def hit_rate(tmp_path, root):
    (tmp_path / "s.toml").write_text(
        f"traces = ['{root}/traces/w600.jsonl']\n"
        "[options]\nlayout = 'none'\ncache = 'edited.Policy:8GB'"
    )

    def swept():
        result = kvreplay.sweep(tmp_path / "s.toml", resume=tmp_path / "out", workers=1)
        return result.summary.rows[0].cache_hit_rate, result.reused

    yield swept
    sys.modules.pop("edited", None)


def test_code_with_no_file_is_run_again(hit_rate):
    sys.modules["edited"] = notebook = ModuleType("edited")
    exec(CODE, vars(notebook))
    before, _ = hit_rate()
    notebook.SIGN = -1
    after, reused = hit_rate()
    assert (after < before, reused) == (True, 0)


def test_a_class_from_a_file_is_reused_until_a_method_is_replaced(hit_rate, tmp_path, monkeypatch):
    (tmp_path / "edited.py").write_text(CODE)
    monkeypatch.syspath_prepend(tmp_path)
    before, _ = hit_rate()
    assert hit_rate() == (before, 1)
    sys.modules["edited"].Policy.rank = lambda self, prefix: -prefix.last_used
    after, reused = hit_rate()
    assert (after < before, reused) == (True, 0)

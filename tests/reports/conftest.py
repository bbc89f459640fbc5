import pytest

import kvreplay
from reports.folders import SMALL, write_trace


@pytest.fixture(scope="session")
def chat_trace(tmp_path_factory):
    return write_trace(tmp_path_factory.mktemp("trace") / "chat.jsonl")


@pytest.fixture(scope="session")
def run_result(chat_trace):
    return kvreplay.run(chat_trace, **SMALL, cache=["lru:2GB", "optimal:1GB"], warmup=0.1)


@pytest.fixture(scope="session")
def run_folder(run_result, tmp_path_factory):
    return kvreplay.save(run_result, tmp_path_factory.mktemp("run")).parent


@pytest.fixture(scope="session")
def curve_folder(chat_trace, tmp_path_factory):
    curve = kvreplay.curve(chat_trace, model="llama-3.1-8b", cache="optimal")
    return kvreplay.save(curve, tmp_path_factory.mktemp("curve")).parent


@pytest.fixture
def no_charts(monkeypatch):
    """Pages without their SVG, which takes most of the time."""
    monkeypatch.setattr("kvreplay.report.html.page.inline_svg", lambda figure: "")

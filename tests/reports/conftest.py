import pytest

import kvreplay
from kvreplay.cli.app import main
from reports.folders import SMALL, SMALL_FLAGS, write_trace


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


def saved_by(folder, *arguments):
    with pytest.raises(SystemExit) as stop:
        main([*map(str, arguments), "--workers", "1", "--out", str(folder)])
    assert not stop.value.code
    return folder


@pytest.fixture(scope="session")
def plan_folder(chat_trace, tmp_path_factory):
    space = [*SMALL_FLAGS, "--tp", 1, "--router", "kv-aware", "--price", "h100=2.5"]
    limits = ["--slo-ttft", "300ms", "--speedup", 3]
    return saved_by(tmp_path_factory.mktemp("plan"), "plan", chat_trace, *space, *limits)


@pytest.fixture(scope="session")
def frontier_folder(chat_trace, tmp_path_factory):
    folder = tmp_path_factory.mktemp("frontier")
    return saved_by(folder, "frontier", chat_trace, *SMALL_FLAGS, "--tp", 1)


@pytest.fixture(scope="session")
def sweep_folder(chat_trace, tmp_path_factory):
    """One GPU is too few for a split, so a third of the points fail."""
    file = chat_trace.with_name("sweep.toml")
    file.write_text(
        'version = 1\ntraces = ["chat.jsonl"]\n'
        '[options]\nmodel = "llama-3.1-8b"\ngpu = "h100"\nlayout = ["colocated", "pd"]\n'
        "[grid]\ngpus = [1, 2, 3]\nspeedup = [1, 20]\n"
    )
    return saved_by(tmp_path_factory.mktemp("sweep"), "sweep", file)


@pytest.fixture
def no_charts(monkeypatch):
    """Pages without their SVG, which takes most of the time."""
    monkeypatch.setattr("kvreplay.report.html.page.inline_svg", lambda figure: "")

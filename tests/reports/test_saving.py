"""--out and `kvreplay.save`: a folder holds one run, whole."""

import errno
import json
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import kvreplay
from reports.folders import SMALL, SMALL_FLAGS, chat_rows, contents, summary_in

pytestmark = pytest.mark.usefixtures("no_charts")

RUN_FILES = {
    "summary.json",
    "report.html",
    "requests.parquet",
    "latencies.parquet",
    "curve.parquet",
}


@pytest.fixture
def earlier(run_folder, tmp_path):
    """A folder that holds another run, and a file of the user's."""
    folder = shutil.copytree(run_folder, tmp_path / "out")
    (folder / "notes.txt").write_text("mine")
    return folder


@pytest.fixture(scope="module")
def later(chat_trace):
    return kvreplay.run(chat_trace, **SMALL, layout="colocated")


def test_the_files_hold_what_the_result_does(run_result, run_folder):
    assert set(contents(run_folder)) == RUN_FILES
    assert summary_in(run_folder) == run_result.to_dict()
    assert pl.read_parquet(run_folder / "requests.parquet").equals(run_result.requests)
    saved = pl.read_parquet(run_folder / "latencies.parquet")
    for layout, frame in run_result.latencies.items():
        assert saved.filter(layout=layout).drop("layout").equals(frame)


def test_a_runs_curve_passes_through_its_replayed_cache(run_result, run_folder):
    cache = run_result.summary.caches[0]
    corners = pl.read_parquet(run_folder / "curve.parquet")
    line = corners["capacity_blocks"], corners["hit_tokens"]
    assert 0 < cache.hit_tokens < run_result.summary.ceiling.hit_tokens
    assert np.interp(cache.capacity_blocks, *line) == pytest.approx(cache.hit_tokens)


def test_the_manual_names_every_saved_column(root, run_folder):
    manual = (root / "docs" / "reports.md").read_text()
    columns = {
        name for path in run_folder.glob("*.parquet") for name in pl.read_parquet_schema(path)
    }
    assert [name for name in columns if f"`{name}`" not in manual] == []


def test_files_of_an_earlier_run_go_and_the_users_stay(cli, chat_trace, earlier):
    run = ["run", chat_trace, *SMALL_FLAGS, "--out", earlier]
    assert cli(*run, "--timeline", "0:5").status == 0
    assert set(contents(earlier)) == RUN_FILES | {"timeline.json", "notes.txt"}
    assert cli(*run, "--layout", "none").status == 0
    assert set(contents(earlier)) == RUN_FILES - {"latencies.parquet"} | {"notes.txt"}
    assert cli("curve", chat_trace, "--out", earlier).status == 0
    assert set(contents(earlier)) == {"summary.json", "report.html", "curve.parquet", "notes.txt"}


def test_a_users_file_with_one_of_our_names_is_not_cleared_away(cli, chat_trace, tmp_path):
    pl.DataFrame(chat_rows()).write_parquet(tmp_path / "requests.parquet")
    (tmp_path / "timeline.json").write_text("[]")
    before = contents(tmp_path)
    assert cli("curve", chat_trace, "--out", tmp_path).status == 0
    assert contents(tmp_path).items() >= before.items()


def test_the_trace_itself_is_never_replaced(cli, tmp_path):
    pl.DataFrame(chat_rows()).write_parquet(tmp_path / "requests.parquet")
    before = contents(tmp_path)
    for source in (tmp_path / "requests.parquet", tmp_path / "*.parquet", tmp_path):
        outcome = cli("run", source, "--out", tmp_path)
        assert (outcome.status, contents(tmp_path)) == (2, before)
        assert "requests.parquet" in outcome.err


def test_a_sweeps_folder_is_refused(later, tmp_path):
    (tmp_path / "summary.json").write_text(json.dumps({"schema_version": 1, "grid": {}}))
    with pytest.raises(kvreplay.UsageError, match="holds a sweep"):
        kvreplay.save(later, tmp_path)


def test_a_plan_is_refused_a_sweeps_folder_before_it_searches(cli, sweep_folder):
    outcome = cli("plan", "absent.jsonl", "--out", sweep_folder)
    assert (outcome.status, "holds a sweep" in outcome.err) == (2, True)


def test_save_writes_a_sweep_as_out_does(chat_trace, sweep_folder, tmp_path, no_charts):
    sweep = kvreplay.sweep(chat_trace.with_name("sweep.toml"), resume=sweep_folder, workers=1)
    kvreplay.save(sweep, tmp_path)
    for name in ("summary.json", "table.csv"):
        assert (tmp_path / name).read_bytes() == (sweep_folder / name).read_bytes()


@pytest.mark.parametrize("command", ["run", "curve", "plan", "sweep"])
def test_a_folder_that_cannot_be_made_is_refused_before_the_trace_is_read(cli, tmp_path, command):
    (tmp_path / "file").write_text("")
    outcome = cli(command, tmp_path / "absent.jsonl", "--out", tmp_path / "file" / "out")
    assert outcome.status == 1
    assert "is not a folder" in outcome.err


def test_save_refuses_what_is_not_a_result_or_a_folder(later, tmp_path):
    with pytest.raises(
        kvreplay.UsageError,
        match="what run, compare, curve, plan, frontier, sweep or diff returned, got dict",
    ):
        kvreplay.save(later.to_dict(), tmp_path)
    with pytest.raises(kvreplay.UsageError, match="path of a folder"):
        kvreplay.save(later, None)


@pytest.mark.parametrize("fault", [OSError(errno.EIO, "Input/output error"), KeyboardInterrupt()])
def test_a_failure_at_any_move_leaves_the_earlier_run(later, earlier, monkeypatch, fault):
    """And at no moment, as SIGKILL could choose one, does the folder mix the two runs."""
    before, replace = contents(earlier), Path.replace
    moves_left = 0

    def move(source, target):
        nonlocal moves_left
        here = {
            name: (earlier / name).read_bytes() for name in RUN_FILES if (earlier / name).exists()
        }
        # The curve differs too: its metadata names the summary.
        assert len({content == before[name] for name, content in here.items()}) <= 1
        assert "summary.json" not in here or set(here) == RUN_FILES
        if earlier in (source.parent, target.parent):
            moves_left -= 1
            if moves_left == -1:
                raise fault
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", move)
    monkeypatch.setattr("kvreplay.library.save.page_html", lambda saved: "")
    for failing_move in range(2 * len(RUN_FILES)):
        moves_left = failing_move
        with pytest.raises((kvreplay.DataError, KeyboardInterrupt)):
            kvreplay.save(later, earlier)
        assert contents(earlier) == before
    kvreplay.save(later, earlier)
    assert summary_in(earlier) == later.to_dict()


def test_ctrl_c_while_drawing_leaves_no_new_folder(later, tmp_path, monkeypatch):
    def interrupt(page):
        raise KeyboardInterrupt

    monkeypatch.setattr("kvreplay.library.save.page_html", interrupt)
    with pytest.raises(KeyboardInterrupt):
        kvreplay.save(later, tmp_path / "out")
    assert contents(tmp_path) == {}


def test_a_full_disk_is_a_clear_error_and_leaves_the_earlier_run(chat_trace, earlier):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    before = contents(earlier)
    command = [sys.executable, "-B", "-m", "kvreplay", "run", chat_trace, "--out", earlier]
    done = subprocess.run(command, capture_output=True, text=True, preexec_fn=limit_file_size)
    assert (done.returncode, contents(earlier)) == (1, before)
    assert done.stderr.startswith(f"error: {earlier}: cannot write")


def test_a_run_without_out_loads_nothing_of_the_report(chat_trace):
    command = [sys.executable, "-X", "importtime", "-m", "kvreplay", "run", chat_trace]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "kvreplay.evaluate.run" in imports
    unwanted = (
        "polars",
        "altair",
        "jinja2",
        "vl_convert",
        "report.html",
        "report.files",
        "report.charts",
    )
    assert [name for name in unwanted if name in imports] == []

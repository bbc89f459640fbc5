"""Results outlive their charts, and those who save in one folder take turns."""

import json
import resource
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import polars as pl
import pytest

import kvreplay
from kvreplay.files.turns import turn_in
from kvreplay.report.charts.render import ChartError, render
from kvreplay.report.files.folder import Saved
from kvreplay.report.html.page import write_report
from reports.folders import SMALL, SMALL_FLAGS, contents, summary_in


def limited(*arguments):
    """Python, with less address space than the chart library reserves."""

    def limit():
        resource.setrlimit(resource.RLIMIT_AS, (32 * 10**9, 32 * 10**9))

    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, preexec_fn=limit)


def test_a_run_is_printed_and_saved_and_report_adds_its_charts_later(chat_trace, tmp_path):
    done = limited("-m", "kvreplay", "run", chat_trace, *SMALL_FLAGS, "--json", "--out", tmp_path)
    assert (done.returncode, "has no charts" in done.stderr) == (0, True)
    assert json.loads(done.stdout) == summary_in(tmp_path)
    requests = pl.read_parquet(tmp_path / "requests.parquet")
    assert requests.height == summary_in(tmp_path)["trace"]["requests"]
    bare = (tmp_path / "report.html").read_text()
    assert ("ulimit -v" in bare, "<svg" in bare) == (True, False)
    whole = write_report(tmp_path).read_text()
    assert ("has no charts" in whole, "<svg" in whole) == (False, True)
    assert bare.count("<td") == whole.count("<td") > 0


def test_report_is_an_error_that_keeps_a_page_with_charts(run_folder, tmp_path):
    folder = shutil.copytree(run_folder, tmp_path / "out")
    done = limited("-m", "kvreplay", "report", folder)
    assert (done.returncode, contents(folder)) == (1, contents(run_folder))
    assert done.stderr.startswith("error: ")
    (folder / "report.html").unlink()
    assert limited("-m", "kvreplay", "report", folder).returncode == 1
    assert "This page has no charts" in (folder / "report.html").read_text()


def test_a_plot_is_an_error(tmp_path):
    done = limited("-m", "kvreplay", "roofline", "gemm", "--plot", tmp_path / "a.png")
    assert (done.returncode, contents(tmp_path)) == (1, {})
    assert "a.png: cannot draw" in done.stderr


def test_save_raises_after_it_has_saved(chat_trace, tmp_path):
    script = (
        f"import kvreplay\ntry: kvreplay.save(kvreplay.curve('{chat_trace}'), '{tmp_path}')\n"
        "except kvreplay.KvreplayError as error: print(error)"
    )
    done = limited("-c", script)
    assert (done.returncode, done.stdout.startswith("the results are saved")) == (0, True)
    assert summary_in(tmp_path) == json.loads(json.dumps(kvreplay.curve(chat_trace).to_dict()))


def test_a_fault_in_our_own_charts_loses_no_results(run_result, tmp_path, monkeypatch):
    monkeypatch.setattr("kvreplay.report.html.page.inline_svg", lambda figure: 1 / 0)
    with pytest.raises(kvreplay.KvreplayError, match="ZeroDivisionError"):
        kvreplay.save(run_result, tmp_path)
    assert summary_in(tmp_path) == run_result.to_dict()


def test_a_chart_is_drawn_after_one_that_failed():
    with pytest.raises(ChartError, match="the chart library failed"):
        render("svg", {"mark": "no such mark"})
    assert render("svg", {"mark": "point", "data": {"values": [{}]}}).startswith(b"<svg")


def test_a_save_waits_for_the_one_that_is_drawing(run_result, chat_trace, tmp_path, monkeypatch):
    later = kvreplay.run(chat_trace, **SMALL, layout="none")
    is_drawing, may_end = threading.Event(), threading.Event()

    def slow_page(saved):
        if not is_drawing.is_set():
            is_drawing.set()
            may_end.wait(60)
        return ""

    monkeypatch.setattr("kvreplay.library.save.page_html", slow_page)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(kvreplay.save, run_result, tmp_path)
        assert is_drawing.wait(60)
        second = pool.submit(kvreplay.save, later, tmp_path)
        time.sleep(0.5)
        has_waited = not second.done()
        may_end.set()
    assert (has_waited, first.exception(), second.exception()) == (True, None, None)
    assert summary_in(tmp_path) == later.to_dict()
    assert Saved(tmp_path).table("requests.parquet").equals(later.requests)
    assert [name for name in contents(tmp_path) if name.startswith((".", "latencies"))] == []


def test_processes_never_share_a_turn_and_a_killed_one_gives_its_up(tmp_path):
    count = tmp_path / "count"
    count.write_text("0")
    start = (
        "import os, pathlib\nfrom kvreplay.files.turns import turn_in\n"
        f"count = pathlib.Path('{count}')\n"
    )
    die = "with turn_in(count.parent): os.kill(os.getpid(), 9)"
    add = (
        "for _ in range(300):\n"
        "    with turn_in(count.parent): count.write_text(str(int(count.read_text()) + 1))"
    )
    jobs = [subprocess.Popen([sys.executable, "-c", start + code]) for code in (die, *[add] * 3)]
    assert [job.wait(60) for job in jobs] == [-9, 0, 0, 0]
    with turn_in(tmp_path):
        assert count.read_text() == "900"

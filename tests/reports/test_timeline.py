"""--timeline: the Perfetto trace agrees with the saved latencies."""

import json
from collections import defaultdict

import polars as pl
import pytest

from reports.folders import SMALL_FLAGS, chat_rows, contents, summary_in, write_trace

pytestmark = pytest.mark.usefixtures("no_charts")


@pytest.fixture
def timeline(cli, tmp_path):
    """The events of each layout, for a window of a busy run with one request that is rejected."""
    rows = chat_rows()
    rows[30]["output_length"] = 10**6
    trace = write_trace(tmp_path / "trace.jsonl", rows)
    layouts = ["--layout", "colocated", "--layout", "1p2d", "--layout", "1p2d-conditional"]
    options = [*SMALL_FLAGS, *layouts, "--speedup", 5, "--conditional-tokens", 1024]

    def events_in(window):
        assert cli("run", trace, *options, "--out", tmp_path, "--timeline", window).status == 0
        events = json.loads((tmp_path / "timeline.json").read_text())["traceEvents"]
        names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
        by_layout = defaultdict(list)
        for event in events:
            if event["ph"] != "M":
                layout, place = names[event["pid"]].split(": ")
                by_layout[layout].append(event | {"place": place})
        return by_layout

    return events_in


def span_ns(event):
    start = round(event["ts"] * 1000)
    return start, start + round(event.get("dur", 0) * 1000)


def test_slices_of_a_thread_nest_and_never_cross(timeline):
    threads = defaultdict(list)
    for events in timeline("0:1h").values():
        for event in events:
            threads[event["pid"], event["tid"]].append(span_ns(event))
    assert len(threads) > 20
    for spans in threads.values():
        open_until = []
        for start, end in spans:
            while open_until and open_until[-1] <= start:
                open_until.pop()
            assert start <= end <= (open_until or [end])[-1]
            open_until.append(end)
        assert [start for start, _ in spans] == sorted(start for start, _ in spans)


def test_the_steps_add_up_to_the_gpu_time(timeline, tmp_path):
    events = timeline("0:1h")
    for layout in summary_in(tmp_path)["serving"]:
        for bound in ("compute", "memory"):
            steps = [e for e in events[layout["layout"]] if e.get("args", {}).get("bound") == bound]
            gpu_s = sum(pool[f"{bound}_bound_gpu_s"] for pool in layout["pools"])
            assert sum(step["dur"] for step in steps) / 1e6 == pytest.approx(gpu_s, abs=1e-5)


def test_a_window_holds_just_the_requests_that_overlap_it(timeline, tmp_path):
    events = timeline("1s:2000ms")
    latencies = pl.read_parquet(tmp_path / "latencies.parquet")
    end_s = pl.col("sent_s") + pl.col("e2e_ms").fill_null(0) / 1000
    assert len(events) == 3
    for layout, found in events.items():
        rows = latencies.filter(pl.col("sent_s") < 2, end_s > 1, layout=layout).to_dicts()
        visits = defaultdict(list)
        for event in found:
            if event["cat"] == "request":
                visits[int(event["name"].removeprefix("request "))].append(event)
            elif event["cat"] == "step":
                assert event["ts"] < 2e6 < event["ts"] + event["dur"] + 1e6
        assert 5 < len(rows) < 55
        assert set(visits) == {row["request"] for row in rows}
        assert [visit["place"] for visit in visits[30]] == ["rejected"]
        for row in (row for row in rows if not row["rejected"]):
            first, *others = sorted(visits[row["request"]], key=span_ns)
            assert first["ts"] / 1e6 == pytest.approx(row["sent_s"])
            assert sum(v["dur"] for v in (first, *others)) / 1000 == pytest.approx(row["e2e_ms"])
            if layout == "1p2d":
                assert (first["place"], first["dur"] / 1000) == (
                    "prefill 0",
                    pytest.approx(row["ttft_ms"]),
                )
                assert {v["place"] for v in others} <= {f"decode {row['decode_replica'] - 1}"}


def test_a_requests_phases_fill_it(timeline):
    for events in timeline("0:1h").values():
        requests, phases = (
            sum(end - start for start, end in (span_ns(e) for e in events if e["cat"] == kind))
            for kind in ("request", "phase")
        )
        assert requests == phases > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--timeline", "60s"], "expected FROM:UNTIL"),
        (["--timeline", "1s:soon"], "expected a duration"),
        (["--timeline", "2s:1s"], "must end after it starts"),
        (["--timeline", "1h:2h"], "nothing happens in that window; the simulation runs from 0 s"),
        (["--timeline", "0:1", "--layout", "none"], "a --layout to simulate"),
    ],
)
def test_a_bad_window_is_refused(cli, chat_trace, tmp_path, arguments, message):
    outcome = cli("run", chat_trace, *SMALL_FLAGS, "--out", tmp_path / "out", *arguments)
    assert (outcome.status, contents(tmp_path)) == (2, {})
    assert message in outcome.err


def test_a_timeline_needs_a_folder(cli, chat_trace):
    outcome = cli("run", chat_trace, "--timeline", "0:1")
    assert outcome.status == 2
    assert "--out DIR" in outcome.err


def test_a_window_too_large_to_open_is_refused(cli, chat_trace, tmp_path, monkeypatch):
    monkeypatch.setattr("kvreplay.report.files.timeline._MOST_STEPS_AND_REQUESTS", 50)
    outcome = cli("run", chat_trace, *SMALL_FLAGS, "--out", tmp_path, "--timeline", "0:1h")
    assert outcome.status == 2
    assert "shorten the window" in outcome.err

import re
from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest

from kvreplay.errors import DataError
from kvreplay.library.reading import read_trace
from traces.helpers import arrivals_s, contents, row, unknown
from traces.samples import EPOCH_MS, turn, weka


def at(*times):
    return [row(1000, [1, 2], time) for time in times]


@pytest.mark.parametrize(
    "times",
    [
        (1_800_000_000, 1_800_000_000.4),
        (1_800_000_000_000_000, "1800000000400000"),
        (1_800_000_000_000_000_000, 1_800_000_000_400_000_000),
        (-100, 300.0),
        ("2024-05-10 00:00:00+00:00", "2024-05-10 00:00:00.400000+00:00"),
        ("2024-05-10T02:00:00+02:00", "2024-05-09T19:30:00.4-0430"),
        ("2024/5/10 12:00:00 AM", "20240510T000000.4Z"),
        ("Fri, 10 May 2024 00:00:00 GMT", "2024-05-10 00:00:00,4 UTC"),
        ("16/11/2023 18:17:03", "11/16/2023 6:17:03.4 PM"),
        ("02.01.2024", "January 2, 2024 00:00:00.400"),
        ("10/May/2024:01:00:00 +0100", 1715299200400),
    ],
)
def test_times_come_in_any_form(read, times):
    assert read(at(*times)).arrival_ns.tolist() == [0, 400_000_000]


@pytest.mark.parametrize(("unit", "seconds"), [("ns", 3e-9), ("µs", 3e-6), ("S", 3), ("min", 180)])
def test_the_unit_can_be_given(read, unit, seconds):
    assert read(at(0, 3), time_unit=unit).duration_s == seconds


def test_a_long_relative_trace_is_not_taken_for_epoch_seconds(read):
    assert read(at(0, 5 * 10**8, 2 * 10**9, 3 * 10**9, 4 * 10**9)).duration_s == 4e6


def test_a_guessed_unit_is_warned_of(read):
    assert "seconds since the epoch" in read(at(1_800_000_000)).warnings[0]
    assert "--time-unit s" in read(at(*(i / 2 for i in range(50)))).warnings[0]
    rows = [{"at": 5, "input_length": 9, "output_length": 1}]
    assert "what unit at counts" in read(rows, column="timestamp=at").warnings[0]


def test_a_stray_time_is_warned_of(read):
    assert "over a year" in read(at(0, EPOCH_MS, EPOCH_MS + 1)).warnings[0]


@pytest.mark.parametrize("time", ["01/02/2024 10:00", "17:03.9", "2024-02-30", 5])
def test_an_unclear_date_is_refused(read, time):
    with pytest.raises(DataError, match="line 2: timestamp is"):
        read(at("2024-01-01", time))


@pytest.mark.parametrize("start", [datetime(2024, 1, 1, tzinfo=UTC), timedelta(0)])
def test_tables_may_hold_dates_and_durations(start):
    frame = pl.DataFrame(at(start, start + timedelta(milliseconds=1500)))
    assert arrivals_s(read_trace(frame)) == [0, 1.5]


def test_files_are_merged_by_time(save):
    dated = [save(at(EPOCH_MS + 1000, EPOCH_MS + 3000)), save(at(EPOCH_MS * 1000))]
    trace = read_trace(dated, shared_ids=False)
    assert arrivals_s(trace) == [0, 1, 3]
    mixed = [save(at(EPOCH_MS, EPOCH_MS + 3000)), save(at(500, 1500))]
    assert unknown(read_trace(mixed, shared_ids=False)) == ["clocks_unknown"]
    assert arrivals_s(read_trace(mixed, shared_ids=False, merge="overlay")) == [0, 0, 1, 3]


def test_conversations_without_a_clock_start_at_the_rate_and_keep_their_gaps(read):
    conversations = [weka([turn(0), turn(7)])] * 400
    trace = read(conversations, rate=20)
    later = trace.previous_turn >= 0
    assert set(trace.arrival_ns[later] - trace.arrival_ns[trace.previous_turn[later]]) == {
        7 * 10**9
    }
    assert 400 / (trace.duration_s - 7) == pytest.approx(20, rel=0.15)
    assert trace.warnings == ()
    assert unknown(read(conversations)) == ["no_common_clock"]
    assert contents(read(conversations, rate=20)) == contents(trace)
    assert contents(read(conversations, rate=20, seed=1)) != contents(trace)


def test_a_rate_replaces_the_clock_and_keeps_the_order(read):
    trace = read([row(600 + i, [1, 2], 10**6 * (200 - i)) for i in range(200)], rate=100)
    assert trace.duration_s == pytest.approx(2, rel=0.25)
    assert (np.diff(trace.input_tokens) == -1).all()


def test_a_benchmarks_bursts_are_spread_only_if_asked(read):
    rows = at(*(tick * 3000 for tick in (0, 1, 2, 9) for _ in range(4)))
    assert arrivals_s(read(rows)) == [t * 3 for t in (0, 1, 2, 9) for _ in range(4)]
    spread = read(rows, spread_ties=True)
    assert arrivals_s(spread) == [t * 3 + k * 0.75 for t in (0, 1, 2, 9) for k in range(4)]
    assert spread.warnings == ()


def test_bursts_that_grow_in_stages_or_come_at_any_times_are_left_alone(read):
    stages = [10_000 * n for n in range(30) for _ in range(2 ** (n // 10 + 1))]
    starts = np.random.default_rng(0).integers(1000, 9000, 30).cumsum().tolist()
    uneven = [start - starts[0] for n, start in enumerate(starts) for _ in range(2 + n % 5)]
    ramp = [60_000 * n for n in range(12) for _ in range(4 + 4 * n)]
    for times in (stages, uneven, ramp):
        assert arrivals_s(read(at(*times))) == [each / 1000 for each in times]


@pytest.mark.parametrize("rate", [0.7, 3, 40])
def test_a_coarse_clocks_ties_are_spread_over_its_tick(read, rate):
    seconds = np.random.default_rng(0).exponential(1 / rate, 600).cumsum().astype(int)
    seconds -= seconds[0]
    rows = at(*(1000 * seconds).tolist())
    spread = np.array(arrivals_s(read(rows)))
    assert (spread.astype(int).tolist(), len(set(spread))) == (seconds.tolist(), 600)
    assert arrivals_s(read(rows, spread_ties=False)) == seconds.tolist()


@pytest.mark.parametrize(
    ("gap", "count", "more", "warning"),
    [
        (2.5, 41, {}, "41 requests arrive in 100 ms .* makes 100 s; .* --time-unit s"),
        (60, 12, {}, "--time-unit s"),
        (5, 700, {}, "--time-unit s"),
        (0.25, 500_000, {}, "--time-unit s"),
        (200_000, 500, {}, "more like microseconds, .* --time-unit us"),
        (500, 500, {"chat_id": 1}, "counts seconds, .* --time-unit ms"),
        (250.5, 1000, {}, "--time-unit s"),
        (250.123, 1000, {}, None),
        (100, 41, {}, None),
        (2, 20_000, {}, None),
        (2.5, 41, {"chat_id": 1}, None),
        (30, 5000, {"chat_id": 1}, None),
    ],
)
def test_an_implausible_pace_in_an_assumed_unit_leaves_the_load_unknown(gap, count, more, warning):
    rows = pl.DataFrame({"timestamp": 500 + gap * np.arange(count)})
    rows = rows.with_columns(input_length=9, output_length=1, **more)
    warnings = read_trace(rows).warnings
    assert re.search(warning, warnings[0]) if warning else warnings == ()
    assert unknown(read_trace(rows)) == (["implausible_pace"] if warning else [])
    assert read_trace(rows, time_unit="ms").warnings == ()
    assert read_trace(rows.rename({"timestamp": "timestamp_ms"})).warnings == ()

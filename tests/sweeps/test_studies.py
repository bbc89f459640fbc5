"""A sweep from a dict, and repeats over seeds."""

import numpy as np
import pytest
from scipy import stats

import kvreplay
from kvreplay.search.sweep.repeats import over_seeds, t_quantile
from kvreplay.search.sweep.summary import SweepRow
from kvreplay.trace.tools.starts import resample

ROWS = [{"timestamp": 200 * n, "input_length": 2000, "output_length": 20} for n in range(100)]
FIXED = {"gpus": 2, "layout": "colocated"}


class Always(kvreplay.Router):
    def __init__(self, of=1):
        self.of = of

    def route(self, request, replicas):
        return request.request % self.of


@pytest.mark.parametrize("workers", [1, 2])
def test_a_dict_takes_instances_and_their_labels(workers):
    routers = {"one": Always(1), "two": Always(2), "built in": "round-robin"}
    study = {"traces": {"steady": ROWS}, "options": FIXED, "grid": {"router": routers}}
    table = kvreplay.sweep(study, workers=workers).table
    assert table["router"].to_list() == list(routers)
    assert set(table["trace"]) == {"steady"}
    runs = [
        kvreplay.run(ROWS, router=each, **FIXED).summary.serving[0] for each in routers.values()
    ]
    assert table["ttft_p99_ms"].to_list() == [each.ttft_ms.p99 for each in runs]


def test_unlabelled_instances_are_told_apart_and_so_are_their_saved_points(tmp_path):
    def sweep(*routers):
        study = {"traces": ROWS, "options": FIXED, "grid": {"router": routers}}
        return kvreplay.sweep(study, tmp_path, workers=1)

    first = sweep(Always(1), Always(2))
    assert first.table["router"].n_unique() == first.table["ttft_p99_ms"].n_unique() == 2
    again = sweep(Always(2))
    assert (again.reused, again.table["ttft_p99_ms"][0]) == (1, first.table["ttft_p99_ms"][1])
    kvreplay.save(again, tmp_path)
    assert (tmp_path / "report.html").exists()


def test_seeds_give_the_mean_and_students_interval_of_runs_that_can_be_repeated():
    row = kvreplay.sweep({"traces": [ROWS], "options": FIXED, "seeds": 4}, workers=1).table.row(
        0, named=True
    )
    runs = [kvreplay.run(ROWS, resample=True, seed=seed, **FIXED) for seed in range(4)]
    values = [each.summary.serving[0].ttft_ms.mean for each in runs]
    expected = stats.t.interval(0.95, 3, np.mean(values), stats.sem(values))
    assert row["ttft_mean_ms"] == pytest.approx(np.mean(values))
    assert (row["ttft_mean_ms_low"], row["ttft_mean_ms_high"]) == pytest.approx(expected, rel=1e-3)
    assert expected[0] < expected[1]


def test_with_nothing_to_vary_there_is_no_interval():
    at_once = [row | {"timestamp": 0} for row in ROWS]
    options = FIXED | {"router": "round-robin"}
    sweep = kvreplay.sweep({"traces": [at_once], "options": options, "seeds": 3}, workers=1)
    assert "nothing to vary" in " ".join(sweep.summary.warnings)
    assert "ttft_mean_ms_low" not in sweep.table.columns


def test_the_quantiles_are_students():
    for freedom in (*range(1, 40), 999):
        assert t_quantile(freedom) == pytest.approx(stats.t.ppf(0.975, freedom), abs=1e-3)


def test_resampling_keeps_each_conversation_and_the_rate_over_time():
    rng = np.random.default_rng(0)
    starts = np.concatenate([rng.uniform(0, 600, 300), rng.uniform(200, 300, 1000)])
    rows = [
        {"timestamp": round(1000 * (start + 5 * turn)), "session_id": n, "input_length": 10 + turn}
        | {"output_length": 1}
        for n, start in enumerate(starts)
        for turn in range(2)
    ]
    trace = kvreplay.read_trace(rows, prompts="whole")
    again = resample(trace, 1)
    later = again.previous_turn >= 0
    assert set((again.arrival_ns - again.arrival_ns[again.previous_turn])[later]) == {5 * 10**9}
    assert (np.sort(again.source_row) == np.arange(len(rows))).all()
    before, after = (np.histogram(t.arrival_ns / 1e9, 6, (0, 600))[0] for t in (trace, again))
    assert after == pytest.approx(before, abs=60)
    assert (again.source_row != trace.source_row).mean() > 0.9


@pytest.mark.parametrize("column", ["input_length", "output_length", "tenant"])
def test_resampling_keeps_phases_that_differ_only_in_their_mix(column):
    rows = [row | {"tenant": 1} | {column: 9 if n < 50 else 900} for n, row in enumerate(ROWS)]
    again = resample(kvreplay.read_trace(rows, keep="tenant"), 1)
    assert sorted(again.source_row[:50]) == list(range(50)) != again.source_row[:50].tolist()


def test_a_count_that_varies_has_an_interval_and_is_never_rounded_to_none():
    repeats = [[SweepRow(point=0, trace="", options={}, shed=n, rejected=2)] for n in (0, 1, 0)]
    [row] = over_seeds(repeats)
    assert (row.shed, row.rejected, list(row.intervals)) == (1, 2, ["shed"])


def test_a_dicts_names_are_read_as_a_files_are_and_its_labels_must_differ():
    def routers(**study):
        table = kvreplay.sweep({"traces": [ROWS], "options": FIXED} | study, workers=1).table
        return table["router"].to_list() if "router" in table.columns else table.height

    assert routers(grid={"Router": [Always(1), Always(2)]}) == ["Always", "Always 2"]
    assert routers(grid=None, options=FIXED | {"Router": Always()}) == 1
    with pytest.raises(kvreplay.DataError, match="the label '1' twice"):
        routers(grid={"router": {1: Always(1), "1": Always(2)}})


@pytest.mark.parametrize(
    ("options", "grid"),
    [
        ({"layout": "colocated", "fail": "10s:1"}, {"gpus": [2, 1]}),
        ({"layout": "1p1d", "kv_pool": "20GB"}, {"decode_tp": [1, 2]}),
        ({"layout": "1p1d", "price": "h20=1"}, {"decode_gpu": ["h20", "h200"]}),
    ],
)
def test_a_value_that_does_not_suit_the_other_options_fails_only_its_point(options, grid):
    table = kvreplay.sweep({"traces": ROWS, "options": options, "grid": grid}, workers=1).table
    assert table["completed"].to_list() == [100, None]

"""A quick share of the public benchmarks, each predicted by the fit that left its model out.

The limits are a little above what these light loads score. They are not the errors over all rows,
which docs/accuracy.md has: light PD loads do worse than those, and the others better.
"""

from importlib import import_module

import pytest

from kvreplay.fit.calibration.benchmark import build_benchmarks
from kvreplay.fit.calibration.inputs import read_inputs
from kvreplay.fit.calibration.validate import score


@pytest.fixture
def median_error(root, monkeypatch):
    monkeypatch.syspath_prepend(root / "calibration")
    held_out = import_module("held_out")

    def of(benchmarks, metric):
        points = held_out.predicted(benchmarks, held_out.without_model)
        return score(held_out.pick(points, metric)).median_error

    return of


@pytest.fixture(scope="module")
def rows(shared):
    inputs = read_inputs([shared / "measurements/end_to_end.csv"])
    assert not inputs.warnings
    return inputs.rows


@pytest.mark.parametrize(
    ("wanted", "every", "metric", "limit"),
    [
        (lambda row: row.layout == "colocated" and row.tpot_mean_ms, 13, "tpot_mean_ms", 0.11),
        (lambda row: row.layout == "pd", 3, "tpot_mean_ms", 0.22),
        (lambda row: row.ttft_mean_ms, 13, "ttft_mean_ms", 0.27),
        pytest.param(
            lambda row: row.gpu == "H20",
            *(3, "e2e_mean_ms", 0.08),
            marks=pytest.mark.xfail(reason="9.8%: docs/accuracy.md has the cause", strict=True),
        ),
    ],
    ids=["colocated TPOT", "PD TPOT", "TTFT", "H20"],
)
def test_the_median_error_does_not_regress(median_error, rows, wanted, every, metric, limit):
    light = [row for row in rows if wanted(row) and (row.concurrency or 99) <= 16]
    benchmarks, skipped = build_benchmarks(light[::every])
    assert not skipped
    assert median_error(benchmarks, metric) < limit


@pytest.mark.parametrize(
    ("metric", "limit"),
    [
        pytest.param(
            "tpot_mean_ms",
            0.08,
            marks=pytest.mark.xfail(reason="12%: docs/accuracy.md has the cause", strict=True),
        ),
        ("ttft_mean_ms", 0.25),
    ],
)
def test_cached_agent_turns_are_within_their_targets(median_error, shared, metric, limit):
    runs = import_module("public").kimi_runs(shared / "measurements")
    assert median_error(runs, metric) < limit


@pytest.mark.parametrize(("source", "ttft"), [("agentx", 0.25), ("dsv4", 0.3)])
def test_colocated_agent_runs_are_within_their_targets(median_error, shared, source, ttft):
    runs = import_module("public").agent_runs(shared / "measurements")
    runs = [each for each in runs if (each.row.source, each.row.layout) == (source, "colocated")]
    assert median_error(runs, "tpot_mean_ms") < 0.12
    assert median_error(runs, "ttft_mean_ms") < ttft


def test_prefill_on_h20_is_within_its_target(median_error, shared):
    rows = import_module("public").new_rows(shared / "measurements")
    assert median_error([each for each in rows if each.row.gpu == "H20"], "ttft_mean_ms") < 0.08

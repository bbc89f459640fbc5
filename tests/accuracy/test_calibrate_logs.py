import json

import pytest

import kvreplay
from accuracy.served import DEPLOYMENT, FLAGS, profile_with, requests, served, write

SLOWER = {"compute_scale": 1.5, "weight_read_scale": 1.3, "front_end_s": 3}


def test_a_simulated_log_calibrates_back(cli, tmp_path):
    true, out = profile_with(tmp_path / "true.json", **SLOWER), tmp_path / "fitted.json"
    log = served(tmp_path / "log.jsonl", requests(300, rate=2), cost=true)
    outcome = cli("calibrate", log, *FLAGS, "--out", out)
    assert "fitted to the first 210 requests. These errors are on the 90 after" in outcome.out
    assert outcome.err == ""
    fitted, known = (json.loads(path.read_text()) for path in (out, tmp_path / "true.json"))
    for name in SLOWER:
        assert fitted["engine"][name] == pytest.approx(known["engine"][name], rel=0.15)
    assert "90 logged requests" in fitted["errors"]["basis"]
    assert max(fitted["errors"]["ttft"], fitted["errors"]["tpot"]) < 0.03

    other = served(tmp_path / "other.jsonl", requests(rate=4, seed=1), cost=true)
    before, after = (
        json.loads(cli("validate", other, log, *FLAGS, "--cost", cost, "--json").out)
        for cost in ("calibrated", out)
    )
    assert (after["rows"], after["metrics"]["ttft_p99_ms"]["points"]) == (2, 2)
    for metric in ("ttft_mean_ms", "tpot_mean_ms"):
        assert before["metrics"][metric]["median_error"] > 0.2
        assert after["metrics"][metric]["median_error"] < 0.03


def test_the_later_part_is_not_fitted(cli, tmp_path):
    log = served(tmp_path / "log.jsonl", requests(20, rate=0.5))
    rows = [json.loads(line) for line in log.read_text().splitlines()]
    for row in rows[14:]:
        row |= {"ttft_ms": row["ttft_ms"] * 4, "e2e_ms": row["e2e_ms"] * 4}
    outcome = cli("calibrate", write(log, rows), *FLAGS, "--out", tmp_path / "p.json", "--json")
    errors = json.loads(outcome.out)["errors"]
    assert (errors["ttft"], errors["tpot"]) == pytest.approx((0.75, 0.75), abs=1e-3)
    assert "not fitted, the mean tpot_ms is -75% off" in outcome.err


def test_a_fit_to_the_wrong_hits_is_warned_of(cli, tmp_path):
    log = served(tmp_path / "log.jsonl", requests(20), cache="lru:1MB")
    assert "mend the hits first" in cli("calibrate", log, *FLAGS, "--out", tmp_path / "p.json").err


def test_validate_gives_the_figures_of_compare(cli, tmp_path):
    log = served(tmp_path / "log.jsonl", max_seqs=2)
    points = json.loads(cli("validate", log, *FLAGS, "--json").out)["points"]
    point = next(point for point in points if point["metric"] == "ttft_p90_ms")
    found = kvreplay.compare(log, **DEPLOYMENT).summary.metrics.ttft_ms
    assert (point["measured"], point["predicted"]) == (found.observed_p90, found.predicted_p90)


@pytest.mark.parametrize(
    ("count", "keep", "flags", "message"),
    [
        (9, ["ttft_ms"], [], "log.jsonl: a fit needs at least 10 requests"),
        (20, ["cached_tokens"], [], "an observed ttft_ms or e2e_ms; it has 0"),
        (20, ["queue_ms"], [], "no request has an observed ttft_ms"),
        (20, ["ttft_ms"], ["--replicas", 2], "--replicas: only for a benchmark's JSON"),
    ],
)
def test_a_log_that_cannot_be_fitted_writes_nothing(cli, tmp_path, count, keep, flags, message):
    log = served(tmp_path / "log.jsonl", requests(count), keep=keep)
    assert message in cli("calibrate", log, *FLAGS, *flags, "--out", tmp_path / "p.json").err
    assert not (tmp_path / "p.json").exists()


def test_requests_that_the_simulation_rejects_are_warned_of(cli, tmp_path):
    log, flags = served(tmp_path / "log.jsonl", requests(30)), [*FLAGS, "--kv-pool", "6ktok"]
    assert "left out of every figure" in cli("validate", log, *flags).err
    assert "left out of every figure" in cli("calibrate", log, *flags, "--out", tmp_path / "p").err


def test_a_log_may_have_a_column_named_as_in_a_benchmark(cli, tmp_path):
    log = served(tmp_path / "log.jsonl", [row | {"completed": True} for row in requests(5)])
    assert "1 of 1 rows simulated" in cli("validate", log, *FLAGS).out

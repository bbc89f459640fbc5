import json

import numpy as np
import pytest

import kvreplay
from accuracy.served import DEPLOYMENT, FLAGS, profile_with, requests, served, write
from kvreplay.fit.compare.service import Service

ALL = ("ttft_ms", "e2e_ms", "cached_tokens", "replica")


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log.jsonl"


def off(result):
    return [check.part for check in result.summary.parts if check.is_off]


@pytest.mark.parametrize(
    "options",
    [{}, {"gpus": 3, "layout": "1p2d"}, {"engine": "sglang"}, {"gpus": 2, "warmup": 0.5}],
)
def test_a_simulated_log_compares_with_no_error(log, options):
    result = kvreplay.compare(served(log, **options), **DEPLOYMENT | options)
    assert len(result.summary.metrics.known()) == 4
    for found in result.summary.metrics.known().values():
        assert found.requests == 120 * (1 - options.get("warmup", 0))
        assert found.p90_error < 1e-6
        assert found.predicted_mean == pytest.approx(found.observed_mean)
    assert [check.is_off for check in result.summary.parts] == [False] * 4
    assert result.summary.sentence.startswith("The simulation is within 10% in the hits,")


def test_each_request_goes_to_its_recorded_replica(log):
    served(log, keep=ALL, gpus=3, router="random")
    result = kvreplay.compare(log, model="qwen3-8b", gpu="h100", tp=1)
    assert result.summary.metrics.ttft_ms.p90_error < 1e-6
    assert (result.summary.settings["gpus"], result.summary.warnings) == (3, [])
    assert "--gpus 3" in result.command
    served(log, gpus=3, router="random")
    assert kvreplay.compare(log, **DEPLOYMENT | {"gpus": 3}).summary.metrics.ttft_ms.p90_error > 0.1


def test_more_recorded_replicas_than_the_gpus_hold_are_refused(log):
    served(log, keep=ALL, gpus=3, router="round-robin")
    with pytest.raises(kvreplay.UsageError, match=r"names 3 replicas \(0, 1, 2\).* has 2"):
        kvreplay.compare(log, **DEPLOYMENT | {"gpus": 2})


def test_a_request_with_no_recorded_replica_is_routed(log):
    rows = [row | {"ttft_ms": 50, "replica": "ab"[n % 2]} for n, row in enumerate(requests(9))]
    rows[4]["replica"] = None
    summary = kvreplay.compare(write(log, rows), **DEPLOYMENT | {"gpus": 2}).summary
    assert summary.recorded_replicas == ["a", "b"]
    assert summary.warnings == ["--router places the 1 request with no recorded replica"]


@pytest.mark.parametrize(
    ("factors", "part"),
    [({"front_end_s": 4}, "prefill"), ({"weight_read_scale": 1.25}, "decode")],
)
def test_a_slow_part_is_named(log, tmp_path, factors, part):
    served(log, cost=profile_with(tmp_path / "p.json", **factors))
    assert off(kvreplay.compare(log, **DEPLOYMENT)) == [part]


def test_lost_hits_are_not_taken_for_a_slow_prefill(log):
    result = kvreplay.compare(served(log, requests(rate=1), cache="lru:1MB"), **DEPLOYMENT)
    assert off(result) == ["hits"]
    assert result.summary.metrics.ttft_ms.bias < -0.2
    assert result.summary.metrics.cached_tokens.median_error == 1


def test_a_queue_is_not_taken_for_slow_steps(log):
    assert off(kvreplay.compare(served(log, max_seqs=2), **DEPLOYMENT)) == ["queueing"]


def test_figures_are_those_of_the_rows(log, tmp_path):
    served(log, cost=profile_with(tmp_path / "p.json", compute_scale=1.5))
    result = kvreplay.compare(log, **DEPLOYMENT)
    rows = [json.loads(line) for line in log.read_text().splitlines()]
    seen = np.array([(r["e2e_ms"] - r["ttft_ms"]) / (r["output_length"] - 1) for r in rows])
    run = kvreplay.run(log, layout="colocated", **DEPLOYMENT)
    predicted = run.latencies["colocated"]["tpot_ms"].to_numpy()
    found = result.summary.metrics.tpot_ms
    assert (found.observed_mean, found.predicted_p90, found.median_error) == pytest.approx(
        (seen.mean(), np.percentile(predicted, 90), np.median(abs(predicted / seen - 1)))
    )
    assert result.requests["observed_tpot_ms"].to_numpy() == pytest.approx(seen)
    for bands in result.to_dict()["by"].values():
        assert sum(band["requests"] for band in bands) == 120
        assert len(bands) > 1
    short = result.summary.by.prompt_tokens[0]
    chosen = seen[[row["input_length"] <= short.most for row in rows]]
    assert short.metrics.tpot_ms.observed_mean == pytest.approx(chosen.mean())


def test_overlaps_equal_those_counted_one_by_one():
    draw = np.random.default_rng(0)
    sent, ttft, rest = (draw.integers(1, top, 60).astype(float) for top in (300, 20, 40))
    ttft[::7] = np.nan
    replica, first, last = draw.integers(-1, 2, 60), sent + ttft, sent + ttft + rest
    service = Service(sent, ttft, rest, ttft + rest, rest, replica)
    for phase, (begin, end) in {"prefill": (sent, first), "decode": (first, last)}.items():
        expected = [
            sum(
                max(0, min(end[i], first[j]) - max(begin[i], sent[j]))
                for j in range(60)
                if j != i and j % 7 and replica[j] == replica[i]
            )
            / (end[i] - begin[i])
            for i in range(60)
        ]
        found = service.others_before_first_token(phase)
        assert found == pytest.approx(expected, abs=1e-3, nan_ok=True)
    others = [sum(sent[j] <= sent[i] < last[j] for j in range(60) if j != i) for i in range(60)]
    assert (service.in_flight() - 1).tolist() == others


def test_what_was_not_observed_is_null_and_not_judged(cli, log):
    summary = json.loads(cli("compare", served(log, keep=["e2e_ms"]), *FLAGS, "--json").out)
    assert [name for name, found in summary["metrics"].items() if found] == ["e2e_ms"]
    assert {check["is_off"] for check in summary["parts"]} == {None}


def test_hits_are_not_predicted_for_a_log_without_prompts(log):
    row = {"input_length": 99, "output_length": 5, "ttft_ms": 30, "cached_tokens": 64}
    summary = kvreplay.compare(write(log, [row | {"timestamp": 0}]), **DEPLOYMENT).summary
    assert summary.metrics.cached_tokens is None
    assert "every prompt is simulated as a miss" in " ".join(summary.warnings)


@pytest.mark.parametrize(
    ("keep", "flags", "status", "message"),
    [
        (["queue_ms"], [], 1, "log.jsonl: no request has an observed ttft_ms"),
        (ALL, ["--speedup", 2], 2, "--speedup makes traffic that the log did not observe"),
        (ALL, ["--gpus", 4, "--layout", "pd"], 2, "give the one that served the log"),
    ],
)
def test_what_cannot_be_compared_is_refused(cli, log, keep, flags, status, message):
    outcome = cli("compare", served(log, keep=keep), *flags)
    assert (outcome.status, message in outcome.err) == (status, True)


def test_times_are_never_compared_with_a_default_deployment(log):
    with pytest.raises(
        kvreplay.UsageError, match=r"what served it: give --model and --gpu and --gpus$"
    ):
        kvreplay.compare(served(log, keep=["ttft_ms"]))
    with pytest.raises(kvreplay.UsageError, match=r"what served it: give --gpus$"):
        kvreplay.compare(served(log), model="qwen3-8b", gpu="h100")


def test_on_unknown_hardware_only_the_hits_are_compared(cli, log, tmp_path):
    summary = kvreplay.compare(served(log), gpus=1).summary
    assert list(summary.metrics.known()) == ["cached_tokens"]
    assert summary.metrics.cached_tokens.median_error == 0
    assert [each.code for each in summary.notices] == ["deployment_assumed"]
    assert cli("compare", log, "--out", tmp_path / "out").status == 0


def test_the_report_is_in_the_terminal_on_a_page_and_in_a_notebook(cli, log, tmp_path):
    out = tmp_path / "out"
    outcome = cli("compare", served(log, max_seqs=2), *FLAGS, "--out", out)
    page = (out / "report.html").read_text()
    for text in (outcome.out, page, kvreplay.compare(log, **DEPLOYMENT)._repr_html_()):
        assert "The simulation is off in queueing." in text
    assert outcome.out.count("The error of each mean, by hit share.") == 1
    assert page.count("<svg") >= 8
    (out / "report.html").unlink()
    assert cli("report", out).status == 0
    assert (out / "report.html").read_text() == page


def test_dynamos_cached_tokens_are_predicted(shared):
    trace = shared / "traces" / "dynamo" / "pi_request_trace.jsonl.gz"
    found = kvreplay.compare(trace, reuse_replies=True).summary.metrics.cached_tokens
    assert found.observed_mean * found.requests == pytest.approx(50_256)
    assert found.predicted_mean == pytest.approx(found.observed_mean, rel=0.05)


def rewritten(log, change):
    return write(log, [change(json.loads(line)) for line in log.read_text().splitlines()])


def without(*names):
    return lambda row: {name: value for name, value in row.items() if name not in names}


def test_an_unknown_count_of_cached_tokens_stays_unknown(log):
    whole = kvreplay.compare(served(log, ttl="1s"), **DEPLOYMENT).requests["observed_cached_tokens"]
    rewritten(log, lambda row: row | {"cached_tokens": row["cached_tokens"] or None})
    hits = kvreplay.compare(log, **DEPLOYMENT).summary.metrics.cached_tokens
    known = whole.filter(whole > 0)
    assert 0 < hits.requests == len(known) < len(whole)
    assert hits.observed_mean == pytest.approx(known.mean())


def test_a_few_hits_without_block_ids_are_simulated_as_observed(log):
    hits = [0, 0, 0, 512, 0, 0, 0, 0, 1024, 0]
    row = {"input_length": 2000, "output_length": 9, "ttft_ms": 90, "e2e_ms": 200}
    rows = [row | {"timestamp": 1000 * n, "cached_tokens": hit} for n, hit in enumerate(hits)]
    log.write_text("\n".join(map(json.dumps, rows)))
    assert kvreplay.compare(log, **DEPLOYMENT).requests["predicted_cached_tokens"].to_list() == hits


def test_a_log_without_block_ids_is_given_the_hits_that_it_observed(log):
    rewritten(served(log), without("hash_ids", "block_size"))
    result = kvreplay.compare(log, **DEPLOYMENT)
    assert (off(result), "sharing_assumed" in [n.code for n in result.summary.notices]) == (
        [],
        True,
    )


def test_made_up_arrivals_are_not_taken_as_observed(log):
    rewritten(served(log, concurrency=8), without("timestamp"))
    summary = kvreplay.compare(log, concurrency=8, **DEPLOYMENT).summary
    assert summary.by.in_flight[-1].most == 8
    assert summary.metrics.ttft_ms.p90_error < 1e-6
    assert "made up" in " ".join(kvreplay.compare(log, rate=2, **DEPLOYMENT).summary.warnings)


def test_a_saturated_log_does_not_blame_the_prefill(log):
    result = kvreplay.compare(served(log, requests(rate=8), max_seqs=1), **DEPLOYMENT)
    assert (result.summary.parts[1].is_off, off(result)[-1]) == (None, "queueing")


def test_an_error_that_no_part_explains_leads_the_verdict(log):
    rewritten(served(log, keep=["e2e_ms"]), lambda row: row | {"e2e_ms": 2 * row["e2e_ms"]})
    sentence = kvreplay.compare(log, **DEPLOYMENT).summary.sentence
    assert sentence.startswith("The mean end-to-end time is -50.0% off.")


def test_lengths_that_the_recorder_estimated_are_warned_of(log):
    rewritten(served(log), lambda row: row | {"lengths_estimated": True})
    assert "did not count them" in kvreplay.compare(log, **DEPLOYMENT).summary.warnings[0]

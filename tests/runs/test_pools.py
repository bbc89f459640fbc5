"""Pools that differ from each other, and what `run`, `plan` and `validate` must agree on."""

import json

import pytest

import kvreplay
from kvreplay.cost.cost import Cost
from kvreplay.cost.deployment import deploy
from kvreplay.cost.options import HardwareOptions
from kvreplay.fit.calibration.measurement import Measurement
from kvreplay.fit.calibration.validate import validate
from planning.small_traces import write_rows

LLAMA = {"model": "llama-3.1-8b", "gpu": "h100"}
MOE = {"model": "qwen3-30b-a3b", "gpu": "h100", "layout": "1p1d", "gpus": 16}
KV_BYTES = 131_072  # a token of Llama-3.1-8B


@pytest.fixture
def lone(tmp_path):
    """Requests without ids, a minute apart, so that each has the cluster to itself."""

    def write(*lengths):
        rows = [
            {"timestamp": 60_000 * n, "input_length": prompt, "output_length": output}
            for n, (prompt, output) in enumerate(lengths)
        ]
        return write_rows(tmp_path / "lone.jsonl", rows)

    return write


def only_row(trace, **options):
    [frame] = kvreplay.run(trace, **options).latencies.values()
    return frame.row(0, named=True)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize("split", [False, True])
def test_run_simulates_what_validate_scores(engine, split, lone):
    pd = {"mode": "disagg", "prefill_workers": 1, "prefill_tp": 2} if split else {}
    row = Measurement(
        **LLAMA, engine=engine, concurrency=1, isl=256, osl=32, ttft_mean_ms=1, tpot_mean_ms=1, **pd
    )
    scored = {point.metric: point.predicted for point in validate([row]).points}
    pools = {"layout": "1p1d", "prefill_tp": 2, "gpus": 3} if split else {"layout": "colocated"}
    ran = only_row(lone((256, 32)), **LLAMA, **pools, tp=1, scheduler=engine)
    assert scored == pytest.approx({"ttft_mean_ms": ran["ttft_ms"], "tpot_mean_ms": ran["tpot_ms"]})


def test_only_vllm_runs_a_small_prefill_in_a_cuda_graph(lone):
    options = LLAMA | {"layout": "colocated"}
    vllm, sglang = (only_row(lone((256, 2)), **options, scheduler=s) for s in ("vllm", "sglang"))
    assert sglang["prefill_ms"] > 2 * vllm["prefill_ms"]


@pytest.mark.parametrize(
    ("options", "prefill_tp", "decode_tp"), [(LLAMA, 1, 4), (LLAMA, 4, 1), (MOE | {"ep": 2}, 4, 8)]
)
def test_each_pool_runs_as_a_colocated_replica_of_its_own_tp(options, prefill_tp, decode_tp, lone):
    trace, options = lone((30_000, 50)), options | {"layout": "colocated"}
    prefill, decode = (only_row(trace, **options, tp=tp) for tp in (prefill_tp, decode_tp))
    split = only_row(
        trace, **options | {"layout": "1p1d"}, prefill_tp=prefill_tp, decode_tp=decode_tp
    )
    assert split["prefill_ms"] == prefill["prefill_ms"] != decode["prefill_ms"]
    assert split["tpot_ms"] == decode["tpot_ms"] != prefill["tpot_ms"]


@pytest.mark.parametrize("prefill_tp", [1, 4])
def test_each_gpu_has_a_link_of_its_own_and_the_narrower_end_binds(prefill_tp, lone):
    split = {"layout": "1p1d", "prefill_tp": prefill_tp, "decode_tp": 2, "link": "10GB/s"}
    sent_ms = only_row(lone((8000, 2)), **LLAMA, **split)["transfer_ms"]
    assert sent_ms == pytest.approx(1000 * 8000 * KV_BYTES / (10e9 * min(prefill_tp, 2)))


def test_an_overlapped_transfer_leaves_one_layers_share(lone):
    split = {"layout": "1p1d", "link": "100GB/s", "overlap_transfer": True}
    sent_ms = only_row(lone((8000, 2)), **LLAMA, **split)["transfer_ms"]
    assert sent_ms == pytest.approx(1000 * 8000 * KV_BYTES / 100e9 / 32)


@pytest.mark.parametrize(
    ("pools", "expected"),
    [
        (
            {"decode_tp": 8},
            [
                "the decode pool has TP 8 and EP 4: --decode-tp leaves --ep as it is, so "
                "each expert spans 2 GPUs"
            ],
        ),
        (
            {"prefill_tp": 2},
            ["the prefill pool has TP 2 and EP 2: --ep 4 does not divide --prefill-tp"],
        ),
        ({"decode_tp": 4}, []),
        ({"decode_tp": 8, "layout": "colocated"}, []),
    ],
)
def test_a_pool_whose_ep_is_not_its_tp_says_so(pools, expected, lone):
    warnings = kvreplay.run(lone((500, 5)), **MOE | pools, ep=4).summary.warnings
    assert [warning for warning in warnings if " EP " in warning] == expected


def test_a_plan_gives_each_pool_the_ep_that_run_does(lone):
    trace, pools = lone((3000, 20)), {"ep": 4, "prefill_tp": 2, "decode_tp": 8}
    plan = kvreplay.plan(trace, **MOE | pools | {"layout": "pd"}, workers=1).summary
    [planned] = kvreplay.run(trace, **plan.winner.options).summary.serving
    [ran] = kvreplay.run(trace, **MOE | pools).summary.serving
    assert plan.winner.serving.e2e_ms == planned.e2e_ms == ran.e2e_ms
    assert "TP 2, EP 2 + TP 8, EP 4" in plan.winner.name


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (kvreplay.run, {"layout": "1p1d", "tp": 2, "decode_tp": 4}),
        (kvreplay.run, {"tp": 1, "prefill_tp": 2, "decode_tp": 2}),  # beside colocated
        (kvreplay.plan, {"layout": "pd", "tp": 2, "decode_tp": 4}),
        (kvreplay.plan, {"prefill_tp": 2, "decode_tp": 2}),
    ],
)
def test_one_kv_pool_for_two_tps_is_refused_before_the_trace_is_read(function, options):
    with pytest.raises(kvreplay.UsageError, match="--kv-pool is the pool at one TP"):
        function("absent.jsonl", **LLAMA, kv_pool="100ktok", **options)


def test_one_kv_pool_serves_pools_of_one_tp(lone):
    pools = {"prefill_tp": 2, "decode_tp": 2, "kv_pool": "160ktok"}
    [ran] = kvreplay.run(lone((500, 5)), **LLAMA, **pools, layout="1p1d").summary.serving
    plan = kvreplay.plan(lone((500, 5)), **LLAMA, **pools, layout="pd", workers=1).summary
    assert [pool.stores[0].capacity_blocks for pool in ran.pools] == [10_000, 10_000]
    assert plan.winner.serving.pools == ran.pools


def test_validate_skips_a_row_with_one_kv_pool_for_two_tps():
    pd = {"mode": "disagg", "prefill_workers": 1, "prefill_tp": 2, "kv_capacity_tokens": 90_000}
    row = Measurement(**LLAMA, **pd, concurrency=1, isl=256, osl=32, ttft_mean_ms=1)
    [(_, reason)] = validate([row]).skipped
    assert "kv_capacity_tokens is the pool at one TP" in reason


def test_idle_misses_are_those_of_the_pools_that_were_simulated(demo):
    options = {
        "prefill_tp": 4,
        "decode_tp": 4,
        "slo_ttft": "500ms",
        "slo_tpot": "8ms",
        "speedup": 0.2,
    }
    split = kvreplay.run(demo, layout="1p1d", **options).summary
    alike = kvreplay.run(demo, layout="colocated", tp=4, **options).summary
    both = kvreplay.run(demo, layout=["colocated", "1p1d"], **options).summary
    assert 0 < split.verdict.idle_slo_misses <= 1 - split.serving[0].slo_attainment
    assert (
        split.verdict.idle_slo_misses
        == alike.verdict.idle_slo_misses
        == both.verdict.idle_slo_misses
    )


@pytest.mark.parametrize(
    ("layout", "pools", "missing"),
    [
        ("1p1d", {"prefill_tp": 1, "decode_tp": 4}, 0.5),  # the long prompt
        ("1p1d", {"prefill_tp": 4, "decode_tp": 1}, 0.5),  # the reply
        ("1p1d-conditional", {"prefill_tp": 1, "decode_tp": 4}, 0.5),  # which is not local
        ("1p1d-conditional", {"prefill_tp": 1, "decode_tp": 4, "conditional_tokens": 20_000}, 0),
    ],
)
def test_an_idle_prefill_is_the_prefill_pools_and_a_decode_the_decode_pools(
    layout, pools, missing, lone
):
    slo = {"slo_ttft": "600ms", "slo_tpot": "5ms"}
    result = kvreplay.run(lone((20_000, 1), (100, 50)), **LLAMA, **pools, **slo, layout=layout)
    assert result.summary.verdict.idle_slo_misses == missing


@pytest.mark.parametrize("lengths", [(19_000, 3000), (25_000, 10)], ids=["the reply", "the prompt"])
def test_a_plan_does_not_advise_more_gpus_for_what_fits_at_no_size(lengths, lone):
    plan = kvreplay.plan(
        lone(*[lengths] * 3), tp=1, kv_pool="20ktok", gpus=4, slo_ttft="60s", workers=1
    ).summary
    assert "--gpus" not in plan.sentence
    assert "100.0% of requests exceed the model's context or the KV pool" in plan.sentence
    assert "fit at no size: raise --kv-pool" in plan.sentence
    assert plan.search.pruned == plan.search.deployments


def test_an_attainment_reads_the_same_everywhere(lone, cli, tmp_path):
    trace = lone(*[(100, 2)] * 3999, (100_000, 2))
    outcome = cli("run", trace, "--layout", "colocated", "--out", tmp_path / "out")
    assert (
        json.loads((tmp_path / "out" / "summary.json").read_text())["serving"][0]["slo_attainment"]
        == 0.99975
    )
    page = (tmp_path / "out" / "report.html").read_text()
    for text in (outcome.out, page):
        assert "99.98% of requests meet the SLO" in text
        assert text.count("99.98%") >= 2
        assert "99.9%" not in text


WIDE = {"model": "deepseek-v3", "gpu": "gb200", "tp": 8, "ep": 8, "attention_dp": True, "gpus": 8}


def test_a_long_prompt_runs_in_chunks_of_one_ranks_budget(tmp_path):
    (tmp_path / "t.csv").write_text("timestamp,input_length,output_length\n0,120000,2\n")
    result = kvreplay.run(tmp_path / "t.csv", **WIDE, max_num_batched_tokens=16384)
    chunks = Cost(deploy(HardwareOptions.take(WIDE))).operators
    sizes = [(min(16384, 120_000 - cached), cached) for cached in range(0, 120_000, 16384)]
    chunks_ms = 1000 * sum(each.seconds for size in sizes for each in chunks(*size))
    assert result.latencies["colocated"]["prefill_ms"][0] == pytest.approx(chunks_ms, rel=0.001)


def test_ranks_that_are_evenly_loaded_decode_as_the_roofline_says(tmp_path):
    (tmp_path / "t.csv").write_text("timestamp,input_length,output_length\n" + "0,1000,2\n" * 24)
    result = kvreplay.run(tmp_path / "t.csv", **WIDE)
    step = Cost(deploy(HardwareOptions.take(WIDE))).operators(1, 1000, 24)
    step_ms = 1000 * sum(each.seconds for each in step)
    assert result.latencies["colocated"]["tpot_ms"].to_list() == pytest.approx([step_ms] * 24)

import json
import os
import pickle
import subprocess
import sys

import polars as pl
import pytest

import kvreplay
from kvreplay.version import is_compiled


def table(*rows):
    """From (ms, prompt tokens, output tokens) and, if given, 512-token block ids."""
    names = ["timestamp", "input_length", "output_length", "hash_ids"][: len(rows[0])]
    return pl.DataFrame(list(rows), schema=names, orient="row")


def test_the_first_screen_is_short_and_answers_in_order(cli, demo_path):
    status, out, _ = cli("run", demo_path, "--cache", "lru:64GB")
    lines, prose = out.splitlines(), " ".join(out.split())
    assert (status, len(lines) <= 30, max(map(len, lines)) <= 100) == (0, True, True)
    asked = [line for line in lines if line.endswith("?")]
    assert asked == ["What does the cache save?", "Compute or memory?", "Colocated or split?"]
    assert "The ceiling, with a cache that never evicts" in prose
    assert "5p3d is 5 replicas for reading prompts (prefill) and 3 for generating" in prose
    assert "1p7d" not in out


def test_the_details_have_every_part(cli, demo_path):
    out = cli("run", demo_path, "--cache", "lru:64GB", "--details").out
    for part in ("lru:64GB", "1,271", "ceiling", "colocated", "1p7d", "7p1d", "HBM", "host"):
        assert part in out


def test_json_has_the_promised_keys(cli, demo_path):
    summary = json.loads(cli("run", demo_path, "--json", "--cache", "LRU:64GB").out)
    hits = {"hit_blocks", "hit_tokens", "hit_rate", "memory_bound_prefills"}
    assert {"schema_version", "version", "settings", "warnings"} <= summary.keys()
    trace = {"format", "requests", "skipped", "block_size", "duration_s", "input_tokens"}
    assert trace | {"output_tokens"} <= summary["trace"].keys()
    assert hits <= summary["ceiling"].keys()
    assert hits | {"spec", "capacity_blocks"} <= summary["caches"][0].keys()
    for phase in ("prefill", "decode"):
        assert summary["roofline"][phase].keys() == {"compute_bound", "memory_bound"}
    layout = summary["serving"][0]
    assert {"layout", "gpus", "router", "completed", "rejected", "overloaded"} <= layout.keys()
    assert {"hit_rate", "slo_attainment", "goodput_rps", "memory_bound_prefills"} <= layout.keys()
    for latency in ("ttft_ms", "tpot_ms", "e2e_ms"):
        assert layout[latency].keys() == {"mean", "p50", "p90", "p99"}
    assert summary == kvreplay.run(demo_path, cache="LRU:64GB").to_dict()


def test_the_resolved_settings_give_the_same_run(demo_path):
    first = kvreplay.run(demo_path, gpus=4, tier="ssd:1TB:7GB/s", ttl="5min").to_dict()
    again = kvreplay.run(demo_path, **first["settings"]).to_dict()
    for key in ("settings", "caches", "serving"):
        assert again[key] == first[key]


def test_the_frames_agree_with_the_summary(demo):
    result = kvreplay.run(demo, layout=["colocated", "2p6d"], warmup=0.25, speedup=4)
    summary, requests = result.to_dict(), result.requests.filter(~pl.col("warmup"))
    assert len(requests) == summary["trace"]["measured_requests"]
    assert requests["cached_tokens"].sum() == summary["caches"][0]["hit_tokens"]
    for phase in ("prefill", "decode"):
        bound = (requests[f"{phase}_bound"] == "memory").sum()
        assert bound == summary["roofline"][phase]["memory_bound"]
    for layout in summary["serving"]:
        joined = requests.join(result.latencies[layout["layout"]], on="request")
        assert joined["hit_tokens"].sum() == layout["hit_tokens"]
        met = (pl.col("ttft_ms") <= 2000) & (pl.col("tpot_ms").fill_null(0) <= 50)
        assert joined.select(met.mean()).item() == pytest.approx(layout["slo_attainment"])
        for latency in ("ttft_ms", "tpot_ms", "e2e_ms"):
            assert joined[latency].quantile(0.9, "linear") == pytest.approx(layout[latency]["p90"])


@pytest.mark.parametrize("model", ["qwen3-coder-30b-a3b", "gpt-oss-20b", "qwen3.5-35b-a3b"])
@pytest.mark.parametrize("cost", ["calibrated", "roofline"])
def test_a_lone_request_takes_what_the_cost_model_says(model, cost):
    # Under the engine's rule, a chunk with states would end on one of its blocks.
    options = {"layout": "colocated", "model": model, "cost": cost, "hit_rule": "prefix"}
    result = kvreplay.run(table((0, 20_000, 300)), **options)
    alone, served = (
        result.requests.row(0, named=True),
        result.latencies["colocated"].row(0, named=True),
    )
    front_end_ms = result.summary.serving[0].latency_shares.front_end * served["e2e_ms"]
    assert served["ttft_ms"] - front_end_ms == pytest.approx(1000 * alone["prefill_s"], rel=1e-9)
    # The clock rounds the time for a token of context to a picosecond.
    decode_ms = served["e2e_ms"] - served["ttft_ms"]
    assert decode_ms == pytest.approx(1000 * alone["decode_s"], rel=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"router": "round-robin", "cache": "lru:4GB"},
        {"speedup": 30, "warmup": 0.4, "kv_pool": "3GB", "tier": "ssd:20GB:1GB/s:shared"},
        {"partial_blocks": True, "layout": ["conditional"], "ttl": "10s", "gpus": 3},
    ],
)
def test_the_parts_add_up(demo, options):
    summary = kvreplay.run(demo, **options).to_dict()
    for layout in summary["serving"]:
        lost = layout["lost_tokens"]
        assert layout["hit_tokens"] + sum(lost.values()) == summary["ceiling"]["hit_tokens"]
        assert min(lost["routing"], lost["capacity"], lost["rejected"]) >= 0
        assert sum(layout["hit_tokens_by_tier"].values()) == layout["hit_tokens"]
        assert sum(layout["latency_shares"].values()) == pytest.approx(1)
        assert layout["completed"] + layout["rejected"] == summary["trace"]["measured_requests"]


def test_a_size_past_hbm_is_host_memory_and_infinite_loses_nothing_to_capacity(demo):
    def layout(cache):
        return kvreplay.run(demo, cache=cache, kv_pool="8GB", gpus=1, layout="colocated").to_dict()

    spilled, endless = layout("lru:20GB"), layout("infinite")["serving"][0]
    stores = spilled["serving"][0]["pools"][0]["stores"]
    assert [store["name"] for store in stores] == ["hbm", "host"]
    assert stores[1]["capacity_blocks"] == spilled["caches"][0]["capacity_blocks"]
    assert spilled["serving"][0]["hit_tokens_by_tier"]["host"] > 0
    assert endless["lost_tokens"]["capacity"] == 0
    assert endless["latency_shares"]["transfer"] == 0


def test_prefill_and_decode_can_have_their_own_tp(demo):
    layouts = kvreplay.run(demo, layout="pd", prefill_tp=2, cache="lru:64GB").summary.serving
    assert [layout.layout for layout in layouts] == ["1p6d", "2p4d", "3p2d"]
    assert [(pool.tp, pool.gpus) for pool in layouts[0].pools] == [(2, 2), (1, 6)]


def test_a_trace_without_ids_has_no_hit_rate():
    summary = kvreplay.run(table((0, 100, 5), (10, 100, 1)), layout="colocated").to_dict()
    rates = [
        part["hit_rate"] for part in (summary["ceiling"], *summary["caches"], *summary["serving"])
    ]
    assert rates == [None] * 3
    assert summary["serving"][0]["completed"] == 2


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({"gpus": 1}, "PD is skipped: it needs two replicas, which is --gpus 2"),
        ({"layout": "1p1d"}, "of the 8 GPUs, 1p1d uses 2"),
        ({"layout": "colocated", "concurrency": 1, "gpus": 16}, "raise --concurrency"),
        ({"layout": "colocated", "gpus": 1, "speedup": 20}, "overloaded: colocated"),
        ({"layout": "colocated", "model": "llama-2-7b"}, "exceed the model's context of 4,096"),
        ({"layout": "colocated", "kv_pool": "1GB"}, "can never fit a replica's KV pool"),
        ({"layout": "none", "cache": "lru:1MB"}, "holds no whole block"),
        ({"layout": "none", "tier": "host:1TB"}, "no effect from --tier"),
        ({"layout": "colocated", "prefill_tp": 2}, "no effect from --prefill-tp"),
        ({"layout": "2p6d", "conditional_tokens": 9}, "no effect from --conditional-tokens"),
        ({"layout": "4p4d", "link": "0.1GB/s"}, "check --link"),
        ({"gpus": 1, "kv_pool": "6GB", "tier": "nas:1TB:1MB/s"}, "slower than recomputing"),
    ],
)
def test_what_makes_the_figures_doubtful_is_warned_of(demo, options, warning):
    assert warning in " ".join(kvreplay.run(demo, **options).summary.warnings)


def test_a_layout_that_rejects_everything_has_no_figures_and_no_verdict(cli, tmp_path):
    table((0, 5000, 5)).write_ndjson(path := tmp_path / "long.jsonl")
    summary = kvreplay.run(path, model="llama-2-7b").to_dict()
    assert summary["verdict"]["layout"] is None
    assert summary["serving"][0]["ttft_ms"]["p50"] is None
    assert cli("run", path, "--model", "llama-2-7b", "--details").status == 0


@pytest.mark.parametrize(
    "options", [{}, {"warmup": 0.5}, {"queue": "shortest-job"}, {"speedup": 1, "link": "0.1GB/s"}]
)
def test_overload_is_seen_however_it_comes_about(demo, options):
    layout = kvreplay.run(demo, **{"layout": "1p7d", "speedup": 6} | options).summary.serving[0]
    assert layout.overloaded


def test_a_closed_loop_is_never_overloaded(demo):
    assert not kvreplay.run(demo, gpus=1, concurrency=500).summary.serving[0].overloaded


def test_bits_are_an_eighth_of_bytes(demo):
    runs = [kvreplay.run(demo, layout="2p6d", link=x) for x in ("10Gbps", "10gbit/s", "1.25GB/s")]
    assert runs[0].summary.serving == runs[1].summary.serving == runs[2].summary.serving


def test_rejected_requests_miss_even_when_idle(demo):
    summary = kvreplay.run(demo, kv_pool="1GB", layout="colocated").summary
    assert summary.verdict.idle_slo_misses >= summary.serving[0].rejected / len(demo) > 0


def test_the_report_names_what_was_changed_and_stays_short(cli, demo_path):
    # SGLang keeps 512 + 128 + 1.5 × 8,192 + 2 × 256 + 8 × 58 = 13,904 MiB of an H20's 97,871.
    out = cli("run", demo_path, "--gpus", "16", "--ttl", "10s", "--scheduler", "sglang").out
    assert "with --engine sglang --gpu-memory-utilization 0.858 --ttl 10s " in " ".join(out.split())
    assert len(out.splitlines()) <= 30


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_standard_output_is_an_error_not_a_traceback(demo_path):
    command = [sys.executable, "-m", "kvreplay", "run", demo_path, "--layout", "none"]
    with open("/dev/full", "w") as full:
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (1, "error: [Errno 28] No space left on device\n")


def test_the_verdict_quotes_the_error_on_like_traffic(demo):
    def quoted(trace, layout):
        return kvreplay.run(trace, layout=layout).summary.verdict.accuracy

    unshared = table((0, 600, 5, [1, 2]), (900, 600, 5, [3, 4]))
    assert "with prefix reuse" in quoted(demo, "colocated")
    assert "without prefix reuse" in quoted(unshared, "colocated")
    assert "PD" not in quoted(demo, "colocated") + quoted(unshared, "colocated")
    assert "under PD" in quoted(unshared, "4p4d")


def test_a_lead_within_the_error_is_too_close_to_call(demo):
    # On idle replicas, PD adds only a hand-over to a long decode.
    idle = table(*((60_000 * n, 600, 500) for n in range(8)))
    close = kvreplay.run(idle, layout=["colocated", "4p4d"]).summary.verdict
    assert (close.layout, close.too_close) == ("colocated", True)
    assert close.sentence.startswith("Either will do, so take colocated, the simpler")
    # With one token a request, the hand-over more than doubles the whole time.
    short = table(*((60_000 * n, 16, 1) for n in range(8)))
    for trace, rival, load in ((short, "4p4d", {"concurrency": 1}), (demo, "1p7d", {"speedup": 4})):
        clear = kvreplay.run(trace, layout=["colocated", rival], **load).summary.verdict
        assert (clear.too_close, clear.sentence.startswith("colocated is better")) == (False, True)


def test_a_receive_interval_without_sglang_is_warned_of(demo):
    def run(engine, steps):
        return kvreplay.run(demo, layout="colocated", engine=engine, scheduler_recv_interval=steps)

    assert "no effect from --scheduler-recv-interval" in " ".join(run("vllm", 30).summary.warnings)
    often, seldom = (run("sglang", steps).summary.serving[0].ttft_ms.p50 for steps in (1, 30))
    assert seldom > often


def test_the_verdict_blames_only_a_limit_that_the_rival_passes(demo):
    def sentence(**slo):
        return kvreplay.run(demo, layout=["colocated", "7p1d"], **slo).summary.verdict.sentence

    assert "whose TPOT" in sentence(slo_tpot="12ms", slo_ttft="1min")
    assert "whose TPOT" not in sentence(slo_tpot="1s", slo_ttft="500ms")


def test_the_layout_that_keeps_up_is_better(demo):
    summary = kvreplay.run(demo, layout=["1p7d", "colocated"], speedup=4).summary
    assert summary.verdict.sentence.startswith("colocated is better: 1p7d is overloaded")


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--cache lur", 2, "Did you mean 'lru'?"),
        ("--cache lru:64", 2, "expected a size"),
        ("--cache infinite:1GB", 2, "takes no size"),
        ("--cache optimal", 2, "replay only"),
        ("--layout 0p8d", 2, "unknown --layout"),
        ("--layout none --layout pd", 2, "cannot go with"),
        ("--warmup 1", 2, "--warmup"),
        ("--speedup nan", 2, "--speedup"),
        ("--link 50", 2, "--link"),
        ("--tier ssd:1TB", 2, "NAME:SIZE:BANDWIDTH"),
        ("--tier a:1TB:1GB/s:shared --tier b:1TB:1GB/s", 2, "put b before a"),
        ("--tier host:1TB --cache lru:1TB", 2, "already spills"),
        ("--scheduler orca", 2, "unknown Scheduler"),
        ("--layout 8p8d", 1, "needs 16 GPUs"),
        ("--layout pd --gpus 1", 1, "needs 2 GPUs"),
        ("--model llama-3.1-70b --tp 1", 1, "--tp 2 would hold them"),
        ("--speedup 0.00001", 1, "clock stops at 100"),
    ],
)
def test_a_bad_option_gets_one_message(cli, demo_path, flags, status, message):
    outcome = cli("run", demo_path, *flags.split())
    assert (outcome.status, outcome.out) == (status, "")
    assert message in outcome.err


def test_a_replay_with_a_size_needs_no_fit(demo):
    summary = kvreplay.run(
        demo, model="llama-3.1-70b", tp=1, layout="none", cache="lru:64GB"
    ).summary
    assert (summary.serving, summary.verdict) == ([], None)


def test_the_library_prints_nothing_and_its_result_pickles(demo, capsys):
    result = kvreplay.run(demo, gpus=1)
    copy = pickle.loads(pickle.dumps(result))
    assert copy.latencies["colocated"].equals(result.latencies["colocated"])
    assert capsys.readouterr() == ("", "")
    with pytest.raises(kvreplay.UsageError, match="Did you mean 'router'"):
        kvreplay.run(demo, routr="random")


BUSY = "--json --speedup 10 --gpus 3 --kv-pool 6GB --cache s3fifo:9GB --cache optimal:2GB"


def run_apart(demo_path, **environment):
    def output(*flags):
        command = [sys.executable, "-m", "kvreplay", *flags]
        return subprocess.check_output(command, env=os.environ | environment)

    return output("--version"), output("run", demo_path, *BUSY.split())


def test_two_runs_give_the_same_bytes(demo_path):
    assert run_apart(demo_path, PYTHONHASHSEED="1") == run_apart(demo_path, PYTHONHASHSEED="2")


@pytest.mark.skipif(not is_compiled(), reason="this build is interpreted")
def test_the_compiled_and_interpreted_builds_agree(root, demo_path):
    compiled, interpreted = run_apart(demo_path), run_apart(demo_path, PYTHONPATH=str(root / "src"))
    assert b"(compiled)" in compiled[0]
    assert b"(interpreted)" in interpreted[0]
    assert compiled[1] == interpreted[1]

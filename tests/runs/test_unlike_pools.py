"""`--prefill-X` and `--decode-X`: each pool's own GPU, parallelism, KV pool and step limits."""

import json
import shlex

import msgspec
import pytest

import kvreplay
from kvreplay.cost.catalogue.lookup import DATA, load_gpu
from planning.small_traces import write_rows

LLAMA = {"model": "llama-3.1-8b", "gpu": "h100"}
MOE = {"model": "qwen3-30b-a3b", "gpu": "h100", "gpus": 16}
WIDE = {"tp": 4, "ep": 4, "attention_dp": True}


@pytest.fixture
def trace(tmp_path):
    """One request."""
    row = {"timestamp": 0, "input_length": 20_000, "output_length": 20}
    return write_rows(tmp_path / "lone.jsonl", [row])


def split(trace, **options):
    return kvreplay.run(trace, **{"layout": "1p1d"} | options)


def pools(trace, *fields, **options):
    [layout] = split(trace, **options).summary.serving
    return [tuple(getattr(pool, field) for field in fields) for pool in layout.pools]


def prefixed(role, options):
    return {f"{role}_{name}": value for name, value in options.items()}


def test_h800_is_an_h100_with_a_slower_link():
    h800, h100 = load_gpu("h800"), load_gpu("h100")
    assert h800.link_bytes_per_s == 200e9
    assert (
        msgspec.structs.replace(h800, name="h100", link_bytes_per_s=450e9, source=h100.source)
        == h100
    )


@pytest.mark.parametrize(
    ("prefill", "decode"),
    [
        ({"gpu": "h200"}, {"gpu": "h20"}),
        ({"tp": 4, "ep": 2}, {"tp": 8, "ep": 8, "attention_dp": True}),
        ({"tp": 2, "max_batch_tokens": 512}, {"gpu": "b200", "ep": 2}),
    ],
)
def test_each_pool_runs_as_a_colocated_replica_with_its_options(prefill, decode, trace):
    def timed(**options):
        [frame] = split(trace, **MOE | options).latencies.values()
        return frame.row(0, named=True)

    first, second = timed(layout="colocated", **prefill), timed(layout="colocated", **decode)
    both = timed(**prefixed("prefill", prefill), **prefixed("decode", decode))
    assert both["prefill_ms"] == first["prefill_ms"] != second["prefill_ms"]
    assert both["tpot_ms"] == second["tpot_ms"] != first["tpot_ms"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"decode_gpu": "h100"}, [("b200", 1, 1), ("h100", 2, 1)]),
        ({"decode_gpu": "h100", "tp": 4}, [("b200", 4, 1), ("h100", 4, 1)]),
        ({"decode_ep": 8}, [("b200", 1, 1), ("b200", 8, 8)]),
        ({"ep": 8, "prefill_ep": 1}, [("b200", 1, 1), ("b200", 8, 8)]),
        ({"tp": 4, "decode_ep": 2}, [("b200", 4, 1), ("b200", 4, 2)]),
    ],
)
def test_a_pools_tp_is_the_given_one_or_else_its_own_default(options, expected, trace):
    cluster = {"model": "qwen3-coder-30b-a3b", "gpu": "b200", "gpus": 16}
    assert pools(trace, "gpu", "tp", "ep", **cluster, **options) == expected


def test_a_pool_turns_attention_dp_off_and_the_command_says_so(trace, cli):
    result = split(trace, **MOE, **WIDE, prefill_attention_dp=False)
    assert [pool.attention_dp for pool in result.summary.serving[0].pools] == [False, True]
    assert "--no-prefill-attention-dp" in result.command
    assert json.loads(cli(*shlex.split(result.command)[1:], "--json").out) == result.to_dict()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [(8192, 1024), (32_768, 4096)]),
        ({"max_num_batched_tokens": 1000, "max_num_seqs": 8}, [(1000, 8), (4000, 32)]),
        ({"max_seqs": 64, "prefill_max_seqs": 2}, [(8192, 2), (32_768, 64)]),
        ({"max_num_seqs": 8, "decode_max_seqs": 12}, [(8192, 8), (32_768, 12)]),
        ({"max_seqs": 8, "decode_max_num_seqs": 12}, [(8192, 8), (32_768, 48)]),
        ({"prefill_gpu": "a100"}, [(2048, 256), (32_768, 4096)]),
    ],
)
def test_each_pool_resolves_its_own_step_limits(options, expected, trace):
    options = MOE | prefixed("decode", WIDE) | options
    assert pools(trace, "max_batch_tokens", "max_seqs", **options) == expected


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize(
    "options",
    [
        {"gpu": "b200", "decode_gpu": "a100"},
        {"decode_ep": 4, "decode_attention_dp": True, "max_num_seqs": 3},
        WIDE | {"decode_tp": 8},
        WIDE | {"prefill_attention_dp": False, "decode_max_num_seqs": 5},
        {"prefill_kv_pool": "50ktok", "prefill_max_batch_tokens": 1024},
    ],
)
def test_the_resolved_settings_repeat_the_pools(options, engine, trace):
    first = split(trace, **MOE | options, engine=engine).summary
    again = kvreplay.run(trace, **first.settings).summary
    assert (again.serving, again.caches) == (first.serving, first.caches)


@pytest.mark.parametrize("own", [{"decode_gpu": "h200"}, {"decode_attention_dp": True}])
def test_one_kv_pool_for_two_kinds_of_replica_is_refused_until_a_pool_has_its_own(own, trace):
    options = MOE | own | {"tp": 2, "kv_pool": "160ktok"}
    with pytest.raises(kvreplay.UsageError, match=r"h100 at TP 2; .*--decode-kv-pool"):
        split("absent.jsonl", **options)
    for size, blocks in (("160ktok", 10_000), ("320ktok", 20_000)):
        found = pools(trace, "stores", **options, decode_kv_pool=size)
        assert [stores[0].capacity_blocks for (stores,) in found] == [10_000, blocks]


def test_the_clusters_gpu_by_another_spelling_is_the_same_kind_of_replica(trace):
    assert pools(trace, "gpu", **LLAMA, decode_gpu="H100", kv_pool="50ktok") == [("h100",)] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp": 2, "decode_ep": 4}, "decode pool: --decode-ep 4 does not divide --decode-tp 2"),
        ({"prefill_gpu": "h2000"}, "prefill pool: unknown GPU 'h2000'"),
        ({"prefill_kv_pool": "much"}, "--prefill-kv-pool: expected a size"),
        ({"decode_max_seqs": 1, "decode_max_num_seqs": 1}, "--decode-max-num-seqs and --decode-"),
        ({"tp": 1, "decode_gpu": "rtx4090"}, "decode pool: the bf16 .* --decode-tp 4 would hold"),
        ({"model": "llama-3.1-8b", "decode_ep": 2}, "--decode-ep is for models with experts"),
    ],
)
def test_a_pool_that_cannot_run_is_named_before_the_trace_is_read(options, message):
    with pytest.raises(kvreplay.KvreplayError, match=message):
        split("absent.jsonl", **MOE | options)


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_rejection_names_the_pool_that_is_too_small(role, trace):
    warnings = split(trace, **LLAMA, **{f"{role}_kv_pool": "10ktok"}).summary.warnings
    assert any(warning.endswith(f"KV pool (raise --{role}-kv-pool)") for warning in warnings)


def test_under_pd_alone_each_phase_is_judged_on_its_own_pool(trace):
    # The weights do not fit on the cluster's own GPU, which nothing runs on.
    options = {"model": "qwen3-32b", "tp": 1, "gpu": "rtx4090", "gpus": 2}
    both = split(trace, **options, prefill_gpu="h200", decode_gpu="h20")
    prefill, decode = (
        kvreplay.run(trace, **options | {"gpu": gpu}, layout="none") for gpu in ("h200", "h20")
    )
    assert both.summary.caches == prefill.summary.caches
    assert both.requests["prefill_s"][0] == prefill.requests["prefill_s"][0]
    assert both.requests["decode_s"][0] == decode.requests["decode_s"][0]
    roofs = [(roof.gpu, round(roof.ridge)) for roof in both.summary.roofline.pools]
    assert roofs == [("h200", 206), ("h20", 37)]
    assert not any("rtx4090" in warning for warning in both.summary.warnings)


def test_layouts_on_different_gpus_say_so(trace):
    summary = kvreplay.run(trace, **LLAMA, gpus=2, decode_gpu="h800").summary
    assert "The GPUs differ: " in summary.verdict.sentence
    assert "1p1d has 1 × h100 and 1 × h800" in summary.verdict.sentence
    assert "colocated has 2 × h100" in summary.verdict.sentence
    assert any(warning.startswith("the GPUs differ") for warning in summary.warnings)
    assert any(w.startswith("the decode pool: no kernel was timed") for w in summary.warnings)
    on_h100, on_h800 = summary.verdict.accuracy.split("On h800: ")
    assert "its model left out" in on_h100
    assert "its GPU left out" in on_h800


def test_only_the_pool_that_is_outside_the_validated_range_is_warned_of(trace):
    warnings = split(trace, **LLAMA, dtype="fp8", prefill_gpu="a100").summary.warnings
    [unpacked] = [warning for warning in warnings if "unpacked" in warning]
    assert unpacked.startswith("the prefill pool: the cost model is outside its validated range")


def test_pool_options_without_a_pd_layout_are_warned_of(trace):
    result = kvreplay.run(trace, layout="colocated", decode_gpu="h100", decode_attention_dp=False)
    expected = "without a PD layout there is no effect from --decode-gpu, --decode-attention-dp"
    assert expected in result.summary.warnings


def test_the_terminal_and_the_page_name_each_pool(trace, cli, tmp_path):
    flags = "--layout 1p1d --prefill-gpu h200 --decode-gpu h100 --decode-ep 4 --decode-attention-dp"
    printed = cli("run", trace, *flags.split(), "--details", "--out", tmp_path / "out").out
    page = (tmp_path / "out" / "report.html").read_text("utf-8")
    for text in (printed, page):
        assert "h200 at TP 1; steps of 8,192 tokens" in text
        assert "h100 at TP 4, EP 4, DP attention; steps of 32,768 tokens" in text
        assert "206 FLOPs a byte for prefill and 295 for decode" in text
        assert "on h20 " not in text
        assert "on h20," not in text
    assert "decode roof, h100" in page


def test_a_plan_keeps_what_a_pool_is_given_and_multiplies_a_ranks_limit():
    trace = [{"timestamp": 0, "input_length": 3000, "output_length": 20}]
    space = {"tp": 2, "ep": 2, "layout": "pd", "gpus": 4, "workers": 1, "max_num_seqs": 16}
    own = {"prefill_attention_dp": False, "decode_attention_dp": True, "prefill_max_seqs": 4}
    winner = kvreplay.plan(trace, **space, **own).summary.winner
    assert [(p.attention_dp, p.max_seqs) for p in winner.serving.pools] == [(False, 4), (True, 32)]
    assert kvreplay.run(trace, **winner.options).summary.serving == [winner.serving]


def test_a_sweep_varies_the_pools_and_follows_their_gpu_files(trace, tmp_path, cli):
    h200 = (DATA / "gpus" / "h200.toml").read_text()
    (tmp_path / "mine.toml").write_text(h200.replace('"h200"', '"mine"'))
    (tmp_path / "s.toml").write_text(
        'traces = ["lone.jsonl"]\n'
        '[options]\nlayout = "1p1d"\ntp = 2\nattention_dp = true\nprefill_attention_dp = false\n'
        '[grid]\ndecode_gpu = ["h100", "mine.toml"]\ndecode_tp = [4]\n'
    )

    def swept():
        return kvreplay.sweep(tmp_path / "s.toml", resume=tmp_path / "out", workers=1)

    table = swept().table
    assert table["pools"].to_list() == [
        f"h20 at TP 2 + {gpu} at TP 4, DP attention" for gpu in ("h100", "mine")
    ]
    columns = ["decode_gpu", "decode_tp", "prefill_pool_gpus", "decode_pool_gpu", "gpus_used"]
    assert table.select(columns).row(1) == ("mine.toml", 4, 2, "mine", 6)
    assert "h20 at TP 2 + mine at TP 4" in cli("sweep", tmp_path / "s.toml", "--workers", 1).out

    (tmp_path / "mine.toml").write_text((DATA / "gpus" / "a100.toml").read_text())
    again = swept()
    assert again.reused == 1
    assert again.table["tpot_mean_ms"][1] > table["tpot_mean_ms"][1]

import pytest

from kvreplay.errors import UsageError
from kvreplay.report.roofline_captions import threshold_reuse
from kvreplay.roofline.model import decode, overview, prefill, step, threshold

SIMPLE = {"model": "qwen3-coder-30b-a3b-ffn6144", "cost": "simple"}


def rows(sheet):
    return sheet.to_frame().to_dicts()


def test_the_simple_cost_gives_the_figures_of_the_closed_form():
    short, long = rows(decode(context="1k,128k", batch=1, **SIMPLE))
    assert (short["flops"], short["bytes"]) == (30_390_878_208, 30_096_850_944)
    assert (long["flops"], long["bytes"]) == (80_329_310_208, 42_581_458_944)
    (row,) = rows(prefill(context="128k", reuse=0.95, **SIMPLE))
    assert (row["flops"], row["bytes"]) == (514_107_585_331_200, 47_613_739_008)
    assert row["intensity_over_decode"] == pytest.approx(row["intensity"] / long["intensity"])


def test_prefill_of_the_default_model():
    cold, warm, whole = rows(prefill(context=32_000, reuse=["0", "99.8%", 1]))
    assert [row["new_tokens"] for row in (cold, warm, whole)] == [32_000, 64, 1]
    assert [row["bound"] for row in (cold, warm, whole)] == ["compute", "memory", "memory"]
    assert cold["flops"] == pytest.approx(5.774e14, rel=0.02)
    assert warm["flops"] == pytest.approx(1.959e12, rel=0.02)


@pytest.mark.parametrize(
    "hardware",
    [
        {},
        {"model": "llama-3.1-8b", "gpu": "h100"},
        {"model": "gpt-oss-120b", "gpu": "h200"},
        {"model": "qwen3-next-80b-a3b"},
        SIMPLE,
    ],
)
def test_the_printed_reuse_is_memory_bound_and_one_token_less_is_not(hardware):
    for row in rows(threshold(context="32k,128k,99991", **hardware)):
        context, cached = row["context"], row["cached_tokens"]
        reuses = [(cached - 0.5) / context, threshold_reuse(cached, context)]
        before, at = rows(prefill(context=context, reuse=reuses, **hardware))
        below = row["memory_bound_below"]
        assert (before["new_tokens"], before["bound"]) == (below, "compute")
        assert (at["new_tokens"], at["bound"]) == (below - 1, "memory")


def test_a_threshold_may_be_always_or_never(cli, tmp_path):
    assert rows(threshold(context=16))[0]["reuse"] == 0
    assert "always" in cli("roofline", "threshold", "--context", 16).out
    slow = tmp_path / "slow.toml"
    slow.write_text(
        'name = "slow"\nbf16_flops_per_s = 1e9\nmemory_bytes_per_s = 1e12\n'
        "memory_bytes = 200_000_000_000\n"
    )
    assert rows(threshold(context=16, gpu=slow))[0]["reuse"] is None
    outcome = cli("roofline", "threshold", "--gpu", slow, "--plot", tmp_path / "a.svg")
    assert "never" in outcome.out
    assert ">never<" in (tmp_path / "a.svg").read_text()


def test_a_steps_operators_add_up_to_the_decode_table():
    hardware = {"model": "deepseek-v3", "gpu": "h200", "batch": 8}
    *operators, total = rows(step(cached="8k", **hardware))
    (whole,) = rows(decode(context="8k", **hardware))
    for name in ("flops", "bytes", "seconds"):
        assert sum(row[name] for row in operators) == pytest.approx(whole[name])
        assert total[name] == pytest.approx(whole[name])
    assert whole["tokens_per_s"] == pytest.approx(8 / total["seconds"])


def test_an_operators_bound_is_at_its_own_peak():
    """The router is BF16 in an FP8 model, so it is compute-bound below the FP8 ridge."""
    sheet = step(model="deepseek-v3", gpu="h200", tp=1, new=300)
    router = next(row for row in rows(sheet) if row["operator"] == "router")
    assert sheet.roof.ridge / 2 < router["intensity"] < sheet.roof.ridge
    assert router["bound"] == "compute"
    bounds = {row["operator"]: row["bound"] for row in rows(step(tp=2))}
    assert (bounds["all-reduce"], bounds["routed experts"]) == ("link", "memory")
    assert "overhead" in bounds.values()


def test_batches_whose_kv_overflows_the_pool_are_marked():
    table = rows(decode(context=999, batch="10,11", kv_pool="10000tok"))
    assert [row["fits"] for row in table] == [True, False]


def test_what_an_engine_would_not_run_is_still_costed_with_a_warning():
    sheet = step(model="llama-3.1-70b", tp=1, new="200k")
    for part in ("could not run", "--max-batch-tokens", "extrapolated"):
        assert any(part in str(warning) for warning in sheet.warnings)
    assert "does not fit" in " ".join(map(str, step(batch=1000).warnings))


def test_the_settings_give_the_same_answer_again():
    for ask in (overview, decode, prefill, threshold, step):
        sheet = ask(model="llama-3.1-70b")
        assert ask(**sheet.settings).to_dict() == sheet.to_dict()


def test_lists_may_repeat_the_flag_or_use_commas():
    assert threshold(context=["4ki, 1.5k", 7, "7"]).settings["context"] == [7, 1500, 4096]


@pytest.mark.parametrize(
    "options",
    [
        *({"context": text} for text in ("32,000", "0", "-4", "1.5", "4q", "", [], "1000m")),
        *({"reuse": text} for text in ("95", "101%", "-0.1", "nan", "1/2")),
        {"batch": 1},
    ],
)
def test_bad_figures_are_refused(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        prefill(**options)

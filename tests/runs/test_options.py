"""vLLM's names for options, and how `--help` lists them all."""

import json
import re

import pytest

import kvreplay
from kvreplay.experiment.resolve import resolve
from kvreplay.words.formatting import flag

VLLM = {"tensor_parallel_size": 2, "max_num_batched_tokens": 1024, "max_num_seqs": 16}
OURS = {"tp": 2, "max_batch_tokens": 1024, "max_seqs": 16}


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (kvreplay.run, {"gpus": 4}),
        (kvreplay.curve, {}),
        (kvreplay.plan, {"gpus": 4, "workers": 1, "attention_dp": False}),
    ],
)
def test_vllms_names_mean_what_ours_do(function, options, demo):
    assert (
        function(demo, **options, **VLLM).to_dict() == function(demo, **options, **OURS).to_dict()
    )


def test_vllms_names_are_flags_and_keys_of_a_sweep(cli, demo_path, tmp_path):
    def ran(options):
        words = [word for name, value in options.items() for word in (flag(name), value)]
        return json.loads(cli("run", demo_path, "--gpus", 2, "--json", *words).out)

    lines = "\n".join(f"{name} = [{value}]" for name, value in VLLM.items())
    (tmp_path / "s.toml").write_text(
        f"traces = ['{demo_path}']\n[options]\ngpus = 2\n[grid]\n{lines}"
    )
    [row] = kvreplay.sweep(tmp_path / "s.toml", workers=1).summary.rows
    assert ran(VLLM) == ran(OURS)
    assert row.e2e_mean_ms == ran(OURS)["serving"][0]["e2e_ms"]["mean"]


def test_under_data_parallel_attention_vllms_limits_are_one_ranks(demo):
    options = {"attention_dp": True, "layout": "colocated"}
    theirs = kvreplay.run(demo, **options, **VLLM)
    ours = kvreplay.run(demo, **options, tp=2, max_batch_tokens=2048, max_seqs=32)
    assert theirs.to_dict() == ours.to_dict()
    assert "--max-num-seqs 16" in theirs.command


def test_a_ranks_limit_is_multiplied_by_each_pools_own_ranks():
    pools = [
        each.deployment for each in resolve(VLLM | {"attention_dp": True, "decode_tp": 4}).pools
    ]
    assert [(each.max_batch_tokens, each.max_seqs) for each in pools[1:]] == [
        (2048, 32),
        (4096, 64),
    ]


@pytest.mark.parametrize(("theirs", "ours"), list(zip(VLLM, OURS, strict=True)))
def test_both_names_of_one_option_are_refused(theirs, ours):
    with pytest.raises(kvreplay.UsageError, match=f"{flag(theirs)} .* {flag(ours)}.*give one"):
        kvreplay.run("absent.jsonl", **{theirs: 2, ours: 4})


@pytest.mark.parametrize("command", ["run", "plan", "curve"])
def test_help_groups_the_options_with_the_common_ones_first(command, cli):
    _, *parts = re.split(r"^(\S.*):\n", cli(command, "--help-all").out, flags=re.M)
    flags = {
        title: re.findall(r"^  (--[\w-]+)", text, re.M)
        for title, text in zip(parts[::2], parts[1::2], strict=True)
    }
    assert list(flags)[:3] == ["Arguments", "Common options", "Output"]
    assert {"--model", "--gpu", "--cache"} <= set(flags["Common options"])
    assert max(map(len, flags.values())) <= 12


def test_help_shows_a_dozen_options_and_counts_the_rest(cli):
    short, full = (cli("run", flag).out for flag in ("--help", "--help-all"))
    shown, everything = (re.findall(r"^  (--[\w-]+)", text, re.M) for text in (short, full))
    assert sorted(shown) == [
        *("--cache", "--gpu", "--gpus", "--growth", "--json", "--layout", "--model", "--out"),
        *("--price", "--router", "--slo-tpot", "--slo-ttft", "--tp"),
    ]
    assert short.endswith(f"{len(everything) - 13} more options: kvreplay run --help-all\n")


def test_an_option_of_a_pool_is_the_clusters_with_its_type_and_limits(cli):
    shown = " ".join(cli("run", "--help-all").out.split()).partition("The decode pool:")[2]
    assert "--decode-kv-pool SIZE --kv-pool of decode replicas." in shown
    with pytest.raises(kvreplay.UsageError, match="--decode-tp: expected a whole number from 1 up"):
        kvreplay.run("absent.jsonl", decode_tp=0)


@pytest.mark.parametrize("pools", [{}, {"decode_tp": 4}])
def test_the_resolved_settings_repeat_a_run_with_limits_for_a_rank(pools, demo):
    options = VLLM | {"max_num_seqs": 2, "attention_dp": True, "layout": "2p1d"}
    first = kvreplay.run(demo, **options, **pools).summary
    assert kvreplay.run(demo, **first.settings).summary.serving == first.serving

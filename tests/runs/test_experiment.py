"""Options are resolved once, into an experiment that needs nothing more from outside."""

import dataclasses
import json
import os
import pickle
import threading
from fractions import Fraction

import msgspec
import pytest

import kvreplay
from kvreplay.cost.catalogue.lookup import load_gpu
from kvreplay.evaluate.run import evaluate
from kvreplay.experiment.resolve import resolve
from planning.small_traces import LLAMA, chat_file


def test_an_experiment_is_frozen_and_holds_parsed_values():
    options = {"link": "80Gbit/s", "ttl": "2min", "window": "1min", "attainment": 0.9}
    experiment = resolve(LLAMA | options | {"layout": "1p1d", "decode_tp": 2})
    assert (experiment.link_bytes_per_s, experiment.ttl_s) == (1e10, 120)
    assert (experiment.target.window_s, experiment.target.allowed_missed) == (60, Fraction(1, 10))
    pools = experiment.pools_of(*experiment.layouts)
    assert [(pool.name, pool.deployment.tp) for pool in pools] == [("prefill", 1), ("decode", 2)]
    with pytest.raises(dataclasses.FrozenInstanceError):
        experiment.ttl_s = 1


def test_a_pickled_experiment_runs_without_the_files_that_it_named(demo, tmp_path, root):
    gpu, profile = tmp_path / "gpu.json", tmp_path / "profile.json"
    gpu.write_bytes(msgspec.json.encode(load_gpu("h100")))
    profile.write_bytes((root / "tests/frozen-8c9b786/profile.json").read_bytes())
    options = LLAMA | {"gpu": gpu, "cost": profile, "gpus": 2}
    expected, sent = kvreplay.run(demo, **options).summary, pickle.dumps(resolve(options))
    gpu.unlink()
    profile.unlink()
    assert evaluate(demo, pickle.loads(sent)).summary == expected


def test_under_pd_alone_the_cache_is_a_prefill_replicas(demo):
    options = {"model": "llama-3.1-70b", "gpu": "h200", "layout": "1p1d"}
    options |= {"prefill_tp": 4, "decode_tp": 4}
    plain = kvreplay.run(demo, **options).summary
    [hbm] = plain.serving[0].pools[0].stores
    assert plain.caches[0].capacity_bytes == hbm.capacity_bytes == pytest.approx(427e9, rel=1e-3)
    with_a_no_op = kvreplay.run(demo, **options, decode_max_seqs=1024).summary
    assert (with_a_no_op.caches, with_a_no_op.roofline) == (plain.caches, plain.roofline)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_plan_reads_a_pipe_once_and_gives_the_files_answer(tmp_path):
    trace, pipe = chat_file(tmp_path), tmp_path / "pipe"
    os.mkfifo(pipe)
    threading.Thread(target=pipe.write_bytes, args=[trace.read_bytes()], daemon=True).start()
    options = LLAMA | {"gpus": 3, "tp": 1, "rate": 20, "slo_ttft": "150ms", "workers": 1}
    piped, filed = (kvreplay.plan(each, **options).summary for each in (pipe, trace))
    assert (piped.sentence, piped.seeds) == (filed.sentence, filed.seeds)
    assert len(set(piped.seeds.slo_attainment)) > 1
    for seed, attainment in enumerate(piped.seeds.slo_attainment):
        [again] = kvreplay.run(trace, **piped.winner.options | {"seed": seed}).summary.serving
        assert again.slo_attainment == attainment


@pytest.mark.parametrize(
    "names", [["t.parquet"], ["t.jsonl"], ["t.parquet", "u.jsonl", "v.parquet"]]
)
def test_a_converted_trace_remembers_that_its_arrivals_were_made_up(names, cli, tmp_path):
    row = {"input_length": 600, "output_length": 5, "ttft_ms": 30, "e2e_ms": 60}
    log = source = tmp_path / "log.jsonl"
    log.write_text("".join(json.dumps(row | {"timestamp": 1000 * n}) + "\n" for n in range(20)))
    for name, flags in zip(names, [["--rate", 2], [], []], strict=False):
        assert cli("convert", source, *flags, "--out", tmp_path / name).status == 0
        source = tmp_path / name
    cli("convert", log, "--out", plain := tmp_path / f"plain-{names[0]}")
    made_up, observed = (
        {each.code for each in kvreplay.compare(path, **LLAMA, gpus=1).summary.notices}
        for path in (source, plain)
    )
    assert made_up - observed == {"load_not_observed"}


def test_the_command_of_a_colocated_plan_has_no_option_of_a_pd_pool(tmp_path):
    plan = kvreplay.plan(chat_file(tmp_path), **LLAMA, gpus=2, decode_max_seqs=4, workers=1).summary
    assert "--decode-max-seqs" not in plan.colocated.command
    assert "--decode-max-seqs 4" in plan.pd.command

import random
from fractions import Fraction

import numpy as np
import pytest

import kvreplay
from kvreplay.config.slo import Slo
from kvreplay.evaluate.stretch import scaled
from kvreplay.experiment.layouts import Layout
from kvreplay.experiment.resolve import Draft
from kvreplay.experiment.scenario import Scenario
from kvreplay.experiment.traffic import Traffic
from kvreplay.search.plan.bounds import Bound
from kvreplay.serving.simulate import simulate
from kvreplay.serving.spec import Watch
from planning.small_traces import LLAMA, chat_file


def prepare(path, layout, **options):
    experiment = Draft.of(LLAMA | options).deployed()
    traffic = Traffic(kvreplay.read_trace(path), experiment.load)
    return traffic, Scenario(experiment, traffic.block_size).spec(layout), experiment.target


def bound_and_run(path, layout, **options):
    traffic, spec, target = prepare(path, layout, **options)
    workload = traffic.workload(target, [spec.router])
    run = simulate(workload, spec, Watch(target.slo))
    return (
        Bound(workload, traffic.tokens(traffic.ceiling), spec, target.slo),
        run,
        traffic.measured,
    )


@pytest.mark.parametrize("seed", range(60))
def test_no_run_beats_the_bound(tmp_path, seed):
    pick = random.Random(seed).choice
    layout = pick([Layout(1), Layout(6), Layout(1, 2), Layout(3, 1), Layout(1, 3, True)])
    model = pick(["llama-3.1-8b", "gpt-oss-20b", "qwen3-30b-a3b", "llama-2-7b"])
    bound, run, measured = bound_and_run(
        chat_file(tmp_path, seed, requests=30, per_s=pick([0.5, 20, 1000])),
        layout,
        model=model,
        attention_dp="llama" not in model and pick([False, True]),
        cost=pick(["calibrated", "roofline", "simple"]),
        tp=pick([1, 2]),
        **pick([{"decode_tp": 1}, {"decode_tp": 4}, {"kv_pool": "6000tok"}]),
        max_batch_tokens=pick([300, 8192]),
        draft_tokens=pick([0, 3]),
        queue=pick(["fcfs", "shortest-job", "longest-prefix"]),
        scheduler=pick(["vllm", "sglang"]),
        tier=pick([[], ["pool:1TB:1TB/s:shared:write-through"]]),
        conditional_tokens=pick([None, 100_000]),
        concurrency=pick([None, None, 3]),
        partial_blocks=pick([False, True]),
        warmup=pick([0, 0.3]),
        slo_ttft=pick([0.03, 0.1, 0.3]),
        slo_tpot=pick([0.002, 0.005, 0.05]),
    )
    assert not run.met_slo[bound.hopeless].any()
    assert bound.least_missed(layout) <= Fraction(
        int((~run.met_slo[measured]).sum()), len(run.met_slo[measured])
    )


def test_on_an_idle_replica_the_ttft_bound_is_close(tmp_path):
    path = chat_file(tmp_path, per_s=0.01, turn_tokens=(1000, 20_000))
    bound, run, _ = bound_and_run(path, Layout(1), slo_ttft="200ms")
    assert 10 < 0.8 * (run.met_slo == 0).sum() <= bound.least_missed(Layout(1)) * len(run.met_slo)


def test_a_burst_needs_more_replicas_than_any_one_prompt(tmp_path):
    bound, _, _ = bound_and_run(chat_file(tmp_path, per_s=1000), Layout(1), slo_ttft="500ms")
    assert bound.least_missed(Layout(1)) > bound.least_missed(Layout(2)) > 0
    assert bound.least_missed(Layout(1, 30)) == bound.least_missed(Layout(1))
    assert bound.least_missed(Layout(1, 30, conditional=True)) == 0


def test_scaling_multiplies_a_lone_requests_ttft_and_tpot(tmp_path):
    path = chat_file(tmp_path, requests=5, per_s=0.001, output_tokens=(5, 9))
    options = {"model": "gpt-oss-20b", "cost": "calibrated", "tp": 2, "attention_dp": True}
    traffic, spec, target = prepare(path, Layout(1), **options)
    plain, slow = (
        simulate(traffic.workload(target, [spec.router]), scaled(spec, factors), Watch(Slo(1, 1)))
        for factors in (1, 3)
    )
    ttft = [run.first_token - run.arrival for run in (plain, slow)]
    decode = [run.finish - run.first_token for run in (plain, slow)]
    np.testing.assert_allclose(ttft[1], 3 * ttft[0], rtol=1e-4)
    np.testing.assert_allclose(decode[1], 3 * decode[0], rtol=1e-4)

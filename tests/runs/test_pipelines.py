"""`--pp`. tests/serving/test_against_vllm.py holds its scheduling to vLLM's own."""

import pytest

import kvreplay
from kvreplay.cost.deployment import deploy
from kvreplay.cost.options import HardwareOptions
from kvreplay.errors import KvreplayError
from kvreplay.experiment.resolve import resolve
from kvreplay.experiment.scenario import Scenario
from planning.small_traces import chat_rows

BIG = {"model": "llama-3.1-405b", "gpu": "h100"}
SMALL = {"model": "llama-3.1-8b", "gpu": "h100", "tp": 1}


def test_a_stage_holds_its_layers_and_their_kv():
    whole, staged = (deploy(HardwareOptions(**SMALL, pp=pp)) for pp in (1, 3))
    assert staged.sharding.stage_shares == (11 / 32, 11 / 32, 10 / 32)
    table_bytes = 128_256 * 4096 * 2
    layer_bytes = (whole.sharding.rank_weight_bytes - 2 * table_bytes) / 32
    assert staged.sharding.rank_weight_bytes == pytest.approx(11 * layer_bytes + table_bytes)
    assert staged.pool_blocks(1) == int(staged.memory.pool_bytes / (11 * 2 * 1024 * 2))


@pytest.mark.parametrize("pp", [2, 4])
@pytest.mark.parametrize("prompt", [1000, 9000, 50_000])
def test_a_lone_request_takes_what_the_cost_model_says(pp, prompt):
    options = SMALL | {"pp": pp, "gpus": pp, "layout": "colocated", "cost": "roofline"}
    row = [{"timestamp": 0, "input_length": prompt, "output_length": 50}]
    found = kvreplay.run(row, **options).latencies["colocated"].row(0, named=True)
    staged, whole = (Scenario(resolve(options | {"pp": n}), 16).first.cost for n in (pp, 1))
    assert found["ttft_ms"] == pytest.approx(1e3 * staged.prefill([prompt], [0]).seconds[0], 1e-6)
    assert found["tpot_ms"] == pytest.approx(1e3 * staged.decode(prompt, 50).seconds / 49, 1e-4)
    # A decode passes every stage in turn, and only a long prompt's chunks overlap.
    assert staged.decode(prompt, 50).seconds > whole.decode(prompt, 50).seconds
    assert (found["ttft_ms"] < 1e3 * whole.prefill([prompt], [0]).seconds[0]) == (prompt > 4096)


@pytest.mark.parametrize(
    "options",
    [
        {"layout": "colocated", "fail": "20s:0:5s", "tier": "host:20GB"},
        {"layout": "1p2d", "fail": ["20s:0:5s", "40s:2"]},
        {"layout": "2p1d-conditional", "router_delay": "50ms", "queue": "longest-prefix"},
    ],
    ids=str,
)
def test_every_request_ends_and_no_pool_is_busier_than_its_time(demo, options):
    result = kvreplay.run(demo, **SMALL, pp=2, gpus=6, kv_pool="140000tokens", speedup=8, **options)
    (serving,) = result.summary.serving
    assert serving.completed + serving.rejected == len(result.trace)
    assert all(0 < pool.busy <= 1 and pool.pp == 2 for pool in serving.pools)
    assert "pipeline parallelism" in " ".join(result.summary.warnings)


def test_a_plan_tries_stages_where_a_replica_spans_nodes():
    options = {"gpus": 32, "layout": "colocated", "workers": 1, "slo_tpot": "200ms"}
    plan = kvreplay.plan(chat_rows(0), **BIG, **options).summary
    assert (plan.searched["tp"], plan.searched["pp"]) == ([8, 16], [1, 2])
    assert kvreplay.plan(chat_rows(0), **SMALL, **options).summary.searched["pp"] == [1]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"engine": "sglang"}, "only with vllm"),
        ({"engine": "vllm", "scheduler": "sglang"}, "only with vLLM's own scheduler"),
        ({"model": "gpt-oss-20b"}, "window or recurrent layers"),
        ({"pp": 33}, "exceeds the 32 layers"),
    ],
)
def test_what_is_not_simulated_is_refused(options, cause):
    with pytest.raises(KvreplayError, match=cause):
        kvreplay.run(chat_rows(0), **SMALL | {"pp": 2, "layout": "colocated"} | options)


def test_a_request_cannot_migrate_while_its_chunks_are_in_the_stages():
    simulation = kvreplay.Simulation(**SMALL, pp=4, gpus=8)
    request = simulation.submit(16_000, 500, replica=0)
    simulation.advance_to(0.02)
    assert not simulation.cluster.migrate(request, 1)
    simulation.advance_to(1.0)
    assert simulation.cluster.migrate(request, 1)
    row = simulation.finish().latencies["colocated"].row(0, named=True)
    assert (row["decode_replica"], row["migrations"], row["prefill_ms"] > 100) == (1, 1, True)

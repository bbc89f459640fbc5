"""The kernels that divide their work in their own way, with round values worked by hand."""

import numpy as np
import pytest

from kvreplay.cost.catalogue.lookup import load_model
from kvreplay.cost.cost import Cost
from kvreplay.cost.deployment import deploy
from kvreplay.cost.options import HardwareOptions
from kvreplay.cost.profile import Kernel, Overheads, Profile

B200_BYTES_PER_S = deploy(HardwareOptions(gpu="b200")).gpu.memory_bytes_per_s
LATENT_S = 61 * 576 / B200_BYTES_PER_S  # to read one token of DeepSeek-R1's FP8 KV


def cost(kernels=None, overheads=None, **options):
    """Every kernel runs at the datasheet's rates, unless it is given."""
    deployment = deploy(HardwareOptions(**{"gpu": "b200"} | options))
    profile = Profile(gpu="b200", kernels=kernels or {}, engine=overheads or Overheads())
    return Cost(deployment, "calibrated", profile)


def seconds(cost, name, *step):
    return next(op.seconds for op in cost.operators(*step) if op.name == name)


def r1(**options):
    return cost(**{"model": "deepseek-r1", "dtype": "nvfp4", "kv_dtype": "fp8"} | options)


@pytest.mark.parametrize(
    ("engine", "decodes", "graph"),
    [("vllm", 3, 4), ("vllm", 9, 16), ("vllm", 17, 24), ("sglang", 9, 12), ("trtllm", 9, 9)],
)
def test_two_tiles_of_mla_wait_for_the_longest_of_a_padded_batch(engine, decodes, graph):
    terms = r1(tp=4, engine=engine).table().time.decode
    assert terms.longest[decodes] == pytest.approx(graph * 2 * 0.75 * LATENT_S)
    assert terms.context[decodes] == pytest.approx(0, abs=1e-18)


def test_beyond_a_tile_for_each_sm_the_rest_follows_the_sum_of_contexts():
    terms = r1(tp=4).table().time.decode
    assert terms.longest[296] == terms.longest[80] == pytest.approx(148 * 0.75 * LATENT_S)
    assert terms.context[304] == pytest.approx((1 - 74 / 304) * 1.5 * LATENT_S)


@pytest.mark.parametrize(
    "options", [{"tp": 8, "gpu": "h200"}, {"tp": 8, "ep": 8, "attention_dp": True}]
)
def test_other_mla_kernels_share_their_work_evenly(options):
    assert not r1(**options).table().time.decode.longest.any()


def test_one_step_and_a_lone_request_have_the_tables_time():
    found = r1(tp=4)
    fixed, context, _, longest = (term[1] for term in found.table().time.decode)
    step_s = fixed + (context + longest) * 50_001
    assert sum(op.seconds for op in found.operators(1, 50_000)) == pytest.approx(step_s)
    assert found.decode(50_000, 2).seconds == pytest.approx(step_s)


def test_sparse_attention_computes_64_heads_however_few_a_rank_has():
    times = [
        seconds(cost(model="deepseek-v3.2", dtype="nvfp4", tp=tp), "sparse attention", 8192, 8192)
        for tp in (1, 2, 4, 8)
    ]
    assert times[0] == pytest.approx(2 * times[1])
    assert times[1] == times[2] == times[3]


def test_a_scan_takes_as_long_for_8_heads_as_for_16():
    times = [
        seconds(cost(model="qwen3.5-397b-a17b", tp=tp), "linear attention", 4096, 0)
        for tp in (2, 4, 8)
    ]
    assert times[0] == pytest.approx(2 * times[1])
    assert times[1] == times[2]


def test_a_decode_moves_its_state_at_its_own_kernels_rate():
    found = cost({"state_update": Kernel(bandwidth=0.5)}, model="qwen3.5-397b-a17b", tp=8)
    moved = 2 * load_model("qwen3.5-397b-a17b").state_bytes / 8
    expected_s = 4 * moved / (0.5 * B200_BYTES_PER_S)
    assert seconds(found, "recurrent state", 1, 100, 4) == pytest.approx(expected_s)


def test_hyper_connections_move_four_streams_around_each_block():
    kernels = {"hyper_connections": Kernel(latency_s=1e-5, bandwidth=0.5)}
    found, calls = cost(kernels, model="deepseek-v4-flash", tp=4), 2 * 43
    moved = calls * 1000 * 2 * 4 * 4096 * 2
    expected_s = calls * 1e-5 + moved / (0.5 * B200_BYTES_PER_S)
    assert seconds(found, "hyper-connections", 1000, 0) == pytest.approx(expected_s)
    assert not found.deployment.sharding.draft_model.hyper_connections


@pytest.mark.parametrize(
    ("model", "launches"),
    [("qwen3-32b", 0), ("deepseek-r1", 0), ("glm-5", 78), ("qwen3.5-397b-a17b", 45)],
)
def test_what_no_graph_holds_is_launched_in_every_prefill(model, launches):
    engine = Overheads(launch_layer_s=0.01, launch_eager_s=0.005, graph_tokens=512)
    found = cost(overheads=engine, model=model, tp=8)
    table, layers = found.table(), found.deployment.model.layers
    assert table.graph_floor_s == pytest.approx(launches * 0.005)
    assert table.prefill_floor_s == pytest.approx(layers * 0.01 + launches * 0.005)
    if launches:
        alone_s = found.prefill(np.array([512, 513]), 0).seconds
        assert alone_s == pytest.approx([table.graph_floor_s, table.prefill_floor_s])


def test_vllms_largest_graph_is_twice_its_sequences():
    engine = Overheads(graph_tokens=512)
    tokens = [cost(overheads=engine, max_seqs=n).table().graph_tokens for n in (128, 1024)]
    assert tokens == [256, 512]

"""Each engine's memory rule, worked by hand in MiB, and against the pools that engines logged."""

import csv
import statistics

import pytest
from msgspec.structs import replace

from cost.builders import deployment_of, warnings_of
from kvreplay.cost.catalogue.lookup import load_gpu
from kvreplay.cost.catalogue.model_file import FlatExperts, FlatLatent, ModelFile, model_of
from kvreplay.cost.deployment import deploy
from kvreplay.cost.memory import StepSize, peak_activation_bytes
from kvreplay.cost.options import HardwareOptions
from kvreplay.errors import DeploymentError

MIB = 2**20
# Each of 16 layers has 4 × 1,024² attention and 3 × 1,024 × 4,096 FFN weights, or 32 MiB. The
# embedding and the head take 128 MiB each. A token's KV is 1/16 MiB.
FILE = ModelFile(
    name="round",
    layers=16,
    hidden_size=1024,
    heads=8,
    kv_heads=8,
    head_dim=128,
    ffn_width=4096,
    vocab_size=65536,
    max_context_tokens=4096,
)
MODEL = model_of(FILE, {})
MOE = model_of(replace(FILE, experts=FlatExperts(layers=16, count=8, active=2, width=2048)), {})
LATENT = FlatLatent(kv_rank=512, rope_dim=64, value_dim=64)
NARROW_MLA = model_of(replace(FILE, ffn_width=64, latent=LATENT), {})
MLA = model_of(replace(FILE, latent=LATENT), {})
WEIGHTS = 16 * 32 + 2 * 128
LOGITS = 1024 * 65536 * 18 / MIB  # 1,152: with 1,024 sequences, more than any layer takes
RUNNING = 768 + 16 * 12 + LOGITS


def gpu_of(mib, **changes):
    return replace(load_gpu("h100"), memory_bytes=mib * MIB, **changes)


def pool_mib(hbm_mib=80_000, tp=1, **options):
    return deployment_of(MODEL, gpu_of(hbm_mib), tp=tp, **options).pool_blocks(16)


def test_vllm_charges_a_step_to_its_share_but_not_what_it_took_at_the_start():
    assert pool_mib(gpu_memory_utilization=0.5) == 40_000 - WEIGHTS - RUNNING
    assert pool_mib(gpu_memory_utilization=0.5, tp=2) == 2 * (40_000 - RUNNING) - WEIGHTS


def test_vllm_takes_all_but_a_margin_by_default():
    assert pool_mib() == 80_000 - 1024 - 1024 - WEIGHTS - RUNNING
    assert pool_mib(tp=2) == 2 * (80_000 - 1024 - 1536 - 1024 - RUNNING) - WEIGHTS
    margin = 0.75 * 2 * LOGITS
    assert pool_mib(max_seqs=2048) == 80_000 - 1024 - margin - WEIGHTS - RUNNING - LOGITS


def test_sglang_gives_its_share_of_what_is_free_at_the_start_to_weights_and_kv():
    options = {"engine": "sglang", "gpu_memory_utilization": 0.5}
    assert pool_mib(**options) == (80_000 - 1024) / 2 - WEIGHTS
    assert pool_mib(**options, tp=2) == 80_000 - 1024 - 1536 - WEIGHTS


@pytest.mark.parametrize(
    ("model", "hbm_mib", "options", "reserved_mib"),
    [
        (MODEL, 80_000, {}, 512 + 128 + 12_288 + 2 * 256 + 8 * 58),
        (MODEL, 80_000, {"tp": 4}, 512 + 512 + 12_288 + 2 * 512 + 8 * 58),
        (MODEL, 80_000, {"max_seqs": 16}, 512 + 128 + 12_288 + 2 * 16 + 8 * 58),
        (MODEL, 80_000, {"max_batch_tokens": 4096}, 10_240),
        (MODEL, 40_000, {}, 512 + 128 + 6144 + 2 * 128 + 8 * 50),
        (MLA, 200_000, {}, 512 + 128 + 24_576 + 2 * 512 + 1536),
        (MOE, 80_000, {"tp": 2, "attention_dp": True}, 768 + 12_288 + (2 + 3 * 2) * 256 + 8 * 58),
        (MOE, 80_000, {"tp": 4, "attention_dp": True}, 1024 + 12_288 + (2 + 18) * 512 + 8 * 58),
    ],
)
def test_sglangs_default_share_leaves_its_reserve(model, hbm_mib, options, reserved_mib):
    deployment = deployment_of(model, gpu_of(hbm_mib), **{"engine": "sglang", "tp": 1} | options)
    assert deployment.settings()["gpu_memory_utilization"] == round(1 - reserved_mib / hbm_mib, 3)


def test_sglang_lowers_its_default_share_on_amd():
    deployment = deployment_of(MODEL, gpu_of(80_000, family="cdna"), engine="sglang")
    assert deployment.memory.utilization == pytest.approx(0.826 * 0.85)


def test_trtllm_takes_nine_tenths_of_what_is_free_unless_given_a_share_of_the_hbm():
    options = {"engine": "trtllm", "max_seqs": 1024}
    assert pool_mib(**options) == int(0.9 * (80_000 - 1024 - WEIGHTS - RUNNING))
    assert pool_mib(**options, gpu_memory_utilization=0.5) == 40_000 - 1024 - WEIGHTS - RUNNING


@pytest.mark.parametrize(
    ("model", "options", "values"),
    [
        (MODEL, {"tp": 2}, 8192 * (4 * 1024 + 3 * 2048)),
        (MOE, {"tp": 1}, 8192 * (4 * 1024 + 2 * (4096 + 2048))),
        (MOE, {"tp": 8}, 8192 * (4 * 1024 + 2 * (1024 + 1024))),
        (MOE, {"tp": 4, "ep": 4, "attention_dp": True}, 2048 * (4 * 1024 + 2 * (4096 + 2048))),
        (NARROW_MLA, {"tp": 2}, 8192 * 4 * 1024 + 65536 * 4 * (64 + 64)),
    ],
)
def test_with_few_sequences_the_peak_is_in_the_widest_block(model, options, values):
    sharding = deployment_of(model, **options).sharding
    assert peak_activation_bytes(sharding, StepSize(8192, 4, seqs_were_given=True)) == 2 * values


def test_a_pool_within_four_times_what_is_set_aside_is_warned_of():
    def warnings(pool_mib, **options):
        hbm_mib = 2 * int(WEIGHTS + RUNNING + pool_mib)
        options |= {"tp": 1, "max_seqs": 1024, "gpu_memory_utilization": 0.5}
        return warnings_of(deployment_of(MODEL, gpu_of(hbm_mib), **options))

    [warning] = warnings(4 * RUNNING - 1)
    assert "--kv-pool" in warning
    assert warnings(4 * RUNNING) == warnings(1, kv_pool="1GB") == ()


@pytest.mark.parametrize(("seqs", "least_mib"), [(4096, 16_384), (16_384, 768 + 192 + 16 * LOGITS)])
def test_where_much_is_set_aside_16_gib_or_as_much_again_is_enough(seqs, least_mib):
    def in_doubt(pool_mib):
        hbm_mib = 2 * int(WEIGHTS + 768 + 192 + seqs / 1024 * LOGITS + pool_mib)
        options = {"max_seqs": seqs, "max_batch_tokens": seqs, "gpu_memory_utilization": 0.5}
        return deployment_of(MODEL, gpu_of(hbm_mib), tp=1, **options).pool_is_in_doubt

    assert (in_doubt(least_mib - 1), in_doubt(least_mib)) == (True, False)


def test_the_default_tp_avoids_a_pool_in_doubt_if_there_are_gpus_for_it():
    # At TP 2, in GiB: 79.6 - 64.2 of weights - 2.5 at the start - 1 of margin - 2.8 for a step.
    # That leaves 9.1, which holds a full context but is less than 4 × 2.8.
    options = HardwareOptions(model="llama-2-70b", gpu="h100")
    assert (deploy(options).tp, warnings_of(deploy(options))) == (4, ())
    assert deploy(options, max_gpus=2).tp == 2
    assert "--kv-pool" in warnings_of(deploy(options, max_gpus=2))[0]


def test_weights_that_leave_no_room_for_a_step_are_refused_unless_the_pool_is_given():
    with pytest.raises(DeploymentError, match=r"--max-batch-tokens.*--kv-pool"):
        pool_mib(hbm_mib=2048)
    assert pool_mib(hbm_mib=2048, kv_pool="100MiB") == 100


@pytest.fixture
def logged(shared):
    """Each deployment, and the tokens of the pool that its engine logged."""
    found = []
    with (shared / "measurements" / "kv_pools.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            words = row["flags"].replace("--", "").replace("-", "_").split()
            options = dict(zip(words[::2], words[1::2], strict=True))
            options |= {"tp": row["tp"], "gpu_memory_utilization": row["utilization"]}
            engine = row["engine"].split()[0]
            deployment = deployment_of(row["model"], row["gpu"], engine=engine, **options)
            found.append((deployment, int(row["engine_tokens"])))
    return found


def test_the_median_error_on_logged_pools_is_at_most_4_percent(logged):
    errors = {d: abs(d.pool_blocks(1) / tokens - 1) for d, tokens in logged if tokens}
    assert statistics.median(errors.values()) <= 0.04
    assert all(d.pool_is_in_doubt for d, error in errors.items() if error > 0.1)


def test_a_deployment_that_did_not_start_is_refused_or_warned_of(logged):
    failed = [deployment for deployment, tokens in logged if not tokens]
    assert failed
    for deployment in failed:
        assert deployment.free_bytes <= 0 or any("--kv-pool" in w for w in warnings_of(deployment))


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
def test_a_checkpoint_that_declares_fp8_kv_gets_the_pool_that_sglang_logged(engine, shared):
    model = str(shared / "configs" / "Kimi-K2.5-NVFP4")
    deployment = deployment_of(model, "gb300", tp=4, gpu_memory_utilization=0.827, engine=engine)
    assert deployment.pool_blocks(1) == pytest.approx(2_655_616, rel=0.04)

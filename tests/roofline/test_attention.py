import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from kvreplay.errors import UsageError
from kvreplay.roofline.attention import attention
from roofline import counting

COUNTS = ("flops", "gemms", "copies", "copy_bytes", "reads", "read_bytes", "writes", "write_bytes")
small = st.integers(1, 4)


@settings(max_examples=60)
@given(
    kv_heads=small,
    group=small,
    dim=small,
    ranks=small,
    splits=small,
    extra=st.integers(0, 9),
    kv_type=st.sampled_from([("bf16", 2), ("fp8", 1), ("nvfp4", 9 / 16)]),
)
def test_panels_count_what_a_working_ring_and_split_decode_do(
    kv_heads, group, dim, ranks, splits, extra, kv_type
):
    tokens = ranks * splits + extra
    kv_dtype, value_bytes = kv_type
    rng = np.random.default_rng(tokens)
    q = rng.normal(size=(kv_heads, tokens * group, dim))
    k, v = rng.normal(size=(2, kv_heads, tokens, dim))
    true = counting.plain_attention(q, k, v, np.tri(tokens, dtype=bool).repeat(group, axis=0))
    panels = attention(
        heads=kv_heads * group,
        kv_heads=kv_heads,
        head_dim=dim,
        context=tokens,
        ranks=ranks,
        splits=splits,
        kv_dtype=kv_dtype,
    ).tables["gqa"]

    assert set(panels["ranks"]) == {1, ranks}
    for row in panels.to_dicts():
        machine = counting.Machine()
        if row["phase"] == "prefill":
            out = counting.ring_prefill(machine, q, k, v, row["ranks"], value_bytes)
            np.testing.assert_allclose(out, true, atol=1e-10)
        else:
            last = q[:, -group:]
            out = counting.split_kv_decode(machine, last, k, v, row["ranks"], splits, value_bytes)
            np.testing.assert_allclose(out, true[:, -group:], atol=1e-10)
        assert {name: row[name] for name in COUNTS} == {n: machine.counts[n] for n in COUNTS}


def test_the_default_sweep_worked_by_hand():
    sweep = attention().tables["sweep"]
    flops = 4 * (128 * 129 // 2) * 8 * 128
    moved = 4 * 128 * 8 * 128 * 2
    seconds = 10e-6 + 32 * moved / 4e12
    assert sweep["batch"].to_list() == [1, 2, 4, 8, 16, 32]
    last = sweep.row(-1, named=True)
    assert (last["flops"], last["bytes"], last["bound"]) == (32 * flops, 32 * moved, "memory")
    assert last["seconds"] == pytest.approx(seconds)
    assert last["tflops_per_s"] == pytest.approx(32 * flops / seconds / 1e12)
    assert last["linearity"] == pytest.approx(seconds / (32 * sweep["seconds"][0]))


def test_without_a_launch_time_is_in_proportion_to_batch():
    assert attention(launch=0).tables["sweep"]["linearity"].to_list() == pytest.approx([1] * 6)


@pytest.mark.parametrize(("ranks", "link"), [(8, 450e9), (16, 50e9)])
def test_a_short_ring_waits_for_its_link_which_is_the_network_beyond_a_node(ranks, link):
    panels = attention(gpu="h100", context=256, ranks=ranks, kv_heads=8).tables["gqa"]
    row = panels.filter(phase="prefill", ranks=ranks).row(0, named=True)
    shard_bytes = 2 * (256 / ranks) * 8 * 128 * 2
    assert row["bound"] == "link"
    assert row["roof_seconds"] == pytest.approx((ranks - 1) * shard_bytes / link)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"kv_heads": 3}, "divisor of --heads 8"), ({"context": 15}, "cannot be cut")],
)
def test_impossible_shapes_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        attention(**options)

"""A policy governs the tiers too. HBM has room for one prompt here, and the tier for two."""

import pytest

import kvreplay
from kvreplay.plugins.loading import Plugin
from kvreplay.serving.spec import TierSpec
from serving.scenarios import replicas
from serving.test_by_hand import A, B, C, run

D, E = [13, 14, 15, 16], [17, 18, 19, 20]
TWO_PROMPTS = (TierSpec(8, 0.0),)


class MostUsed(kvreplay.EvictionPolicy):
    def rank(self, prefix):
        return prefix.uses


class KeepsTheFirst(kvreplay.EvictionPolicy):
    def keep_s(self, prefix):
        return 60.0 if prefix.request == 0 else 0.0


def hits(prompts, policy, tiers=TWO_PROMPTS, **spec):
    requests = [(100 * number, 17, 1, ids) for number, ids in enumerate(prompts)]
    pool = replicas(capacity_blocks=5, idle_limit_blocks=5, tiers=tiers)
    return run(requests, pool, policy=policy, **spec).cached_tokens.tolist()


@pytest.mark.parametrize(
    "tiers",
    [
        (TierSpec(8, 0.0),),
        (TierSpec(8, 0.0, shared=True),),
        (TierSpec(8, 0.0, write_through=True),),
        (TierSpec(0, 0.0), TierSpec(8, 0.0)),
    ],
)
@pytest.mark.parametrize(
    ("policy", "last"),
    [("lru", 0), ("fifo", 0), ("lfu", 16), ("s3fifo", 16), (Plugin("", MostUsed), 16)],
)
def test_a_prompt_that_was_used_twice_outlasts_a_scan_if_the_policy_says_so(policy, last, tiers):
    assert hits([A, A, B, C, D, E, A], policy, tiers) == [0, 16, 0, 0, 0, 0, last]


def test_a_block_keeps_its_uses_on_its_way_through_hbm():
    """A's three uses are apart, and B's two are together. There is room for one of them."""
    prompts, tiers = [A, C, A, D, A, B, B, E, A], (TierSpec(4, 0.0),)
    assert hits(prompts, "lfu", tiers) == [0, 0, 16, 0, 16, 0, 16, 0, 16]


def test_a_block_keeps_its_age_on_its_way_through_hbm():
    prompts = [A, B, C, A, D, A]
    assert hits(prompts, "lru") == [0, 0, 0, 16, 0, 16]
    assert hits(prompts, "fifo") == [0, 0, 0, 16, 0, 0]


def test_a_tier_evicts_the_tail_of_a_prefix_before_its_older_head():
    prompts = [[1, 2, 7, 8], A, B, A]  # the tier has blocks 1 to 4, 7 and 8, and room for four
    assert hits(prompts, "fifo", (TierSpec(4, 0.0),)) == [0, 8, 0, 16]


def test_a_tier_keeps_what_a_plug_in_protects():
    assert hits([A, B, C, D, E, A], Plugin("", KeepsTheFirst))[-1] == 16


def test_expired_blocks_make_room_whatever_their_rank():
    prompts, tiers = [A, A, B, C, D, C], (TierSpec(4, 0.0),)
    assert hits(prompts, "lfu", tiers, ttl_s=0.25)[-1] == 16


@pytest.mark.parametrize("policy", ["lfu", "s3fifo", MostUsed])
def test_hbm_and_host_memory_together_hit_as_replay_does(policy, shared):
    summary = kvreplay.run(
        shared / "cases" / "defaults" / "hot.jsonl.gz",
        **{"model": "llama-3.1-8b", "gpu": "h100", "gpus": 1, "layout": "colocated"},
        kv_pool="40ktok",
        cache=(policy, "300ktok"),
    ).summary
    assert summary.serving[0].hit_rate == summary.caches[0].hit_rate
    assert summary.serving[0].hit_rate == pytest.approx(0.2745, abs=1e-4)

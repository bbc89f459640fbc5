"""Runs the simulator an event at a time, and recounts every block pool after each."""

from collections import Counter

from kvreplay.evaluate.fleet import PoolHistory
from kvreplay.serving.clock import TICKS_PER_S
from kvreplay.serving.simulate import Simulator


def simulate_checked(workload, spec, watch):
    simulator = Simulator(workload, spec, watch)
    cluster, pulls = simulator.cluster, {}
    while cluster.events.size:
        cluster.next_event()
        note_pulls(cluster, pulls)
        check_pools(cluster)
    check_ended(cluster)
    outcome = simulator.outcome()
    check_hits(simulator.workload, outcome)
    check_busy(outcome)
    check_links(cluster, pulls)
    return outcome


def check_pools(cluster):
    handed_over = [each for each in cluster.everyone() if each.remote]
    for rank in cluster.ranks:
        check(cluster, rank, handed_over)


def check_ended(cluster):
    """No request is left anywhere, and no block is pinned."""
    assert not any([cluster.everyone(), cluster.receiving, cluster.calls])
    for pool in cluster.pools:
        assert not any([*pool.load.requests, *pool.load.prefill_tokens, *pool.load.blocks])
    for rank in cluster.ranks:
        assert not rank.scheduler.sequences()
        rank.block_pool.check_integrity([], 0)


def check_links(cluster, pulls):
    """From the end of any prefill on, a rank pulls no more KV than its own link can carry."""
    for index, since, _, _ in pulls.values():
        later = [each[2:] for each in pulls.values() if each[0] == index and each[1] >= since]
        link = cluster.ranks[index].kv_cache.inbound
        assert sum(link.duration(tokens) for _, tokens in later) <= max(later)[0] - since


def note_pulls(cluster, pulls):
    """Each one's rank, earliest start, end, and the tokens that it surely lacked."""
    for each in cluster.receiving.values():
        if each.remote and each not in pulls and not each.has_first_token():
            here = each.tip.end + 1 if each.tip else 0
            lacking = each.num_prompt_tokens - here * cluster.ranks[each.rank].kv_cache.block_size
            early = each.prefill_ticks if cluster.spec.overlap_layers > 1 else 0
            pulls[each] = each.rank, each.queued_at - early, each.ready_at, max(0, lacking)


def check_busy(outcome):
    """No pool spends more time in steps than its replicas are on."""
    for pool in set(outcome.pool.tolist()):
        busy = (outcome.compute_bound + outcome.memory_bound)[outcome.pool == pool].sum()
        on_s = PoolHistory(outcome, pool).replica_s(0, outcome.last_step_end)
        assert busy / TICKS_PER_S <= on_s + 1e-9


def check_hits(workload, outcome):
    """Of the requests that have a block, one computed it and did not hit it."""
    prompts, size = workload.prompts, workload.block_size

    def blocks(row, depth):
        chain = prompts.chain[row]
        for block in reversed(range(depth)):
            while prompts.start[chain] > block:
                chain = prompts.parent[chain]
            yield chain, block

    users, hits = Counter(), Counter()
    for row, tokens in enumerate(outcome.cached_tokens.tolist()):
        users.update(blocks(row, prompts.inserted[row]))
        hits.update(blocks(row, -(-tokens // size)))
    assert all(count < users[block] for block, count in hits.items())
    hit_tokens = outcome.cached_tokens[outcome.measured].sum()
    anywhere = hit_tokens + outcome.elsewhere_tokens
    assert hit_tokens <= anywhere <= outcome.once_cached_tokens <= outcome.once_computed_tokens


def check(cluster, rank, handed_over):
    here = [*rank.scheduler.running, *rank.scheduler.receiving, *rank.kv_cache.carriers]
    remote = [each.remote for each in handed_over if each.remote.source is rank]
    holders = [*here, *remote]
    tips = [each.tip for each in holders if each.tip]
    blocks = sum(each.num_slots for each in holders) // rank.kv_cache.block_size
    blocks -= sum(tip.end for tip in tips)
    for held in filter(None, (each.pages for each in holders)):
        tips += [page for slot in held.window + held.states for page in slot.named]
    assert all(level.tier.held <= level.tier.capacity for level in rank.kv_cache.tiers.levels)
    state_blocks = sum(each.num_state_blocks for each in holders)
    rank.block_pool.check_integrity(tips, blocks, state_blocks)

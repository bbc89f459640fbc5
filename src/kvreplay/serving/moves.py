"""What plug-ins and a driver can do to requests and their KV. Each transfer queues on its links."""

from kvreplay.cache.extent import NONE
from kvreplay.serving.cluster import SimulatedCluster
from kvreplay.serving.events import (
    ABORTED,
    DECODING,
    LOADING,
    MOVE,
    PREEMPTED,
    PREFILLING,
    PULLING,
    STOPPED,
    WAITING,
)
from kvreplay.serving.replica.replica import Rank
from kvreplay.serving.replica.sequence import RemoteKV, Sequence


def abort(cluster: SimulatedCluster, request: int, is_between_steps: bool = False) -> None:
    """As in the engines, one that is in a step gets that step's token."""
    if (sequence := cluster.find(request)) is None:
        return
    now, running = cluster.events.now, sequence.partner or sequence
    if running.status in (PREFILLING, DECODING, PREEMPTED):
        step_end = _step_end(cluster, running)
        if step_end is not None or not is_between_steps:
            cluster.call_at(step_end or now, MOVE, lambda: abort(cluster, request, True))
            return
    cluster.remove(sequence, [], now)
    cluster.turn_away(sequence, ABORTED, now)


def migrate(cluster: SimulatedCluster, request: int, machine: int) -> bool:
    """Whether it has moved, or will try to when its step ends."""
    sequence, target = cluster.find(request), _idlest(cluster, machine)
    if sequence is None or target is None or not _may_move(cluster, sequence, target):
        return False
    now = cluster.events.now
    if sequence.num_flights > 0 and not sequence.has_first_token():
        return False  # its last chunks are still in a pipeline
    if sequence.status == DECODING:
        step_end = _step_end(cluster, sequence) or now
        cluster.call_at(step_end, MOVE, lambda: _depart(cluster, request, machine))
        return True
    if sequence.status not in (WAITING, PREEMPTED) or sequence.num_in_flight_tokens:
        return False
    cluster.withdraw(sequence, [], now)
    sequence.source, unseen_ticks = None, sequence.unseen_ticks
    cluster.dispatch(sequence, target, now)
    sequence.unseen_ticks = unseen_ticks  # it has been polled already
    cluster.recorder.migrated(sequence)
    return True


def _depart(cluster: SimulatedCluster, request: int, machine: int) -> None:
    """As in Llumnix, the target first keeps room. The request stalls while its KV is sent."""
    sequence, target, now = cluster.find(request), _idlest(cluster, machine), cluster.events.now
    if sequence is None or target is None or not _may_move(cluster, sequence, target):
        return
    source = cluster.ranks[sequence.rank]
    if sequence.status != DECODING or _step_end(cluster, sequence) is not None:
        return  # it has been restarted since
    cluster.wake(target, now)
    sequence.status, sequence.remote = PULLING, RemoteKV(source, sequence)
    computed, sequence.num_computed_tokens = sequence.num_computed_tokens, 0
    if target.scheduler.is_full() or not target.kv_cache.admit(sequence, now, 1):
        sequence.status, sequence.remote, sequence.num_computed_tokens = DECODING, None, computed
        return
    source.scheduler.let_go(sequence)
    sequence.rank, sequence.num_hashed_tokens = target.index, 0
    cluster.pools[target.pool].load.assigned(target.place, sequence)
    target.scheduler.receiving.append(sequence)
    cluster.expect(sequence)
    cluster.recorder.migrated(sequence)


def bring(cluster: SimulatedCluster, request: int, machine: int, peer: int | None) -> int:
    """Send its prefix to a machine's HBM, from a peer's caches or else from its own tiers.

    A carrier stands in for the request until all has come. Returns the tokens that it brings.
    """
    now, carrier = cluster.events.now, Sequence(cluster.requests, request, cluster.events.now)
    carrier.hittable = max(carrier.cacheable, carrier.with_reply)
    if (target := _rank_for(cluster, request, machine)) is None:
        return 0
    cluster.wake(target, now)
    manager, source = target.kv_cache, None
    if peer is not None and (source := _best_source(cluster, carrier, peer)) is None:
        return 0
    here = max(manager.hbm_hit(carrier), manager.carried(carrier, carrier.hittable)[0])
    _, depth = (source or target).kv_cache.hit_ends(carrier, here)[-1]
    if depth <= here or not manager.caches_prefixes:
        return 0
    carrier.cacheable = carrier.hittable = depth
    carrier.num_tokens = carrier.num_prompt_tokens = depth * manager.block_size
    carrier.with_reply = carrier.reply_chain = NONE
    carrier.status, carrier.source, carrier.num_output_tokens = LOADING, source, 0
    if not manager.admit(carrier, now, target.scheduler.max_batch_tokens):
        return 0
    manager.carriers.append(carrier)
    cluster.call_at(carrier.ready_at, MOVE, lambda: _deliver(cluster, carrier, target))
    return (carrier.num_cached_blocks - here) * manager.block_size


def _deliver(cluster: SimulatedCluster, carrier: Sequence, rank: Rank) -> None:
    if carrier in rank.kv_cache.carriers:  # or a request has taken over, or the rank has stopped
        cluster.wake(rank, cluster.events.now)
        rank.kv_cache.carriers.remove(carrier)
        rank.kv_cache.receive(carrier)
        rank.kv_cache.free(carrier, keeps_reply=False)


def drop(rank: Rank, sequence: Sequence) -> None:
    """Evict the KV of a sequence that has just finished."""
    chain, pool = sequence.path(), rank.block_pool
    pool.let_go(chain, pool.match(chain, _full_blocks(rank, sequence)), None, 0)


def swap(cluster: SimulatedCluster, rank: Rank, sequence: Sequence) -> None:
    """Write its KV to the nearest tier. It can be hit until then, and loads queue behind it."""
    if not rank.kv_cache.has_tiers:
        return
    chain, pool, tiers = sequence.path(), rank.block_pool, rank.kv_cache.tiers
    depth = pool.match(chain, _full_blocks(rank, sequence))
    # No later prompt can hit a reply that has no ids.
    end = depth if sequence.has_reply_ids() else min(depth, sequence.cacheable)
    start = pool.own_from(chain, depth)
    level, held = tiers.lookup(chain, start, end)
    nearest, blocks = tiers.levels[0], end - (held if level == 0 else start)

    def written() -> None:
        cluster.wake(rank, cluster.events.now)
        pool.let_go(chain, pool.match(chain, depth), nearest.tier, end)

    now = cluster.events.now
    cluster.call_at(nearest.link.send(blocks, now) if blocks > 0 else now, MOVE, written)


def _full_blocks(rank: Rank, sequence: Sequence) -> int:
    if sequence.reply_chain == NONE:
        return sequence.cacheable
    return max(sequence.cacheable, rank.kv_cache.named_blocks(sequence, sequence.num_tokens))


def _step_end(cluster: SimulatedCluster, sequence: Sequence) -> int | None:
    """Of its replica, if that is in a step."""
    rank = cluster.ranks[sequence.rank]
    cluster.wake(rank, cluster.events.now)
    return rank.replica.busy_until if rank.replica.is_busy else None


def _may_move(cluster: SimulatedCluster, sequence: Sequence, target: Rank) -> bool:
    if sequence.rank == NONE or sequence.partner is not None:
        return False
    source = cluster.ranks[sequence.rank]
    return source.pool == target.pool and source.replica is not target.replica


def _active_ranks(cluster: SimulatedCluster, machine: int) -> list[Rank]:
    ranks = cluster.fleet.machines[machine].ranks
    return [rank for rank in ranks if cluster.pools[rank.pool].active[rank.place]]


def _idlest(cluster: SimulatedCluster, machine: int) -> Rank | None:
    return min(
        _active_ranks(cluster, machine),
        key=lambda rank: cluster.pools[rank.pool].load.requests[rank.place],
        default=None,
    )


def _rank_for(cluster: SimulatedCluster, request: int, machine: int) -> Rank | None:
    """The one that has the request, if any does."""
    ranks = _active_ranks(cluster, machine)
    if len(ranks) > 1:
        for rank in ranks:
            if any(each.request == request for each in rank.scheduler.sequences()):
                return rank
    return _idlest(cluster, machine)


def _best_source(cluster: SimulatedCluster, carrier: Sequence, machine: int) -> Rank | None:
    """A replica that drains still has its caches, and one that has stopped has none."""
    ranks, now = cluster.fleet.machines[machine].ranks, cluster.events.now
    for rank in ranks:
        rank.catch_up(now, now)
    best = max(ranks, key=lambda rank: rank.kv_cache.hit_ends(carrier)[-1][1])
    return None if cluster.fleet.machines[machine].state == STOPPED else best

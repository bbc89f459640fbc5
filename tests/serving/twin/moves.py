"""Aborts, migrations, prefetches, copies and a scheduler's hooks, in the twin.

As in script.py, each plug-in here is written twice, and both are asked the same questions.
"""

from functools import partial
from random import Random

import kvreplay
from caches.twin_cache import checkpoint_of
from kvreplay.serving import moves
from serving.twin.script import ScriptedRouter, TwinScript
from serving.twin.sequence import TwinSequence
from serving.twin.timer import ticks

KINDS = ["migrate"] * 6 + ["copy"] * 3 + ["prefetch"] * 3 + ["abort", "nothing"]


def draw(rng, requests, machines, under_way, has_tiers):
    """Mostly of a request that is on some replica."""
    kind, source, target = rng.choice(KINDS), rng.randrange(machines), rng.randrange(machines)
    request = rng.choice(sorted(under_way) * 8 + [*range(requests)][:: 1 + 3 * (kind == "migrate")])
    is_illegal = (kind == "copy" and source == target) or (kind == "prefetch" and not has_tiers)
    return "nothing" if is_illegal else kind, request, source, target


class MovingRouter(ScriptedRouter):
    def __init__(self, seed, pools, requests, has_tiers):
        super().__init__(seed, pools)
        self.requests, self.has_tiers, self.moves_left = requests, has_tiers, 60

    def look(self, replicas):
        super().look(replicas)
        by_tier = [each.tolist() for each in replicas.cached_tokens_by_tier.values()]
        self.script.seen.append((list(zip(*by_tier, strict=True)), replicas.would_evict.tolist()))

    def on_event(self, event, cluster):
        super().on_event(event, cluster)
        seen, machines, under_way = self.script.seen, len(cluster.roles), set()
        for number in range(machines * (self.moves_left > 0)):
            for each in (*cluster.running(number), *cluster.waiting(number)):
                progress = each.prefill_tokens, each.generated_tokens, each.last_token_s
                seen.append((number, each.request, *progress, each.preemptions))
                under_way.add(each.request)
        if self.moves_left > 0:
            self.moves_left -= 1
            known = self.requests, machines, under_way, self.has_tiers
            kind, request, source, target = draw(self.script.rng, *known)
            calls = {
                "abort": lambda: cluster._command(partial(moves.abort, request=request)),
                "migrate": lambda: cluster.migrate(request, target),
                "prefetch": lambda: cluster.prefetch(request, target),
                "copy": lambda: cluster.copy(request, source, target),
            }
            seen.append((kind, request, source, target, calls.get(kind, int)()))


class TwinMovingScript(TwinScript):
    def __init__(self, seed, pools, requests, has_tiers):
        super().__init__(seed, pools)
        self.requests, self.has_tiers, self.moves_left = requests, has_tiers, 60

    def route(self, cluster, sequence):
        caches = [each.kv_cache for each in cluster.prefill]
        shown = [by_tier(e, sequence) for e in caches], [would_evict(e, sequence) for e in caches]
        choice = super().route(cluster, sequence)
        self.seen.append(shown)
        return choice

    def hear(self, cluster, *event):
        super().hear(cluster, *event)
        machines, under_way = cluster.fleet.machines, set()
        for machine in machines * (self.moves_left > 0):
            ranks = [rank for _, group in sorted(machine.groups.items()) for rank in group.ranks]
            queued = [each for rank in ranks for each in rank.waiting + rank.preempted]
            queued.sort(key=lambda each: (each.arrival, each.index))
            for each in [e for rank in ranks for e in rank.running + rank.receiving] + queued:
                self.seen.append((machine.number, each.index, *progress(each), each.preemptions))
                under_way.add(each.index)
        if self.moves_left > 0:
            self.moves_left -= 1
            known = self.requests, len(machines), under_way, self.has_tiers
            kind, request, source, target = draw(self.rng, *known)
            calls = {
                "abort": lambda: abort(cluster, request),
                "migrate": lambda: migrate(cluster, request, machines[target]),
                "prefetch": lambda: bring(cluster, request, machines[target], None),
                "copy": lambda: bring(cluster, request, machines[target], machines[source]),
            }
            self.seen.append((kind, request, source, target, calls.get(kind, int)()))


def progress(sequence):
    times, left = sequence.token_times, sequence.tokens
    if sequence in sequence.replicas[-1].running:
        left = 0 if sequence.decoding else sequence.tokens - sequence.computed
    return left * (not sequence.pulls), len(times), times[-1] / 1e12 if times else None


def by_tier(cache, sequence):
    ends = [(-1, hit := cache.hbm_hit(sequence))]
    ends += [run[:2] for run in cache.tier_runs(sequence.path[: sequence.hittable], hit)]
    found, before = [0] * (1 + len(cache.kind.tiers)), 0
    for number, end in ends:
        found[1 + number] += min(end * cache.size, sequence.prompt) - before
        before = min(end * cache.size, sequence.prompt)
    return tuple(found)


def would_evict(cache, sequence):
    (path, _, hit, shared), pool = cache.match(sequence), cache.pool
    needed = cache.blocks(sequence.tokens) - len(shared)
    needed += cache.state_to_admit(sequence, path[:hit]) * (pool.store is pool)
    evictable = pool.idle - sum(pool.blocks[key].pins == 0 for key in shared)
    return max(0, min(needed - pool.free, evictable))


def find(cluster, request):
    sequence = cluster.sequences[request]
    return sequence if sequence.arrival is not None and not sequence.closed else None


def has_started(cluster, sequence):
    """Whether it runs, or has been preempted."""
    if not sequence.replicas or sequence.admitted is None or sequence.pulls:
        return False
    return sequence not in sequence.replicas[-1].receiving


def step_end(cluster, sequence):
    cluster.woken.add(replica := sequence.replicas[-1])
    return replica.group.step_end


def abort(cluster, request, is_between_steps=False):
    if not (sequence := find(cluster, request)):
        return
    is_running = has_started(cluster, sequence)
    if is_running and ((end := step_end(cluster, sequence)) or not is_between_steps):
        cluster.calls.append((end or cluster.now, partial(abort, cluster, request, True)))
        return
    last = sequence.partner or sequence
    cluster.remove(sequence)
    sequence.is_aborted = True
    number = last.replicas[-1].group.machine.number if last.replicas else None
    cluster.news.append((cluster.now, "aborted", cluster.now, request, number))
    cluster.close(sequence, cluster.now)


def ranks_of(machine):
    return [] if machine.pool is None else machine.groups[machine.pool].ranks


def idlest(machine):
    active = [rank for rank in ranks_of(machine) if rank.active]
    return min(active, key=lambda rank: len(rank.load), default=None)


def movable(cluster, request, machine):
    sequence, target = find(cluster, request), idlest(machine)
    if not (sequence and target and sequence.replicas) or sequence.partner or sequence.pulls:
        return None, None
    source = sequence.replicas[-1]
    is_alike = (source in cluster.prefill) == (target in cluster.prefill)
    return (sequence, target) if is_alike and source.group is not target.group else (None, None)


def migrate(cluster, request, machine):
    sequence, target = movable(cluster, request, machine)
    if sequence and sequence.decoding:
        end = step_end(cluster, sequence) or cluster.now
        cluster.calls.append((end, partial(depart, cluster, request, machine)))
        return True
    source = sequence and sequence.replicas[-1]
    if not sequence or sequence not in source.waiting + source.preempted or sequence.in_flight:
        return False
    cluster.remove(sequence)
    sequence.fetch_from, unseen = None, sequence.unseen
    cluster.dispatch(sequence, target, cluster.now)
    sequence.unseen = unseen
    cluster.migrated.append(request)
    return True


def depart(cluster, request, machine):
    sequence, target = movable(cluster, request, machine)
    if not (sequence and sequence.decoding) or step_end(cluster, sequence):
        return
    source, computed = sequence.replicas[-1], sequence.computed
    cluster.woken.add(target)
    sequence.source, sequence.held_at_source = source, source.kv_cache.held(sequence)
    sequence.computed, sequence.decoding = 0, False
    is_full = len(target.running + target.receiving) >= target.kind.max_seqs
    if is_full or not target.kv_cache.admit(sequence, cluster.now, 1):
        sequence.source, sequence.computed, sequence.decoding = None, computed, True
        return
    source.let_go(sequence)
    sequence.hashed = 0
    for holders in (target.load, target.receiving):
        holders.append(sequence)
    sequence.replicas.append(target)
    cluster.migrated.append(request)


def reach(cache, carrier, hit=0):
    hit = max(hit, cache.hbm_hit(carrier))
    return max([hit, *(end for _, end, _ in cache.tier_runs(carrier.path, hit))])


def bring(cluster, request, machine, peer):
    own = cluster.sequences[request]
    path = own.path_with_reply(cluster.workload.prompts.inserted[request])
    carrier = TwinSequence(request, path, len(path), 0, 0, False, 0, [], is_carrier=True)
    there = (r for r in ranks_of(machine) if r.active and len(ranks_of(machine)) > 1)
    queues = ((r, r.running + r.receiving + r.waiting + r.preempted) for r in there)
    holders = [rank for rank, queue in queues if request in [each.index for each in queue]]
    if not (target := holders[0] if holders else idlest(machine)):
        return 0
    cluster.woken.add(target)
    cache = target.kv_cache
    if peer and not ranks_of(peer):
        return 0
    source = peer and max(ranks_of(peer), key=lambda rank: reach(rank.kv_cache, carrier))
    here = max(cache.hbm_hit(carrier), cache.carried(path)[0])
    depth = reach((source or target).kv_cache, carrier, here)
    if depth <= here or not cache.caches_prefixes:
        return 0
    carrier.path, carrier.hittable, carrier.prompt = path[:depth], depth, depth * cache.size
    carrier.fetch_from, carrier.admitted = source, cluster.now
    if not cache.admit(carrier, cluster.now, target.kind.max_batch_tokens):
        return 0

    def deliver():
        if carrier in target.kv_cache.carriers:
            cluster.woken.add(target)
            cache.carriers.remove(carrier)
            cache.receive(carrier)
            carrier.computed = min(carrier.hit * cache.size, carrier.tokens - 1)
            cache.free(carrier, keeps_reply=False)

    cache.carriers.append(carrier)
    cluster.calls.append((carrier.ready_at, deliver))
    return (carrier.hit - here) * cache.size


def own_part(pool, path):
    """The last of its cached blocks, back to one that is pinned or that another extends."""
    own = []
    for key in reversed(path[: pool.match(path)]):
        if pool.blocks[key].pins or any(k[:-1] == key and k not in own for k in pool.blocks):
            break
        own.append(key)
    return own


def let_go(pool, path, tier, written_to):
    for key in own_part(pool, path):
        checkpoint = pool.store.blocks.get(checkpoint_of(key))
        if checkpoint and tier:
            pool.store.drop(checkpoint_of(key))
        pool.store.blocks.pop(checkpoint_of(key), None)
        block = pool.blocks.pop(key)
        if tier and len(key) <= written_to:
            tier.take([key], block, pool.now)
    if tier:
        tier.trim(pool.now)


def swap(replica, sequence, path):
    cluster, cache = replica.cluster, replica.kv_cache
    path, (spec, tier) = path[: cache.pool.match(path)], cache.tiers[0]
    end = len(path) if cache.has_replies else min(len(path), len(sequence.path))
    held = len(path) - len(own_part(cache.pool, path))
    while held < end and cache.is_fresh(tier.blocks.get(path[held])):
        held += 1
    written_at = cluster.now
    if held < end:
        written_at = max(written_at, cache.tier_free_at[0]) + ticks(spec.block_s * (end - held))
        cache.tier_free_at[0] = written_at

    def written():
        cluster.woken.add(replica)
        let_go(replica.kv_cache.pool, path, tier, end)

    cluster.calls.append((written_at, written))


class Steerer(kvreplay.Scheduler):
    """Its answers follow from the time and from what it is shown."""

    @classmethod
    def with_only(cls, hooks, has_tiers):
        names = {"finish": "on_finish", "budget": "token_budget", "preempt": "preempt"}
        members = {names[each]: getattr(cls, f"_{each}") for each in hooks}
        actions = [kvreplay.KEEP, kvreplay.DROP, *[kvreplay.SWAP] * 2 * has_tiers]
        return type("Some", (cls,), members | {"hooks": hooks, "actions": actions})

    def _finish(self, request):
        return self.actions[(request.request + request.generated_tokens) % len(self.actions)]

    def _budget(self, replica):
        known = replica.now_s, len(replica.running), len(replica.waiting), replica.kv_used
        return budget_of(known, replica.max_batch_tokens)

    def _preempt(self, replica):
        return [
            each
            for each in replica.running
            if is_victim(replica.now_s, each.request, each.generated_tokens, each.preemptions)
        ]

    @classmethod
    def steer(cls, replica, now):
        budget, taken, pool = replica.kind.max_batch_tokens, [], replica.kv_cache.pool
        for each in [*replica.running] if "preempt" in cls.hooks else []:
            if is_victim(now / 1e12, each.index, len(each.token_times), each.preemptions):
                replica.running.remove(each)
                replica.take_back(each)
                taken.append(each)
        if "budget" in cls.hooks:
            counts = len(replica.running), len(replica.waiting + replica.preempted)
            budget = budget_of((now / 1e12, *counts, pool.capacity - pool.free - pool.idle), budget)
        return taken, budget

    @classmethod
    def after_finish(cls, replica, sequence):
        if "finish" not in cls.hooks:
            return
        cache = replica.kv_cache
        path = sequence.path_with_reply(cache.named(sequence, sequence.tokens))
        action = cls.actions[(sequence.index + sequence.output) % len(cls.actions)]
        if action is kvreplay.DROP:
            let_go(cache.pool, path, None, 0)
        elif action is kvreplay.SWAP and cache.tiers:
            swap(replica, sequence, path)


def budget_of(known, most):
    return min(most, Random(repr(known)).choice([1, 2, 5, 20, most]))


def is_victim(now_s, request, generated, preemptions):
    return preemptions < 3 and Random(repr((now_s, request, generated))).random() < 0.1

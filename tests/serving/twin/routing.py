"""The routers, which here ask every replica about every request."""

import random
from collections import defaultdict

from kvreplay.serving.routing.options import parse_router
from kvreplay.serving.routing.routers import scramble
from serving.twin.timer import step_ticks


class TwinRouter:
    def __init__(self, spec, replicas):
        self.name, self.options = parse_router(
            spec.router if isinstance(spec.router, str) else "random"
        )
        self.pool, self.seed = replicas, spec.seed
        self.rng, self.homes, self.last = random.Random(spec.seed), {}, -1
        self.sent = defaultdict(list)
        self.cold_order = [*replicas]

    @property
    def replicas(self):
        return [replica for replica in self.pool if replica.active]

    def route(self, sequence):
        replicas, name, options = self.replicas, self.name, self.options
        if name == "round-robin":
            later = [replica for replica in self.pool[self.last + 1 :] if replica.active]
            self.last = self.pool.index((later or replicas)[0])
            return self.pool[self.last]
        if name == "random":
            draws = iter(lambda: self.pool[int(self.rng.random() * len(self.pool))], None)
            return next(replica for replica in draws if replica.active)
        if name in ("kv-aware", "lmetric"):
            cost = self.kv_cost if name == "kv-aware" else lmetric_cost
            return self.cheapest(sequence, [cost(replica, sequence) for replica in replicas])
        if name == "llm-d":
            return self.affine(sequence) if hasattr(options, "affinity") else self.llmd(sequence)
        idlest = min(replicas, key=lambda replica: len(replica.load))
        if name == "sticky":
            if self.homes.get(sequence.conversation) not in replicas:
                self.homes[sequence.conversation] = idlest
            return self.homes[sequence.conversation]
        if name == "least-loaded":
            return idlest
        most, least = max(len(replica.load) for replica in replicas), len(idlest.load)
        if (
            most - least > options.balance_abs_threshold
            and most > options.balance_rel_threshold * least
        ):
            return idlest
        best = best_hit(replicas, sequence)
        match = best.kv_cache.worth(sequence) * best.size / sequence.prompt
        return best if match > options.cache_threshold else idlest

    def route_decode(self, sequence):
        if self.name == "cache-aware":
            return self.route(sequence)
        if self.name != "kv-aware":
            return min(self.replicas, key=lambda replica: len(replica.load))
        blocks = [sum(r.kv_cache.blocks(each.prompt) for each in r.load) for r in self.replicas]
        return self.cheapest(sequence, blocks)

    def cheapest(self, sequence, costs):
        salt = scramble(scramble(self.seed) ^ sequence.index)
        tickets = [scramble(salt + self.pool.index(replica)) for replica in self.replicas]
        return self.replicas[min(range(len(costs)), key=lambda n: (costs[n], tickets[n]))]

    def kv_cost(self, replica, sequence):
        options, cache = self.options, replica.kv_cache
        hit = cache.worth(
            sequence, lambda t: options.host_weight if t.name == "host" else options.disk_weight
        )
        prefill = (
            queued_tokens(replica) + sequence.prompt - options.overlap_credit * replica.size * hit
        )
        active = replica.distinct_blocks(sequence)
        return (
            options.prefill_load_scale * max(0, prefill) + active * replica.size * replica.decodes
        )

    def affine(self, sequence):
        options, replicas, head = self.options, self.replicas, sequence.path
        hits = {r: len(set().union(*self.sent[r]).intersection(head)) for r in replicas}
        warm = [r for r in replicas if hits[r] / max(1, len(head)) >= options.affinity]
        least = min(map(queued_tokens, replicas))
        if not warm or min(map(queued_tokens, warm)) - least > options.penalty_tokens:
            warm = replicas
        costs = [
            queued_tokens(r) - hits[r] * r.size if r in warm else float("inf") for r in replicas
        ]
        return self.remember(self.cheapest(sequence, costs), head)

    def remember(self, best, head):
        sent = self.sent[best]
        sent.append(head)
        room = max([best.kv_cache.pool.capacity, *(t.capacity_blocks for t in best.kind.tiers)])
        while len(set().union(*sent)) > room and len(sent) > 1:
            del sent[0]
        return best

    def llmd(self, sequence):
        options, replicas = self.options, self.replicas
        head = sequence.path[: replicas[0].kv_cache.blocks(options.guess_tokens)]
        if options.guess_tokens:
            hits = [len(set().union(*self.sent[r]).intersection(head)) for r in replicas]
            prefix = [hit / max(1, len(head)) for hit in hits]
        else:
            hits = [replica.kv_cache.worth(sequence) for replica in replicas]
            prefix = from_least_to_most(hits)
        cold = 0.0 if any(hits) else options.cold / max(1, len(self.pool) - 1)
        waiting = from_least_to_most([replica.left_waiting for replica in replicas])
        pools = [replica.kv_cache.pool for replica in replicas]
        used = [(pool.capacity - pool.free - pool.idle) / pool.capacity for pool in pools]
        costs = [
            cold * self.cold_order.index(replica)
            - (options.prefix * p + options.queue * (1 - w) + options.kv * (1 - u))
            for replica, p, w, u in zip(replicas, prefix, waiting, used, strict=True)
        ]
        best = self.remember(self.cheapest(sequence, costs), head)
        if not any(hits):
            self.cold_order.remove(best)
            self.cold_order.append(best)
        return best


def from_least_to_most(values):
    return [(value - min(values)) / (max(values) - min(values) or 1) for value in values]


def queued_tokens(replica):
    return sum(each.queued_tokens for each in replica.load)


def lmetric_cost(replica, sequence):
    new = max(1, sequence.prompt - replica.kv_cache.worth(sequence) * replica.size)
    return (queued_tokens(replica) + new) * (len(replica.load) + 1)


def best_hit(replicas, sequence):
    return min(replicas, key=lambda replica: (-replica.kv_cache.worth(sequence), len(replica.load)))


def local_replica(decode, sequence, spec):
    """Under conditional PD, the decode replica that prefills this itself, if one does."""
    decode, most_new_tokens = [each for each in decode if each.active], spec.local_prefill
    if not (decode and most_new_tokens):
        return None
    replica = best_hit(decode, sequence)
    cached = min(replica.kv_cache.hit(sequence) * replica.size, sequence.prompt - 1)
    new = sequence.prompt - cached
    if most_new_tokens >= 0:
        return new <= most_new_tokens and replica
    one_step = new <= replica.kind.max_batch_tokens
    chunk = (cached, new, sequence.prompt)
    return one_step and step_ticks(replica.kind.table, [chunk], [])[1] and replica

"""The routers, which here ask every replica about every request."""

import random

from serving.twin.timer import step_ticks


class TwinRouter:
    def __init__(self, name, replicas, seed):
        self.name, self.replicas = name, replicas
        self.rng, self.homes, self.routed = random.Random(seed), {}, 0

    def route(self, sequence):
        replicas, name = self.replicas, self.name
        self.routed += 1
        if name == "round-robin":
            return replicas[(self.routed - 1) % len(replicas)]
        if name == "random":
            return replicas[int(self.rng.random() * len(replicas))]
        if name == "kv-aware":
            return min(replicas, key=lambda replica: kv_cost(replica, sequence))
        idlest = min(replicas, key=lambda replica: len(replica.load))
        if name == "sticky":
            return self.homes.setdefault(sequence.conversation, idlest)
        most, least = max(len(replica.load) for replica in replicas), len(idlest.load)
        if name == "least-loaded" or (most - least > 64 and most > 1.5 * least):
            return idlest
        best = best_hit(replicas, sequence)
        return best if best.kv_cache.worth(sequence) * best.size / sequence.prompt > 0.3 else idlest


def kv_cost(replica, sequence):
    cache, size = replica.kv_cache, replica.size
    new = max(0, sequence.prompt - cache.worth(sequence) * size)
    return new + sum(each.queued_tokens + cache.blocks(each.prompt) * size for each in replica.load)


def best_hit(replicas, sequence):
    return min(replicas, key=lambda replica: (-replica.kv_cache.worth(sequence), len(replica.load)))


def local_replica(decode, sequence, most_new_tokens):
    """Under conditional PD, the decode replica that prefills this itself, if one does."""
    replica = best_hit(decode, sequence)
    cached = min(replica.kv_cache.hit(sequence) * replica.size, sequence.prompt - 1)
    new = sequence.prompt - cached
    if most_new_tokens >= 0:
        return new <= most_new_tokens and replica
    one_step = new <= replica.kind.max_batch_tokens
    chunk = (cached, new, sequence.prompt)
    return one_step and step_ticks(replica.kind.table, [chunk], [])[1] and replica

"""Each built-in router, written again on the public interface, places every request alike."""

from collections import Counter, deque
from random import Random

import numpy as np
import pytest

import kvreplay


def idlest(replicas):
    return np.where(replicas.active, replicas.requests, np.inf).argmin()


def scaled(values, active):
    least, most = values[active].min(), values[active].max()
    return (values - least) / max(1, most - least)


class KvAware(kvreplay.Router):
    tier_weights = (0.75, 0.25)

    def __init__(self, decodes):
        self.decodes = decodes

    def route(self, request, replicas):
        prefill = replicas.prefill_tokens + request.input_tokens - replicas.cached_tokens
        active = replicas.distinct_blocks * replicas.block_size
        return replicas.cheapest(prefill + active * self.decodes)

    def route_decode(self, request, replicas):
        return replicas.cheapest(replicas.blocks)


class DecodesOnIdlest(kvreplay.Router):
    def route_decode(self, request, replicas):
        return int(replicas.requests.argmin())


class CacheAware(DecodesOnIdlest):
    def route(self, request, replicas):
        places, load, cached = (
            np.flatnonzero(replicas.active),
            replicas.requests,
            replicas.cached_tokens,
        )
        least, most = load[places].min(), load[places].max()
        best = min(places, key=lambda place: (-cached[place], load[place]))
        is_uneven = most - least > 64 and most > 1.5 * least
        return idlest(replicas) if is_uneven or cached[best] / request.input_tokens <= 0.3 else best

    route_decode = route


class Llmd(DecodesOnIdlest):
    def __init__(self, room_blocks=0):
        self.room_blocks, self.sent = room_blocks, None

    def route(self, request, replicas):
        count, ids = len(replicas), request.block_ids
        if self.sent is None:
            self.sent, self.turns = [(deque(), Counter()) for _ in range(count)], [*range(count)]
        hits = np.array([sum(each in held for each in ids) for _, held in self.sent])
        score = 3 * (hits / max(1, len(ids))) + 2 * (
            1 - scaled(replicas.left_waiting, replicas.active)
        )
        score += 2 * (1 - replicas.kv_used / replicas.kv_capacity)
        is_cold = not hits[replicas.active].any()
        best = replicas.cheapest(is_cold * 2 / (count - 1) * np.argsort(self.turns) - score)
        prompts, held = self.sent[best]
        prompts.append(ids)
        held.update(ids)
        while len(held) > max(self.room_blocks, replicas.kv_capacity[best]) and len(prompts) > 1:
            held -= Counter(prompts.popleft())
        if is_cold:
            self.turns.append(self.turns.pop(self.turns.index(best)))
        return best


class LMetric(DecodesOnIdlest):
    def route(self, request, replicas):
        new = np.maximum(1, request.input_tokens - replicas.cached_tokens)
        return replicas.cheapest((replicas.prefill_tokens + new) * (replicas.requests + 1))


class Sticky(DecodesOnIdlest):
    def __init__(self):
        self.homes = {}

    def route(self, request, replicas):
        home = self.homes.get(request.conversation)
        if home is None or not replicas.active[home]:
            home = self.homes[request.conversation] = idlest(replicas)
        return home


class LeastLoaded(DecodesOnIdlest):
    def route(self, request, replicas):
        return idlest(replicas)


class RoundRobin(DecodesOnIdlest):
    last = -1

    def route(self, request, replicas):
        places = np.flatnonzero(replicas.active)
        self.last = min(places, key=lambda place: (place <= self.last, place))
        return self.last


class AtRandom(DecodesOnIdlest):
    def __init__(self):
        self.rng = Random(0)

    def route(self, request, replicas):
        while not replicas.active[place := int(self.rng.random() * len(replicas))]:
            pass
        return place


CASES = {
    "plain": {"layout": "colocated"},
    "split": {"layout": "3p2d"},
    "late, with a tier and a failure": {
        "layout": "colocated",
        "router_delay": "500ms",
        "tier": "host:300blocks",
        "fail": "30s:1:20s",
    },
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(
    "name",
    "kv-aware cache-aware llm-d:prefix=3 lmetric sticky least-loaded round-robin random".split(),  # noqa: SIM905
)
def test_a_copy_gives_the_built_ins_figures_for_every_request(demo, case, name):
    options = {"gpus": 5, "speedup": 5, "kv_pool": "8GB", **CASES[case]}
    copies = {
        "kv-aware": KvAware(decodes=case != "split"),
        "cache-aware": CacheAware,
        "llm-d:prefix=3": Llmd(300 if "tier" in options else 0),
        "lmetric": LMetric,
        "sticky": Sticky,
        "least-loaded": LeastLoaded,
        "round-robin": RoundRobin,
        "random": AtRandom,
    }
    ours, theirs = (kvreplay.run(demo, router=each, **options) for each in (copies[name], name))
    assert ours.latencies[options["layout"]].equals(theirs.latencies[options["layout"]])

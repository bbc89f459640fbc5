"""One random plug-in, written twice: for the public interface, and for the twin.

Both draw the same numbers as long as they are asked the same questions in the same order, and both
write down all that they are shown.
"""

from random import Random

import kvreplay

ROLES = {1: ["colocated"], 2: ["prefill", "decode"]}


class Script:
    def __init__(self, seed, pools):
        self.rng, self.pools, self.seen = Random(seed), pools, []
        self.tick = self.rng.choice([30, 70]) * 10**9
        self.changes_left = self.rng.choice([0, 4, 12])

    def answer(self, replicas, may_hold=True):
        """A kind of answer, a replica, and another."""
        kinds = ["go"] * 6 + ["fetch"] * 3 + ["reject"] + ["hold"] * 3 * may_hold
        return self.rng.choice(kinds), self.rng.randrange(replicas), self.rng.randrange(replicas)

    def new_roles(self, kind, roles, at_start):
        """A change at random. Once those are used up, every machine returns to its first role."""
        if self.changes_left == 0:
            return [(n, role, 0) for n, role in enumerate(at_start) if kind == "tick"]
        if self.rng.random() > 0.3:
            return []
        self.changes_left -= 1
        role = self.rng.choice([None, *range(self.pools)])
        # Under PD one machine goes on decoding, or prefills could wait for their own to drain.
        return [(self.rng.randrange(roles + 1 - self.pools), role, self.rng.choice([0, 0, 20]))]


class ScriptedRouter(kvreplay.Router):
    def __init__(self, seed, pools):
        self.script, self.at_start = Script(seed, pools), None
        self.tick_s = self.script.tick / 1e12

    def look(self, replicas):
        names = "requests prefill_tokens blocks distinct_blocks cached_tokens waiting left_waiting"
        columns = [
            getattr(replicas, name) for name in f"{names} running kv_used active ids".split()
        ]
        self.script.seen.append((replicas.now_s, list(zip(*map(list, columns), strict=True))))

    def route(self, request, replicas):
        self.script.seen.append(request.request)
        self.look(replicas)
        kind, place, source = self.script.answer(len(replicas))
        answers = {"hold": kvreplay.HOLD, "reject": kvreplay.REJECT, "go": place}
        return answers.get(kind, kvreplay.Place(place, fetch_from=source))

    def route_decode(self, request, replicas):
        return self.script.answer(len(replicas))[1]

    def on_event(self, event, cluster):
        script, names = self.script, ROLES[self.script.pools]
        script.seen.append(
            (event.kind, event.now_s, event.request and event.request.request, event.replica)
        )
        views = [cluster.prefill, cluster.decode][: script.pools]
        first = {number: pool for pool, view in enumerate(views) for number in view.ids.tolist()}
        self.at_start = self.at_start or [first[number] for number in sorted(first)]
        for number, role, ms in script.new_roles(event.kind, len(cluster.roles), self.at_start):
            cluster.set_role(number, "off" if role is None else names[role], ms / 1e3)
        for request in cluster.held[:2]:
            cluster.dispatch(request, self.route(request, cluster.prefill.about(request)))


class TwinScript(Script):
    def route(self, cluster, sequence):
        self.seen += [sequence.index, (cluster.now / 1e12, look(cluster.prefill, sequence))]
        kind, place, source = self.answer(len(cluster.prefill))
        if kind in ("hold", "reject"):
            return kind
        replica = active_or_idlest(cluster.prefill, place)
        if kind == "fetch" and replica not in (None, cluster.prefill[source]):
            sequence.fetch_from = cluster.prefill[source]
        return replica

    def route_decode(self, cluster, sequence):
        return active_or_idlest(cluster.decode, self.answer(len(cluster.decode))[1])

    def hear(self, cluster, kind, time, request, replica):
        self.seen.append((kind, time / 1e12, request, replica))
        fleet = cluster.fleet
        for number, role, ms in self.new_roles(kind, len(fleet.roles), fleet.roles):
            fleet.set_role(number, role, ms * 10**9, cluster.now)
        for sequence in cluster.held[:2]:
            if (choice := self.route(cluster, sequence)) != "hold":
                cluster.held.remove(sequence)
                cluster.send(sequence, choice, cluster.now)


def active_or_idlest(replicas, place):
    if replicas[place].active:
        return replicas[place]
    return min((r for r in replicas if r.active), key=lambda r: len(r.load), default=None)


def look(replicas, sequence):
    """What `kvreplay.Replicas` should show, a row a replica."""
    return [
        (
            len(each.load),
            sum(other.queued_tokens for other in each.load),
            sum(each.kv_cache.blocks(other.prompt) for other in each.load),
            each.distinct_blocks(sequence),
            min(each.kv_cache.worth(sequence) * each.size, sequence.prompt),
            len(each.waiting + each.preempted),
            each.left_waiting,
            len(each.running + each.receiving),
            each.kv_cache.pool.capacity - each.kv_cache.pool.free - each.kv_cache.pool.idle,
            each.active,
            each.group.machine.number,
        )
        for each in replicas
    ]


class ByTheClock(kvreplay.QueueOrder):
    """Its choice changes with time alone, so no step may be skipped while it has one to make."""

    def priority(self, request, cached_tokens):
        return request.input_tokens % 3

    def pick(self, waiting, now_s):
        return round(now_s * 1e3) % len(waiting)


class KeepsTheReused(kvreplay.EvictionPolicy):
    def keep_s(self, prefix):
        return 0.05 * (prefix.uses % 3)

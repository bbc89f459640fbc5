"""The slow, obvious simulator: every step is run, and every quantity is counted afresh."""

import random
from dataclasses import dataclass, field

from caches.twin_cache import TwinTier, prefixes
from serving.twin_replica import TwinReplica
from serving.twin_timer import front_end_ticks, step_ticks


@dataclass(eq=False)
class TwinJob:
    index: int
    path: list
    hittable: int
    prompt: int
    output: int
    known: int
    measured: bool
    due: int | None = None
    arrival: int | None = None
    admitted: int | None = None
    prefill: int | None = None
    finish: int | None = None
    closed: bool = False
    source: TwinReplica | None = None
    decoding: bool = False
    computed: int = 0
    cached_tokens: int = 0
    queue: int = 0
    transfer: int = 0
    replicas: list = field(default_factory=list)
    token_times: list = field(default_factory=list)


class TwinCluster:
    def __init__(self, rows, workload, spec):
        self.workload, self.spec, self.size = workload, spec, workload.block_size
        lengths = zip(workload.input_tokens.tolist(), workload.output_tokens.tolist(), strict=True)
        self.jobs = [
            TwinJob(i, prefixes(ids), hittable, n, m, n, i >= workload.warmup_requests)
            for i, ((ids, hittable, _), (n, m)) in enumerate(zip(rows, lengths, strict=True))
        ]
        self.replicas = []
        shared = [TwinTier(tier.capacity_blocks) for tier in spec.prefill.tiers]
        self.prefill = self.add_replicas(spec.prefill, shared, spec.decode is None)
        self.decode = self.add_replicas(spec.decode, shared, True) if spec.decode else []
        self.ever_held, self.homes, self.routed = set(), {}, 0
        self.rng = random.Random(spec.seed)
        self.preemptions = self.once_cached_tokens = self.elsewhere_tokens = 0
        self.tier_tokens = [0] * len(shared)
        turns = workload.previous_turn
        self.previous = [-1] * len(rows) if turns is None else turns.tolist()
        self.openers = [job for job in self.jobs if self.previous[job.index] < 0]
        for job in self.openers[: workload.clients or None]:
            job.due = 0 if workload.clients else int(workload.arrival[job.index])
        del self.openers[: workload.clients or None]

    def add_replicas(self, kind, shared, decodes):
        for _ in range(kind.replicas):
            pairs = zip(kind.tiers, shared, strict=True)
            tiers = [common if t.shared else TwinTier(t.capacity_blocks) for t, common in pairs]
            self.replicas.append(TwinReplica(self, kind, tiers, decodes))
        return self.replicas[-kind.replicas :]

    def run(self):
        while True:
            times = [job.due for job in self.jobs] + [r.step_end for r in self.replicas]
            times += [job.ready_at for replica in self.replicas for job in replica.receiving]
            if all(time is None for time in times):
                return self
            self.instant(min(time for time in times if time is not None))

    def instant(self, now):
        self.woken = set()
        for replica in self.replicas:
            replica.pool.advance(now)
        for replica in self.replicas:
            if replica.step_end == now:
                self.woken.add(replica)
                for job in replica.finish_step(now):
                    self.leave(job, replica, now)
        for job in self.jobs:
            if job.replicas and job in job.replicas[-1].receiving and job.ready_at == now:
                self.receive(job)
        while due := [job for job in self.jobs if job.due == now]:
            self.arrive(due[0], now)
        for replica in self.replicas:
            if replica.step_end is None and replica in self.woken:
                for job in replica.start_step(now):
                    self.explain_miss(job, replica)

    def arrive(self, job, now):
        job.due, job.arrival = None, now
        pools = [self.prefill, self.decode] if self.decode and job.output else [self.prefill]
        if not all(pool[0].can_serve(job) for pool in pools):
            self.close(job, now)
            return
        replica = (len(pools) == 2 and self.local_replica(job)) or self.route(job)
        self.enqueue(job, replica, now)
        job.owed = job.size_on_joining

    def enqueue(self, job, replica, now):
        job.since, job.size_on_joining = now, max(0, job.prompt - replica.reach(job) * self.size)
        job.replicas.append(replica)
        replica.waiting.append(job)
        replica.load.append(job)
        self.woken.add(replica)

    def local_replica(self, job):
        replica = best_cached(self.decode, job)
        cached = min(replica.reach(job) * self.size, job.prompt - 1)
        new = job.prompt - cached
        if self.spec.local_prefill >= 0:
            return new <= self.spec.local_prefill and replica
        one_step = new <= replica.kind.max_batch_tokens
        chunk = (cached, new, job.prompt)
        return one_step and step_ticks(replica.kind.table, [chunk], [])[1] and replica

    def route(self, job):
        replicas, name = self.prefill, self.spec.router
        self.routed += 1
        if name == "round-robin":
            return replicas[(self.routed - 1) % len(replicas)]
        if name == "random":
            return replicas[int(self.rng.random() * len(replicas))]
        if name == "kv-aware":
            return min(replicas, key=lambda replica: self.kv_cost(replica, job))
        idlest = least_loaded(replicas)
        if name == "sticky":
            return self.homes.setdefault(self.workload.conversation[job.index], idlest)
        most, least = max(len(r.load) for r in replicas), len(idlest.load)
        if name == "least-loaded" or (most - least > 64 and most > 1.5 * least):
            return idlest
        best = best_cached(replicas, job)
        return best if best.credit(job) * self.size / job.prompt > 0.3 else idlest

    def kv_cost(self, replica, job):
        new = max(0, job.prompt - replica.credit(job) * self.size)
        return new + sum(j.owed + replica.blocks(j.prompt) * self.size for j in replica.load)

    def leave(self, job, replica, now):
        if not job.token_times:
            job.source, job.held = replica, (job.pinned, job.blocks + job.state - job.pinned)
            self.enqueue(job, least_loaded(self.decode), now)
            return
        replica.load.remove(job)
        handed_over = len(job.replicas) > 1
        job.finish = now + front_end_ticks(replica.kind.table, job.prompt, handed_over)
        self.close(job, job.finish)

    def receive(self, job):
        job.replicas[-1].receive(job)
        self.woken.add(job.replicas[-1])
        if job.source:
            pinned, private = job.held
            job.source.pool.release(job.path[:pinned], private)
            job.source.load.remove(job)
            self.woken.add(job.source)
            job.source = None

    def close(self, job, now):
        job.closed, workload = True, self.workload
        for later in self.jobs:
            if self.previous[later.index] == job.index:
                think, stamp = int(workload.think[later.index]), int(workload.arrival[later.index])
                keeps_its_time = think < 0 and not workload.clients
                later.due = max(now, stamp) if keeps_its_time else now + max(think, 0)
        family = [j for j in self.jobs if self.opener(j.index) == self.opener(job.index)]
        if self.openers and all(member.closed for member in family):
            self.openers.pop(0).due = now

    def opener(self, index):
        return index if self.previous[index] < 0 else self.opener(self.previous[index])

    def explain_miss(self, job, replica):
        others = self.replicas if self.spec.local_prefill else self.prefill
        best = max([job.arriving] + [r.reach(job) for r in others if r is not replica])
        once, there, here = (
            min(blocks * self.size, job.prompt) * job.measured
            for blocks in (job.once_cached, best, job.arriving)
        )
        self.once_cached_tokens += once
        self.elsewhere_tokens += there - here


def least_loaded(replicas):
    return min(replicas, key=lambda replica: len(replica.load))


def best_cached(replicas, job):
    return min(replicas, key=lambda replica: (-replica.credit(job), len(replica.load)))

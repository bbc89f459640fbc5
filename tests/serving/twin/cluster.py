"""The slow, obvious simulator: every step is run, and every quantity is counted afresh."""

from caches.twin_cache import TwinTier, prefixes
from serving.twin.recorder import TwinRecorder
from serving.twin.replica import TwinReplica
from serving.twin.routing import TwinRouter, local_replica
from serving.twin.sequence import TwinSequence
from serving.twin.sglang import TwinSglangReplica
from serving.twin.timer import front_end_ticks, ranks_step_ticks, ticks


class TwinGroup:
    """The ranks that step together. Here, as to a router, each of them is a replica."""

    def __init__(self, index, ranks):
        self.index, self.ranks, self.step_end = index, ranks, None
        self.decode_ticks = 0  # of the last step of decodes alone that started
        for rank in ranks:
            rank.group = self


class TwinCluster:
    def __init__(self, rows, workload, spec):
        self.workload, self.spec, self.size = workload, spec, workload.block_size
        columns = (workload.input_tokens, workload.output_tokens, workload.conversation)
        columns, warmup = (*columns, workload.prompts.cacheable), workload.warmup_requests
        self.sequences = [
            TwinSequence(i, prefixes(ids[:own]), hittable, n, m, i >= warmup, talk, ids[own:])
            for i, ((ids, hittable, _), n, m, talk, own) in enumerate(
                zip(rows, *(column.tolist() for column in columns), strict=True)
            )
        ]
        self.recorder = TwinRecorder(self.size, len(spec.prefill.tiers))
        self.replicas, self.groups, self.ever_held, self.ever_saved = [], [], set(), set()
        shared = [TwinTier(tier.capacity_blocks) for tier in spec.prefill.tiers]
        self.prefill = self.add_replicas(spec.prefill, shared, spec.decode is None)
        self.decode = self.add_replicas(spec.decode, shared, True) if spec.decode else []
        self.router = TwinRouter(spec, self.prefill)
        self.decode_router = TwinRouter(spec, self.decode)
        turns = workload.previous_turn
        self.previous = [-1] * len(rows) if turns is None else turns.tolist()
        self.openers = [each for each in self.sequences if self.previous[each.index] < 0]
        for sequence in self.openers[: workload.clients or None]:
            sequence.due = 0 if workload.clients else int(workload.arrival[sequence.index])
        del self.openers[: workload.clients or None]

    def add_replicas(self, kind, shared, decodes):
        for _ in range(kind.replicas * kind.ranks):
            pairs = zip(kind.tiers, shared, strict=True)
            tiers = [common if t.shared else TwinTier(t.capacity_blocks) for t, common in pairs]
            scheduler = TwinSglangReplica if self.spec.scheduler == "sglang" else TwinReplica
            self.replicas.append(scheduler(self, kind, tiers, decodes))
            if len(self.replicas) == sum(len(each.ranks) for each in self.groups) + kind.ranks:
                self.groups.append(TwinGroup(len(self.groups), self.replicas[-kind.ranks :]))
        return self.replicas[-kind.replicas * kind.ranks :]

    def run(self):
        while True:
            times = [each.due for each in self.sequences] + [g.step_end for g in self.groups]
            times += [each.ready_at for replica in self.replicas for each in replica.receiving]
            if all(time is None for time in times):
                return self
            self.instant(min(time for time in times if time is not None))

    def instant(self, now):
        self.woken = set()
        for replica in self.replicas:
            replica.kv_cache.pool.advance(now)
        for group in [group for group in self.groups if group.step_end == now]:
            group.step_end = None
            for replica in group.ranks:
                self.woken.add(replica)
                for sequence in replica.finish_step(now):
                    self.leave(sequence, replica, now)
        for each in self.sequences:
            if each.replicas and each in each.replicas[-1].receiving and each.ready_at == now:
                self.receive(each)
        while due := [each for each in self.sequences if each.due == now]:
            self.arrive(due[0], now)
        for group in self.groups:
            if group.step_end is None and self.woken.intersection(group.ranks):
                self.start_step(group, now)

    def start_step(self, group, now):
        admitted = [(each, rank) for rank in group.ranks for each in rank.schedule(now)]
        if any(rank.batch for rank in group.ranks):
            work = [(rank.chunks, rank.contexts) for rank in group.ranks]
            duration, memory_bound = ranks_step_ticks(group.ranks[0].kind.table, work)
            group.step_end = now + duration
            if not any(rank.chunks for rank in group.ranks):
                group.decode_ticks = duration
            self.recorder.busy[group.index, bool(memory_bound)] += duration
        for sequence, rank in admitted:
            self.explain_miss(sequence, rank)

    def arrive(self, sequence, now):
        sequence.due, sequence.arrival = None, now
        pools = [self.prefill, self.decode] if self.decode and sequence.output else [self.prefill]
        if not all(pool[0].kv_cache.fits(sequence, pool[0].decodes) for pool in pools):
            self.close(sequence, now)
            return
        local = len(pools) == 2 and local_replica(self.decode, sequence, self.spec.local_prefill)
        self.dispatch(sequence, local or self.router.route(sequence), now)
        sequence.queued_tokens = sequence.size_on_joining

    def dispatch(self, sequence, replica, now):
        cached = replica.kv_cache.hit(sequence) * self.size
        sequence.queued_at, sequence.size_on_joining = now, max(0, sequence.prompt - cached)
        if any(rank.running for rank in replica.group.ranks):
            table = replica.kind.table
            steps = table.hand_over_steps if sequence.replicas else table.arrival_steps
            sequence.unseen += ticks(steps * replica.group.decode_ticks / 1e12)
        sequence.replicas.append(replica)
        replica.waiting.append(sequence)
        replica.load.append(sequence)
        self.woken.add(replica)

    def leave(self, sequence, replica, now):
        if not sequence.token_times:
            replica.kv_cache.hand_over(sequence)
            sequence.source, sequence.held_at_source = replica, replica.kv_cache.held(sequence)
            self.dispatch(sequence, self.decode_router.route_decode(sequence), now)
            return
        replica.load.remove(sequence)
        handed_over = len(sequence.replicas) > 1
        sequence.finish = now + front_end_ticks(replica.kind.table, sequence.prompt, handed_over)
        sequence.finish += sequence.unseen
        self.close(sequence, sequence.finish)

    def receive(self, sequence):
        sequence.replicas[-1].receive(sequence)
        self.woken.add(sequence.replicas[-1])
        if source := sequence.source:
            source.kv_cache.release(*sequence.held_at_source)
            source.load.remove(sequence)
            self.woken.add(source)
            sequence.source = None

    def close(self, sequence, now):
        sequence.closed, workload = True, self.workload
        for later in self.sequences:
            if self.previous[later.index] == sequence.index:
                think, stamp = int(workload.think[later.index]), int(workload.arrival[later.index])
                keeps_its_time = think < 0 and not workload.clients
                later.due = max(now, stamp) if keeps_its_time else now + max(think, 0)
        opener = self.opener(sequence.index)
        family = [each for each in self.sequences if self.opener(each.index) == opener]
        if self.openers and all(member.closed for member in family):
            self.openers.pop(0).due = now

    def opener(self, index):
        return index if self.previous[index] < 0 else self.opener(self.previous[index])

    def explain_miss(self, sequence, replica):
        has_replies = self.workload.prompts.with_reply is not None
        others = self.replicas if self.spec.local_prefill or has_replies else self.prefill
        hits = [other.kv_cache.hit(sequence) for other in others if other is not replica]
        longest = min(max(hits, default=0), sequence.once_cached)
        self.recorder.explained_miss(sequence, max(sequence.hit, longest))

"""One rank's scheduler, which runs every step."""

from serving.twin.hybrid import TwinHybridKVCache
from serving.twin.kv_cache import TwinKVCache
from serving.twin.paged import TwinPagedKVCache


class TwinReplica:
    def __init__(self, cluster, kind, tiers, decodes):
        self.spec, self.recorder, self.size = cluster.spec, cluster.recorder, cluster.size
        self.cluster, self.kind, self.decodes, self.tiers = cluster, kind, decodes, tiers
        self.load = []  # routed here and not finished
        self.kv_cache = None
        self.reset()

    def reset(self):
        """As a new process. Transfers that are under way still occupy its links."""
        old, self.active = self.kv_cache, False
        for spec, tier in zip(self.kind.tiers, self.tiers, strict=True):
            if not spec.shared:
                tier.blocks = {}
                if self.cluster.is_ranked:
                    tier.ghosts.blocks = {}
        manager, hybrid = TwinKVCache, self.kind.hybrid
        if hybrid:
            manager = TwinHybridKVCache if hybrid.own_pool or hybrid.chunked else TwinPagedKVCache
        self.kv_cache = new = manager(self.cluster, self.kind, self.tiers)
        new.pool.advance(getattr(self.cluster, "now", 0))
        if old:
            new.tier_free_at, new.link_free_at = old.tier_free_at, old.link_free_at
            new.received = old.received
        self.preempted, self.waiting, self.receiving, self.running = [], [], [], []
        self.batch = {}  # sequence -> new tokens
        self.launched = None  # where steps are scheduled ahead: sequence -> its chunk's end, or 0
        self.left_waiting = 0

    def withdraw(self, sequence):
        if sequence in self.receiving + self.running:
            self.kv_cache.free(sequence, keeps_reply=False)
        self.let_go(sequence)

    def let_go(self, sequence):
        sequence.in_flight = 0
        (self.launched or {}).pop(sequence, None)
        for holders in (self.receiving, self.running, self.preempted, self.waiting):
            if sequence in holders:
                holders.remove(sequence)

    def join_queue(self, sequence):
        sequence.size_on_joining = max(0, sequence.prompt - self.kv_cache.hit(sequence) * self.size)
        self.waiting.append(sequence)

    def distinct_blocks(self, sequence):
        together = [*self.load, sequence]
        shareable = len({key for each in together for key in each.path})
        return shareable + sum(self.kv_cache.blocks(e.prompt) - len(e.path) for e in together)

    @property
    def chunks(self):
        work = self.batch.items()
        return [(each.computed - new, new, each.tokens) for each, new in work if not each.decoding]

    @property
    def contexts(self):
        return [each.computed for each in self.batch if each.decoding]

    def budget(self):
        return self.token_budget - sum(self.batch.values())

    def schedule(self, now):
        """The sequences admitted for the first time."""
        self.batch, self.may_admit = {}, True
        self.kv_cache.new_step()
        self.token_budget = most = self.kind.max_batch_tokens
        taken = []
        if self.spec.steering and (self.running or self.waiting or self.preempted):
            taken, self.token_budget = self.spec.steering.source.steer(self, now)
        self.kv_cache.step_tokens = self.token_budget
        first_admitted = self.fill_batch(now)
        self.kv_cache.step_tokens = most
        for each in taken:
            self.join_queue(each)
        if (taken or self.token_budget < most) and not self.batch and self.launched is None:
            self.token_budget = most
            first_admitted += self.fill_batch(now)
        self.work = self.chunks, self.contexts
        self.left_waiting = len(self.preempted) + len(self.waiting)
        return first_admitted

    def step_ends(self):
        scheduled = [each for each in self.running if each in self.batch]
        return {each: 0 if each.decoding else each.computed for each in scheduled}

    def launch(self):
        self.launched = self.step_ends()
        for each, end in self.launched.items():
            each.in_flight = self.batch[each]
            if end:
                self.launch_chunk(each)

    def launch_chunk(self, sequence):
        sequence.decoding = sequence.computed == sequence.tokens and self.samples(sequence)

    def samples(self, sequence):
        return self.decodes or sequence.output == 0

    def knows_length(self, sequence):
        return self.cluster.workload.has_exact_lengths or sequence.output == 0

    def is_ending(self, sequence):
        is_last = len(sequence.token_times) + 1 >= sequence.output
        return sequence.decoding and sequence.in_flight and is_last and self.knows_length(sequence)

    def budget_for(self, sequence):
        return 0 if self.is_ending(sequence) else self.budget()

    def fill_batch(self, now):
        self.run([*self.running])
        return self.admit(now)

    def run(self, sequences):
        for sequence in sequences:
            budget = self.budget_for(sequence) if sequence in self.running else 0
            new = budget > 0 and self.kv_cache.chunk(sequence, budget)
            while new and sequence in self.running:
                if self.kv_cache.allocate_slots(sequence, sequence.computed + new):
                    self.add_to_batch(sequence, new)
                    break
                victim = self.running[-1]
                if len({each.priority for each in self.cluster.sequences}) > 1:
                    victim = max(reversed(self.running), key=lambda e: (e.priority, e.queued_at))
                self.running.remove(victim)
                self.preempt(victim)

    def add_to_batch(self, sequence, new):
        self.batch[sequence] = new
        sequence.computed += new
        sequence.hashed = min(sequence.computed, sequence.tokens)
        if not sequence.decoding:
            self.chunk_scheduled(sequence)

    def chunk_scheduled(self, sequence):
        self.kv_cache.scheduled(sequence)

    def preempt(self, victim):
        victim.computed -= self.batch.pop(victim, 0)
        self.take_back(victim)
        self.requeue(victim)
        self.may_admit = False

    def take_back(self, victim):
        self.cluster.tell("preempted", victim, self.group)
        self.release(victim)
        victim.decoding, victim.preemptions = False, victim.preemptions + 1
        self.recorder.preemptions += victim.measured

    def requeue(self, victim):
        self.preempted.insert(0, victim)

    def release(self, victim):
        self.kv_cache.cache_reply(victim, max(victim.hashed, victim.computed - victim.in_flight))
        self.kv_cache.free(victim, keeps_reply=False)
        victim.in_flight *= victim.decoding

    def takes_more(self):
        return len(self.running) + len(self.receiving) < self.kind.max_seqs

    def try_to_admit(self, sequence, now):
        return self.kv_cache.admit(sequence, now, self.budget())

    def head(self):
        first = min(each.priority for each in self.preempted + self.waiting)
        if preempted := [each for each in self.preempted if each.priority == first]:
            return preempted[0]
        waiting, order = [each for each in self.waiting if each.priority == first], self.spec.queue
        if order == "shortest-job":
            return min(waiting, key=lambda sequence: sequence.size_on_joining)
        if order == "longest-prefix" and len(waiting) <= 128:
            return max(waiting, key=self.kv_cache.hbm_hit)
        if not isinstance(order, str):  # `ByTheClock`
            waiting.sort(key=lambda sequence: sequence.prompt % 3)
            return waiting[round(self.cluster.now / 1e12 * 1e3) % len(waiting)]
        return waiting[0]

    def admit(self, now):
        first_admitted = []
        while (self.preempted or self.waiting) and self.may_admit and self.budget() > 0:
            sequence = self.head()
            is_new = sequence.admitted is None and not sequence.pulls
            if is_new and not self.kind.chunks_prefills and sequence.tokens > self.budget():
                break
            if not (self.takes_more() and self.try_to_admit(sequence, now)):
                break
            was_preempted = sequence.admitted is not None and not sequence.pulls
            (self.preempted if sequence in self.preempted else self.waiting).remove(sequence)
            if sequence.admitted is None:
                first_admitted.append(sequence)
            self.recorder.admitted(sequence, now, was_preempted)
            self.receiving.append(sequence)
            if sequence.ready_at == now:
                self.receive(sequence)
                new = self.kv_cache.chunk(sequence, self.budget())
                if new and self.kv_cache.allocate_slots(sequence, sequence.computed + new):
                    self.add_to_batch(sequence, new)
        return first_admitted

    def receive(self, sequence):
        self.receiving.remove(sequence)
        self.running.append(sequence)
        self.kv_cache.receive(sequence)
        sequence.computed = min(sequence.hit * self.size, sequence.tokens - 1)
        if sequence.pulls:
            sequence.computed, sequence.decoding = sequence.tokens - 1, True

    def finish_step(self, now):
        """The sequences that leave."""
        ends, self.launched, leaving = self.launched, None, []
        is_ahead = ends is not None
        for sequence, end in (ends if is_ahead else self.step_ends()).items():
            if is_ahead and not sequence.in_flight:
                continue
            sequence.in_flight = 0
            if not is_ahead:
                del self.batch[sequence]
            if end:
                self.finish_chunk(sequence, end, now)
            if end and end < sequence.tokens:
                continue
            if not self.samples(sequence):
                self.running.remove(sequence)
                leaving.append(sequence)
            elif self.add_token(sequence, now):
                leaving.append(sequence)
        return leaving

    def finish_chunk(self, sequence, end, now):
        if sequence.prefill is None:
            sequence.queued_tokens = sequence.prompt - end
        if end == sequence.tokens:
            if sequence.prefill is None:
                sequence.prefill = now - sequence.prefill_from
            self.kv_cache.write_through(sequence, now)
            sequence.decoding = self.samples(sequence) and sequence in self.running

    def add_token(self, sequence, now):
        """True if it was the last."""
        sequence.token_times.append(now)
        if len(sequence.token_times) == 1:
            self.cluster.tell("first_token", sequence, self.group)
        if len(sequence.token_times) < sequence.output:
            return False
        self.cluster.tell("finished", sequence, self.group)
        if sequence in self.running:
            self.running.remove(sequence)
            self.finish(sequence)
        else:
            (self.preempted if sequence in self.preempted else self.waiting).remove(sequence)
        if self.spec.steering:
            self.spec.steering.source.after_finish(self, sequence)
        return True

    def finish(self, sequence):
        sequence.computed -= self.batch.get(sequence, 0)
        self.kv_cache.free(sequence)

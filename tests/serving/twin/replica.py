"""One rank's scheduler, which runs every step."""

from serving.twin.hybrid import TwinHybridKVCache
from serving.twin.kv_cache import TwinKVCache


class TwinReplica:
    def __init__(self, cluster, kind, tiers, decodes):
        self.spec, self.recorder, self.size = cluster.spec, cluster.recorder, cluster.size
        self.index, self.kind, self.decodes = len(cluster.replicas), kind, decodes
        self.kv_cache = (TwinHybridKVCache if kind.hybrid else TwinKVCache)(cluster, kind, tiers)
        self.load = []  # routed here and not finished
        self.preempted, self.waiting, self.receiving, self.running = [], [], [], []
        self.batch = {}  # sequence -> new tokens
        self.left_waiting = 0

    def budget(self):
        return self.kind.max_batch_tokens - sum(self.batch.values())

    def schedule(self, now):
        """The sequences admitted for the first time."""
        self.batch, self.chunks, self.contexts, self.may_admit = {}, [], [], True
        first_admitted = self.fill_batch(now)
        self.left_waiting = len(self.preempted) + len(self.waiting)
        return first_admitted

    def fill_batch(self, now):
        self.run([*self.running])
        return self.admit(now)

    def run(self, sequences):
        for sequence in sequences:
            new = self.kv_cache.chunk(sequence, self.budget())
            while new and sequence in self.running:
                if self.kv_cache.allocate_slots(sequence, sequence.computed + new):
                    self.add_to_batch(sequence, new)
                    break
                self.preempt(self.running.pop())

    def add_to_batch(self, sequence, new):
        self.batch[sequence] = new
        sequence.computed += new
        if sequence.decoding:
            self.contexts.append(sequence.computed)
            return
        self.chunks.append((sequence.computed - new, new, sequence.tokens))
        self.kv_cache.scheduled(sequence)

    def preempt(self, victim):
        self.requeue(victim)
        victim.decoding = self.may_admit = False
        self.recorder.preemptions += victim.measured

    def requeue(self, victim):
        self.kv_cache.free(victim)
        self.preempted.insert(0, victim)

    def leaves_enough_room(self, sequence):
        return True

    def head(self):
        if self.preempted:
            return self.preempted[0]
        if self.spec.queue == "shortest-job":
            return min(self.waiting, key=lambda sequence: sequence.size_on_joining)
        if self.spec.queue == "longest-prefix" and len(self.waiting) <= 128:
            return max(self.waiting, key=self.kv_cache.hbm_hit)
        return self.waiting[0]

    def admit(self, now):
        first_admitted = []
        while (self.preempted or self.waiting) and self.may_admit and self.budget():
            sequence = self.head()
            is_full = len(self.running) + len(self.receiving) >= self.kind.max_seqs
            if is_full or not self.leaves_enough_room(sequence):
                break
            if not self.kv_cache.admit(sequence, now, self.budget()):
                break
            was_preempted = sequence.admitted is not None and not sequence.source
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
        if sequence.source:
            sequence.computed, sequence.decoding = sequence.prompt - 1, True

    def finish_step(self, now):
        """The sequences that leave."""
        leaving = []
        for sequence in [each for each in self.running if each in self.batch]:
            if sequence.prefill is None:
                sequence.queued_tokens = sequence.prompt - sequence.computed
            if sequence.computed < sequence.tokens:
                continue
            if sequence.prefill is None:
                sequence.prefill = now - sequence.admitted - sequence.transfer
            if not sequence.decoding:
                self.kv_cache.write_through(sequence, now)
            sequence.decoding = self.decodes or sequence.output == 0
            if sequence.decoding:
                sequence.token_times.append(now)
                if len(sequence.token_times) < sequence.output:
                    continue
                self.kv_cache.free(sequence)
            self.running.remove(sequence)
            leaving.append(sequence)
        return leaving

"""The twin's totals. What concerns one request is on its `TwinSequence`."""

from collections import Counter


class TwinRecorder:
    def __init__(self, block_size, tiers):
        self.size = block_size
        self.preemptions = self.once_cached_tokens = self.elsewhere_tokens = 0
        self.once_computed_tokens = 0
        self.tier_tokens = Counter(
            dict.fromkeys([*range(tiers), None], 0)
        )  # None is other replicas
        self.busy = Counter()  # by (replica, memory-bound)

    def tokens(self, sequence, blocks):
        return min(blocks * self.size, sequence.prompt)

    def loaded(self, sequence, tier, start, end):
        sequence.last_source = tier
        if sequence.admitted is None:
            sequence.loads.append((tier, self.tokens(sequence, end) - start * self.size))

    def admitted(self, sequence, now, was_preempted):
        if not was_preempted:
            sequence.queue += now - sequence.queued_at
            sequence.transfer += sequence.ready_at - now
        if sequence.admitted is None:
            sequence.admitted, sequence.cached_tokens = now, self.tokens(sequence, sequence.hit)
            sequence.prefill_from = sequence.ready_at

    def finished(self, sequence):
        sequence = sequence.first_attempt or sequence
        if sequence.measured:
            self.once_computed_tokens += self.tokens(sequence, sequence.once_computed)
            self.once_cached_tokens += self.tokens(sequence, sequence.once_cached)
            self.elsewhere_tokens += self.tokens(sequence, sequence.longest_hit)
            self.elsewhere_tokens -= sequence.cached_tokens
            for tier, tokens in sequence.loads:
                self.tier_tokens[tier] += tokens

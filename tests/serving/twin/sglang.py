"""SGLang's scheduler, with its ratio as an exact fraction."""

import math
from fractions import Fraction

from caches.twin_cache import Reply
from serving.twin.replica import TwinReplica


class TwinSglangReplica(TwinReplica):
    def reset(self):
        super().reset()
        self.first = Fraction("0.7") * (Fraction("0.3") if self.kind.ranks > 1 else 1)
        self.is_exact, self.ratio = self.cluster.workload.has_exact_lengths, self.first
        self.unpolled_steps = self.looks = 0
        self.is_full = False
        is_decode_server = self.decodes and len(self.spec.pools) > 1
        self.always_tries = is_decode_server or bool(self.kind.hybrid and self.kind.hybrid.window)

    def unfinished(self):
        return [e for e in self.running if not e.decoding and e.computed < e.tokens]

    def decoders(self):
        return [each for each in self.running if each.decoding]

    def fill_batch(self, now):
        queue, pool = self.preempted + self.waiting, self.kv_cache.pool
        if not (queue or self.receiving or self.running) and self.launched is None:
            self.ratio = self.first
        if not self.running or self.unpolled_steps == self.kind.recv_interval:
            self.unpolled_steps = 0
        is_looking, first_admitted = queue and not self.unpolled_steps, []
        if is_looking and (self.takes_more() or self.unfinished()) and not self.always_tries:
            if self.looks % 32 == 0 and self.spec.queue == "fcfs":
                for each in reversed(sorted(queue, key=lambda each: each.priority)[:128]):
                    own = each.path_with_reply(each.tokens // self.size * bool(each.token_times))
                    pool.refresh(own[: pool.match(own)])
            self.looks += 1
        pool.defers_evictions = True
        self.run([*self.running])
        if is_looking and all(each in self.batch for each in self.unfinished()):
            first_admitted = self.admit(now)
        pool.make_free(0)
        if not self.batch:
            self.decode()
            if not (self.may_admit or self.batch):
                self.run([*self.running])
        elif (unfinished := self.unfinished()) or not (self.receiving or self.decoders()):
            self.running.sort(key=lambda each: each in unfinished)
            self.is_full = False
        self.unpolled_steps = self.unpolled_steps + 1 if self.contexts else 0
        return first_admitted

    def budget_for(self, sequence):
        if sequence.decoding or not self.decoders():
            return 0 if sequence.decoding else self.budget()
        own = sequence.blocks * self.size - sequence.computed
        return min(self.budget(), own + math.floor(self.room() - self.reserved(self.decoders())))

    def room(self):
        return (self.kv_cache.pool.free + self.kv_cache.pool.idle) * self.size

    def takes_more(self):
        return not self.is_full and super().takes_more()

    def try_to_admit(self, new, now):
        to_compute = new.tokens - min(new.prompt, self.kv_cache.hit(new) * self.size)
        is_second_chunk = self.unfinished() and to_compute > self.budget()
        if self.leaves_enough_room(new) and not is_second_chunk and super().try_to_admit(new, now):
            self.newest = new
            return True
        if not self.always_tries:
            path, cached, _, _ = self.kv_cache.match(new)
            self.kv_cache.pool.refresh(path[:cached])
            self.is_full = self.decodes and bool(self.running or self.receiving)
        return False

    def schedule(self, now):
        self.newest = None
        return super().schedule(now)

    def chunk_scheduled(self, sequence):
        if sequence is self.newest and self.decodes and not self.always_tries:
            self.is_full = self.room() <= self.reserved(self.running + self.receiving)

    def launch_chunk(self, sequence):
        super().launch_chunk(sequence)
        if sequence.computed < sequence.tokens:
            self.cache_chunk(sequence, sequence.computed)

    def finish_chunk(self, sequence, end, now):
        if end == sequence.tokens or not self.kind.schedules_ahead:
            self.cache_chunk(sequence, end)
        super().finish_chunk(sequence, end, now)

    def cache_chunk(self, sequence, end):
        self.kv_cache.scheduled(sequence)
        self.kv_cache.cache_reply(sequence, end)

    def decode(self):
        pool = self.kv_cache.pool
        batch = [each for each in self.decoders() if not self.is_ending(each)]
        while True:
            blocks = sum(each.computed >= each.blocks * self.size for each in batch)
            if blocks > pool.free + pool.idle:
                pool.make_free(blocks)
            elif all(self.kv_cache.allocate_slots(each, each.computed + 1) for each in batch):
                break
            if len(batch) < len(self.decoders()) or (len(batch) == 1 and batch[0].in_flight):
                return
            batch = self.retract(batch)
        for each in batch:
            self.add_to_batch(each, 1)
        if self.batch and self.may_admit:
            least = self.first * Fraction("0.14")
            self.ratio = max(least, self.ratio - (self.first - least) / 600)

    def retract(self, batch):
        *kept, victim = sorted(batch, key=lambda each: (-len(each.token_times), each.prompt))
        self.running = kept + [each for each in self.running if not each.decoding]
        self.preempt(victim)
        generated = sum(len(each.token_times) + 20 for each in kept)
        ratio = Fraction(generated, 1 + sum(map(self.max_new_tokens, kept)))
        self.ratio = min(1, Fraction(int(ratio * 6_000_000), 6_000_000))
        self.kv_cache.pool.make_free(self.kv_cache.blocks(20 * len(kept)))
        return kept

    def release(self, victim):
        self.kv_cache.free(victim, keeps_reply=False)
        victim.in_flight, self.is_full = 0, False

    def requeue(self, victim):
        (super().requeue if victim.handed_over else self.join_queue)(victim)

    def finish(self, sequence):
        listed = len(sequence.path) + len(sequence.reply)
        if (
            sequence.computed == sequence.tokens == (listed + 1) * self.size
            and not self.kind.hybrid
        ):
            sequence.reply = [*sequence.reply, Reply(sequence.index)]
        self.kv_cache.free(sequence)
        self.is_full = False

    def let_go(self, sequence):
        super().let_go(sequence)
        self.is_full = False

    def knows_length(self, sequence):
        return super().knows_length(sequence) or self.max_new_tokens(sequence) == sequence.output

    def max_new_tokens(self, sequence):
        longest = min(self.kind.max_context_tokens, self.kv_cache.pool.capacity * self.size - 2)
        return sequence.output if self.is_exact else max(sequence.output, longest - sequence.prompt)

    def to_come(self, sequence):
        return min(4096, self.max_new_tokens(sequence) - len(sequence.token_times))

    def reserved(self, sequences):
        ratio = 1 if self.is_exact else self.ratio
        return sum(
            min(4096, self.max_new_tokens(e)) + 1 if e in self.batch else ratio * self.to_come(e)
            for e in sequences
        )

    def peak(self, new, others):
        """At the end of each reply: what the rest have grown by, less what has been given up."""
        path, cached, _, _ = self.kv_cache.match(new)
        paths = {each: each.path_with_reply(each.pinned)[: each.pinned] for each in others}
        paths[new] = path[:cached]

        def held(sequences):
            shared = len({key for each in sequences for key in paths[each]})
            return self.size * shared + sum(e.tokens - self.size * len(paths[e]) for e in sequences)

        def added(steps):
            left = [each for each in paths if each.output - len(each.token_times) >= steps]
            return (steps + 1) * len(left) + held(left) - held(paths)

        return max(added(each.output - len(each.token_times)) for each in paths)

    def leaves_enough_room(self, new):
        others = self.running + self.receiving
        if not (others and self.decodes):
            return True
        if new.is_room:
            needed = 512 * (len(others) + 1)
        elif self.is_exact:
            prefills = sum(1 + e.tokens - e.computed for e in others if e in self.batch)
            needed = self.peak(new, others) + prefills + 2
        else:
            needed = math.floor(self.reserved(others)) + self.to_come(new) + 2
        return self.kv_cache.has_room_for(new, needed)

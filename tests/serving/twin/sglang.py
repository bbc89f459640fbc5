"""SGLang's scheduler, with its ratio as an exact fraction."""

from fractions import Fraction

from serving.twin.replica import TwinReplica

FIRST, LEAST = Fraction("0.7"), Fraction("0.098")


class TwinSglangReplica(TwinReplica):
    def reset(self):
        super().reset()
        self.is_exact, self.ratio = self.cluster.workload.has_exact_lengths, FIRST
        self.unpolled_steps = 0

    def fill_batch(self, now):
        if not (self.preempted or self.waiting or self.receiving or self.running):
            self.ratio = FIRST
        self.run([sequence for sequence in self.running if not sequence.decoding])
        if not self.running or self.unpolled_steps == self.kind.recv_interval:
            self.unpolled_steps = 0
        first_admitted = [] if self.unpolled_steps else self.admit(now)
        if not self.batch:
            self.decode()
        return first_admitted

    def finish_step(self, now):
        self.unpolled_steps = self.unpolled_steps + 1 if self.contexts else 0
        return super().finish_step(now)

    def decode(self):
        for each in [*self.running]:
            while each.decoding and not self.kv_cache.allocate_slots(each, each.computed + 1):
                self.retract()
        for each in self.running:
            if each.decoding:
                self.add_to_batch(each, 1)
        if self.batch and self.may_admit:
            self.ratio = max(LEAST, self.ratio - (FIRST - LEAST) / 600)

    def retract(self):
        order = sorted(self.running, key=lambda e: (e.priority, -len(e.token_times), e.prompt))
        self.running.remove(order[-1])
        self.preempt(order[-1])
        generated = sum(len(each.token_times) + 20 for each in self.running)
        ratio = Fraction(generated, 1 + sum(map(self.max_new_tokens, self.running)))
        self.ratio = min(1, Fraction(int(ratio * 600_000), 600_000))

    def requeue(self, victim):
        self.kv_cache.free(victim, keeps_reply=False)
        if len(victim.replicas) > 1:
            self.preempted.insert(0, victim)
        else:
            victim.size_on_joining = max(0, victim.prompt - self.kv_cache.hit(victim) * self.size)
            self.waiting.append(victim)

    def max_new_tokens(self, sequence):
        return sequence.output if self.is_exact else self.kind.max_context_tokens - sequence.prompt

    def leaves_enough_room(self, new):
        others, reserved = self.running + self.receiving, 0
        for each in [new, *others]:
            in_full = self.is_exact or each is new or each in self.batch
            left = min(4096, self.max_new_tokens(each) - len(each.token_times))
            reserved += 512 if new.source else left * (1 if in_full else self.ratio)
        return not (others and self.decodes) or self.kv_cache.has_room_for(new, int(reserved))

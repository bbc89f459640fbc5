"""A request in the twin, with all that is recorded of it."""

from dataclasses import dataclass, field

from caches.twin_cache import Reply


@dataclass(eq=False)
class TwinSequence:
    index: int
    path: list  # a key for each cacheable block
    hittable: int
    prompt: int
    output: int
    measured: bool
    conversation: int
    reply: list  # the ids of its generated blocks, where the workload has them
    priority: int = 0
    due: int | None = None
    is_shed: bool = False
    fetch_from: object = None
    closed: bool = False
    is_aborted: bool = False
    is_carrier: bool = False
    handed_over: bool = False
    prefilled_on: object = None
    preemptions: int = 0
    replicas: list = field(default_factory=list)
    source: object = None  # the prefill replica that still holds its KV
    partner: object = None  # under SGLang's PD, its room on the decode replica, and the way back
    is_room: bool = False  # until its KV has come
    decoding: bool = False
    computed: int = 0
    hashed: int = 0
    in_flight: int = 0
    # The record.
    arrival: int | None = None
    admitted: int | None = None
    prefill: int | None = None
    finish: int | None = None
    first_attempt: object = None  # the first that was admitted, if this is a later one
    cached_tokens: int = 0
    queue: int = 0
    transfer: int = 0
    unseen: int = 0
    loads: list = field(default_factory=list)  # (tier or None, tokens)
    token_times: list = field(default_factory=list)

    @property
    def tokens(self):
        return self.prompt + len(self.token_times)

    @property
    def pulls(self):
        return bool(self.source) or self.is_room

    def again(self):
        """After a failure."""
        known = self.index, self.path, self.hittable, self.prompt, self.output, self.measured
        fresh = TwinSequence(*known, self.conversation, self.reply, self.priority)
        fresh.preemptions = self.preemptions
        fresh.arrival = fresh.queued_at = self.arrival
        fresh.first_attempt = self.first_attempt or (None if self.admitted is None else self)
        return fresh

    def path_with_reply(self, blocks):
        """Its prompt's path, and then generated blocks up to so many in all."""
        path = [*self.path]
        while len(path) < blocks:
            block = self.reply[len(path) - len(self.path)] if self.reply else Reply(self.index)
            path.append((*(path[-1] if path else ()), block))
        return path

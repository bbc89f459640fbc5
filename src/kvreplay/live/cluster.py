"""A `Simulation` that follows the wall clock, and hands each token to the call that awaits it."""

import asyncio
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import replace
from heapq import heappop, heappush
from time import monotonic
from typing import Any

from kvreplay.cache.extent import NONE
from kvreplay.cache.growing import LARGEST_ID
from kvreplay.errors import UsageError
from kvreplay.library.run import Result
from kvreplay.library.simulation import Simulation
from kvreplay.live.generation import Generation, Wakeup
from kvreplay.live.kv_events import KvEvents
from kvreplay.live.lateness import Lateness
from kvreplay.live.metrics import Totals
from kvreplay.live.refusals import STOPPING, Refusal
from kvreplay.plugins.interfaces import Event
from kvreplay.serving.clock import DAY, LAST_TICK, TICKS_PER_S
from kvreplay.serving.events import DECODE_POOL
from kvreplay.serving.replica.listener import (
    ON_ABORTED,
    ON_ADMITTED,
    ON_FINISHED,
    ON_PREEMPTED,
    ON_PREFILLED,
    ON_REJECTED,
    ON_RESTARTED,
    ON_SHED,
    ON_TOKEN,
)
from kvreplay.serving.submitted import Submission
from kvreplay.trace.read.content import block_ids
from kvreplay.trace.read.values import hash_bytes
from kvreplay.words.notices import Notice, notice

MOST_REQUESTS = 4_000_000  # each leaves a row for the report
_MOST_BLOCKS = 1 << 24  # beyond these, the ids of blocks that have left every cache are dropped
_LAST_S = (LAST_TICK - DAY) / TICKS_PER_S
_SLICE_S = 0.25  # simulated at a time when it is behind, so that clients are still answered
_LONGEST_SLEEP_S = 0.1  # failures and autoscalers act on an idle cluster too


class LiveCluster(Simulation):
    """Its clock starts at the first request."""

    def __init__(self, speedup: float, options: Mapping[str, Any]) -> None:
        super().__init__(tokens=True, forget=True, **options)
        self.experiment, self.speedup = self._experiment, speedup
        if (engine := self.experiment.engine.name) not in ("vllm", "sglang"):
            raise UsageError(f"--engine {engine}: serve has the APIs of vllm and sglang")
        self._open.fewest_to_forget, self._open.listener.unheard = _MOST_BLOCKS, ""
        self.simulated, self.views = self._open.cluster, self._open.simulator.views
        self.context_tokens = min(pool.max_context_tokens for pool in self.simulated.spec.pools)
        self.machines = self.simulated.fleet.machines
        self.tallies = [Totals() for _ in self.machines]
        self.lateness = Lateness(speedup)
        self.kv_events: KvEvents | None = None
        self.refused: Counter[int] = Counter()  # calls for tokens, by status
        self.has_stopped = False
        self._placed = self._open.simulator.dispatcher.placed
        self._under_way: dict[int, Generation] = {}
        self._due: list[tuple[float, int, Generation]] = []  # a heap, with an entry for each token
        self._started_s: float | None = None
        self._changed = Wakeup()

    def __len__(self) -> int:
        return len(self._open.submitted)

    def clock_s(self) -> float:
        return 0.0 if self._started_s is None else (monotonic() - self._started_s) * self.speedup

    def fits(self, prompt: int, output: int) -> bool:
        return self.simulated.size_limit.allows(prompt, output)

    def rank_of(self, replica: int, wanted: int | None) -> int:
        """The index of a replica's attention rank: by default, that with the fewest requests."""
        ranks, pools = self.machines[replica].ranks, self.simulated.pools
        self.require_running(replica)
        if wanted is None:
            return min(ranks, key=lambda rank: pools[rank.pool].load.requests[rank.place]).index
        if wanted >= len(ranks):
            raise Refusal(f"The data-parallel rank must be below {len(ranks)}.")
        return ranks[wanted].index

    def require_running(self, replica: int) -> None:
        rank = self.machines[replica].ranks[0]
        if not self.simulated.pools[rank.pool].active[rank.place]:
            raise Refusal(f"Replica {replica} is not running.", 503)

    def start(
        self,
        generation: Generation,
        ranks: tuple[int, int] | None,
        conversation: Hashable,
        tags: Mapping[str, Any],
    ) -> None:
        """`ranks` prefill and decode it. Without them, the router chooses."""
        if self._started_s is None:
            self._started_s = monotonic()
        self._catch_up_for(generation)
        generation.request = request = len(self)
        self._under_way[request] = generation
        if ranks:
            self._placed[request], self._is_driven = ranks, True
        prompt, output, ids, reply, *_ = self._submission(generation)
        self.submit(prompt, output, ids, reply_ids=reply, conversation=conversation, tags=tags)
        self._began(generation)

    def decode(self, generation: Generation, rank: int) -> None:
        """Decode a prefilled request on this rank, now that its reply's length is known."""
        shift_s = generation.shift_s
        self._catch_up_for(generation)
        generation.shift_s = shift_s
        if generation.failure is None:
            given = self._submission(generation)
            self._guarded(lambda: self._open.decode(generation.request, given, rank))
            self._began(generation)

    def drop(self, generation: Generation) -> None:
        """Abort a request whose client no longer waits for it."""
        if generation.request in self._under_way and not self.has_stopped:
            self.catch_up()
            self.abort(generation.request)
            self._changed.wake()

    def catch_up(self) -> None:
        if self._started_s is None or self.has_stopped:
            return
        now_s, next_s = min(self.clock_s(), _LAST_S), self.next_event_s
        self._hear(self.advance_to(now_s if next_s is None else min(now_s, next_s + _SLICE_S)))
        due = self._due
        while due and due[0][0] <= now_s:
            due_s, _, generation = heappop(due)
            generation.due += 1
            generation.wake(due_s)

    async def keep_time(self) -> str:
        """Follow the wall clock until a limit is reached, and return that limit in words."""
        while len(self) < MOST_REQUESTS and self.now_s < _LAST_S:
            self.catch_up()
            await asyncio.sleep(0)  # let the calls write before the sleep is worked out
            self.lateness.check(monotonic())
            times = (self.next_event_s, self._due[0][0] if self._due else None)
            next_s = min((each for each in times if each is not None), default=_LAST_S)
            if (sleep_s := (next_s - self.clock_s()) / self.speedup) > 0:
                sleep_s = min(max(sleep_s, 1e-3), _LONGEST_SLEEP_S)  # timers count milliseconds
                timer = asyncio.get_running_loop().call_later(sleep_s, self._changed.wake)
                await self._changed.wait()
                timer.cancel()
        return f"{MOST_REQUESTS:,} requests or {LAST_TICK // DAY - 1} simulated days"

    def stop(self) -> None:
        """Every call ends. Requests that are under way will run to their ends in the simulation."""
        self.has_stopped = True
        for generation in [*self._under_way.values(), *(each[2] for each in self._due)]:
            self._fail(generation, STOPPING)

    def notices(self) -> list[Notice]:
        found = self.lateness.notices()
        if refused := +self.refused:
            counts = (f"{count:,} with {status}" for status, count in sorted(refused.items()))
            found.append(notice("calls_refused", count=refused.total(), statuses=", ".join(counts)))
        return found

    def result(self) -> Result:
        for request, (_, decode) in list(self._placed.items()):
            if decode == NONE:
                self.abort(request)
        for rank in self.simulated.ranks:
            rank.block_pool.changes = rank.scheduler.token_listener = None
        notices = (*self.experiment.notices, *self.notices())
        self._experiment = replace(self.experiment, notices=notices)
        return self.finish()

    def _catch_up_for(self, generation: Generation) -> None:
        """Our own time since the call came counts as part of the engine's front end."""
        if self.has_stopped:
            raise Refusal(STOPPING, 503)
        self.catch_up()
        generation.shift_s = generation.received_s - self.now_s

    def _began(self, generation: Generation) -> None:
        if self.kv_events and self.fits(len(generation.prompt.tokens), generation.length):
            tokens = generation.prompt.with_reply(generation.length)
            self.kv_events.began(generation.request, tokens)
        self._hear(self.advance_to(self.now_s))
        self._changed.wake()

    def _submission(self, generation: Generation) -> Submission:
        prompt, size = generation.prompt, self._open.submitted.block_size
        lengths = len(prompt.tokens), generation.length
        # One that will be rejected needs no ids for a reply, which could be huge.
        tokens = prompt.with_reply(generation.length if self.fits(*lengths) else 0)
        ids, full = block_ids(tokens, size), lengths[0] // size
        ids[0] ^= hash_bytes(prompt.scope.encode())
        ids = [each & LARGEST_ID for each in ids]  # any other id is kept in a table for good
        has_reply = len(tokens) > lengths[0]
        return Submission(*lengths, ids[: -(-lengths[0] // size)], ids[full:] if has_reply else ())

    def _hear(self, events: list[Event]) -> None:
        if self.kv_events:  # first, as it needs the tokens of requests that have just ended
            self.kv_events.publish()
        for event in events:
            assert event.request is not None
            generation = self._under_way[event.request.request]
            if event.kind is ON_TOKEN:
                self._token(generation, event)
            else:
                self._changed_state(generation, event)

    def _token(self, generation: Generation, event: Event) -> None:
        generation.generated += 1
        if generation.generated <= generation.most_generated:
            return  # it has been restarted, and the client has this one
        generation.most_generated += 1
        due_s = event.now_s + event.front_end_s + generation.shift_s
        heappush(self._due, (due_s, generation.request, generation))
        tally = self.tallies[event.replica or 0]
        tally.generation_tokens += 1
        if generation.generated > 1:
            tally.gaps.add(due_s - generation.last_token_s)
        else:
            tally.ttfts.add(due_s - generation.received_s)
            if not generation.is_prefilled:
                self._count_prompt(generation, event)
        generation.last_token_s = due_s

    def _changed_state(self, generation: Generation, event: Event) -> None:
        kind, replica = event.kind, event.replica or 0
        tally = self.tallies[replica]
        if kind is ON_ADMITTED and self.machines[replica].role != DECODE_POOL:
            generation.prefilled_on = replica
        elif kind is ON_PREFILLED and not generation.is_prefilled:
            generation.is_prefilled = True
            self._count_prompt(generation, event)
            generation.wake()
        elif kind is ON_PREEMPTED:
            tally.preemptions += 1
        elif kind is ON_RESTARTED:
            generation.generated = 0
            if generation.request in self._placed:  # retrying is up to the user's router
                self._fail(generation, f"Replica {replica} has failed.")
                self.abort(generation.request)
        elif kind is ON_FINISHED:
            tally.finished["length" if generation.is_capped else "stop"] += 1
            tally.latencies.add(generation.last_token_s - generation.received_s)
            self._ended(generation)
        elif kind in (ON_ABORTED, ON_REJECTED, ON_SHED):
            if kind is ON_ABORTED and event.replica is not None:
                tally.finished["abort"] += 1
            self._fail(generation, f"The request was {kind}.")
            self._ended(generation)

    def _count_prompt(self, generation: Generation, event: Event) -> None:
        generation.cached_tokens = self.simulated.recorder.cached_tokens[generation.request]
        replica = generation.prefilled_on
        tally = self.tallies[(event.replica or 0) if replica == NONE else replica]
        tally.prompt_tokens += len(generation.prompt.tokens)
        tally.cached_tokens += generation.cached_tokens
        if generation.is_prefilled or replica not in (NONE, event.replica):
            # To a prefill replica, it was a request for one token.
            for times in (tally.ttfts, tally.latencies):
                times.add(event.now_s - generation.received_s)
            tally.generation_tokens += 1
            tally.finished["length"] += 1

    def _fail(self, generation: Generation, message: str) -> None:
        generation.failure = generation.failure or Refusal(message, 503)
        generation.wake()

    def _ended(self, generation: Generation) -> None:
        del self._under_way[generation.request]
        self._placed.pop(generation.request, None)
        if self.kv_events:
            self.kv_events.ended(generation.request)

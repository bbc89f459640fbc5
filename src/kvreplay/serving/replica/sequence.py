"""A request while it is in the cluster."""

# Compiled by mypyc.
from __future__ import annotations

from typing import Final, NamedTuple

import numpy as np
from librt.vecs import append, vec
from mypy_extensions import i64, mypyc_attr

from kvreplay.arrays import Ints
from kvreplay.cache.extent import NONE, Extent
from kvreplay.cache.vectors import as_vector
from kvreplay.plugins.facts import RequestFacts
from kvreplay.plugins.interfaces import ActiveRequest, Request
from kvreplay.serving.clock import LAST_TICK, Link
from kvreplay.serving.columns import InputColumn
from kvreplay.serving.events import (
    LOADING,
    PREEMPTED,
    PREFILLED,
    PREFILLING,
    PULLING,
    RESERVED,
    RESERVING,
    WAITING,
)
from kvreplay.serving.replica.held_pages import HeldPages
from kvreplay.serving.spec import Workload


class RequestRow(NamedTuple):
    """One that joins an open cluster."""

    input_tokens: int
    output_tokens: int
    chain: int
    cacheable: int
    hittable: int
    with_reply: int  # or NONE
    conversation: int
    replica: int  # or NONE
    priority: int


class Requests:
    """The workload's columns, in a form that compiled code reads directly."""

    def __init__(self, workload: Workload, facts: RequestFacts) -> None:
        self.facts = facts
        prompts, in_order = workload.prompts, workload.is_clocked
        none: Ints = np.empty(0, np.int64)
        self.input_tokens: Final = InputColumn(workload.input_tokens, in_order)
        self.output_tokens: Final = InputColumn(workload.output_tokens, in_order)
        self.chain: Final = InputColumn(prompts.chain, in_order)
        self.cacheable: Final = InputColumn(prompts.cacheable, in_order)
        self.hittable: Final = InputColumn(prompts.hittable, in_order)
        self.has_replies: bool = prompts.with_reply is not None
        self.with_reply: Final = InputColumn(
            prompts.inserted if self.has_replies else none, in_order
        )
        self.conversation: Final = InputColumn(workload.conversation, in_order)
        placed = none if workload.recorded_replica is None else workload.recorded_replica
        self.replica: Final = InputColumn(placed, in_order)
        self.have_exact_lengths: bool = workload.has_exact_lengths
        self.warmup: i64 = workload.warmup_requests
        self.measured_from: i64 = LAST_TICK + 1
        if workload.period is not None:  # the last request counts, so that some always does
            self.warmup, self.measured_from = self.chain.size - 1, workload.period.start
        # Numbered from 0, the first to go.
        classes = workload.classes
        ranked = sorted(set(classes.priorities)) if classes else [0]
        self.priority_levels: i64 = len(ranked)
        self.priority = vec[i64]()
        if classes and len(ranked) > 1:
            levels: Ints = np.searchsorted(ranked, classes.priorities)
            self.priority = as_vector(levels[classes.of_request])

    def add(self, row: RequestRow) -> None:
        self.input_tokens.add(row.input_tokens)
        self.output_tokens.add(row.output_tokens)
        self.chain.add(row.chain)
        self.cacheable.add(row.cacheable)
        self.hittable.add(row.hittable)
        self.with_reply.add(row.with_reply)
        self.conversation.add(row.conversation)
        self.replica.add(row.replica)
        self.has_replies = self.has_replies or row.with_reply != NONE
        if self.priority_levels > 1:
            self.priority = append(self.priority, row.priority)

    def set_reply(self, sequence: Sequence, tokens: i64, chain: i64, with_reply: i64) -> None:
        """Of one that has been prefilled. `chain` goes on from its prompt's."""
        row = sequence.request
        self.output_tokens.window[row] = sequence.num_output_tokens = tokens
        self.chain.window[row] = sequence.chain = chain
        self.with_reply.window[row] = sequence.with_reply = with_reply
        self.has_replies = self.has_replies or with_reply != NONE
        sequence.reply_chain, sequence.shown = NONE if with_reply == NONE else chain, None


@mypyc_attr(free_list_len=1)
class Sequence:
    def __init__(self, requests: Requests, request: i64, arrival: i64) -> None:
        self.request = request  # its row in the workload
        self.arrival = arrival
        self.num_prompt_tokens = requests.input_tokens.at(request)
        self.num_output_tokens = requests.output_tokens.at(request)
        self.chain = requests.chain.at(request)
        self.cacheable = requests.cacheable.at(request)
        self.hittable = requests.hittable.at(request)
        self.with_reply = requests.with_reply.at(request) if requests.has_replies else NONE
        self.conversation = requests.conversation.at(request)
        self.placed_on = requests.replica.at(request) if requests.replica.size > 0 else NONE
        self.has_exact_length = requests.have_exact_lengths
        self.measured = request >= requests.warmup or arrival >= requests.measured_from
        self.priority = requests.priority[request] if requests.priority_levels > 1 else i64(0)
        self.facts = requests.facts
        self.shown: Request | None = None
        # Its progress.
        self.status: i64 = WAITING
        self.num_tokens = self.num_prompt_tokens  # the prompt and what has been generated
        self.num_computed_tokens: i64 = 0  # those with KV, counting the steps that are planned
        self.num_hashed_tokens: i64 = 0  # those of them that were known when it was last scheduled
        self.num_admissions: i64 = 0
        self.num_preemptions: i64 = 0
        self.is_scheduled = False  # in the scheduler's `batch`
        self.num_scheduled_tokens: i64 = 0  # there
        # In the step before that, where steps are scheduled ahead. A decode has no chunk.
        self.num_in_flight_tokens: i64 = 0
        self.in_flight_chunk_end: i64 = 0
        # In a pipeline: its steps in flight, those of them that sample, and when the last ends.
        self.num_flights: i64 = 0
        self.num_samples_in_flight: i64 = 0
        self.sampled_at: i64 = 0
        self.next_turn: i64 = 0  # the number of the first step that it may decode in
        self.probed_hit: i64 = 0  # tokens, as expected while it waited with...
        self.probed_at_tokens: i64 = 0  # ...so many
        self.has_prefilled = False  # stays true while it is recomputed after a preemption
        self.queued_at = arrival
        self.queue_key: object = None  # in a queue that a plug-in picks from
        self.prefill_started_at: i64 = 0
        self.prefill_ticks: i64 = 0
        self.last_token_at: i64 = 0
        self.longest_gap: i64 = 0  # between two of its tokens
        self.unseen_ticks: i64 = 0  # the delay before a busy scheduler polls this request
        # Where it is, and its part of that rank's load.
        self.rank: i64 = NONE
        self.prefill_rank: i64 = NONE
        self.was_handed_over = False
        self.num_queued_tokens: i64 = 0  # of its prompt, expected still to be computed
        # What it holds there.
        self.tip: Extent | None = None  # the end of its pinned prefix
        # Continues `chain`. Unless its reply has ids, it is made when it is first needed.
        self.reply_chain = NONE if self.with_reply == NONE else self.chain
        self.num_slots: i64 = 0  # the tokens that its blocks have room for
        self.num_state_blocks: i64 = 0
        self.pages: HeldPages | None = None  # of a hybrid model under vLLM
        self.num_cached_blocks: i64 = 0  # its hit at admission, with what is still on its way
        self.num_once_computed_blocks: i64 = 0  # what some replica had held by its first admission
        self.num_once_cached_blocks: i64 = 0  # the part of that which could have been hit
        self.num_longest_hit_blocks: i64 = 0  # the most of that which any replica then had
        self.loads: list[tuple[int, int]] | None = None  # hit tokens from outside HBM, by source
        self.last_source: i64 = NONE  # the last of those: a tier, or NONE for another replica
        self.source: PrefixSource | None = None  # from which its router has it fetch its prefix
        self.tier_history: list[Extent] | None = None  # for its blocks, once they are in HBM
        self.fork_blocks: i64 = 0  # what the replica held at admission, checkpoint or not
        self.last_checkpoint: i64 = 0  # the depth of the last that it resumed from or saved
        self.ready_at: i64 = 0  # when that hit is all here
        self.remote: RemoteKV | None = None  # while it is PREFILLED or PULLING
        self.num_tokens_to_pull: i64 = 0
        self.partner: Sequence | None = None  # its room on a decode replica, and the way back
        # The first of the request's sequences to be admitted for a prefill, if that is another.
        self.first_attempt: Sequence | None = None

    def again(self, requests: Requests) -> Sequence:
        """The request's next attempt, which starts from its prompt."""
        fresh = Sequence(requests, self.request, self.arrival)
        fresh.num_preemptions = self.num_preemptions
        if self.first_attempt is not None:
            fresh.first_attempt = self.first_attempt
        elif self.num_admissions > 0:
            fresh.first_attempt = self
        return fresh

    def new_room(self, requests: Requests) -> Sequence:
        room = Sequence(requests, self.request, self.arrival)
        room.status, room.num_preemptions = RESERVING, self.num_preemptions
        room.num_admissions = 1  # the request's hits are those of its prefill
        return room

    def take_over(self, prefilled: Sequence) -> None:
        """The room becomes the request."""
        self.partner = prefilled.partner = None
        self.first_attempt = prefilled.first_attempt or prefilled
        self.has_prefilled, self.prefill_ticks = True, prefilled.prefill_ticks
        self.num_preemptions = prefilled.num_preemptions
        self.unseen_ticks += prefilled.unseen_ticks
        self.remote, self.queued_at = prefilled.remote, prefilled.queued_at
        self.status = PULLING

    def has_first_token(self) -> bool:
        return self.num_tokens > self.num_prompt_tokens

    def num_generated_tokens(self) -> i64:
        return self.num_tokens - self.num_prompt_tokens

    def is_scheduled_to_prefill(self) -> bool:
        return self.is_scheduled and self.status == PREFILLING

    def tokens_to_prefill(self) -> i64:
        """Of a running sequence, those that are yet to be scheduled."""
        return self.num_tokens - self.num_computed_tokens if self.status == PREFILLING else i64(0)

    def unschedule(self) -> None:
        if self.is_scheduled:
            self.is_scheduled = False
            self.num_computed_tokens -= self.num_scheduled_tokens

    def prompt_hit_limit(self) -> i64:
        """Once a token has been sampled from the prompt, its last block can be hit too."""
        was_sampled = self.is_pulling() or self.has_first_token()
        return self.cacheable if was_sampled else self.hittable

    def is_pulling(self) -> bool:
        """Whether its KV is to come from a prefill replica, or from one that it migrates from."""
        return self.status in (PREFILLED, PULLING, RESERVING, RESERVED)

    def prefill_end(self) -> i64:
        """After a preemption, the last of its tokens counts as a decode."""
        return max(self.num_prompt_tokens, self.num_tokens - 1)

    def path(self) -> i64:
        """The chain of its prompt and of as much of its reply as has been cached."""
        return self.chain if self.reply_chain == NONE else self.reply_chain

    def held_pages(self) -> HeldPages:
        assert self.pages is not None
        return self.pages

    def has_reply_ids(self) -> bool:
        return self.with_reply != NONE

    def tokens_left(self) -> i64:
        return self.num_prompt_tokens + self.num_output_tokens - self.num_tokens

    def as_request(self) -> Request:
        """What a plug-in is shown."""
        shown = self.shown
        if shown is None:
            shown = self.shown = Request(
                self.request,
                float(self.arrival) / 1e12,
                self.num_prompt_tokens,
                self.num_output_tokens,
                self.conversation,
                self.facts,
            )
        return shown

    def as_active(self, more_tokens: i64 = 0, last_token_at: i64 = 0) -> ActiveRequest:
        """With the tokens of skipped steps that it has yet to be given, and the last one's time."""
        generated = min(self.num_generated_tokens() + more_tokens, self.num_output_tokens)
        to_prefill = self.tokens_to_prefill()
        if self.status in (WAITING, PREEMPTED, LOADING):
            to_prefill = self.num_tokens
        last_token_s = float(last_token_at if more_tokens > 0 else self.last_token_at) / 1e12
        return ActiveRequest(
            self.request,
            float(self.arrival) / 1e12,
            self.num_prompt_tokens,
            self.num_output_tokens,
            self.conversation,
            self.facts,
            to_prefill,
            generated,
            last_token_s if generated > 0 else None,
            self.num_preemptions,
        )


class PrefixSource:
    """A rank, as one that others take KV from."""

    def __init__(self, index: i64, link: Link) -> None:
        self.index = index  # among all the cluster's ranks
        self.link = link  # on which it sends

    def supply(self, sequence: Sequence, now: i64) -> tuple[i64, i64]:
        """To what depth it lengthens a hit that another rank admits, and when it has read that."""
        raise NotImplementedError


class RemoteKV:
    """The blocks that a rank keeps for a sequence that has left, until they have been sent."""

    def __init__(self, source: PrefixSource, sequence: Sequence) -> None:
        self.source = source
        self.tip = sequence.tip
        self.num_slots = sequence.num_slots
        self.num_state_blocks = sequence.num_state_blocks
        self.pages = sequence.pages

"""What goes into a simulation and what comes out: plain data, so that it can cross processes."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvreplay.arrays import Bools, Floats, Ints, Prompts, Waits
from kvreplay.cache.absences import Absences
from kvreplay.cache.hit_rule import Hybrid
from kvreplay.config.slo import Slo
from kvreplay.cost.table import StepTable
from kvreplay.plugins.facts import Agents, Tag
from kvreplay.plugins.interfaces import CostModel, EvictionPolicy, Plugins, QueueOrder, Router
from kvreplay.plugins.loading import Plugin, copy_of_shared
from kvreplay.plugins.scheduling import Scheduler
from kvreplay.serving.events import ABORTED, FINISHED, REJECTED, SHED, WAITING
from kvreplay.serving.fleet.options import AutoscaleOptions, Failure
from kvreplay.serving.routing.options import DEFAULT_ROUTER

MEMORY_BOUND = -1


class Classes(NamedTuple):
    """Kinds of request, each with its own SLO and priority."""

    of_request: Ints
    names: tuple[str, ...]
    slos: tuple[Slo, ...]
    priorities: tuple[int, ...]  # the lowest goes first


def class_numbers(classes: Classes | None, requests: int) -> Ints:
    return classes.of_request if classes else np.zeros(requests, dtype=np.int64)


def limits_s(slo: Slo, classes: Classes | None) -> tuple[Floats, Floats]:
    """Each request's limits on TTFT and TPOT. Without classes they have no dimension."""
    ttft_s, tpot_s = np.array(classes.slos).T[:, classes.of_request] if classes else np.array(slo)
    return ttft_s, tpot_s


class MeasuredPeriod(NamedTuple):
    """The measured part of a load that has more requests than may be sent."""

    start: int  # requests that are sent from then on are measured
    length: int  # none is sent later than this after the first of those


class PictureWork(NamedTuple):
    """An element a request. Its pictures are taken to lie evenly between two of its tokens."""

    start: Ints
    end: Ints
    flops: Floats  # of the vision encoder, for all of them

    def uncached_flops(self, cached: Ints) -> Floats:
        left = (self.end - np.maximum(cached, self.start)).clip(0)
        flops: Floats = self.flops * left / np.maximum(self.end - self.start, 1)
        return flops


class Workload(NamedTuple):
    """Requests in trace order. Times are in ticks."""

    prompts: Prompts
    block_size: int
    arrival: Ints
    input_tokens: Ints
    output_tokens: Ints
    conversation: Ints
    waits: Waits | None = None  # in order of request; one that has any ignores its `arrival`
    clients: int = 0  # above 0: a closed loop, which ignores `arrival`
    warmup_requests: int = 0
    inferred_conversation: Ints | None = None  # for `sticky`, where the trace names none
    has_exact_lengths: bool = False  # the engine is told each output's length, as by `ignore_eos`
    recorded_replica: Ints | None = None  # where each prefills; NONE leaves it to the router
    tags: Mapping[str, Tag] = {}
    classes: Classes | None = None  # given: their SLOs take the place of the `Watch`'s
    lead_in: int = 0  # as a `Trace`'s; these are among the warm-up
    period: MeasuredPeriod | None = None  # given: it takes the place of `warmup_requests`
    absences: Absences | None = None
    agents: Agents | None = None
    pictures: PictureWork | None = None

    @property
    def is_clocked(self) -> bool:
        """Whether every request is sent, and at its `arrival`."""
        return not (self.clients or self.waits or self.period)


class TierSpec(NamedTuple):
    """Under PD, both pools list the same tiers in the same order."""

    capacity_blocks: int
    block_s: float  # to load one block
    shared: bool = False
    write_through: bool = False
    name: str = "tier"  # some routers weigh `host` apart from the others


class ReplicaSpec(NamedTuple):
    """Replicas that are alike. The limits, blocks, tiers and link are those of each rank."""

    replicas: int
    table: StepTable
    max_batch_tokens: int
    max_seqs: int
    max_context_tokens: int
    capacity_blocks: int
    idle_limit_blocks: int
    tiers: tuple[TierSpec, ...] = ()
    state_tokens: int = 0  # what a running sequence holds besides its blocks, in tokens' worth
    window_tokens: int = 0  # the same, reached once its length fills the table's window
    transfer_token_s: float = 0.0  # on its link, which sends and receives at once
    gpus: int = 1
    caches_prefixes: bool = True
    hybrid: Hybrid | None = None  # given: its pages take the place of the state's and window's
    ranks: int = 1  # of data-parallel attention, in a replica
    recv_interval: int = 1  # SGLang's scheduler looks for new requests every so many decode steps
    # vLLM's async scheduling, or SGLang's overlap: each step is planned as the one before starts.
    schedules_ahead: bool = False
    chunks_prefills: bool = True  # if not, a prompt runs in one step, or is rejected
    block_bytes: float = 0.0
    encoder_flop_s: float = 0.0  # the time of one FLOP of the vision encoder

    def room_blocks(self, replicas: int) -> int:
        """For idle prefixes, in so many replicas. A write-through tier repeats what is above it."""
        ranks = replicas * self.ranks
        room = ranks * self.idle_limit_blocks
        for tier in self.tiers:
            own = tier.capacity_blocks * (1 if tier.shared else ranks)
            room = max(room, own) if tier.write_through else room + own
        return min(room, 2**60)


class ClusterSpec(NamedTuple):
    pools: tuple[ReplicaSpec, ...]  # the first prefills and the last decodes, so one does both
    policy: str | Plugin[EvictionPolicy] = "lru"
    router: str | Plugin[Router] = DEFAULT_ROUTER
    queue: str | Plugin[QueueOrder] = "fcfs"
    scheduler: str = "vllm"
    cost: Plugin[CostModel] | None = None  # times the steps instead of the table
    ttl_s: float = 0.0
    # A prefill runs on a decode replica if it has at most so many new tokens, or is MEMORY_BOUND.
    local_prefill: int = 0
    overlap_layers: int = 1  # the pieces in which KV is sent; all but the last overlap the prefill
    seed: int = 0
    router_delay_s: float = 0.0
    failures: tuple[Failure, ...] = ()
    autoscale: AutoscaleOptions | None = None
    pools_share_gpus: bool = True  # so a replica can change from one role to the other
    steering: Plugin[Scheduler] | None = None

    def with_own_shared(self) -> tuple["ClusterSpec", Any]:
        """With a new copy of the object that its plug-ins share, and that copy."""
        plugins = {name: each for name, each in self._asdict().items() if isinstance(each, Plugin)}
        common = copy_of_shared(next((each.shared for each in plugins.values()), None))
        bound: dict[str, Any] = {n: replace(p, shared_copy=common) for n, p in plugins.items()}
        return self._replace(**bound), common.whole

    @property
    def room_blocks(self) -> int:
        """For the prefixes that a prefill can hit."""
        pools = self.pools if self.local_prefill else self.pools[:1]
        return sum(pool.room_blocks(pool.replicas) for pool in pools)


class Watch(NamedTuple):
    """What to judge and record, beyond the usual."""

    slo: Slo
    most_misses: Sequence[int] = ()  # give up once a group has more requests that miss the SLO
    steps_from_s: float = 0.0  # log the steps in this window
    steps_until_s: float = 0.0
    group_of: Ints | None = None  # by request; None for one group
    load_window_s: float = 0.0  # above 0: meter the load in windows of this length
    keeps_details: bool = True  # each request's `prefill`, `longest_gap` and `decode_replica`


class Outcome(NamedTuple):
    """Times are in ticks. Only a request that is `completed` has times other than its arrival."""

    gave_up: bool
    # One element a request.
    status: NDArray[np.uint8]  # FINISHED, REJECTED, SHED or ABORTED; WAITING if it was not sent
    measured: Bools  # it was sent, and after the warm-up
    arrival: Ints
    first_token: Ints
    finish: Ints
    queue: Ints  # held, lost to a failure, or waiting to be admitted in either pool
    transfer: Ints  # waiting for KV from a tier or another replica
    prefill: Ints  # from admission to the end of the prefill, less `transfer`
    cached_tokens: Ints
    replica: Ints
    decode_replica: Ints
    met_slo: Bools
    longest_gap: Ints  # between two of its tokens
    # One element a replica, over the whole run. GPUs that change roles are one in each pool.
    number: Ints  # by which users know those GPUs; NONE if they never took that role
    pool: Ints  # 0 for the pool that prefills, 1 for a decode pool
    compute_bound: Ints
    memory_bound: Ints
    largest_batch: int  # decodes in a step
    last_step_end: int  # after the last token, if that step's requests were then shed
    preempted: Ints  # a request's row, each time
    restarted: Ints  # the same
    migrated: Ints  # the same
    # Over the requests after the warm-up.
    prefill_ticks: int
    front_end_s: float
    tier_tokens: Ints
    fetched_tokens: int  # from other replicas
    once_computed_tokens: int  # what had been computed somewhere when the request was admitted
    once_cached_tokens: int  # the part of that which could ever have been hit
    elsewhere_tokens: int  # what another replica then held beyond this one
    gap_counts: Ints  # gaps between tokens; see `histogram`
    steps: Ints  # rows of (replica, start, end, steps, decodes, prefill tokens, memory-bound)
    step_requests: list[list[int]]  # for each of those
    changes: Ints  # rows of (replica, time, its new state); each is STOPPED before its first
    redirected: int = 0  # requests that a plug-in sent to a replica that was not active
    plugins: Plugins = {}  # noqa: RUF012
    load: Floats | None = None  # see `LoadMeter.table`
    load_start: int = 0  # of its first window: the end of the lead-in, by the trace's clock
    written_tokens: tuple[int, ...] = ()  # to each tier, over the whole run
    falls_behind: bool = False  # its clients wait, and it could not keep to their logged pace

    @property
    def sent(self) -> Bools:
        was_sent: Bools = self.status != WAITING
        return was_sent

    @property
    def preemptions(self) -> int:
        return int(self.measured[self.preempted].sum())

    @property
    def rejected(self) -> Bools:
        is_rejected: Bools = self.status == REJECTED
        return is_rejected

    @property
    def shed(self) -> Bools:
        is_shed: Bools = self.status == SHED
        return is_shed

    @property
    def aborted(self) -> Bools:
        is_aborted: Bools = self.status == ABORTED
        return is_aborted

    @property
    def completed(self) -> Bools:
        is_finished: Bools = self.status == FINISHED
        return is_finished

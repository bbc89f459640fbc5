"""A trace as caches and the simulator see it."""

import math
from collections.abc import Iterable
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from kvreplay.arrays import Floats, Ints, Prompts, Waits
from kvreplay.cache.absences import Absences, Distances
from kvreplay.cache.build import build_cache
from kvreplay.cache.distances import stack_distances
from kvreplay.cache.extent import Directory
from kvreplay.cache.hit_rule import Hybrid, hit_tokens, in_blocks_of
from kvreplay.cache.policies.plugin import PluginPolicy, Units
from kvreplay.cache.policies.table import ENDLESS_BLOCKS, make_policy
from kvreplay.cache.replay import Residency, ceiling_blocks, replay
from kvreplay.errors import DeploymentError
from kvreplay.experiment.classes import classes_of
from kvreplay.experiment.experiment import LoadSettings
from kvreplay.experiment.sources import read_source
from kvreplay.experiment.target import Target
from kvreplay.plugins.facts import Agents, RequestFacts
from kvreplay.plugins.interfaces import EvictionPolicy
from kvreplay.plugins.loading import Plugin
from kvreplay.progress import Progress, ignore_progress
from kvreplay.serving.clock import DAY, LAST_TICK, TICKS_PER_NS, TICKS_PER_S
from kvreplay.serving.spec import Classes, MeasuredPeriod, PictureWork, Workload, limits_s
from kvreplay.trace.model import DEFAULT_BLOCK_SIZE, PICTURE_COLUMNS, Trace
from kvreplay.trace.tools.grow import grow
from kvreplay.trace.tools.sessions import steady_sessions
from kvreplay.trace.tools.starts import resample
from kvreplay.trace.tools.subset import take
from kvreplay.trace.tools.turns import (
    all_waits,
    clock_waits,
    paced_ns,
    parents,
    task_numbers,
    with_short_pauses,
)
from kvreplay.trace.tree.replies import assume_replies, prompts_with_replies
from kvreplay.trace.tree.sharing import common_depths, families, names_conversations

_NOTABLE_REUSE = 0.25  # of the prompt tokens


class Traffic:
    def __init__(self, trace: Trace, load: LoadSettings) -> None:
        if load.reuse_replies:
            trace = assume_replies(trace)
        if load.follow_turns is None:
            load = replace(load, follow_turns=bool(load.sessions) or trace.has_think_times)
        most_ns = None if load.max_think_s is None else round(load.max_think_s * 1e9)
        self._drawn_from = trace if load.sessions else None
        if load.sessions:
            trace = steady_sessions(
                trace, load.users, load.run_up_s, load.duration_s, load.seed, most_ns, load.speedup
            )
        else:
            trace = resample(trace, load.seed) if load.resample else trace
            trace = grow(trace, load.growth, load.seed)
            trace = trace if most_ns is None else with_short_pauses(trace, most_ns)
        self.trace = trace
        self.load = load
        self.block_size = trace.block_size or DEFAULT_BLOCK_SIZE
        # Rounded first, so that 0.29 of 100 is 29.
        self.end = end = len(trace) - trace.spare
        warmup = trace.lead_in + int(round(load.warmup * (end - trace.lead_in), 6))
        self.warmup = min(warmup, end - 1)
        self.measured, self.requests = slice(self.warmup, end), end - self.warmup
        self._most_hits: dict[Hybrid, Ints] = {}
        self.policies_replayed: list[EvictionPolicy] = []  # the instances of users' classes
        self._classes: dict[object, Classes | None] = {}

    @cached_property
    def prompts(self) -> Prompts:
        if self.load.partial_blocks:  # the publishers' way of counting, of prompts alone
            return self.trace.prompts(partial_blocks=True)
        return prompts_with_replies(self.trace)

    @cached_property
    def ceiling(self) -> Ints:
        """Each request's hit blocks under a cache that never evicts."""
        return ceiling_blocks(self.prompts)

    def distances(self, progress: Progress = ignore_progress) -> Distances:
        """LRU stack distances, counting the blocks that would have come during cut pauses."""
        runs = stack_distances(self.prompts, progress)
        if self.trace.moved_ns is None:
            return runs
        new_blocks = self.total(self.prompts.inserted - self.ceiling)
        per_ns = new_blocks / (1e9 * self.load.duration_s * (1 - self.load.warmup))
        return runs._replace(first=runs.first + (self._moved_ns(runs) * per_ns).astype(np.int64))

    def _moved_ns(self, runs: Distances) -> Ints:
        """By how much --sessions has brought each run nearer to its last use."""
        moved, conversation = self.trace.moved_ns, self.trace.conversation
        if moved is None:
            return np.zeros_like(runs.request)
        is_own = conversation[runs.request] == conversation[runs.last_user]
        return np.where(is_own, moved[runs.request] - moved[runs.last_user], 0)

    @cached_property
    def _absences(self) -> Absences | None:
        """The reuses that span a cut pause, timed by the trace's own clock."""
        trace, cut = self.trace, self.trace.cut_ns
        if cut is None and trace.moved_ns is None:
            return None
        moved = self._moved_ns(runs := self.distances())
        idle_ns = trace.arrival_ns[runs.request] - trace.arrival_ns[runs.last_user] + moved
        away = moved > 0 if cut is None else cut[runs.request] > cut[runs.last_user]
        chosen = Distances(*(column[away] for column in runs))
        return Absences(chosen, idle_ns[away] / 1e9, runs.depths()[away], self.block_size)

    @property
    def absences(self) -> Absences | None:
        found = self._absences
        return found and found._replace(idle_s=found.idle_s / self.load.speedup)

    @cached_property
    def agents(self) -> Agents | None:
        trace = self.trace
        if not names_conversations(trace):
            return None
        return Agents(task_numbers(trace), parents(trace), trace.waits_for_tool)

    @property
    def task(self) -> Ints:
        return self.agents.task if self.agents else self.trace.conversation

    @property
    def clients_wait(self) -> bool:
        return bool(self.load.follow_turns) and self.agents is not None

    @property
    def has_logged_pace(self) -> bool:
        """Whether clients who wait were logged on a real clock, with every turn's time."""
        trace, load = self.trace, self.load
        is_made_up = trace.has_notice("arrivals_made_up") or trace.has_notice("delay_from_arrival")
        return self.clients_wait and not (load.sessions or load.clients or is_made_up)

    @cached_property
    def prompt_tokens(self) -> int:
        return self.total(self.trace.input_tokens)

    @cached_property
    def ceiling_tokens(self) -> int:
        return self.total(self.tokens(self.ceiling))

    @property
    def longest_context(self) -> int:
        """The most tokens that a request has, with its reply."""
        return int((self.trace.input_tokens + self.trace.output_tokens).max())

    @property
    def reuses_prefixes(self) -> bool:
        """Whether this is more like the measured traffic with reuse than like random prompts."""
        return self.ceiling_tokens >= _NOTABLE_REUSE * self.prompt_tokens

    def total(self, each: np.ndarray) -> int:
        """The sum over the requests after the warm-up."""
        return int(each[self.measured].sum())

    def tokens(self, hit_blocks: Ints) -> Ints:
        return hit_tokens(hit_blocks, self.trace.input_tokens, self.block_size)

    def blocks(self, tokens: Ints) -> Ints:
        return -(-tokens // self.block_size)

    @property
    def grows_by_users(self) -> bool:
        """Whether more load means more users, and not the same requests in less time."""
        return bool(self.load.sessions) or (self.clients_wait and not self.load.clients)

    def times(self, factor: float) -> "Traffic":
        """This traffic at `factor` times the load, or just over."""
        load = self.load
        if factor == 1 or not self.grows_by_users:
            return self.with_load(speedup=load.speedup * factor)
        if self._drawn_from is not None and load.sessions:
            users = math.ceil(round(load.users * factor, 6))
            # Fewer users run for longer, or they could meet the target by luck.
            duration_s = load.duration_s * max(1, load.users / users)
            return self.of_users(users, duration_s)
        count = int(self.trace.conversation.max()) + 1
        return self.of_trace(self.trace, growth=math.ceil(round(count * factor, 6)) / count)

    def of_users(self, users: int, duration_s: float) -> "Traffic":
        """A `--sessions` load with another number of users and duration."""
        assert self._drawn_from is not None
        load = replace(self.load, sessions=users, growth=1.0, duration_s=duration_s)
        return Traffic(self._drawn_from, load)

    def without_replies(self) -> "Traffic":
        """This traffic as a cache that keeps only prompts sees it."""
        if not self.trace.repeats_replies:
            return self
        other = copy(self)
        for made in ("ceiling", "ceiling_tokens", "_absences"):
            vars(other).pop(made, None)
        other.prompts, other._most_hits = self.trace.prompts(), {}
        return other

    def with_load(self, **changes: Any) -> "Traffic":
        """A copy with load settings that leave the trace as it is."""
        other = copy(self)
        other.load = replace(self.load, **changes)
        return other

    def of_trace(self, trace: Trace, **changes: Any) -> "Traffic":
        """Traffic from a trace that is derived from this one, and so is not grown or redrawn."""
        as_it_is = replace(self.load, growth=1.0, resample=False, max_think_s=None)
        return Traffic(trace, replace(as_it_is, **changes))

    def part(self, lead_in: Ints, measured: Ints) -> "Traffic":
        """Traffic of these rows. For a `--sessions` load, a shorter run with about as many."""
        if self._drawn_from is not None:
            duration_s = self.load.duration_s * len(measured) / (self.end - self.trace.lead_in)
            run_up_s = self.load.run_up_s * max(1, len(lead_in)) / max(1, self.trace.lead_in)
            shorter = replace(self.load, duration_s=duration_s, run_up_s=run_up_s, warmup=0.0)
            return Traffic(self._drawn_from, shorter)
        trace = replace(take(self.trace, np.append(lead_in, measured)), lead_in=len(lead_in))
        return self.of_trace(trace, warmup=0.0)

    def rate(self, tokens: int) -> float | None:
        """These tokens' share of the prompt tokens; None for a trace without block ids."""
        return None if self.trace.block_size is None else tokens / self.prompt_tokens

    def replay(
        self,
        policy: str | Plugin[EvictionPolicy],
        capacity_blocks: int | None,
        hybrid: Hybrid | None,
        progress: Progress,
        ttl_s: float = 0.0,
        residency: Residency | None = None,
        block_bytes: float = 0.0,
    ) -> Ints:
        """Each request's hit tokens in one cache that sees them all."""
        trace, prompts, size = self.trace, self.prompts, self.block_size
        if ttl_s:  # where there are conversations, the time between their turns is what counts
            starts = ["no_common_clock"] if names_conversations(trace) else []
            trace.require_load(apart_from=[*starts, "outputs_unknown"])
        # The trace's own clock is kept, so the time to live is stretched instead.
        ns_per_s = 1e9 * self.load.speedup
        ttl_ns = min(int(np.ceil(round(ttl_s * ns_per_s, 3))), 2**62)
        if policy == "optimal":  # it knows the future of prefixes, not that of checkpoints
            hybrid = None
        if trace.block_size is None or (capacity_blocks is None and not ttl_ns and not hybrid):
            return self.tokens(self.ceiling)
        if hybrid:
            size, lengths = hybrid.block_size, (trace.input_tokens, trace.output_tokens)
            prompts = in_blocks_of(size, prompts, self.block_size, *lengths)
        if trace.moved_ns is not None and (absences := self.absences):
            room = ENDLESS_BLOCKS if capacity_blocks is None else capacity_blocks
            prompts = absences.applied(prompts, size, room, ttl_s)
        capacity = ENDLESS_BLOCKS
        if capacity_blocks is not None:
            capacity = min(capacity_blocks * self.block_size // size, capacity)
        units = Units(ns_per_s, size, block_bytes * size / self.block_size)
        facts = RequestFacts(prompts, trace.conversation, trace.tags, self.agents)
        cache = build_cache(
            Directory(prompts.parent, prompts.start),
            0,
            lambda blocks: make_policy(policy, blocks, units, prompts, facts),
            capacity,
            capacity,
            ttl_ns,
            hybrid,
        )
        if isinstance(ran := cache[0].policy, PluginPolicy):
            self.policies_replayed.append(ran.plugin)
        hit_blocks = replay(prompts, *cache, trace.arrival_ns, progress, residency)
        return hit_tokens(hit_blocks, trace.input_tokens, size)

    def most_hits(self, hybrid: Hybrid | None) -> Ints:
        """Each request's hit tokens with endless room and no expiry, under a model's hit rule."""
        if hybrid is None:
            return self.tokens(self.ceiling)
        if hybrid not in self._most_hits:
            self._most_hits[hybrid] = self.replay("lru", None, hybrid, ignore_progress)
        return self._most_hits[hybrid]

    @cached_property
    def inferred_conversations(self) -> Ints:
        """The trace's conversations, or else requests that share more than a common prefix."""
        return families(self.trace, common_depths(self.trace))

    def classes(self, target: Target) -> Classes | None:
        key = target.class_by, *target.classes.items(), target.slo
        if key not in self._classes:
            self._classes[key] = classes_of(self.trace, target)
        return self._classes[key]

    def limits_s(self, target: Target) -> tuple[Floats, Floats]:
        """Each request's limits on TTFT and TPOT."""
        ttft_s, tpot_s = limits_s(target.slo, self.classes(target))
        return np.broadcast_to(ttft_s, len(self.trace)), np.broadcast_to(tpot_s, len(self.trace))

    def pictures(self, rows: slice = slice(None)) -> PictureWork | None:
        trace, encoder = self.trace, self.load.encoder
        count, tokens, start, end = (trace.columns().get(name) for name in PICTURE_COLUMNS)
        if encoder is None or count is None or tokens is None or start is None or end is None:
            return None
        flops = tokens[rows] * encoder.token_flops(tokens[rows] / count[rows].clip(1))
        return PictureWork(start[rows], end[rows], flops)

    def workload(self, target: Target, routers: Iterable[object]) -> Workload:
        """The simulator's input. Conversations are inferred only if a router needs them."""
        trace = self.trace
        trace.require_load()
        days = trace.duration_s / self.load.speedup * TICKS_PER_S / DAY
        if days > LAST_TICK / DAY and self.load.clients is None:
            raise DeploymentError(
                f"the arrivals span {days:,.0f} days, and the simulator's clock stops at "
                f"{LAST_TICK // DAY}: check --time-unit, or use --speedup or --layout none"
            )
        workload = Workload(
            prompts=self.prompts,
            block_size=self.block_size,
            arrival=self._ticks(trace.arrival_ns),
            input_tokens=trace.input_tokens,
            output_tokens=trace.output_tokens,
            conversation=trace.conversation,
            clients=self.load.clients or 0,
            warmup_requests=self.warmup,
            lead_in=trace.lead_in,
            tags=trace.tags,
            classes=self.classes(target),
            waits=self.waits(),
            absences=self.absences,
            agents=self.agents,
            pictures=self.pictures(),
        )
        if self.load.sessions:
            start, last = workload.arrival[[self.warmup, self.end - 1]].tolist()
            workload = workload._replace(period=MeasuredPeriod(start, last - start))
        if "sticky" in routers:
            workload = workload._replace(inferred_conversation=self.inferred_conversations)
        return workload

    def waits(self) -> Waits | None:
        """Which requests wait for which others, with the delays in ticks."""
        trace, load, waits = self.trace, self.load, None
        if load.follow_turns:
            waits = all_waits(trace, keeps_gaps=not load.clients)
        elif trace.cut_ns is not None and not load.clients:
            waits = clock_waits(trace)
        return waits and waits._replace(delay=self._ticks(waits.delay))

    def as_sent(self) -> Trace:
        """The trace on the clock at which it is sent, without its spare requests."""
        trace, speedup = self.trace, self.load.speedup
        if speedup == 1 and not trace.spare and trace.cut_ns is None:
            return trace

        def scaled(ns: Ints) -> Ints:
            return np.where(ns < 0, ns, np.rint(ns / speedup).astype(np.int64))

        waits = trace.also_waits and trace.also_waits._replace(delay=scaled(trace.also_waits.delay))
        time = scaled(paced_ns(trace))
        trace = replace(
            trace.without_observations(),
            arrival_ns=time,
            think_ns=scaled(trace.think_ns),
            also_waits=waits,
            cut_ns=None,
            spare=0,
        )
        return take(trace, np.argsort(time[: self.end], kind="stable"))

    @property
    def paced_ticks(self) -> Ints:
        return self._ticks(paced_ns(self.trace))

    def _ticks(self, ns: Ints) -> Ints:
        if self.load.speedup == 1:  # exact
            return np.minimum(ns, LAST_TICK // TICKS_PER_NS) * TICKS_PER_NS
        scaled: Floats = np.minimum(ns * (TICKS_PER_NS / self.load.speedup), LAST_TICK)
        return np.rint(scaled).astype(np.int64)


def read_traffic(source: Any, load: LoadSettings, progress: Progress) -> Traffic:
    return Traffic(read_source(source, load, progress), load)

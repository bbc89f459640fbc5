"""A trace as caches and the simulator see it."""

from collections.abc import Iterable
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from msgspec import structs

from kvreplay.arrays import Floats, Ints, Prompts
from kvreplay.cache.build import build_cache
from kvreplay.cache.extent import Directory
from kvreplay.cache.hit_rule import Hybrid, hit_tokens, in_blocks_of
from kvreplay.cache.policies.plugin import PluginPolicy
from kvreplay.cache.policies.table import ENDLESS_BLOCKS, make_policy
from kvreplay.cache.replay import Residency, ceiling_blocks, replay
from kvreplay.errors import DeploymentError
from kvreplay.experiment.classes import classes_of
from kvreplay.experiment.options import ReplayOptions, ServingOptions
from kvreplay.experiment.settings import Settings
from kvreplay.plugins.facts import RequestFacts
from kvreplay.plugins.interfaces import EvictionPolicy
from kvreplay.plugins.loading import Plugin
from kvreplay.progress import Progress, ignore_progress
from kvreplay.serving.clock import DAY, LAST_TICK, TICKS_PER_S
from kvreplay.serving.spec import Classes, Workload, limits_s
from kvreplay.trace.model import DEFAULT_BLOCK_SIZE, NONE, Trace
from kvreplay.trace.read.arrivals import FOLLOW_TURNS, GIVE_A_RATE, SET_A_RATE
from kvreplay.trace.read.pipeline import load
from kvreplay.trace.tools.grow import grow
from kvreplay.trace.tools.sessions import LONGEST_GAP_NS, steady_sessions
from kvreplay.trace.tools.starts import resample
from kvreplay.trace.tools.subset import take
from kvreplay.trace.tree.replies import assume_replies, prompts_with_replies
from kvreplay.trace.tree.sharing import common_depths, families

_NOTABLE_REUSE = 0.25  # of the prompt tokens


class Traffic:
    def __init__(self, trace: Trace, options: ReplayOptions, seed: int = 0) -> None:
        if options.reuse_replies:
            trace = assume_replies(trace)
        if options.sessions:
            users = max(1, round(options.sessions * options.growth))
            trace = steady_sessions(trace, users, options.duration_s, seed)
        else:
            trace = grow(resample(trace, seed) if options.resample else trace, options.growth, seed)
        self.trace = trace
        self.options = options
        self.block_size = trace.block_size or DEFAULT_BLOCK_SIZE
        # Rounded first, so that 0.29 of 100 is 29.
        warmup = trace.lead_in + int(round(options.warmup * (len(trace) - trace.lead_in), 6))
        self.warmup = min(warmup, len(trace) - 1)
        self.measured = slice(self.warmup, None)
        self._most_hits: dict[Hybrid, Ints] = {}
        self.policies_replayed: list[EvictionPolicy] = []  # the instances of users' classes
        self._classes: dict[object, Classes | None] = {}

    @cached_property
    def prompts(self) -> Prompts:
        if self.options.partial_blocks:  # the publishers' way of counting, of prompts alone
            return self.trace.prompts(partial_blocks=True)
        return prompts_with_replies(self.trace)

    @cached_property
    def ceiling(self) -> Ints:
        """Each request's hit blocks under a cache that never evicts."""
        return ceiling_blocks(self.prompts)

    @cached_property
    def prompt_tokens(self) -> int:
        return self.total(self.trace.input_tokens)

    @cached_property
    def ceiling_tokens(self) -> int:
        return self.total(self.tokens(self.ceiling))

    @property
    def reuses_prefixes(self) -> bool:
        """Whether it is more like the measured traffic with reuse than like random prompts."""
        return self.ceiling_tokens >= _NOTABLE_REUSE * self.prompt_tokens

    def total(self, each: np.ndarray) -> int:
        """The sum over the requests after the warm-up."""
        return int(each[self.measured].sum())

    def tokens(self, hit_blocks: Ints) -> Ints:
        return hit_tokens(hit_blocks, self.trace.input_tokens, self.block_size)

    def blocks(self, tokens: Ints) -> Ints:
        return -(-tokens // self.block_size)

    @property
    def options_once_applied(self) -> ReplayOptions:
        """For a `Traffic` that is made from this one's trace."""
        return structs.replace(
            self.options, growth=1.0, resample=False, sessions=None, duration=None
        )

    def sped_up(self, factor: float) -> "Traffic":
        return self.with_options(speedup=self.options.speedup * factor)

    def with_options(self, **changes: Any) -> "Traffic":
        """For options that leave the trace as it is."""
        other = copy(self)
        other.options = structs.replace(self.options, **changes)
        return other

    def part(self, lead_in: Ints, measured: Ints) -> "Traffic":
        """Some of its requests, in order."""
        trace = replace(take(self.trace, np.append(lead_in, measured)), lead_in=len(lead_in))
        return Traffic(trace, structs.replace(self.options_once_applied, warmup=0.0))

    def ttl_warnings(self, ttl_s: float) -> list[str]:
        """How `--sessions` distorts the hits under this time to live."""
        trace, ttl_ns, found = self.trace, ttl_s * 1e9 * self.options.speedup, []
        if trace.lead_in and ttl_ns > LONGEST_GAP_NS:
            found.append(
                "--sessions cuts longer gaps to 5 min, so a --ttl above that seems to bridge them "
                "all: compare times to live on the trace itself"
            )
        if 0 < ttl_ns < trace.arrival_ns[trace.lead_in]:
            found.append(
                "--ttl is shorter than the warm-up of --sessions, so the run starts with colder "
                "caches than a steady load has: leave out its first part with --warmup"
            )
        return found

    def rate(self, tokens: int) -> float | None:
        """Unknown for a trace without ids."""
        return None if self.trace.block_size is None else tokens / self.prompt_tokens

    def replay(
        self,
        policy: str | Plugin[EvictionPolicy],
        capacity_blocks: int | None,
        hybrid: Hybrid | None,
        progress: Progress,
        expires: bool = True,
        residency: Residency | None = None,
    ) -> Ints:
        """Each request's hit tokens in one cache that sees them all."""
        trace, prompts, size = self.trace, self.prompts, self.block_size
        # The trace's own clock is kept, so the time to live is stretched instead.
        ns_per_s = 1e9 * self.options.speedup
        ttl_ns = min(int(np.ceil(round(self.options.ttl_s * ns_per_s, 3))), 2**62) if expires else 0
        if policy == "optimal":  # it knows the future of prefixes, not that of checkpoints
            hybrid = None
        if trace.block_size is None or (capacity_blocks is None and not ttl_ns and not hybrid):
            return self.tokens(self.ceiling)
        if hybrid:
            size, lengths = hybrid.block_size, (trace.input_tokens, trace.output_tokens)
            prompts = in_blocks_of(size, prompts, self.block_size, *lengths)
        capacity = ENDLESS_BLOCKS
        if capacity_blocks is not None:
            capacity = min(capacity_blocks * self.block_size // size, capacity)
        facts = RequestFacts(prompts, trace.conversation, trace.tags)
        cache = build_cache(
            Directory(prompts.parent, prompts.start),
            0,
            lambda blocks: make_policy(policy, blocks, ns_per_s, prompts, facts),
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
            self._most_hits[hybrid] = self.replay("lru", None, hybrid, ignore_progress, False)
        return self._most_hits[hybrid]

    @cached_property
    def inferred_conversations(self) -> Ints:
        """Those that the trace names; or else requests that share more than a common prefix."""
        return families(self.trace, common_depths(self.trace))

    def classes(self, serving: ServingOptions) -> Classes | None:
        key = serving.class_by, serving.class_, serving.slo
        if key not in self._classes:
            self._classes[key] = classes_of(self.trace, serving)
        return self._classes[key]

    def limits_s(self, serving: ServingOptions) -> tuple[Floats, Floats]:
        """Each request's limits on TTFT and TPOT."""
        ttft_s, tpot_s = limits_s(serving.slo, self.classes(serving))
        return np.broadcast_to(ttft_s, len(self.trace)), np.broadcast_to(tpot_s, len(self.trace))

    def workload(self, serving: ServingOptions, routers: Iterable[object]) -> Workload:
        """Conversations are inferred only if one of the routers needs them."""
        trace = self.trace
        days = trace.duration_s / self.options.speedup * TICKS_PER_S / DAY
        if days > LAST_TICK / DAY and serving.concurrency is None:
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
            clients=serving.concurrency or 0,
            warmup_requests=self.warmup,
            lead_in=trace.lead_in,
            tags=trace.tags,
            classes=self.classes(serving),
        )
        if "sticky" in routers:
            workload = workload._replace(inferred_conversation=self.inferred_conversations)
        if not serving.follow_turns:
            return workload
        think = np.where(trace.think_ns == NONE, NONE, self._ticks(trace.think_ns))
        return workload._replace(previous_turn=trace.previous_turn, think=think)

    def _ticks(self, ns: Ints) -> Ints:
        ticks_per_ns = TICKS_PER_S // 10**9
        if self.options.speedup == 1:  # exact
            return np.minimum(ns, LAST_TICK // ticks_per_ns) * ticks_per_ns
        scaled: Floats = np.minimum(ns * (ticks_per_ns / self.options.speedup), LAST_TICK)
        return np.rint(scaled).astype(np.int64)


def read_source(source: Any, settings: Settings, progress: Progress) -> Trace:
    trace = load(source, settings.trace, progress)
    answered = [FOLLOW_TURNS] if settings.serving.follow_turns else []
    answered += [SET_A_RATE, GIVE_A_RATE] if settings.replay.sessions else []
    left = tuple(each for each in trace.warnings if not each.endswith(tuple(answered)))
    return trace if left == trace.warnings else replace(trace, warnings=left)


def read_traffic(source: Any, settings: Settings, progress: Progress) -> Traffic:
    return Traffic(read_source(source, settings, progress), settings.replay, settings.trace.seed)

"""Runs a user's `EvictionPolicy` in the pool."""

# Compiled by mypyc.
from typing import Any, NamedTuple

from mypy_extensions import i64

from kvreplay.cache.extent import NONE, Extent
from kvreplay.cache.leaf_heap import KeptLeaves
from kvreplay.cache.named_pages import depth_of
from kvreplay.cache.policy import Policy
from kvreplay.errors import UsageError
from kvreplay.plugins.answers import failure, illegal, number, order
from kvreplay.plugins.facts import RequestFacts
from kvreplay.plugins.interfaces import CachedPrefix, EvictionPolicy
from kvreplay.plugins.loading import name_of, overrides


class Units(NamedTuple):
    """What a pool's counts stand for."""

    ticks_per_s: float
    block_size: int
    block_bytes: float


class PluginPolicy(Policy):
    """It is shown runs of blocks with one history, however those are cut into extents."""

    def __init__(self, plugin: EvictionPolicy, units: Units, facts: RequestFacts | None) -> None:
        super().__init__()
        self.plugin: Any = plugin  # so that an answer of a wrong type is ours to name
        self.ticks_per_s: float = units.ticks_per_s
        self.block_size: i64 = units.block_size
        self.block_bytes: float = units.block_bytes
        self.facts = facts
        self.whole_nodes = bool(plugin.whole_nodes)
        self.keeps = overrides(plugin, EvictionPolicy, "keep_s")
        self.round_ticks: i64 = _round_ticks(plugin, units.ticks_per_s)  # 0 for never
        self.reads_clock = True  # a prefix shows the time, so no eviction may be late
        self.listed = KeptLeaves()
        self.tickets: i64 = 0
        self.round: i64 = 0
        self.answers: dict[Extent, tuple[object, int]] = {}  # of each leaf
        self.heir: Extent | None = None  # the rest of a run whose last extent is being dropped

    def list_in(self, leaves: KeptLeaves, leaf: Extent, now: i64) -> None:
        key, kept_until = self._ask(leaf, now)
        leaves.add(key, kept_until, leaf)

    def round_at(self, now: i64) -> i64:
        return now // self.round_ticks if self.round_ticks > 0 else i64(0)

    def add(self, extent: Extent) -> None:
        if extent is not self.heir:
            self.answers[extent] = self._ask(extent, self.now)
        self.heir = None
        self.tickets += 1
        extent.slot = self.tickets
        key, kept_until = self.answers[extent]
        self.listed.add(key, kept_until, extent)

    def remove(self, extent: Extent) -> None:
        extent.slot = NONE
        del self.answers[extent]

    def dropping(self, extent: Extent, blocks: i64, expired: bool) -> None:
        parent = extent.parent
        if parent is not None and blocks == extent.end - extent.start and _goes_on(parent, extent):
            self.heir, self.answers[parent] = parent, self.answers[extent]

    def victim(self) -> Extent:
        if self.round != self.round_at(self.now):
            self.round = self.round_at(self.now)
            for leaf in self.listed.take_all():
                self.add(leaf)
        return self.listed.first(self.now)

    def _ask(self, extent: Extent, now: i64) -> tuple[object, int]:
        """Its key, and the time until which it is kept."""
        plugin, prefix = self.plugin, self._shown(extent, now)
        try:
            rank, keep_s = plugin.rank(prefix), plugin.keep_s(prefix) if self.keeps else 0.0
        except Exception as error:
            raise failure(plugin, extent.request, error) from error
        seconds: float = number(plugin, extent.request, keep_s) if self.keeps else 0.0
        if seconds < 0.0:
            raise illegal(plugin, extent.request, keep_s, "seconds, from 0")
        kept_until = int(extent.used_at) + round(min(seconds, 1e18) * self.ticks_per_s)
        return order(plugin, extent.request, rank), kept_until

    def _shown(self, extent: Extent, now: i64) -> CachedPrefix:
        first, is_checkpoint = extent, extent.chain < NONE
        while first.parent is not None and _goes_on(first.parent, first):
            first = first.parent
        blocks = extent.end - first.start
        return CachedPrefix(
            extent.created,
            extent.used,
            float(extent.used_at) / self.ticks_per_s,
            extent.uses,
            extent.request,
            extent.prompt_blocks,
            self.facts,
            (depth_of(extent.chain) if is_checkpoint else extent.end) * self.block_size,
            0 if is_checkpoint else blocks * self.block_size,
            round(float(blocks) * self.block_bytes),
            is_checkpoint,
            float(now) / self.ticks_per_s,
        )


def _goes_on(parent: Extent, child: Extent) -> bool:
    is_alike = parent.created == child.created and parent.used == child.used
    return is_alike and parent.uses == child.uses and parent.children == 1 and parent.pins == 0


def _round_ticks(plugin: EvictionPolicy, ticks_per_s: float) -> int:
    seconds: object = plugin.rerank_s
    if seconds is None:
        return 0
    if not (isinstance(seconds, int | float) and 0 <= seconds <= 86_400):
        raise UsageError(f"{name_of(plugin)}: rerank_s is {seconds!r}; expected 0 to 86,400")
    return min(max(1, round(seconds * ticks_per_s)), 1 << 62)

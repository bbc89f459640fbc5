"""Runs a user's `EvictionPolicy` in the pool."""

# Compiled by mypyc.
from collections.abc import Callable
from heapq import heappop, heappush

from mypy_extensions import i64

from kvreplay.cache.extent import NONE, Extent
from kvreplay.cache.policy import Leaves, Policy
from kvreplay.plugins.facts import RequestFacts
from kvreplay.plugins.interfaces import CachedPrefix, EvictionPolicy
from kvreplay.plugins.loading import failure, illegal, number, overrides


class PluginPolicy(Policy):
    """A protected leaf waits in `kept`, and its `queue` is then a ticket above 0."""

    def __init__(
        self, plugin: EvictionPolicy, ticks_per_s: float, facts: RequestFacts | None
    ) -> None:
        super().__init__()
        self.plugin = plugin
        self.ticks_per_s = ticks_per_s
        self.facts = facts
        self.whole_nodes = bool(plugin.whole_nodes)
        self.reads_clock = overrides(plugin, EvictionPolicy, "keep_s")
        self.kept = Leaves()
        self.deadlines: list[tuple[int, int, Extent]] = []  # a heap, with each one's ticket
        self.tickets: i64 = 0

    def rank(self, extent: Extent) -> float:
        return self._ask(self.plugin.rank, self._shown(extent))

    def kept_until(self, extent: Extent) -> int:
        if not self.reads_clock:
            return 0
        keep_s = self._ask(self.plugin.keep_s, self._shown(extent))
        if keep_s < 0.0:
            raise illegal(self.plugin, extent.request, keep_s, "seconds, from 0")
        return int(extent.used_at) + round(min(keep_s, 1e18) * self.ticks_per_s)

    def add(self, extent: Extent) -> None:
        extent.rank, extent.queue = self.rank(extent), 0
        if self.reads_clock and (until := self.kept_until(extent)) > int(self.now):
            self.tickets += 1
            extent.queue = self.tickets
            heappush(self.deadlines, (until, self.tickets, extent))
        (self.kept if extent.queue > 0 else self.leaves).add(extent)

    def remove(self, extent: Extent) -> None:
        (self.kept if extent.queue > 0 else self.leaves).remove(extent)

    def victim(self) -> Extent:
        while self.deadlines and self.deadlines[0][0] <= int(self.now):
            _, ticket, extent = heappop(self.deadlines)
            if extent.slot != NONE and extent.queue == ticket:
                self.kept.remove(extent)
                extent.queue = 0
                self.leaves.add(extent)
        return (self.leaves if self.leaves.size > 0 else self.kept).first()

    def _shown(self, extent: Extent) -> CachedPrefix:
        return CachedPrefix(
            extent.created,
            extent.used,
            float(extent.used_at) / self.ticks_per_s,
            extent.uses,
            extent.request,
            extent.prompt_blocks,
            self.facts,
        )

    def _ask(self, method: Callable[[CachedPrefix], float], prefix: CachedPrefix) -> float:
        ask: Callable[[CachedPrefix], object] = method  # so that a wrong type is ours to name
        try:
            answer = ask(prefix)
        except Exception as error:
            raise failure(self.plugin, prefix.request, error) from error
        return number(self.plugin, prefix.request, answer)

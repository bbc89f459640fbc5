"""A store below HBM that evicts as the cache's policy says, where that is not LRU.

A block keeps its history as it moves between HBM and tiers. As in a pool, only leaves are evicted:
blocks that nothing in the same tier extends. A checkpoint's pages are a chain with no parent.
"""

# Compiled by mypyc.
from __future__ import annotations

from bisect import bisect_left, insort
from heapq import heappop, heappush

from mypy_extensions import i64

from kvreplay.cache.extent import NONE, Directory, Extent
from kvreplay.cache.leaf_heap import KeptLeaves
from kvreplay.cache.policy import Policy
from kvreplay.cache.tier import Tier


class RankedTier(Tier):
    """It may pass its capacity until `trim`, so that all of one write is ranked together."""

    def __init__(self, capacity: i64, directory: Directory, policy: Policy, ttl: i64) -> None:
        super().__init__(capacity)
        self.directory = directory
        self.policy = policy  # a pool's, of which only keys, deadlines and rounds are asked
        self.ttl = ttl
        self.runs: dict[int, list[Extent]] = {}  # by chain, in order of depth
        self.forks: dict[int, list[int]] = {}  # by chain: the depths at which held chains leave it
        self.leaves = KeptLeaves()
        self.round: i64 = 0  # the policy's, in which the leaves were last ranked
        self.now: i64 = 0
        self.expiring: list[tuple[int, int, int, int]] = []  # a heap of (used_at, chain, range)
        self.tickets: i64 = 0
        self.used_once: i64 = 0  # blocks

    def reach(self, chain: i64, start: i64, end: i64, fresh_after: i64 = -1) -> i64:
        runs = self.runs.get(chain)
        if runs is not None:
            for place in range(_first_beyond(runs, start), len(runs)):
                run = runs[place]
                if run.start > start or start >= end or run.used_at <= fresh_after:
                    break
                start = run.end
        return min(start, end)

    def has_any(self, chain: i64) -> bool:
        return chain in self.runs

    def history(self, chain: i64, start: i64, end: i64, fresh_after: i64) -> list[Extent]:
        """Copies of what it holds of these blocks. Changes nothing."""
        found: list[Extent] = []
        runs = self.runs.get(chain)
        if runs is not None:
            for place in range(_first_beyond(runs, start), len(runs)):
                run = runs[place]
                if run.start >= end:
                    break
                if run.used_at > fresh_after:
                    found.append(_part(run, max(start, run.start), min(end, run.end)))
        return found

    def take(self, extent: Extent, start: i64, end: i64, now: i64) -> None:
        self.write(extent, start, end, now, 0)

    def write(self, extent: Extent, start: i64, end: i64, now: i64, new_uses: i64) -> None:
        """Blocks that are here already keep their age, and their uses grow by `new_uses`."""
        self._expire(now)
        self.written += end - start
        if self.ttl > 0:
            heappush(self.expiring, (int(extent.used_at), int(extent.chain), int(start), int(end)))
        for old in reversed(self._remove(extent.chain, start, end)):
            if old.end < end:
                self.admit(_part(extent, old.end, end))
            run = _part(extent, old.start, old.end)
            run.uses = max(run.uses, old.uses + new_uses)
            run.created = min(run.created, old.created)
            self.insert(run)
            self.written -= old.end - old.start
            end = old.start
        if start < end:
            self.admit(_part(extent, start, end))

    def trim(self, now: i64) -> None:
        self._expire(now)
        while self.held > self.capacity:
            self._rank_again()
            victim = self.victim()
            chain, end = victim.chain, victim.end
            start = max(victim.start, end - self.share(victim), self._last_fork(chain, end))
            self._remove(chain, start, end)
            self.evicted(victim, start, end)
            if self.below is not None:
                self.below.take(victim, start, end, now)
        if self.below is not None:
            self.below.trim(now)

    def discard(self, chain: i64, start: i64, end: i64) -> None:
        self._remove(chain, start, end)

    def clear(self) -> None:
        self.runs, self.forks, self.expiring, self.leaves = {}, {}, [], KeptLeaves()
        self.held = self.used_once = 0

    def admit(self, run: Extent) -> None:
        """These blocks were not here."""
        self.insert(run)

    def offer(self, leaf: Extent) -> None:
        self.policy.list_in(self.leaves, leaf, self.now)

    def victim(self) -> Extent:
        return self.leaves.first(self.now)

    def share(self, victim: Extent) -> i64:
        """The most blocks to take before choosing again."""
        return self.held - self.capacity

    def evicted(self, victim: Extent, start: i64, end: i64) -> None:
        """For want of room."""

    def insert(self, run: Extent) -> None:
        runs = self.runs.setdefault(run.chain, [])
        runs.insert(_first_beyond(runs, run.start), run)
        self._count(run, 1)
        self._review(run.chain, run.end)

    def _remove(self, chain: i64, start: i64, end: i64) -> list[Extent]:
        """Returns what was here of these blocks, in order of depth."""
        removed: list[Extent] = []
        runs = self.runs.get(chain)
        if runs is None:
            return removed
        place = _first_beyond(runs, start)
        while place < len(runs) and runs[place].start < end:
            run = runs[place]
            if run.start < start:
                runs.insert(place, _part(run, run.start, start))
                run.start = start
                place += 1
            if run.end > end:
                removed.append(_part(run, run.start, end))
                run.start = end
            else:
                removed.append(runs.pop(place))
                run.slot = NONE
        if not runs:
            del self.runs[chain]
        for run in removed:
            self._count(run, -1)
        return removed

    def _count(self, run: Extent, change: i64) -> None:
        """A run has come or gone, so the block before it may have ceased to be a leaf, or begun."""
        blocks, chain, directory = change * (run.end - run.start), run.chain, self.directory
        self.held += blocks
        if run.uses <= 1:
            self.used_once += blocks
        if run.start == 0:
            return
        if chain >= 0 and run.start == directory.start_of(chain):
            chain = directory.chain_at(chain, run.start - 1)
            forks = self.forks.setdefault(chain, [])
            if change > 0:
                insort(forks, int(run.start))
            else:
                del forks[bisect_left(forks, int(run.start))]
                if not forks:
                    del self.forks[chain]
        self._review(chain, run.start)

    def _review(self, chain: i64, depth: i64) -> None:
        """List the run that ends here if it is a leaf, and otherwise void its ticket."""
        runs = self.runs.get(chain)
        if runs is None:
            return
        after = _first_beyond(runs, depth)
        if after == 0 or runs[after - 1].end != depth:
            return
        run = runs[after - 1]
        is_continued = after < len(runs) and runs[after].start == depth
        if is_continued or self._last_fork(chain, depth + 1) == depth:
            run.slot = NONE
        elif run.slot == NONE:
            self.tickets += 1
            run.slot = self.tickets
            self.offer(run)

    def _last_fork(self, chain: i64, before: i64) -> i64:
        """0 if there is none."""
        forks = self.forks.get(chain)
        if forks is None or forks[0] >= int(before):
            return 0
        return i64(forks[bisect_left(forks, int(before)) - 1])

    def _rank_again(self) -> None:
        if self.round != self.policy.round_at(self.now):
            self.round = self.policy.round_at(self.now)
            for leaf in self.leaves.take_all():
                self.offer(leaf)

    def _expire(self, now: i64) -> None:
        """Or blocks with a high rank would keep their room when they can no longer hit."""
        self.now = now
        while self.expiring and self.expiring[0][0] <= int(now - self.ttl):
            _, chain, start, end = heappop(self.expiring)
            for run in self.history(chain, start, end, -1):
                if run.used_at <= now - self.ttl:
                    self._remove(chain, run.start, run.end)


class S3FifoTier(RankedTier):
    """The small queue is `free`, of blocks used once, and the main queue is `kept`.

    A hit takes a block to HBM and back, to the end of the main queue: that is its second chance.
    """

    def __init__(self, capacity: i64, directory: Directory, policy: Policy, ttl: i64) -> None:
        super().__init__(capacity, directory, policy, ttl)
        self.small_target = capacity // 10
        self.ghosts = Tier(capacity - self.small_target)

    def clear(self) -> None:
        super().clear()
        self.ghosts.clear()

    def admit(self, run: Extent) -> None:
        """A ghost counts as used before."""
        start, span = run.start, self.ghosts.spans.get(run.chain)
        while span is not None and span.start < run.end:
            if span.end > start:
                if span.start > start:
                    self.insert(_part(run, start, span.start))
                known = _part(run, max(start, span.start), min(span.end, run.end))
                known.uses, start = max(known.uses, 2), known.end
                self.insert(known)
            span = span.deeper
        self.ghosts.discard(run.chain, run.start, run.end)
        if start < run.end:
            self.insert(_part(run, start, run.end))

    def offer(self, leaf: Extent) -> None:
        (self.leaves.free if leaf.uses <= 1 else self.leaves.kept).add(0.0, leaf)

    def victim(self) -> Extent:
        main = self.leaves.kept.first()
        if main is not None and self.used_once < self.small_target:
            return main
        return super().victim()

    def share(self, victim: Extent) -> i64:
        needed = self.held - self.capacity
        if victim.uses <= 1 and self.leaves.kept.first() is not None:
            return min(needed, self.used_once - self.small_target + 1)
        return needed

    def evicted(self, victim: Extent, start: i64, end: i64) -> None:
        if victim.uses <= 1:
            self.ghosts.put(victim.chain, start, end, 0)


def _first_beyond(runs: list[Extent], depth: i64) -> i64:
    """The place of the first run that ends beyond `depth`."""
    low: i64 = 0
    high: i64 = len(runs)
    while low < high:
        middle = (low + high) >> 1
        if runs[middle].end > depth:
            high = middle
        else:
            low = middle + 1
    return low


def _part(extent: Extent, start: i64, end: i64) -> Extent:
    part = Extent(NONE, extent.chain, start, end, None)
    part.created, part.used, part.used_at = extent.created, extent.used, extent.used_at
    part.uses, part.request, part.prompt_blocks = extent.uses, extent.request, extent.prompt_blocks
    return part

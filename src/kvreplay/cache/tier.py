"""A store below HBM: any set of blocks, the oldest written evicted first."""

# Compiled by mypyc.
from __future__ import annotations

from mypy_extensions import i64

from kvreplay.cache.extent import Extent


class Span:
    """Blocks `start` to `end` of one chain. The deepest counts as written first."""

    def __init__(self, chain: i64, start: i64, end: i64, used_at: i64) -> None:
        self.chain = chain
        self.start = start
        self.end = end
        self.used_at = used_at
        self.deeper: Span | None = None
        self.older: Span | None = None
        self.newer: Span | None = None


class Tier:
    """Unlike a pool, it can hold a block without its ancestors, which may still be in HBM."""

    def __init__(self, capacity: i64) -> None:
        self.capacity = capacity
        self.held: i64 = 0
        self.written: i64 = 0  # blocks that it did not hold already
        self.below: Tier | None = None  # receives what is evicted
        self.spans: dict[int, Span] = {}  # each chain's shallowest
        self.oldest: Span | None = None
        self.newest: Span | None = None

    def reach(self, chain: i64, start: i64, end: i64, fresh_after: i64 = -1) -> i64:
        """How far towards `end` a chain is held from `start` on, without a gap or a stale block."""
        span = self.spans.get(chain)
        while span is not None and span.start <= start:
            if span.used_at > fresh_after:
                start = max(start, span.end)
            span = span.deeper
        return min(start, end)

    def has_any(self, chain: i64) -> bool:
        return chain in self.spans

    def put(self, chain: i64, start: i64, end: i64, used_at: i64) -> None:
        """Write blocks as the newest, and evict what no longer fits."""
        self.renew(chain, start, end)
        self.held += end - start
        self.written += end - start
        last = self.newest
        if last is not None and (last.chain, last.start, last.used_at) == (chain, end, used_at):
            last.start = start
        else:
            self._link(Span(chain, start, end, used_at), last, None)
        while self.held > self.capacity:
            span = self.oldest
            assert span is not None
            cut = max(span.start, span.end - (self.held - self.capacity))
            if self.below is not None:
                self.below.put(span.chain, cut, span.end, span.used_at)
            self.discard(span.chain, cut, span.end)

    def take(self, extent: Extent, start: i64, end: i64, now: i64) -> None:
        """These blocks of an extent are evicted from the level above, which then calls `trim`."""
        self.put(extent.chain, start, end, extent.used_at)

    def trim(self, now: i64) -> None:
        """Evict what no longer fits, unless that was done as it was written."""

    def renew(self, chain: i64, start: i64, end: i64) -> None:
        """Discard blocks that are about to be put again, which then writes nothing."""
        held = self.held
        self.discard(chain, start, end)
        self.written -= held - self.held

    def clear(self) -> None:
        self.spans, self.held = {}, 0
        self.oldest = self.newest = None

    def discard(self, chain: i64, start: i64, end: i64) -> None:
        span = self.spans.get(chain)
        shallower: Span | None = None
        while span is not None and span.start < end:
            deeper = span.deeper
            self.held -= max(0, min(end, span.end) - max(start, span.start))
            if span.start >= start and span.end <= end:
                self._unlink(span, shallower)
                span = deeper
                continue
            if span.start >= start:
                span.start = end
            elif span.end > end:
                rest = Span(chain, end, span.end, span.used_at)
                span.end = start
                self._link(rest, span.older, span)
            else:
                span.end = min(span.end, start)
            shallower, span = span, deeper

    def _link(self, span: Span, older: Span | None, newer: Span | None) -> None:
        self._join(older, span)
        self._join(span, newer)
        shallower = self.spans.get(span.chain)
        if shallower is None or shallower.start > span.start:
            span.deeper = shallower
            self.spans[span.chain] = span
            return
        while shallower.deeper is not None and shallower.deeper.start < span.start:
            shallower = shallower.deeper
        span.deeper = shallower.deeper
        shallower.deeper = span

    def _unlink(self, span: Span, shallower: Span | None) -> None:
        self._join(span.older, span.newer)
        if shallower is not None:
            shallower.deeper = span.deeper
        elif span.deeper is not None:
            self.spans[span.chain] = span.deeper
        else:
            del self.spans[span.chain]

    def _join(self, older: Span | None, newer: Span | None) -> None:
        if older is None:
            self.oldest = newer
        else:
            older.newer = newer
        if newer is None:
            self.newest = older
        else:
            newer.older = older

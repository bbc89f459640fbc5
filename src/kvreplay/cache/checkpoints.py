"""Where a hybrid model can resume: the window's KV or the recurrent state at a prefix's end.

A checkpoint is an extent with no parent, tied to the extent that ends its prefix. So the eviction
policy, the time to live and the tiers treat it as they do any leaf. No request pins one: a running
sequence holds pages of its own, and a checkpoint counts as a copy of those. A vLLM replica shares
them instead, page by page; see `NamedPages`.
"""

# Compiled by mypyc.
from __future__ import annotations

from typing import Final

from mypy_extensions import i64

from kvreplay.cache.depths import SavedDepths
from kvreplay.cache.extent import Directory, Extent
from kvreplay.cache.hit_rule import Hybrid
from kvreplay.cache.named_pages import page_key, page_name
from kvreplay.cache.pool import BlockPool

SGLANG_RUNNING_STATES: Final = 3  # its own, and two from which checkpoints are taken in turn


class Pages:
    """The room that the window and recurrent layers take."""

    def __init__(self, hybrid: Hybrid, schedules_ahead: bool = False) -> None:
        self.block_size: i64 = hybrid.block_size
        self.window: i64 = hybrid.window
        self.window_pages: i64 = hybrid.window_pages
        self.chunked: bool = hybrid.chunked
        self.state_pages: i64 = hybrid.state_pages
        self.step_tokens: i64 = hybrid.step_tokens
        self.has_own_pool: bool = hybrid.own_pool > 0  # and with it the rest of SGLang's rules
        self.are_named = not (self.has_own_pool or self.chunked)
        self.splits_tail: bool = hybrid.splits_tail
        self.drops_superseded = self.state_pages > 0 and self.has_own_pool
        # vLLM frees a page only when the step that last reads it has ended.
        lag: i64 = 1 if schedules_ahead and self.are_named else 0
        self.most_window_blocks = self.blocks(self.window - 1 + (1 + lag) * self.step_tokens) + 1
        self.most_states = 3 + 2 * lag  # a chunk's first, its last, and a checkpoint's
        decode_blocks = self.blocks(self.window + lag) + 1
        self.most_in_decode = self.window_pages * decode_blocks + self.state_pages * (2 + lag)
        self.least_states: i64 = SGLANG_RUNNING_STATES if self.has_own_pool else 1

    def saves_after_reply(self, has_reply_ids: bool) -> bool:
        """SGLang saves only at a request's end, which is its prompt's if no reply can be hit."""
        return has_reply_ids if self.has_own_pool else self.state_pages > 0 or self.chunked

    def blocks(self, tokens: i64) -> i64:
        return (tokens + self.block_size - 1) // self.block_size

    def behind_window(self, computed: i64) -> i64:
        """The blocks that the next token does not see."""
        if self.window == 0:
            return computed // self.block_size
        if self.chunked:
            return (computed - computed % self.window) // self.block_size
        return max(0, computed - self.window + 1) // self.block_size

    def of_checkpoint(self, depth: i64, last: i64) -> i64:
        """It shares the window's pages that come before the checkpoint at `last`."""
        first = last if self.chunked else max(last, self.behind_window(depth * self.block_size))
        return max(1, self.state_pages + self.window_pages * (depth - first))

    def to_resume(self, depth: i64) -> i64:
        window_blocks = depth - self.behind_window(depth * self.block_size)
        return self.state_pages + self.window_pages * window_blocks

    def in_chunk(self, start: i64, end: i64) -> i64:
        """While a prefill computes these tokens. It holds the state that it starts from, too."""
        states: i64 = 2 if 0 < self.blocks(start) < self.blocks(end) else 1
        window_blocks = self.blocks(end) - self.behind_window(start)
        return self._held(states, window_blocks)

    def in_decode(self, prompt: i64, tokens: i64) -> i64:
        """This never falls as `tokens` rises: the window is taken at its most usual size.

        Once the reply passes the end of a block, the state there is held as well.
        """
        states: i64 = 2 if self.blocks(tokens) > self.blocks(prompt) else 1
        usual = 1 + (self.window - 1 + self.block_size // 2) // self.block_size
        if self.chunked:
            usual = self.blocks(self.window // 2) + 1
        return self._held(states, min(self.blocks(tokens), usual))

    def to_admit(self, start: i64, end: i64) -> i64:
        """The most in any step that computes some of these tokens."""
        states: i64 = self.most_states if end > self.block_size else 1
        window_blocks = min(self.blocks(end) - self.behind_window(start), self.most_window_blocks)
        return max(self._held(states, window_blocks), self.in_decode(end, end))

    def _held(self, states: i64, window_blocks: i64) -> i64:
        return self.state_pages * max(states, self.least_states) + self.window_pages * window_blocks


def checkpoint_key(directory: Directory, chain: i64, depth: i64) -> i64:
    return page_key(page_name(directory, chain, depth), 0)


class Checkpoints:
    """Those of one block pool. They lie in its `checkpoint_store`."""

    def __init__(self, pool: BlockPool, store: BlockPool, pages: Pages) -> None:
        self.pool: Final = pool
        self.store: Final = store
        self.pages = pages
        self.forgets_in: SavedDepths | None = None  # is told of states that the engine drops
        pool.checkpoint_store = store

    def deepest(self, chain: i64, depth: i64) -> i64:
        """Where a hit ends, in a prefix that is here. Changes nothing."""
        if self.pages.chunked:
            return depth
        extent = self.pool.locate(chain, depth)
        while extent is not None and (extent.checkpoint is None or extent.end > depth):
            extent = extent.parent
        return i64(0) if extent is None else extent.end

    def find(self, chain: i64, depth: i64) -> Extent | None:
        extent = self.pool.locate(chain, depth)
        return None if extent is None or extent.end != depth else extent.checkpoint

    def resume(self, chain: i64, depth: i64, request: i64, prompt_blocks: i64) -> None:
        """Mark as used the checkpoint at a hit, and those whose pages it shares."""
        first = min(depth - 1, self.pages.behind_window(depth * self.pages.block_size))
        extent = self.pool.locate(chain, depth)
        while extent is not None and extent.end > first:
            checkpoint = extent.checkpoint
            if checkpoint is not None and extent.end <= depth:
                self.store.touch(checkpoint, request, prompt_blocks)
            extent = extent.parent

    def save(self, chain: i64, depth: i64, last: i64, request: i64, prompt_blocks: i64) -> bool:
        """At a depth of a pinned prefix, beyond the one at `last`. False if there is no room."""
        store, pages = self.store, self.pages.of_checkpoint(depth, last)
        existing = self.find(chain, depth)
        if existing is not None:
            store.touch(existing, request, prompt_blocks)
            return True
        if pages > store.free + store.idle:
            return False
        store.allocate(pages)
        anchor = self.pool.cut(chain, depth)
        assert anchor is not None
        checkpoint = Extent(
            store.index, checkpoint_key(store.directory, chain, depth), 0, pages, None
        )
        checkpoint.anchor, anchor.checkpoint = anchor, checkpoint
        store.adopt(checkpoint)
        store.release(checkpoint, 0, request, prompt_blocks)
        if self.pages.drops_superseded:
            self._drop_unless_at_forks(anchor.parent)
        return True

    def _drop_unless_at_forks(self, extent: Extent | None) -> None:
        while extent is not None:
            checkpoint = extent.checkpoint
            if checkpoint is not None and extent.children == 1:
                self.pool.evict_checkpoint(checkpoint)
                self.store.trim_tiers()
                if self.forgets_in is not None:
                    self.forgets_in.discard(extent.chain, extent.end)
            extent = extent.parent


def next_checkpoint(last: i64, fork: i64, hittable: i64, cacheable: i64) -> i64:
    """The first depth beyond `last` at which a prefill saves one; 0 if there is none.

    `fork` is where its cached full-attention blocks ended, which it could not hit. So a shared
    prefix misses for its second request, and hits from the third. The others are the prompt's end,
    for a repeat of it and for a next turn.
    """
    prompt_end = hittable if hittable > last else cacheable
    if prompt_end <= last:
        return fork if fork > last else i64(0)
    return fork if last < fork < prompt_end else prompt_end

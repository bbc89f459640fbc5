"""vLLM 0.35.0's KV cache manager for a model with window or recurrent layers."""

# Compiled by mypyc.

from heapq import heappop, heappush
from typing import Final

from mypy_extensions import i64

from kvreplay.cache.checkpoints import Pages, next_checkpoint
from kvreplay.cache.depths import SavedDepths
from kvreplay.cache.extent import Extent
from kvreplay.serving.clock import ReceivingLink
from kvreplay.serving.events import DECODING, FINISHED, PREFILLING
from kvreplay.serving.recorder import Recorder
from kvreplay.serving.replica.batch import ENDLESS
from kvreplay.serving.replica.footprint import Footprint
from kvreplay.serving.replica.held_pages import HeldPages, Slot
from kvreplay.serving.replica.hybrid_manager import HybridKVCacheManager
from kvreplay.serving.replica.page_groups import PageGroups
from kvreplay.serving.replica.sequence import Sequence
from kvreplay.serving.replica.tiers import TierStack
from kvreplay.serving.replica.timer import StepTimer


class PagedKVCacheManager(HybridKVCacheManager):
    """A checkpoint is some of a sequence's own pages, which are cached where they lie."""

    def __init__(
        self,
        footprint: Footprint,
        tiers: TierStack,
        inbound: ReceivingLink,
        overlap_layers: i64,
        timer: StepTimer,
        recorder: Recorder,
        pages: Pages,
        ever_saved: SavedDepths,
    ) -> None:
        super().__init__(
            footprint, tiers, inbound, overlap_layers, timer, recorder, pages, ever_saved
        )
        self.groups: Final = PageGroups(pages, tiers, self.has_tiers)
        self.unwritten: list[int] = []  # the states that the step in hand is to save

    def new_step(self) -> None:
        if self.unwritten:
            self.unwritten = []

    def resumable(self, chain: i64, depth: i64) -> i64:
        return self.groups.deepest(chain, depth)

    def is_in_tiers(self, chain: i64, depth: i64, furthest: i64) -> bool:
        return self.groups.lacking_at(chain, depth, furthest) == 0

    def state_blocks_to_admit(self, sequence: Sequence, chain: i64, hit: i64) -> i64:
        """For all its tokens at once. Of a window, vLLM asks only for some steps' worth."""
        pages, start, end = self.pages, hit * self.block_size, sequence.num_tokens
        if self.has_tiers or self.carriers or sequence.source is not None or sequence.is_pulling():
            return pages.to_admit(start, end)  # where it will start is not known yet
        window_blocks = max(0, min(pages.blocks(end), pages.most_window_blocks) - hit)
        return self._to_start(sequence, chain, hit, end, window_blocks)

    def can_start(self, sequence: Sequence, chain: i64, hit: i64, fork: i64, budget: i64) -> bool:
        if sequence.is_pulling():
            return True
        if hit > 0 and self.unwritten and self.groups.name_of(chain, hit) in self.unwritten:
            return False
        start = hit * self.block_size
        end = self._chunk_end(sequence, start, budget, fork)
        blocks = self.pages.blocks(end)
        pages = self._to_start(sequence, chain, hit, end, blocks - hit)
        return end > start and self.lacking(blocks, pages) <= self.in_use(chain, hit, hit)

    def start(self, sequence: Sequence, chain: i64, hit: i64, fork: i64) -> None:
        behind = self.pages.behind_window(hit * self.block_size)
        sequence.pages = held = HeldPages(hit, behind, fork if fork > hit else 0)
        sequence.num_state_blocks = 0
        self.groups.resume(held, chain)

    def chunk_tokens(self, sequence: Sequence, budget: i64) -> i64:
        start = sequence.num_computed_tokens
        return self._chunk_end(sequence, start, budget, sequence.held_pages().fork) - start

    def allocate_slots(self, sequence: Sequence, tokens: i64) -> bool:
        """Pages behind the window, and states that are done with, are freed first."""
        held, pages, size = sequence.held_pages(), self.pages, self.block_size
        if sequence.status == DECODING and self._steps_unchanged(sequence) > 0:
            return True
        inner: i64 = 0
        if sequence.status == DECODING or sequence.status == PREFILLING:
            start, end = sequence.num_computed_tokens, pages.blocks(tokens)
            done = start - sequence.num_in_flight_tokens
            self._free_before(sequence, pages.behind_window(done), self._kept_state(sequence, done))
            held.frees_at = self._next_to_free(sequence, done)
            if sequence.status == PREFILLING:
                inner = self._inner_checkpoint(sequence, start, tokens)
        else:  # its KV is on its way
            depth = sequence.num_cached_blocks
            end = pages.blocks(tokens) if sequence.is_pulling() else depth
            behind = pages.behind_window(max(depth, end - 1) * size)
            self._free_before(sequence, behind, end)
        more = pages.window_pages * max(0, end - max(held.end, held.window_start))
        states = i64(end > held.end) + i64(inner > 0) if pages.state_pages > 0 else i64(0)
        more += pages.state_pages * states
        if more > 0 and self.lacking(pages.blocks(max(0, tokens - sequence.num_slots)), more) > 0:
            return False
        if not super().allocate_slots(sequence, tokens):
            return False
        self.block_pool.allocate(more)
        sequence.num_state_blocks += more
        if states > 0 and inner > 0:
            held.states.append(Slot(inner))
        if states > 0 and end > held.end:
            held.states.append(Slot(end))
        held.end = max(held.end, end)
        return True

    def receive(self, sequence: Sequence) -> None:
        super().receive(sequence)
        held, depth = sequence.held_pages(), sequence.num_cached_blocks
        if depth > held.named_to and self.is_sent_checkpoint(sequence):
            self._save(sequence, depth, depth)
        held.named_to = max(held.named_to, depth)

    def cache_blocks(self, sequence: Sequence) -> None:
        """Its checkpoints are the prompt's end, for a repeat and for a next turn, and a fork."""
        super().cache_blocks(sequence)
        held = sequence.held_pages()
        full = min(sequence.num_computed_tokens, sequence.num_tokens) // self.block_size
        depth, repeat = held.named_to, self._repeat_depth(sequence)
        while (depth := next_checkpoint(depth, held.fork, repeat, sequence.cacheable)) > 0:
            if self._save(sequence, depth, full):
                self.unwritten.append(self.groups.name_of(sequence.path(), depth))
        held.named_to = max(held.named_to, full)

    def hand_over(self, sequence: Sequence) -> None:
        held, prompt = sequence.held_pages(), sequence.num_prompt_tokens
        held.has_finished = True
        self._free_before(sequence, self.pages.behind_window(prompt - 1), held.end)

    def before_release(self, sequence: Sequence) -> None:
        """The state at the last block that its reply has filled is cached."""
        held, tip = sequence.held_pages(), sequence.tip
        held.has_finished = sequence.status == FINISHED
        depth = (sequence.num_computed_tokens - sequence.num_in_flight_tokens) // self.block_size
        if tip is None or min(depth, tip.end) <= max(sequence.cacheable, held.last_state):
            return
        for slot in held.states:
            is_in_reply = depth > sequence.num_prompt_tokens // self.block_size
            if is_in_reply and slot.depth == depth and not slot.named:
                slot.depth = min(depth, tip.end)  # the trace may have no ids for the rest
                self.groups.name_state(sequence, slot)
                if self.pages.window_pages == 0:
                    self.ever_saved.add(tip.chain, slot.depth)

    def release_pages(self, sequence: Sequence, held: HeldPages) -> None:
        self.groups.release(sequence, held)

    def clear(self, tips: list[Extent]) -> None:
        self.groups.clear()
        super().clear(tips)

    def blocks_for_skipped_steps(self, running: list[Sequence]) -> i64:
        return max(0, super().blocks_for_skipped_steps(running) - self._most_growth(running))

    def quiet_steps(self, running: list[Sequence], head: Sequence | None) -> i64:
        """Pages that a step frees may let the head of the queue in, or be due to expire."""
        is_timely = not (self.may_evict_late and self.block_pool.policy.is_lru)
        is_watched = head is not None and not self._surely_lacks_room(head, running)
        steps: i64 = ENDLESS
        if is_watched or is_timely:
            for each in running:
                if is_watched or each.held_pages().has_named():
                    steps = min(steps, 1 + self._steps_unchanged(each))
        return steps

    def grow(self, running: list[Sequence], steps: i64) -> None:
        """Take in order the steps at which pages change, unless their order cannot matter."""
        count: i64 = len(running)
        blocks = count * (steps // self.block_size + 1) + self._most_growth(running)
        is_roomy = blocks <= self.block_pool.free
        changes: list[int] = []  # a heap, by step and then by place
        for place in range(count):
            each = running[place]
            step = self._steps_unchanged(each)
            if step < steps and is_roomy and not each.held_pages().has_named():
                step = max(step, steps - 2 * self.block_size - 1)
            if step < steps:
                heappush(changes, step * count + place)
        while changes:
            change = i64(heappop(changes))
            each, step = running[change % count], change // count
            each.num_computed_tokens += step
            self.allocate_slots(each, each.num_computed_tokens + 1)
            later = max(1, self._steps_unchanged(each))
            each.num_computed_tokens -= step
            if step + later < steps:
                heappush(changes, change + later * count)
        for each in running:
            each.num_computed_tokens += steps

    def _steps_unchanged(self, sequence: Sequence) -> i64:
        """The decodes that can be planned before one may take or free a page."""
        held, computed = sequence.held_pages(), sequence.num_computed_tokens
        to_free = held.frees_at - computed + sequence.num_in_flight_tokens
        return max(0, min(held.end * self.block_size - computed, to_free))

    def _next_to_free(self, sequence: Sequence, done: i64) -> i64:
        """The least count of done tokens, above this, at which a page is no longer needed."""
        size, later = self.block_size, done + 1
        steps: i64 = size
        if self.pages.window_pages > 0:
            steps = (self.pages.window - 1 - later) % size
        if self.pages.state_pages > 0:
            steps = min(steps, -later % size)
            if done <= sequence.num_prompt_tokens:
                steps = min(steps, (1 - later) % size)
        return later + steps

    def _most_growth(self, running: list[Sequence]) -> i64:
        """Of the pages that they hold as they decode. A cached page may stay in others' hands."""
        pages: i64 = 0
        for each in running:
            pages += max(0, self.pages.most_in_decode - each.num_state_blocks)
        return pages

    def _surely_lacks_room(self, head: Sequence, running: list[Sequence]) -> bool:
        chain, cached = self.cached_prefix(head)
        pool, pages = self.block_pool, self.pages
        room = pool.free + pool.idle + pool.pinned_part(chain, pool.match(chain, cached + 1))
        for each in running:
            held = each.held_pages()
            least_window = min(held.end, pages.blocks(pages.window))
            room += pages.window_pages * max(0, held.end - held.window_start - least_window)
            room += pages.state_pages * max(0, len(held.states) - 1)
        return pages.blocks(head.num_tokens) > room

    def _to_start(self, sequence: Sequence, chain: i64, hit: i64, end: i64, window: i64) -> i64:
        """The pages for a first chunk that ends there, with so many new blocks of the window."""
        states = 1 + i64(self._inner_checkpoint(sequence, hit * self.block_size, end) > 0)
        new = self.pages.window_pages * window + self.pages.state_pages * states
        return new + self.groups.idle_at(chain, hit)

    def _chunk_end(self, sequence: Sequence, start: i64, budget: i64, fork: i64) -> i64:
        """A state is saved where a chunk ends, so it ends with a block, and stops at a fork."""
        size, end = self.block_size, min(sequence.num_tokens, start + budget)
        if self.pages.state_pages == 0 or start >= sequence.prefill_end():
            return end
        last_block = (sequence.num_tokens - 1) // size * size
        if self._saves_inside(sequence, start, end, min(end, sequence.prefill_end())):
            last_block = 0
        is_aligned = end // size * size > start or size <= self.step_tokens
        if end < sequence.prefill_end() and is_aligned:
            end = end // size * size
        for stop in (self.pages.blocks(start) * size, last_block, fork * size):
            if start < stop < end:
                end = stop
        return max(start, end)

    def _saves_inside(self, sequence: Sequence, start: i64, end: i64, before: i64) -> bool:
        """Whether a chunk is the last, and can save the state at the last block's end `before`."""
        size = self.block_size
        if self.pages.splits_tail or end < sequence.prefill_end() or start % size != 0:
            return False
        return (before - 1) // size * size > start

    def _inner_checkpoint(self, sequence: Sequence, start: i64, end: i64) -> i64:
        """The depth at which a chunk saves a state besides its last; 0 if it saves none."""
        size, depth = self.block_size, self._repeat_depth(sequence)
        if depth < (sequence.num_prompt_tokens - 1) // size and start < depth * size < end:
            return depth  # the trace has no ids for the block at which the engine saves
        return (end - 1) // size if self._saves_inside(sequence, start, end, end) else i64(0)

    def _repeat_depth(self, sequence: Sequence) -> i64:
        return min(sequence.cacheable, (sequence.num_prompt_tokens - 1) // self.block_size)

    def _kept_state(self, sequence: Sequence, done: i64) -> i64:
        """The depth of the first state that it needs: the last full block's, in its reply."""
        depth = done // self.block_size
        is_in_reply = depth > sequence.num_prompt_tokens // self.block_size
        return depth if is_in_reply else self.pages.blocks(done)

    def _free_before(self, sequence: Sequence, window_start: i64, state: i64) -> None:
        self.groups.slide(sequence, window_start)
        self.groups.drop_states(sequence, state)

    def _save(self, sequence: Sequence, depth: i64, full: i64) -> bool:
        """Cache what it has of a checkpoint in its first `full` blocks. True if a state is."""
        if not self.caches_prefixes:
            return False
        held = sequence.held_pages()
        first = max(held.named_to, self.pages.behind_window(depth * self.block_size))
        self.groups.name_window(sequence, first, min(depth, full))
        if depth > full:
            return False
        has_state = False
        for slot in held.states:
            if slot.depth == depth and not slot.named:
                self.groups.name_state(sequence, slot)
                has_state = True
        if has_state or self.pages.state_pages == 0:
            self.ever_saved.add(sequence.path(), depth)
        return has_state

"""The KV cache manager of a model with window or recurrent layers."""

# Compiled by mypyc.

from typing import Final

from mypy_extensions import i64

from kvreplay.cache.checkpoints import Checkpoints, SavedDepths, checkpoint_key, next_checkpoint
from kvreplay.cache.extent import NONE, Extent
from kvreplay.serving.clock import ReceivingLink
from kvreplay.serving.events import DECODING, PREFILLING, PULLING
from kvreplay.serving.recorder import Recorder
from kvreplay.serving.replica.footprint import Footprint
from kvreplay.serving.replica.kv_cache_manager import KVCacheManager
from kvreplay.serving.replica.sequence import Sequence
from kvreplay.serving.replica.tiers import TierStack
from kvreplay.serving.replica.timer import StepTimer


class HybridKVCacheManager(KVCacheManager):
    """A sequence's `num_state_blocks` are those layers' pages, and change from step to step."""

    def __init__(
        self,
        footprint: Footprint,
        tiers: TierStack,
        inbound: ReceivingLink,
        overlap_layers: i64,
        timer: StepTimer,
        recorder: Recorder,
        checkpoints: Checkpoints,
        ever_saved: SavedDepths,
    ) -> None:
        super().__init__(footprint, tiers, inbound, overlap_layers, timer, recorder)
        self.checkpoints: Final = checkpoints
        self.pages = checkpoints.pages
        self.state_pool = checkpoints.store
        self.state_pool.below = self.block_pool.below
        self.keeps_copies = not self.pages.has_own_pool
        self.ever_saved = ever_saved  # by any replica
        if not self.has_tiers:  # which would take them
            checkpoints.forgets_in = ever_saved
        self.unwritten: list[Extent | None] = []  # states that the step at `scheduled_at` saves
        self.scheduled_at: i64 = NONE

    def resumable(self, chain: i64, depth: i64) -> i64:
        return self.checkpoints.deepest(chain, depth)

    def once_resumable(self, chain: i64, depth: i64) -> i64:
        return depth if self.pages.chunked else self.ever_saved.deepest(chain, depth)

    def next_load(self, chain: i64, hit: i64, limit: i64) -> tuple[i64, i64, i64]:
        """Up to the deepest checkpoint in the nearest tiers, all at the furthest one's speed."""
        tiers = self.tiers
        reach = max(hit, self.block_pool.match(chain, limit))
        for level in tiers.levels:
            while True:
                source, end = tiers.lookup(chain, reach, limit)
                if source == NONE or source > level.number:
                    break
                reach = end
            depth = self.once_resumable(chain, reach)
            while depth > hit and not self._is_in_tiers(chain, depth, level.number):
                depth = self.once_resumable(chain, depth - 1)
            if depth > hit:
                return level.number, depth, self.blocks_to_send(chain, hit, depth)
        return NONE, hit, 0

    def blocks_to_send(self, chain: i64, hit: i64, depth: i64) -> i64:
        """The full-attention blocks that are not here, and the checkpoint."""
        return depth - max(hit, self.block_pool.match(chain, depth)) + self.pages.to_resume(depth)

    def state_blocks_to_admit(self, sequence: Sequence, hit: i64) -> i64:
        return self.pages.to_admit(hit * self.block_size, sequence.num_tokens)

    def can_start(self, sequence: Sequence, chain: i64, hit: i64, budget: i64) -> bool:
        if not self.pages.aligns_chunks or sequence.remote is not None:
            return True
        is_same_step = hit > 0 and self.scheduled_at == self.block_pool.now
        if is_same_step and self.checkpoints.find(chain, hit) in self.unwritten:
            return False
        return self._aligned(sequence, hit * self.block_size, budget) > 0

    def start(self, sequence: Sequence, chain: i64, hit: i64, fork: i64) -> None:
        self.checkpoints.resume(chain, hit, sequence.request, sequence.cacheable)
        sequence.num_state_blocks = 0
        sequence.fork_blocks = fork
        sequence.last_checkpoint = hit

    def receive(self, sequence: Sequence) -> None:
        """A tier sends a checkpoint. A prefill replica sends the window, or the last state."""
        super().receive(sequence)
        depth, last = sequence.num_cached_blocks, sequence.last_checkpoint
        if depth <= last or not self.caches_prefixes:
            return
        if sequence.status != PULLING:
            self._free_copies(sequence)
        if sequence.status != PULLING or self.pages.state_pages == 0:
            sent_from = self.pages.behind_window(depth * self.block_size)
            self._save(sequence, depth, max(last, sent_from) if self.pages.chunked else last)

    def chunk_tokens(self, sequence: Sequence, budget: i64) -> i64:
        start = sequence.num_computed_tokens
        if not self.pages.aligns_chunks:
            return min(sequence.num_tokens - start, budget)
        tokens, to_fork = (
            self._aligned(sequence, start, budget),
            sequence.fork_blocks * self.block_size - start,
        )
        return min(tokens, to_fork) if to_fork > 0 else tokens

    def allocate_slots(self, sequence: Sequence, tokens: i64) -> bool:
        """Pages behind the window, and states that are done with, are freed first."""
        if sequence.status == PREFILLING:
            pages = self.pages.in_chunk(sequence.num_computed_tokens, tokens)
        elif sequence.status == DECODING:
            pages = self.pages.in_decode(sequence.num_prompt_tokens, tokens)
        else:  # its KV is on its way
            pages = self.pages.in_decode(tokens, tokens)
        self._hold(sequence, min(pages, sequence.num_state_blocks))
        blocks = self.footprint.blocks(max(0, tokens - sequence.num_slots))
        if self.lacking(blocks, pages - sequence.num_state_blocks) > 0:
            return False
        super().allocate_slots(sequence, tokens)
        self._hold(sequence, pages)
        return True

    def blocks_for_skipped_steps(self, running: list[Sequence]) -> i64:
        pages: i64 = 0
        for each in running:
            at_end = each.num_tokens + max(0, each.tokens_left() - 1)
            pages += self.pages.in_decode(each.num_prompt_tokens, at_end) - each.num_state_blocks
        spare = super().blocks_for_skipped_steps(running)
        if self.state_pool is self.block_pool:
            return max(0, spare - pages)
        # Evictions from two pools depend on their order, so only one of them may be late.
        return spare if pages <= self.state_pool.free else i64(0)

    def settle_state(self, running: list[Sequence]) -> None:
        for each in running:
            if each.is_scheduled:
                tokens = each.num_computed_tokens
                self._hold(each, self.pages.in_decode(each.num_prompt_tokens, tokens))

    def cache_blocks(self, sequence: Sequence) -> None:
        super().cache_blocks(sequence)
        if self.scheduled_at != self.block_pool.now:
            self.scheduled_at, self.unwritten = self.block_pool.now, []
        depth, tip = sequence.last_checkpoint, sequence.tip
        while tip is not None:
            depth = next_checkpoint(
                depth, sequence.fork_blocks, sequence.hittable, sequence.cacheable
            )
            if depth == 0 or depth * self.block_size > sequence.num_computed_tokens:
                return
            is_new = self.checkpoints.find(tip.chain, depth) is None
            if self._save(sequence, depth, sequence.last_checkpoint) and is_new:
                self.unwritten.append(self.checkpoints.find(tip.chain, depth))

    def hand_over(self, sequence: Sequence) -> None:
        prompt = sequence.num_prompt_tokens
        self._hold(sequence, min(sequence.num_state_blocks, self.pages.in_decode(prompt, prompt)))
        self._leave_copies(sequence)

    def before_release(self, sequence: Sequence) -> None:
        self._hold(sequence, 0)
        tip, pages = sequence.tip, self.pages
        if tip is not None and pages.saves_after_reply(sequence.has_reply_ids()):
            is_in_reply = tip.end > max(sequence.cacheable, sequence.last_checkpoint)
            if is_in_reply and tip.end * self.block_size <= sequence.num_computed_tokens:
                self._save(sequence, tip.end, sequence.last_checkpoint)
        self._leave_copies(sequence)

    def _leave_copies(self, sequence: Sequence) -> None:
        self._free_copies(sequence)
        if self.keeps_copies:
            computed = min(sequence.fork_blocks, sequence.num_computed_tokens // self.block_size)
            self.block_pool.leave_copies(computed - sequence.num_cached_blocks, sequence.request)

    def _free_copies(self, sequence: Sequence) -> None:
        self.block_pool.free += sequence.num_copied_blocks
        sequence.num_copied_blocks = 0

    def _aligned(self, sequence: Sequence, start: i64, budget: i64) -> i64:
        """A chunk that does not end the prefill ends with a block, where its state can be saved."""
        left = sequence.num_tokens - start
        return left if left <= budget else budget - (start + budget) % self.block_size

    def _hold(self, sequence: Sequence, pages: i64) -> None:
        more = pages - sequence.num_state_blocks
        sequence.num_state_blocks = pages
        if more > 0:
            self.state_pool.allocate(more)
        else:
            self.state_pool.free -= more

    def _save(self, sequence: Sequence, depth: i64, last: i64) -> bool:
        tip = sequence.tip
        assert tip is not None
        if not self.checkpoints.save(tip.chain, depth, last, sequence.request, sequence.cacheable):
            return False
        sequence.last_checkpoint = depth
        self.ever_saved.add(tip.chain, depth)
        if self.has_tiers and depth <= sequence.cacheable:
            key = checkpoint_key(self.block_pool.directory, tip.chain, depth)
            checkpoint = self.checkpoints.find(tip.chain, depth)
            if checkpoint is not None and self.tiers.are_ranked:
                self._inherit(checkpoint)
            pages = self.pages.of_checkpoint(depth, last)
            self.tiers.saved_checkpoint(sequence, key, pages, checkpoint is not None)
        return True

    def _inherit(self, checkpoint: Extent) -> None:
        """It is a leaf already, so it is ranked again."""
        for earlier in self.tiers.history(checkpoint.chain, 0, 1):
            self.state_pool.policy.remove(checkpoint)
            checkpoint.inherit(earlier)
            checkpoint.uses = max(checkpoint.uses, earlier.uses + 1)  # saving it was a use
            self.state_pool.policy.add(checkpoint)

    def _is_in_tiers(self, chain: i64, depth: i64, furthest: i64) -> bool:
        key = checkpoint_key(self.block_pool.directory, chain, depth)
        return self.pages.chunked or self.tiers.has_checkpoint(key, furthest)

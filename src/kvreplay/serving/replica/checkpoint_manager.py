"""The KV cache manager of a hybrid model in SGLang's two pools, or with chunked attention."""

# Compiled by mypyc.

from typing import Final

from mypy_extensions import i64

from kvreplay.cache.checkpoints import Checkpoints, checkpoint_key, next_checkpoint
from kvreplay.cache.depths import SavedDepths
from kvreplay.cache.extent import Extent
from kvreplay.serving.clock import ReceivingLink
from kvreplay.serving.events import DECODING, PREFILLING
from kvreplay.serving.recorder import Recorder
from kvreplay.serving.replica.footprint import Footprint
from kvreplay.serving.replica.hybrid_manager import HybridKVCacheManager
from kvreplay.serving.replica.sequence import Sequence
from kvreplay.serving.replica.tiers import TierStack
from kvreplay.serving.replica.timer import StepTimer


class CheckpointKVCacheManager(HybridKVCacheManager):
    """A sequence's pages are its own, and a checkpoint is a copy of some of them."""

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
        pages = checkpoints.pages
        super().__init__(
            footprint, tiers, inbound, overlap_layers, timer, recorder, pages, ever_saved
        )
        self.checkpoints: Final = checkpoints
        self.state_pool = checkpoints.store
        self.state_pool.below = self.block_pool.below
        self.keeps_copies = self.keeps_copies and not pages.has_own_pool
        if not self.has_tiers:  # which would take them
            checkpoints.forgets_in = ever_saved

    def resumable(self, chain: i64, depth: i64) -> i64:
        return self.checkpoints.deepest(chain, depth)

    def state_blocks_to_admit(self, sequence: Sequence, chain: i64, hit: i64) -> i64:
        return self.pages.to_admit(hit * self.block_size, sequence.num_tokens)

    def start(self, sequence: Sequence, chain: i64, hit: i64, fork: i64) -> None:
        self.checkpoints.resume(chain, hit, sequence.request, sequence.cacheable)
        sequence.num_state_blocks = 0
        sequence.fork_blocks = fork
        sequence.last_checkpoint = hit

    def receive(self, sequence: Sequence) -> None:
        super().receive(sequence)
        depth, last = sequence.num_cached_blocks, sequence.last_checkpoint
        if depth <= last or not self.caches_prefixes:
            return
        if self.is_sent_checkpoint(sequence):
            sent_from = self.pages.behind_window(depth * self.block_size)
            self._save(sequence, depth, max(last, sent_from) if self.pages.chunked else last)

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

    def grow(self, running: list[Sequence], steps: i64) -> None:
        super().grow(running, steps)
        for each in running:
            self._hold(each, self.pages.in_decode(each.num_prompt_tokens, each.num_computed_tokens))

    def cache_blocks(self, sequence: Sequence) -> None:
        super().cache_blocks(sequence)
        depth, tip = sequence.last_checkpoint, sequence.tip
        while tip is not None:
            depth = next_checkpoint(
                depth, sequence.fork_blocks, sequence.hittable, sequence.cacheable
            )
            if depth == 0 or depth * self.block_size > sequence.num_computed_tokens:
                return
            self._save(sequence, depth, sequence.last_checkpoint)

    def hand_over(self, sequence: Sequence) -> None:
        prompt = sequence.num_prompt_tokens
        self._hold(sequence, min(sequence.num_state_blocks, self.pages.in_decode(prompt, prompt)))

    def before_release(self, sequence: Sequence) -> None:
        self._hold(sequence, 0)
        tip, pages = sequence.tip, self.pages
        if tip is not None and pages.saves_after_reply(sequence.has_reply_ids()):
            is_in_reply = tip.end > max(sequence.cacheable, sequence.last_checkpoint)
            if is_in_reply and tip.end * self.block_size <= sequence.num_computed_tokens:
                self._save(sequence, tip.end, sequence.last_checkpoint)

    def _hold(self, sequence: Sequence, pages: i64) -> None:
        more = pages - sequence.num_state_blocks
        sequence.num_state_blocks = pages
        if more > 0:
            self.state_pool.allocate(more)
        else:
            self.state_pool.free -= more

    def _save(self, sequence: Sequence, depth: i64, last: i64) -> None:
        tip = sequence.tip
        assert tip is not None
        if not self.checkpoints.save(tip.chain, depth, last, sequence.request, sequence.cacheable):
            return
        sequence.last_checkpoint = depth
        self.ever_saved.add(tip.chain, depth)
        if self.has_tiers and depth <= sequence.cacheable:
            key = checkpoint_key(self.block_pool.directory, tip.chain, depth)
            checkpoint = self.checkpoints.find(tip.chain, depth)
            if checkpoint is not None and self.tiers.are_ranked:
                self._inherit(checkpoint)
            pages = self.pages.of_checkpoint(depth, last)
            self.tiers.saved_checkpoint(sequence, key, pages, checkpoint is not None)

    def _inherit(self, checkpoint: Extent) -> None:
        """It is a leaf already, so it is ranked again."""
        for earlier in self.tiers.history(checkpoint.chain, 0, 1):
            self.state_pool.policy.remove(checkpoint)
            checkpoint.inherit(earlier)
            checkpoint.uses = max(checkpoint.uses, earlier.uses + 1)  # saving it was a use
            self.state_pool.policy.add(checkpoint)

    def is_in_tiers(self, chain: i64, depth: i64, furthest: i64) -> bool:
        key = checkpoint_key(self.block_pool.directory, chain, depth)
        return self.pages.chunked or self.tiers.has_checkpoint(key, furthest)

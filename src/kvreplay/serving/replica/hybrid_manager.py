"""What the KV cache managers of models with window or recurrent layers have in common."""

# Compiled by mypyc.

from typing import Final

from mypy_extensions import i64

from kvreplay.cache.checkpoints import Pages
from kvreplay.cache.depths import SavedDepths
from kvreplay.cache.extent import NONE
from kvreplay.serving.clock import ReceivingLink
from kvreplay.serving.events import PULLING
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
        pages: Pages,
        ever_saved: SavedDepths,
    ) -> None:
        super().__init__(footprint, tiers, inbound, overlap_layers, timer, recorder)
        self.pages: Final = pages
        self.ever_saved: Final = ever_saved  # the checkpoints of any replica, given endless room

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
            while depth > hit and not self.is_in_tiers(chain, depth, level.number):
                depth = self.once_resumable(chain, depth - 1)
            if depth > hit:
                return level.number, depth, self.blocks_to_send(chain, hit, depth)
        return NONE, hit, 0

    def blocks_to_send(self, chain: i64, hit: i64, depth: i64) -> i64:
        """The full-attention blocks that are not here, and the checkpoint."""
        return depth - max(hit, self.block_pool.match(chain, depth)) + self.pages.to_resume(depth)

    def is_sent_checkpoint(self, sequence: Sequence) -> bool:
        """A tier sends one. A replica sends the window, or the last state, at its last token."""
        if sequence.status != PULLING:
            return True
        return self.pages.state_pages == 0 and not sequence.has_first_token()

    def is_in_tiers(self, chain: i64, depth: i64, furthest: i64) -> bool:
        """Whether the checkpoint there can be loaded from the tiers up to this one."""
        raise NotImplementedError

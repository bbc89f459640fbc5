"""One replica's KV cache in terms of sequences: vLLM's KVCacheManager and its connectors."""

# Compiled by mypyc.

from librt.vecs import vec
from mypy_extensions import i64

from kvreplay.cache.extent import NONE
from kvreplay.cache.pool import BlockPool
from kvreplay.serving.events import PREFILLED, WAITING
from kvreplay.serving.recorder import Recorder
from kvreplay.serving.replica.footprint import Footprint
from kvreplay.serving.replica.sequence import Sequence
from kvreplay.serving.replica.tiers import TierStack
from kvreplay.serving.replica.timer import StepTimer


class KVCacheManager:
    def __init__(
        self,
        footprint: Footprint,
        tiers: TierStack,
        overlap_layers: i64,
        timer: StepTimer,
        recorder: Recorder,
    ) -> None:
        self.footprint = footprint
        self.block_size = footprint.block_size
        self.block_pool: BlockPool = tiers.pool
        self.tiers = tiers
        self.has_tiers = bool(tiers.levels)
        self.caches_prefixes = len(tiers.pool.directory.start) > 0  # not in a trace without ids
        self.overlap_layers = overlap_layers
        self.timer = timer
        self.recorder = recorder
        # Skipped steps evict late. That is exact unless time or other replicas can interfere.
        self.may_evict_late = self.block_pool.ttl == 0 and not tiers.shares_evictions()

    def blocks_for_skipped_steps(self) -> i64:
        return self.block_pool.free + (self.block_pool.idle if self.may_evict_late else 0)

    def lookup(self, sequence: Sequence) -> i64:
        """The blocks that it would hit here. Changes nothing."""
        hit, _ = self.weigh(sequence, vec[float]())
        return hit

    def weigh(self, sequence: Sequence, tier_weights: vec[float]) -> tuple[i64, i64]:
        """The blocks that it would hit here, and their worth to a router. Changes nothing.

        A tier counts only if it is faster than recomputing. Each of its blocks is worth the tier's
        weight or, if no weights are given, the share of prefill time that loading it saves.
        """
        chain, hittable = sequence.chain, sequence.hittable
        hit, _ = self.block_pool.lookup(chain, hittable, hittable)
        if not self.has_tiers:
            return hit, hit
        worth = float(hit)
        while True:
            level, end = self.tiers.lookup(chain, hit, hittable)
            if level == NONE:
                break
            load_s = self.tiers.levels[level].link.unit_s
            token_s = self.timer.token_s(sequence.request, sequence.num_prompt_tokens)
            compute_s = token_s * float(self.block_size)
            if load_s >= compute_s:
                break
            weight = tier_weights[level] if len(tier_weights) > 0 else 1.0 - load_s / compute_s
            worth += weight * float(end - hit)
            hit = end
        return hit, i64(worth + 0.5)

    def admit(self, sequence: Sequence, now: i64) -> bool:
        """If all its tokens fit: pin its prefix, start to fetch the rest, and set `ready_at`."""
        pool, footprint, chain = self.block_pool, self.footprint, sequence.chain
        # Once a token has been sampled from the prompt, its last block can be hit too.
        was_sampled = sequence.status == PREFILLED or sequence.has_first_token()
        limit = sequence.cacheable if was_sampled else sequence.hittable
        if sequence.reply_chain == NONE or not sequence.has_first_token():
            hit, shared = pool.lookup(chain, limit, sequence.cacheable)
        else:  # it was preempted, and can hit what it had generated
            chain, own_blocks = sequence.reply_chain, (sequence.num_tokens - 1) // self.block_size
            hit, shared = pool.lookup(chain, own_blocks, own_blocks)
        state = footprint.state_tokens(sequence.num_prompt_tokens + sequence.num_output_tokens)
        state_blocks = footprint.blocks(state) if state > 0 else 0
        lacking = footprint.blocks(sequence.num_tokens) + state_blocks - pool.free - pool.idle
        if lacking > 0 and lacking > pool.pinned_part(chain, shared):
            return False
        sequence.tip = pool.pin(chain, shared)
        sequence.num_slots = shared * self.block_size
        sequence.num_state_blocks = state_blocks
        sequence.num_cached_blocks = hit
        sequence.ready_at = now
        if sequence.status == WAITING:
            sequence.num_once_cached_blocks = pool.directory.ever_held(chain, limit)
        if sequence.status == PREFILLED:
            self._pull(sequence, now)
        elif self.has_tiers:
            self._load(sequence, limit)
        if self.has_tiers:
            self.tiers.claim(sequence)
        pool.allocate(state_blocks)
        if sequence.ready_at > now or sequence.num_cached_blocks > hit:
            self.allocate_slots(sequence, sequence.num_tokens)
        return True

    def receive(self, sequence: Sequence) -> None:
        """All that it hit is here now, and counts as computed."""
        blocks = sequence.num_cached_blocks
        sequence.tip = self.block_pool.commit(sequence.tip, sequence.chain, blocks)
        sequence.num_computed_tokens = min(blocks * self.block_size, sequence.num_tokens - 1)

    def allocate_slots(self, sequence: Sequence, tokens: i64) -> bool:
        """Make room for so many tokens in all, evicting if need be. False if there is none."""
        if tokens <= sequence.num_slots:
            return True
        pool, blocks = self.block_pool, self.footprint.blocks(tokens - sequence.num_slots)
        if blocks > pool.free + pool.idle:
            return False
        pool.allocate(blocks)
        sequence.num_slots += blocks * self.block_size
        return True

    def cache_blocks(self, sequence: Sequence) -> None:
        """Let others hit what has been scheduled of its prompt."""
        depth = sequence.cacheable
        if sequence.num_computed_tokens < sequence.num_prompt_tokens:
            depth = min(depth, sequence.num_computed_tokens // self.block_size)
        sequence.tip = self.block_pool.commit(sequence.tip, sequence.chain, depth)

    def private_blocks(self, sequence: Sequence) -> i64:
        pinned = 0 if sequence.tip is None else sequence.tip.end
        return sequence.num_slots // self.block_size + sequence.num_state_blocks - pinned

    def free(self, sequence: Sequence) -> None:
        """Its full blocks stay cached as the most recently used, those of its reply too."""
        pool, full_blocks = self.block_pool, sequence.num_computed_tokens // self.block_size
        if self.caches_prefixes and full_blocks > sequence.cacheable:
            if sequence.reply_chain == NONE:
                sequence.reply_chain = pool.directory.add_chain(sequence.chain, sequence.cacheable)
            sequence.tip = pool.commit(sequence.tip, sequence.reply_chain, full_blocks)
        pool.release(
            sequence.tip, self.private_blocks(sequence), sequence.request, sequence.cacheable
        )
        sequence.tip = None
        sequence.num_slots = sequence.num_computed_tokens = 0

    def _pull(self, sequence: Sequence, now: i64) -> None:
        """Fetch what is lacking from the prefill replica."""
        remote, prompt = sequence.remote, sequence.num_prompt_tokens
        assert remote is not None
        lacking = max(0, prompt - sequence.num_cached_blocks * self.block_size)
        tokens = lacking + self.footprint.state_tokens(prompt)
        duration = remote.link.duration(tokens)
        last_piece = duration // self.overlap_layers
        head_start = min(duration - last_piece, sequence.prefill_ticks)
        sequence.num_cached_blocks = sequence.cacheable
        sequence.ready_at = max(remote.link.send(tokens, now - head_start), now + 1)

    def _load(self, sequence: Sequence, limit: i64) -> None:
        """Fetch from tier after tier, for as long as that beats recomputing."""
        while True:
            depth = sequence.num_cached_blocks
            level, end = self.tiers.lookup(sequence.chain, depth, limit)
            if level == NONE:
                return
            link = self.tiers.levels[level].link
            wait = max(0, link.free_at - sequence.ready_at) + link.duration(end - depth)
            if wait > 0:
                if wait > self._prefill_from(sequence, depth) - self._prefill_from(sequence, end):
                    return
                sequence.ready_at = link.send(end - depth, sequence.ready_at)
            sequence.num_cached_blocks = end
            self.recorder.loaded(sequence, level, depth, end)

    def _prefill_from(self, sequence: Sequence, depth: i64) -> i64:
        cached = min(depth * self.block_size, sequence.num_tokens - 1)
        return self.timer.prefill_alone(sequence.request, cached, sequence.num_tokens)

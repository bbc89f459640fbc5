"""One replica's KV cache in terms of sequences: vLLM's KVCacheManager and its connectors."""

# Compiled by mypyc.

from itertools import pairwise
from typing import Final

from librt.vecs import vec
from mypy_extensions import i64

from kvreplay.cache.extent import NONE, Extent
from kvreplay.cache.pool import BlockPool
from kvreplay.serving.clock import ReceivingLink
from kvreplay.serving.events import LOADING, WAITING
from kvreplay.serving.recorder import Recorder
from kvreplay.serving.replica.batch import ENDLESS
from kvreplay.serving.replica.footprint import Footprint
from kvreplay.serving.replica.held_pages import HeldPages
from kvreplay.serving.replica.sequence import PrefixSource, RemoteKV, Sequence
from kvreplay.serving.replica.tiers import TierStack
from kvreplay.serving.replica.timer import StepTimer


class KVCacheManager:
    """For full attention, where any cached prefix is a hit. Its empty methods are for hybrids."""

    def __init__(
        self,
        footprint: Footprint,
        tiers: TierStack,
        inbound: ReceivingLink,
        overlap_layers: i64,
        timer: StepTimer,
        recorder: Recorder,
    ) -> None:
        self.footprint: Final = footprint
        self.block_size = footprint.block_size
        self.block_pool: Final = tiers.pool
        self.state_pool: BlockPool = tiers.pool  # from which `num_state_blocks` are taken
        # Of cached blocks that could not be hit, and are computed again. A radix tree has none.
        self.keeps_copies = not tiers.pool.policy.whole_nodes
        self.tiers = tiers
        self.has_tiers = bool(tiers.levels) and footprint.caches_prefixes
        has_ids = len(tiers.pool.directory.start) > 0
        self.caches_prefixes = has_ids and footprint.caches_prefixes
        self.inbound = inbound
        self.step_tokens: i64 = timer.max_batch_tokens  # or a plug-in's budget for this step
        # Stand-ins for requests, which bring prefixes into HBM for a plug-in. They are LOADING.
        self.carriers: list[Sequence] = []
        self.overlap_layers = overlap_layers
        self.timer: Final = timer
        self.recorder: Final = recorder
        # Skipped steps evict late. That is exact unless time or other replicas can interfere,
        # or a tier ranks together the blocks that come together.
        self.may_evict_late = not (
            self.block_pool.ttl > 0
            or self.block_pool.policy.reads_clock
            or tiers.shares_evictions()
            or tiers.are_ranked
        )

    def blocks_for_skipped_steps(self, running: list[Sequence]) -> i64:
        return self.block_pool.free + (self.block_pool.idle if self.may_evict_late else i64(0))

    def quiet_steps(self, running: list[Sequence], head: Sequence | None) -> i64:
        """How many steps of decodes can be taken at once, while `head` is refused."""
        return ENDLESS

    def new_step(self) -> None:
        """One is about to be scheduled."""

    def grow(self, running: list[Sequence], steps: i64) -> None:
        """Account for so many skipped decode steps, evicting for all their growth at once."""
        size = self.block_size
        blocks: i64 = 0
        for sequence in running:
            sequence.num_computed_tokens += steps
            if sequence.num_computed_tokens > sequence.num_slots:
                grown = (sequence.num_computed_tokens - sequence.num_slots + size - 1) // size
                sequence.num_slots += grown * size
                blocks += grown
        self.block_pool.allocate(blocks)

    def resumable(self, chain: i64, depth: i64) -> i64:
        """The part of a prefix in HBM that is a hit. Changes nothing."""
        return depth

    def once_resumable(self, chain: i64, depth: i64) -> i64:
        """The part of a prefix, once held, that has ever been a hit. Changes nothing."""
        return depth

    def next_load(self, chain: i64, hit: i64, limit: i64) -> tuple[i64, i64, i64]:
        """The tier that lengthens a hit, or NONE; to where; and the blocks that it would send."""
        level, end = self.tiers.lookup(chain, hit, limit)
        return level, end, end - hit

    def blocks_to_send(self, chain: i64, hit: i64, depth: i64) -> i64:
        """For a hit to grow to `depth`."""
        return depth - hit

    def hbm_hit(self, sequence: Sequence) -> i64:
        """Changes nothing."""
        cached = self.block_pool.match(sequence.chain, sequence.hittable)
        return self.resumable(sequence.chain, cached)

    def lookup(self, sequence: Sequence) -> i64:
        """The blocks that it would hit here. Changes nothing."""
        return self.weigh(sequence, vec[float]())[0] if self.has_tiers else self.hbm_hit(sequence)

    def hit_tokens(self, sequence: Sequence) -> i64:
        return min(self.lookup(sequence) * self.block_size, sequence.num_prompt_tokens)

    def weigh(self, sequence: Sequence, tier_weights: vec[float]) -> tuple[i64, i64]:
        """The blocks that it would hit here, and their worth to a router. Changes nothing.

        A tier counts only if it is faster than recomputing. Each of its blocks is worth the tier's
        weight or, if no weights are given, the share of prefill time that loading it saves.
        """
        hit = self.hbm_hit(sequence)
        if not self.has_tiers:
            return hit, hit
        worth = float(hit)
        while True:
            level, end, sent = self.next_load(sequence.chain, hit, sequence.hittable)
            if level == NONE:
                break
            load_s = self.tiers.levels[level].link.unit_s * (float(sent) / float(end - hit))
            token_s = self.timer.token_s(sequence.request, sequence.num_prompt_tokens)
            compute_s = token_s * float(self.block_size)
            if load_s >= compute_s:
                break
            weight = tier_weights[level] if len(tier_weights) > 0 else 1.0 - load_s / compute_s
            worth += weight * float(end - hit)
            hit = end
        return hit, i64(worth + 0.5)

    def hit_ends(self, sequence: Sequence, hit: i64 = 0) -> list[tuple[int, int]]:
        """Where a hit ends in HBM, as level NONE, and in each tier after. Changes nothing."""
        hit = max(hit, self.hbm_hit(sequence))
        ends: list[tuple[int, int]] = [(NONE, hit)]
        while self.has_tiers:
            level, hit, _ = self.next_load(sequence.chain, hit, sequence.hittable)
            if level == NONE:
                break
            ends.append((level, hit))
        return ends

    def read_for_peer(self, sequence: Sequence) -> tuple[i64, i64]:
        """The depth to which its caches go on from another rank's hit, and when they are read."""
        ends, read_at = self.hit_ends(sequence, sequence.num_cached_blocks), sequence.ready_at
        for (_, start), (level, end) in pairwise(ends):
            blocks = self.blocks_to_send(sequence.chain, start, end)
            read_at = max(read_at, self.tiers.levels[level].link.send(blocks, sequence.ready_at))
        return ends[-1][1], read_at

    def carried(self, sequence: Sequence, limit: i64) -> tuple[i64, Sequence | None]:
        """The longest hit that a carrier is bringing it, and that carrier. Changes nothing."""
        hit: i64 = 0
        best: Sequence | None = None
        for each in self.carriers:
            depth = each.num_cached_blocks
            common = self.block_pool.directory.common(each.chain, depth, sequence.chain, limit)
            if common > hit and (common == depth or self.footprint.pages is None):
                hit, best = common, each
        return hit, best

    def _carrier_of(self, sequence: Sequence, hit: i64) -> Sequence | None:
        """One whose room it takes over, as it needs all that comes but perhaps for a last block."""
        depth, carrier = self.carried(sequence, sequence.prompt_hit_limit())
        if carrier is None or depth <= hit or sequence.status == LOADING or sequence.is_pulling():
            return None
        return carrier if depth + 1 >= carrier.num_cached_blocks else None

    def would_evict(self, sequence: Sequence) -> i64:
        """The idle blocks that all its tokens would displace. Changes nothing."""
        chain, _, shared, hit = self._match(sequence)
        pool, kept = self.block_pool, hit if self.keeps_copies else shared
        blocks = self.footprint.blocks(sequence.num_tokens) - kept
        if self.state_pool is pool:
            blocks += self.state_blocks_to_admit(sequence, chain, hit)
        return max(0, min(blocks - pool.free, pool.idle - kept + pool.pinned_part(chain, kept)))

    def spare_tokens(self, sequence: Sequence) -> i64:
        """The room that admitting it would leave; negative if it does not fit. Changes nothing."""
        chain, _, shared, hit = self._match(sequence)
        state_blocks = self.state_blocks_to_admit(sequence, chain, hit)
        lacking = self.lacking(self.footprint.blocks(sequence.num_tokens), state_blocks)
        return (self.in_use(chain, shared, hit) - lacking) * self.block_size

    def cached_prefix(self, sequence: Sequence) -> tuple[i64, i64]:
        """The chain and depth of what it would look up and find in HBM. Changes nothing."""
        chain, cached, _, _ = self._match(sequence)
        return chain, cached

    def refresh(self, sequence: Sequence) -> None:
        """Count as used all that is cached of a waiting sequence."""
        chain, depth = sequence.chain, sequence.cacheable
        if sequence.reply_chain != NONE and sequence.has_first_token():
            chain, depth = sequence.reply_chain, self.named_blocks(sequence, sequence.num_tokens)
        self.block_pool.refresh(chain, self.block_pool.match(chain, depth))

    def admit(self, sequence: Sequence, now: i64, budget: i64) -> bool:
        """If all its tokens fit: pin its prefix, start to fetch the rest, and set `ready_at`."""
        pool, limit = self.block_pool, sequence.prompt_hit_limit()
        chain, cached, shared, hit = self._match(sequence)
        state_blocks = self.state_blocks_to_admit(sequence, chain, hit)
        lacking = self.lacking(self.footprint.blocks(sequence.num_tokens), state_blocks)
        carrier = self._carrier_of(sequence, hit) if self.carriers else None
        if carrier is not None:
            held = i64(0) if carrier.tip is None else carrier.tip.end
            lacking -= carrier.num_slots // self.block_size - held
        if lacking > 0 and lacking > self.in_use(chain, shared, hit):
            return False
        if not self.can_start(sequence, chain, hit, cached, budget):
            return False
        shared = hit if self.keeps_copies else shared
        sequence.tip = pool.pin(chain, shared)
        sequence.num_slots = shared * self.block_size
        sequence.num_state_blocks = state_blocks
        sequence.num_cached_blocks = hit
        sequence.ready_at = now
        self.start(sequence, chain, hit, cached)
        if sequence.is_pulling():
            tokens = sequence.num_tokens
            lacking = max(0, tokens - hit * self.block_size)
            sequence.num_tokens_to_pull = lacking + self.footprint.state_tokens(tokens)
            sequence.num_cached_blocks = max(hit, sequence.cacheable)
            self.pull(sequence, now)
        elif self.has_tiers or self.carriers:
            self._load(sequence, limit)
        if carrier is not None:
            self.carriers.remove(carrier)
            self.free(carrier, keeps_reply=False)
        if sequence.source is not None:
            self._fetch(sequence, sequence.source, now)
        if shared < cached and shared < sequence.num_cached_blocks:  # these need not be sent
            shared = min(cached, sequence.num_cached_blocks)
            sequence.tip = pool.pin(chain, shared, sequence.tip)
            sequence.num_slots = shared * self.block_size
        if sequence.status == WAITING:
            # One replica may have dropped a state that another still has.
            sequence.num_once_computed_blocks = held = pool.directory.ever_held(chain, limit)
            once_cached = self.once_resumable(chain, held)
            sequence.num_once_cached_blocks = max(sequence.num_cached_blocks, once_cached)
        if self.has_tiers:
            self.tiers.claim(sequence)
        self.state_pool.allocate(sequence.num_state_blocks)
        if sequence.ready_at > now or sequence.num_cached_blocks > hit:
            self.allocate_slots(sequence, sequence.num_tokens)
        return True

    def state_blocks_to_admit(self, sequence: Sequence, chain: i64, hit: i64) -> i64:
        length = sequence.num_prompt_tokens + sequence.num_output_tokens
        state = self.footprint.state_tokens(length)
        return self.footprint.blocks(state) if state > 0 else i64(0)

    def lacking(self, blocks: i64, state_blocks: i64) -> i64:
        """How many of these `blocks` there is no room for, were all idle ones evicted."""
        pool, state_pool = self.block_pool, self.state_pool
        if state_pool is pool:
            return blocks + state_blocks - pool.free - pool.idle
        if state_blocks > state_pool.free + state_pool.idle:
            return blocks + 1
        return blocks - pool.free - pool.idle

    def can_start(self, sequence: Sequence, chain: i64, hit: i64, fork: i64, budget: i64) -> bool:
        """Whether its first chunk can run in this step, which has `budget` tokens left."""
        return True

    def start(self, sequence: Sequence, chain: i64, hit: i64, fork: i64) -> None:
        """It is being admitted with this hit, out of `fork` cached blocks."""

    def chunk_tokens(self, sequence: Sequence, budget: i64) -> i64:
        return min(sequence.num_tokens - sequence.num_computed_tokens, budget)

    def receive(self, sequence: Sequence) -> None:
        """All that it hit is here now, and counts as computed."""
        blocks = sequence.num_cached_blocks
        self._commit(sequence, blocks, NONE)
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
        self._commit(sequence, depth, self._copier(sequence))

    def cache_reply(self, sequence: Sequence, tokens: i64) -> None:
        """Cache the full blocks of its reply that lie in its first `tokens`."""
        pool, full_blocks = self.block_pool, self.named_blocks(sequence, tokens)
        if self.caches_prefixes and full_blocks > sequence.cacheable:
            if sequence.reply_chain == NONE:
                sequence.reply_chain = pool.directory.add_chain(sequence.chain, sequence.cacheable)
            copier = self._copier(sequence)
            sequence.tip = pool.commit(sequence.tip, sequence.reply_chain, full_blocks, copier)

    def name_last_token(self, sequence: Sequence) -> None:
        """A reply's last token has been computed, and may fill a block that has no id."""
        blocks = sequence.num_tokens // self.block_size
        fills_block = sequence.num_tokens == blocks * self.block_size
        is_only_gap = sequence.has_reply_ids() and sequence.with_reply == blocks - 1
        if fills_block and is_only_gap and self.footprint.pages is None:
            sequence.reply_chain = self.block_pool.directory.add_chain(sequence.chain, blocks - 1)
            sequence.with_reply = blocks

    def pull(self, sequence: Sequence, now: i64) -> None:
        """Set `ready_at` to when its KV will have come or, if none is ready, to the next tick."""
        remote, tokens = sequence.remote, sequence.num_tokens_to_pull
        sequence.ready_at = now + 1
        if remote is not None:
            link = remote.source.link
            duration = max(link.duration(tokens), self.inbound.duration(tokens))
            last_piece = duration if sequence.has_first_token() else duration // self.overlap_layers
            head_start = min(duration - last_piece, sequence.prefill_ticks)
            arrives_at = self.inbound.receive(link, tokens, now - head_start, now)
            sequence.ready_at = max(arrives_at, now + 1)

    def hand_over(self, sequence: Sequence) -> None:
        """Its prefill is done, and what it holds waits to be sent."""

    def before_release(self, sequence: Sequence) -> None:
        """It has ended or been preempted, and all its full blocks are cached."""

    def release_pages(self, sequence: Sequence, held: HeldPages) -> None:
        """Those of them that are cached."""

    def release_remote(self, sequence: Sequence, remote: RemoteKV) -> None:
        self._release(sequence, remote.tip, remote.num_slots, remote.num_state_blocks, remote.pages)

    def free(self, sequence: Sequence, keeps_reply: bool) -> None:
        """Its full blocks stay cached as the most recently used."""
        if keeps_reply:
            self.cache_reply(sequence, sequence.num_computed_tokens)
        self.before_release(sequence)
        tip, slots = sequence.tip, sequence.num_slots
        self._release(sequence, tip, slots, sequence.num_state_blocks, sequence.pages)
        sequence.tip = sequence.pages = None
        sequence.num_slots = sequence.num_computed_tokens = sequence.num_hashed_tokens = 0

    def clear(self, tips: list[Extent]) -> None:
        """Lose the HBM, with what requests hold down to these tips, and the unshared tiers."""
        self.block_pool.clear(tips)
        self.carriers = []
        for level in self.tiers.levels:
            if not level.shared:
                level.tier.clear()

    def _release(
        self,
        sequence: Sequence,
        tip: Extent | None,
        slots: i64,
        state_blocks: i64,
        pages: HeldPages | None,
    ) -> None:
        private_blocks = slots // self.block_size - (i64(0) if tip is None else tip.end)
        self.state_pool.free += state_blocks
        if pages is not None:
            self.release_pages(sequence, pages)
        self.block_pool.release(tip, private_blocks, sequence.request, sequence.cacheable)

    def _copier(self, sequence: Sequence) -> i64:
        return sequence.request if self.keeps_copies else NONE

    def _match(self, sequence: Sequence) -> tuple[i64, i64, i64, i64]:
        """Its chain, and the blocks of that in HBM: to look up, to pin, and to resume from."""
        chain, limit, named = sequence.chain, sequence.prompt_hit_limit(), sequence.cacheable
        if sequence.reply_chain != NONE and sequence.has_first_token():
            chain = sequence.reply_chain  # it was preempted, and can hit what it had generated
            limit = named = self.named_blocks(sequence, sequence.num_tokens - 1)
        cached, shared = self.block_pool.lookup(chain, limit, named)
        return chain, cached, shared, self.resumable(chain, cached)

    def in_use(self, chain: i64, shared: i64, hit: i64) -> i64:
        """The blocks of a match that take no more room, as others pin them."""
        return self.block_pool.free_to_pin(chain, hit if self.keeps_copies else shared)

    def _commit(self, sequence: Sequence, depth: i64, copier: i64) -> None:
        if self.caches_prefixes:
            before = sequence.tip
            sequence.tip = self.block_pool.commit(before, sequence.chain, depth, copier)
            if sequence.tier_history is not None:
                start = i64(0) if before is None else before.end
                for earlier in sequence.tier_history:
                    self.block_pool.inherit(sequence.tip, start, earlier)

    def named_blocks(self, sequence: Sequence, tokens: i64) -> i64:
        """The full blocks in its first `tokens`, as far as its reply's chain goes."""
        blocks = tokens // self.block_size
        return min(blocks, sequence.with_reply) if sequence.has_reply_ids() else blocks

    def _load(self, sequence: Sequence, limit: i64) -> None:
        """Fetch from tier after tier, for as long as that beats recomputing or is a prefetch."""
        carried, carrier = self.carried(sequence, limit)
        if carrier is not None and carried > sequence.num_cached_blocks:
            hit = sequence.num_cached_blocks
            self.recorder.loaded(sequence, carrier.last_source, hit, carried)
            sequence.num_cached_blocks, sequence.ready_at = carried, carrier.ready_at
        is_prefetch = sequence.status == LOADING and sequence.source is None
        while self.has_tiers:
            depth = sequence.num_cached_blocks
            level, end, sent = self.next_load(sequence.chain, depth, limit)
            if level == NONE:
                return
            link = self.tiers.levels[level].link
            wait = max(0, link.free_at - sequence.ready_at) + link.duration(sent)
            if wait > 0:
                saved = self._prefill_from(sequence, depth) - self._prefill_from(sequence, end)
                if wait > saved and not is_prefetch:
                    return
                sequence.ready_at = link.send(sent, sequence.ready_at)
            sequence.num_cached_blocks = end
            self.recorder.loaded(sequence, level, depth, end)

    def _fetch(self, sequence: Sequence, source: PrefixSource, now: i64) -> None:
        """Once, and whatever it costs: the router asked for it."""
        sequence.source = None
        hit = sequence.num_cached_blocks
        depth, read_at = source.supply(sequence, now)
        if depth > hit:
            tokens = self.blocks_to_send(sequence.chain, hit, depth) * self.block_size
            sent_at = self.inbound.receive(source.link, tokens, sequence.ready_at, now)
            sequence.num_cached_blocks, sequence.ready_at = depth, max(sent_at, read_at)
            self.recorder.loaded(sequence, NONE, hit, depth)

    def _prefill_from(self, sequence: Sequence, depth: i64) -> i64:
        cached = min(depth * self.block_size, sequence.num_tokens - 1)
        return self.timer.prefill_alone(sequence.request, cached, sequence.num_tokens)

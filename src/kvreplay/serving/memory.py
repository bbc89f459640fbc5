"""One replica's KV memory, in terms of jobs: vLLM's KV cache manager and its connectors."""

# Compiled by mypyc.
from mypy_extensions import i64

from kvreplay.cache.extent import NONE
from kvreplay.cache.pool import Pool
from kvreplay.serving.job import Job
from kvreplay.serving.ledger import Ledger
from kvreplay.serving.spec import ReplicaSpec
from kvreplay.serving.storage import Storage
from kvreplay.serving.timer import Timer


class Memory:
    def __init__(
        self,
        spec: ReplicaSpec,
        block_size: i64,
        overlap_layers: i64,
        storage: Storage,
        timer: Timer,
        ledger: Ledger,
    ) -> None:
        self.pool: Pool = storage.pool
        self.storage = storage
        self.has_tiers = bool(storage.levels)
        self.block_size = block_size
        self.overlap_layers = overlap_layers
        self.timer = timer
        self.ledger = ledger
        self.state_tokens: i64 = spec.state_tokens
        self.window_tokens: i64 = spec.window_tokens
        self.window: i64 = spec.table.window
        self.credit: i64 = 0
        # Skipped steps evict late. That is exact unless time or other replicas can interfere.
        self.evicts_late = self.pool.ttl == 0 and not storage.shares_evictions()

    def blocks(self, tokens: i64) -> i64:
        return (tokens + self.block_size - 1) // self.block_size

    def can_ever_hold(self, job: Job, tokens: i64) -> bool:
        state = self._state(job.prompt + job.output)
        return self.blocks(tokens) + self.blocks(state) <= self.pool.capacity

    def spare_for_growth(self) -> i64:
        return self.pool.free + (self.pool.idle if self.evicts_late else 0)

    def reach(self, job: Job) -> i64:
        """The blocks that the job could hit here, in HBM or a tier that beats recomputing.

        Sets `credit`, their worth: a tier's block counts for the share of prefill that it saves.
        """
        self.credit = depth = self.pool.match(job.chain, job.hittable)
        saved = float(depth)
        while self.has_tiers:
            level = self.storage.source(job.chain, depth, job.hittable)
            if level is None:
                break
            block_s = self.timer.token_s(job.index, job.prompt) * float(self.block_size)
            if level.link.unit_s >= block_s:
                break
            saved += (1.0 - level.link.unit_s / block_s) * float(self.storage.found - depth)
            self.credit, depth = i64(saved + 0.5), self.storage.found
        return depth

    def admit(self, job: Job, now: i64) -> i64:
        """Pin the job's prefix if all of it fits, and return when its KV will be here, or NONE."""
        pool = self.pool
        fresh = job.known == job.prompt and job.link is None
        limit = job.hittable if fresh else job.cacheable
        cached = pool.match(job.chain, job.cacheable)
        hit = min(cached, limit)
        shared = pool.shareable(cached, hit)
        state = self._state(job.prompt + job.output)
        job.state_blocks = self.blocks(state) if state > 0 else 0
        short = self.blocks(job.known) + job.state_blocks - pool.free - pool.idle
        if short > 0 and short > pool.pinned_part(job.chain, shared):
            return NONE
        job.tip = pool.pin(job.chain, shared)
        job.room = shared * self.block_size
        job.arriving_blocks = hit
        ready = now
        if job.link is not None:
            ready = self._pull(job, now)
        elif self.has_tiers:
            ready = self._load(job, limit, now)
        if job.admitted == NONE:
            job.cached_tokens = min(job.arriving_blocks * self.block_size, job.prompt)
            job.once_cached = pool.directory.ever_held(job.chain, limit)
        if self.has_tiers:
            self.storage.claim(job)
        pool.allocate(job.state_blocks)
        if ready > now or job.arriving_blocks > hit:
            self.grow(job, job.known)
        return ready

    def receive(self, job: Job) -> None:
        """The job's KV is here."""
        job.tip = self.pool.commit(job.tip, job.chain, job.arriving_blocks)
        job.computed = min(job.arriving_blocks * self.block_size, job.known - 1)

    def grow(self, job: Job, tokens: i64) -> bool:
        """Make room for `tokens` in all, if there is room."""
        if tokens <= job.room:
            return True
        blocks = self.blocks(tokens - job.room)
        if blocks > self.pool.free + self.pool.idle:
            return False
        self.pool.allocate(blocks)
        job.room += blocks * self.block_size
        return True

    def commit(self, job: Job) -> None:
        """Let others hit what has been scheduled of the job's prompt."""
        depth = job.cacheable
        if job.computed < job.prompt:
            depth = min(depth, job.computed // self.block_size)
        job.tip = self.pool.commit(job.tip, job.chain, depth)

    def private_blocks(self, job: Job) -> i64:
        pinned = 0 if job.tip is None else job.tip.end
        return job.room // self.block_size + job.state_blocks - pinned

    def release(self, job: Job) -> None:
        self.pool.release(job.tip, self.private_blocks(job), job.index)
        job.tip = None
        job.room = job.computed = 0

    def _state(self, length: i64) -> i64:
        """What a sequence holds besides its blocks, in tokens' worth of the pool."""
        if self.window == 0:  # as under --cost simple, whatever the model has
            return self.state_tokens + self.window_tokens
        return self.state_tokens + self.window_tokens * min(length, self.window) // self.window

    def _pull(self, job: Job, now: i64) -> i64:
        """Fetch what is lacking from the prefill replica."""
        link = job.link
        assert link is not None
        lacking = max(0, job.prompt - job.arriving_blocks * self.block_size)
        tokens = lacking + self._state(job.prompt)
        job.arriving_blocks = job.cacheable
        duration = link.duration(tokens)
        last_piece = duration // self.overlap_layers
        head_start = min(duration - last_piece, job.prefill)
        return max(link.send(tokens, now - head_start), now + 1)

    def _load(self, job: Job, limit: i64, now: i64) -> i64:
        """Fetch from tier after tier, for as long as that beats recomputing."""
        storage, size = self.storage, self.block_size
        while True:
            depth = job.arriving_blocks
            level = storage.source(job.chain, depth, limit)
            if level is None:
                return now
            end = storage.found
            wait = max(0, level.link.free_at - now) + level.link.duration(end - depth)
            if wait > 0:
                if wait > self._prefill_from(job, depth) - self._prefill_from(job, end):
                    return now
                now = level.link.send(end - depth, now)
            job.arriving_blocks = end
            if job.admitted == NONE and job.measured:
                self.ledger.tier_tokens[level.number] += min(end * size, job.prompt) - depth * size

    def _prefill_from(self, job: Job, depth: i64) -> i64:
        cached = min(depth * self.block_size, job.known - 1)
        return self.timer.prefill_alone(job.index, cached, job.known)

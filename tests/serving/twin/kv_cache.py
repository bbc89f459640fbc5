"""One replica's KV, block by block, with its tiers and links."""

from caches.twin_cache import TwinPool
from serving.twin.timer import step_ticks, ticks


class TwinKVCache:
    def __init__(self, cluster, kind, tiers):
        spec = cluster.spec
        self.kind, self.size, self.overlap_layers = kind, cluster.size, spec.overlap_layers
        self.recorder, self.ever_held = cluster.recorder, cluster.ever_held
        self.caches_prefixes = any(each.path for each in cluster.sequences)
        ttl = round(spec.ttl_s * 10**12)
        self.pool = TwinPool(spec.policy, kind.capacity_blocks, kind.idle_limit_blocks, ttl)
        self.tiers = list(zip(kind.tiers, tiers, strict=True))
        for above, (tier_spec, tier) in zip([self.pool, *tiers], self.tiers, strict=False):
            if not tier_spec.write_through:
                above.below = tier
        self.tier_free_at = [0] * len(tiers)
        self.link_free_at = 0

    def blocks(self, tokens):
        return -(-tokens // self.size)

    def state(self, length):
        window = self.kind.table.window or 1
        return self.kind.state_tokens + self.kind.window_tokens * min(length, window) // window

    def fits(self, sequence, decodes):
        length = sequence.prompt + sequence.output
        tokens = sequence.prompt + (max(0, sequence.output - 1) if decodes else 0)
        blocks = self.blocks(tokens) + self.blocks(self.state(length))
        return length <= self.kind.max_context_tokens and blocks <= self.pool.capacity

    def tier_runs(self, path, depth):
        """(tier number, end depth) for each run of blocks that continues the prefix."""
        for number, (_, tier) in enumerate(self.tiers):
            end = depth
            while end < len(path) and self.is_fresh(tier.blocks.get(path[end])):
                end += 1
            if end > depth:
                return [(number, end), *self.tier_runs(path, end)]
        return []

    def is_fresh(self, used_at):
        ttl = self.pool.ttl
        return used_at is not None and (not ttl or self.pool.now - used_at < ttl)

    def hbm_hit(self, sequence):
        return self.pool.match(sequence.path[: sequence.hittable])

    def usable(self, sequence, weigh=None):
        """(blocks, what each is worth) for HBM, and each run from a tier that is fast enough."""
        depth, prompt = self.hbm_hit(sequence), sequence.prompt
        yield depth, 1.0
        block_s = self.prefill_ticks(0, prompt) / 1e12 / prompt * self.size
        for number, end in self.tier_runs(sequence.path[: sequence.hittable], depth):
            if self.tiers[number][0].block_s >= block_s:
                return
            tier = self.tiers[number][0]
            yield end - depth, weigh(tier) if weigh else 1 - tier.block_s / block_s
            depth = end

    def hit(self, sequence):
        return sum(blocks for blocks, _ in self.usable(sequence))

    def worth(self, sequence, weigh=None):
        return int(sum(blocks * worth for blocks, worth in self.usable(sequence, weigh)) + 0.5)

    def admit(self, sequence, now):
        pool = self.pool
        is_fresh = not sequence.token_times and not sequence.source
        own = sequence.path_with_reply((sequence.tokens - 1) // self.size)
        path = own[: sequence.hittable] if is_fresh else own
        hit = pool.match(path)
        shared = own[: hit if pool.radix else pool.match(own)]
        state = self.blocks(self.state(sequence.prompt + sequence.output))
        evictable = pool.idle - sum(pool.blocks[key].pins == 0 for key in shared)
        if self.blocks(sequence.tokens) + state - len(shared) > pool.free + evictable:
            return False
        pool.pin(shared)
        sequence.pinned = sequence.blocks = len(shared)
        sequence.state = state
        if sequence.admitted is None:
            sequence.once_cached = sum(key in self.ever_held for key in path)
        fetch = self.pull if sequence.source else self.load_from_tiers
        sequence.hit, sequence.ready_at = fetch(sequence, path, hit, now)
        for spec, tier in self.tiers:
            if not spec.shared and not spec.write_through:
                forget(tier, sequence.path)
        pool.allocate(state)
        if sequence.ready_at > now or sequence.hit > hit:
            self.allocate_slots(sequence, sequence.tokens)
        return True

    def allocate_slots(self, sequence, tokens):
        more = max(0, self.blocks(tokens) - sequence.blocks)
        if more > self.pool.free + self.pool.idle:
            return False
        self.pool.allocate(more)
        sequence.blocks += more
        return True

    def cache_blocks(self, sequence, depth):
        path = sequence.path_with_reply(depth)[:depth]
        self.pool.commit(path, sequence.pinned)
        sequence.pinned = max(sequence.pinned, len(path))
        self.ever_held.update(path)

    def held(self, sequence):
        """Its pinned prefix, the count of its other blocks, and that of its prompt's."""
        path = sequence.path_with_reply(sequence.pinned)[: sequence.pinned]
        return path, sequence.blocks + sequence.state - sequence.pinned, len(sequence.path)

    def free(self, sequence):
        if self.caches_prefixes and sequence.computed // self.size > len(sequence.path):
            self.cache_blocks(sequence, sequence.computed // self.size)
        self.pool.release(*self.held(sequence))
        sequence.computed = 0

    def pull(self, sequence, path, hit, now):
        source = sequence.source.kv_cache
        tokens = max(0, sequence.prompt - hit * self.size) + self.state(sequence.prompt)
        duration = ticks(source.kind.transfer_token_s * tokens)
        early = min(duration - duration // self.overlap_layers, sequence.prefill)
        source.link_free_at = max(source.link_free_at, now - early) + duration
        return len(path), max(source.link_free_at, now + 1)

    def load_from_tiers(self, sequence, path, depth, now):
        for number, end in self.tier_runs(path, depth):
            duration = ticks(self.tiers[number][0].block_s * (end - depth))
            ready = max(now, self.tier_free_at[number]) + duration
            if ready > now:
                without, with_run = (self.prefill_ticks(d, sequence.tokens) for d in (depth, end))
                if ready - now > without - with_run:
                    break
                now = self.tier_free_at[number] = ready
            self.recorder.loaded(sequence, number, depth, end)
            depth = end
        return depth, now

    def prefill_ticks(self, depth, tokens):
        budget, total = self.kind.max_batch_tokens, 0
        for cached in range(min(depth * self.size, tokens - 1), tokens, budget):
            new = min(budget, tokens - cached)
            total += step_ticks(self.kind.table, [(cached, new, tokens)], [])[0]
        return total

    def write_through(self, sequence, now):
        for spec, tier in self.tiers:
            if spec.write_through:
                forget(tier, sequence.path)
                for key in reversed(sequence.path):
                    tier.put(key, now)


def forget(tier, keys):
    tier.blocks = {key: at for key, at in tier.blocks.items() if key not in keys}

"""One replica's KV, block by block, with its tiers and links."""

import math

from caches.twin_cache import Block
from caches.twin_checkpoints import twin_cache
from serving.twin.timer import step_ticks, ticks


class TwinKVCache:
    def __init__(self, cluster, kind, tiers):
        spec = cluster.spec
        self.kind, self.size, self.overlap_layers = kind, cluster.size, spec.overlap_layers
        self.recorder, self.ever_held = cluster.recorder, cluster.ever_held
        self.caches_prefixes = kind.caches_prefixes and len(cluster.workload.prompts.start) > 0
        self.has_replies = cluster.workload.prompts.with_reply is not None
        ttl = round(spec.ttl_s * 10**12)
        sizes = kind.capacity_blocks, kind.idle_limit_blocks
        self.pool, self.checkpoints = twin_cache(cluster.policy, *sizes, ttl, kind.hybrid)
        has_own_pool = kind.hybrid and kind.hybrid.own_pool
        self.keeps_copies = not (self.pool.radix or has_own_pool or spec.scheduler == "sglang")
        self.pool.clock = self.pool.store.clock = cluster.clock
        self.is_ranked = cluster.is_ranked
        self.tiers = list(zip(kind.tiers, tiers, strict=True)) if kind.caches_prefixes else []
        for above, (tier_spec, tier) in zip([self.pool, *tiers], self.tiers, strict=False):
            if not tier_spec.write_through:
                above.below = tier
        self.tier_free_at = [0] * len(tiers)
        self.link_free_at, self.carriers, self.step_tokens = 0, [], kind.max_batch_tokens
        self.received = []  # each (start, end) in which its link brought KV

    def blocks(self, tokens):
        return -(-tokens // self.size)

    def state(self, length):
        window = self.kind.table.window or 1
        return self.kind.state_tokens + self.kind.window_tokens * min(length, window) // window

    def fits(self, sequence, decodes):
        length = sequence.prompt + sequence.output
        tokens = sequence.prompt + (max(0, sequence.output - 1) if decodes else 0)
        blocks, state, pool = self.blocks(tokens), self.state_to_fit(sequence, tokens), self.pool
        if pool.store is pool:
            blocks += state
        fits = blocks <= pool.capacity and state <= pool.store.capacity
        is_whole = not self.kind.chunks_prefills
        if is_whole and sequence.prompt > self.kind.max_batch_tokens:
            return False
        return fits and length <= self.kind.max_context_tokens

    def state_to_fit(self, sequence, tokens):
        return self.blocks(self.state(sequence.prompt + sequence.output))

    def state_to_admit(self, sequence, path):
        return self.state_to_fit(sequence, None)

    def has_room(self, blocks, state):
        pool, store = self.pool, self.pool.store
        if store is pool:
            return blocks + state <= pool.free + pool.idle
        return blocks <= pool.free + pool.idle and state <= store.free + store.idle

    def resumable(self, path):
        return len(path)

    def once_resumable(self, path):
        return len(path)

    def new_step(self):
        pass

    def can_start(self, sequence, path, fork, budget):
        return True

    def start(self, sequence, path, fork):
        pass

    def hand_over(self, sequence):
        pass

    def before_release(self, sequence):
        pass

    def chunk(self, sequence, budget):
        return min(1 if sequence.decoding else sequence.tokens - sequence.computed, budget)

    def tier_runs(self, path, depth):
        """(tier number, end depth, blocks sent) for each run that continues the prefix."""
        for number, (_, tier) in enumerate(self.tiers):
            end = depth
            while end < len(path) and self.is_fresh(tier.blocks.get(path[end])):
                end += 1
            if end > depth:
                return [(number, end, end - depth), *self.tier_runs(path, end)]
        return []

    def is_fresh(self, used_at):
        ttl = self.pool.ttl
        return used_at is not None and (not ttl or self.pool.now - used_at < ttl)

    def hbm_hit(self, sequence):
        return self.resumable(sequence.path[: self.pool.match(sequence.path[: sequence.hittable])])

    def usable(self, sequence, weigh=None):
        """(blocks, what each is worth) for HBM, and each run from a tier that is fast enough."""
        depth, prompt = self.hbm_hit(sequence), sequence.prompt
        yield depth, 1.0
        block_s = self.prefill_ticks(0, prompt) / 1e12 / prompt * self.size
        for number, end, sent in self.tier_runs(sequence.path[: sequence.hittable], depth):
            tier = self.tiers[number][0]
            load_s = tier.block_s * (sent / (end - depth))
            if load_s >= block_s:
                return
            yield end - depth, weigh(tier) if weigh else 1 - load_s / block_s
            depth = end

    def hit(self, sequence):
        return sum(blocks for blocks, _ in self.usable(sequence))

    def worth(self, sequence, weigh=None):
        return int(sum(blocks * worth for blocks, worth in self.usable(sequence, weigh)) + 0.5)

    def match(self, sequence):
        """The path that it looks up, the blocks of it that are here, its hit, and what it pins."""
        pool = self.pool
        is_fresh = not sequence.token_times and not sequence.pulls
        own = sequence.path_with_reply((sequence.tokens - 1) // self.size)
        path = own[: sequence.hittable] if is_fresh else own
        cached = pool.match(path)
        hit = self.resumable(path[:cached])
        shared = hit if self.keeps_copies else cached if pool.radix else pool.match(own)
        return path, cached, hit, own[:shared]

    def in_use(self, keys):
        return sum(map(self.pool.is_found_pinned, keys))

    def has_room_for(self, sequence, spare_tokens=0):
        path, _, hit, shared = self.match(sequence)
        blocks = self.blocks(sequence.tokens) + self.blocks(spare_tokens) - self.in_use(shared)
        return self.has_room(blocks, self.state_to_admit(sequence, path[:hit]))

    def admit(self, sequence, now, budget):
        pool = self.pool
        path, cached, hit, shared = self.match(sequence)
        state = self.state_to_admit(sequence, path[:hit])
        depth, carrier = self.carried(path[: len(sequence.path)])
        joins = depth > hit and not sequence.pulls
        takes_over = joins and depth + 1 >= carrier.hit and not sequence.is_carrier
        given_up = (carrier.blocks - carrier.pinned) * self.size if takes_over else 0
        if not self.has_room_for(sequence, -given_up):
            return False
        if not self.can_start(sequence, path[:hit], cached, budget):
            return False
        pool.pin(shared)
        sequence.pinned = sequence.blocks = len(shared)
        sequence.state = state
        self.start(sequence, path[:hit], cached)
        if sequence.pulls:
            lacking = max(0, sequence.tokens - hit * self.size)
            sequence.to_pull = lacking + self.state(sequence.tokens)
            sequence.hit, sequence.ready_at = max(hit, len(sequence.path)), self.pull(sequence, now)
        else:
            start = (depth, carrier.ready_at) if joins else (hit, now)
            if joins:
                self.recorder.loaded(sequence, carrier.last_source, hit, depth)
            sequence.hit, sequence.ready_at = self.load_from_tiers(sequence, path, *start)
        if takes_over:
            self.carriers.remove(carrier)
            self.free(carrier, keeps_reply=False)
        if sequence.fetch_from:
            self.fetch_from_peer(sequence, path)
        if (here := min(cached, sequence.hit)) > len(shared):
            pool.pin(path[:here], len(shared))
            sequence.pinned = sequence.blocks = here
        if sequence.admitted is None:
            sequence.once_computed = sum(key in self.ever_held for key in path)
            once_cached = self.once_resumable(path[: sequence.once_computed])
            sequence.once_cached = max(sequence.hit, once_cached)
        sequence.history = {key: self.history(key) for key in sequence.path}
        for spec, tier in self.tiers:
            if not spec.shared and not spec.write_through:
                forget(tier, sequence.path)
        pool.store.allocate(sequence.state)
        if sequence.ready_at > now or sequence.hit > hit:
            self.allocate_slots(sequence, sequence.tokens, arriving=True)
        return True

    def carried(self, path):
        """The longest hit that a carrier brings, and which. A checkpoint serves where it is."""
        found = [(0, None)]
        for each in self.carriers:
            common = len(set(each.path[: each.hit]) & set(path))
            found += [(common, each)] * (common == each.hit or not self.kind.hybrid)
        return max(found, key=lambda each: each[0])

    def history(self, key):
        tiers = [tier for _, tier in self.tiers if self.is_ranked]
        return [tier.history[key] for tier in tiers if self.is_fresh(tier.blocks.get(key))]

    def inherit(self, block, history, new_uses=0):
        for earlier in history:
            block.uses = max(block.uses, earlier.uses + new_uses)
            block.created = min(block.created, earlier.created)

    def write_ranked(self, tier, pages):
        pool, order = self.pool, self.pool.tick()
        tier.take(pages, Block(order, used=order, used_at=pool.now, uses=1), pool.now, 1)
        tier.trim(pool.now)

    def allocate_slots(self, sequence, tokens, arriving=False):
        more = max(0, self.blocks(tokens) - sequence.blocks)
        if more > self.pool.free + self.pool.idle:
            return False
        self.pool.allocate(more)
        sequence.blocks += more
        return True

    def receive(self, sequence):
        self.cache_blocks(sequence, sequence.hit, computed=False)

    def scheduled(self, sequence):
        """A chunk of its prefill is in the step."""
        depth = len(sequence.path)
        if sequence.computed < sequence.prompt:
            depth = min(depth, sequence.computed // self.size)
        self.cache_blocks(sequence, depth)

    def cache_blocks(self, sequence, depth, computed=True):
        if not self.caches_prefixes:
            return
        path = sequence.path_with_reply(depth)[:depth]
        copier = sequence.index if computed and self.keeps_copies else None
        self.pool.commit(path, sequence.pinned, copier)
        for key in path[sequence.pinned :]:
            self.inherit(self.pool.blocks[key], sequence.history.get(key, []))
        sequence.pinned = max(sequence.pinned, len(path))
        self.ever_held.update(path)

    def held(self, sequence):
        """Its pinned prefix, and the counts of its other blocks, its prompt's and its state's."""
        path = sequence.path_with_reply(sequence.pinned)[: sequence.pinned]
        private = sequence.blocks - sequence.pinned
        return sequence.index, path, private, len(sequence.path), self.other_layers(sequence)

    def other_layers(self, sequence):
        return sequence.state

    def release_other_layers(self, state):
        self.pool.store.private -= state

    def release(self, request, path, private, prompt_blocks, other_layers):
        self.release_other_layers(other_layers)
        self.pool.release(path, private, prompt_blocks, request)

    def named(self, sequence, tokens):
        listed = len(sequence.path) + len(sequence.reply) if self.has_replies else math.inf
        return min(tokens // self.size, listed)

    def cache_reply(self, sequence, tokens):
        if (blocks := self.named(sequence, tokens)) > len(sequence.path):
            self.cache_blocks(sequence, blocks)

    def free(self, sequence, keeps_reply=True):
        if keeps_reply:
            self.cache_reply(sequence, sequence.computed)
        self.before_release(sequence)
        self.release(*self.held(sequence))
        sequence.computed = sequence.hashed = 0

    def pull(self, sequence, now):
        if not sequence.source:
            return now + 1
        source, tokens = sequence.source.kv_cache, sequence.to_pull
        duration = max(ticks(each.kind.transfer_token_s * tokens) for each in (source, self))
        early = min(duration - duration // self.overlap_layers, sequence.prefill)
        early *= not sequence.token_times
        return max(self.transfer(source, tokens, now - early), now + 1)

    def transfer(self, source, tokens, ready_at):
        time = max(source.link_free_at, ready_at)
        source.link_free_at = time + ticks(source.kind.transfer_token_s * tokens)
        left = ticks(self.kind.transfer_token_s * tokens)
        for start, end in [*sorted(self.received), (math.inf, math.inf)]:
            if (part := min(left, start - time)) > 0:
                self.received.append((time, time + part))
                time, left = time + part, left - part
            if left > 0:
                time = max(time, end)
        return max(source.link_free_at, time)

    def fetch_from_peer(self, sequence, path):
        peer, sequence.fetch_from = sequence.fetch_from.kv_cache, None
        depth, read_at = max(sequence.hit, peer.hbm_hit(sequence)), 0
        for number, end, sent in peer.tier_runs(sequence.path[: sequence.hittable], depth):
            begin = max(sequence.ready_at, peer.tier_free_at[number])
            peer.tier_free_at[number] = begin + ticks(peer.tiers[number][0].block_s * sent)
            depth, read_at = end, max(read_at, peer.tier_free_at[number])
        if depth > sequence.hit:
            tokens = self.to_send(path[:depth], sequence.hit) * self.size
            self.recorder.loaded(sequence, None, sequence.hit, depth)
            sent_at = self.transfer(peer, tokens, sequence.ready_at)
            sequence.hit, sequence.ready_at = depth, max(sent_at, read_at)

    def to_send(self, path, hit):
        return len(path) - hit

    def load_from_tiers(self, sequence, path, depth, now):
        for number, end, sent in self.tier_runs(path[: len(sequence.path)], depth):
            duration = ticks(self.tiers[number][0].block_s * sent)
            ready = max(now, self.tier_free_at[number]) + duration
            if ready > now:
                without, with_run = (self.prefill_ticks(d, sequence.tokens) for d in (depth, end))
                is_prefetch = sequence.is_carrier and not sequence.fetch_from
                if ready - now > without - with_run and not is_prefetch:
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
            if spec.write_through and self.is_ranked:
                self.write_ranked(tier, sequence.path)
            elif spec.write_through:
                forget(tier, sequence.path)
                for key in reversed(sequence.path):
                    tier.put(key, now)


def forget(tier, keys):
    tier.blocks = {key: at for key, at in tier.blocks.items() if key not in keys}

"""A hybrid model's checkpoints and pages, from the tokens that each layer must see."""

from caches.twin_cache import Block, TwinPool, checkpoint_of, pages_of, prefixes


def twin_cache(policy, capacity, idle_limit, ttl, hybrid):
    """The pool, and its checkpoints if it has any."""
    if hybrid is None:
        return TwinPool(policy, capacity, idle_limit, ttl), None
    pool, own = (
        TwinPool(name, int(capacity * share), int(idle_limit * share), ttl)
        for name, share in ((policy, hybrid.full_pool), ("lru", hybrid.own_pool))
    )
    pool.store = own if hybrid.own_pool else pool
    return pool, TwinCheckpoints(pool, hybrid)


class TwinCheckpoints:
    def __init__(self, pool, hybrid):
        self.pool, self.store, self.hybrid = pool, pool.store, hybrid
        self.size, self.is_sglang = hybrid.block_size, hybrid.own_pool > 0
        self.forgets_in = set()
        self.steps_in_flight = 1

    def blocks(self, tokens):
        return -(-tokens // self.size)

    def first_seen(self, position):
        """The first block with a key that the query at this position, from 0, sees."""
        window = self.hybrid.window or 1
        if self.hybrid.chunked:
            keys = [p for p in range(position + 1) if p // window == position // window]
        else:
            keys = [p for p in range(position + 1) if position - p < window]
        return keys[0] // self.size

    def pages(self, states, window_blocks):
        return self.hybrid.state_pages * states + self.hybrid.window_pages * window_blocks

    def held(self, states, window_blocks):
        return self.pages(3 if self.is_sglang else states, window_blocks)

    def in_chunk(self, start, end):
        states = {self.blocks(start), self.blocks(end)} - {0}
        return self.held(max(1, len(states)), self.blocks(end) - self.first_seen(start))

    def in_decode(self, prompt, tokens):
        window = self.hybrid.window
        usual = int(1 + (window - 1) / self.size + 0.5)
        if self.hybrid.chunked:
            usual = 1 + self.blocks(window // 2)
        states = {self.blocks(prompt), self.blocks(tokens)}
        return self.held(len(states), min(usual, self.blocks(tokens)))

    def to_admit(self, start, end):
        in_flight = self.steps_in_flight * self.hybrid.step_tokens
        one_step = 1 + self.blocks(self.hybrid.window - 1 + in_flight)
        window_blocks = min(one_step, self.blocks(end) - self.first_seen(start))
        prefill = self.held(1 + 2 * self.steps_in_flight * (self.blocks(end) > 1), window_blocks)
        return max(prefill, self.in_decode(end, end))

    def to_resume(self, depth):
        return self.pages(1, depth - self.first_seen(depth * self.size))

    def of_checkpoint(self, depth, last):
        seen = 0 if self.hybrid.chunked else self.first_seen(depth * self.size)
        return max(1, self.pages(1, sum(block >= seen for block in range(last, depth))))

    def saves_after_reply(self, has_reply_ids):
        if self.is_sglang:
            return has_reply_ids
        return self.hybrid.state_pages > 0 or self.hybrid.chunked

    def has(self, key):
        return checkpoint_of(key) in self.store.blocks

    def deepest(self, path):
        return max([0, *(len(key) for key in path if self.hybrid.chunked or self.has(key))])

    def touch(self, key, prompt_blocks):
        self.store.blocks[checkpoint_of(key)].pins += 1
        self.store.release([checkpoint_of(key)], 0, int(len(key) <= prompt_blocks))

    def resume(self, path, prompt_blocks):
        first = min(len(path) - 1, self.first_seen(len(path) * self.size))
        for key in reversed(path[first:]):
            if self.has(key):
                self.touch(key, prompt_blocks)

    def save(self, key, last, prompt_blocks):
        store, name, size = self.store, checkpoint_of(key), self.of_checkpoint(len(key), last)
        if self.has(key):
            self.touch(key, prompt_blocks)
            return True
        if size > store.free + store.idle:
            return False
        store.allocate(size)
        self.pool.end_node_at(key)
        store.private -= size
        ghosts = [store.ghosts.blocks.pop(page, None) for page in pages_of(name, size)]
        now = store.tick()
        store.blocks[name] = Block(now, pins=0, in_main=None not in ghosts, place=now, size=size)
        self.touch(key, prompt_blocks)
        if self.is_sglang and self.hybrid.state_pages:
            for above in reversed(prefixes(key[:-1])):
                if self.has(above) and sum(k[:-1] == above for k in self.pool.blocks) == 1:
                    store.drop(checkpoint_of(above))
                    store.trim_tiers()
                    self.forgets_in.discard(above)
        return True

    def leave_copies(self, count):
        pool = self.pool
        count = 0 if self.is_sglang else min(count, pool.free + pool.idle)
        if count > 0:
            path = prefixes([object() for _ in range(count)])
            pool.allocate(count)
            pool.commit(path, 0)
            pool.release(path, 0, 0)


def twin_hybrid_replay(rows, prompt_blocks, policy, capacity, hybrid, times, ttl):
    """As `twin_replay`. A row's ids may go on past its prompt's blocks, through its reply."""
    (pool, checkpoints), hits = twin_cache(policy, capacity, capacity, ttl, hybrid), []
    store, size = pool.store, hybrid.block_size
    for (ids, hittable, room), own, time in zip(rows, prompt_blocks, times, strict=True):
        pool.advance(time)
        path, room = prefixes(ids)[: pool.capacity], min(room, pool.capacity)
        cached = pool.match(path)
        fork = min(cached, hittable)
        hit = last = checkpoints.deepest(path[:fork])
        shared = fork if pool.radix else cached
        pool.pin(path[:shared])
        checkpoints.resume(path[:hit], own)
        pool.allocate(room - shared)
        held = checkpoints.in_chunk(hit * size, min(room * size, hit * size + hybrid.step_tokens))
        held = min(held, store.free + store.idle)
        store.allocate(held)
        store.private -= held
        pool.commit(path, shared)
        depths = sorted(depth for depth in {fork, hittable, own} if hit < depth <= len(path))
        if len(path) > own and checkpoints.saves_after_reply(True):
            depths.append(len(path))
        for depth in depths:
            last = depth if checkpoints.save(path[depth - 1], last, own) else last
        if len(path) < room - 1:
            named, path = len(path), prefixes([*ids, *[object()] * room][: room - 1])
            pool.commit(path, named)
            if own <= fork:
                checkpoints.save(path[-1], last, own)
        checkpoints.leave_copies(fork - hit)
        pool.release(path, room - len(path), own)
        hits.append(hit)
    return hits

"""The slow, obvious cache: one entry a block, and a block is its whole prefix as a tuple."""

import itertools
from dataclasses import dataclass, field, replace
from typing import NamedTuple


class Reply(NamedTuple):
    """The id of a generated block, which no other request has."""

    request: int


def prefixes(ids):
    return [tuple(ids[: depth + 1]) for depth in range(len(ids))]


class Checkpoint(NamedTuple):
    """A checkpoint is filed as a prefix of this one id."""

    anchor: tuple


def checkpoint_of(key):
    return (Checkpoint(key),)


def pages_of(key, size):
    """A name for each page of a block or a checkpoint, in the order in which they are written."""
    return [key if page == 0 else (key, page) for page in reversed(range(size))]


@dataclass(eq=False)
class Copy:
    pins: int
    used: int
    used_at: int
    owner: int | None = None  # the request that computed it, while that holds it


@dataclass
class Block:
    created: int
    joined: bool = False  # in the same radix node as its parent
    pins: int = 1
    used: int = 0
    used_at: int = 0
    uses: int = 0
    in_main: bool = False
    credit: int = 0
    place: int = 0
    next_use: int = 0
    size: int = 1
    in_prompt: bool = True  # of its last user, rather than in the reply
    copies: list = field(default_factory=list)  # once it has had two; a hit takes the first
    name: tuple = ()  # of one of vLLM's window or state pages, whose key is its own

    @property
    def spares(self):
        """The idle copies, but for the last to be used if none is held."""
        idle = sorted((each for each in self.copies if each.pins == 0), key=lambda each: each.used)
        return idle if self.pins else idle[:-1]


class TwinTier:
    def __init__(self, capacity):
        self.capacity = capacity
        self.blocks = {}  # block -> when it was last used, oldest write first
        self.below = None

    def take(self, pages, block, now):
        self.put_pages(pages, block.used_at)

    def trim(self, now):
        pass

    def put_pages(self, pages, used_at):
        for page in pages:
            self.blocks.pop(page, None)
        for page in pages:
            self.put(page, used_at)

    def put(self, block, used_at):
        self.blocks.pop(block, None)
        self.blocks[block] = used_at
        if len(self.blocks) > self.capacity:
            oldest = next(iter(self.blocks))
            used_at = self.blocks.pop(oldest)
            if self.below:
                self.below.put(oldest, used_at)


class TwinRankedTier:
    """`blocks` is as a TwinTier's, and says what is held. `history` has a Block for each."""

    def __init__(self, capacity, policy, ttl):
        self.capacity, self.policy, self.ttl = capacity, policy, ttl
        self.blocks, self.history, self.below = {}, {}, None
        self.ghosts = TwinTier(capacity - capacity // 10)

    def expire(self, now):
        self.blocks = {k: at for k, at in self.blocks.items() if not 0 < self.ttl <= now - at}

    def take(self, pages, block, now, new_uses=0):
        self.expire(now)
        for page in pages:
            new = replace(block)
            if page in self.blocks:
                old = self.history[page]
                new.uses, new.created = (
                    max(new.uses, old.uses + new_uses),
                    min(new.created, old.created),
                )
            elif self.ghosts.blocks.pop(page, None) is not None:
                new.uses = max(new.uses, 2)
            self.blocks[page], self.history[page] = new.used_at, new

    def trim(self, now):
        self.expire(now)
        while len(self.blocks) > self.capacity:
            parents = {place_of(page)[0] for page in self.blocks}
            is_full = sum(self.history[k].uses <= 1 for k in self.blocks) >= self.capacity // 10
            orders = {k: self.order(k, now, is_full) for k in self.blocks if k not in parents}
            del self.blocks[victim := min(orders, key=orders.get)]
            if self.policy == "s3fifo" and self.history[victim].uses <= 1:
                self.ghosts.put(victim, 0)
            if self.below:
                self.below.take([victim], self.history[victim], now)
        if self.below:
            self.below.trim(now)

    def order(self, page, now, small_is_full):
        block, depth = self.history[page], place_of(page)[1]
        if self.policy == "s3fifo":
            return (block.uses <= 1) != small_is_full, block.used, -depth
        return *order_of(self.policy, block, now), -depth


def place_of(page):
    """The parent and the depth of a block, or of a checkpoint's page."""
    if not isinstance(page[0], tuple) or isinstance(page[0], Checkpoint | Reply):
        return page[:-1], len(page)
    return page[0] if page[1] == 1 else (page[0], page[1] - 1), page[1] + 1


def order_of(policy, block, now):
    if policy == "keeps-the-reused":
        return now < block.used_at + block.uses % 3 * 50 * 10**9, block.used
    if policy.endswith("fifo"):
        return block.created, block.used
    return block.uses if policy.endswith("lfu") else 0, block.used


class TwinPool:
    def __init__(self, policy, capacity, idle_limit=None, ttl=0):
        self.policy = policy
        self.radix = policy.startswith("radix")
        self.capacity = capacity
        self.idle_limit = capacity if idle_limit is None else idle_limit
        self.ttl = ttl
        self.blocks = {}
        self.private = 0
        self.defers_evictions = False
        self.clock = itertools.count(1)
        self.now = 0
        self.below = None
        self.store = self  # of its checkpoints
        size = min(capacity, self.idle_limit)
        self.small_target = size // 10
        self.ghosts = TwinTier(size - self.small_target)

    @property
    def free(self):
        cached = sum(block.size + len(block.spares) for block in self.blocks.values())
        pinned = (sum(copy.pins > 0 for copy in block.copies) for block in self.blocks.values())
        return self.capacity - cached - sum(max(0, n - 1) for n in pinned) - self.private

    @property
    def idle(self):
        return sum(b.size * (b.pins == 0) + len(b.spares) for b in self.blocks.values())

    def tick(self):
        return next(self.clock)

    def match(self, path):
        return next((n for n, block in enumerate(path) if block not in self.blocks), len(path))

    def heir(self, key):
        return next((k for k, b in self.blocks.items() if k[:-1] == key and b.joined), None)

    def node_ending_at(self, key):
        node = [key]
        while self.blocks[node[-1]].joined:
            node.append(node[-1][:-1])
        return node

    def is_found_pinned(self, key):
        return (self.blocks[key].copies or [self.blocks[key]])[0].pins > 0

    def refresh(self, path):
        if path and self.policy in ("lru", "radix"):
            self.end_node_at(path[-1])
            now = self.tick()
            for key in path:
                self.blocks[key].used = now

    def make_free(self, count):
        self.defers_evictions, count = False, min(count, self.free + self.idle)
        self.allocate(count)
        self.private -= count

    def pin(self, path, held=0, copier=None):
        for block in (self.blocks[key] for key in path[held:]):
            if copier is not None:
                block.copies = block.copies or [Copy(block.pins, block.used, block.used_at)]
                block.copies.append(Copy(1, 0, 0, copier))
            elif block.copies:
                block.copies[0].pins += 1
            block.pins += 1
        if path:
            self.end_node_at(path[-1])

    def end_node_at(self, last):
        if lower := self.heir(last):
            now = self.tick()
            self.blocks[lower].joined = False
            for key in self.node_ending_at(last):
                self.blocks[key].created = now
            while lower:
                self.blocks[lower].used = now
                lower = self.heir(lower)

    def allocate(self, count):
        while self.free < count and not self.defers_evictions:
            self.evict()
        self.trim_tiers()
        self.private += count

    def commit(self, path, held, copier=None):
        if len(path) <= held:
            return
        present = self.match(path)
        if present > held:
            self.pin(path[:present], held, copier)
        self.private -= len(path) - held
        now, known = self.tick(), True
        for number, key in enumerate(path[present:]):
            known = self.ghosts.blocks.pop(key, None) is not None and known
            self.blocks[key] = Block(now, self.radix and number > 0, in_main=known, place=now)

    def release(self, path, private, prompt_blocks=None, request=-1):
        self.private -= private
        now = self.tick()
        for key in path:
            block = self.blocks[key]
            block.credit = min(block.credit + (block.uses > 0), 3)
            block.pins -= 1
            block.uses += 1
            block.in_prompt = prompt_blocks is None or len(key) <= prompt_blocks
            block.used, block.used_at = now, self.now
            for copy in [c for c in block.copies if c.owner == request] or block.copies[:1]:
                copy.pins, copy.used, copy.used_at = copy.pins - 1, now, self.now
                copy.owner = None if copy.owner == request else copy.owner
        while self.idle > self.idle_limit:
            self.evict()
        self.trim_tiers()

    def trim_tiers(self):
        if self.below:
            self.below.trim(self.now)

    def advance(self, now):
        self.now = now
        if self.store is not self:
            self.store.advance(now)
        for key, block in list(self.blocks.items()):
            for copy in block.spares:
                if self.ttl and copy.used_at + self.ttl <= now:
                    block.copies.remove(copy)
            if self.ttl and block.pins == 0 and block.used_at + self.ttl <= now:
                self.blocks.pop(key, None)
                self.store.blocks.pop(checkpoint_of(key), None)

    def evict(self):
        parents = {key[:-1] for key in self.blocks}
        leaves = [k for k, b in self.blocks.items() if b.pins == 0 and k not in parents]
        spares = [(c.used, -len(k), k, c) for k, b in self.blocks.items() for c in b.spares]
        if spares:
            used, _, key, copy = min(spares, key=lambda spare: spare[:2])
            if self.policy != "lru" or all(used < self.blocks[leaf].used for leaf in leaves):
                self.blocks[key].copies.remove(copy)
                return
        victim = self.s3fifo(leaves) if self.policy == "s3fifo" else min(leaves, key=self.order)
        if checkpoint_of(victim) in self.store.blocks:
            self.store.drop(checkpoint_of(victim))
            return
        for key in self.node_ending_at(victim):
            self.drop(key)

    def drop(self, key):
        block = self.blocks.pop(key)
        key = block.name or key
        if self.below and block.in_prompt:
            self.below.take(pages_of(key, block.size), block, self.now)
        if self.policy == "s3fifo" and not block.in_main:
            self.ghosts.put_pages(pages_of(key, block.size), 0)

    def order(self, key):
        block = self.blocks[key]
        if self.policy == "optimal":
            return -block.next_use, -len(key)
        return order_of(self.policy, block, self.now)

    def s3fifo(self, leaves):
        while True:
            small = [key for key in leaves if not self.blocks[key].in_main]
            main = [key for key in leaves if self.blocks[key].in_main]
            is_full = (
                sum(b.size for b in self.blocks.values() if not b.in_main) >= self.small_target
            )
            queue = small if small and (is_full or not main) else main
            leaf = min(queue, key=lambda key: (self.blocks[key].place, self.blocks[key].used))
            if self.blocks[leaf].credit == 0:
                return leaf
            now, used = self.tick(), self.blocks[leaf].used
            while leaf and (block := self.blocks[leaf]).used == used:
                block.credit = max(block.credit - 1, 0) if block.in_main else 0
                block.in_main, block.place = True, now
                leaf = leaf[:-1]


def twin_replay(rows, policy, capacity, times=None, ttl=0):
    """Each request's hit blocks. A row is (ids of its cacheable blocks, hittable, room)."""
    pool, hits = TwinPool(policy, capacity, ttl=ttl), []
    for request, (ids, hittable, room) in enumerate(rows):
        pool.advance(times[request] if times else 0)
        path, room = prefixes(ids)[:capacity], min(room, capacity)
        cached = pool.match(path)
        hits.append(min(cached, hittable))
        shared = hits[-1] if pool.radix else cached
        pool.pin(path[:shared])
        pool.allocate(room - shared)
        pool.commit(path, shared)
        for key in path:
            pool.blocks[key].next_use = next_use(rows, request, key)
        pool.release(path, room - len(path))
    return hits


def next_use(rows, request, key):
    for later, (ids, hittable, _) in enumerate(rows[request + 1 :], request + 1):
        if tuple(ids[: len(key)]) == key:
            return later if len(key) <= hittable else len(rows)
    return len(rows)

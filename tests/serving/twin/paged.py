"""vLLM's hybrid models, with a block table for each group and an entry for each page."""

from dataclasses import dataclass

from caches.twin_cache import Block, checkpoint_of
from serving.twin.hybrid import TwinHybridKVCache
from serving.twin.kv_cache import TwinKVCache


@dataclass
class Tables:
    path: list  # as far as it may ever be named
    prompt_blocks: int
    pages: list  # for each group, a page's key by depth; None if it is not cached
    hit: int
    fork: int
    end: int
    named_to: int
    last_state: int = 0
    has_finished: bool = False


class TwinPagedKVCache(TwinHybridKVCache):
    def __init__(self, cluster, kind, tiers):
        super().__init__(cluster, kind, tiers)
        self.checkpoints.steps_in_flight += kind.schedules_ahead
        self.windows = range(self.hybrid.window_pages)
        self.states = range(len(self.windows), len(self.windows) + self.hybrid.state_pages)
        self.groups = [*self.windows, *self.states]
        self.unwritten, self.before = set(), {}

    def new_step(self):
        self.unwritten = set()

    def needed(self, depth):
        """The group and depth of each page that a hit there needs."""
        seen = range(self.checkpoints.first_seen(depth * self.size) + 1, depth + 1)
        window = [(group, page) for group in self.windows for page in seen]
        return window + [(group, depth) for group in self.states if depth]

    def find(self, group, key):
        name = checkpoint_of((group, key))
        return next((page for page, block in self.pool.blocks.items() if block.name == name), None)

    def resumable(self, path):
        needed = {depth: self.needed(depth) for depth in range(len(path) + 1)}
        return max(d for d in needed if all(self.find(g, path[p - 1]) for g, p in needed[d]))

    def can_load(self, key, is_near):
        pages = [(group, key[:depth]) for group, depth in self.needed(len(key))]
        has_all = all(self.find(*page) or is_near(checkpoint_of(page)) for page in pages)
        return has_all and key in self.ever_saved

    def to_start(self, sequence, path, end, window_blocks):
        found = [self.find(group, path[depth - 1]) for group, depth in self.needed(len(path))]
        states = 1 + bool(self.inner(sequence, len(path) * self.size, end))
        idle = sum(self.pool.blocks[page].pins == 0 for page in found)
        return idle + self.checkpoints.pages(states, window_blocks)

    def state_to_admit(self, sequence, path):
        if self.tiers or self.carriers or sequence.fetch_from or sequence.pulls:
            return super().state_to_admit(sequence, path)
        in_flight = self.checkpoints.steps_in_flight * self.hybrid.step_tokens
        most = min(
            self.blocks(sequence.tokens), self.blocks(self.hybrid.window - 1 + in_flight) + 1
        )
        return self.to_start(sequence, path, sequence.tokens, max(0, most - len(path)))

    def can_start(self, sequence, path, fork, budget):
        if sequence.pulls:
            return True
        if path and path[-1] in self.unwritten:
            return False
        end = self.chunk_end(sequence, len(path) * self.size, budget, fork)
        pages = self.to_start(sequence, path, end, self.blocks(end) - len(path))
        has_room = self.has_room(self.blocks(end) - self.in_use(path), pages)
        return end > len(path) * self.size and has_room

    def start(self, sequence, path, fork):
        hit, pages = len(path), [{} for _ in self.groups]
        for group, depth in self.needed(hit):
            pages[group][depth] = page = self.find(group, path[depth - 1])
            self.pool.pin([page])
        whole = sequence.path_with_reply(self.named(sequence, sequence.prompt + sequence.output))
        sequence.tables = Tables(
            whole, len(sequence.path), pages, hit, fork * (fork > hit), hit, hit
        )
        sequence.state = 0

    def saves_inside(self, sequence, start, end, before):
        is_last = end >= max(sequence.prompt, sequence.tokens - 1)
        passes_block = start % self.size == 0 and start + self.size < before
        return is_last and passes_block and not self.hybrid.splits_tail

    def inner(self, sequence, start, end):
        return (end - 1) // self.size * self.saves_inside(sequence, start, end, end)

    def chunk_end(self, sequence, start, budget, fork):
        size, prefill_end = self.size, max(sequence.prompt, sequence.tokens - 1)
        end = min(sequence.tokens, start + budget)
        if not self.states or start >= prefill_end:
            return end
        stops = [fork * size, self.blocks(start) * size]
        if not self.saves_inside(sequence, start, end, prefill_end):
            stops.append((sequence.tokens - 1) // size * size)
        if end < prefill_end and (end - end % size > start or size <= self.step_tokens):
            end = max(start, end - end % size)
        return min([end, *(stop for stop in stops if stop > start)])

    def chunk(self, sequence, budget):
        if sequence.decoding:
            return min(1, budget)
        start = sequence.computed
        return self.chunk_end(sequence, start, budget, sequence.tables.fork) - start

    def free_pages(self, tables, groups, up_to):
        for group in groups:
            for depth in sorted(tables.pages[group], reverse=True):
                if depth <= up_to and (page := tables.pages[group].pop(depth)):
                    self.pool.release([page], 0, int(depth <= tables.prompt_blocks))
                elif depth <= up_to:
                    self.pool.private -= 1

    def allocate_slots(self, sequence, tokens, arriving=False):
        tables, first_seen, inner = sequence.tables, self.checkpoints.first_seen, 0
        if arriving:
            end = state = self.blocks(tokens) if sequence.pulls else sequence.hit
            behind = first_seen(max(sequence.hit, end - 1) * self.size)
        else:
            done, end = sequence.computed - sequence.in_flight, self.blocks(tokens)
            is_in_reply = done // self.size > sequence.prompt // self.size
            behind, state = (
                first_seen(done),
                done // self.size if is_in_reply else self.blocks(done),
            )
            inner = 0 if sequence.decoding else self.inner(sequence, sequence.computed, tokens)
        self.free_pages(tables, self.windows, behind)
        self.free_pages(tables, self.states, state - 1)
        new = [(g, d + 1) for g in self.windows for d in range(max(behind, tables.end), end)]
        new += [(g, depth) for g in self.states for depth in (inner, end) if depth > tables.end]
        if not self.has_room(max(0, self.blocks(tokens) - sequence.blocks), len(new)):
            return False
        TwinKVCache.allocate_slots(self, sequence, tokens)
        self.pool.allocate(len(new))
        for group, depth in new:
            tables.pages[group][depth] = None
        tables.end = max(tables.end, end)
        return True

    def name(self, tables, groups, depth):
        """True if it has those pages, and they were not cached yet."""
        if not groups or tables.pages[groups[0]].get(depth, True) or not self.caches_prefixes:
            return False
        for group in groups:
            pool, name = self.pool, checkpoint_of((group, tables.path[depth - 1]))
            now, was_ghost = pool.tick(), pool.ghosts.blocks.pop(name, None) is not None
            tables.pages[group][depth] = page = (object(),)
            pool.blocks[page] = Block(now, in_main=was_ghost, place=now, name=name)
            pool.private -= 1
            if depth <= tables.prompt_blocks:
                self.inherit(pool.blocks[page], self.history(name))
                self.tell_tiers(name, [name], is_in_hbm=True)
        if groups is self.states:
            tables.last_state = depth
        return True

    def save_checkpoint(self, tables, depth, full):
        for group, page in self.needed(depth):
            if group == 0 and tables.named_to < page <= full:
                self.name(tables, self.windows, page)
        has_state = depth <= full and self.name(tables, self.states, depth)
        if depth <= full and self.caches_prefixes and (has_state or not self.states):
            self.ever_saved.add(tables.path[depth - 1])
        return has_state

    def receive(self, sequence):
        TwinKVCache.receive(self, sequence)
        is_state = sequence.pulls and (self.states or sequence.token_times)
        if sequence.hit > sequence.tables.named_to and not is_state:
            self.save_checkpoint(sequence.tables, sequence.hit, sequence.hit)
        sequence.tables.named_to = max(sequence.hit, sequence.tables.named_to)

    def scheduled(self, sequence):
        TwinKVCache.scheduled(self, sequence)
        tables, full = sequence.tables, min(sequence.computed, sequence.tokens) // self.size
        for depth in sorted({(sequence.prompt - 1) // self.size, len(sequence.path), tables.fork}):
            if depth > tables.named_to and self.save_checkpoint(tables, depth, full):
                self.unwritten.add(tables.path[depth - 1])
        tables.named_to = max(tables.named_to, full)

    def hand_over(self, sequence):
        tables = sequence.tables
        tables.has_finished = True
        self.free_pages(tables, self.windows, self.checkpoints.first_seen(sequence.prompt - 1))
        self.free_pages(tables, self.states, tables.end - 1)

    def before_release(self, sequence):
        tables, depth = sequence.tables, (sequence.computed - sequence.in_flight) // self.size
        tables.has_finished = len(sequence.token_times) >= max(1, sequence.output)
        kept = min(depth, sequence.pinned)
        is_held = self.states and tables.pages[self.states[0]].get(depth, True) is None
        if is_held and kept > max(len(sequence.path), tables.last_state):
            for group in self.states:
                self.pool.private -= kept < depth and kept in tables.pages[group]
                tables.pages[group][kept] = tables.pages[group].pop(depth)
            self.name(tables, self.states, kept)
            if not self.windows:
                self.ever_saved.add(tables.path[kept - 1])

    def other_layers(self, sequence):
        return sequence.tables

    def release_other_layers(self, tables):
        self.free_pages(tables, self.windows, tables.end)
        if tables.has_finished and self.states:
            keys = [None, *tables.path]
            self.turn_ended(keys[tables.hit], keys[tables.fork], keys[tables.last_state])
        self.free_pages(tables, self.states, tables.end)

    def turn_ended(self, resumed, fork, last):
        before = self.before
        before.pop(fork, None)
        if last in (None, resumed, fork):
            return
        if before.get(resumed, "fallback") == "fallback":
            before.pop(resumed, None)
            before[last] = None
        else:
            earlier, before[resumed], before[last] = before[resumed], "fallback", resumed
            for group in self.states if before.pop(earlier, None) else ():
                block = self.pool.blocks.get(self.find(group, earlier))
                if block and block.pins == 0 and self.pool.policy in ("lru", "radix"):
                    block.used = self.pool.tick() - 2**60
        if len(before) > self.pool.capacity + 1:
            self.before = {k: each for k, each in before.items() if self.find(self.states[0], k)}

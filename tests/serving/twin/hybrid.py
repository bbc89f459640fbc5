"""One replica's KV for a hybrid model whose checkpoints are copies."""

from caches.twin_cache import checkpoint_of, pages_of
from serving.twin.kv_cache import TwinKVCache


class TwinHybridKVCache(TwinKVCache):
    def __init__(self, cluster, kind, tiers):
        super().__init__(cluster, kind, tiers)
        self.hybrid, self.ever_saved = kind.hybrid, cluster.ever_saved
        if not self.tiers:
            self.checkpoints.forgets_in = self.ever_saved
        self.pool.store.below = self.pool.below

    def state_to_fit(self, sequence, tokens):
        return self.checkpoints.to_admit(0, tokens)

    def state_to_admit(self, sequence, path):
        return self.checkpoints.to_admit(len(path) * self.size, sequence.tokens)

    def resumable(self, path):
        return self.checkpoints.deepest(path)

    def once_resumable(self, path):
        return max([0, *(len(k) for k in path if self.hybrid.chunked or k in self.ever_saved)])

    def tier_runs(self, path, hit):
        reach = here = max(hit, self.pool.match(path))
        for number in range(len(self.tiers)):
            near = [tier for _, tier in self.tiers[: number + 1]]

            def is_near(key, near=near):
                return any(self.is_fresh(tier.blocks.get(key)) for tier in near)

            while reach < len(path) and is_near(path[reach]):
                reach += 1
            found = [key for key in path[hit:reach] if self.can_load(key, is_near)]
            if found:
                end = len(found[-1])
                sent = max(0, end - here) + self.checkpoints.to_resume(end)
                return [(number, end, sent), *self.tier_runs(path, end)]
        return []

    def can_load(self, key, is_near):
        return self.hybrid.chunked or is_near(checkpoint_of(key))

    def to_send(self, path, hit):
        lacking = len(path) - max(hit, self.pool.match(path))
        return lacking + self.checkpoints.to_resume(len(path))

    def start(self, sequence, path, fork):
        self.checkpoints.resume(path, len(sequence.path))
        sequence.state, sequence.fork, sequence.last_checkpoint = 0, fork, len(path)

    def receive(self, sequence):
        super().receive(sequence)
        if sequence.hit <= sequence.last_checkpoint or not self.caches_prefixes:
            return
        if not (sequence.pulls and (self.hybrid.state_pages or sequence.token_times)):
            first = self.checkpoints.first_seen(sequence.hit * self.size) * self.hybrid.chunked
            self.save(sequence, sequence.hit, max(first, sequence.last_checkpoint))

    def allocate_slots(self, sequence, tokens, arriving=False):
        if arriving or sequence.decoding:
            pages = self.checkpoints.in_decode(tokens if arriving else sequence.prompt, tokens)
        else:
            pages = self.checkpoints.in_chunk(sequence.computed, tokens)
        self.hold(sequence, min(pages, sequence.state))
        more = max(0, self.blocks(tokens) - sequence.blocks)
        if not self.has_room(more, pages - sequence.state):
            return False
        super().allocate_slots(sequence, tokens)
        self.hold(sequence, pages)
        return True

    def hold(self, sequence, pages):
        self.pool.store.allocate(pages - sequence.state)
        sequence.state = pages

    def scheduled(self, sequence):
        super().scheduled(sequence)
        for depth in sorted({sequence.fork, sequence.hittable, len(sequence.path)}):
            is_due = sequence.last_checkpoint < depth <= sequence.computed // self.size
            if is_due and self.caches_prefixes:
                self.save(sequence, depth, sequence.last_checkpoint)

    def save(self, sequence, depth, last):
        key = sequence.path_with_reply(depth)[depth - 1]
        if not self.checkpoints.save(key, last, len(sequence.path)):
            return
        sequence.last_checkpoint = depth
        self.ever_saved.add(key)
        name = checkpoint_of(key)
        pages = pages_of(name, self.checkpoints.of_checkpoint(depth, last))
        if depth <= len(sequence.path) and self.checkpoints.has(key):
            self.inherit(self.pool.store.blocks[name], self.history(name), new_uses=1)
        if depth <= len(sequence.path):
            self.tell_tiers(name, pages, self.checkpoints.has(key))

    def tell_tiers(self, name, pages, is_in_hbm):
        for spec, tier in self.tiers:
            if spec.write_through and self.is_ranked:
                tier.blocks = {k: at for k, at in tier.blocks.items() if k[0] != name or k in pages}
                self.write_ranked(tier, pages)
                continue
            if spec.write_through or (is_in_hbm and not spec.shared):
                tier.blocks = {k: at for k, at in tier.blocks.items() if name not in (k, k[0])}
            if spec.write_through:
                tier.put_pages(pages, self.pool.now)

    def hand_over(self, sequence):
        steady = self.checkpoints.in_decode(sequence.prompt, sequence.prompt)
        self.hold(sequence, min(steady, sequence.state))

    def before_release(self, sequence):
        self.hold(sequence, 0)
        last = max(len(sequence.path), sequence.last_checkpoint)
        in_reply = last < sequence.pinned <= sequence.computed // self.size
        if in_reply and self.checkpoints.saves_after_reply(self.has_replies):
            self.save(sequence, sequence.pinned, sequence.last_checkpoint)

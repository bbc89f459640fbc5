"""One replica, a step at a time, on the per-block cache."""

from caches.twin_cache import TwinPool
from serving.twin_timer import step_ticks, ticks


class TwinReplica:
    def __init__(self, cluster, kind, tiers, decodes):
        self.cluster, self.kind, self.decodes = cluster, kind, decodes
        self.index = len(cluster.replicas)
        spec, self.size = cluster.spec, cluster.size
        ttl = round(spec.ttl_s * 10**12)
        self.pool = TwinPool(spec.policy, kind.capacity_blocks, kind.idle_limit_blocks, ttl)
        self.tiers = list(zip(kind.tiers, tiers, strict=True))
        for above, (tier_spec, tier) in zip([self.pool, *tiers], self.tiers, strict=False):
            if not tier_spec.write_through:
                above.below = tier
        self.tier_free_at = [0] * len(tiers)
        self.link_free_at = 0
        self.load = []  # routed here and not finished
        self.preempted, self.waiting, self.receiving, self.running = [], [], [], []
        self.batch = {}  # job -> new tokens
        self.step_end = None
        self.busy = {True: 0, False: 0}  # by whether memory-bound

    def blocks(self, tokens):
        return -(-tokens // self.size)

    def state(self, length):
        window = self.kind.table.window or 1
        return self.kind.state_tokens + self.kind.window_tokens * min(length, window) // window

    def can_serve(self, job):
        tokens = job.prompt + (max(0, job.output - 1) if self.decodes else 0)
        blocks = self.blocks(tokens) + self.blocks(self.state(job.prompt + job.output))
        fits_context = job.prompt + job.output <= self.kind.max_context_tokens
        return fits_context and blocks <= self.pool.capacity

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

    def usable(self, job):
        """(blocks, what each is worth) for HBM, and each run from a tier that is fast enough."""
        path = job.path[: job.hittable]
        depth = self.pool.match(path)
        yield depth, 1.0
        block_s = self.prefill_ticks(job, 0, job.prompt) / 1e12 / job.prompt * self.size
        for number, end in self.tier_runs(path, depth):
            if self.tiers[number][0].block_s >= block_s:
                return
            yield end - depth, 1 - self.tiers[number][0].block_s / block_s
            depth = end

    def reach(self, job):
        return sum(blocks for blocks, _ in self.usable(job))

    def credit(self, job):
        return int(sum(blocks * worth for blocks, worth in self.usable(job)) + 0.5)

    def budget(self):
        return self.kind.max_batch_tokens - sum(self.batch.values())

    def start_step(self, now):
        self.batch, self.chunks, self.contexts, self.may_admit = {}, [], [], True
        first_admitted = []
        if self.cluster.spec.scheduler == "vllm":
            self.run([*self.running])
            self.admit(now, first_admitted)
        else:
            self.run([job for job in self.running if not job.decoding])
            self.admit(now, first_admitted)
            if not self.batch:
                self.run([job for job in self.running if job.decoding])
        if self.batch:
            duration, memory_bound = step_ticks(self.kind.table, self.chunks, self.contexts)
            self.step_end = now + duration
            self.busy[bool(memory_bound)] += duration
        return first_admitted

    def run(self, jobs):
        for job in jobs:
            new = min(job.known - job.computed, self.budget())
            while new and job in self.running and not self.grow(job, job.computed + new):
                victim = self.running.pop()
                self.release(victim)
                victim.decoding = self.may_admit = False
                self.preempted.insert(0, victim)
                self.cluster.preemptions += victim.measured
            if not new or job not in self.running:
                continue
            self.batch[job] = new
            job.computed += new
            if job.decoding:
                self.contexts.append(job.computed)
                continue
            self.chunks.append((job.computed - new, new, job.known))
            done = job.computed >= job.prompt
            self.commit(job, len(job.path) if done else job.computed // self.size)

    def grow(self, job, tokens):
        more = max(0, self.blocks(tokens) - job.blocks)
        if more > self.pool.free + self.pool.idle:
            return False
        self.pool.allocate(more)
        job.blocks += more
        return True

    def commit(self, job, depth):
        self.pool.commit(job.path[:depth], job.pinned)
        job.pinned = max(job.pinned, len(job.path[:depth]))
        self.cluster.ever_held.update(job.path[:depth])

    def release(self, job):
        self.pool.release(job.path[: job.pinned], job.blocks + job.state - job.pinned)
        job.computed = 0

    def head(self):
        order = self.cluster.spec.queue
        if self.preempted:
            return self.preempted[0]
        if order == "shortest-job":
            return min(self.waiting, key=lambda job: job.size_on_joining)
        if order == "longest-prefix" and len(self.waiting) <= 128:
            return max(self.waiting, key=lambda job: self.pool.match(job.path[: job.hittable]))
        return self.waiting[0]

    def admit(self, now, first_admitted):
        pool = self.pool
        while (self.preempted or self.waiting) and self.may_admit and self.budget():
            if len(self.running) + len(self.receiving) >= self.kind.max_seqs:
                return
            job = self.head()
            is_fresh = job.known == job.prompt and not job.source
            path = job.path[: job.hittable] if is_fresh else job.path
            hit = pool.match(path)
            shared = job.path[: hit if pool.radix else pool.match(job.path)]
            state = self.blocks(self.state(job.prompt + job.output))
            evictable = pool.idle - sum(pool.blocks[key].pins == 0 for key in shared)
            if self.blocks(job.known) + state - len(shared) > pool.free + evictable:
                return
            was_preempted = job in self.preempted
            (self.preempted if was_preempted else self.waiting).remove(job)
            pool.pin(shared)
            job.pinned = job.blocks = len(shared)
            job.state = state
            is_first = job.admitted is None
            if is_first:
                job.once_cached = sum(key in self.cluster.ever_held for key in path)
            fetch = self.pull if job.source else self.load_from_tiers
            job.arriving, job.ready_at = fetch(job, path, hit, now)
            if not was_preempted:
                job.queue += now - job.since
                job.transfer += job.ready_at - now
            if is_first:
                job.admitted, job.cached_tokens = now, min(job.arriving * self.size, job.prompt)
                first_admitted.append(job)
            for spec, tier in self.tiers:
                if not spec.shared and not spec.write_through:
                    tier.blocks = {k: at for k, at in tier.blocks.items() if k not in job.path}
            pool.allocate(state)
            if job.ready_at > now or job.arriving > hit:
                self.grow(job, job.known)
            self.receiving.append(job)
            if job.ready_at == now:
                self.receive(job)
                self.run([job])

    def pull(self, job, path, hit, now):
        source = job.source
        tokens = max(0, job.prompt - hit * self.size) + self.state(job.prompt)
        duration = ticks(source.kind.transfer_token_s * tokens)
        early = min(duration - duration // self.cluster.spec.overlap_layers, job.prefill)
        source.link_free_at = max(source.link_free_at, now - early) + duration
        return len(path), max(source.link_free_at, now + 1)

    def load_from_tiers(self, job, path, depth, now):
        for number, end in self.tier_runs(path, depth):
            duration = ticks(self.tiers[number][0].block_s * (end - depth))
            ready = max(now, self.tier_free_at[number]) + duration
            if ready > now:
                without, with_run = (self.prefill_ticks(job, d, job.known) for d in (depth, end))
                if ready - now > without - with_run:
                    break
                now = self.tier_free_at[number] = ready
            if job.admitted is None and job.measured:
                tokens = min(end * self.size, job.prompt) - depth * self.size
                self.cluster.tier_tokens[number] += tokens
            depth = end
        return depth, now

    def prefill_ticks(self, job, depth, tokens):
        budget, total = self.kind.max_batch_tokens, 0
        for cached in range(min(depth * self.size, tokens - 1), tokens, budget):
            new = min(budget, tokens - cached)
            total += step_ticks(self.kind.table, [(cached, new, tokens)], [])[0]
        return total

    def receive(self, job):
        self.receiving.remove(job)
        self.running.append(job)
        self.commit(job, job.arriving)
        job.computed = min(job.arriving * self.size, job.known - 1)
        if job.source:
            job.computed, job.decoding = job.prompt - 1, True

    def finish_step(self, now):
        """The jobs that leave."""
        self.step_end, leaving = None, []
        for job in [job for job in self.running if job in self.batch]:
            if job.prefill is None:
                job.owed = job.prompt - job.computed
            if job.computed < job.known:
                continue
            if job.prefill is None:
                job.prefill = now - job.admitted - job.transfer
            if not job.decoding:
                self.write_through(job, now)
            job.decoding = self.decodes or job.output == 0
            if job.decoding:
                job.token_times.append(now)
                job.known += 1
                if len(job.token_times) < job.output:
                    continue
                self.release(job)
            self.running.remove(job)
            leaving.append(job)
        return leaving

    def write_through(self, job, now):
        for spec, tier in self.tiers:
            if spec.write_through:
                tier.blocks = {k: at for k, at in tier.blocks.items() if k not in job.path}
                for key in reversed(job.path):
                    tier.put(key, now)

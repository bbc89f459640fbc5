"""A step's time, from the sequences in it rather than from running sums."""


def ticks(seconds):
    return int(seconds * 1e12 + (0.5 if seconds >= 0 else -0.5))


def seen(table, position):
    if table.window == 0:
        return 0
    return (position - 1) % table.window + 1 if table.chunked else min(position, table.window)


def step_ticks(table, chunks, contexts):
    """(ticks, is memory-bound) for chunks of (cached, new, prompt) and decodes at `contexts`."""
    return ranks_step_ticks(table, [(chunks, contexts)])


def ranks_step_ticks(table, ranks):
    """The same, from each rank's chunks and contexts."""
    chunks, contexts = ([each for rank in ranks for each in rank[kind]] for kind in (0, 1))
    pooled = table.data_parallel
    timed = [rank for rank in ranks if any(rank)] if pooled else [(chunks, contexts)]
    if not chunks:
        time = max(_decodes(table, table.time, own) for _, own in timed)
        if pooled:
            least = ticks(pooled.least_decode[max(len(own) for _, own in timed)])
            time = max(least, time + ticks(pooled.decodes[len(contexts)]))
        return max(1, time), _decodes(table, table.excess, contexts) <= 0
    tokens = [sum(size for _, size, _ in own) + len(decodes) for own, decodes in timed]
    seconds = max(_mixed(table, table.time, *rank, max) for rank in timed)
    if pooled:
        seconds = max(seconds + pooled.tokens[sum(tokens)], pooled.least_prefill[max(tokens)])
    is_eager = max(tokens) > table.graph_tokens
    seconds = max(seconds, table.prefill_floor_s if is_eager else table.graph_floor_s)
    return max(1, ticks(seconds)), _mixed(table, table.excess, chunks, contexts, sum) <= 0


def front_end_ticks(table, prompt, handed_over=False):
    hand_over = ticks(table.hand_over_s + table.hand_over_token_s * prompt) if handed_over else 0
    return ticks(table.front_end_s + table.front_end_token_s * prompt) + hand_over


def _decodes(table, terms, contexts):
    fixed, full, local, longest = (ticks(column[len(contexts)]) for column in terms.decode)
    fixed += longest * max(contexts, default=0)
    return fixed + sum(full * context + local * seen(table, context) for context in contexts)


def _mixed(table, terms, chunks, contexts, combine):
    new = sum(size for _, size, _ in chunks)
    positions = [p for cached, size, _ in chunks for p in range(cached + 1, cached + size + 1)]

    def attention(kind, pairs, reads):
        compute = kind.pair * pairs + kind.expand * (reads - new)
        return combine([compute, kind.read * reads + kind.new * new])

    local_reads = sum(seen(table, cached + 1) + size - 1 for cached, size, _ in chunks)
    local_pairs = sum(seen(table, position) for position in positions)
    fixed, full, local, longest = (column[len(contexts)] for column in terms.beside_prefill)
    sampled = len(contexts) + sum(cached + size == prompt for cached, size, prompt in chunks)
    pairs = sum(positions) if table.causal else sum(size * prompt for _, size, prompt in chunks)
    both = attention(terms.full, pairs, sum(cached + size for cached, size, _ in chunks))
    both += attention(terms.local, local_pairs, local_reads if table.window else 0)
    return (
        terms.tokens[new + len(contexts)]
        + terms.sampled[sampled]
        + (
            fixed
            + full * sum(contexts)
            + local * sum(seen(table, c) for c in contexts)
            + longest * max(contexts, default=0)
        )
        + both
    )

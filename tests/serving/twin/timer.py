"""A step's time, from the sequences in it rather than from running sums."""

import math


def ticks(seconds):
    return int(seconds * 1e12 + (0.5 if seconds >= 0 else -0.5))


def seen(table, position):
    if table.window == 0:
        return 0
    return (position - 1) % table.window + 1 if table.chunked else min(position, table.window)


def step_ticks(table, chunks, contexts):
    """(ticks, is memory-bound) for chunks of (cached, new, prompt) and decodes at `contexts`."""
    if not chunks:
        time, excess = (_decodes(table, terms, contexts) for terms in (table.time, table.excess))
        return max(1, time), excess <= 0
    sizes = [size for _, size, _ in chunks]
    if table.data_parallel is None:
        seconds = _mixed(table, table.time, chunks, contexts, max)
    else:
        ranks, own_tokens = table.data_parallel
        busiest = max(*sizes, math.ceil(len(sizes[::ranks]) * sum(sizes) / len(sizes)))
        seconds = _mixed(table, table.time, chunks, contexts, max, busiest / sum(sizes))
        seconds += own_tokens[busiest + len(contexts[::ranks])]
    if sum(sizes) + len(contexts) > table.graph_tokens:
        seconds = max(seconds, table.prefill_floor_s)
    return max(1, ticks(seconds)), _mixed(table, table.excess, chunks, contexts, sum) <= 0


def front_end_ticks(table, prompt, handed_over=False):
    hand_over = ticks(table.hand_over_s) if handed_over else 0
    return ticks(table.front_end_s + table.front_end_token_s * prompt) + hand_over


def _decodes(table, terms, contexts):
    fixed, full, local = (ticks(column[len(contexts)]) for column in terms.decode)
    return fixed + sum(full * context + local * seen(table, context) for context in contexts)


def _mixed(table, terms, chunks, contexts, combine, share=1.0):
    new = sum(size for _, size, _ in chunks)
    positions = [p for cached, size, _ in chunks for p in range(cached + 1, cached + size + 1)]

    def attention(kind, pairs, reads):
        compute = kind.pair * pairs + kind.expand * (reads - new)
        return combine([compute, kind.read * reads + kind.new * new])

    local_reads = sum(seen(table, cached + 1) + size - 1 for cached, size, _ in chunks)
    local_pairs = sum(seen(table, position) for position in positions)
    fixed, full, local = (column[len(contexts)] for column in terms.beside_prefill)
    sampled = len(contexts) + sum(cached + size == prompt for cached, size, prompt in chunks)
    pairs = sum(positions) if table.causal else sum(size * prompt for _, size, prompt in chunks)
    both = attention(terms.full, pairs, sum(cached + size for cached, size, _ in chunks))
    both += attention(terms.local, local_pairs, local_reads if table.window else 0)
    return (
        terms.tokens[new + len(contexts)]
        + terms.sampled[sampled]
        + (fixed + full * sum(contexts) + local * sum(seen(table, c) for c in contexts))
        + both * share
    )

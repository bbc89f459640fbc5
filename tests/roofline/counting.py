"""Ring attention and split-KV decode in NumPy, which count what they do as they do it.

A tensor is (KV head, row, value), where a row is a token or, for queries, (token, head of group).
"""

from collections import Counter
from typing import NamedTuple

import numpy as np

FINISHED, PARTIAL = 2, 4  # bytes a value


class Stored(NamedTuple):
    values: np.ndarray
    value_bytes: float
    rank: int


class Machine:
    def __init__(self):
        self.counts = Counter()

    def _count(self, count, size, values, value_bytes):
        self.counts[count] += 1
        self.counts[size] += values.size * value_bytes

    def read(self, rank, tensor, head, rows=slice(None)):
        assert tensor.rank == rank, "a rank reads only its own memory"
        self._count("reads", "read_bytes", tensor.values[head, rows], tensor.value_bytes)
        return tensor.values[head, rows]

    def write(self, rank, heads, value_bytes):
        """Each head's kernel writes its own part."""
        for values in heads:
            self._count("writes", "write_bytes", values, value_bytes)
        return Stored(np.stack(heads), value_bytes, rank)

    def copy(self, tensor, rank):
        if rank != tensor.rank:
            self._count("copies", "copy_bytes", tensor.values, tensor.value_bytes)
        return tensor._replace(rank=rank)

    def gemm(self, a, b, needed):
        """`needed` marks the scores that the mask keeps. Each takes a multiply-add a value."""
        self.counts["gemms"] += 1
        self.counts["flops"] += 2 * int(needed.sum()) * (a.size * b.shape[1] // needed.size)
        return a @ b

    def attend(self, q, k, v, visible):
        scores = self.gemm(q, k.T, visible) / np.sqrt(q.shape[1])
        weights = np.where(visible, np.exp(scores), 0)
        sums = weights.sum(axis=1, keepdims=True) + 1e-300  # a row may see no key of this block
        return self.gemm(weights, v, visible) / sums, np.log(sums)

    def store(self, rank, heads, finished):
        outputs, log_sums = zip(*heads, strict=True)
        if finished:
            return (self.write(rank, outputs, FINISHED),)
        return self.write(rank, outputs, PARTIAL), self.write(rank, log_sums, PARTIAL)


def merge(partials):
    log_sum = np.logaddexp.reduce([log_part for _, log_part in partials])
    return sum(out * np.exp(log_part - log_sum) for out, log_part in partials), log_sum


def plain_attention(q, k, v, visible):
    scores = np.where(visible, q @ k.swapaxes(1, 2) / np.sqrt(q.shape[2]), -np.inf)
    weights = np.exp(scores)
    return weights / weights.sum(axis=2, keepdims=True) @ v


def ring_prefill(machine, q, k, v, ranks, kv_value_bytes):
    kv_heads, tokens, _ = k.shape
    key_token = np.arange(tokens)
    query_token = np.repeat(key_token, q.shape[1] // tokens)
    rows = [query_token % ranks == rank for rank in range(ranks)]
    queries = [Stored(q[:, rows[rank]], FINISHED, rank) for rank in range(ranks)]
    held = [
        (key_token[rank::ranks], *(Stored(x[:, rank::ranks], kv_value_bytes, rank) for x in (k, v)))
        for rank in range(ranks)
    ]
    states = [None] * ranks
    for step in range(ranks):
        if step:
            held = [
                (positions, machine.copy(keys, rank), machine.copy(values, rank))
                for rank, (positions, keys, values) in enumerate([held[-1], *held[:-1]])
            ]
        for rank, (positions, keys, values) in enumerate(held):
            visible = positions <= query_token[rows[rank], None]
            heads = []
            for head in range(kv_heads):
                inputs = (machine.read(rank, x, head) for x in (queries[rank], keys, values))
                partials = [machine.attend(*inputs, visible)]
                if states[rank]:
                    partials.append([machine.read(rank, x, head) for x in states[rank]])
                heads.append(merge(partials))
            states[rank] = machine.store(rank, heads, finished=step == ranks - 1)
    out = np.empty_like(q)
    for rank, (output,) in enumerate(states):
        out[:, rows[rank]] = output.values
    return out


def split_kv_decode(machine, q, k, v, ranks, splits, kv_value_bytes):
    kv_heads = range(len(k))

    def reduce(rank, parts, finished):
        if len(parts) == 1:
            return parts[0]
        heads = [merge([[machine.read(rank, x, h) for x in p] for p in parts]) for h in kv_heads]
        return machine.store(rank, heads, finished)

    gathered = []
    for rank in range(ranks):
        query = machine.copy(Stored(q, FINISHED, 0), rank)
        shard = [Stored(x[:, rank::ranks], kv_value_bytes, rank) for x in (k, v)]
        parts = []
        for rows in np.array_split(np.arange(shard[0].values.shape[1]), splits):
            visible = np.ones((q.shape[1], len(rows)), dtype=bool)
            heads = [
                machine.attend(
                    machine.read(rank, query, head),
                    *(machine.read(rank, x, head, rows) for x in shard),
                    visible,
                )
                for head in kv_heads
            ]
            parts.append(machine.store(rank, heads, finished=ranks * splits == 1))
        gathered.append([machine.copy(x, 0) for x in reduce(rank, parts, finished=ranks == 1)])
    (output,) = reduce(0, gathered, finished=True)
    return output.values

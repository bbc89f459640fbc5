"""What one layer of grouped-query attention does for one sequence, on one rank or several.

A kernel serves one KV head, with that head's queries stacked, so K and V are read once a group.
It does two GEMMs, and its scores stay on the chip. A read, a write or a copy moves one tensor.
Reads and writes are the kernels' own; a copy is counted only as a copy. All are totals over ranks.
"""

from typing import NamedTuple

ACTIVATION_BYTES = 2
PARTIAL_BYTES = 4  # unfinished outputs and their log-sum-exp are FP32


class Heads(NamedTuple):
    query: int
    kv: int
    dim: int
    kv_value_bytes: float

    def query_bytes(self, tokens: int) -> float:
        """Of Q, and of the finished output."""
        return tokens * self.query * self.dim * ACTIVATION_BYTES

    def kv_bytes(self, tokens: int) -> float:
        return 2 * tokens * self.kv * self.dim * self.kv_value_bytes

    def partial_bytes(self, tokens: int) -> float:
        return tokens * self.query * (self.dim + 1) * PARTIAL_BYTES

    def flops(self, pairs: int) -> float:
        return 4.0 * pairs * self.query * self.dim


class Work(NamedTuple):
    flops: float
    gemms: int
    copies: int
    copy_bytes: float
    reads: int
    read_bytes: float
    writes: int
    write_bytes: float


def ring_prefill(heads: Heads, tokens: int, ranks: int) -> Work:
    """Tokens are dealt to the ranks in turn, which evens out the causal mask.

    Queries stay put. K and V go round the ring, and each visit updates a partial output.
    """
    kernels = heads.kv * ranks * ranks
    last_kernels = heads.kv * ranks
    earlier_kernels = kernels - last_kernels
    hops = ranks - 1
    carried_bytes = hops * heads.partial_bytes(tokens)
    return Work(
        flops=heads.flops(tokens * (tokens + 1) // 2),
        gemms=2 * kernels,
        copies=2 * ranks * hops,
        copy_bytes=hops * heads.kv_bytes(tokens),
        reads=3 * kernels + 2 * earlier_kernels,
        read_bytes=ranks * (heads.query_bytes(tokens) + heads.kv_bytes(tokens)) + carried_bytes,
        writes=2 * earlier_kernels + last_kernels,
        write_bytes=carried_bytes + heads.query_bytes(tokens),
    )


def split_kv_decode(heads: Heads, context: int, ranks: int, splits: int) -> Work:
    """KV stays put. One rank sends the query to the others, and each attends to its splits.

    A rank reduces its splits to one partial output, and the first rank reduces those. A level
    with a single input is left out.
    """
    pieces = ranks * splits
    first_level_inputs = pieces if splits > 1 else 0
    second_level_inputs = ranks if ranks > 1 else 0
    partials = first_level_inputs + second_level_inputs
    partials_bytes = partials * heads.partial_bytes(1)
    peers = ranks - 1
    return Work(
        flops=heads.flops(context),
        gemms=2 * heads.kv * pieces,
        copies=3 * peers,  # the query out; the partial output and its log-sum-exp back
        copy_bytes=peers * (heads.query_bytes(1) + heads.partial_bytes(1)),
        reads=heads.kv * (3 * pieces + 2 * partials),
        read_bytes=pieces * heads.query_bytes(1) + heads.kv_bytes(context) + partials_bytes,
        writes=heads.kv * (2 * partials + 1),
        write_bytes=partials_bytes + heads.query_bytes(1),
    )

"""A cost model in the form that the simulator reads: tables and coefficients of running sums.

A step runs `decodes` sequences for one token each, and some prefill chunks. A sequence with
`cached` tokens behind it and `new` tokens in the step has a context of cached + new. It makes
new * cached + new * (new + 1) / 2 causal query-key pairs, and reads its context.

Local layers (sliding window, chunked, or sparse top-k) see fewer. The query at position p, from 1,
sees min(p, window) keys, or (p - 1) % window + 1 when `chunked`. A chunk's local pairs are the sum
of that over its queries, and its local reads are new - 1 plus what its first query sees.
"""

from typing import NamedTuple

from kvreplay.arrays import Floats


class DecodeTerms(NamedTuple):
    """For d decodes: fixed[d] + context[d] * (sum of contexts) + local[d] * (sum of local reads)
    + longest[d] * (the longest context).
    """

    fixed: Floats
    context: Floats
    local: Floats
    longest: Floats


class AttentionTerms(NamedTuple):
    """Prefill attention, summed over a step's chunks and over the layers of one kind."""

    pair: float  # compute, for each query-key pair
    read: float  # memory, for each token of KV read
    new: float  # memory, for each new token
    expand: float = 0.0  # compute, for each token read that is not new: MLA expands its latents


class StepTerms(NamedTuple):
    """One quantity of a step.

    A step of decodes alone is `decode`. A step with a prefill chunk is tokens[all its tokens] +
    sampled[sequences that emit a token] + `beside_prefill` + `full` + `local`.
    """

    decode: DecodeTerms
    tokens: Floats
    sampled: Floats
    beside_prefill: DecodeTerms  # what decodes add beyond their share of `tokens` and `sampled`
    full: AttentionTerms
    local: AttentionTerms


class DataParallel(NamedTuple):
    """Ranks that each run their own sequences, and share the routed experts.

    The table's `time` is then one rank's, and a step is the slowest rank's time plus one of these.
    In a step with a prefill chunk on any rank, every rank is timed as beside a prefill.
    """

    ranks: int
    tokens: Floats  # a step with a prefill chunk, by the tokens of all ranks
    decodes: Floats  # a step of decodes alone, by those of all ranks
    # The least time of each of those, for an exchange that overlaps the compute. By the tokens or
    # the decodes of the rank that has most.
    least_prefill: Floats
    least_decode: Floats


class StepTable(NamedTuple):
    """Arrays run from 0 to the step limits, inclusive. Everything is in seconds."""

    time: StepTerms  # each attention takes the greater of its compute and memory parts
    # FLOPs / datasheet peak - bytes / datasheet bandwidth, all parts added (memory is negative).
    # A step is compute-bound when this is above 0. It is of all ranks together.
    excess: StepTerms
    window: int  # 0 for a model without local layers
    chunked: bool
    prefill_floor_s: float  # the least time of a step with a prefill chunk: kernel launches
    front_end_s: float  # outside the GPU, added to each request's first and last token
    front_end_token_s: float  # the same, for each prompt token
    hand_over_s: float = 0.0  # the same, for a request that one replica hands to another
    graph_tokens: int = 0  # steps of at most so many tokens run in a CUDA graph
    graph_floor_s: float = 0.0  # and have this floor instead
    causal: bool = True  # if not, a chunk's pairs are its new tokens times its whole prompt
    data_parallel: DataParallel | None = None
    hand_over_token_s: float = 0.0  # as `hand_over_s`, for each prompt token
    # A request is also delayed by so many decode steps of a busy replica that it comes to.
    arrival_steps: float = 0.0
    hand_over_steps: float = 0.0
    moved: StepTerms | None = None  # bytes / datasheet bandwidth alone, as in `excess`
    schedules_ahead: bool = False  # as in `ReplicaSpec`
    # Each pipeline stage's share of a step's time. vLLM cuts prefills to fill the stages, but to
    # no less than `least_chunk_tokens`.
    stage_shares: tuple[float, ...] = (1.0,)
    least_chunk_tokens: int = 4096

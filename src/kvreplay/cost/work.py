"""The pieces that a step's cost is made of."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from kvreplay.arrays import Floats
from kvreplay.cost.kv import Reach
from kvreplay.cost.table import AttentionTerms


class Phase(NamedTuple):
    """FLOPs (each counted once) and HBM bytes of the whole replica, and its time."""

    flops: Floats
    bytes: Floats
    seconds: Floats
    bf16_flops: Floats  # as many as take that long at the BF16 peak as `flops` do at their own


class Operator(NamedTuple):
    """One operator of one step, over all its layers and ranks."""

    name: str
    flops: float
    bytes: float
    seconds: float
    bf16_flops: float


class PrefillAttention(NamedTuple):
    """The layers of one kind, for each query-key pair, entry of KV read, and new token."""

    name: str
    reach: Reach
    flops: AttentionTerms
    bytes: AttentionTerms
    seconds: AttentionTerms
    bf16_flops: AttentionTerms


Parts: TypeAlias = list[tuple[str, Phase]]  # by operator; a name may come more than once


class Steps(Protocol):
    """A step's operators, as functions of the few numbers that describe the step."""

    attention: list[PrefillAttention]
    causal: bool
    steady_tokens: int  # from here on, bytes grow linearly with a step's tokens

    def own_tokens(self, tokens: Floats, busiest: Floats, decoding: bool) -> Parts:
        """What tokens pass through on their own data-parallel rank, which has at most `busiest`."""

    def pooled_tokens(self, tokens: Floats, decoding: bool) -> Parts:
        """What all ranks do for all of a step's tokens."""

    def overlapped_s(self, busiest: Floats, decoding: bool) -> Floats:
        """What is sent while the rest is computed. A step takes at least as long."""

    def sampled(self, sequences: Floats, each: int) -> Parts:
        """What sequences cost that have `each` tokens sampled."""

    def decode_attention(self, decodes: Floats, each: int) -> list[Phase]:
        """For each entry read of each `attention`, when `decodes` sequences run `each` queries."""

    def longest_s(self, decodes: Floats, each: int) -> Floats:
        """What the busiest rank adds to that, for each token of its longest context."""

    def decode_extras(self, decodes: Floats, each: int) -> Parts:
        """What decoding costs besides, whatever the contexts."""


def total(parts: Iterable[Phase], like: Floats) -> Phase:
    sums = Phase(*(np.zeros_like(like) for _ in Phase._fields))
    for part in parts:
        for running, amount in zip(sums, part, strict=True):
            running += amount
    return sums


def total_of(parts: Parts, like: Floats) -> Phase:
    return total((phase for _, phase in parts), like)


def scaled(phase: Phase, factor: Floats | float) -> Phase:
    return Phase(*(quantity * factor for quantity in phase))


def seconds_only(seconds: Floats) -> Phase:
    nothing = np.zeros_like(seconds)
    return Phase(nothing, nothing, seconds, nothing)


def bytes_only(moved: Floats, seconds: Floats) -> Phase:
    return seconds_only(seconds)._replace(bytes=moved)


def keys_seen(length: Floats, reach: Reach) -> Floats:
    """The entries that the first `length` queries see in all."""
    window, ratio = reach.window, reach.ratio
    if reach.chunked:
        whole: Floats = np.floor(length / window)
        rest = length - whole * window
        return whole * (window * (window + 1) / 2) + rest * (rest + 1) / 2
    ramp: Floats = np.minimum(length, reach.window_tokens) if window else length
    entries: Floats = np.floor(ramp / ratio)  # an entry is seen once its last token is there
    rising = ratio * entries * (entries - 1) / 2 + entries * (ramp - entries * ratio + 1)
    return rising + (length - ramp) * window


def pairs_and_reads(new: Floats, cached: Floats, reach: Reach) -> tuple[Floats, Floats]:
    """A chunk's query-key pairs and the entries of KV that it reads, as `table` defines them."""
    if reach == Reach():
        return new * (cached + (new + 1) / 2), cached + new
    pairs = keys_seen(cached + new, reach) - keys_seen(cached, reach)
    if reach.chunked:
        return pairs, cached % reach.window + new
    first, last = np.floor((cached + 1) / reach.ratio), np.floor((cached + new) / reach.ratio)
    return pairs, np.minimum(first, reach.window) + (last - first) if reach.window else last


def attention_compute(terms: AttentionTerms, pairs: Floats, reads: Floats, new: Floats) -> Floats:
    attending = terms.pair * pairs
    return attending + terms.expand * (reads - new) if terms.expand else attending


def attention_memory(terms: AttentionTerms, reads: Floats, new: Floats) -> Floats:
    return terms.read * reads + terms.new * new


def attention_seconds(terms: AttentionTerms, pairs: Floats, reads: Floats, new: Floats) -> Floats:
    compute_s = attention_compute(terms, pairs, reads, new)
    return np.maximum(compute_s, attention_memory(terms, reads, new))

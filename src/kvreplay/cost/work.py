"""The pieces that a step's cost is made of."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

import numpy as np

from kvreplay.arrays import Floats
from kvreplay.cost.table import AttentionTerms


class Phase(NamedTuple):
    """FLOPs (each counted once) and HBM bytes of the whole replica, and its time."""

    flops: Floats
    bytes: Floats
    seconds: Floats


class Operator(NamedTuple):
    """One operator of one step, over all its layers and ranks."""

    name: str
    flops: float
    bytes: float
    seconds: float


class PrefillAttention(NamedTuple):
    """The layers of one kind, for each query-key pair, token of KV read, and new token."""

    flops: AttentionTerms
    bytes: AttentionTerms
    seconds: AttentionTerms


NO_ATTENTION = PrefillAttention(*[AttentionTerms(0.0, 0.0, 0.0)] * 3)


class Steps(Protocol):
    """A step's operators, as functions of the few numbers that describe the step."""

    names: tuple[str, str]  # of full and local attention
    window: int
    chunked: bool
    causal: bool
    steady_tokens: int  # from here on, bytes grow linearly with a step's tokens

    def own_tokens(self, tokens: Floats, busiest: Floats, decoding: bool) -> dict[str, Phase]:
        """What tokens pass through on their own data-parallel rank, which has at most `busiest`."""

    def pooled_tokens(self, tokens: Floats, decoding: bool) -> dict[str, Phase]:
        """What all ranks do for all of a step's tokens."""

    def sampled(self, sequences: Floats, each: int) -> dict[str, Phase]:
        """What sequences cost that have `each` tokens sampled."""

    def prefill_attention(self) -> tuple[PrefillAttention, PrefillAttention]:
        """Full and local."""

    def decode_attention(self, decodes: Floats, each: int) -> tuple[Phase, Phase]:
        """Full and local, for each token read, when `decodes` sequences run `each` queries."""

    def decode_extras(self, decodes: Floats, each: int) -> dict[str, Phase]:
        """What decoding costs besides, whatever the contexts."""


def total(parts: Iterable[Phase], like: Floats) -> Phase:
    sums = Phase(np.zeros_like(like), np.zeros_like(like), np.zeros_like(like))
    for part in parts:
        for running, amount in zip(sums, part, strict=True):
            running += amount
    return sums


def seconds_only(seconds: Floats) -> Phase:
    nothing = np.zeros_like(seconds)
    return Phase(nothing, nothing, seconds)


def keys_seen(length: Floats, window: int, chunked: bool) -> Floats:
    """The keys that the first `length` queries see in all. A window of 0 is no limit."""
    if not window:
        return length * (length + 1) / 2
    if chunked:
        whole: Floats = np.floor(length / window)
        rest = length - whole * window
        return whole * (window * (window + 1) / 2) + rest * (rest + 1) / 2
    ramp: Floats = np.minimum(length, window)
    return ramp * (ramp + 1) / 2 + (length - ramp) * window


def pairs_and_reads(
    new: Floats, cached: Floats, window: int = 0, chunked: bool = False
) -> tuple[Floats, Floats]:
    """A chunk's query-key pairs and the tokens of KV that it reads, as `table` defines them."""
    if not window:
        return new * (cached + (new + 1) / 2), cached + new
    pairs = keys_seen(cached + new, window, chunked) - keys_seen(cached, window, chunked)
    behind = cached % window if chunked else np.minimum(cached, window - 1)
    return pairs, behind + new

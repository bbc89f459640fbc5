"""The room that SGLang 1.0.1 keeps for tokens still to come: `PrefillAdder`'s budget."""

# Compiled by mypyc.
from typing import Final

from mypy_extensions import i64

from kvreplay.cache.extent import Extent
from kvreplay.serving.replica.kv_cache_manager import KVCacheManager
from kvreplay.serving.replica.sequence import Sequence

# The new-token ratio falls from 0.7 to 0.098 over 600 decode steps. It is counted in parts of
# WHOLE, so that skipped steps add up exactly.
WHOLE: Final = 6_000_000
FIRST_RATIO: Final = 4_200_000
LEAST_PERCENT: Final = 14  # of the first
DECAY_STEPS: Final = 600
DATA_PARALLEL_PERCENT: Final = 30  # of each of those ratios, on a rank of data-parallel attention
MOST_RESERVED_TOKENS: Final = 4096  # for one request
STEPS_AFTER_RETRACTION: Final = 20


class Reservation:
    """SGLang's pages are single tokens, so a margin of a page is one token in any block size."""

    def __init__(self, kv_cache: KVCacheManager, ranks: i64) -> None:
        self.kv_cache: Final = kv_cache
        self.first_ratio: i64 = FIRST_RATIO * (DATA_PARALLEL_PERCENT if ranks > 1 else 100) // 100
        self.least_ratio = self.first_ratio * LEAST_PERCENT // 100
        self.decay = (self.first_ratio - self.least_ratio) // DECAY_STEPS
        self.ratio = self.first_ratio
        footprint = kv_cache.footprint
        pool_tokens = int(footprint.capacity_blocks) * int(footprint.block_size)
        self.longest: i64 = min(int(footprint.max_context_tokens), pool_tokens - 2)

    def reset(self) -> None:
        self.ratio = self.first_ratio

    def decoded(self, steps: i64) -> None:
        self.ratio = max(self.least_ratio, self.ratio - self.decay * steps)

    def retracted(self, kept: list[Sequence]) -> None:
        generated: i64 = 0
        allowed: i64 = 1
        for sequence in kept:
            generated += sequence.num_generated_tokens() + STEPS_AFTER_RETRACTION
            allowed += self.max_new_tokens(sequence)
        self.ratio = min(WHOLE, WHOLE * generated // allowed)

    def max_new_tokens(self, sequence: Sequence) -> i64:
        """A trace does not say, so it is what the context and the pool leave, as by default."""
        if sequence.has_exact_length:
            return sequence.num_output_tokens
        return max(sequence.num_output_tokens, self.longest - sequence.num_prompt_tokens)

    def tokens_to_come(self, sequence: Sequence) -> i64:
        left = self.max_new_tokens(sequence) - sequence.num_generated_tokens()
        return min(left, MOST_RESERVED_TOKENS)

    def parts_for(self, admitted: list[Sequence]) -> i64:
        """The tokens kept for these, in parts of WHOLE. A prefill of this step has its all."""
        parts: i64 = 0
        for sequence in admitted:
            if sequence.is_scheduled_to_prefill():
                parts += WHOLE * (min(self.max_new_tokens(sequence), MOST_RESERVED_TOKENS) + 1)
            else:
                ratio = WHOLE if sequence.has_exact_length else self.ratio
                parts += ratio * self.tokens_to_come(sequence)
        return parts

    def shortfall(self, new: Sequence, admitted: list[Sequence], spare: i64) -> i64:
        """The tokens that it lacks to join them, where its prefill would leave `spare`."""
        if not new.has_exact_length:
            return self.parts_for(admitted) // WHOLE + self.tokens_to_come(new) + 2 - spare
        margins: i64 = 2
        for sequence in admitted:
            margins += 1 + sequence.tokens_to_prefill() if sequence.is_scheduled_to_prefill() else 0
        return self._peak_tokens(new, admitted, spare - margins) + margins - spare

    def steps_to_fall(self, tokens: i64, requests: i64) -> i64:
        """A shortfall among so many requests surely takes so many decode steps to fall so far."""
        return WHOLE * tokens // ((2 * WHOLE + self.decay * MOST_RESERVED_TOKENS) * requests)

    def _peak_tokens(self, new: Sequence, admitted: list[Sequence], enough: i64) -> i64:
        """The most that replies of known lengths will add, as those that end give up their KV."""
        everyone = [*admitted, new]
        at_once: i64 = 0
        for sequence in everyone:
            at_once += sequence.tokens_left() + 1
        if at_once <= enough:
            return at_once
        everyone.sort(key=_tokens_left, reverse=True)
        kept: dict[Extent, int] = {}
        freed = [self._last_to_hold(sequence, sequence is new, kept) for sequence in everyone]
        peak: i64 = 0
        gone: i64 = 0
        for place in range(len(everyone) - 1, -1, -1):
            peak = max(peak, (everyone[place].tokens_left() + 1) * (place + 1) - gone)
            gone += freed[place]
        return peak

    def _last_to_hold(self, sequence: Sequence, is_new: bool, kept: dict[Extent, int]) -> i64:
        """Its tokens, less the prefix that those who end later keep: each extent to some depth."""
        extent = sequence.tip
        depth = i64(0) if extent is None else extent.end
        if is_new:
            chain, depth = self.kv_cache.cached_prefix(sequence)
            extent = self.kv_cache.block_pool.locate(chain, depth)
        while extent is not None:
            end, shared = min(depth, extent.end), i64(kept.get(extent, 0))
            kept[extent] = max(end, shared)
            if shared > 0:
                return sequence.num_tokens - min(end, shared) * self.kv_cache.block_size
            extent = extent.parent
        return sequence.num_tokens


def _tokens_left(sequence: Sequence) -> int:
    return sequence.tokens_left()

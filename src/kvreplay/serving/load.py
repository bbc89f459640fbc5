"""The work that has been sent to each rank of a pool."""

# Compiled by mypyc.

from typing import Final

from librt.vecs import vec
from mypy_extensions import i64

from kvreplay.cache.extent import NONE, Directory
from kvreplay.cache.vectors import filled
from kvreplay.serving.replica.sequence import Sequence
from kvreplay.serving.routing.prefixes import SentPrefixes


class Load:
    """A request counts from the instant that it is routed, until it holds nothing there."""

    def __init__(self, directory: Directory, size: i64, block_size: i64) -> None:
        self.directory: Final = directory
        self.size = size
        self.block_size = block_size
        self.requests = filled(size, 0)
        self.prefill_tokens = filled(size, 0)  # that those have yet to compute
        self.blocks = filled(size, 0)  # of their prompts
        self._shared: SentPrefixes | None = None
        self._unshared_blocks = filled(size, 0)

    def track_sharing(self) -> None:
        """For `distinct_blocks`. Only a router that needs that pays for the bookkeeping."""
        if self._shared is None:
            self._shared = SentPrefixes(self.directory, self.size)

    def assigned(self, place: i64, sequence: Sequence) -> None:
        self._count(place, sequence, 1)

    def prefilled(self, place: i64, tokens: i64) -> None:
        self.prefill_tokens[place] -= tokens

    def released(self, place: i64, sequence: Sequence) -> None:
        self._count(place, sequence, -1)

    def distinct_blocks(self, sequence: Sequence | None, blocks: vec[i64]) -> None:
        """Fill `blocks` with each rank's prompt blocks, were the sequence there too.

        A block that several unfinished requests share counts once.
        """
        shared = self._shared
        assert shared is not None
        own: i64 = 0
        if sequence is None:
            shared.match(NONE, 0, blocks)
        else:
            shared.match(sequence.chain, sequence.cacheable, blocks)
            own = self._prompt_blocks(sequence)
        shareable, unshared = shared.blocks, self._unshared_blocks
        for place in range(self.size):
            blocks[place] = shareable[place] + unshared[place] + own - blocks[place]

    def _count(self, place: i64, sequence: Sequence, requests: i64) -> None:
        blocks, shared = self._prompt_blocks(sequence), self._shared
        self.requests[place] += requests
        self.prefill_tokens[place] += requests * sequence.num_queued_tokens
        self.blocks[place] += requests * blocks
        if shared is not None:
            shared.change(place, sequence.chain, sequence.cacheable, requests)
            self._unshared_blocks[place] += requests * (blocks - sequence.cacheable)

    def _prompt_blocks(self, sequence: Sequence) -> i64:
        return (sequence.num_prompt_tokens + self.block_size - 1) // self.block_size

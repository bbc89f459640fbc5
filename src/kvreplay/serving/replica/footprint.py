"""How much KV a sequence takes, and so which requests a cluster can never serve."""

# Compiled by mypyc.

import numpy as np
from librt.vecs import append, vec
from mypy_extensions import i64, u8

from kvreplay.arrays import Bools, Ints
from kvreplay.cache.build import share_of
from kvreplay.cache.checkpoints import Pages
from kvreplay.cache.extent import NONE
from kvreplay.serving.blocks import engine_block_size, spec_in_engine_blocks
from kvreplay.serving.columns import InputColumn
from kvreplay.serving.spec import ClusterSpec, ReplicaSpec


class Footprint:
    """Of a sequence on one kind of replica."""

    def __init__(
        self, spec: ReplicaSpec, block_size: i64, decodes: bool, pulls: bool = False
    ) -> None:
        self.block_size = block_size
        self.caches_prefixes: bool = spec.caches_prefixes
        self.pulls = pulls  # in a decode pool
        self.decodes = decodes  # False in a prefill pool
        self.capacity_blocks: i64 = spec.capacity_blocks
        self.max_context_tokens: i64 = spec.max_context_tokens
        self.max_prompt_tokens: i64 = spec.max_context_tokens
        if not spec.chunks_prefills:
            self.max_prompt_tokens = spec.max_batch_tokens
        self.recurrent_tokens: i64 = spec.state_tokens
        self.window_tokens: i64 = spec.window_tokens
        self.window: i64 = spec.table.window
        self.pages: Pages | None = None
        self.own_pool_pages: i64 = NONE
        if hybrid := spec.hybrid:
            self.pages = Pages(hybrid, spec.schedules_ahead)
            self.capacity_blocks = share_of(spec.capacity_blocks, hybrid.full_pool)
            if hybrid.own_pool:
                self.own_pool_pages = share_of(spec.capacity_blocks, hybrid.own_pool)

    def blocks(self, tokens: i64) -> i64:
        return (tokens + self.block_size - 1) // self.block_size

    def state_tokens(self, length: i64) -> i64:
        """What it holds besides its blocks, as the tokens that would take as much room."""
        if self.window == 0:  # as under --cost simple, whatever the model has
            return self.recurrent_tokens + self.window_tokens
        return self.recurrent_tokens + self.window_tokens * min(length, self.window) // self.window

    def fits(self, prompt: i64, output: i64) -> bool:
        """On a replica that runs nothing else. The last token needs no KV."""
        if prompt > self.max_prompt_tokens:
            return False
        tokens = prompt + max(0, output - 1) if self.decodes else prompt
        blocks, pages = self.blocks(tokens), self.pages
        if pages is None:
            blocks += self.blocks(self.state_tokens(prompt + output))
        elif self.own_pool_pages == NONE:
            blocks += pages.to_admit(0, tokens)
        elif pages.to_admit(0, tokens) > self.own_pool_pages:
            return False
        return prompt + output <= self.max_context_tokens and blocks <= self.capacity_blocks


class SizeLimit:
    """The one rule by which the simulator rejects a request, and by which a plan foresees that."""

    def __init__(self, spec: ClusterSpec, block_size: i64) -> None:
        self.is_split = len(spec.pools) > 1
        self.prefill = Footprint(spec.pools[0], block_size, not self.is_split)
        self.decode = Footprint(spec.pools[-1], block_size, True, self.is_split)

    def allows(self, prompt: i64, output: i64) -> bool:
        if self.is_split and output > 0 and not self.decode.fits(prompt, output):
            return False
        return self.prefill.fits(prompt, output)


def never_fits(spec: ClusterSpec, block_size: int, prompts: Ints, outputs: Ints) -> Bools:
    """The requests that this cluster rejects, however many replicas it has."""
    limit = SizeLimit(spec_in_engine_blocks(spec, block_size), engine_block_size(spec, block_size))
    prompt, output = InputColumn(prompts, is_in_order=True), InputColumn(outputs, is_in_order=True)
    rejected = vec[u8](capacity=prompt.size)
    for row in range(prompt.size):
        rejected = append(rejected, 0 if limit.allows(prompt.at(row), output.at(row)) else 1)
    return np.array(memoryview(rejected), dtype=np.bool_)

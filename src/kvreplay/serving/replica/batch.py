"""The work of one step, as running sums. `cost.table` defines them."""

# Compiled by mypyc.
from __future__ import annotations

from typing import Final

from mypy_extensions import i64

from kvreplay.cost.table import StepTable

ENDLESS: Final = 1 << 30  # steps


class Batch:
    def __init__(self, table: StepTable, lists_chunks: bool) -> None:
        self.window: i64 = table.window
        self.chunked: bool = table.chunked
        self.causal: bool = table.causal
        self.lists_chunks = lists_chunks
        self.chunks: list[tuple[int, int]] = []
        self.request: i64 = 0  # one of its requests, to name in an error
        self.decodes: i64 = 0
        self.context: i64 = 0
        self.longest: i64 = 0  # of those contexts
        self.local: i64 = 0
        self.growing: i64 = 0  # decodes whose local reads grow with each step
        self.new: i64 = 0
        self.prefills_done: i64 = 0
        self.pairs = 0.0
        self.reads: i64 = 0
        self.local_pairs = 0.0
        self.local_reads: i64 = 0
        self.encoder_s = 0.0  # for the pictures in its chunks
        self.linear_steps: i64 = ENDLESS  # until some decode fills its attention window
        self.excess_s = 0.0  # of a step with a prefill chunk, once it is timed; see `StepTable`
        self.parts: list[Batch] = [self]  # each rank's

    def clear(self) -> None:
        self.decodes = self.context = self.longest = self.local = self.growing = 0
        self.new = self.prefills_done = self.reads = self.local_reads = 0
        self.pairs = self.local_pairs = self.encoder_s = 0.0
        self.linear_steps = ENDLESS
        if self.lists_chunks:
            self.chunks = []

    def tokens(self) -> i64:
        return self.decodes + self.new

    def add_decode(self, context: i64) -> None:
        self.decodes += 1
        self.context += context
        self.longest = max(self.longest, context)
        if self.window > 0:
            seen = self._seen(context)
            self.local += seen
            if self.chunked or seen < self.window:
                self.growing += 1
                self.linear_steps = min(self.linear_steps, self.window - seen + 1)

    def skip(self, steps: i64) -> None:
        """Become the same decodes so many steps later, which is less than `linear_steps`."""
        self.context += self.decodes * steps
        if self.decodes > 0:
            self.longest += steps
        self.local += self.growing * steps
        if self.growing > 0:
            self.linear_steps -= steps

    def add_chunk(self, cached: i64, new: i64, prompt: i64) -> None:
        self.new += new
        self.prefills_done += 1 if cached + new == prompt else 0
        self.pairs += float(new * cached + _triangle(new) if self.causal else new * prompt)
        self.reads += cached + new
        if self.window > 0:
            self.local_pairs += float(self._seen_up_to(cached + new) - self._seen_up_to(cached))
            self.local_reads += self._seen(cached + 1) + new - 1
        if self.lists_chunks:
            self.chunks.append((cached, new))

    def add_up_parts(self) -> None:
        """For a replica's batch, where it has several ranks."""
        self.clear()
        for part in self.parts:
            if part.tokens() == 0:
                continue
            self.request = part.request
            self.decodes += part.decodes
            self.context += part.context
            self.longest = max(self.longest, part.longest)
            self.local += part.local
            self.growing += part.growing
            self.new += part.new
            self.prefills_done += part.prefills_done
            self.pairs += part.pairs
            self.reads += part.reads
            self.local_pairs += part.local_pairs
            self.local_reads += part.local_reads
            self.encoder_s = max(self.encoder_s, part.encoder_s)
            self.linear_steps = min(self.linear_steps, part.linear_steps)
            if self.lists_chunks:
                self.chunks += part.chunks

    def _seen(self, position: i64) -> i64:
        return (position - 1) % self.window + 1 if self.chunked else min(position, self.window)

    def _seen_up_to(self, position: i64) -> i64:
        window = self.window
        if self.chunked:
            return position // window * _triangle(window) + _triangle(position % window)
        inside = min(position, window)
        return _triangle(inside) + (position - inside) * window


def _triangle(n: i64) -> i64:
    return (n * (n + 1)) >> 1

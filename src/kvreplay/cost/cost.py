"""FLOPs, bytes and seconds: of whole requests, of one step, and as the simulator's table."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike, NDArray

from kvreplay.arrays import Bools, Floats, Ints, pieces
from kvreplay.cost.accuracy import Accuracy, accuracy_of
from kvreplay.cost.calibration import load_profile
from kvreplay.cost.decoding import Decoding
from kvreplay.cost.deployment import Deployment
from kvreplay.cost.kv import Reach
from kvreplay.cost.operators import OperatorSteps
from kvreplay.cost.options import COST_KINDS
from kvreplay.cost.profile import Profile
from kvreplay.cost.simple import SimpleSteps
from kvreplay.cost.step_table import step_table
from kvreplay.cost.table import StepTable
from kvreplay.cost.timing import KernelTimes, eager_launch_s, launch_s
from kvreplay.cost.work import (
    Operator,
    Parts,
    Phase,
    PrefillAttention,
    Steps,
    attention_compute,
    attention_memory,
    attention_seconds,
    keys_seen,
    pairs_and_reads,
    scaled,
    seconds_only,
    total,
    total_of,
)
from kvreplay.errors import UsageError


class Cost:
    """One replica's cost model.

    `kind` is calibrated, roofline, simple, or a profile file; `profile` replaces the one it names.
    """

    def __init__(
        self, deployment: Deployment, kind: str = "calibrated", profile: Profile | None = None
    ) -> None:
        self.deployment = deployment
        sharding, gpu, options = deployment.sharding, deployment.gpu, deployment.options
        if profile is None and (named := load_profile(gpu, kind)):
            profile = named.run_by(deployment.engine)
        self.profile = profile
        self._kind = kind.lower() if kind.lower() in COST_KINDS else ""
        timing = KernelTimes(
            gpu, profile, deployment.gpu_link_bytes_per_s, deployment.engine.graph_sizes
        )
        self._engine = timing.engine
        if each := deployment.engine.graph_tokens_per_seq:
            most = each * deployment.rank_seqs * (options.draft_tokens + 1)
            self._engine = replace(self._engine, graph_tokens=min(self._engine.graph_tokens, most))
        self._steps: Steps = SimpleSteps(sharding, gpu)
        self._ranks, draft = 1, None
        if self._kind != "simple":
            self._steps = OperatorSteps(sharding, timing, overlaps=not options.no_ep_overlap)
            self._ranks = sharding.attention_ranks
            if sharding.drafts:
                of_draft = dataclasses.replace(sharding, model=sharding.draft_model, drafts=False)
                draft = OperatorSteps(of_draft, timing, overlaps=False)
        speculation = options.draft_tokens, options.acceptance_rate
        self._decoding = Decoding(self._steps, self._ranks, timing.padded, draft, *speculation)
        self.tokens_per_step = self._decoding.tokens_per_step

    @cached_property
    def accuracy(self) -> Accuracy:
        return accuracy_of(self.deployment, self._kind, self.profile)

    def is_compute_bound(self, bf16_flops: Floats, moved: Floats) -> Bools:
        """Whether the operators, each at its own peak, take longer than moving the bytes."""
        return bf16_flops > self.deployment.gpu.ridge("bf16") * moved

    @property
    def attention_ridge(self) -> float:
        """The ridge for the number type of the prefill attention with the most FLOPs a pair."""
        kind = max(self._steps.attention, key=lambda each: each.flops.pair)
        return self.deployment.gpu.ridge("bf16") * (kind.flops.pair / kind.bf16_flops.pair)

    def prefill(self, context: ArrayLike, cached: ArrayLike) -> Phase:
        """Each prompt run alone: FLOPs and bytes as one pass, seconds summed over its chunks."""
        return _in_pieces(self._prefill, context, cached)

    def prefill_is_memory_bound(self, context: Ints, cached: Ints) -> Bools:
        """For each prompt, run alone. This is quicker than `prefill`, and takes less memory."""
        one_pass = partial(self._one_pass, kind_of_flops="bf16_flops")
        return ~self._each_is_compute_bound(one_pass, context, cached)

    def decode(self, prompt: ArrayLike, output: ArrayLike) -> Phase:
        """Each request's output - 1 decode steps, run alone."""
        return _in_pieces(self._decode, prompt, output)

    def decode_is_compute_bound(self, prompt: Ints, output: Ints) -> Bools:
        """For each request's decode steps, run alone."""

        def work(prompt: Floats, output: Floats) -> tuple[Floats, Floats]:
            phase = self._decode(prompt, output)
            return phase.bf16_flops, phase.bytes

        return self._each_is_compute_bound(work, prompt, output)

    def operators(self, new: int, cached: int, batch: int = 1) -> list[Operator]:
        """One step of `batch` like sequences. With one new token each, it is a decode step.

        Under speculative decoding, a decode step is its share for one token.
        """
        if new < 1 or cached < 0 or batch < 1:
            raise UsageError(
                "a step needs at least 1 new token, 0 cached tokens and 1 sequence; "
                f"got {new}, {cached} and {batch}"
            )
        step = self.decode_step if new == 1 else self.prefill_step
        sums: dict[str, Floats] = {}
        for name, part in step(*(np.array([float(n)]) for n in (new, cached, batch))):
            sums[name] = sums.get(name, 0) + np.concatenate(part)
        return [Operator(name, *sum.tolist()) for name, sum in sums.items() if sum.any()]

    def memory_bound_below(self, context: int) -> int:
        """The fewest new tokens from which a prefill of this context is always compute-bound.

        That is 1 if it is never memory-bound, and context + 1 if it is so even with nothing cached.
        """
        low, high = 0, max(1, context) + 1  # memory-bound at low, and not from high on
        while high - low > 1:
            new = np.geomspace(low + 1, high - 1, 256).round()
            work = self._one_pass(np.full_like(new, context), context - new, "bf16_flops")
            bound = new[~self.is_compute_bound(*work)]
            low = int(bound[-1]) if bound.size else low
            high = int(new[new > low].min(initial=high))
        return high

    def table(self) -> StepTable:
        return self._table

    @cached_property
    def _table(self) -> StepTable:
        return step_table(self.deployment, self._steps, self._decoding, self._engine)

    def decode_step(self, new: Floats, cached: Floats, batch: Floats) -> Parts:
        """The operators of many decode steps at once; see `operators`."""
        decoding = self._decoding
        parts = [
            (name, scaled(read, batch * pairs_and_reads(new, cached, reach)[1]))
            for name, reach, read in decoding.reads(batch)
        ]
        parts.append(("attention", seconds_only(decoding.longest_s(batch) * (cached + new))))
        parts += decoding.own(batch) + decoding.pooled(batch)
        return _at_least(parts, decoding.overlapped_s(batch), "all-to-all")

    def prefill_step(self, new: Floats, cached: Floats, batch: Floats) -> Parts:
        steps, parts, busiest = self._steps, [], np.ceil(batch / self._ranks)
        for kind, pairs, reads in self._counts(new, cached, cached + new):
            attention = Phase(
                attention_compute(kind.flops, pairs, reads, new) * batch,
                attention_memory(kind.bytes, reads, new) * batch,
                attention_seconds(kind.seconds, pairs, reads, new) * busiest,
                attention_compute(kind.bf16_flops, pairs, reads, new) * batch,
            )
            parts.append((kind.name, attention))
        parts += self._prefill_tokens(new * batch, new * busiest) + steps.sampled(batch, 1)
        parts = _at_least(parts, steps.overlapped_s(new * busiest, decoding=False), "all-to-all")
        return _at_least(parts, self._launch_s(new * busiest), "kernel launches")

    def _prefill_tokens(self, tokens: Floats, busiest: Floats) -> Parts:
        own = self._steps.own_tokens(tokens, busiest, decoding=False)
        return own + self._steps.pooled_tokens(tokens, decoding=False)

    def _counts(
        self, new: Floats, cached: Floats, prompt: Floats
    ) -> Iterator[tuple[PrefillAttention, Floats, Floats]]:
        """Each kind of attention that the model has, with a chunk's pairs and reads."""
        for kind in self._steps.attention:
            pairs, reads = pairs_and_reads(new, cached, kind.reach)
            yield kind, pairs if self._steps.causal else new * prompt, reads

    def _each_is_compute_bound(
        self, work: Callable[[Floats, Floats], tuple[Floats, Floats]], a: Ints, b: Ints
    ) -> Bools:
        is_bound = np.empty(len(a), dtype=np.bool_)
        for piece, first, second in _pieces(a, b):
            is_bound[piece] = self.is_compute_bound(*work(first, second))
        return is_bound

    @cached_property
    def _pass_terms(self) -> tuple[Phase, Phase]:
        """A pass's cost without attention, indexed by new tokens; and the cost of sampling."""
        one, tokens = np.ones(1), np.arange(0.0, self._steps.steady_tokens + 2)
        head = total_of(self._steps.sampled(one, 1), one)
        return total_of(self._prefill_tokens(tokens, tokens), tokens), head

    def _one_pass(
        self, context: Floats, cached: Floats, kind_of_flops: str
    ) -> tuple[Floats, Floats]:
        """An unchunked prefill's `flops` or `bf16_flops`, and its bytes."""
        new = np.maximum(context - cached, 1)
        # The simple form reads a fully cached prompt and then one token more.
        cached = np.maximum(context - new, 0) if self._steps.causal else np.minimum(cached, context)
        by_tokens, head = self._pass_terms
        flops = new * getattr(by_tokens, kind_of_flops)[1] + getattr(head, kind_of_flops)
        listed_bytes = by_tokens.bytes + head.bytes
        listed = np.minimum(new, len(listed_bytes) - 1)
        token_bytes = listed_bytes[-1] - listed_bytes[-2]
        moved = listed_bytes[listed.astype(np.intp)] + (new - listed) * token_bytes
        for kind, pairs, reads in self._counts(new, cached, context):
            flops += attention_compute(getattr(kind, kind_of_flops), pairs, reads, new)
            moved += attention_memory(kind.bytes, reads, new)
        return flops, moved

    def _prefill(self, context: Floats, cached: Floats) -> Phase:
        is_pipeline = self.deployment.sharding.pp > 1
        seconds = (self._pipelined_s if is_pipeline else self._chunked_s)(context, cached)
        bf16_flops, _ = self._one_pass(context, cached, "bf16_flops")
        return Phase(*self._one_pass(context, cached, "flops"), seconds, bf16_flops)

    def _pipelined_s(self, context: Floats, cached: Floats) -> Floats:
        """Each chunk follows the one before through the stages."""
        table, budget = self._table, self.deployment.rank_batch_tokens
        left, stages = np.maximum(context - cached, 1), len(table.stage_shares)
        free_s = np.zeros((stages, len(context)))
        # When each of the steps that may be in flight ends, the oldest first.
        ends_s = [np.zeros_like(left)] * (stages + table.schedules_ahead)
        while (rows := np.flatnonzero(left > 0)).size:
            chunk = np.maximum(table.least_chunk_tokens, np.ceil(left[rows] / stages))
            new = np.minimum(left[rows], np.minimum(chunk, budget))
            behind = np.maximum(context - left, 0)[rows]
            head_s = table.time.sampled[1] * (new == left[rows])
            step_s = self._chunk_seconds(new, behind, context[rows], head_s)
            time_s = ends_s[0][rows]
            for stage, share in enumerate(table.stage_shares):
                start_s = np.maximum(time_s, free_s[stage, rows])
                time_s = free_s[stage, rows] = start_s + share * step_s
            left[rows] -= new
            ends_s = [*ends_s[1:], free_s[-1].copy()]
        seconds: Floats = free_s[-1]
        return seconds

    def _chunked_s(self, context: Floats, cached: Floats) -> Floats:
        budget = self.deployment.rank_batch_tokens
        new = np.maximum(context - cached, 1)
        start = np.maximum(context - new, 0)
        whole = np.floor((new - 1) / budget)
        last, head_s = new - whole * budget, self._table.time.sampled[1]
        seconds = self._chunk_seconds(last, start + whole * budget, context, head_s)
        # The full chunks of all requests, numbered in a row.
        ends = np.cumsum(whole)
        for piece in pieces(int(ends[-1])):
            chunk = np.arange(piece.start, min(piece.stop, ends[-1]), dtype=np.float64)
            owner = np.searchsorted(ends, chunk, side="right")
            behind = (start + (whole - ends) * budget)[owner] + chunk * budget
            chunk_s = self._chunk_seconds(np.full_like(chunk, budget), behind, context[owner], 0.0)
            seconds += np.bincount(owner, chunk_s, len(seconds))
        return seconds

    def _chunk_seconds(
        self, new: Floats, cached: Floats, prompt: Floats, head_s: Floats | float
    ) -> Floats:
        """Each prefill chunk's time, from the table that the simulator reads."""
        table, index = self._table, new.astype(np.intp)
        pairs, reads = pairs_and_reads(new, cached, Reach())
        pairs = pairs if table.causal else new * prompt
        seconds: Floats = table.time.tokens[index] + head_s
        seconds += attention_seconds(table.time.full, pairs, reads, new)
        if table.window:
            counts = pairs_and_reads(new, cached, Reach(table.window, table.chunked))
            seconds += attention_seconds(table.time.local, *counts, new)
        if pooled := table.data_parallel:
            seconds = np.maximum(seconds + pooled.tokens[index], pooled.least_prefill[index])
        return np.maximum(seconds, self._launch_s(new))

    def _launch_s(self, tokens: Floats) -> Floats:
        """Outside a CUDA graph, a step takes at least as long as launching its kernels."""
        model, engine = self.deployment.model, self._engine
        in_graph_s = eager_launch_s(model, engine)
        return np.where(tokens > engine.graph_tokens, launch_s(model, engine), in_graph_s)

    @cached_property
    def _lone_decode(self) -> tuple[Phase, list[tuple[str, Reach, Phase]]]:
        one, decoding = np.ones(1), self._decoding
        reads = [*decoding.reads(one), ("", Reach(), seconds_only(decoding.longest_s(one)))]
        return total_of(decoding.own(one) + decoding.pooled(one), one), reads

    def _decode(self, prompt: Floats, output: Floats) -> Phase:
        steps, (fixed, reads) = np.maximum(output - 1, 0), self._lone_decode
        parts = [scaled(fixed, steps)]
        for _, reach, read in reads:
            if reach == Reach():
                entries = steps * (prompt + (steps + 1) / 2)
            else:
                entries = keys_seen(prompt + steps, reach) - keys_seen(prompt, reach)
            parts.append(scaled(read, entries))
        return total(parts, steps)


def _at_least(parts: Parts, least_s: Floats, name: str) -> Parts:
    """The parts, plus a wait called `name` that brings their total up to `least_s`."""
    wait_s = np.maximum(0, least_s - total_of(parts, least_s).seconds)
    return [*parts, (name, seconds_only(wait_s))]


def _pieces(a: NDArray[Any], b: NDArray[Any]) -> Iterator[tuple[slice, Floats, Floats]]:
    for piece in pieces(len(a)):
        yield piece, a[piece].astype(np.float64), b[piece].astype(np.float64)


def _in_pieces(cost: Callable[[Floats, Floats], Phase], a: ArrayLike, b: ArrayLike) -> Phase:
    first, second = np.broadcast_arrays(a, b)
    shape, first, second = first.shape, first.reshape(-1), second.reshape(-1)
    result = np.empty((len(Phase._fields), first.size))
    for piece, *lengths in _pieces(first, second):
        for row, values in zip(result, cost(*lengths), strict=True):
            row[piece] = values
    return Phase(*(row.reshape(shape) for row in result))

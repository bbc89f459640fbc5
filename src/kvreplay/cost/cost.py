"""FLOPs, bytes and seconds: of whole requests, of one step, and as the simulator's table."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from kvreplay.arrays import Bools, Floats, Ints
from kvreplay.cost.accuracy import Accuracy, accuracy_of
from kvreplay.cost.calibration import load_profile
from kvreplay.cost.deployment import Deployment
from kvreplay.cost.operators import OperatorSteps
from kvreplay.cost.options import COST_KINDS
from kvreplay.cost.profile import Overheads, Profile
from kvreplay.cost.simple import SimpleSteps
from kvreplay.cost.table import AttentionTerms, DataParallel, DecodeTerms, StepTable, StepTerms
from kvreplay.cost.work import (
    Operator,
    Phase,
    PrefillAttention,
    Steps,
    keys_seen,
    pairs_and_reads,
    seconds_only,
    total,
)
from kvreplay.errors import UsageError

__all__ = ["Cost", "Operator", "Phase"]

_PIECE = 16384  # requests at a time, so that temporaries stay in the CPU's cache

# Of a step of decodes: its fixed part, and that of each full and each local read.
_DecodePhases: TypeAlias = tuple[Phase, Phase, Phase]


class _Columns(NamedTuple):
    """What `StepTerms` holds, for every quantity at once and from a count of 1."""

    decode: _DecodePhases
    tokens: Phase
    sampled: Phase
    beside_prefill: _DecodePhases

    def terms(
        self, quantity: Callable[[Phase], Floats], attention: list[AttentionTerms]
    ) -> StepTerms:
        def column(phase: Phase) -> Floats:
            return _from_zero(quantity(phase))

        return StepTerms(
            DecodeTerms(*map(column, self.decode)),
            column(self.tokens),
            column(self.sampled),
            DecodeTerms(*map(column, self.beside_prefill)),
            *attention,
        )


class Cost:
    """One replica's cost model.

    `kind` is calibrated, roofline, simple, or a profile file; `profile` replaces the one it names.
    """

    def __init__(
        self, deployment: Deployment, kind: str = "calibrated", profile: Profile | None = None
    ) -> None:
        self.deployment = deployment
        sharding, gpu = deployment.sharding, deployment.gpu
        if profile is None and (named := load_profile(gpu, kind)):
            profile = deployment.engine.adapt(named)
        self.profile = profile
        self._kind = kind.lower() if kind.lower() in COST_KINDS else ""
        simple = self._kind == "simple"
        self._steps: Steps = (
            SimpleSteps(sharding, gpu) if simple else OperatorSteps(sharding, gpu, self.profile)
        )
        self._ranks = 1 if simple else sharding.attention_ranks
        self._engine = self.profile.engine if self.profile else Overheads()
        self._floor_s = deployment.model.layers * self._engine.launch_layer_s
        self._floor_s += deployment.model.moe_layers * self._engine.launch_moe_layer_s
        self._attention = self._steps.prefill_attention()
        drafted, accepted = deployment.options.draft_tokens, deployment.options.acceptance_rate
        self._verified = drafted + 1
        self.tokens_per_step = sum(accepted**position for position in range(drafted + 1))

    @cached_property
    def accuracy(self) -> Accuracy:
        return accuracy_of(self.deployment, self._kind, self.profile)

    def prefill(self, context: ArrayLike, cached: ArrayLike) -> Phase:
        """Each prompt run alone: FLOPs and bytes as one pass, seconds summed over its chunks."""
        return _in_pieces(self._prefill, context, cached)

    def prefill_is_memory_bound(self, context: Ints, cached: Ints) -> Bools:
        """Of each prompt run alone. This is quicker than `prefill`, and takes less memory."""
        is_bound = np.empty(len(context), dtype=np.bool_)
        for start in range(0, len(context), _PIECE):
            piece = slice(start, start + _PIECE)
            flops, moved = self._one_pass(
                *(each[piece].astype(np.float64) for each in (context, cached))
            )
            is_bound[piece] = flops <= self.deployment.ridge * moved
        return is_bound

    def decode(self, prompt: ArrayLike, output: ArrayLike) -> Phase:
        """Each request's output - 1 decode steps, run alone."""
        return _in_pieces(self._decode, prompt, output)

    def operators(self, new: int, cached: int, batch: int = 1) -> list[Operator]:
        """One step of `batch` like sequences. With one new token each, it is a decode step.

        Under speculative decoding, a decode step is the verify step's share for one token.
        """
        if new < 1 or cached < 0 or batch < 1:
            raise UsageError(
                "a step needs at least 1 new token, 0 cached tokens and 1 sequence; "
                f"got {new}, {cached} and {batch}"
            )
        step = self._decode_step if new == 1 else self._prefill_step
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
            flops, moved = self._one_pass(np.full_like(new, context), context - new)
            bound = new[flops <= self.deployment.ridge * moved]
            low = int(bound[-1]) if bound.size else low
            high = int(new[new > low].min(initial=high))
        return high

    def table(self) -> StepTable:
        return self._table

    @cached_property
    def _table(self) -> StepTable:
        deployment, steps, engine = self.deployment, self._steps, self._engine
        flops_per_s = deployment.gpus * deployment.gpu.peak_flops_per_s(deployment.dtype)
        bytes_per_s = deployment.gpus * deployment.gpu.memory_bytes_per_s
        ranks = deployment.sharding.attention_ranks
        # While one rank prefills, another may decode more sequences than a chunk has tokens.
        rank_tokens = max(deployment.rank_batch_tokens, deployment.rank_seqs if ranks > 1 else 0)
        tokens = np.arange(1.0, ranks * rank_tokens + 1)
        decodes = np.arange(1.0, ranks * deployment.rank_seqs + 1)
        whole = self._columns(tokens, decodes, self._decode_terms(decodes))
        pooled = total(steps.pooled_tokens(tokens, decoding=False).values(), tokens)
        whole = whole._replace(tokens=total([whole.tokens, pooled], tokens))
        timed, data_parallel = whole, None
        if self._ranks > 1:
            timed = self._rank_columns(tokens[:rank_tokens], decodes[ranks - 1 :: ranks])
            experts = total((part for _, part in self._decode_pooled(decodes)), decodes)
            decode_s = experts.seconds / self.tokens_per_step
            data_parallel = DataParallel(ranks, _from_zero(pooled.seconds), _from_zero(decode_s))

        def attention_excess(kind: PrefillAttention) -> AttentionTerms:
            pairs = zip(kind.flops, kind.bytes, strict=True)
            return AttentionTerms(*(f / flops_per_s - b / bytes_per_s for f, b in pairs))

        lone_step_s = float(whole.decode[0].seconds[0])
        return StepTable(
            time=timed.terms(lambda p: p.seconds, [kind.seconds for kind in self._attention]),
            excess=whole.terms(
                lambda p: p.flops / flops_per_s - p.bytes / bytes_per_s,
                [attention_excess(kind) for kind in self._attention],
            ),
            window=steps.window,
            chunked=steps.chunked,
            prefill_floor_s=self._floor_s,
            front_end_s=engine.front_end_s + engine.pipeline_steps * lone_step_s,
            front_end_token_s=engine.front_end_token_s,
            hand_over_s=engine.hand_over_s,
            graph_tokens=engine.graph_tokens,
            causal=steps.causal,
            data_parallel=data_parallel,
        )

    def _columns(self, tokens: Floats, decodes: Floats, decode: _DecodePhases) -> _Columns:
        """`tokens` is left without the pooled part."""
        steps = self._steps
        extras = total(steps.decode_extras(decodes, 1).values(), decodes)
        return _Columns(
            decode=decode,
            tokens=total(steps.own_tokens(tokens, tokens, decoding=False).values(), tokens),
            sampled=total(steps.sampled(decodes, 1).values(), decodes),
            beside_prefill=(extras, *steps.decode_attention(decodes, 1)),
        )

    def _rank_columns(self, tokens: Floats, even_decodes: Floats) -> _Columns:
        """One rank's seconds: those of a step in which all ranks have as much, less the pooled."""

        def of_one_rank(phases: _DecodePhases) -> _DecodePhases:
            fixed, full, local = phases
            return fixed, _scaled(full, self._ranks), _scaled(local, self._ranks)

        decode = of_one_rank(self._decode_terms(even_decodes, with_pooled=False))
        columns = self._columns(tokens, even_decodes, decode)
        return columns._replace(beside_prefill=of_one_rank(columns.beside_prefill))

    def _decode_terms(self, decodes: Floats, with_pooled: bool = True) -> _DecodePhases:
        fixed = total((part for _, part in self._decode_fixed(decodes, with_pooled)), decodes)
        full, local = self._steps.decode_attention(decodes, self._verified)
        share = 1 / self.tokens_per_step
        return _scaled(fixed, share), _scaled(full, share), _scaled(local, share)

    def _decode_fixed(
        self, decodes: Floats, with_pooled: bool = True
    ) -> Iterator[tuple[str, Phase]]:
        tokens, busiest = decodes * self._verified, np.ceil(decodes / self._ranks) * self._verified
        yield from self._steps.own_tokens(tokens, busiest, decoding=True).items()
        if with_pooled:
            yield from self._decode_pooled(decodes)
        yield from self._steps.decode_extras(decodes, self._verified).items()
        yield from self._steps.sampled(decodes, self._verified).items()

    def _decode_pooled(self, decodes: Floats) -> Iterator[tuple[str, Phase]]:
        yield from self._steps.pooled_tokens(decodes * self._verified, decoding=True).items()

    def _decode_step(self, new: Floats, cached: Floats, batch: Floats) -> list[tuple[str, Phase]]:
        steps = self._steps
        local_reads = pairs_and_reads(new, cached, steps.window, steps.chunked)[1]
        full, local = steps.decode_attention(batch, self._verified)
        parts = [
            (steps.names[0], _scaled(full, batch * (cached + 1))),
            (steps.names[1], _scaled(local, batch * local_reads)),
            *self._decode_fixed(batch),
        ]
        return [(name, _scaled(part, 1 / self.tokens_per_step)) for name, part in parts]

    def _prefill_step(self, new: Floats, cached: Floats, batch: Floats) -> list[tuple[str, Phase]]:
        parts, busiest = [], np.ceil(batch / self._ranks)
        counts = self._counts(new, cached, cached + new)
        for name, (kind, pairs, reads) in zip(self._steps.names, counts, strict=False):
            flops, moved = (_added(terms, pairs, reads, new) for terms in (kind.flops, kind.bytes))
            seconds = _greater(kind.seconds, pairs, reads, new)
            parts.append((name, Phase(flops * batch, moved * batch, seconds * busiest)))
        parts += self._prefill_tokens(new * batch, new * busiest)
        parts += self._steps.sampled(batch, 1).items()
        busy_s = total((part for _, part in parts), new).seconds
        return [
            *parts,
            ("kernel launches", seconds_only(self._launched(busy_s, new * busiest) - busy_s)),
        ]

    def _prefill_tokens(self, tokens: Floats, busiest: Floats) -> list[tuple[str, Phase]]:
        own = self._steps.own_tokens(tokens, busiest, decoding=False)
        return [*own.items(), *self._steps.pooled_tokens(tokens, decoding=False).items()]

    def _counts(
        self, new: Floats, cached: Floats, prompt: Floats
    ) -> list[tuple[PrefillAttention, Floats, Floats]]:
        """Each kind of attention that the model has, with a chunk's pairs and reads."""
        steps, (full, local) = self._steps, self._attention
        pairs, reads = pairs_and_reads(new, cached)
        counts = [(full, pairs if steps.causal else new * prompt, reads)]
        if steps.window:
            counts.append((local, *pairs_and_reads(new, cached, steps.window, steps.chunked)))
        return counts

    @cached_property
    def _pass_terms(self) -> tuple[float, Floats, float]:
        """But for attention: FLOPs a new token, bytes by new tokens, and bytes a token beyond."""
        one = np.ones(1)
        tokens = np.arange(0.0, self._steps.steady_tokens + 2)
        each = total((part for _, part in self._prefill_tokens(tokens, tokens)), tokens)
        moved = each.bytes + total(self._steps.sampled(one, 1).values(), one).bytes
        return each.flops[1], moved, moved[-1] - moved[-2]

    @cached_property
    def _head_flops(self) -> float:
        return float(total(self._steps.sampled(np.ones(1), 1).values(), np.ones(1)).flops[0])

    def _one_pass(self, context: Floats, cached: Floats) -> tuple[Floats, Floats]:
        new = np.maximum(context - cached, 1)
        # The simple form reads a fully cached prompt and then one token more.
        cached = np.maximum(context - new, 0) if self._steps.causal else np.minimum(cached, context)
        token_flops, listed_bytes, token_bytes = self._pass_terms
        listed = np.minimum(new, len(listed_bytes) - 1)
        flops = new * token_flops + self._head_flops
        moved = listed_bytes[listed.astype(np.intp)] + (new - listed) * token_bytes
        for kind, pairs, reads in self._counts(new, cached, context):
            flops += _added(kind.flops, pairs, reads, new)
            moved += _added(kind.bytes, pairs, reads, new)
        return flops, moved

    def _prefill(self, context: Floats, cached: Floats) -> Phase:
        budget = self.deployment.rank_batch_tokens
        new = np.maximum(context - cached, 1)
        start = np.maximum(context - new, 0)
        whole = np.floor((new - 1) / budget)
        last, head_s = new - whole * budget, self._table.time.sampled[1]
        seconds = self._chunk_seconds(last, start + whole * budget, context, head_s)
        # The full chunks of all requests, numbered in a row.
        ends = np.cumsum(whole)
        for first in range(0, int(ends[-1]), _PIECE):
            chunk = np.arange(first, min(first + _PIECE, ends[-1]), dtype=np.float64)
            owner = np.searchsorted(ends, chunk, side="right")
            behind = (start + (whole - ends) * budget)[owner] + chunk * budget
            chunk_s = self._chunk_seconds(np.full_like(chunk, budget), behind, context[owner], 0.0)
            seconds += np.bincount(owner, chunk_s, len(seconds))
        return Phase(*self._one_pass(context, cached), seconds)

    def _chunk_seconds(self, new: Floats, cached: Floats, prompt: Floats, head_s: float) -> Floats:
        table, index = self._table, new.astype(np.intp)
        seconds: Floats = table.time.tokens[index] + head_s
        if table.data_parallel:
            seconds += table.data_parallel.tokens[index]
        for kind, pairs, reads in self._counts(new, cached, prompt):
            seconds += _greater(kind.seconds, pairs, reads, new)
        return self._launched(seconds, new)

    def _launched(self, seconds: Floats, tokens: Floats) -> Floats:
        """Outside a CUDA graph, a step takes at least as long as launching its kernels."""
        least_s: Floats = np.where(tokens > self._engine.graph_tokens, self._floor_s, 0.0)
        return np.maximum(seconds, least_s)

    @cached_property
    def _lone_decode(self) -> _DecodePhases:
        return self._decode_terms(np.ones(1))

    def _decode(self, prompt: Floats, output: Floats) -> Phase:
        steps = np.maximum(output - 1, 0)
        contexts = steps * (prompt + (steps + 1) / 2)
        fixed, full, local = self._lone_decode
        phase = Phase(*(steps * a + contexts * b for a, b in zip(fixed, full, strict=True)))
        if window := self._steps.window:
            chunked = self._steps.chunked
            reads = keys_seen(prompt + steps, window, chunked) - keys_seen(prompt, window, chunked)
            phase = Phase(*(a + reads * b for a, b in zip(phase, local, strict=True)))
        return phase


def _added(terms: AttentionTerms, pairs: Floats, reads: Floats, new: Floats) -> Floats:
    return _compute(terms, pairs, reads, new) + terms.read * reads + terms.new * new


def _greater(terms: AttentionTerms, pairs: Floats, reads: Floats, new: Floats) -> Floats:
    return np.maximum(_compute(terms, pairs, reads, new), terms.read * reads + terms.new * new)


def _compute(terms: AttentionTerms, pairs: Floats, reads: Floats, new: Floats) -> Floats:
    attending = terms.pair * pairs
    return attending + terms.expand * (reads - new) if terms.expand else attending


def _from_zero(values: Floats) -> Floats:
    return np.concatenate(([0.0], values))


def _scaled(phase: Phase, factor: Floats | float) -> Phase:
    return Phase(phase.flops * factor, phase.bytes * factor, phase.seconds * factor)


def _in_pieces(cost: Callable[[Floats, Floats], Phase], a: ArrayLike, b: ArrayLike) -> Phase:
    first, second = np.broadcast_arrays(a, b)
    shape, first, second = first.shape, first.reshape(-1), second.reshape(-1)
    result = np.empty((3, first.size))
    for start in range(0, first.size, _PIECE):
        piece = slice(start, start + _PIECE)
        found = cost(first[piece].astype(np.float64), second[piece].astype(np.float64))
        for row, values in zip(result, found, strict=True):
            row[piece] = values
    return Phase(*(row.reshape(shape) for row in result))

"""A step's costs as columns by its count of tokens or sequences, and from those a `StepTable`."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from kvreplay.arrays import Floats
from kvreplay.cost.decoding import Decoding
from kvreplay.cost.deployment import Deployment
from kvreplay.cost.kv import Reach
from kvreplay.cost.profile import Overheads
from kvreplay.cost.table import AttentionTerms, DataParallel, DecodeTerms, StepTable, StepTerms
from kvreplay.cost.timing import eager_launch_s, launch_s
from kvreplay.cost.work import Parts, Phase, Steps, scaled, seconds_only, total, total_of

Quantity = Callable[[Phase], Floats]


class _Decodes(NamedTuple):
    """`DecodeTerms`, for every quantity at once."""

    fixed: Phase
    full: Phase
    local: Phase
    longest: Phase


class _Columns(NamedTuple):
    """`StepTerms` but for attention, for every quantity at once and from a count of 1."""

    decode: _Decodes
    tokens: Phase
    sampled: Phase
    beside_prefill: _Decodes


def step_table(
    deployment: Deployment, steps: Steps, decoding: Decoding, engine: Overheads
) -> StepTable:
    maker, ranks = _TableMaker(steps, decoding), deployment.sharding.attention_ranks
    # While one rank prefills, another may decode more sequences than a chunk has tokens.
    rank_tokens = max(deployment.rank_batch_tokens, deployment.rank_seqs if ranks > 1 else 0)
    tokens = np.arange(1.0, ranks * rank_tokens + 1)
    decodes = np.arange(1.0, ranks * deployment.rank_seqs + 1)
    pooled = total_of(steps.pooled_tokens(tokens, decoding=False), tokens)
    whole = maker.columns(tokens, decodes, with_pooled=True)
    timed = whole = whole._replace(tokens=total([whole.tokens, pooled], tokens))
    data_parallel = None
    if decoding.ranks > 1:
        even = decodes[ranks - 1 :: ranks]
        timed = maker.columns(tokens[:rank_tokens], even, with_pooled=False)
        data_parallel = DataParallel(
            ranks,
            tokens=_from_zero(pooled.seconds),
            decodes=_from_zero(total_of(decoding.pooled(decodes), decodes).seconds),
            least_prefill=_from_zero(steps.overlapped_s(tokens[:rank_tokens], decoding=False)),
            least_decode=_from_zero(decoding.overlapped_s(even)),
        )

    gpu, model = deployment.gpu, deployment.model
    flops_per_s = deployment.gpus * gpu.bf16_flops_per_s
    bytes_per_s = deployment.gpus * gpu.memory_bytes_per_s
    lone_step_s = float(whole.decode.fixed.seconds[0])
    return StepTable(
        time=maker.terms(timed, lambda phase: phase.seconds),
        excess=maker.terms(whole, lambda p: p.bf16_flops / flops_per_s - p.bytes / bytes_per_s),
        window=maker.local.window_tokens,
        chunked=maker.local.chunked,
        prefill_floor_s=launch_s(model, engine),
        front_end_s=engine.front_end_s + engine.pipeline_steps * lone_step_s,
        front_end_token_s=engine.front_end_token_s,
        hand_over_s=engine.hand_over_s,
        graph_tokens=engine.graph_tokens,
        graph_floor_s=eager_launch_s(model, engine),
        schedules_ahead=engine.schedules_ahead,
        causal=steps.causal,
        data_parallel=data_parallel,
        hand_over_token_s=engine.hand_over_token_s,
        arrival_steps=engine.arrival_steps,
        hand_over_steps=engine.hand_over_steps,
        moved=maker.terms(whole, lambda phase: phase.bytes / bytes_per_s),
        stage_shares=deployment.sharding.stage_shares,
    )


class _TableMaker:
    """The table knows full attention and one window, both by the token.

    So a compressed entry counts as a share of each of its tokens, and any window but the widest is
    taken to be full.
    """

    def __init__(self, steps: Steps, decoding: Decoding) -> None:
        self.steps, self.decoding = steps, decoding
        self.local = max((kind.reach for kind in steps.attention), key=lambda r: r.window_tokens)

    def columns(self, tokens: Floats, decodes: Floats, with_pooled: bool) -> _Columns:
        """Without `with_pooled`, the costs are one rank's. `tokens` omits pooled work always."""
        steps, decoding = self.steps, self.decoding
        ranks = 1 if with_pooled else decoding.ranks
        fixed = decoding.own(decodes) + (decoding.pooled(decodes) if with_pooled else [])
        reads = [(reach, phase) for _, reach, phase in decoding.reads(decodes)]
        reaches = (kind.reach for kind in steps.attention)
        beside = list(zip(reaches, steps.decode_attention(decodes, 1), strict=True))
        own = total_of(steps.own_tokens(tokens, tokens, decoding=False), tokens)
        for kind in steps.attention:
            if self._is_taken_as_full(kind.reach):
                pairs = tokens * kind.reach.window
                own = total([own, Phase(*(terms.pair * pairs for terms in kind[2:]))], tokens)
        extras, longest_s = steps.decode_extras(decodes, 1), steps.longest_s(decodes, 1)
        return _Columns(
            decode=self._decodes(fixed, reads, decoding.longest_s(decodes), decodes, ranks),
            tokens=own,
            sampled=total_of(steps.sampled(decodes, 1), decodes),
            beside_prefill=self._decodes(extras, beside, longest_s, decodes, ranks),
        )

    def terms(self, columns: _Columns, quantity: Quantity) -> StepTerms:
        def column(phase: Phase) -> Floats:
            return _from_zero(quantity(phase))

        full, local = np.zeros(4), np.zeros(4)
        for kind in self.steps.attention:
            pair, read, new, expand = quantity(Phase(*map(np.array, kind[2:])))
            if not self._is_taken_as_full(kind.reach):
                summed = local if kind.reach.window else full
                summed += (pair / kind.reach.ratio, read / kind.reach.ratio, new, expand)
        return StepTerms(
            DecodeTerms(*map(column, columns.decode)),
            column(columns.tokens),
            column(columns.sampled),
            DecodeTerms(*map(column, columns.beside_prefill)),
            AttentionTerms(*full.tolist()),
            AttentionTerms(*local.tolist()),
        )

    def _decodes(
        self,
        fixed: Parts,
        reads: list[tuple[Reach, Phase]],
        longest_s: Floats,
        decodes: Floats,
        ranks: int,
    ) -> _Decodes:
        """A read's seconds are a share of the step's, which one of `ranks` ranks bears alone."""
        always = [total_of(fixed, decodes)]
        full: list[Phase] = []
        local: list[Phase] = []
        for reach, phase in reads:
            if self._is_taken_as_full(reach):
                always.append(scaled(phase, decodes * reach.window))
            else:
                (local if reach.window else full).append(scaled(phase, ranks / reach.ratio))
        longest = [seconds_only(longest_s)]
        return _Decodes(*(total(parts, decodes) for parts in (always, full, local, longest)))

    def _is_taken_as_full(self, reach: Reach) -> bool:
        widest = self.local.window_tokens, self.local.chunked
        return reach.window > 0 and (reach.window_tokens, reach.chunked) != widest


def _from_zero(values: Floats) -> Floats:
    return np.concatenate(([0.0], values))

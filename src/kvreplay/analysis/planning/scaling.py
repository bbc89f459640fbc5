"""A cluster whose steps all take more time, or less, than the cost model says."""

from typing import NamedTuple

from kvreplay.cost.table import AttentionTerms, DecodeTerms, StepTerms
from kvreplay.serving.spec import ClusterSpec, ReplicaSpec


class Factors(NamedTuple):
    prefill: float  # a step with a prefill chunk, and the front end
    decode: float  # a step of decodes alone


EXACT = Factors(1.0, 1.0)


def scaled(spec: ClusterSpec, factors: Factors) -> ClusterSpec:
    if factors == EXACT:
        return spec
    decode = spec.decode and _scaled_replicas(spec.decode, factors)
    return spec._replace(prefill=_scaled_replicas(spec.prefill, factors), decode=decode)


def _scaled_replicas(replicas: ReplicaSpec, factors: Factors) -> ReplicaSpec:
    table, time, prefill = replicas.table, replicas.table.time, factors.prefill
    ranks = table.data_parallel
    table = table._replace(
        time=StepTerms(
            decode=DecodeTerms(*(term * factors.decode for term in time.decode)),
            tokens=time.tokens * prefill,
            sampled=time.sampled * prefill,
            beside_prefill=DecodeTerms(*(term * prefill for term in time.beside_prefill)),
            full=AttentionTerms(*(term * prefill for term in time.full)),
            local=AttentionTerms(*(term * prefill for term in time.local)),
        ),
        prefill_floor_s=table.prefill_floor_s * prefill,
        front_end_s=table.front_end_s * prefill,
        front_end_token_s=table.front_end_token_s * prefill,
        hand_over_s=table.hand_over_s * prefill,
        data_parallel=ranks and ranks._replace(tokens=ranks.tokens * prefill),
    )
    return replicas._replace(table=table)

"""A deployment whose steps take longer or shorter, as if the cost model were out."""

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
    return spec._replace(pools=tuple(_scaled_replicas(pool, factors) for pool in spec.pools))


def _scaled_replicas(replicas: ReplicaSpec, factors: Factors) -> ReplicaSpec:
    table, time, prefill = replicas.table, replicas.table.time, factors.prefill
    pooled = table.data_parallel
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
        hand_over_token_s=table.hand_over_token_s * prefill,
        data_parallel=pooled
        and pooled._replace(
            tokens=pooled.tokens * prefill,
            decodes=pooled.decodes * factors.decode,
            least_prefill=pooled.least_prefill * prefill,
            least_decode=pooled.least_decode * factors.decode,
        ),
    )
    return replicas._replace(table=table)

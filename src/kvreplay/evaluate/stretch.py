"""A deployment whose steps take longer or shorter, by the cost model's measured error."""

from functools import reduce
from operator import or_

from kvreplay.cost.accuracy import Stretch, load_of
from kvreplay.cost.table import AttentionTerms, DecodeTerms, StepTerms
from kvreplay.experiment.layouts import Layout
from kvreplay.experiment.scenario import Scenario
from kvreplay.experiment.traffic import Traffic
from kvreplay.serving.spec import ClusterSpec, ReplicaSpec

TO_NARROW = "One measured run like this narrows that: see `kvreplay calibrate`."


def stretch_of(traffic: Traffic, scenario: Scenario, layout: Layout, batch: int) -> Stretch:
    """The cost model's error over the layout's pools, at batches of up to `batch` sequences."""
    trace, decoder = traffic.trace, scenario.phases(layout)[1].deployment
    load = load_of(
        decoder,
        trace.input_tokens,
        trace.output_tokens,
        batch // decoder.sharding.attention_ranks,
        layout.decode > 0,
    )
    replicas = scenario.replicas(layout).values()
    stretches = (each.cost.accuracy.stretch(traffic.reuses_prefixes, load) for each in replicas)
    return reduce(or_, stretches)


def scaled(spec: ClusterSpec, factor: float) -> ClusterSpec:
    if factor == 1:
        return spec
    return spec._replace(pools=tuple(_scaled_replicas(pool, factor) for pool in spec.pools))


def _scaled_replicas(replicas: ReplicaSpec, factor: float) -> ReplicaSpec:
    table, time = replicas.table, replicas.table.time
    if pooled := table.data_parallel:
        pooled = pooled._replace(
            tokens=pooled.tokens * factor,
            decodes=pooled.decodes * factor,
            least_prefill=pooled.least_prefill * factor,
            least_decode=pooled.least_decode * factor,
        )
    table = table._replace(
        time=StepTerms(
            decode=DecodeTerms(*(term * factor for term in time.decode)),
            tokens=time.tokens * factor,
            sampled=time.sampled * factor,
            beside_prefill=DecodeTerms(*(term * factor for term in time.beside_prefill)),
            full=AttentionTerms(*(term * factor for term in time.full)),
            local=AttentionTerms(*(term * factor for term in time.local)),
        ),
        prefill_floor_s=table.prefill_floor_s * factor,
        graph_floor_s=table.graph_floor_s * factor,
        front_end_s=table.front_end_s * factor,
        front_end_token_s=table.front_end_token_s * factor,
        hand_over_s=table.hand_over_s * factor,
        hand_over_token_s=table.hand_over_token_s * factor,
        data_parallel=pooled,
    )
    return replicas._replace(table=table, encoder_flop_s=replicas.encoder_flop_s * factor)

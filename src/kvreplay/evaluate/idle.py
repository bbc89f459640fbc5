"""The requests that miss the SLO on an idle replica with every possible hit: no size helps them."""

from typing import NamedTuple

import numpy as np

from kvreplay.arrays import Bools, pieces
from kvreplay.cost.cost import Cost
from kvreplay.experiment.layouts import Layout
from kvreplay.experiment.replica import Latency, ReplicaModel
from kvreplay.experiment.scenario import Scenario
from kvreplay.experiment.traffic import Traffic
from kvreplay.serving.replica.footprint import never_fits


class IdleMisses(NamedTuple):
    """Each request is under one cause at most."""

    rejected: Bools
    ttft: Bools
    tpot: Bools

    @property
    def any(self) -> Bools:
        return self.rejected | self.ttft | self.tpot


class IdleReplicas:
    """Replicas that each run one request at a time."""

    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic
        self._latencies: dict[Cost, Latency] = {}

    def misses(self, scenario: Scenario, layout: Layout) -> IdleMisses:
        """The time to hand a request over is left out, so under PD more may miss."""
        traffic, trace = self._traffic, self._traffic.trace
        ttft_limit_s, tpot_limit_s = traffic.limits_s(scenario.experiment.target)
        pools = [self._latency(replica) for _, replica, _ in scenario.pools(layout)]
        ttft_s = pools[0].ttft_s
        if layout.conditional:
            ttft_s = np.where(
                self._may_stay_local(scenario.phases(layout)[1]),
                np.minimum(ttft_s, pools[1].ttft_s),
                ttft_s,
            )
        spec = scenario.spec(layout)
        rejected = never_fits(spec, traffic.block_size, trace.input_tokens, trace.output_tokens)
        late = ~rejected & (ttft_s > ttft_limit_s)
        return IdleMisses(rejected, late, ~rejected & ~late & (pools[-1].tpot_s > tpot_limit_s))

    def _may_stay_local(self, decode: ReplicaModel) -> Bools:
        """Under conditional PD, the requests that a decode replica with every hit would prefill."""
        traffic = self._traffic
        prompt, cached = traffic.trace.input_tokens, traffic.most_hits(decode.hybrid)
        if most_tokens := decode.experiment.conditional_tokens:
            return prompt - cached <= most_tokens
        is_one_step = prompt - cached <= decode.deployment.rank_batch_tokens
        return is_one_step & decode.cost.prefill_is_memory_bound(prompt, cached)

    def _latency(self, replica: ReplicaModel) -> Latency:
        if replica.cost not in self._latencies:
            traffic, trace = self._traffic, self._traffic.trace
            cached = traffic.most_hits(replica.hybrid)
            whole = self._latencies[replica.cost] = Latency(*np.empty((2, len(trace))))
            for rows in pieces(len(trace)):
                tokens = trace.input_tokens[rows], cached[rows], trace.output_tokens[rows]
                pictures = traffic.pictures(rows)
                whole.ttft_s[rows], whole.tpot_s[rows] = replica.alone(*tokens, pictures)
        return self._latencies[replica.cost]

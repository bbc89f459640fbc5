"""Whether one layout's lead over another is within the cost model's error."""

import numpy as np

from kvreplay.cost.accuracy import Margin
from kvreplay.evaluate.judge import score
from kvreplay.evaluate.summary import Serving
from kvreplay.experiment.target import Target, rank
from kvreplay.experiment.traffic import Traffic
from kvreplay.serving.clock import LAST_TICK, TICKS_PER_S
from kvreplay.serving.spec import Outcome


def is_too_close(
    traffic: Traffic,
    target: Target,
    margin: Margin,
    best: tuple[Serving, Outcome],
    rival: tuple[Serving, Outcome],
) -> bool:
    """Whether the order changes if the best is slower by the error, or the rival is faster."""
    (ours, our_run), (theirs, their_run) = best, rival
    if theirs.completed == 0:
        return False
    if theirs.overloaded:  # its latencies say more of the trace's length than of its speed
        return theirs.duration_s <= ours.duration_s * (1 + margin.tpot)

    def merit(run: Outcome, power: int) -> tuple[object, ...]:
        factors = (1 + margin.ttft) ** power, (1 + margin.tpot) ** power
        found = score(traffic, target, _stretched(traffic, target, run, *factors))
        return *rank(found), found.e2e_p90

    return merit(our_run, 1) >= merit(their_run, 0) or merit(our_run, 0) >= merit(their_run, -1)


def _stretched(
    traffic: Traffic, target: Target, run: Outcome, ttft_factor: float, tpot_factor: float
) -> Outcome:
    """The outcome with every TTFT and TPOT multiplied by these factors."""
    ttft = (run.first_token - run.arrival) * ttft_factor
    decode = (run.finish - run.first_token) * tpot_factor
    gaps = np.maximum(traffic.trace.output_tokens - 1, 1)
    ttft_limit, tpot_limit = (TICKS_PER_S * limits for limits in traffic.limits_s(target))
    met_slo = run.completed & (ttft <= ttft_limit) & (decode <= tpot_limit * gaps)
    latency = np.minimum(ttft + decode, LAST_TICK).astype(np.int64)
    return run._replace(met_slo=met_slo, finish=run.arrival + latency)

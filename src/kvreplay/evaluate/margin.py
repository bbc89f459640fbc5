"""Whether one layout's lead over another is within the cost model's error."""

import numpy as np

from kvreplay.cost.accuracy import Margin
from kvreplay.evaluate.figures import completed_rows
from kvreplay.evaluate.summary import Serving
from kvreplay.experiment.options import ServingOptions
from kvreplay.experiment.traffic import Traffic
from kvreplay.serving.clock import TICKS_PER_S
from kvreplay.serving.spec import Outcome


def is_too_close(
    traffic: Traffic,
    serving: ServingOptions,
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

    def merit(run: Outcome, power: int) -> tuple[int, float]:
        return _merit(traffic, serving, run, (1 + margin.ttft) ** power, (1 + margin.tpot) ** power)

    return merit(our_run, 1) >= merit(their_run, 0) or merit(our_run, 0) >= merit(their_run, -1)


def _merit(
    traffic: Traffic, serving: ServingOptions, run: Outcome, ttft_factor: float, tpot_factor: float
) -> tuple[int, float]:
    """As `summary.merit` ranks layouts that keep up, with every latency stretched."""
    rows = completed_rows(run, traffic.warmup)
    ttft_s = (run.first_token - run.arrival)[rows] * (ttft_factor / TICKS_PER_S)
    decode_s = (run.finish - run.first_token)[rows] * (tpot_factor / TICKS_PER_S)
    gaps = np.maximum(traffic.trace.output_tokens[rows] - 1, 1)
    ttft_limit_s, tpot_limit_s = (limits[rows] for limits in traffic.limits_s(serving))
    met = (ttft_s <= ttft_limit_s) & (decode_s <= tpot_limit_s * gaps)
    return -int(met.sum()), float(np.percentile(ttft_s + decode_s, 90))

"""The mean and the percentiles of a run's times."""

import numpy as np

from kvreplay.arrays import Bools, Floats, Ints
from kvreplay.evaluate.summary import UNKNOWN_SPREAD, Spread
from kvreplay.serving.clock import TICKS_PER_MS
from kvreplay.serving.histogram import middle

_PERCENTILES = (50, 90, 99)


def spread(values: Floats) -> Spread:
    if len(values) == 0:
        return UNKNOWN_SPREAD
    found, upper, passed = [], values.copy(), 0
    for place in (percentile / 100 * (len(values) - 1) for percentile in _PERCENTILES):
        upper.partition(int(place) - passed)  # several times as fast as sorting
        upper, passed = upper[int(place) - passed :], int(place)
        above = upper[1:].min() if place % 1 else upper[0]
        found.append(float(upper[0] + (above - upper[0]) * (place % 1)))
    p50, p90, p99 = found
    return Spread(mean=float(values.mean()), p50=p50, p90=p90, p99=p99)


def gap_spread(counts: Ints) -> Spread:
    buckets = np.flatnonzero(counts)
    if len(buckets) == 0:
        return UNKNOWN_SPREAD
    gaps_ms = np.array([middle(bucket) for bucket in buckets.tolist()]) / TICKS_PER_MS
    so_far = np.cumsum(counts[buckets])
    p50, p90, p99 = gaps_ms[np.searchsorted(so_far, np.array(_PERCENTILES) / 100 * so_far[-1])]
    mean = float((gaps_ms * counts[buckets]).sum() / so_far[-1])
    return Spread(mean=mean, p50=float(p50), p90=float(p90), p99=float(p99))


def cut_off_spread(values: Floats, has_ended: Bools) -> Spread:
    """The Kaplan-Meier estimate, where values that have not ended are lower bounds.

    A percentile that the ended values do not reach is unknown, and so then is the mean.
    """
    order = np.lexsort((~has_ended, values))
    below = 1 - np.cumprod(1 - has_ended[order] / np.arange(len(order), 0, -1))
    places = np.searchsorted(below, np.array(_PERCENTILES) / 100 - 1e-9).tolist()
    p50, p90, p99 = (float(values[order[at]]) if at < len(order) else None for at in places)
    mean = float(np.diff(below, prepend=0) @ values[order]) if has_ended[order[-1]] else None
    return Spread(mean=mean, p50=p50, p90=p90, p99=p99)

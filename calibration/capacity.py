"""Capacity: the clients at which a deployment's mean TPOT reaches a limit.

A series is one deployment under one workload, at three or more numbers of clients. Its limits are
the TPOTs that were measured, but for the lightest load's.
"""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from held_out import TPOT, TTFT

LEAST_LOADS = 3
# With a longer queue, the KV pool caps the batch, and TPOT no longer follows the clients.
SATURATED_TTFT_MS = 60_000
OUTSIDE = 0.1  # of the series, at each end of a stretch
_FLATTEST = 0.05  # slope of log TPOT over log clients, beyond the loads that were run


class Series(NamedTuple):
    rows: list
    clients: np.ndarray
    measured: np.ndarray
    predicted: np.ndarray

    def capacities(self, factor=1.0):
        """As predicted at each limit, if all times were `factor` times as long."""
        x, y = np.log(self.clients), np.maximum.accumulate(np.log(self.predicted * factor))
        limits = np.log(self.measured[1:])
        low, high = (max(_FLATTEST, (y[b] - y[a]) / (x[b] - x[a])) for a, b in ((0, 1), (-2, -1)))
        beyond = np.minimum(0, limits - y[0]) / low + np.maximum(0, limits - y[-1]) / high
        return np.exp(np.interp(limits, y, x) + beyond)

    def error(self, without=None):
        """The median over its limits, but for that of the load `without`."""
        errors = self.capacities() / self.clients[1:] - 1
        return float(np.median(errors[self.clients[1:] != without]))

    @property
    def factor(self):
        """That by which its times must be stretched to have the true capacity."""
        return float(np.median((self.measured / self.predicted)[1:]))

    def width(self, stretch):
        """The range's high end over its low end. Less than one client counts as one."""
        high, low = (np.maximum(1, self.capacities(factor)) for factor in stretch)
        return float(np.median(high / low))


def series_key(row):
    if row.load == "trace":
        return row.source, row.id
    return row.deployment, row.isl, row.osl


def is_in_series(row):
    is_timed = row.tpot_mean_ms and (getattr(row, TTFT) or 0) < SATURATED_TTFT_MS
    return bool(row.load in ("trace", "closed_loop") and row.concurrency and is_timed)


def series_of(points):
    groups = defaultdict(dict)
    for point in points:
        if point.metric == TPOT and is_in_series(point.row):
            groups[series_key(point.row)].setdefault(point.row.concurrency, point)
    found = []
    for loads in groups.values():
        own = [loads[clients] for clients in sorted(loads)]
        if len(own) >= LEAST_LOADS:
            columns = zip(*((p.row.concurrency, p.measured, p.predicted) for p in own), strict=True)
            found.append(Series([p.row for p in own], *map(np.array, columns)))
    return found


def stretch_of(factors):
    """A further series falls outside each end with a chance of at most `OUTSIDE`, given nine."""
    ordered = sorted(factors)
    outer = max(0, math.floor((len(ordered) + 1) * OUTSIDE) - 1)
    return round(min(1.0, ordered[outer]), 3), round(max(1.0, ordered[-1 - outer]), 3)


def describe(name, series):
    """Each series is checked against a stretch that was set without it."""
    errors, factors = [each.error() for each in series], [each.factor for each in series]
    others = [stretch_of(factors[:n] + factors[n + 1 :]) for n in range(len(series))]
    inside = sum(fast <= f <= slow for f, (fast, slow) in zip(factors, others, strict=True))
    stretch = stretch_of(factors)
    print(
        f"capacity, {name}: {len(series)} series, median error {np.median(np.abs(errors)):.0%}, "
        f"bias {np.median(errors):+.0%}; stretch {stretch} holds {inside}, and is "
        f"{np.median([each.width(stretch) for each in series]):.2f} times as wide"
    )
    return stretch

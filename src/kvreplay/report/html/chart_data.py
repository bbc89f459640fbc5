"""Any number of requests as the few hundred figures that a chart can show."""

import math

import numpy as np
import polars as pl

from kvreplay.arrays import Floats
from kvreplay.evaluate.intervals import open_time

# Finer in the tail, where limits are missed.
_SHARES = np.unique(np.concatenate((np.arange(0, 900, 10), np.arange(900, 1001)))) / 1000
_ROUND_WIDTHS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 86400)


def quantiles(values: Floats) -> pl.DataFrame:
    """`share` of the values are at most `value`. Interpolated as the summary's percentiles are."""
    if len(values) == 0:
        return pl.DataFrame(schema={"share": pl.Float64, "value": pl.Float64})
    places = _SHARES * (len(values) - 1)
    found = np.interp(places, np.arange(len(values)), np.sort(values))
    return pl.DataFrame({"share": _SHARES, "value": found})


def time_edges(end_s: float, most_bins: int = 80) -> Floats:
    """Bins of a round width from 0. The last ends at `end_s`, and is never a sliver."""
    end_s = max(end_s, 1e-3)
    least = end_s / most_bins
    decade = 10.0 ** math.floor(math.log10(least))
    widths = (
        _ROUND_WIDTHS_S
        if 1 < least <= _ROUND_WIDTHS_S[-1]
        else [decade * step for step in (1, 2, 5, 10)]
    )
    width = next(width for width in widths if width >= least)
    return np.append(np.arange(max(1, round(end_s / width))) * float(width), end_s)


def mean_open(starts: Floats, ends: Floats, edges: Floats) -> Floats:
    """How many of the intervals are open, on average over the time of each bin."""

    return np.maximum(np.diff(open_time(starts, ends, edges)) / np.diff(edges), 0.0)


def log_cells(x: Floats, y: Floats, cells: int = 36) -> pl.DataFrame:
    """Points merged on a grid over log axes: each cell's `count` and geometric mean `x` and `y`."""

    def cell(axis: str) -> pl.Expr:
        log = pl.col(axis)
        span = (log.max() - log.min()).clip(lower_bound=1.0)
        return ((log - log.min()) / span * cells).floor().alias(f"{axis}_cell")

    shown = (x > 0) & (y > 0) & np.isfinite(x) & np.isfinite(y)
    return (
        pl.DataFrame({"x": np.log(x[shown]), "y": np.log(y[shown])})
        .group_by(cell("x"), cell("y"))
        .agg(pl.col("x", "y").mean().exp(), count=pl.len())
        .sort("x_cell", "y_cell")
        .select("x", "y", "count")
    )


def sample_curve(
    corners: pl.DataFrame, from_bytes: float, to_bytes: float, points: int = 300
) -> pl.DataFrame:
    """The hit rate at capacities that are evenly spread on a log axis."""
    capacities = np.geomspace(from_bytes, to_bytes, points)
    rates = np.interp(
        capacities, corners["capacity_bytes"].to_numpy(), corners["hit_rate"].to_numpy()
    )
    return pl.DataFrame({"capacity_bytes": capacities, "hit_rate": rates})

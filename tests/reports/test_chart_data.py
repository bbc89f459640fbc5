"""What the charts show, against the slow and obvious way to count it."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, strategies as st

from kvreplay.report.html.chart_data import log_cells, mean_open, quantiles, time_edges

SECONDS = st.floats(0, 100)


@given(st.lists(SECONDS, min_size=1))
def test_quantiles_are_numpys(values):
    found = quantiles(np.array(values))
    assert {0, 0.5, 0.9, 0.99, 1} <= set(found["share"])
    assert found["value"].to_list() == pytest.approx(np.quantile(values, found["share"]), abs=1e-9)


@given(st.floats(1e-3, 8.64e6))
def test_time_bins_cover_the_run_without_a_sliver(end_s):
    edges = time_edges(end_s)
    assert (edges[0], edges[-1]) == (0, end_s)
    assert 15 <= len(edges) <= 81
    assert np.diff(edges).min() >= 0.499 * edges[1]


@given(st.lists(st.tuples(SECONDS, SECONDS), max_size=20))
def test_the_mean_of_open_intervals_is_their_overlap_with_each_bin(pairs):
    intervals, edges = [sorted(pair) for pair in pairs], time_edges(93.0, most_bins=12)
    expected = [
        sum(max(0, min(end, right) - max(start, left)) for start, end in intervals) / (right - left)
        for left, right in pairwise(edges)
    ]
    starts, ends = np.array(intervals).reshape(-1, 2).T
    assert mean_open(starts, ends, edges).tolist() == pytest.approx(expected, abs=1e-9)


def test_cells_keep_every_point_that_a_log_axis_can_show():
    x, y = np.random.default_rng(0).lognormal(0, 3, (2, 50_000))
    x[:3] = 0, np.nan, np.inf
    cells = log_cells(x, y)
    assert cells.height <= 37 * 37
    assert cells["count"].sum() == len(x) - 3
    for axis, values in (("x", x), ("y", y)):
        mean = np.average(np.log(cells[axis].to_numpy()), weights=cells["count"].to_numpy())
        assert mean == pytest.approx(np.log(values[3:]).mean())

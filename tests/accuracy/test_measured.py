"""A quick share of the public benchmarks, each predicted by the fit that left its model out.

The limits are a little above what these light loads score. They are not the errors over all rows,
which docs/accuracy.md has: light PD loads do worse than those, and the others better.
"""

import msgspec
import pytest
from msgspec.structs import replace

from kvreplay.analysis.calibration.benchmark import build_benchmarks
from kvreplay.analysis.calibration.inputs import read_inputs
from kvreplay.analysis.calibration.validate import compare, score
from kvreplay.cost.calibration import calibrated
from kvreplay.cost.profile import Overheads


@pytest.fixture(scope="module")
def rows(shared):
    inputs = read_inputs([shared / "measurements/end_to_end.csv"])
    assert not inputs.warnings
    return inputs.rows


@pytest.mark.parametrize(
    ("wanted", "every", "metric", "limit"),
    [
        (lambda row: row.layout == "colocated" and row.tpot_mean_ms, 13, "tpot_mean_ms", 0.11),
        (lambda row: row.layout == "pd", 3, "tpot_mean_ms", 0.22),
        (lambda row: row.ttft_mean_ms, 13, "ttft_mean_ms", 0.27),
        (lambda row: row.gpu == "H20", 3, "e2e_mean_ms", 0.08),
    ],
    ids=["colocated TPOT", "PD TPOT", "TTFT", "H20"],
)
def test_the_median_error_does_not_regress(root, rows, wanted, every, metric, limit):
    text = (root / "calibration/folds.json").read_bytes()
    engines = msgspec.json.decode(text, type=dict[str, dict[str, Overheads]])["model"]
    light = [row for row in rows if wanted(row) and (row.concurrency or 99) <= 16]
    trials, skipped = build_benchmarks(light[::every])
    points, failed = compare(
        trials, lambda trial: replace(calibrated(trial.gpu), engine=engines[trial.row.model])
    )
    assert not skipped + failed
    error = score([point for point in points if point.metric == metric]).median_error
    assert error < limit

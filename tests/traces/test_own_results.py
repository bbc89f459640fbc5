"""Results saved among the traces are not read as traces."""

import pytest

from kvreplay.errors import DataError
from kvreplay.library.reading import read_trace
from sweeps.sweep_files import write_sweep
from traces.helpers import contents
from traces.samples import MOONCAKE, SAMPLES, parquet


def test_every_kind_of_result_is_passed_over(cli, save, tmp_path):
    trace, logs = save(MOONCAKE, "logs/day.jsonl"), tmp_path / "logs"
    grid = write_sweep(tmp_path, {"speedup": [1, 2]}, [str(trace)])
    for command in (
        ("run", logs, "--layout", "colocated", "--timeline", "0:1", "--out", logs),
        ("curve", logs, "--out", logs / "curve"),
        ("sweep", grid, "--out", logs / "sweep"),
    ):
        outcome = cli(*command)
        assert outcome.status == 0, outcome.err
    save(cli("inspect", logs, "--json").out, "logs/inspected.json")
    assert list(logs.glob("sweep/points/*.json"))
    for source in (logs, f"{logs}/*", f"{logs}/**", [trace, logs / "curve"]):
        again = read_trace(source)
        assert (contents(again), again.warnings) == (contents(read_trace(trace)), ())
    with pytest.raises(DataError, match="curve: holds results that kvreplay saved, and no trace"):
        read_trace(logs / "curve")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("summary.json", MOONCAKE),
        ("requests.parquet", parquet(MOONCAKE)),
        ("table.csv", SAMPLES["vidur"]),
    ],
)
def test_a_trace_with_a_results_name_is_read(save, name, content):
    path = save(content, f"logs/{name}")
    save("<html>", "logs/report.html")
    trace = read_trace(path.parent)
    assert contents(trace) == contents(read_trace(path))
    assert trace.warnings == ("skipped 1 file in no format of trace: report.html",)

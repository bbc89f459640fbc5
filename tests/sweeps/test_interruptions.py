import errno
import json
import signal
import sys
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

import kvreplay
from planning.small_traces import chat_file
from sweeps.sweep_files import (
    files_in,
    gated_sweep,
    held_at,
    is_running,
    start,
    wait_until,
    write_sweep,
)

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses signals, rlimits and /proc")


@linux_only
@pytest.mark.parametrize("stop", ["SIGKILL", "SIGINT"])
def test_a_stopped_sweep_leaves_whole_points_and_resumes_to_the_same_table(here, cli, stop):
    file, gate = gated_sweep(here)

    def heed_ctrl_c():  # a shell makes its background jobs ignore it
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with start(here, "sweep", file, "--out", "out", "--workers", 2, preexec_fn=heed_ctrl_c) as job:
        try:
            wait_until(lambda: len(held_at(gate)) == 2)
            job.send_signal(getattr(signal, stop))
            wait_until(lambda: not any(map(is_running, held_at(gate))))
        finally:
            gate.unlink()
        _, err = job.communicate()
    assert job.returncode != 0
    assert "Traceback" not in err
    saved = files_in(here / "out")
    assert [Path(name).parent.name for name in saved] == ["points"] * 4
    assert all(json.loads(content)["rows"] for content in saved.values())

    resumed = cli("sweep", file, "--out", "out", "--workers", 1)
    assert "8 (4 saved earlier)" in resumed.out
    unbroken = kvreplay.sweep(file, workers=1).table
    assert_frame_equal(pl.read_parquet("out/table.parquet"), unbroken, check_exact=True)


@linux_only
@pytest.mark.parametrize(("room_bytes", "points"), [(1500, 1), (6000, 2)])
def test_a_disk_that_fills_leaves_the_earlier_results_whole(here, cli, room_bytes, points):
    """The kernel refuses to let a file pass `room_bytes`: first a point, then the table."""
    import resource

    cli("sweep", write_sweep(here, {"speedup": [1]}), "--out", "out", "--workers", 1)
    before = files_in(here / "out")
    file = write_sweep(here, {"speedup": [1, 2]})

    def fill():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room_bytes, room_bytes))

    with start(here, "sweep", file, "--out", "out", "--workers", 1, preexec_fn=fill) as job:
        _, err = job.communicate()
    after = files_in(here / "out")
    assert job.returncode == 1
    assert "cannot write" in err
    assert "Traceback" not in err
    assert before.items() <= after.items()
    assert len(after) - len(before) == points - 1


@pytest.mark.parametrize("fault", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_plan_that_cannot_be_saved_is_still_shown_and_leaves_no_file(
    here, cli, monkeypatch, fault
):
    trace, write_bytes = chat_file(here), Path.write_bytes

    def half_written(path, content):
        write_bytes(path, content[: len(content) // 2])
        raise fault

    monkeypatch.setattr(Path, "write_bytes", half_written)
    result = cli(
        "plan", trace, "--model", "qwen3-0.6b", "--gpus", 2, "--workers", 1, "--out", "out"
    )
    assert result.status != 0
    assert "kvreplay run" in result.out
    assert not (here / "out").exists()


def test_a_saved_point_is_not_reused_after_one_of_many_waits_changes(here):
    def request(name, at_ms, *dependencies):
        row = {"request_id": name, "play_id": name[1:], "session_id": name, "hash_ids": [1]}
        row |= {"input_length": 64, "output_length": 4, "not_before_ms": at_ms}
        return row | {"dependencies": list(dependencies)}

    def reused(delay_ms):
        header = {"schema": "dynamo.agentic_mooncake", "version": 2, "hash_id_scope": "x"}
        rows = [header | {"block_size": 64}]
        for n in range(1100):  # numpy abbreviates the text of so long an array
            wait = {"request_id": f"a{n}", "trigger": "dispatch"}
            wait["delay_ms"] = delay_ms if n == 550 else 5
            rows += [request(f"a{n}", 1000 * n), request(f"b{n}", 1000 * n + 500, wait)]
        study = {"traces": {"agents": rows}, "options": {"layout": "none"}}
        return kvreplay.sweep(study, resume=here / "out", workers=1).reused

    assert [reused(5), reused(5), reused(250)] == [0, 1, 0]

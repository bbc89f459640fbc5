import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import msgspec
import pytest

import kvreplay
from kvreplay.cost.catalogue.lookup import load_gpu
from kvreplay.executors import dask
from planning.small_traces import LLAMA, chat_file
from sweeps.sweep_files import gated_sweep, held_at, wait_until, write_sweep

PLAN = LLAMA | {"gpus": 5, "tp": 1, "slo_ttft": "250ms"}
FAULTY = """
import os, kvreplay

class Raises(kvreplay.Router):
    def route(self, request, replicas):
        print("noise")
        raise ValueError("no way")

class Dies(kvreplay.Router):
    def route(self, request, replicas):
        os._exit(3)
"""


def test_local_workers_give_the_same_plan(tmp_path):
    trace = chat_file(tmp_path)
    alone, together = (kvreplay.plan(trace, workers=n, **PLAN).to_dict() for n in (1, 2))
    assert alone["winner"] is not None
    assert together == alone


def test_a_worker_that_dies_fails_only_its_own_point(here):
    (here / "faulty.py").write_text(FAULTY)
    routers = ["faulty.Dies", "faulty.Raises", "sticky", "random"]
    file = write_sweep(here, {"router": routers}, layout="colocated")
    rows = kvreplay.sweep(file, workers=2).summary.rows
    assert "a worker process died (status 3)" in rows[0].error
    assert "faulty.Raises raised ValueError('no way')" in rows[1].error
    file = write_sweep(here, {"router": routers[1:]}, layout="colocated")
    alone = kvreplay.sweep(file, workers=1).summary.rows
    assert [msgspec.structs.replace(row, point=row.point - 1) for row in rows[1:]] == alone


def test_a_script_needs_no_main_guard_and_its_classes_reach_the_workers(tmp_path):
    (tmp_path / "script.py").write_text(
        "import kvreplay\n"
        "print('started')\n"
        "class Turns(kvreplay.Router):\n"
        "    def route(self, request, replicas):\n"
        "        return request.request % len(replicas)\n"
        f"plan = kvreplay.plan({str(chat_file(tmp_path))!r}, router=Turns, workers=2, **{PLAN})\n"
        "print(plan.summary.colocated.serving.ttft_ms)\n"
    )
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    built_in = kvreplay.plan(chat_file(tmp_path), router="round-robin", workers=1, **PLAN).summary
    assert (done.stdout, done.stderr) == (f"started\n{built_in.colocated.serving.ttft_ms}\n", "")


@pytest.fixture
def cluster(tmp_path_factory):
    """A scheduler on 127.0.0.1, and two worker processes that start in an empty folder."""
    distributed = pytest.importorskip("distributed")
    folder = tmp_path_factory.mktemp("workers")
    local = {"host": "127.0.0.1", "dashboard_address": None, "protocol": "tcp://"}
    local["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with ExitStack() as stack:
        scheduler = stack.enter_context(distributed.LocalCluster(n_workers=0, **local))
        command = [sys.executable, "-m", "distributed.cli.dask_worker", scheduler.scheduler_address]
        command += ["--host", "127.0.0.1", "--no-nanny", "--nthreads", "1"]
        command += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        command += ["--local-directory", str(folder)]
        workers = []
        for _ in range(2):
            worker = subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL)
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        wait_until(lambda: len(scheduler.scheduler.workers) == 2)
        yield scheduler.scheduler_address, workers


def test_dask_gives_the_same_results_though_a_worker_is_killed(here, cluster):
    address, workers = cluster
    file, gate = gated_sweep(here)
    (here / "gpu.json").write_bytes(msgspec.json.encode(load_gpu("h100")))
    file.write_text(file.read_text().replace('"h100"', '"gpu.json"'))
    trace = chat_file(here)
    on_dask = kvreplay.plan(trace, dask=address, **PLAN)
    assert on_dask.to_dict() == kvreplay.plan(trace, workers=1, **PLAN).to_dict()

    with ThreadPoolExecutor() as thread:
        running = thread.submit(kvreplay.sweep, file, dask=address)
        try:
            wait_until(lambda: running.done() or len(held_at(gate)) == 2)
            assert sorted(held_at(gate)) == sorted(worker.pid for worker in workers)
            for name in ("gpu.json", trace.name):  # no worker may need the client's disk
                os.rename(name, f"{name}.away")
            workers[0].kill()
            workers[0].wait()
        finally:
            gate.unlink()
        survived = running.result()
    for name in ("gpu.json", trace.name):
        os.rename(f"{name}.away", name)
    assert survived.summary.failed == 0
    assert survived.to_dict() == kvreplay.sweep(file, workers=1).to_dict()


def test_a_scheduler_that_does_not_answer_is_a_clear_error(tmp_path, monkeypatch):
    import socket

    pytest.importorskip("distributed")
    monkeypatch.setattr(dask, "_PATIENCE_S", 0.2)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(kvreplay.KvreplayError, match="no scheduler answers"):
            kvreplay.sweep(write_sweep(tmp_path, {}), dask=address)


def test_dask_without_the_extra_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(kvreplay.UsageError, match=r"kvreplay\[dask\]"):
        kvreplay.sweep(write_sweep(tmp_path, {}), dask="unused")

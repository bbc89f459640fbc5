"""Sweep files for tests, and `kvreplay` as a process of its own."""

import json
import subprocess
import sys
import time
from pathlib import Path

from planning.small_traces import LLAMA, chat_file

# A router that notes its process and then waits, for as long as the file GATE is there.
GATED = """
import os, time, kvreplay

class Gated(kvreplay.Router):
    def route(self, request, replicas):
        if request.request == 0 and os.path.exists(GATE):
            open(f"{GATE}.{os.getpid()}", "w").close()
            while os.path.exists(GATE):
                time.sleep(0.01)
        return request.request % len(replicas)
"""


def write_sweep(folder, grid, traces=None, **options):
    lines = [f"traces = {json.dumps(traces or [chat_file(folder).name])}"]
    fixed = {k: v for k, v in (LLAMA | {"gpus": 2} | options).items() if k not in grid}
    for title, table in (("options", fixed), ("grid", grid)):
        lines += [f"[{title}]", *(f"{k} = {json.dumps(v)}" for k, v in table.items())]
    (folder / "sweep.toml").write_text("\n".join(lines) + "\n")
    return folder / "sweep.toml"


def gated_sweep(folder):
    """Four points run through, and then each worker stops in one of the last four."""
    gate = folder / "gate"
    gate.touch()
    (folder / "gated.py").write_text(f"GATE = {str(gate)!r}\n{GATED}")
    grid = {"router": ["kv-aware", "gated.Gated"], "speedup": [1, 2, 3, 4]}
    return write_sweep(folder, grid), gate


def held_at(gate):
    return [int(path.suffix[1:]) for path in gate.parent.glob("gate.*")]


def start(folder, *arguments, **how):
    command = [sys.executable, "-m", "kvreplay", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=folder, **pipes, **how)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def files_in(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}

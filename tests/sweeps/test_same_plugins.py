"""A point is reused, and a command is given, only where the plug-in is certainly the same."""

import importlib
import json
import shlex
import subprocess
import sys

import pytest

import kvreplay
from kvreplay.executors.fingerprint import fingerprint
from kvreplay.plugins.loading import Plugin

ROWS = [{"timestamp": 200 * n, "input_length": 2000, "output_length": 20} for n in range(40)]
FIXED = {"gpus": 2, "layout": "colocated"}
MODULE = """
import collections, dataclasses, functools, heapq, math, os, pathlib, random, sys
import numpy as np
import kvreplay
{setup}
class Spread(kvreplay.Router):
    def route(self, request, replicas):
        return request.request % int({count})
"""


def spread_over(count):
    class Spread(kvreplay.Router):
        def route(self, request, replicas):
            return request.request % min(count, len(replicas))

    return Spread


class Weighted(kvreplay.Router):
    def __init__(self, count=1):
        self.count = count

    def route(self, request, replicas):
        return request.request % min(self.count, len(replicas))


@pytest.fixture(scope="module")
def ttft_ms():
    """By the number of replicas that are used."""
    runs = {count: kvreplay.run(ROWS, router=spread_over(count), **FIXED) for count in (1, 2)}
    figures = {count: run.summary.serving[0].ttft_ms.p99 for count, run in runs.items()}
    assert figures[1] > figures[2]
    return figures


def swept(folder, *routers, workers=1):
    study = {"traces": ROWS, "options": FIXED, "grid": {"router": routers}}
    result = kvreplay.sweep(study, folder, workers=workers)
    return result.table["ttft_p99_ms"].to_list(), result.reused


@pytest.fixture
def load(here, monkeypatch):
    monkeypatch.syspath_prepend(here)

    def loaded(setup, count):
        (here / "spread.py").write_text(MODULE.format(setup=setup, count=count))
        sys.modules.pop("spread", None)
        importlib.invalidate_caches()
        return importlib.import_module("spread")

    return loaded


@pytest.mark.parametrize("workers", [1, 2])
def test_classes_from_one_factory_each_get_their_own_figures(tmp_path, ttft_ms, workers):
    first = swept(tmp_path, spread_over(1), spread_over(2), workers=workers)
    assert first == ([ttft_ms[1], ttft_ms[2]], 0)
    assert swept(tmp_path, spread_over(2), spread_over(1)) == ([ttft_ms[2], ttft_ms[1]], 2)


READ = "int(sys.argv[1])"
KNOWN = [
    (f"N = {READ}", "N"),
    (f"N = {{'a': [{READ}]}}", "N['a'][0]"),
    (f"N = np.array([{READ}])", "np.sum(N)"),
    (f"def n(value={READ}): return value", "n()"),
    (f"def n(*, value={READ}): return value", "max(n() for _ in range(2))"),
    (f"def n(): return n.value\nn.value = {READ}", "n()"),
    (f"n = functools.partial(max, {READ})", "n(0)"),
    (f"n = {{0: {READ}}}.get", "n(0)"),
    (f"class C:\n    n = ({READ},)", "math.floor(C.n[0])"),
    (f"@dataclasses.dataclass\nclass C:\n    n: int = 0\nc = C({READ})", "c.n"),
    (f"N = collections.deque([{READ}])", "heapq.nsmallest(1, N)[0]"),
    (f"N = {READ}", "random.Random(0).choice([N]) + np.random.default_rng(0).integers(1)"),
]
UNKNOWN = [
    ("", "sys.argv[1]"),
    ("", "os.environ['SPREAD']"),
    ("from os import getenv", "getenv('SPREAD')"),
    ("", "np.loadtxt('count.txt')"),
    ("def n():\n    with open('count.txt') as file: return file.read()", "n()"),
    ("FILE = pathlib.Path('count.txt')", "FILE.read_text()"),
    ("def n():\n    import sys as s\n    return s.argv[1]", "n()"),
    (f"N = {READ}", "globals()['N']"),
    (f"@functools.cache\ndef n(): return {READ}", "n()"),
]


@pytest.mark.parametrize(("setup", "count"), KNOWN + UNKNOWN)
def test_a_value_from_outside_the_file_is_never_mistaken(
    here, load, monkeypatch, ttft_ms, setup, count
):
    def sweep_with(value):
        monkeypatch.setattr(sys, "argv", ["study.py", str(value)])
        monkeypatch.setenv("SPREAD", str(value))
        (here / "count.txt").write_text(str(value))
        load(setup, count)
        return swept(here / "out", "spread.Spread")

    assert sweep_with(1) == ([ttft_ms[1]], 0)
    assert sweep_with(2) == ([ttft_ms[2]], 0)
    assert sweep_with(1) == ([ttft_ms[1]], (setup, count) in KNOWN)


def test_a_global_that_one_point_changes_is_part_of_the_next_points_key(here, load, ttft_ms):
    setup = "CALLS = []\ndef n():\n    CALLS.append(0)\n    return 1 if len(CALLS) <= 40 else 2"
    router = load(setup, "n()").Spread
    assert swept(here / "out", router, router) == ([ttft_ms[1], ttft_ms[2]], 0)


def test_a_script_is_resumed_by_another_process_only_with_the_same_argument(here, ttft_ms):
    study = f"{{'traces': {ROWS}, 'options': {FIXED} | {{'router': Spread}}}}"
    (here / "study.py").write_text(
        MODULE.format(setup=f"N = {READ}", count="N")
        + f"found = kvreplay.sweep({study}, 'out', workers=1)\n"
        + "print([found.summary.rows[0].ttft_p99_ms, found.reused])"
    )
    env = {"PYTHONPATH": ":".join(sys.path)}
    found = [subprocess.check_output([sys.executable, "study.py", n], env=env) for n in "121"]
    assert list(map(json.loads, found)) == [[ttft_ms[1], 0], [ttft_ms[2], 0], [ttft_ms[1], 1]]


def test_state_that_pickling_leaves_out_tells_instances_apart():
    class Secretive(Weighted):
        def __getstate__(self):
            return {}

    one, again, two = (fingerprint(Plugin("", Secretive(count))) for count in (1, 1, 2))
    assert None is not one == again != two


@pytest.mark.parametrize("router", [Weighted(2), spread_over(2), Weighted])
def test_a_command_says_that_it_cannot_pass_an_object(router):
    command = kvreplay.run(ROWS, router=router, **FIXED).command
    assert command.startswith("# No command can pass")
    assert shlex.split(command, comments=True) == []


@pytest.mark.parametrize("router", [Weighted(2), spread_over(2)])
def test_nor_do_a_plans_commands_drop_a_plug_ins_arguments(router):
    plan = kvreplay.plan(ROWS, router=router, model="qwen3-0.6b", workers=1, **FIXED)
    for command in (plan.command, plan.summary.colocated.command):
        assert command.startswith("# No command can pass")


def test_the_command_of_a_named_plug_in_gives_the_same_figures(here, load, cli):
    load("", "1")
    (here / "t.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    result = kvreplay.run("t.jsonl", router="spread.Spread", **FIXED)
    assert json.loads(cli(*shlex.split(result.command)[1:], "--json").out) == result.to_dict()

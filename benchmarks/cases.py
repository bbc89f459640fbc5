"""What is timed, against what, and the limit on each ratio."""

import shutil
import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import big

YARDSTICK = "yardstick"
LOADS_EACH_LINE = "import json, sys\nfor line in open(sys.argv[1]): json.loads(line)"
LIBCACHESIM = """import sys, libcachesim as lcs
reader = lcs.TraceReader(sys.argv[1], lcs.TraceType.ORACLE_GENERAL_TRACE)
print(lcs.LRU(1271, hashpower=16).process_trace(reader))"""
DYNAMO = """import os, sys
os.environ["DYN_LOG"] = "error"
from dynamo._core import run_mocker_trace_replay as replay
replay([sys.argv[1]], num_workers=8, router_mode="kv_router", trace_block_size=512)"""
NO_LOAD_SEARCH = """import sys
from kvreplay.cli.app import main
from kvreplay.evaluate import run
run.load_limits, run.router_advice = lambda *_: {}, lambda *_: None
main(sys.argv[1:])"""
EACH_MODEL = """import subprocess, sys
for name in ("meta-llama/Llama-3.1-8B-Instruct", "Qwen/Qwen3-32B", "summarise"):
    where = ["--where", f"model={name}"]
    subprocess.run([sys.executable, "-m", "kvreplay", *sys.argv[1:], *where], check=True)"""

REPLAY = "--cache lru:64GB --layout none"
LLAMA = "--model llama-3.1-8b --gpu h100 --max-seqs 256"
COLOCATED = f"{LLAMA} --layout colocated"


class Case(NamedTuple):
    name: str
    program: tuple[str, ...]
    trace: Callable[[], Path] | Path | None
    flags: str = ""
    most: float | None = None
    most_mb: float | None = None
    against: str = YARDSTICK
    once: bool = False

    def command(self) -> list[str]:
        """Builds the trace if need be."""
        trace = self.trace() if callable(self.trace) else self.trace
        return [*self.program, *([str(trace)] if trace else []), *self.flags.split()]


def all_cases() -> list[Case]:
    kvreplay = (sys.executable, "-m", "kvreplay")
    run, talk, whole = (*kvreplay, "run"), big.CONVERSATION, big.big_jsonl
    quarter = partial(big.big_jsonl, 21)
    on_64, on_256 = f"{COLOCATED} --gpus 64 --speedup 4", f"{COLOCATED} --gpus 256 --speedup 32"
    flood = f"{COLOCATED} --gpus 1 --speedup 1e9"
    hybrid = f"{REPLAY} --model qwen3.5-35b-a3b"
    wide = "--model deepseek-v3 --gpu h200 --gpus 512 --tp 8 --ep 8 --attention-dp --speedup 4"
    wide += " --layout colocated"
    agents = "--layout colocated --rate 1"
    plan, sessions = (*kvreplay, "plan"), "--sessions 3000 --duration 10min --model deepseek-v3.2"
    sessions += " --gpu h200 --gpu b200 --gpu gb200 --gpus 512 --slo-ttft 10s --attainment 0.9"
    unsized = (sys.executable, "-c", NO_LOAD_SEARCH, "run")
    two = f"{COLOCATED} --layout 6p2d --slo-ttft 5s"
    plugin = f"{COLOCATED} --router examples.least_prefill.LeastPrefill"
    listener = f"{COLOCATED} --router benchmarks.listener.CountsItsOwn"
    week = Path("traces/week-46.csv.gz")
    gateway = "--serve-as summarise=qwen3-14b:slo-ttft=8s --gpu h100 --growth 10"
    submitting = (sys.executable, "benchmarks/submitting.py")

    def pair(base: Case, name: str, most: float, **changes) -> list[Case]:
        changes = {"most_mb": None} | changes
        return [base, base._replace(name=name, most=most, against=base.name, **changes)]

    return [
        Case(YARDSTICK, (sys.executable, "-c", LOADS_EACH_LINE), whole),
        *pair(
            Case("BIG JSONL, replay", run, whole, REPLAY, 0.2, 170),
            "10 × BIG, replay",
            11,
            most_mb=900,
            trace=partial(big.big_jsonl, 840),
            once=True,
        ),
        Case("BIG, replay of Qwen3.5", run, whole, hybrid, 0.7),
        Case("BIG Parquet, replay", run, big.big_parquet, REPLAY, 0.2, 250),
        *pair(
            Case("conversation, colocated", run, talk, COLOCATED, 0.08),
            "the same in 16-token blocks",
            2,
            trace=big.conversation_16,
        ),
        Case("conversation, 6p2d", run, talk, f"{LLAMA} --layout 6p2d", 0.15),
        *pair(
            Case("BIG, colocated", run, whole, COLOCATED, 0.9, 280),
            "10 × BIG, colocated",
            12,
            most_mb=1500,
            trace=partial(big.big_jsonl, 840),
            once=True,
        ),
        *pair(
            Case("BIG, two layouts, no load search", unsized, whole, two),
            "BIG, two layouts",
            1.15,
            program=run,
        ),
        Case("BIG, a Python router", run, whole, plugin, 2, against="BIG, colocated"),
        Case("BIG, submitted", submitting, whole, "", 3, against="BIG, colocated"),
        Case("conversation, submitted", submitting, talk, "", 3, against="conversation, colocated"),
        Case("BIG, a router that hears all", run, whole, listener, 2.5, against="BIG, colocated"),
        Case("the README's command", run, Path("traces/w600.jsonl"), "--cache lru:64GB", 0.15),
        Case("--help", kvreplay, None, "--help", 0.06),
        Case("BIG, curve", (*kvreplay, "curve"), whole, "", 1.5),
        Case("conversation, plan", plan, talk, f"{LLAMA} --gpus 32", 0.7),
        Case("ten times the demo, plan", plan, Path("traces/w600.jsonl"), "--growth 10", 3),
        Case(
            "three plans, a model each", (sys.executable, "-c", EACH_MODEL, "plan"), week, gateway
        ),
        Case(
            "a plan for three models", plan, week, gateway, 1, against="three plans, a model each"
        ),
        Case("3,000 sessions, plan", plan, big.TRACES / "weka", sessions, 25, once=True),
        *pair(
            Case("64 replicas", run, quarter, on_64),
            "64 replicas, outputs × 10",
            2,
            trace=partial(big.big_jsonl, 21, output_scale=10),
        ),
        *pair(
            Case("256 replicas, round-robin", run, quarter, f"{on_256} --router round-robin"),
            "256 replicas, kv-aware",
            3,
            flags=on_256,
        ),
        Case("512 GPUs in ranks of 8", run, quarter, wide),
        # Twice the size: a quadratic step would take four times as long.
        *pair(
            Case("agents, 50M blocks", run, partial(big.weka_tiled, 50 * 10**6), agents),
            "agents, 100M blocks",
            2.4,
            trace=big.weka_tiled,
        ),
        *pair(
            Case("120,000 waiting", run, partial(big.big_jsonl, 10), flood),
            "240,000 waiting",
            2.4,
            trace=partial(big.big_jsonl, 20),
        ),
        *_peers(),
    ]


def _peers() -> list[Case]:
    peers = []
    if program := shutil.which("kvcache-simulator"):
        flags = "--model qwen3-32b --block-size 512 --budgets-gib 159 --policies lru --no-progress"
        command = (program, "run", "--trace")
        peers.append(Case("peer: kvcache-simulator", command, big.big_jsonl, flags, once=True))
    if find_spec("libcachesim"):
        peers.append(Case("peer: libcachesim", (sys.executable, "-c", LIBCACHESIM), big.big_flat))
    if find_spec("dynamo"):
        command, ours = (sys.executable, "-c", DYNAMO), "conversation, colocated"
        peers.append(Case("peer: Dynamo", command, big.CONVERSATION, against=ours, once=True))
    return peers

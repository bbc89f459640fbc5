"""Records what a broad matrix of commands gives, to show that a change leaves results alone.

    OLD/bin/python benchmarks/matrix.py record before
    NEW/bin/python benchmarks/matrix.py record after
    NEW/bin/python benchmarks/matrix.py compare before after

JSON and Parquet must be equal to the last digit. `compare --text` also shows how the terminal's
output differs. It needs the public data in ../shared.
"""

import argparse
import contextlib
import difflib
import io
import json
import os
import shlex
import shutil
import sys
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import polars as pl

from kvreplay.cli.app import main as kvreplay

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"
T = "traces/w600.jsonl"
TALK = "shared/traces/mooncake/conversation_trace.jsonl"
WEKA = "shared/traces/weka"
LLAMA = "--model llama-3.1-8b --gpu h100"
TIGHT = f"{LLAMA} --gpus 4 --kv-pool 60ktok --speedup 4"
POLICIES = ("lru", "fifo", "lfu", "s3fifo", "radix", "radix-fifo", "radix-lfu")
ROUTERS = ("kv-aware", "round-robin", "least-loaded", "random", "sticky", "cache-aware")
LAYOUTS = "--layout colocated --layout 2p2d --layout 1p3d-conditional"
SWEEP = f"""traces = ["{T}"]
[options]
model = "llama-3.1-8b"
gpu = "h100"
gpus = 4
[grid]
router = ["kv-aware", "sticky"]
cache = ["lru:4GB", "radix:200GB"]
layout = ["colocated", "1p3d", "9p9d", "none"]
"""


def runs() -> Iterator[str]:
    for router in (*ROUTERS, "examples.least_prefill.LeastPrefill"):
        yield f"{T} {TIGHT} {LAYOUTS} --router {router}"
        yield f"{T} {TIGHT} {LAYOUTS} --router {router} --tier host:4GB --tier s:20GB:5GB/s:shared"
    queues = (
        "fcfs",
        "longest-prefix",
        "shortest-job",
        "examples.earliest_deadline.EarliestDeadline",
    )
    for scheduler, queue in product(("vllm", "sglang"), queues):
        yield f"{T} {TIGHT} {LAYOUTS} --speedup 12 --scheduler {scheduler} --queue {queue}"
    yield f"{T} {TIGHT} {LAYOUTS} --scheduler sglang --cost roofline"
    for policy in (*POLICIES, "examples.keep_long_prompts.KeepLongPrompts"):
        yield f"{T} {TIGHT} {LAYOUTS} --cache {policy}:4GB --cache optimal:4GB --cache infinite"
    for flags in (
        "--tier ssd:40GB:7GB/s:write-through --ttl 20s",
        "--cache infinite --partial-blocks --warmup 0.3",
        "--cache lru:100GB --overlap-transfer --link 10GB/s --conditional-tokens 600",
        "--concurrency 24",
        "--concurrency 8 --follow-turns",
        "--follow-turns --growth 2.5 --seed 3",
        "--growth 0.4 --kv-pool 12ktok",
        "--cost examples.linear_cost.LinearCost",
        "--cost simple",
        "--draft-tokens 3 --max-seqs 8 --max-batch-tokens 1024",
    ):
        yield f"{T} {TIGHT} {LAYOUTS} {flags}"
    for flags in (
        "--cache lru:64GB",
        "--layout none",
        "--prefill-tp 2 --decode-tp 4 --cache lru:100GB",
        "--layout 1p1d --prefill-tp 4 --decode-tp 4 --slo-ttft 500ms --slo-tpot 8ms --speedup 0.2",
        "--model gpt-oss-120b --gpu h100 --tp 2",
        "--model qwen3.5-35b-a3b --gpu h200 --kv-dtype fp8",
        "--model llama-4-scout --gpu b200 --cp 2",
        "--model deepseek-v3.2 --gpu h200 --gpus 16 --tp 8 --ep 8 --attention-dp",
        "--model deepseek-v3 --gpu h200 --gpus 40 --ep 8 --decode-tp 32 --layout 1p1d",
        "--model qwen3-32b --gpu h100 --tp 2 --decode-tp 4 --kv-pool 200ktok",
    ):
        yield f"{T} {flags}"
    yield f"{TALK} {LLAMA} --layout colocated --layout 6p2d --spread-ties"
    yield f"{WEKA} --layout colocated --layout 4p4d-conditional --follow-turns --growth 2 --rate 1"
    yield f"shared/traces/azure {LLAMA} --gpus 2"


def plans() -> Iterator[str]:
    yield f"{T} --gpus 8 --slo-ttft 2s"
    yield f"{T} {LLAMA} --gpu h20 --gpus 6 --price h100=3 --price h20=1 --speedup 5 --tp 1 --tp 2"
    yield f"{T} {LLAMA} --gpus 6 --tp 1 --decode-tp 1 --decode-tp 2 --tier host:50GB --speedup 8"
    yield f"{T} {LLAMA} --gpus 2 --slo-ttft 30ms"
    yield f"{T} {LLAMA} --gpus 2 --speedup 60"
    yield f"{T} {LLAMA} --gpus 4 --concurrency 64 --cache lru --cache radix:8GB --tp 1"
    yield "shared/cases/engine/never_fits.jsonl --block-size 512 --tp 1 --kv-pool 20ktok --gpus 4"


def commands() -> Iterator[str]:
    """OUT stands for a folder or file of the command's own."""
    for number, flags in enumerate(runs()):
        yield f"run {flags} --json" + (" --out OUT" if number % 4 == 0 else "")
    yield f"run {T} {TIGHT} {LAYOUTS} --json --out OUT --timeline 20s:25s"
    yield from (f"plan {flags} --workers 1 --json --out OUT" for flags in plans())
    yield f"curve {T} --cache optimal --cache radix:8GB --target 0.8 --json --out OUT"
    yield f"curve {WEKA} --partial-blocks --warmup 0.2 --json --out OUT"
    yield "sweep sweep.toml --workers 2 --json --out OUT"
    yield "report run-0"
    traces = sorted(path.name for path in (SHARED / "traces").iterdir())
    logs = sorted(path.name for path in (SHARED / "cases" / "logs").iterdir())
    for source in (
        T,
        *(f"shared/traces/{n}" for n in traces),
        *(f"shared/cases/logs/{n}" for n in logs),
    ):
        yield f"inspect {source} --json"
        yield f"convert {source} --out OUT.parquet"
    yield f"convert {T} --start 1min --sample 0.5 --regroup 1024 --out OUT.jsonl"
    for workload in ("agentic", "chat", "shared-prefix"):
        yield f"synth --workload {workload} --conversations 40 --out OUT.jsonl"
    for table in ("", "decode", "prefill", "threshold", "step", "attention", "gemm"):
        yield f"roofline {table} --gpu h100 --json"
    yield from ("models --json", "gpus --json")
    more = sorted((SHARED / "measurements" / "more").glob("*.csv"))
    for name in ("end_to_end.csv", *(f"more/{path.name}" for path in more)):
        yield f"validate shared/measurements/{name} --json"
    yield "calibrate shared/measurements/more/mooncake_pd.csv --out OUT.json --json"


def execute(command: str) -> tuple[object, str, str]:
    out, err, status = io.StringIO(), io.StringIO(), None
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            kvreplay(shlex.split(command))
        except SystemExit as stop:
            status = stop.code or 0
    return status, out.getvalue(), err.getvalue()


def record(folder: Path) -> None:
    """Commands run inside the folder, so that the paths in two records are the same."""
    folder.mkdir(parents=True)
    for name in ("traces", "examples"):
        shutil.copytree(ROOT / name, folder / name)
    (folder / "shared").symlink_to(SHARED)
    (folder / "sweep.toml").write_text(SWEEP)
    os.chdir(folder)
    for number, pattern in enumerate(commands()):
        name = f"{pattern.split()[0]}-{number}"
        command = pattern.replace("OUT", name)
        status, out, err = execute(command)
        found = json.loads(out) if "--json" in command and out else None
        facts = {"command": command, "status": status, "stderr": err, "json": found}
        Path(f"{name}.record.json").write_text(json.dumps(facts))
        is_slow = "end_to_end" in command or name.startswith("calibrate")
        if "--json" in command and not is_slow:
            plain = command.partition(" --json")[0] + (" --details" if name == "run-0" else "")
            Path(f"{name}.txt").write_text(execute(plain)[1])


def differences(old: object, new: object, place: str = "") -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from differences(old.get(key, "absent"), new.get(key, "absent"), f"{place}.{key}")
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, f"{place}[{index}]")
    elif old != new:
        yield f"{place}: {old!r:.400} -> {new!r:.400}"


def content(path: Path) -> object:
    if not path.exists():
        return "absent"
    if path.suffix == ".parquet":
        table = pl.read_parquet(path)
        command = pl.read_parquet_metadata(path).get("kvreplay.command")
        return {"types": str(table.schema), "command": command} | table.to_dict(as_series=False)
    return json.loads(path.read_text()) if path.suffix == ".json" else path.read_text()


def compare(old: Path, new: Path, text: bool) -> int:
    # A sweep's points are named by a digest of the source, so their names always differ.
    patterns = ("*.json*", "*.parquet", "*-*/*.json", "*-*/*.parquet", "*-*/*.csv")
    names = {p.relative_to(top) for top in (old, new) for each in patterns for p in top.glob(each)}
    changed = 0
    for name in sorted(names):
        before = content(old / name)
        if found := list(differences(before, content(new / name))):
            changed += 1
            command = before.get("command") if isinstance(before, dict) else None
            print(f"{name}: {len(found):,} differences, from {command}", *found[:3], sep="\n  ")
    for path in sorted(old.glob("*.txt")) if text else ():
        lines = [(top / path.name).read_text().splitlines(keepends=True) for top in (old, new)]
        sys.stdout.writelines(difflib.unified_diff(*lines, path.name, path.name, n=0))
    print(f"{changed:,} of {len(names):,} files differ")
    return 1 if changed else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=("record", "compare"))
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--text", action="store_true")
    arguments = parser.parse_args()
    if arguments.action == "record":
        record(*arguments.folders)
    else:
        sys.exit(compare(*arguments.folders, arguments.text))

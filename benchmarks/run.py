"""Times whole processes against the yardstick, in one run.

    python benchmarks/run.py [--repeats N] [WORD...]

With words, only the cases whose names contain one of them run, with those they are compared to.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from cases import YARDSTICK, all_cases

ROOT = Path(__file__).resolve().parents[1]


def measure(command: list[str]) -> tuple[float, float]:
    """Seconds, and the peak resident MB of its largest process."""
    start = time.perf_counter()
    with open(os.devnull, "w") as nowhere:
        child = subprocess.Popen(command, stdout=nowhere, stderr=subprocess.PIPE, cwd=ROOT)
        errors = child.stderr.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{' '.join(command)} failed:\n{errors.decode()}")
    per_mb = 1e6 if sys.platform == "darwin" else 1e6 / 1024
    return time.perf_counter() - start, usage.ru_maxrss / per_mb


def warm(command: list[str]) -> None:
    """Read its trace first, so that no case waits for the disk."""
    for path in (ROOT / word for word in command if word.endswith((".jsonl", ".parquet"))):
        with path.open("rb") as file:
            while file.read(2**20):
                pass


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    subprocess.run([sys.executable, "-m", "kvreplay", "--version"], check=True)

    cases = all_cases()
    asked = [c for c in cases if any(word in c.name for word in arguments.words or [""])]
    needed = {YARDSTICK} | {case.name for case in asked} | {case.against for case in asked}
    cases = [case for case in cases if case.name in needed]
    # Inputs are built elsewhere: a child's peak memory starts from its parent's.
    with ProcessPoolExecutor(1, get_context("spawn")) as builder:
        commands = {case.name: builder.submit(case.command).result() for case in cases}

    runs = {case.name: [] for case in cases}
    for repeat in range(arguments.repeats):
        for case in cases:
            if repeat == 0 or not case.once:
                warm(commands[case.name])
                runs[case.name].append(measure(commands[case.name]))
    seconds = {name: statistics.median(s for s, _ in each) for name, each in runs.items()}

    print("| case | seconds | ratio | to | at most | peak MB | at most |")
    print("|---|--:|--:|---|--:|--:|--:|")
    for case in cases:
        ratio = seconds[case.name] / seconds[case.against]
        peak_mb = max(mb for _, mb in runs[case.name])
        most, most_mb = _limit(ratio, case.most), _limit(peak_mb, case.most_mb)
        print(
            f"| {case.name} | {seconds[case.name]:.2f} | {ratio:.3g} | {case.against} | {most} "
            f"| {peak_mb:,.0f} | {most_mb} |"
        )


def _limit(value: float, most: float | None) -> str:
    return "" if most is None else f"{most:g}" + " (missed)" * (value > most)


if __name__ == "__main__":
    main()

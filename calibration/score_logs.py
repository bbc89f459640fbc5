"""Fits a profile to each SGLang log of agentic_kimi, and scores it on the five other loads.

Usage: python calibration/score_logs.py ../shared/measurements
"""

import gzip
import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from public import AGENT_LOADS, agent_options

from kvreplay.fit.calibration.calibrate import calibrate
from kvreplay.fit.calibration.inputs import Inputs
from kvreplay.fit.compare.agreement import agreements
from kvreplay.fit.compare.log import ServedLog


def served_log(folder):
    """The block ids and the observed times are in two files, row by row."""
    options, _ = agent_options(folder, "sglang")
    with (
        gzip.open(folder / "trace.jsonl.gz") as trace,
        (folder / "requests_sglang.jsonl").open() as observed,
        TemporaryDirectory() as scratch,
    ):
        pairs = zip(map(json.loads, trace), map(json.loads, observed), strict=True)
        rows = (row | {name: seen[name] for name in ("ttft_ms", "e2e_ms")} for row, seen in pairs)
        log = Path(scratch, "log.jsonl")
        log.write_text("\n".join(map(json.dumps, rows)))
        return ServedLog(log, options)


def errors_of_means(log, profile):
    found = agreements(log.observed, log.predict(profile), log.measured)
    return [found.ttft_ms.error_of_mean, found.tpot_ms.error_of_mean]


def main(measurements):
    logs = {
        load: served_log(Path(measurements, "agentic_kimi", f"c{load}")) for load in AGENT_LOADS
    }
    print("| fitted to | TTFT, median | worst | TPOT, median | worst |\n|---|--:|--:|--:|--:|")
    for fitted in (None, *AGENT_LOADS):
        profile = fitted and calibrate(Inputs([], [], [logs[fitted]], [])).profile
        errors = np.abs(
            [errors_of_means(logs[load], profile) for load in AGENT_LOADS if load != fitted]
        )
        cells = [f"{sum_up(each):.1%}" for each in errors.T for sum_up in (np.median, np.max)]
        print(f"| {f'{fitted} clients' if fitted else 'nothing'} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main(sys.argv[1])

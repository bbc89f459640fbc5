"""Fits a profile to each SGLang log of agentic_kimi, and scores it on the five other loads.

Usage: python calibration/score_logs.py ../shared/measurements
"""

import gzip
import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from kvreplay.analysis.calibration.calibrate import calibrate
from kvreplay.analysis.calibration.inputs import Inputs
from kvreplay.analysis.compare.agreement import agreements
from kvreplay.analysis.compare.log import ServedLog

LOADS = (4, 8, 16, 32, 64, 128)


def served_log(folder):
    """The block ids and the observed times are in two files, row by row."""
    meta = json.loads((folder / "meta.json").read_text())
    options = {name: meta[name] for name in ("model", "gpu", "tp", "dtype", "kv_dtype", "max_seqs")}
    options |= {"gpus": meta["tp"], "block_size": meta["block_size"], "engine": "sglang"}
    options |= {"kv_pool": f"{meta['engines']['sglang']['kv_pool_tokens']}tok"}
    with (
        gzip.open(folder / "trace.jsonl.gz") as trace,
        (folder / "requests_sglang.jsonl").open() as observed,
        TemporaryDirectory() as scratch,
    ):
        pairs = zip(map(json.loads, trace), map(json.loads, observed), strict=True)
        rows = (row | {name: seen[name] for name in ("ttft_ms", "e2e_ms")} for row, seen in pairs)
        log = Path(scratch, "log.jsonl")
        log.write_text("\n".join(map(json.dumps, rows)))
        return ServedLog(log, options | {"follow_turns": True, "shared_ids": True})


def errors_of_means(log, profile):
    found = agreements(log.observed, log.predict(profile), log.measured)
    return [found.ttft_ms.error_of_mean, found.tpot_ms.error_of_mean]


def main(measurements):
    logs = {load: served_log(Path(measurements, "agentic_kimi", f"c{load}")) for load in LOADS}
    print("| fitted to | TTFT, median | worst | TPOT, median | worst |\n|---|--:|--:|--:|--:|")
    for fitted in (None, *LOADS):
        profile = fitted and calibrate(Inputs([], [], [logs[fitted]], [])).profile
        errors = np.abs([errors_of_means(logs[load], profile) for load in LOADS if load != fitted])
        cells = [f"{sum_up(each):.1%}" for each in errors.T for sum_up in (np.median, np.max)]
        print(f"| {f'{fitted} clients' if fitted else 'nothing'} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main(sys.argv[1])

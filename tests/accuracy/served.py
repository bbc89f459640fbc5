"""Logs that the simulator itself served, so that what was observed has a known cause."""

import json
import random

import msgspec
from msgspec.structs import replace

import kvreplay
from kvreplay.cost.calibration import calibrated
from kvreplay.cost.catalogue.lookup import load_gpu

DEPLOYMENT = {"model": "qwen3-8b", "gpu": "h100", "gpus": 1, "tp": 1}
FLAGS = [word for name, value in DEPLOYMENT.items() for word in (f"--{name}", value)]


def requests(count=120, rate=4.0, seed=0):
    """Prompts of many lengths, each of which begins with a part of one of a few documents."""
    draw, now_ms, rows = random.Random(seed), 0, []
    for number in range(count):
        now_ms += round(1000 * draw.expovariate(rate))
        document, shared, own = draw.randrange(4), draw.randrange(80), draw.randrange(1, 60)
        ids = [document * 1000 + block for block in range(shared)]
        ids += [10_000 + number * 100 + block for block in range(own)]
        lengths = {"input_length": 64 * len(ids), "output_length": draw.randrange(2, 80)}
        rows.append({"timestamp": now_ms, **lengths, "block_size": 64, "hash_ids": ids})
    return rows


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def served(path, rows=None, keep=("ttft_ms", "e2e_ms", "cached_tokens"), **options):
    rows = requests() if rows is None else rows
    result = kvreplay.run(write(path, rows), **{"layout": "colocated", **DEPLOYMENT, **options})
    (seen,) = result.latencies.values()
    seen = seen.rename({"hit_tokens": "cached_tokens"}).select(keep).to_dicts()
    return write(path, [row | each for row, each in zip(rows, seen, strict=True)])


def profile_with(path, **factors):
    default = calibrated(load_gpu("h100"))
    values = {name: getattr(default.engine, name) * by for name, by in factors.items()}
    path.write_bytes(
        msgspec.json.encode(replace(default, engine=replace(default.engine, **values)))
    )
    return str(path)

"""Measurements that the simulator itself makes, on an engine that is slower than the default."""

import csv

from msgspec.structs import asdict, replace

from kvreplay.cost.calibration import calibrated
from kvreplay.cost.catalogue.lookup import load_gpu
from kvreplay.fit.calibration.benchmark import build_benchmarks
from kvreplay.fit.calibration.measurement import Measurement

DEFAULT = calibrated(load_gpu("h100"))
SLOWER = replace(
    DEFAULT,
    engine=replace(
        DEFAULT.engine,
        compute_scale=1.8,
        weight_read_scale=1.25,
        sequence_s=30e-6,
        front_end_s=0.04,
    ),
)


def row(**changes):
    usual = {"model": "llama-3.1-8b", "gpu": "h100", "concurrency": 4, "isl": 512, "osl": 32}
    return Measurement(**usual | {"len_range_ratio": 0.8, "tpot_mean_ms": 1.0} | changes)


def predict(*rows, cost="calibrated"):
    (trial,), skipped = build_benchmarks(rows)
    assert not skipped
    return trial.predict(cost)


def measured(cost=SLOWER, **changes):
    (figures,) = predict(row(**changes), cost=cost)
    return row(**changes, **{m: figures[m] for m in ("ttft_mean_ms", "tpot_mean_ms")})


def write_csv(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, Measurement.__struct_fields__)
        writer.writeheader()
        writer.writerows(map(asdict, rows))
    return path

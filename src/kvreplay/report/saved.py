"""The files that `--out` writes."""

import json
from pathlib import Path

import polars as pl

from kvreplay.analysis.curve import Curve
from kvreplay.analysis.result import Result
from kvreplay.analysis.summary import SCHEMA_VERSION
from kvreplay.files import whole_file, write_whole


def write_parquet(frame: pl.DataFrame, path: Path) -> None:
    with whole_file(path) as temporary:
        frame.write_parquet(temporary, metadata={"kvreplay.schema_version": str(SCHEMA_VERSION)})


def save_run(result: Result, folder: Path) -> None:
    write_parquet(result.requests, folder / "requests.parquet")
    if frames := [
        f.select(pl.lit(n).alias("layout"), pl.all()) for n, f in result.latencies.items()
    ]:
        write_parquet(pl.concat(frames), folder / "latencies.parquet")
    write_whole(folder / "summary.json", json.dumps(result.to_dict(), indent=2) + "\n")


def save_curve(curve: Curve, folder: Path) -> None:
    write_parquet(curve.corners, folder / "curve.parquet")
    write_whole(folder / "summary.json", json.dumps(curve.to_dict(), indent=2) + "\n")

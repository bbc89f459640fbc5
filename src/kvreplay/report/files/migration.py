"""Upgrades results that an earlier release saved, adding the figures that reports now read."""

from copy import deepcopy
from typing import Any

import polars as pl

from kvreplay.files.saved import LATENCIES
from kvreplay.words.notices import UNCODED


def migrated(saved: dict[str, Any]) -> dict[str, Any]:
    if "notices" in saved:
        return saved
    summary = deepcopy(saved)
    summary["notices"] = [{"code": UNCODED, "message": each} for each in summary["warnings"]]
    for layout in summary.get("serving", ()):
        _migrate_layout(layout, summary["settings"]["gpu"])
    for choice in filter(None, map(summary.get, ("winner", "colocated", "pd"))):
        if "price_per_hour" not in (layout := choice["serving"]):  # 0.1.0 priced a plan as it ran
            layout |= {"price_per_hour": choice["price_per_hour"], "priced_at_speedup": 1.0}
            layout["price_per_million_tokens"] = choice["price_per_million_tokens"]
        _migrate_layout(layout, choice["gpu"])
    if "window" in (settings := summary.get("settings") or {}) and settings["window"] is None:
        settings["window"] = "none"  # the default then
    return summary


def migrated_table(name: str, frame: pl.LazyFrame, summary: dict[str, Any]) -> pl.LazyFrame:
    if name != LATENCIES or "measured" in frame.collect_schema():
        return frame
    warmup = summary["trace"]["requests"] - summary["trace"]["measured_requests"]
    return frame.with_columns(measured=pl.col("request") >= warmup)


def _migrate_layout(layout: dict[str, Any], gpu: str) -> None:
    layout["judged_attainment"] = layout["slo_attainment"]  # by which it was ranked
    layout.setdefault("gpu_hours", layout["gpus"] * layout["duration_s"] / 3600)
    if hourly := layout.get("price_per_hour"):
        layout["cost"] = hourly * layout["duration_s"] / 3600
        rates = (layout.get(f"{kind}_tokens_per_s_per_gpu") or 0 for kind in ("input", "output"))
        tokens = 3600 * layout["gpu_hours"] * sum(rates)
        as_run = 1e6 * layout["cost"] / tokens if tokens else layout["price_per_million_tokens"]
        layout["price_per_million_tokens_as_run"] = as_run
    for pool in layout["pools"]:
        pool.setdefault("gpu", gpu)

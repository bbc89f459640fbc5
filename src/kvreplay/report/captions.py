"""Phrases about a run or a plan that the terminal and the pages share."""

from collections.abc import Mapping
from typing import Any

from kvreplay.analysis.plan.summary import SearchCounts
from kvreplay.analysis.summary import PoolFigures
from kvreplay.formatting import counted, size
from kvreplay.serving.slo import Slo


def search_counts(search: SearchCounts) -> str:
    return (
        f"{counted(search.deployments, 'deployment')} ({search.simulated:,} simulated to the end, "
        f"{search.stopped_early:,} stopped early, {search.pruned:,} ruled out by a bound, "
        f"{search.dearer:,} skipped as they cost more than the best of their kind)"
    )


def slo_of(settings: Mapping[str, Any]) -> Slo:
    return Slo.parse(settings["slo_ttft"], settings["slo_tpot"])


def describe_stores(pool: PoolFigures) -> str:
    """One replica's room for prefixes."""
    parts = []
    for store in pool.stores:
        name = "HBM" if store.name == "hbm" else store.name
        parts.append(f"{size(store.capacity_bytes)} in {name}{' (shared)' if store.shared else ''}")
    return " and ".join(parts)

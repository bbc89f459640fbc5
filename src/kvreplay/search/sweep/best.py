"""Which point of a sweep is best, and why."""

from kvreplay.experiment.experiment import Experiment
from kvreplay.experiment.target import Target, rank
from kvreplay.search.sweep.grid import SweepGrid, label
from kvreplay.search.sweep.summary import SweepRow
from kvreplay.words.formatting import amount, counted, given_share, share

# With one of these in the grid, the most attainment is only the lightest load on each GPU.
_LOAD_AXES = {"speedup", "growth", "concurrency", "sessions", "rate", "gpus"}


def best_point(rows: list[SweepRow], grid: SweepGrid) -> tuple[SweepRow | None, str]:
    """With the sweep's sentence."""
    failed = sum(row.error is not None for row in rows)
    tally = f" {failed:,} of {len(grid):,} points failed." if failed else ""

    def place(row: SweepRow) -> str:
        parts = [row.trace if len(grid.sources) > 1 else "", label(row.options), row.layout or ""]
        return ", ".join(filter(None, parts)) or row.trace

    def target(row: SweepRow) -> Target:
        experiment = grid.setups[row.point % len(grid.setups)].experiment
        assert isinstance(experiment, Experiment)
        return experiment.target

    served = [row for row in rows if row.best]
    meeting = [r for r in served if target(r).meets(r.score)]
    varies_load = any(len(grid.axes[name]) > 1 for name in _LOAD_AXES & grid.axes.keys())
    if varies_load and meeting:
        best = max(meeting, key=_value)
        return best, (
            f"Of the points where {given_share(target(best).attainment)} meet the SLO, the one "
            f"that makes most of its GPUs is {place(best)}: "
            f"{amount(best.output_tokens_per_s_per_gpu)} output tokens a second for each.{tally}"
        )
    if served:
        best = min(served, key=lambda row: rank(row.score, cost=row.gpus_used or 0))
        caveat = ", though every point is overloaded" if best.overloaded else ""
        attained = share(best.judged_attainment)
        attained += f" in the worst {groups}" if (groups := target(best).groups) else ""
        lead = f"The best SLO attainment is {attained}{caveat}, at {place(best)}."
        if varies_load:
            lead = f"At no load do {given_share(target(best).attainment)} meet the SLO. {lead}"
        if alike := sum(_overlap(best, row) for row in served if row is not best):
            lead += f" Its interval overlaps that of {counted(alike, 'other point')}."
        return best, lead + tally
    if replayed := [row for row in rows if row.cache_hit_rate is not None]:
        best = max(replayed, key=lambda row: row.cache_hit_rate or 0)
        return best, f"The best hit rate is {share(best.cache_hit_rate)}, at {place(best)}.{tally}"
    return None, f"No point has an SLO attainment or a hit rate.{tally}"


def _value(row: SweepRow) -> float:
    """Output for each GPU or, with prices, for the money."""
    gpu_price = row.price_per_hour / row.gpus_used if row.price_per_hour and row.gpus_used else 1
    return (row.output_tokens_per_s_per_gpu or 0) / gpu_price


def _overlap(one: SweepRow, other: SweepRow) -> bool:
    ours, theirs = (row.intervals.get("judged_attainment") for row in (one, other))
    return bool(ours and theirs and ours[0] <= theirs[1] and theirs[0] <= ours[1])

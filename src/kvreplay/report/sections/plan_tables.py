"""The tables of a plan."""

from collections.abc import Callable
from itertools import groupby

from kvreplay.evaluate.summary import PoolLoad
from kvreplay.report.sections.run_tables import class_tables, price_note
from kvreplay.report.sections.stated import Stated
from kvreplay.report.tables import Row, Table, latencies, table
from kvreplay.search.plan.summary import Candidate, Choice, PlanSummary
from kvreplay.words.formatting import UNKNOWN, amount, count, duration, price, share, size

_MOST_PERIODS = 48
FAMILY_NAMES = {"colocated": "Colocated", "pd": "Split (PD)"}


def plan_class_tables(plan: PlanSummary) -> list[Table]:
    return class_tables({choice.layout: choice.serving for choice in plan.choices})


def attained(plan: PlanSummary, attainment: float | None) -> str:
    return share(attainment, Stated.of(plan.settings).attainment)


def frontier_table(plan: PlanSummary) -> Table:
    return _candidates_table(plan, "deployment", plan.frontier)


def gpu_tables(plan: PlanSummary) -> list[Table]:
    """One table, or none if there is one kind of GPU."""
    best = _candidates_table(plan, "the best for each GPU", plan.by_gpu)
    return [best] if len(plan.by_gpu) > 1 else []


def _candidates_table(plan: PlanSummary, title: str, candidates: list[Candidate]) -> Table:
    rows = []
    for each in candidates:
        cells = [each.name, price(each.price_per_hour), attained(plan, each.judged_attainment)]
        if plan.winner is not None and each.name == plan.winner.name:
            rows.append(Row(cells, "chosen", "good"))
        else:
            rows.append(Row(cells, "overloaded", "bad") if each.overloaded else Row(cells))
    is_worst = any(each.worst_attainment is not None for each in candidates)
    whole = Table(
        [title, "price an hour", "meet the SLO" + (", at worst" if is_worst else "")], rows
    )
    return whole if Stated.of(plan.settings).price else whole.without("price an hour")


def periods_table(plan: PlanSummary) -> Table:
    """Neighbours that need the same are one row."""
    rows = []
    for replicas, alike in groupby(plan.periods, key=lambda period: period.replicas):
        periods = list(alike)
        span = f"{duration(periods[0].start_s)} to {duration(periods[-1].end_s)}"
        requests = count(sum(period.requests for period in periods))
        rows.append([span, requests, " + ".join(map(count, replicas)), count(periods[0].gpus)])
    header, shown = ["from the first arrival", "requests", "replicas", "GPUs"], rows[:_MOST_PERIODS]
    caption = f"These are the first {len(shown)}; --json has every period." * (shown != rows)
    return table(header, shown, caption=caption)


def choices_table(plan: PlanSummary) -> Table:
    """Colocated beside split. A row that is unknown for both is left out."""

    def outcome(choice: Choice) -> str:
        if choice == plan.winner:
            return "chosen"
        if choice.meets_slo:
            return "meets the target"
        return "overloaded" if choice.overloaded else "misses the target"

    def headroom(choice: Choice) -> str:
        if (room := choice.headroom) is None:
            return UNKNOWN
        breaks = "" if room.breaks_at is None else f", breaks at {room.breaks_at:,g}×"
        return f"holds at {room.holds_at:,g}×{breaks}"

    def at_peak(shown: Callable[[PoolLoad], str]) -> Callable[[Choice], str]:
        return lambda c: (
            " / ".join(shown(pool.peak_load) for pool in c.serving.pools if pool.peak_load)
            or UNKNOWN
        )

    def written(choice: Choice) -> str:
        by_tier = choice.serving.written_bytes_by_tier
        return ", ".join(f"{size(each)} to {name}" for name, each in by_tier.items()) or UNKNOWN

    window = Stated.of(plan.settings).window_words
    measures: dict[str, Callable[[Choice], str]] = {
        "deployment": lambda c: c.name,
        "outcome": outcome,
        "meet the SLO": lambda c: attained(plan, c.slo_attainment),
        f"in the worst {window}": lambda c: attained(plan, c.serving.worst_window_attainment),
        "at worst, in all that it must survive": lambda c: attained(plan, c.worst_attainment),
        "headroom": headroom,
        "limited by": lambda c: (c.limit.cause or "nothing").replace("_", " "),
        "TTFT p50 / p99": lambda c: latencies(c.serving.ttft_ms.p50, c.serving.ttft_ms.p99),
        "TPOT p50 / p99": lambda c: latencies(c.serving.tpot_ms.p50, c.serving.tpot_ms.p99),
        "hit rate": lambda c: share(c.serving.hit_rate),
        "output tokens/s a GPU": lambda c: amount(c.serving.output_tokens_per_s_per_gpu),
        "tokens/s a user": lambda c: amount(c.serving.tokens_per_s_per_user),
        "GPU-hours": lambda c: amount(c.serving.gpu_hours),
        "GPUs busy": lambda c: " / ".join(share(pool.busy) for pool in c.serving.pools),
        "compute roof, at the peak": at_peak(lambda load: share(load.compute_roof)),
        "bandwidth roof": at_peak(lambda load: share(load.bandwidth_roof)),
        "KV in use": at_peak(lambda load: share(load.kv_used)),
        "decode batch": at_peak(lambda load: amount(load.decode_batch)),
        "written to tiers": written,
        "price an hour": lambda c: price(c.price_per_hour),
        "price of a million tokens": lambda c: price(c.price_per_million_tokens),
        "of a million output tokens": lambda c: price(c.price_per_million_output_tokens),
    }
    choices = plan.choices
    rows = [Row([name, *map(measure, choices)]) for name, measure in measures.items()]
    return Table(
        ["", *(FAMILY_NAMES[choice.family] for choice in choices)],
        [row for row in rows if set(row.cells[1:]) != {UNKNOWN}],
        labels=1 + len(choices),
        best_column=next((n for n, c in enumerate(choices, 1) if c == plan.winner), None),
        caption=price_note(choice.serving for choice in choices),
    )

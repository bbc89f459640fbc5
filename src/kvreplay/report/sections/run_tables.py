"""The tables of a run, some of which a plan shows too."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from msgspec import structs

from kvreplay.evaluate.summary import (
    Hits,
    LatencyShares,
    PoolFigures,
    Serving,
    Summary,
    gpu_names,
    loss_causes,
    merit,
)
from kvreplay.report.sections.stated import Stated
from kvreplay.report.tables import Row, Table, latencies, meter, store_name, table
from kvreplay.words.formatting import amount, count, duration, latency, price, share, size

_MOST_CLASSES = 12
_MOST_LOAD = "most\nload"
AT_WORST = "at\nworst"
GOODPUT = "goodput,\nrequests/s"


def cache_table(summary: Summary) -> Table:
    prefills = summary.trace.measured_requests

    def cells(hits: Hits) -> list[str]:
        bound = hits.memory_bound_prefills
        return [
            share(hits.hit_rate),
            count(prefills - bound),
            f"{bound:,} ({share(bound / prefills)})",
        ]

    rows = [
        [cache.spec, size(cache.capacity_bytes), count(cache.capacity_blocks), *cells(cache)]
        for cache in summary.caches
    ]
    header = [
        "cache",
        "size",
        "blocks",
        "hit rate",
        "compute-bound\nprefills",
        "memory-bound\nprefills",
    ]
    return table(header, [*rows, ["ceiling", size(None), "", *cells(summary.ceiling)]])


def leading(layouts: Sequence[Serving], most: int) -> list[Serving]:
    """The best layouts, always with the colocated one, in their own order."""
    ranked = sorted(layouts, key=lambda layout: (len(layout.pools) > 1, merit(layout)))
    chosen = {layout.layout for layout in ranked[:most]}
    return [layout for layout in layouts if layout.layout in chosen]


def contenders(layouts: Sequence[Serving], few: int) -> list[Serving]:
    """All the layouts if they are few, or else the best of each kind."""
    kinds = {
        (len(each.pools), each.layout.endswith("conditional")): each.layout
        for each in sorted(layouts, key=merit, reverse=True)
    }
    return [each for each in layouts if len(layouts) <= few or each.layout in kinds.values()]


def layout_table(layouts: Sequence[Serving]) -> Table:
    best, rows = min(layouts, key=merit), []
    for layout in layouts:
        ttft, tpot, completed = layout.ttft_ms, layout.tpot_ms, layout.completed
        cells = [
            layout.layout,
            meter(layout.slo_attainment),
            share(layout.judged_attainment),
            "" if layout.max_load is None else _most_load(layout),
            *map(latency, (ttft.p50, ttft.p99, tpot.p50, tpot.p99, layout.e2e_ms.p90)),
            share(layout.hit_rate),
            share(layout.memory_bound_prefills / completed if completed else None),
            amount(layout.goodput_rps),
        ]
        if layout.overloaded:
            rows.append(Row(cells, "best, overloaded" if layout is best else "overloaded", "bad"))
        elif layout is best and completed and len(layouts) > 1:
            rows.append(Row(cells, "best", "good"))
        else:
            rows.append(Row(cells))
    times = ["TTFT\np50", "TTFT\np99", "TPOT\np50", "TPOT\np99", "end to\nend p90"]
    header = [
        "layout",
        "meet the\nSLO",
        AT_WORST,
        _MOST_LOAD,
        *times,
        "hit\nrate",
        "mem-bound\nprefills",
    ]
    whole = Table([*header, GOODPUT], rows)
    has_groups = any(each.judged_attainment != each.slo_attainment for each in layouts)
    whole = whole if any(each.max_load for each in layouts) else whole.without(_MOST_LOAD)
    return whole if has_groups else whole.without(AT_WORST)


def _most_load(layout: Serving) -> str:
    return f"{'>' * layout.max_load_is_least}{amount(layout.max_load)}×"


def price_note(layouts: Iterable[Serving]) -> str:
    """A caption on the prices' units; empty without prices."""
    speedups = {each.priced_at_speedup for each in layouts if each.price_per_hour}
    load = "this run's load" if speedups - {None} == {1} else "the most load that the SLO allows"
    note = f"Prices are in the currency of --price. Tokens are in and out. Full load is {load}."
    return note if speedups else ""


def throughput_tables(layouts: Sequence[Serving], stated: Stated) -> list[Table]:
    """What each layout gives, and how hard its pools work."""
    at_worst = f"meet the SLO in\nthe worst {stated.window_words}"
    measures: dict[str, Callable[[Serving], str]] = {
        at_worst: lambda s: share(s.worst_window_attainment),
        "output\ntokens/s\na GPU": lambda s: amount(s.output_tokens_per_s_per_gpu),
        "input\ntokens/s\na GPU": lambda s: amount(s.input_tokens_per_s_per_gpu),
        "tokens/s\na user": lambda s: amount(s.tokens_per_s_per_user),
        "GPU-hours": lambda s: amount(s.gpu_hours),
    }
    if any(each.price_per_hour for each in layouts):
        measures |= {
            "price\nan hour": lambda s: price(s.price_per_hour),
            "cost of\nthe run": lambda s: price(s.cost),
            "a million\ntokens,\nas run": lambda s: price(s.price_per_million_tokens_as_run),
            "at full\nload": lambda s: price(s.price_per_million_tokens),
            "which is\nthis many\ntimes the load": lambda s: amount(s.priced_at_speedup),
        }
    for tier in dict.fromkeys(name for each in layouts for name in each.written_bytes_by_tier):
        measures[f"written\nto {tier}"] = partial(_written, tier)
    rows = [Row([each.layout, *(cell(each) for cell in measures.values())]) for each in layouts]
    loads = [
        [
            each.layout,
            pool.role,
            *map(share, (load.busy, load.compute_roof, load.bandwidth_roof, load.kv_used)),
            amount(load.decode_batch),
        ]
        for each in layouts
        for pool in each.pools
        if (load := pool.peak_load)
    ]
    header = ["layout", "pool, at\nits peak", "busy", "compute\nroof", "bandwidth\nroof"]
    return [
        Table(["layout", *measures], rows, price_note(layouts)),
        table([*header, "KV in\nuse", "decode\nbatch"], loads, labels=2),
    ]


def _written(tier: str, layout: Serving) -> str:
    return size(layout.written_bytes_by_tier.get(tier, 0))


def class_tables(layouts: Mapping[str, Serving]) -> list[Table]:
    """One table, or none without classes. Of many, each layout shows those that do worst."""
    rows = []
    for label, layout in layouts.items():
        worst = sorted(layout.classes.items(), key=lambda item: item[1].slo_attainment)
        shown = sorted(worst[:_MOST_CLASSES], key=lambda item: (item[1].priority, item[0]))
        for name, each in shown:
            cells = [
                label,
                name,
                count(each.requests),
                str(each.priority),
                latencies(each.slo_ttft_ms, each.slo_tpot_ms),
                meter(each.slo_attainment),
                *map(latency, (each.ttft_ms.p50, each.ttft_ms.p99, each.tpot_ms.p99)),
            ]
            rows.append(Row(cells))
    header = ["layout", "class", "requests", "priority", "SLO:\nTTFT / TPOT", "meet the\nSLO"]
    most = max((len(layout.classes) for layout in layouts.values()), default=0)
    caption = f"The {_MOST_CLASSES} that do worst, of {most:,}." if most > _MOST_CLASSES else ""
    whole = Table([*header, "TTFT\np50", "TTFT\np99", "TPOT\np99"], rows, caption, labels=2)
    return [whole] if rows else []


def fleet_tables(layouts: Sequence[Serving]) -> list[Table]:
    """One table, or none where every fleet is fixed and nothing is shed."""

    def replicas(pool: PoolFigures) -> str:
        serving = [each for _, each, _ in pool.replicas_over_time] or [pool.replicas]
        return " to ".join(f"{each:,}" for each in sorted({min(serving), max(serving)}))

    rows = [
        [
            each.layout,
            " and ".join(map(replicas, each.pools)),
            amount(each.gpu_hours or 0),
            amount(each.gpus * each.duration_s / 3600),
            *map(count, (each.restarts, each.shed)),
        ]
        for each in layouts
    ]
    header = ["layout", "replicas serving", "GPU-hours", "if fixed", "restarts", "shed"]
    return [table(header, rows, 2)] if any(e.fleet_changes or e.shed for e in layouts) else []


def lost_shares(summary: Summary, layout: Serving) -> dict[str, str]:
    """The hits that it lost to each cause, as shares of all prompt tokens."""
    ceiling, lost = summary.ceiling, layout.lost_tokens
    if lost is None or not ceiling.hit_rate:
        return {}
    per_token = _per_token(summary, layout)
    return {c: share(getattr(lost, c) * per_token) for c in loss_causes(summary.serving)}


def _per_token(summary: Summary, layout: Serving) -> float:
    """One token's share of a layout's prompt tokens, which differ under --sessions."""
    if layout.hit_rate:
        return layout.hit_rate / layout.hit_tokens
    return (summary.ceiling.hit_rate or 0) / max(1, layout.ceiling_tokens)


def hits_tables(summary: Summary, layouts: Sequence[Serving]) -> list[Table]:
    """One table, or none where nothing could hit."""
    if not (causes := lost_shares(summary, layouts[0])):
        return []
    tiers = max((list(layout.hit_tokens_by_tier) for layout in layouts), key=len)
    rows = [
        [
            layout.layout,
            *(
                share(layout.hit_tokens_by_tier.get(name, 0) * _per_token(summary, layout))
                for name in tiers
            ),
            *lost_shares(summary, layout).values(),
        ]
        for layout in layouts
    ]
    places = map(store_name, tiers)
    header = [*(f"hit in\n{n}" for n in places), *("lost:\n" + c.replace("_", " ") for c in causes)]
    caption = "Where the ceiling's hits went, as shares of all prompt tokens."
    return [table(["layout", *header], rows, caption=caption)]


def latency_table(layouts: Sequence[Serving]) -> Table:
    phases = LatencyShares.__struct_fields__
    rows = [
        [
            layout.layout,
            *(share(getattr(layout.latency_shares, phase, None)) for phase in phases),
            latencies(layout.e2e_ms.p50, layout.e2e_ms.p99),
            latencies(layout.token_gap_ms.p50, layout.token_gap_ms.p99),
            count(layout.preemptions),
        ]
        for layout in layouts
    ]
    header = ["layout", *(phase.replace("_", " ") for phase in phases), "end to end\np50 / p99"]
    header += ["token gap\np50 / p99", "preemptions"]
    return table(header, rows, caption="Where the latency went.")


def _task_time(seconds: float | None) -> str:
    return "unknown" if seconds is None else duration(seconds)


def task_table(layouts: Sequence[Serving]) -> Table:
    rows = [
        [
            each.layout,
            count(tasks.count),
            *map(_task_time, structs.astuple(each.task_s)),
            *map(share, (tasks.model, tasks.think, tasks.queue)),
        ]
        for each in layouts
        if (tasks := each.tasks)
    ]
    others = "pauses" if any(e.tasks and e.tasks.are_conversations for e in layouts) else "tools"
    times = [structs.astuple(each.task_s) for each in layouts if each.tasks]
    caption = "A time is unknown where the run is too short to show it: raise --duration."
    header = ["layout", "tasks", "mean", "p50", "p90", "p99", "model", others, "queues"]
    return table(header, rows, caption=caption if any(None in each for each in times) else "")


def gpu_time_table(layouts: Sequence[Serving]) -> Table:
    gpus_differ = len(gpu_names(layouts)) > 1
    rows = [
        [
            layout.layout,
            pool.role,
            f"{pool.gpus} × {pool.gpu}" if gpus_differ else str(pool.gpus),
            share(pool.busy),
            *map(amount, (pool.compute_bound_gpu_s, pool.memory_bound_gpu_s)),
            *map(count, (pool.prefills, pool.memory_bound_prefills)),
        ]
        for layout in layouts
        for pool in layout.pools
    ]
    header = ["layout", "pool", "GPUs", "busy", "compute-bound\nGPU s", "memory-bound\nGPU s"]
    return table([*header, "prefills", "mem-bound\nprefills"], rows, 2, "Where the GPU time went.")

"""The terminal report of `kvreplay run`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from kvreplay.analysis.options import ReplayOptions, ServingOptions
from kvreplay.analysis.summary import Hits, PoolFigures, Serving, Spread, Summary, TraceFigures
from kvreplay.analysis.verdict import merit
from kvreplay.cost.options import HardwareOptions
from kvreplay.options import flag
from kvreplay.report.console import percent, table
from kvreplay.units import format_bytes, format_seconds, parse_seconds

if TYPE_CHECKING:
    from rich.console import RenderableType

_MOST_ROWS = 10
# Options that change the figures, and that no other line of the report shows.
_ALSO_NAMED = {
    *("ep", "cp", "attention_dp", "gpu_memory_utilization", "kv_pool", "draft_tokens"),
    *("ttl", "partial_blocks", "scheduler", "queue", "follow_turns"),
    *("prefill_tp", "decode_tp", "link", "overlap_transfer", "conditional_tokens"),
}


def run_report(summary: Summary, details: bool) -> Iterator["RenderableType"]:
    yield from trace_lines(summary.trace, summary.settings)
    yield hardware_line(summary.settings)
    yield "\nOne cache that sees all the traffic, a request at a time:"
    yield _cache_table(summary)
    yield _roofline_line(summary)
    if summary.verdict is None:
        return
    yield "\n" + _cluster_line(summary)
    yield from _layout_table(summary.serving, details)
    best = next((s for s in summary.serving if s.layout == summary.verdict.layout), None)
    if details:
        yield from _detail_tables(summary)
    elif best is not None and (line := _loss_line(summary, best)):
        yield line
    limits = " and ".join(
        f"{name.upper()} {format_seconds(parse_seconds(summary.settings[f'slo_{name}'], name))}"
        for name in ("ttft", "tpot")
    )
    misses = percent(summary.verdict.idle_slo_misses)
    yield f"The SLO is {limits}; {misses} miss it even on an idle replica with every hit."
    yield summary.verdict.accuracy
    yield "\n" + summary.verdict.sentence


def trace_lines(trace: TraceFigures, settings: dict[str, Any]) -> Iterator[str]:
    blocks = f"{trace.block_size}-token blocks" if trace.block_size else "no block ids"
    skipped = f" ({trace.skipped:,} skipped)" if trace.skipped else ""
    yield (
        f"Trace: {trace.requests:,} {trace.format} requests{skipped} over "
        f"{format_seconds(trace.duration_s)}, {blocks}, {trace.input_tokens:,} tokens in and "
        f"{trace.output_tokens:,} out"
    )
    notes = list(trace.notes)
    if warmup := trace.requests - trace.measured_requests:
        notes.append(f"the first {warmup:,} requests are warm-up, left out of the figures")
    if settings["speedup"] != 1:
        notes.append(f"time runs {settings['speedup']:g} times as fast")
    if notes:
        yield "Assumed: " + "; ".join(notes)


def hardware_line(settings: dict[str, Any]) -> str:
    line = (
        f"Model: {settings['model']} ({settings['dtype']}, KV {settings['kv_dtype']}) on "
        f"{settings['gpu']}, TP {settings['tp']}, {settings['cost']} cost"
    )
    changed = [
        flag(name) if value is True else f"{flag(name)} {value}"
        for group in (HardwareOptions, ReplayOptions, ServingOptions)
        for name, default in group().to_dict().items()
        if name in _ALSO_NAMED and (value := settings.get(name, default)) != default
    ]
    return line + (f"; with {' '.join(changed)}" if changed else "")


def _cache_table(summary: Summary) -> "RenderableType":
    prefills = summary.trace.measured_requests

    def figures(hits: Hits) -> list[str]:
        bound = hits.memory_bound_prefills
        return [
            percent(hits.hit_rate),
            f"{prefills - bound:,}",
            f"{bound:,} ({bound / prefills:.1%})",
        ]

    rows = [
        [cache.spec, _size(cache.capacity_bytes), _count(cache.capacity_blocks), *figures(cache)]
        for cache in summary.caches
    ]
    header = ["cache", "size", "blocks", "hit rate", "compute-bound prefills", "memory-bound"]
    return table(header, [*rows, ["ceiling", "endless", "", *figures(summary.ceiling)]])


def _roofline_line(summary: Summary) -> str:
    roofline, blur = summary.roofline, summary.roofline.block_blur
    decodes = roofline.decode.memory_bound + roofline.decode.compute_bound
    line = (
        f"The ridge is {roofline.ridge:.0f} FLOPs a byte; {roofline.decode.memory_bound:,} of "
        f"{decodes:,} decodes are memory-bound."
    )
    if blur is None:
        return line
    at_most = percent(blur.memory_bound_at_most / summary.trace.measured_requests)
    if blur.threshold_tokens > blur.median_prompt_tokens:
        line += " So is the median prompt's prefill, even with nothing cached."
    elif blur.threshold_tokens > 1:
        line += f" So is the median prompt's prefill below {blur.threshold_tokens:,} new tokens."
    return f"{line} Finer blocks could make up to {at_most} of prefills memory-bound."


def _cluster_line(summary: Summary) -> str:
    settings, first = summary.settings, summary.serving[0]
    pool = first.pools[0]
    clients = f", {settings['concurrency']:,} clients" if settings["concurrency"] else ""
    owner = "prefill replica" if pool.role == "prefill" else "replica"
    parts = " + ".join(
        f"{_size(store.capacity_bytes)} {store.name.replace('hbm', 'HBM')}"
        + " (shared)" * store.shared
        for store in pool.stores
    )
    return (
        f"A cluster of {settings['gpus']} GPUs, {settings['router']} router{clients}. Each {owner} "
        f"has its own cache, {parts}; {_size(_cluster_bytes(pool))} in all for {first.layout}:"
    )


def _cluster_bytes(pool: PoolFigures) -> int | None:
    """Distinct room: a write-through tier repeats what is above it."""
    total = 0
    for store in pool.stores:
        if store.capacity_bytes is None:
            return None
        room = store.capacity_bytes * (1 if store.shared else pool.replicas)
        total = max(total, room) if store.write_through else total + room
    return total


def _layout_table(layouts: list[Serving], details: bool) -> Iterator["RenderableType"]:
    leading = sorted(layouts, key=lambda layout: (len(layout.pools) > 1, merit(layout)))
    shown = layouts if details else [each for each in layouts if each in leading[:_MOST_ROWS]]
    in_seconds = any((layout.ttft_ms.p99 or 0) >= 10_000 for layout in shown)
    ttft = "TTFT s" if in_seconds else "TTFT ms"
    header = ["layout", f"{ttft}\np50/p99", "TPOT ms\np50/p99", "end to end s\np50/p90/p99"]
    rows = [
        [
            layout.layout + "*" * layout.overloaded,
            _percentiles(layout.ttft_ms, 1000 if in_seconds else 1, "p50", "p99"),
            _percentiles(layout.tpot_ms, 1, "p50", "p99"),
            _percentiles(layout.e2e_ms, 1000, "p50", "p90", "p99"),
            percent(layout.hit_rate),
            percent(layout.memory_bound_prefills / layout.completed if layout.completed else None),
            percent(layout.slo_attainment),
        ]
        for layout in shown
    ]
    yield table([*header, "cluster\nhit rate", "mem-bound\nprefills", "meet\nSLO"], rows)
    if any(layout.overloaded for layout in shown):
        yield "* overloaded"
    if len(shown) < len(layouts):
        yield f"--details and --json have the {len(layouts) - len(shown)} layouts that do worse."


def _lost_shares(summary: Summary, layout: Serving) -> dict[str, str]:
    ceiling, lost = summary.ceiling, layout.lost_tokens
    if lost is None or not ceiling.hit_rate:
        return {}
    share = ceiling.hit_rate / ceiling.hit_tokens
    return {cause: percent(getattr(lost, cause) * share) for cause in lost.__struct_fields__}


def _loss_line(summary: Summary, layout: Serving) -> str:
    shares = _lost_shares(summary, layout)
    names = {"capacity": "capacity or expiry"} if summary.settings["ttl"] else {}
    parts = [f"{s} to {names.get(c, c)}" for c, s in shares.items() if c != "rejected"]
    parts += [f"{shares['rejected']} in rejected requests"] if shares and layout.rejected else []
    return f"Of the ceiling, {layout.layout} loses {', '.join(parts)} (--details)." if parts else ""


def _detail_tables(summary: Summary) -> Iterator["RenderableType"]:
    layouts = summary.serving
    if causes := list(_lost_shares(summary, layouts[0])):
        share = (summary.ceiling.hit_rate or 0) / summary.ceiling.hit_tokens
        tiers = max((list(layout.hit_tokens_by_tier) for layout in layouts), key=len)
        yield "\nWhere the ceiling's hits went, as shares of all prompt tokens:"
        yield table(
            ["layout", *(f"hit in\n{name}" for name in tiers), *(f"lost:\n{c}" for c in causes)],
            [
                [
                    layout.layout,
                    *(percent(layout.hit_tokens_by_tier.get(name, 0) * share) for name in tiers),
                    *_lost_shares(summary, layout).values(),
                ]
                for layout in layouts
            ],
        )
    yield "\nWhere the latency went:"
    phases = ["queue", "prefill", "transfer", "decode", "front_end"]
    yield table(
        [
            "layout",
            *(p.replace("_", " ") for p in phases),
            "token gap ms\np50/p99",
            "preemptions",
        ],
        [
            [
                layout.layout,
                *(percent(getattr(layout.latency_shares, phase, None)) for phase in phases),
                _percentiles(layout.token_gap_ms, 1, "p50", "p99"),
                f"{layout.preemptions:,}",
            ]
            for layout in layouts
        ],
    )
    yield "\nWhere the GPU time went:"
    header = ["layout", "pool", "GPUs", "busy", "compute-bound\nGPU s", "memory-bound\nGPU s"]
    yield table(
        [*header, "prefills", "mem-bound\nprefills"],
        [
            [
                layout.layout,
                pool.role,
                str(pool.gpus),
                percent(pool.busy),
                _figure(pool.compute_bound_gpu_s),
                _figure(pool.memory_bound_gpu_s),
                f"{pool.prefills:,}",
                f"{pool.memory_bound_prefills:,}",
            ]
            for layout in layouts
            for pool in layout.pools
        ],
        labels=2,
    )
    yield ""


def _percentiles(spread: Spread, per_unit: float, *names: str) -> str:
    values = [getattr(spread, name) for name in names]
    return "n/a" if None in values else "/".join(_figure(value / per_unit) for value in values)


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.3g}"


def _size(capacity_bytes: int | None) -> str:
    return "endless" if capacity_bytes is None else format_bytes(capacity_bytes)


def _count(blocks: int | None) -> str:
    return "" if blocks is None else f"{blocks:,}"

"""What `run`, `curve` and `sweep` print."""

from collections.abc import Iterator
from typing import Any

from kvreplay.config.options import flag
from kvreplay.cost.options import HardwareOptions
from kvreplay.engines.rules import DEFAULT_ENGINE, engine_rules
from kvreplay.evaluate.summary import (
    PoolFigures,
    Serving,
    Summary,
    TraceFigures,
    Verdict,
    gpu_names,
    loss_causes,
)
from kvreplay.experiment.command import worth_naming
from kvreplay.experiment.options import ReplayOptions, ServingOptions
from kvreplay.report.captions import (
    describe_replicas,
    describe_ridge,
    describe_stores,
    lifetime_sentence,
    no_hits_sentence,
    roofline_subject,
    slo_of,
)
from kvreplay.report.tables import (
    GOODPUT,
    Table,
    cache_table,
    class_tables,
    curve_table,
    fleet_tables,
    latencies,
    layout_table,
    leading,
    lifetime_table,
    sweep_table,
    table,
    throughput_tables,
    window_words,
)
from kvreplay.report.terminal.console import Part, Pasteable
from kvreplay.search.curve.summary import CurveSummary, Target
from kvreplay.search.sweep.summary import SweepSummary
from kvreplay.words.formatting import amount, duration, format_seconds, given_share, share, size

_MOST_ROWS = 10
# Options that change the figures, and that no other line of the report shows.
_ALSO_NAMED = {
    *("engine", "ep", "cp", "attention_dp", "gpu_memory_utilization", "kv_pool", "draft_tokens"),
    *("redundant_experts", "no_ep_overlap", "gpu_link"),
    *("ttl", "partial_blocks", "scheduler", "queue", "follow_turns"),
    *("link", "overlap_transfer", "conditional_tokens", "router_delay", "autoscale"),
}


_MOST_POINTS = 60


def run_report(summary: Summary, details: bool) -> Iterator[Part]:
    if verdict := summary.verdict:
        yield verdict.sentence
        yield from [Pasteable(verdict.plan_command)] if verdict.plan_command else []
        yield ""
    yield from trace_lines(summary.trace, summary.settings)
    yield _hardware_line(summary.settings, names_replica=not summary.roofline.pools)
    yield from (f"{title}: {text}" for title, text in describe_replicas(summary).items())
    if verdict:
        yield from _cluster_parts(summary, verdict, details)
    yield "\nOne cache that sees all the traffic, a request at a time:"
    yield cache_table(summary)
    yield _roofline_line(summary)
    if subject := roofline_subject(summary):
        yield subject


def _cluster_parts(summary: Summary, verdict: Verdict, details: bool) -> Iterator[Part]:
    yield "\n" + _cluster_line(summary)
    shown = summary.serving if details else leading(summary.serving, _MOST_ROWS)
    yield _untagged(layout_table(shown).without(GOODPUT))
    if hidden := len(summary.serving) - len(shown):
        yield f"--details and --json have the {hidden} layouts that do worse."
    featured = leading(shown, len(shown) if details else 2)
    has_more = details or bool(summary.settings.get("price") or summary.settings["tier"])
    for each in (
        *(throughput_tables(featured, summary.settings) if has_more else ()),
        *class_tables({layout.layout: layout for layout in featured}),
        *fleet_tables(shown),
    ):
        yield from ("", each)
    best = next((s for s in summary.serving if s.layout == verdict.layout), None)
    if details:
        yield from _detail_tables(summary)
    else:
        yield from _throughput_lines(summary, best) if best and not has_more else [""]
        yield from filter(None, [best and _loss_line(summary, best)])
    misses = share(verdict.idle_slo_misses)
    slo = "each class's own" if summary.settings.get("class_") else slo_of(summary.settings)
    yield f"The SLO is {slo}; {misses} miss it even on an idle replica with every hit."
    yield verdict.accuracy


def _throughput_lines(summary: Summary, best: Serving) -> Iterator[str]:
    yield (
        f"{best.layout} gives {amount(best.output_tokens_per_s_per_gpu)} output tokens a second "
        f"for each GPU and {amount(best.tokens_per_s_per_user)} for each user, in "
        f"{amount(best.gpu_hours)} GPU-hours. In its worst {window_words(summary.settings)}, "
        f"{share(best.worst_window_attainment)} meet the SLO."
    )
    yield f"At the peak, {'; '.join(pool.describe_load() for pool in best.pools)}."


def curve_report(summary: CurveSummary) -> Iterator[Part]:
    yield from trace_lines(summary.trace, summary.settings)
    yield _hardware_line(summary.settings)
    uncached = duration(summary.uncached_prefill_gpu_s)
    yield f"\nOne cache that sees all the traffic. With none, prefill takes {uncached} of GPU time."
    yield curve_table(summary)
    yield ""
    if summary.ceiling.hit_tokens == 0:
        yield no_hits_sentence(summary)
    else:
        yield from map(_target_sentence, summary.targets)
    if summary.ttls:
        yield from ("", lifetime_table(summary), lifetime_sentence(summary))


def sweep_report(summary: SweepSummary, reused: int) -> Iterator[Part]:
    points = summary.best_rows()
    earlier = f" ({reused:,} saved earlier)" if reused else ""
    which = ", each at its best layout" if any(point.layout for point in points) else ""
    seeds = f"; means of {summary.seeds} seeds, with 95% intervals" if summary.seeds > 1 else ""
    yield f"Points: {summary.points:,}{earlier}{which}{seeds}"
    yield sweep_table(summary, points[:_MOST_POINTS])
    if len(points) > _MOST_POINTS:
        yield f"These are the first {_MOST_POINTS}; --out and --json give them all."
    yield "\n" + summary.sentence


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


def _hardware_line(settings: dict[str, Any], names_replica: bool = True) -> str:
    line = f"Model: {settings['model']} ({settings['dtype']}, KV {settings['kv_dtype']})"
    if names_replica:
        line += f" on {settings['gpu']}, TP {settings['tp']}"
    line += f", {settings['cost']} cost"
    groups = (HardwareOptions, ReplayOptions, ServingOptions)
    names = [name for group in groups for name in group.__struct_fields__ if name in _ALSO_NAMED]
    shown = worth_naming(
        {name: settings[name] for name in names if _is_one(settings.get(name, []))}, *groups
    )
    usual_share = engine_rules(settings.get("engine", DEFAULT_ENGINE)).fixed_utilization
    if shown.get("gpu_memory_utilization") == usual_share:
        shown.pop("gpu_memory_utilization", None)
    changed = [flag(name) if v is True else f"{flag(name)} {v}" for name, v in shown.items()]
    return line + (f"; with {' '.join(changed)}" if changed else "")


def _is_one(value: object) -> bool:
    """A curve's --ttl is a list, and has a table of its own."""
    return not isinstance(value, list)


def _roofline_line(summary: Summary) -> str:
    roofline, blur = summary.roofline, summary.roofline.block_blur
    decodes = roofline.decode.memory_bound + roofline.decode.compute_bound
    line = (
        f"The ridge is {describe_ridge(roofline)}; {roofline.decode.memory_bound:,} of "
        f"{decodes:,} decodes are memory-bound."
    )
    if blur is None:
        return line
    at_most = share(blur.memory_bound_at_most / summary.trace.measured_requests)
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
    return (
        f"A cluster of {settings['gpus']} GPUs, {settings['router']} router{clients}. Each {owner} "
        f"has its own cache, {describe_stores(pool)}; "
        f"{size(_cluster_bytes(pool))} in all for {first.layout}:"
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


def _lost_shares(summary: Summary, layout: Serving) -> dict[str, str]:
    ceiling, lost = summary.ceiling, layout.lost_tokens
    if lost is None or not ceiling.hit_rate:
        return {}
    per_token = ceiling.hit_rate / ceiling.hit_tokens
    return {
        cause: share(getattr(lost, cause) * per_token) for cause in loss_causes(summary.serving)
    }


def _loss_line(summary: Summary, layout: Serving) -> str:
    shares = _lost_shares(summary, layout)
    names = {"capacity": "capacity or expiry"} if summary.settings["ttl"] else {}
    names["hit_rule"] = "the hit rule"
    parts = [f"{s} to {names.get(c, c)}" for c, s in shares.items() if c != "rejected"]
    parts += (
        [f"{shares['rejected']} in requests not served"]
        if shares and layout.completed < layout.requests
        else []
    )
    return f"Of the ceiling, {layout.layout} loses {', '.join(parts)} (--details)." if parts else ""


def _detail_tables(summary: Summary) -> Iterator[Part]:
    layouts = summary.serving
    if causes := list(_lost_shares(summary, layouts[0])):
        per_token = (summary.ceiling.hit_rate or 0) / summary.ceiling.hit_tokens
        tiers = max((list(layout.hit_tokens_by_tier) for layout in layouts), key=len)
        yield "\nWhere the ceiling's hits went, as shares of all prompt tokens:"
        yield table(
            [
                "layout",
                *(f"hit in\n{name}" for name in tiers),
                *("lost:\n" + c.replace("_", " ") for c in causes),
            ],
            [
                [
                    layout.layout,
                    *(share(layout.hit_tokens_by_tier.get(name, 0) * per_token) for name in tiers),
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
            "end to end\np50 / p99",
            "token gap\np50 / p99",
            "preemptions",
        ],
        [
            [
                layout.layout,
                *(share(getattr(layout.latency_shares, phase, None)) for phase in phases),
                latencies(layout.e2e_ms.p50, layout.e2e_ms.p99),
                latencies(layout.token_gap_ms.p50, layout.token_gap_ms.p99),
                f"{layout.preemptions:,}",
            ]
            for layout in layouts
        ],
    )
    yield "\nWhere the GPU time went:"
    gpus_differ = len(gpu_names(layouts)) > 1
    header = ["layout", "pool", "GPUs", "busy", "compute-bound\nGPU s", "memory-bound\nGPU s"]
    yield table(
        [*header, "prefills", "mem-bound\nprefills"],
        [
            [
                layout.layout,
                pool.role,
                f"{pool.gpus} × {pool.gpu}" if gpus_differ else str(pool.gpus),
                share(pool.busy),
                amount(pool.compute_bound_gpu_s),
                amount(pool.memory_bound_gpu_s),
                f"{pool.prefills:,}",
                f"{pool.memory_bound_prefills:,}",
            ]
            for layout in layouts
            for pool in layout.pools
        ],
        labels=2,
    )
    yield ""


def _untagged(layouts: Table) -> Table:
    """Leaves out the tag "best", which would widen the table. The verdict names that layout."""
    rows = [row._replace(tag="overloaded" if row.tone == "bad" else "") for row in layouts.rows]
    return layouts._replace(rows=rows)


def _target_sentence(target: Target) -> str:
    point = target.point
    return (
        f"{given_share(target.share)} of the ceiling takes {size(point.capacity_bytes)} "
        f"({point.capacity_blocks:,} blocks): hit rate {share(point.hit_rate)}, "
        f"{share(point.saved_share)} of prefill time saved."
    )

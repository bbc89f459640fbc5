"""The page of `kvreplay run`."""

import re

from kvreplay.analysis.summary import Serving, Summary
from kvreplay.analysis.verdict import merit
from kvreplay.report.html import words
from kvreplay.report.html.breakdowns import leading, time_section
from kvreplay.report.html.latency import LATENCY_COLUMNS, latency_section, load_section
from kvreplay.report.html.parts import Page, Row, Section, Table, Tile
from kvreplay.report.html.replay import cache_section, roofline_section
from kvreplay.report.saved import LATENCIES, REQUESTS, Saved

_MOST_LISTED, _MOST_DRAWN = 64, 10


def run_page(saved: Saved) -> Page:
    summary = saved.summary(Summary)
    settings, verdict = summary.settings, summary.verdict
    drawn = leading([layout for layout in summary.serving if layout.completed], _MOST_DRAWN)
    sections = [*cache_section(summary, drawn, saved), roofline_section(summary, saved)]
    assumptions = [
        *words.trace_assumptions(summary.trace, settings),
        words.model_assumption(settings),
        words.hit_assumption(settings),
    ]
    if verdict is None:
        answer, tiles, hardware = _replay_answer(summary), _replay_tiles(summary), settings["gpu"]
    else:
        best = min(summary.serving, key=merit)
        answer, tiles = f"{verdict.sentence} {_meaning(best)}", _tiles(summary, best)
        answer = re.sub("^colocated", "Colocated", answer)
        hardware = f"{settings['gpus']} × {settings['gpu']}"
        sections = [_comparison(summary, verdict.idle_slo_misses), *sections]
        if drawn:
            latencies = saved.table(LATENCIES, LATENCY_COLUMNS)
            sections += [
                latency_section(summary, drawn, latencies),
                load_section(summary, drawn, latencies),
                time_section(drawn),
            ]
        assumptions += [_cluster(summary, best), ("SLO", words.slo(settings))]
    return Page(
        kind="Cache replay" if verdict is None else "Serving projection",
        answer=answer,
        subject=f"{settings['model']} on {hardware} · "
        + words.traffic(summary.sources, summary.trace, settings),
        tiles=tiles,
        warnings=summary.warnings,
        sections=sections,
        assumptions=assumptions,
        commands=[words.reproduce(saved.command(REQUESTS), summary.sources)],
        settings=words.every_setting(settings),
        version=summary.version,
        caveat="" if verdict is None else f"{words.SIMULATED} {verdict.accuracy}",
    )


def _meaning(layout: Serving) -> str:
    """What the layout's name stands for."""
    first, *others = layout.pools
    if not others:
        replicas = words.counted(first.replicas, "replica")
        return f"Colocated is {replicas}, each both reading prompts and generating tokens."
    return (
        f"{layout.layout} is {words.counted(first.replicas, 'replica')} for reading prompts "
        f"(prefill) and {others[0].replicas:,} for generating tokens (decode)."
        + " A decode replica reads a short prompt itself."
        * layout.layout.endswith("conditional")
    )


def _tiles(summary: Summary, best: Serving) -> list[Tile]:
    tiles = [Tile("Meet the SLO", words.share(best.slo_attainment), f"with {best.layout}")]
    tiles += [
        words.latency_tile(summary.settings, "ttft", best.ttft_ms.p99),
        words.latency_tile(summary.settings, "tpot", best.tpot_ms.p99),
    ]
    if best.hit_rate is None:
        return [*tiles, Tile("Goodput", words.amount(best.goodput_rps), "requests a second")]
    ceiling = f"the ceiling is {words.share(summary.ceiling.hit_rate)}"
    return [*tiles, Tile("Cache hit rate", words.share(best.hit_rate), ceiling)]


def _replay_answer(summary: Summary) -> str:
    cache = summary.caches[0]
    if cache.hit_rate is None:
        bound = cache.memory_bound_prefills / summary.trace.measured_requests
        return (
            f"{words.share(bound)} of prefills are memory-bound. The trace has no block ids, so "
            "its hit rate is unknown."
        )
    return (
        f"The {cache.spec} cache serves {words.share(cache.hit_rate)} of prompt tokens, of a "
        f"possible {words.share(summary.ceiling.hit_rate)}."
    )


def _replay_tiles(summary: Summary) -> list[Tile]:
    cache, requests = summary.caches[0], summary.trace.measured_requests
    bound = cache.memory_bound_prefills
    return [
        Tile("Cache hit rate", words.share(cache.hit_rate), f"with {cache.spec}"),
        Tile("Ceiling", words.share(summary.ceiling.hit_rate), "with endless room"),
        Tile("Cache size", words.size(cache.capacity_bytes), "one copy of the KV"),
        Tile("Memory-bound prefills", words.share(bound / requests), f"{bound:,} of {requests:,}"),
    ]


def _comparison(summary: Summary, idle_misses: float) -> Section:
    layouts, best = leading(summary.serving, _MOST_LISTED), min(summary.serving, key=merit)
    rows = []
    for layout in layouts:
        cells = [
            layout.layout,
            words.meter(layout.slo_attainment),
            *(
                words.latency(value)
                for spread in (layout.ttft_ms, layout.tpot_ms)
                for value in (spread.p50, spread.p99)
            ),
            words.latency(layout.e2e_ms.p90),
            words.share(layout.hit_rate),
            words.amount(layout.goodput_rps),
        ]
        if layout.overloaded:
            rows.append(Row(cells, "best, overloaded" if layout is best else "overloaded", "bad"))
        elif layout is best and best.completed and len(layouts) > 1:
            rows.append(Row(cells, "best", "good"))
        else:
            rows.append(Row(cells))
    header = ["Layout", "Meet the SLO", "TTFT p50", "TTFT p99", "TPOT p50", "TPOT p99"]
    caption = (
        "A name such as 3p5d is 3 prefill and 5 decode replicas. " * (len(layouts) > 1)
        + "Goodput is requests a second that meet the SLO."
    )
    if len(layouts) < len(summary.serving):
        caption += f" These lead the {len(summary.serving):,} layouts in summary.json."
    idle = f" Even on an idle replica, {words.share(idle_misses)} of requests would miss it."
    return Section(
        "How do the layouts compare?" if len(layouts) > 1 else "How does it perform?",
        words.slo(summary.settings) + idle * (idle_misses > 0),
        tables=[Table([*header, "End to end p90", "Hit rate", "Goodput"], rows, caption)],
    )


def _cluster(summary: Summary, best: Serving) -> tuple[str, str]:
    settings, pool = summary.settings, best.pools[0]
    stores = " and ".join(
        f"{words.size(store.capacity_bytes)} in {store.name.replace('hbm', 'HBM')}"
        + " (shared)" * store.shared
        for store in pool.stores
    )
    has_split = any(len(layout.pools) > 1 for layout in summary.serving)
    return "Cluster", (
        f"{words.counted(settings['gpus'], 'GPU')} behind a {settings['router']} router, with the "
        f"{settings['scheduler']} scheduler and a {settings['queue']} queue. A "
        f"{'prefill ' * (pool.role == 'prefill')}replica's room for prefixes is {stores}."
        + f" KV leaves a prefill GPU at {settings['link']}."
        * has_split
    )

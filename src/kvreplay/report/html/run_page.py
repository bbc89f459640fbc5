"""The page of `kvreplay run`."""

import re

from kvreplay.evaluate.summary import Serving, Summary, gpu_names, merit
from kvreplay.files.saved import LATENCIES, REQUESTS
from kvreplay.report.captions import describe_replicas, describe_stores
from kvreplay.report.files.folder import Saved
from kvreplay.report.html import words
from kvreplay.report.html.breakdowns import time_section
from kvreplay.report.html.latency import (
    LATENCY_COLUMNS,
    fleet_sections,
    latency_section,
    load_section,
)
from kvreplay.report.html.parts import Command, Section, Tile, WebPage
from kvreplay.report.html.replay import cache_section, roofline_section
from kvreplay.report.tables import class_tables, layout_table, leading, throughput_tables
from kvreplay.words.formatting import amount, counted, share, size

_MOST_LISTED, _MOST_DRAWN, _MOST_WITH_POOLS = 64, 10, 4


def run_page(saved: Saved) -> WebPage:
    summary = saved.summary(Summary)
    settings, verdict = summary.settings, summary.verdict
    drawn = leading([layout for layout in summary.serving if layout.completed], _MOST_DRAWN)
    sections = [*cache_section(summary, drawn, saved), roofline_section(summary, saved)]
    replicas = describe_replicas(summary)
    assumptions = [
        *words.trace_assumptions(summary.trace, settings),
        words.model_assumption(settings, names_replica=not replicas),
        *replicas.items(),
        words.hit_assumption(settings),
    ]
    if verdict is None:
        answer, tiles, hardware = _replay_answer(summary), _replay_tiles(summary), settings["gpu"]
    else:
        best = min(summary.serving, key=merit)
        answer, tiles = f"{verdict.sentence} {_meaning(best)}", _tiles(summary, best)
        answer = re.sub("^colocated", "Colocated", answer)
        hardware = _hardware(summary)
        sections = [_comparison(summary, verdict.idle_slo_misses), *sections]
        if drawn:
            latencies = saved.table(LATENCIES, LATENCY_COLUMNS)
            sections += [
                latency_section(summary, drawn, latencies),
                load_section(summary, drawn, latencies),
                *_throughput(summary, best),
                *fleet_sections(drawn),
                time_section(drawn),
            ]
        else:
            sections += _throughput(summary, best)
        assumptions += [_cluster(summary, best), ("SLO", words.slo(settings))]
    commands = [words.reproduce(saved.command(REQUESTS), summary.sources)]
    if verdict and verdict.plan_command:
        commands.append(Command("To find how many GPUs can carry it", verdict.plan_command))
    return WebPage(
        kind="Cache replay" if verdict is None else "Serving projection",
        answer=answer,
        subject=f"{settings['model']} on {hardware} · "
        + words.traffic(summary.sources, summary.trace, settings),
        tiles=tiles,
        warnings=summary.warnings,
        sections=sections,
        assumptions=assumptions,
        commands=commands,
        settings=words.every_setting(settings),
        version=summary.version,
        caveat="" if verdict is None else f"{words.SIMULATED} {verdict.accuracy}",
    )


def _hardware(summary: Summary) -> str:
    settings, names = summary.settings, gpu_names(summary.serving)
    if len(names) > 1:
        return f"{settings['gpus']} GPUs ({' and '.join(names)})"
    return f"{settings['gpus']} × {names[0] if names else settings['gpu']}"


def _meaning(layout: Serving) -> str:
    """What the layout's name stands for."""
    first, *others = layout.pools
    if not others:
        replicas = counted(first.replicas, "replica")
        return f"Colocated is {replicas}, each both reading prompts and generating tokens."
    meaning = (
        f"{layout.layout} is {counted(first.replicas, 'replica')} for reading prompts "
        f"(prefill) and {others[0].replicas:,} for generating tokens (decode)."
    )
    if layout.layout.endswith("conditional"):
        meaning += " A decode replica reads a short prompt itself."
    return meaning


def _tiles(summary: Summary, best: Serving) -> list[Tile]:
    tiles = [Tile("Meet the SLO", share(best.slo_attainment), f"with {best.layout}")]
    tiles += [
        words.latency_tile(summary.settings, "ttft", best.ttft_ms.p99),
        words.latency_tile(summary.settings, "tpot", best.tpot_ms.p99),
    ]
    if best.hit_rate is None:
        return [*tiles, Tile("Goodput", amount(best.goodput_rps), "requests a second")]
    ceiling = f"the ceiling is {share(summary.ceiling.hit_rate)}"
    return [*tiles, Tile("Cache hit rate", share(best.hit_rate), ceiling)]


def _replay_answer(summary: Summary) -> str:
    cache = summary.caches[0]
    if cache.hit_rate is None:
        bound = cache.memory_bound_prefills / summary.trace.measured_requests
        return (
            f"{share(bound)} of prefills are memory-bound. The trace has no block ids, so "
            "its hit rate is unknown."
        )
    return (
        f"The {cache.spec} cache serves {share(cache.hit_rate)} of prompt tokens, of a "
        f"possible {share(summary.ceiling.hit_rate)}."
    )


def _replay_tiles(summary: Summary) -> list[Tile]:
    cache, requests = summary.caches[0], summary.trace.measured_requests
    bound = cache.memory_bound_prefills
    return [
        Tile("Cache hit rate", share(cache.hit_rate), f"with {cache.spec}"),
        Tile("Ceiling", share(summary.ceiling.hit_rate), "with endless room"),
        Tile("Cache size", size(cache.capacity_bytes), "one copy of the KV"),
        Tile("Memory-bound prefills", share(bound / requests), f"{bound:,} of {requests:,}"),
    ]


def _comparison(summary: Summary, idle_misses: float) -> Section:
    layouts = leading(summary.serving, _MOST_LISTED)
    caption = "Goodput is requests a second that meet the SLO."
    if len(layouts) > 1:
        caption = f"A name such as 3p5d is 3 prefill and 5 decode replicas. {caption}"
    if len(layouts) < len(summary.serving):
        caption += f" These lead the {len(summary.serving):,} layouts in summary.json."
    finding = words.slo(summary.settings)
    if idle_misses > 0:
        finding += f" Even on an idle replica, {share(idle_misses)} of requests would miss it."
    title = "How do the layouts compare?" if len(layouts) > 1 else "How does it perform?"
    by_class = class_tables({layout.layout: layout for layout in leading(layouts, _MOST_DRAWN)})
    compared = layout_table(layouts)._replace(caption=caption)
    return Section(title, finding, tables=[compared, *by_class])


def _throughput(summary: Summary, best: Serving) -> list[Section]:
    """None for a result that an earlier release saved."""
    tables = throughput_tables(leading(summary.serving, _MOST_WITH_POOLS), summary.settings)
    finding = (
        f"With {best.layout}, each GPU gives {amount(best.output_tokens_per_s_per_gpu)} output "
        "tokens a second, idle time included. Under each roof is the share of the GPUs' FLOPs, or "
        "of their memory bandwidth, that a pool uses in its busiest window."
    )
    return [Section("How hard do the GPUs work?", finding, tables=tables)] if tables else []


def _cluster(summary: Summary, best: Serving) -> tuple[str, str]:
    settings, pool = summary.settings, best.pools[0]
    replica = "prefill replica" if pool.role == "prefill" else "replica"
    statement = (
        f"{counted(settings['gpus'], 'GPU')} behind a {settings['router']} router, with the "
        f"{settings['scheduler']} scheduler and a {settings['queue']} queue. A {replica}'s room "
        f"for prefixes is {describe_stores(pool)}."
    )
    if any(len(layout.pools) > 1 for layout in summary.serving):
        statement += f" KV leaves a prefill GPU at {settings['link']}."
    return "Cluster", statement

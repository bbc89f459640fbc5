"""The main job: replay the caches, cost each request, and simulate each layout."""

import os
from typing import Any

import numpy as np

from kvreplay.analysis.cluster import Cluster
from kvreplay.analysis.doubts import option_warnings, serving_warnings
from kvreplay.analysis.engine import Engine
from kvreplay.analysis.layouts import Layout, expand
from kvreplay.analysis.result import Result
from kvreplay.analysis.serving_figures import serving_figures
from kvreplay.analysis.settings import Settings
from kvreplay.analysis.specs import CacheChoice
from kvreplay.analysis.summary import (
    BlockBlur,
    Bounds,
    CacheHits,
    Hits,
    Roofline,
    Summary,
    TraceFigures,
)
from kvreplay.analysis.traffic import Traffic
from kvreplay.analysis.verdict import verdict
from kvreplay.arrays import Ints
from kvreplay.cost.deployment import deploy
from kvreplay.progress import Progress, ignore_progress
from kvreplay.serving.simulate import simulate
from kvreplay.serving.spec import Outcome, Watch
from kvreplay.trace.formats.table import FORMATS
from kvreplay.trace.read import load
from kvreplay.version import VERSION


def run(trace: Any, **options: Any) -> Result:
    """Replay a trace through prefix caches, cost each request, and simulate serving it.

    `trace` is a path, a list of paths, a polars or Arrow table, or what `read_trace` returned.
    The options are those of `kvreplay run`, with `_` for `-` and a list where a flag repeats.
    `router`, `queue`, `cost` and `cache` also take a class or an instance; a cache with a size is
    the pair `(MyPolicy, "64GB")`.
    """
    return run_with(trace, Settings.take(options))


def run_with(
    source: Any,
    settings: Settings,
    progress: Progress = ignore_progress,
    steps_window_s: tuple[float, float] = (0.0, 0.0),
) -> Result:
    """Steps that overlap `steps_window_s` are logged in each layout's `Outcome.steps`."""
    serving = settings.serving
    simulates = settings.layouts != ("none",)
    deployment = deploy(settings.hardware, serving.gpus)
    if simulates:
        deployment.pool_blocks(1)  # an impossible deployment fails before a long read
    traffic = Traffic(load(source, settings.trace, progress), settings.replay, settings.trace.seed)
    cluster = Cluster(deployment, settings, traffic.block_size)
    engine = cluster.colocated
    layouts: list[Layout] = []
    warnings = [*traffic.trace.warnings, *deployment.warnings]
    if simulates:
        layouts, layout_warnings = expand(settings.layouts, serving.gpus, cluster.replica_gpus)
        warnings += layout_warnings
    warnings += option_warnings(serving, layouts)

    first_hits, first = replay_cache(traffic, engine, settings.caches[0], progress)
    others = [replay_cache(traffic, engine, cache, progress)[1] for cache in settings.caches[1:]]
    cached_tokens = traffic.tokens(first_hits)
    warnings += [
        f"--cache {cache.spec} holds no whole block of {traffic.block_size} tokens"
        for cache in (first, *others)
        if cache.capacity_blocks == 0
    ]

    outcomes: dict[str, Outcome] = {}
    figures = []
    watch = Watch(serving.slo_ttft_s, serving.slo_tpot_s, -1, *steps_window_s)
    if layouts:
        workload = traffic.workload(serving)
        for layout in layouts:
            stage = f"Simulating {layout.name}"
            outcome = simulate(workload, cluster.spec(layout), watch, progress, stage)
            outcomes[layout.name] = outcome
            figures.append(serving_figures(traffic, cluster, layout, outcome))
        warnings += serving_warnings(traffic, cluster, figures, list(outcomes.values()))

    summary = Summary(
        version=VERSION,
        sources=source_names(source),
        settings=resolved_settings(traffic, engine)
        | {"layout": [layout.name for layout in layouts] or ["none"]},
        warnings=warnings,
        trace=trace_figures(traffic),
        ceiling=hit_figures(traffic, engine, traffic.ceiling),
        caches=[first, *others],
        roofline=_roofline(traffic, engine, cached_tokens, first.memory_bound_prefills),
        serving=figures,
        verdict=verdict(traffic, cluster, figures, list(outcomes.values())) if layouts else None,
    )
    return Result(summary, traffic, engine, cached_tokens, outcomes)


def source_names(source: Any) -> list[str]:
    """The paths as given; none for a table or a trace that was read before."""
    sources = source if isinstance(source, list | tuple) else [source]
    return [os.fspath(each) for each in sources if isinstance(each, str | os.PathLike)]


def resolved_settings(traffic: Traffic, engine: Engine) -> dict[str, Any]:
    settings = engine.settings
    resolved = settings.to_dict() | engine.deployment.settings()
    resolved |= {"cost": settings.cost.name} if settings.cost else {}
    trace = traffic.trace
    resolved |= {"format": trace.format} if trace.format in FORMATS else {}  # not for a mixture
    return resolved | {"block_size": trace.block_size, "time_unit": trace.time_unit}


def trace_figures(traffic: Traffic) -> TraceFigures:
    trace = traffic.trace
    return TraceFigures(
        format=trace.format,
        requests=len(trace),
        skipped=trace.skipped,
        block_size=trace.block_size,
        duration_s=trace.duration_s,
        input_tokens=int(trace.input_tokens.sum()),
        output_tokens=int(trace.output_tokens.sum()),
        measured_requests=len(trace) - traffic.warmup,
        notes=list(trace.notes),
    )


def hit_figures(traffic: Traffic, engine: Engine, hit_blocks: Ints) -> Hits:
    tokens = traffic.tokens(hit_blocks)
    is_memory_bound = engine.is_memory_bound(traffic.trace.input_tokens, tokens)
    return Hits(
        hit_blocks=traffic.total(hit_blocks),
        hit_tokens=traffic.total(tokens),
        hit_rate=traffic.rate(traffic.total(tokens)),
        memory_bound_prefills=traffic.total(is_memory_bound),
    )


def replay_cache(
    traffic: Traffic, engine: Engine, cache: CacheChoice, progress: Progress
) -> tuple[Ints, CacheHits]:
    capacity = cache.capacity_blocks(engine.deployment, traffic.block_size)
    hit_blocks = traffic.replay(cache.policy, capacity, progress)
    hits = hit_figures(traffic, engine, hit_blocks)
    return hit_blocks, CacheHits(
        spec=cache.spec,
        capacity_blocks=capacity,
        capacity_bytes=None if capacity is None else round(capacity * engine.block_bytes),
        **{name: getattr(hits, name) for name in hits.__struct_fields__},
    )


def _roofline(traffic: Traffic, engine: Engine, cached: Ints, memory_bound: int) -> Roofline:
    trace, ridge = traffic.trace, engine.deployment.ridge
    prompt, output = trace.input_tokens, trace.output_tokens
    compute_bound_decodes = traffic.total(engine.decode_is_compute_bound(prompt, output))
    blur = None
    if trace.block_size is not None:
        middle = (len(prompt) - 1) // 2
        median = int(np.partition(prompt, middle)[middle])
        at_most = np.minimum(cached + (trace.block_size - 1), prompt)
        blur = BlockBlur(
            memory_bound_at_most=traffic.total(engine.is_memory_bound(prompt, at_most)),
            median_prompt_tokens=median,
            threshold_tokens=engine.cost.memory_bound_below(median),
        )
    prefills, deployment = len(trace) - traffic.warmup, engine.deployment
    return Roofline(
        ridge=ridge,
        peak_flops_per_s=deployment.gpus * deployment.gpu.peak_flops_per_s(deployment.dtype),
        prefill=Bounds(compute_bound=prefills - memory_bound, memory_bound=memory_bound),
        decode=Bounds(
            compute_bound=compute_bound_decodes,
            memory_bound=traffic.total(output > 1) - compute_bound_decodes,
        ),
        block_blur=blur,
    )

"""The main job: replay the caches, cost each request, and simulate each layout."""

from typing import Any, Unpack

import numpy as np

from kvreplay.arrays import Ints
from kvreplay.cost.deployment import Deployment
from kvreplay.evaluate.advice import router_advice
from kvreplay.evaluate.analysis import resolved_settings, source_names, trace_figures
from kvreplay.evaluate.figures import serving_figures
from kvreplay.evaluate.headroom import Stress, load_limit
from kvreplay.evaluate.pricing import price_warnings, priced
from kvreplay.evaluate.result import Result
from kvreplay.evaluate.summary import (
    BlockBlur,
    Bounds,
    CacheHits,
    Hits,
    PoolRoof,
    Roofline,
    Summary,
)
from kvreplay.evaluate.verdict import verdict
from kvreplay.evaluate.warnings import (
    hit_rule_warnings,
    option_warnings,
    replica_warnings,
    serving_warnings,
)
from kvreplay.experiment.layouts import Layout
from kvreplay.experiment.replica import ReplicaModel
from kvreplay.experiment.scenario import Scenario, deploy_layouts
from kvreplay.experiment.settings import CacheChoice, Settings
from kvreplay.experiment.traffic import Traffic, read_traffic
from kvreplay.library.keywords import RunKeywords
from kvreplay.progress import Progress, ignore_progress
from kvreplay.serving.simulate import simulate
from kvreplay.serving.spec import Outcome, Watch
from kvreplay.version import VERSION


def run(trace: Any, **options: Unpack[RunKeywords]) -> Result:
    """Replay a trace through prefix caches, cost each request, and simulate serving it.

    `trace` is a path, a list of paths, a polars or Arrow table, a list of dicts, or a `Trace`.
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
    deployments, layouts, layout_warnings = deploy_layouts(settings)
    traffic = read_traffic(source, settings, progress)
    scenario = Scenario(deployments, settings, traffic.block_size)
    replica, decode_replica = scenario.replayed_on(layouts)
    warnings = [*traffic.trace.warnings, *replica_warnings(scenario, layouts), *layout_warnings]
    warnings += option_warnings(settings, layouts)
    warnings += [] if layouts else traffic.ttl_warnings(settings.replay.ttl_s)

    cached_tokens, first = replay_cache(traffic, replica, settings.caches[0], progress)
    others = [replay_cache(traffic, replica, cache, progress)[1] for cache in settings.caches[1:]]
    warnings += hit_rule_warnings(replica, [first, *others])
    warnings += [
        f"--cache {cache.spec} holds no whole block of {traffic.block_size} tokens"
        for cache in (first, *others)
        if cache.capacity_blocks == 0
    ]

    outcomes: dict[str, Outcome] = {}
    figures, thin = [], list[str]()
    watch = Watch(serving.slo, (), *steps_window_s, load_window_s=serving.load_window_s)
    if layouts:
        workload = traffic.workload(serving, [settings.router])
        for layout in layouts:
            stage = f"Simulating {layout.name}"
            outcome = simulate(workload, scenario.spec(layout), watch, progress, stage)
            outcomes[layout.name] = outcome
            figures.append(serving_figures(traffic, scenario, layout, outcome))
            if serving.price:
                progress(f"Finding the load that {layout.name} bears", 0.0)
                limit = load_limit(Stress.of(traffic, scenario, layout), outcome)
                figures[-1] = priced(figures[-1], traffic, scenario, layout, outcome, limit)
                thin = thin or price_warnings(layout, limit)
        warnings += serving_warnings(traffic, scenario, layouts, figures, list(outcomes.values()))
        warnings += thin
        warnings += router_advice(traffic, scenario, layouts, figures, progress)

    sources = source_names(source)
    summary = Summary(
        version=VERSION,
        sources=sources,
        settings=scenario.repeatable(resolved_settings(traffic, scenario.colocated))
        | {"layout": [layout.name for layout in layouts] or ["none"]},
        warnings=warnings,
        trace=trace_figures(traffic),
        ceiling=hit_figures(traffic, replica, traffic.tokens(traffic.ceiling)),
        caches=[first, *others],
        roofline=_roofline(traffic, scenario, layouts, cached_tokens, first.memory_bound_prefills),
        serving=figures,
        verdict=verdict(traffic, scenario, layouts, figures, outcomes, sources)
        if layouts
        else None,
    )
    return Result(summary, traffic, replica, decode_replica, cached_tokens, outcomes)


def hit_figures(traffic: Traffic, replica: ReplicaModel, tokens: Ints) -> Hits:
    is_memory_bound = replica.cost.prefill_is_memory_bound(traffic.trace.input_tokens, tokens)
    return Hits(
        hit_blocks=traffic.total(traffic.blocks(tokens)),
        hit_tokens=traffic.total(tokens),
        hit_rate=traffic.rate(traffic.total(tokens)),
        memory_bound_prefills=traffic.total(is_memory_bound),
    )


def replay_cache(
    traffic: Traffic, replica: ReplicaModel, cache: CacheChoice, progress: Progress
) -> tuple[Ints, CacheHits]:
    capacity = cache.capacity_blocks(replica.deployment, traffic.block_size)
    tokens = traffic.replay(cache.policy, capacity, replica.hybrid, progress)
    hits, prefix_hit_rate = hit_figures(traffic, replica, tokens), None
    if replica.hybrid:
        any_prefix = traffic.replay(cache.policy, capacity, None, progress)
        prefix_hit_rate = traffic.rate(traffic.total(any_prefix))
    return tokens, CacheHits(
        prefix_hit_rate=prefix_hit_rate,
        spec=cache.spec,
        capacity_blocks=capacity,
        capacity_bytes=None if capacity is None else round(capacity * replica.block_bytes),
        **{name: getattr(hits, name) for name in hits.__struct_fields__},
    )


def _roofline(
    traffic: Traffic, scenario: Scenario, layouts: list[Layout], cached: Ints, memory_bound: int
) -> Roofline:
    trace, (replica, decode_replica) = traffic.trace, scenario.replayed_on(layouts)
    prompt, output = trace.input_tokens, trace.output_tokens
    compute_bound_decodes = traffic.total(
        decode_replica.cost.decode_is_compute_bound(prompt, output)
    )
    blur = None
    if trace.block_size is not None:
        middle = (len(prompt) - 1) // 2
        median = int(np.partition(prompt, middle)[middle])
        at_most = np.minimum(cached + (trace.block_size - 1), prompt)
        blur = BlockBlur(
            memory_bound_at_most=traffic.total(
                replica.cost.prefill_is_memory_bound(prompt, at_most)
            ),
            median_prompt_tokens=median,
            threshold_tokens=replica.cost.memory_bound_below(median),
        )
    prefills = len(trace) - traffic.warmup
    roofs = [_roof("prefill", replica.deployment), _roof("decode", decode_replica.deployment)]
    return Roofline(
        ridge=roofs[0].ridge,
        peak_flops_per_s=roofs[0].peak_flops_per_s,
        prefill=Bounds(compute_bound=prefills - memory_bound, memory_bound=memory_bound),
        decode=Bounds(
            compute_bound=compute_bound_decodes,
            memory_bound=traffic.total(output > 1) - compute_bound_decodes,
        ),
        block_blur=blur,
        attention_ridge=replica.cost.attention_ridge,
        pools=[] if replica is decode_replica is scenario.colocated else roofs,
    )


def _roof(role: str, deployment: Deployment) -> PoolRoof:
    return PoolRoof(
        role=role,
        gpu=deployment.gpu.name,
        ridge=deployment.ridge,
        peak_flops_per_s=deployment.gpus * deployment.gpu.peak_flops_per_s(deployment.dtype),
    )

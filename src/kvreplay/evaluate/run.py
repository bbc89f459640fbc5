"""The main job: replay the caches, cost each request, and simulate each layout."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from msgspec import structs

from kvreplay.arrays import Ints
from kvreplay.cost.deployment import Deployment
from kvreplay.errors import DeploymentError
from kvreplay.evaluate.advice import router_advice
from kvreplay.evaluate.contest import load_limits, with_load_range
from kvreplay.evaluate.figures import serving_figures
from kvreplay.evaluate.inputs import resolved_settings, trace_figures
from kvreplay.evaluate.judge import Judge
from kvreplay.evaluate.notices import option_notices, replica_notices, serving_notices
from kvreplay.evaluate.pricing import price_notices, priced
from kvreplay.evaluate.summary import (
    BlockBlur,
    Bounds,
    CacheHits,
    Hits,
    PoolRoof,
    Roofline,
    Serving,
    Summary,
)
from kvreplay.evaluate.verdict import ranked, verdict
from kvreplay.experiment.caches import CacheChoice
from kvreplay.experiment.experiment import Experiment
from kvreplay.experiment.layouts import Layout
from kvreplay.experiment.replica import ReplicaModel
from kvreplay.experiment.scenario import Scenario
from kvreplay.experiment.sources import source_names
from kvreplay.experiment.traffic import Traffic, read_traffic
from kvreplay.progress import Progress, ignore_progress
from kvreplay.serving.spec import Outcome, Watch
from kvreplay.trace.room import TO_KEEP_A_LAYOUT, TO_SIMULATE, require_room
from kvreplay.version import VERSION
from kvreplay.words.formatting import counted, share
from kvreplay.words.notices import Notice, notice, worded


class Evaluation(NamedTuple):
    summary: Summary
    traffic: Traffic
    scenario: Scenario
    cached_tokens: Ints  # of each request, in the first cache
    outcomes: dict[str, Outcome]  # by layout


def evaluate(
    source: Any,
    experiment: Experiment,
    progress: Progress = ignore_progress,
    steps_window_s: tuple[float, float] = (0.0, 0.0),
    sizes_one_layout: bool = True,
    outcome: Outcome | None = None,
    keeps_details: bool = True,
) -> Evaluation:
    """Steps that overlap `steps_window_s` are logged in each layout's `Outcome.steps`.

    Without `sizes_one_layout`, the most load is found only to rank layouts or to price a token.
    `outcome` is that of the one layout, where it has been simulated already.
    Without `keeps_details`, the outcomes serve for the summary, and not for tables of requests.
    """
    traffic = read_traffic(source, experiment.load, progress)
    if traffic.trace.unknowns:  # hits and bounds need no clock
        experiment = replace(experiment, layouts=())
    scenario, layouts = Scenario(experiment, traffic.block_size), experiment.layouts
    if fault := next(filter(None, map(scenario.ram_fault, layouts)), None):
        raise DeploymentError(fault)
    if layouts:
        each = TO_SIMULATE + TO_KEEP_A_LAYOUT * len(layouts)
        remedy = "Name fewer with --layout, or cut the trace with `kvreplay convert --start --end`"
        what = f"{counted(len(layouts), 'layout')} would each serve"
        require_room(len(traffic.trace), each, what, remedy)
    replica, sources = scenario.phases(*layouts)[0], source_names(source)
    notices = [*traffic.trace.doubts, *replica_notices(scenario, *layouts), *experiment.notices]
    notices += option_notices(experiment)

    cached_tokens, first = _replay(traffic, replica, experiment.caches[0], progress)
    caches = [first, *(_replay(traffic, replica, c, progress)[1] for c in experiment.caches[1:])]
    notices += _cache_notices(replica, caches)

    outcomes, figures, judged = dict[str, Outcome](), list[Serving](), None
    if layouts:
        # A user's class is run again only where a ranking or a price needs it.
        is_plain = not (experiment.plugins or experiment.is_driven)
        target = experiment.target
        watch = Watch(target.slo, (), *steps_window_s, None, target.load_window_s, keeps_details)
        runs = {layouts[0]: outcome} if outcome else _runs(traffic, scenario, watch, progress)
        figures, thin = _figures(traffic, scenario, runs, progress, sizes_one_layout and is_plain)
        outcomes = {layout.name: run for layout, run in runs.items()}
        figures = ranked(traffic, scenario, figures)
        if sizes_one_layout and is_plain:
            figures = [
                each if each.rank else with_load_range(traffic, scenario, *pair, each)
                for pair, each in zip(runs.items(), figures, strict=True)
            ]
        advice = router_advice(traffic, scenario, figures, progress) if is_plain else None
        judged = verdict(traffic, scenario, figures, outcomes, sources, advice)
        notices += [*serving_notices(traffic, scenario, runs, figures), *thin[:1]]
        notices += [advice.notice] if advice and not advice.is_to_blame else []
    summary = Summary(
        version=VERSION,
        sources=sources,
        settings=resolved_settings(experiment, traffic.trace) | {"layout": [*outcomes] or ["none"]},
        **worded(notices),
        trace=trace_figures(traffic, bool(layouts)),
        ceiling=_hits(traffic, replica, traffic.tokens(traffic.ceiling)),
        caches=caches,
        roofline=_roofline(traffic, scenario, cached_tokens, first.memory_bound_prefills),
        serving=figures,
        verdict=judged,
    )
    return Evaluation(summary, traffic, scenario, cached_tokens, outcomes)


def _runs(
    traffic: Traffic, scenario: Scenario, watch: Watch, progress: Progress
) -> dict[Layout, Outcome]:
    experiment = scenario.experiment
    judge = Judge(traffic, experiment.target, [experiment.router])
    return {
        layout: judge.watched(scenario.spec(layout), watch, progress, f"Simulating {layout.name}")
        for layout in experiment.layouts
    }


def _figures(
    traffic: Traffic,
    scenario: Scenario,
    outcomes: dict[Layout, Outcome],
    progress: Progress,
    sizes_one_layout: bool,
) -> tuple[list[Serving], list[Notice]]:
    experiment = scenario.experiment
    runs = {la: (serving_figures(traffic, scenario, la, run), run) for la, run in outcomes.items()}
    needs_limits = len(runs) > 1 or experiment.prices or sizes_one_layout
    is_wanted = needs_limits and not experiment.is_driven
    limits = load_limits(traffic, scenario, runs, progress) if is_wanted else {}
    figures = [
        priced(own, traffic, scenario, la, run, limits.get(la)) for la, (own, run) in runs.items()
    ]
    thin = [each for pair in limits.items() if experiment.prices for each in price_notices(*pair)]
    return figures, thin


def _cache_notices(replica: ReplicaModel, caches: list[CacheHits]) -> Iterator[Notice]:
    prefix = (first := caches[0]).prefix_hit_rate
    if prefix is not None and share(prefix) != share(first.hit_rate):
        rule, own = replica.hit_rule_statement(), first.hit_rate
        yield notice("hit_rule_cost_of_cache", rule=rule, cache=first.spec, own=own, prefix=prefix)
    for cache in caches:
        if cache.capacity_blocks == 0:
            yield notice("cache_below_a_block", cache=cache.spec, tokens=replica.block_size)


def _hits(traffic: Traffic, replica: ReplicaModel, tokens: Ints) -> Hits:
    is_memory_bound = replica.cost.prefill_is_memory_bound(traffic.trace.input_tokens, tokens)
    return Hits(
        hit_blocks=traffic.total(traffic.blocks(tokens)),
        hit_tokens=traffic.total(tokens),
        hit_rate=traffic.rate(traffic.total(tokens)),
        memory_bound_prefills=traffic.total(is_memory_bound),
    )


def _replay(
    traffic: Traffic, replica: ReplicaModel, cache: CacheChoice, progress: Progress
) -> tuple[Ints, CacheHits]:
    capacity = cache.capacity_blocks(replica.deployment, traffic.block_size)
    ttl_s = replica.experiment.ttl_s
    replay = partial(traffic.replay, cache.policy, capacity, block_bytes=replica.block_bytes)
    tokens = replay(replica.hybrid, progress, ttl_s)
    hits, prefix_hit_rate = _hits(traffic, replica, tokens), None
    if replica.hybrid:
        any_prefix = replay(None, progress, ttl_s)
        prefix_hit_rate = traffic.rate(traffic.total(any_prefix))
    return tokens, CacheHits(
        prefix_hit_rate=prefix_hit_rate,
        spec=cache.spec,
        capacity_blocks=capacity,
        capacity_bytes=None if capacity is None else round(capacity * replica.block_bytes),
        **structs.asdict(hits),
    )


def _roofline(traffic: Traffic, scenario: Scenario, cached: Ints, memory_bound: int) -> Roofline:
    trace, (replica, decode_replica) = traffic.trace, scenario.phases(*scenario.experiment.layouts)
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
    prefills = traffic.requests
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
        pools=[] if replica is decode_replica is scenario.first else roofs,
    )


def _roof(role: str, deployment: Deployment) -> PoolRoof:
    return PoolRoof(
        role=role,
        gpu=deployment.gpu.name,
        ridge=deployment.ridge,
        peak_flops_per_s=deployment.gpus * deployment.gpu.peak_flops_per_s(deployment.dtype),
    )

"""Where routing loses many hits or overloads the cluster, the router that would do better."""

from typing import NamedTuple

import numpy as np
from msgspec import structs

from kvreplay.evaluate.figures import serving_figures
from kvreplay.evaluate.judge import Judge
from kvreplay.evaluate.summary import Serving, merit
from kvreplay.experiment.layouts import Layout
from kvreplay.experiment.scenario import Scenario
from kvreplay.experiment.traffic import Traffic
from kvreplay.progress import Progress
from kvreplay.serving.routing.options import CACHE_AWARE_ROUTERS
from kvreplay.serving.spec import Watch
from kvreplay.words.notices import Notice, notice

_MUCH_LOST = 0.25  # of the ceiling's hits
_LEAST_GAIN = 0.05  # of the ceiling's hits
_NEAR_THE_TARGET = 0.9  # of its attainment; a router that gives less leaves the GPUs to blame
_MOST_REQUESTS = 20_000  # simulated again for each router, after the warm-up of --sessions


class Advice(NamedTuple):
    own: Serving
    rival: Serving  # the same layout under another router
    scope: str  # the part of the trace that it ran, in words
    notice: Notice
    is_to_blame: bool  # the rival meets the target, or ends an overload and nearly does


def router_advice(
    traffic: Traffic, scenario: Scenario, figures: list[Serving], progress: Progress
) -> Advice | None:
    """Try the other cache-aware routers on the best layout, and name one if it wins.

    Where that leaves an overload, they are tried on the best of the other kind too.
    """
    pairs = zip(scenario.experiment.layouts, figures, strict=True)
    order = sorted(pairs, key=lambda pair: merit(pair[1]))
    advice = _advice(traffic, scenario, *order[0], progress)
    best = order[0][1]
    rival = next((pair for pair in order if len(pair[1].pools) != len(best.pools)), None)
    if rival and best.overloaded and not (advice and advice.is_to_blame):
        second = _advice(traffic, scenario, *rival, progress)
        return second if second and second.is_to_blame else advice
    return advice


def _advice(
    traffic: Traffic, scenario: Scenario, layout: Layout, best: Serving, progress: Progress
) -> Advice | None:
    lost = best.lost_tokens.routing / max(1, best.ceiling_tokens) if best.lost_tokens else 0.0
    # An overload hides what routing costs: requests wait until their prefixes are evicted.
    has_choice = max(pool.replicas for pool in best.pools) > 1 and traffic.reuses_prefixes
    meets = scenario.experiment.target.meets
    is_strained = best.overloaded or (best.max_load or 1) < 1
    if lost < _MUCH_LOST and not (is_strained and has_choice):
        return None
    experiment, spec, scope = scenario.experiment, scenario.spec(layout), ""
    stop = traffic.trace.lead_in + _MOST_REQUESTS
    if is_cut := traffic.end > stop:
        lead_in = max(traffic.trace.lead_in, int(traffic.load.warmup * stop))
        traffic = traffic.part(np.arange(lead_in), np.arange(lead_in, stop))
        scope = f" on the first {_MOST_REQUESTS:,} requests"
    judge = Judge(traffic, experiment.target, [experiment.router])

    def tried(router: str) -> Serving:
        watch, stage = Watch(experiment.target.slo), f"Trying {router}"
        outcome = judge.watched(spec._replace(router=router), watch, progress, stage)
        return structs.replace(serving_figures(traffic, scenario, layout, outcome), router=router)

    own = tried(str(experiment.router)) if is_cut else best
    others = (tried(router) for router in CACHE_AWARE_ROUTERS if router != experiment.router)
    enough_hits = (own.hit_rate or 0) + _LEAST_GAIN * (traffic.rate(traffic.ceiling_tokens) or 0)

    def mends(rival: Serving) -> bool:
        is_near = rival.slo_attainment >= _NEAR_THE_TARGET * experiment.target.attainment
        ends_overload = own.overloaded and not rival.overloaded and is_near
        return not meets(best.score) and (ends_overload or meets(rival.score) > meets(own.score))

    better = [
        each
        for each in others
        if merit(each) < merit(own) and ((each.hit_rate or 0) >= enough_hits or mends(each))
    ]
    if not better:
        return None
    rival = min(better, key=merit)
    words = notice(
        "better_router",
        router=own.router,
        lost=lost,
        layout=layout.name,
        rival=rival.router,
        scope=scope,
        rival_hits=rival.hit_rate,
        hits=own.hit_rate,
        rival_met=rival.slo_attainment,
        met=own.slo_attainment,
    )
    return Advice(own, rival, scope, words, mends(rival))

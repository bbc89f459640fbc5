"""Where routing loses many hits, the router that would lose fewer."""

from collections.abc import Iterator

import numpy as np
from msgspec import structs

from kvreplay.evaluate.figures import serving_figures
from kvreplay.evaluate.summary import Serving, merit
from kvreplay.experiment.layouts import Layout
from kvreplay.experiment.scenario import Scenario
from kvreplay.experiment.traffic import Traffic
from kvreplay.plugins.interfaces import Router
from kvreplay.plugins.loading import Plugin
from kvreplay.progress import Progress
from kvreplay.serving.routing.options import CACHE_AWARE_ROUTERS
from kvreplay.serving.simulate import simulate
from kvreplay.serving.spec import Watch
from kvreplay.trace.tools.subset import take
from kvreplay.words.formatting import share

_MUCH_LOST = 0.25  # of the ceiling's hits
_LEAST_GAIN = 0.05  # of the same
_MOST_REQUESTS = 20_000  # simulated again for each router, after the warm-up of --sessions


def router_advice(
    traffic: Traffic,
    scenario: Scenario,
    layouts: list[Layout],
    figures: list[Serving],
    progress: Progress,
) -> Iterator[str]:
    """The other cache-aware routers are tried on the best layout, and named only if they win."""
    layout, best = min(zip(layouts, figures, strict=True), key=lambda pair: merit(pair[1]))
    lost = best.lost_tokens.routing / max(1, traffic.ceiling_tokens) if best.lost_tokens else 0.0
    if lost < _MUCH_LOST:
        return
    settings, spec, scope = scenario.settings, scenario.spec(layout), ""
    stop = traffic.trace.lead_in + _MOST_REQUESTS
    is_cut = len(traffic.trace) > stop
    if is_cut:
        opening = take(traffic.trace, np.arange(stop))
        traffic = Traffic(opening, traffic.options_once_applied)
        scope = f" on the first {_MOST_REQUESTS:,} requests"
    workload = traffic.workload(settings.serving, [settings.router])

    def tried(router: str | Plugin[Router]) -> Serving:
        watch, stage = Watch(settings.serving.slo), f"Trying {router}"
        outcome = simulate(workload, spec._replace(router=router), watch, progress, stage)
        return structs.replace(
            serving_figures(traffic, scenario, layout, outcome), router=str(router)
        )

    own = tried(settings.router) if is_cut else best
    others = (tried(router) for router in CACHE_AWARE_ROUTERS if router != settings.router)
    enough_hits = own.hit_tokens + _LEAST_GAIN * traffic.ceiling_tokens
    better = [
        each for each in others if each.hit_tokens >= enough_hits and merit(each) < merit(own)
    ]
    if better:
        rival = min(better, key=merit)
        yield (
            f"{own.router} loses {share(lost)} of the possible hits to routing in {layout.name}. "
            f"--router {rival.router} does better{scope}: a hit rate of {share(rival.hit_rate)} "
            f"against {share(own.hit_rate)}, and {share(rival.slo_attainment)} meet the SLO "
            f"against {share(own.slo_attainment)}"
        )

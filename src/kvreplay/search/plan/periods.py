"""How many of the winner's replicas each part of the day needs."""

import math
from dataclasses import replace
from fractions import Fraction

import numpy as np

from kvreplay.evaluate.api import HOURS_A_MONTH, span_s
from kvreplay.evaluate.windows import window_numbers
from kvreplay.executors.executor import values
from kvreplay.experiment.layouts import Layout
from kvreplay.experiment.target import USUAL_WINDOW_S
from kvreplay.experiment.traffic import Traffic
from kvreplay.search.plan.search import Found, Search
from kvreplay.search.plan.sizes import A_LITTLE
from kvreplay.search.plan.sizing import Sizing, least_size
from kvreplay.search.plan.summary import Period
from kvreplay.search.plan.trials import TrialRunner
from kvreplay.serving.clock import TICKS_PER_S

MOST_PERIODS = 48  # or one an hour
_NEARLY_A_DAY_S = 23 * 3600
_PRECISION = Fraction(1, 50)


def covers_a_day(traffic: Traffic) -> bool:
    return span_s(traffic) >= _NEARLY_A_DAY_S


def periods(search: Search, winner: Found) -> list[Period]:
    """Size each period that has requests alone, on each seed, warmed by the period before."""
    window_s, traffic, space = search.target.window_s, search.traffic, search.space
    is_asked = space.asked.base.experiment.options["window"] is not None
    is_billed = space.is_priced and covers_a_day(traffic)
    if not ((is_asked and window_s) or is_billed) or traffic.load.clients or traffic.load.sessions:
        return []
    window_s = window_s or USUAL_WINDOW_S
    arrival = search.runner.plain.workload.arrival[traffic.measured]
    windows = window_numbers(arrival, window_s)
    most = min(max(MOST_PERIODS, math.ceil(span_s(traffic) / 3600)), HOURS_A_MONTH)
    together = -(-(int(windows[-1]) + 1) // most)
    numbers, firsts = np.unique(windows // together, return_index=True)
    edges = [0, *(traffic.warmup + firsts).tolist(), len(traffic.trace)]
    times_ns = traffic.trace.arrival_ns[edges[1:-1]]
    other_edges = [
        [0, *np.searchsorted(each.trace.arrival_ns, times_ns).tolist(), len(each.trace)]
        for each in search.runner.draws[1:]
    ]
    sizes, cost = space.designs[winner.point.design].sizes, winner.cost + A_LITTLE
    sizing = Sizing(winner.point, sizes, _PRECISION, splits=2, below=cost)
    tasks = [
        (sizing, tuple(tuple(own[n : n + 3]) for own in (edges, *other_edges)))
        for n in range(len(numbers))
    ]
    layouts: list[Layout] = values(search.executor, _least_layout, search.runner, tasks)
    requests = np.diff(edges[1:]).tolist()
    # The whole trace needs the winner at some time, even if no period does alone.
    busiest = max(range(len(tasks)), key=lambda n: (sizes.cost(layouts[n]), requests[n]))
    layouts[busiest] = winner.point.layout
    length_s, origin_s = together * window_s, int(arrival[0]) / TICKS_PER_S
    return [
        Period(
            start_s=origin_s + number * length_s,
            end_s=min(origin_s + (number + 1) * length_s, int(arrival[-1]) / TICKS_PER_S),
            requests=count,
            replicas=list(layout.counts),
            gpus=layout.total(sizes.gpus),
            price_per_hour=float(sizes.cost(layout)) if space.is_priced else None,
        )
        for number, count, layout in zip(numbers.tolist(), requests, layouts, strict=True)
    ]


def _least_layout(runner: TrialRunner, task: tuple[Sizing, tuple[tuple[int, ...], ...]]) -> Layout:
    """The cheapest layout for a period. The winner's is known to do, so it is the limit."""
    sizing, rows_by_draw = task
    parts = [
        draw.part(np.arange(before, first), np.arange(first, end))
        for draw, (before, first, end) in zip(runner.draws, rows_by_draw, strict=True)
        if first < end
    ]
    tried = least_size(replace(runner, draws=parts), sizing)
    meeting = [
        p.layout for p, each in tried.items() if each.score and runner.target.meets(each.score)
    ]
    return min([sizing.guess.layout, *meeting], key=sizing.sizes.cost)

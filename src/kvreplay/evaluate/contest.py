"""The most load that a run's contenders carry: the best layout of each kind."""

import math
from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np
from msgspec import structs

from kvreplay.evaluate.headroom import LoadLimit, Stress, Tried, load_limit, stretched_limit
from kvreplay.evaluate.peak import peak_rows, rows_from, sample_rows
from kvreplay.evaluate.stretch import stretch_of
from kvreplay.evaluate.summary import Headroom, Serving, merit
from kvreplay.experiment.layouts import Layout
from kvreplay.experiment.scenario import Scenario
from kvreplay.experiment.traffic import Traffic
from kvreplay.progress import Progress
from kvreplay.serving.spec import Outcome

_FEWEST_SAMPLED = 4000  # requests
_MOST_RUN_WHOLE = 100_000  # requests, to confirm what their peak bears
_WORST_PARTS = 3  # of a longer trace, which confirm it instead
_FEW_LAYOUTS = 3  # then each is a contender


def load_limits(
    traffic: Traffic,
    scenario: Scenario,
    runs: dict[Layout, tuple[Serving, Outcome]],
    progress: Progress,
) -> dict[Layout, LoadLimit | None]:
    """The most load of each contender; with prices, of every layout, to price its tokens."""
    target, peak = scenario.experiment.target, _peak_of(traffic)
    stress = cache(lambda layout: Stress.of(peak, scenario, layout))
    limits: dict[Layout, LoadLimit | None] = {}

    def meets(layout: Layout) -> bool:
        return target.meets(runs[layout][0].score)

    def find(layout: Layout, least: float = 1.0) -> Headroom | None:
        """The layout's headroom; None if `least` is not 1 and the layout misses at that load."""
        progress(f"Finding the load that {layout.name} bears", 0.0)
        is_known = peak is traffic and least == 1
        run = Tried(traffic, runs[layout][1]) if is_known else stress(layout).run_at(least)
        if least != 1 and not stress(layout).holds(run):
            return None
        if least < 1:
            return find(layout)
        limit = load_limit(stress(layout), run, least)
        limit = limits[layout] = limit if peak is traffic else confirmed(layout, limit)
        return limit and limit.headroom

    def confirmed(layout: Layout, limit: LoadLimit | None) -> LoadLimit | None:
        """The peak in tokens need not be where the target fails first."""
        whole = Tried(traffic, runs[layout][1])
        for part in _checks(traffic, whole.run):
            other = Stress.of(part, scenario, layout)
            if limit and not other.holds(other.run_at(limit.headroom.holds_at)):
                found = load_limit(other, whole if part is traffic else other.run_at(1.0))
                limit = found and min(found, limit, key=lambda each: each.headroom.holds_at)
        if meets(layout) != bool(limit and limit.headroom.holds_at >= 1):
            return load_limit(Stress.of(traffic, scenario, layout), whole)
        return limit

    def climb(splits: Sequence[Layout]) -> None:
        """Hill-climb from the best split. To lead, a split must hold where the leader breaks."""
        place = min(range(len(splits)), key=lambda each: merit(runs[splits[each]][0]))
        room, step, tried = find(splits[place]), math.ceil(len(splits) / 4), {place}
        while step and room and room.breaks_at:
            near = [
                n for n in (place + step, place - step) if 0 <= n < len(splits) and n not in tried
            ]
            if not near:
                step //= 2
                continue
            tried.add(near[0])
            found = find(splits[near[0]], room.breaks_at)
            if found and found.holds_at > room.holds_at:
                place, room = near[0], found

    if not stress(next(iter(runs))).has_a_rate:
        return limits
    if scenario.experiment.prices or len(runs) <= _FEW_LAYOUTS:
        for layout in runs:
            find(layout)
        return limits
    for kind in dict.fromkeys(layout.kind for layout in runs):
        alike = sorted((each for each in runs if each.kind == kind), key=lambda each: each.counts)
        climb(list(filter(meets, alike)) or alike)
    return limits


def with_load_range(
    traffic: Traffic, scenario: Scenario, layout: Layout, run: Outcome, figures: Serving
) -> Serving:
    """Add the range of the most load over the cost model's error, found on the peak alone."""
    if not (load := figures.max_load) or figures.max_load_is_least:
        return figures
    batch = math.ceil(run.largest_batch * load)
    fast, slow = stretch_of(
        traffic, scenario, layout, min(batch, scenario.phases(layout)[1].deployment.max_seqs)
    )
    stress = Stress.of(_peak_of(traffic), scenario, layout)
    low, high = (stretched_limit(stress, load, f) if f != 1 else load for f in (slow, fast))
    return structs.replace(figures, max_load_range=[min(low, load), max(high, load)])


def _peak_of(traffic: Traffic) -> Traffic:
    """A long trace's busiest five minutes, or more, after a warm-up. A short trace itself."""
    if traffic.end <= 2 * _FEWEST_SAMPLED or traffic.load.clients:
        return traffic
    lead_in, rows = sample_rows(traffic, max(_FEWEST_SAMPLED, len(peak_rows(traffic))))
    return traffic.part(lead_in, rows) if 2 * len(rows) < traffic.end else traffic


def _checks(traffic: Traffic, run: Outcome) -> Iterator[Traffic]:
    """The traffic that confirms a limit: all of it, or a very long trace's worst parts."""
    if len(traffic.trace) <= _MOST_RUN_WHOLE:
        yield traffic
    elif not traffic.trace.lead_in:  # a steady load is alike throughout
        firsts = np.arange(traffic.warmup, len(traffic.trace), _FEWEST_SAMPLED)
        waits, misses = (np.add.reduceat(e, firsts, dtype=float) for e in (run.queue, ~run.met_slo))
        for first in firsts[np.lexsort((waits, misses))[-_WORST_PARTS:]].tolist():
            yield traffic.part(*rows_from(traffic, first, _FEWEST_SAMPLED))

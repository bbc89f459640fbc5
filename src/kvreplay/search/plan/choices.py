"""The deployments that a plan shows, with all their figures."""

from typing import NamedTuple

from msgspec import structs

from kvreplay.evaluate.figures import serving_figures
from kvreplay.evaluate.headroom import LoadLimit, Stress, Tried, load_limit
from kvreplay.evaluate.notices import replica_notices, serving_notices
from kvreplay.evaluate.pricing import price_notices, priced
from kvreplay.executors.executor import values
from kvreplay.experiment.command import command_line
from kvreplay.search.plan.limits import limit
from kvreplay.search.plan.search import Found, Search
from kvreplay.search.plan.summary import Candidate, Choice
from kvreplay.serving.spec import Outcome
from kvreplay.words.notices import Notice


class Chosen(NamedTuple):
    choice: Choice
    notices: list[Notice]  # of its run
    largest_batch: int


class _Examined(NamedTuple):
    planned: Outcome
    load_limit: LoadLimit | None
    strained: Tried  # at the rate that breaks it, if one does


def candidate(search: Search, found: Found) -> Candidate:
    space, runner, (cost, score, missed_overall, point) = search.space, search.runner, found
    must_survive = (
        runner.target.window_s or runner.spare or max(runner.headroom, len(runner.draws)) > 1
    )
    return Candidate(
        name=space.name(point),
        family=space.group(point).family,
        gpu=space.group(point).gpu,
        gpus=space.gpus(point),
        layout=point.layout.name,
        options=space.options(point),
        price_per_hour=float(cost) if space.is_priced else None,
        slo_attainment=float(1 - missed_overall),
        worst_attainment=float(1 - score.missed) if must_survive else None,
        overloaded=score.overloaded,
        meets_slo=search.meets(found),
    )


def choices(search: Search, chosen: list[Found], sources: list[str]) -> list[Chosen]:
    """Simulate each chosen deployment in full, and find its headroom and its limit."""
    traffic, space = search.traffic, search.space
    stresses = [Stress.of(traffic, space.scenario(f.point), f.point.layout) for f in chosen]
    tasks = [(n, search.meets(found) or space.is_priced) for n, found in enumerate(chosen)]
    examined = values(search.executor, _examine, stresses, tasks)
    return [_choice(search, *pair, sources) for pair in zip(chosen, examined, strict=True)]


def _examine(stresses: list[Stress], task: tuple[int, bool]) -> _Examined:
    stress, wants_limit = stresses[task[0]], task[1]

    def in_full(load: float) -> Tried:
        judge = stress.judge(load)
        return Tried(judge.traffic, judge.in_full(stress.spec))

    planned = strained = in_full(1.0)
    found = load_limit(stress, planned) if wants_limit else None
    if found and (speedup := found.headroom.breaks_at or 1.0) > 1:
        strained = in_full(speedup)
    return _Examined(planned.run, found, strained)


def _choice(search: Search, found: Found, examined: _Examined, sources: list[str]) -> Chosen:
    traffic, layout, brief = search.traffic, found.point.layout, candidate(search, found)
    scenario, (run, most_load, strained) = search.space.scenario(found.point), examined
    serving = serving_figures(traffic, scenario, layout, run)
    serving = priced(serving, traffic, scenario, layout, run, most_load)
    speedup = max(1.0, (most_load and most_load.headroom.breaks_at) or 1.0)
    choice = Choice(
        **structs.asdict(brief),
        command=command_line("run", sources, brief.options),
        serving=serving,
        price_per_million_tokens=serving.price_per_million_tokens,
        price_per_million_output_tokens=serving.price_per_million_output_tokens,
        headroom=most_load.headroom if most_load and brief.meets_slo else None,
        limit=limit(strained.traffic, scenario, layout, strained.run, speedup),
    )
    notices = [*replica_notices(scenario, layout), *scenario.first.hit_rule_cost(traffic)]
    notices += serving_notices(traffic, scenario, {layout: run}, [serving])
    notices += price_notices(layout, most_load) if serving.price_per_hour else []
    return Chosen(choice, list(dict.fromkeys(notices)), run.largest_batch)

"""The cheapest deployment that meets an SLO."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any, NamedTuple

from msgspec import structs

from kvreplay.config.options import settings_of
from kvreplay.errors import DeploymentError
from kvreplay.evaluate.api import ApiPrice, against, api_costs, span_s, ttl_notices
from kvreplay.evaluate.inputs import trace_figures
from kvreplay.executors.executor import Executor
from kvreplay.executors.options import open_executor
from kvreplay.experiment.command import ALWAYS_NAMED, command_line, worth_naming
from kvreplay.experiment.sources import adapters, source_names
from kvreplay.experiment.traffic import Traffic
from kvreplay.launch.launch import ToLaunch, checkpoint_for, launch
from kvreplay.progress import Progress, ignore_progress
from kvreplay.search.plan.bills import bill_of, following_hourly, tier_worth
from kvreplay.search.plan.choices import candidate, choices
from kvreplay.search.plan.describe import answer, risks, why_none
from kvreplay.search.plan.exhaustive import ExhaustiveSearch
from kvreplay.search.plan.guided import GuidedSearch
from kvreplay.search.plan.launchable import stacks_of
from kvreplay.search.plan.options import SPACE_OPTIONS, PlanOptions
from kvreplay.search.plan.periods import periods
from kvreplay.search.plan.proof import proof
from kvreplay.search.plan.replicas import ReplicaKinds, usable_replicas
from kvreplay.search.plan.search import Answer, Found, Search
from kvreplay.search.plan.seeds import Draws, seed_spread
from kvreplay.search.plan.sensitivity import robustness, sensitivity
from kvreplay.search.plan.settings import SpaceSettings
from kvreplay.search.plan.space import Space
from kvreplay.search.plan.summary import Candidate, PlanSummary, SeedSpread, gpus_range
from kvreplay.search.plan.trials import Trial, TrialRunner
from kvreplay.version import VERSION
from kvreplay.words.formatting import first_few
from kvreplay.words.notices import Notice, notice, worded

_ALWAYS_NAMED = (*ALWAYS_NAMED, "slo_ttft", "slo_tpot", "attainment")


class Planned(NamedTuple):
    summary: PlanSummary
    traffic: Traffic
    winner: ToLaunch | None


def find_plan(
    source: Any,
    asked: SpaceSettings,
    own: PlanOptions,
    progress: Progress = ignore_progress,
    announce: Callable[[str], None] = lambda sentence: None,
) -> Planned:
    """Plan one model. `announce` gets the answer as soon as it is known, before the checks."""
    replicas, notices = usable_replicas(asked)  # what is impossible fails before a long read
    if asked.stack:
        checkpoint_for(asked.stack, replicas[0].experiment.pools[0].deployment, own.checkpoint)
    with closing(open_executor(asked.executor)) as executor:
        draws = Draws(source, asked.base.experiment.load, progress)
        (traffic,) = draws.first(1)
        price = own.api_price and ApiPrice.parse(own.api_price)
        bills = api_costs(traffic, price, price.usual_ttls_s, progress) if price else []

        def search_in(kinds: list[ReplicaKinds]) -> _Searched:
            space = Space(asked, kinds, traffic.block_size)
            found = _search(space, own, draws, own.seeds or 1, executor, progress)
            if own.seeds is None and found.spread and not all(found.spread.meets_slo):
                return _search(space, own, draws, len(found.spread.meets_slo), executor, progress)
            return found

        search, *_ = found = search_in(replicas)
        notices = [*traffic.trace.doubts, *notices, *_option_notices(asked)]
        notices += [notice("not_searched", why=why) for why in search.space.not_searched]
        if own.emit and (names := sorted({*adapters(traffic.trace).values()})):
            notices.append(notice("adapters_not_launched", names=first_few(names, 5)))
        notices += ttl_notices((each.ttl_s for each in bills), span_s(traffic))
        summary = _summary(found, own, source_names(source), notices, announce)
        winner = found.winner
        if not (winner and summary.winner):
            return Planned(structs.replace(summary, api_cost=bills), traffic, None)
        scenario, hourly = search.space.scenario(winner.point), summary.winner.price_per_hour
        tiers = []
        for name in (tier.name for tier in asked.base.experiment.tiers):
            chosen = next((tier for tier in scenario.experiment.tiers if tier.name == name), None)
            other = _without(name, replicas, search_in) if chosen else summary.winner
            tiers.append(tier_worth(name, chosen, summary.winner, other))
    deployed = ToLaunch(scenario, winner.point.layout, own.checkpoint, traffic.longest_context)
    summary = structs.replace(
        summary,
        launch=launch(asked.stack, *deployed) if asked.stack else None,
        bill=bill_of(hourly, following_hourly(search, winner, summary.periods)),
        tiers=tiers,
        api_cost=against(bills, hourly),
    )
    return Planned(summary, traffic, deployed)


class _Searched(NamedTuple):
    search: Search
    answer: Answer
    spread: SeedSpread | None  # of the winner

    @property
    def winner(self) -> Found | None:
        leader = self.search.leader(self.answer.best.values())
        return leader if self.search.meets(leader) else None


def _search(
    space: Space, own: PlanOptions, draws: Draws, seeds: int, executor: Executor, progress: Progress
) -> _Searched:
    runner = TrialRunner.of(space, draws.first(seeds))
    runner = replace(runner, spare=own.spare, headroom=own.headroom)
    kind = ExhaustiveSearch if own.exhaustive else GuidedSearch
    search = kind(space, runner, executor, progress)
    best, frontier, counts = search.answer()
    least = {found: _with_least_room(search, found) for found in best.values()}
    best = {group: least[found] for group, found in best.items()}
    found = _Searched(search, Answer(best, [least.get(f, f) for f in frontier], counts), None)
    if not (winner := found.winner):
        return found
    progress("Trying other seeds", 0.0)
    return found._replace(spread=seed_spread(draws, seeds, space, winner.point, executor))


def _with_least_room(search: Search, found: Found) -> Found:
    """Of the tiers' sizes that meet the target with these replicas, the cheapest and smallest."""
    points = search.space.with_less_room(found.point) if search.meets(found) else []
    tried = search.attempts([Trial(point, search.target.allowed_missed) for point in points])
    meeting = filter(search.meets, search.found(zip(points, tried, strict=True)))
    return min([*meeting, found], key=lambda each: each.cost)


def _without(
    tier: str, replicas: list[ReplicaKinds], search_in: Callable[[list[ReplicaKinds]], _Searched]
) -> Candidate | None:
    """The winner of a plan that is not given this tier."""
    others = tuple(each for each in replicas[0].experiment.tiers if each.name != tier)
    kinds = [ReplicaKinds(kind, replace(base, tiers=others)) for kind, base in replicas]
    try:
        found = search_in(kinds)
    except DeploymentError:  # as where a stack's store lies below host memory
        return None
    return found.winner and candidate(found.search, found.winner)


def _summary(
    searched: _Searched,
    own: PlanOptions,
    sources: list[str],
    notices: list[Notice],
    announce: Callable[[str], None],
) -> PlanSummary:
    search, (best, frontier, counts), spread = searched
    space, progress = search.space, search.progress

    def leaders(field: str) -> dict[str, Found]:
        names = dict.fromkeys(getattr(group, field) for group in best)
        return {n: search.leader(best[g] for g in best if getattr(g, field) == n) for n in names}

    leader, families = search.leader(best.values()), leaders("family")
    winner = leader if search.meets(leader) else None
    if winner:
        announce(answer(search, candidate(search, winner)))
    progress("Finding the headroom", 0.0)
    chosen = dict(zip(families, choices(search, list(families.values()), sources), strict=True))
    choice, run_notices, batch = chosen[space.group(leader.point).family]
    scenario, layout = space.scenario(leader.point), leader.point.layout
    cases, needs = [], []
    if winner:
        progress("Allowing for the cost model's error", 0.3)
        cases = sensitivity(search, winner, batch)
        progress("Sizing each window", 0.7)
        needs = periods(search, winner)
        notices += risks(search, spread)
    stacks, stack_sentence = stacks_of(scenario, layout) if winner else ([], "")
    settings = space.asked.options | settings_of(own)
    options = worth_naming(settings, PlanOptions, *SPACE_OPTIONS, always=_ALWAYS_NAMED)
    return PlanSummary(
        version=VERSION,
        sources=sources,
        settings=settings | _resolved(search, leader),
        command=command_line("plan", sources, options),
        **worded([*notices, *run_notices]),
        trace=trace_figures(search.traffic),
        sentence=(answer if winner else why_none)(search, choice),
        winner=choice if winner else None,
        colocated=chosen["colocated"][0] if "colocated" in chosen else None,
        pd=chosen["pd"][0] if "pd" in chosen else None,
        frontier=[candidate(search, found) for found in frontier],
        sensitivity=cases,
        robustness=robustness(search, cases) if winner else "",
        accuracy=scenario.accuracy_statement([layout], search.traffic.reuses_prefixes),
        search=counts,
        gpus_range=gpus_range(choice.gpus, cases),
        by_gpu=[candidate(search, found) for found in leaders("gpu").values()],
        searched=_values_searched(space),
        seeds=spread,
        periods=needs,
        stacks=stacks,
        stack_sentence=stack_sentence,
        proof=proof(search.traffic, scenario, choice, cases, sources, options) if winner else None,
    )


def _values_searched(space: Space) -> dict[str, list[Any]]:
    pools = [each.deployment.sharding for design in space.designs for each in design.replicas]
    names = ("tp", "ep", "pp", "attention_dp", "kv_dtype")
    return {name: sorted({getattr(pool, name) for pool in pools}) for name in names}


def _resolved(search: Search, leader: Found) -> dict[str, Any]:
    """What the defaults came to. EP, attention and KV type are the leader's unless listed."""
    designs, own = search.space.designs, search.space.asked.own
    resolved: dict[str, Any] = {
        "block_size": search.traffic.trace.block_size,
        "tp": _values_searched(search.space)["tp"],
    }
    first = designs[leader.point.design].replicas[0].deployment.sharding
    resolved |= {
        "ep": list(own.ep) if len(own.ep) > 1 else own.ep[0] if own.ep else first.ep,
        "attention_dp": first.attention_dp if own.attention_dp is None else own.attention_dp,
        "kv_dtype": list(own.kv_dtype) if len(own.kv_dtype) > 1 else first.kv_dtype,
    }
    # An engine's share of the HBM that varies with the deployment stays unresolved.
    deployment = designs[leader.point.design].scenario.first.deployment
    utilization = deployment.options.gpu_memory_utilization or deployment.engine.fixed_utilization
    return resolved | {"gpu_memory_utilization": utilization}


def _option_notices(asked: SpaceSettings) -> Iterator[Notice]:
    experiment = asked.base.experiment
    if not experiment.prices and len(asked.gpus) > 1:
        yield notice("gpus_cost_the_same")
    yield from experiment.prices.notices(tier.name for tier in experiment.tiers)
    yield from experiment.notices

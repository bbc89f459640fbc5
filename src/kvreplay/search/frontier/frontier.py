"""What a budget of GPUs can give: throughput for each GPU against speed for each user."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

from msgspec import structs

from kvreplay.config.options import known_options, option_names, settings_of
from kvreplay.errors import DeploymentError
from kvreplay.evaluate.inputs import trace_figures
from kvreplay.evaluate.notices import replica_notices
from kvreplay.evaluate.pricing import per_million, throughput_of
from kvreplay.executors.options import open_executor
from kvreplay.experiment.command import ALWAYS_NAMED, command_line, worth_naming
from kvreplay.experiment.experiment import LoadSettings
from kvreplay.experiment.models import one_model
from kvreplay.experiment.options import check_one_load
from kvreplay.experiment.sources import read_source, source_names
from kvreplay.experiment.target import Target
from kvreplay.experiment.traffic import Traffic
from kvreplay.progress import Progress, ignore_progress
from kvreplay.search.frontier.options import FrontierOptions
from kvreplay.search.frontier.summary import FrontierPoint, FrontierSummary
from kvreplay.search.frontier.sweep import LoadSweep, Measured, OfferedLoad
from kvreplay.search.plan.options import SPACE_OPTIONS
from kvreplay.search.plan.replicas import usable_replicas
from kvreplay.search.plan.settings import SpaceSettings
from kvreplay.search.plan.space import Space
from kvreplay.trace.model import Trace
from kvreplay.version import VERSION
from kvreplay.words.formatting import amount, given_share, price
from kvreplay.words.notices import Notice, notice, worded

_MOST_LOADS, _MOST_CLIENTS_A_GPU = 10, 256
_LEAST_TURNS = 4  # requests a client; with fewer, most of a run is its start and its end
_USERS_A_GPU = (1, 2, 4, 8, 16, 32, 64)
_SESSION_MULTIPLES = (1 / 8, 1 / 4, 1 / 2, 1, 2, 4)


def find_frontier(
    source: Any, given: Mapping[str, Any], progress: Progress = ignore_progress
) -> FrontierSummary:

    def settle(own: dict[str, Any]) -> dict[str, Any]:
        _settings(own, by_users=own.get("duration") is not None)
        return own

    known = option_names(FrontierOptions, *SPACE_OPTIONS)
    source, given = one_model(source, given, known, settle, progress)
    own, asked = _settings(given, by_users=given.get("duration") is not None)
    replicas, notices = usable_replicas(asked)
    base = asked.base.experiment
    with closing(open_executor(asked.executor)) as executor:
        asked_load = replace(base.load, clients=max(own.concurrency, default=None))
        trace = read_source(source, asked_load, progress)
        trace.require_load()
        # Clients in a closed loop are as many as the conversations at most, and mostly think.
        if trace.has_think_times and base.load.follow_turns is not False:
            own, asked = _settings(given, by_users=True)
            base = asked.base.experiment
        loads = list(_loads(trace, own, base.load))
        space = Space(asked, replicas, loads[0].traffic.block_size)
        sweep = LoadSweep(space, executor, progress)
        found = sweep.frontier(loads)
    if not found:
        raise DeploymentError(
            "no deployment keeps up and completes a reply of two tokens: lower --sessions, raise "
            "--gpus, or see what `kvreplay run` says"
        )
    sources, varied = source_names(source), "sessions" if own.sessions else "concurrency"
    points = [_point(space, each, varied, sources) for each in found]
    traffic, busiest = loads[-1].traffic, max(found, key=lambda each: each.throughput)
    scenario, layout = space.scenario(busiest.point), busiest.point.layout
    notices += [*replica_notices(scenario, layout), *_notices(space, found, busiest, loads[-1])]
    settings = asked.options | settings_of(own)
    options = worth_naming(settings, FrontierOptions, *SPACE_OPTIONS, always=ALWAYS_NAMED)
    return FrontierSummary(
        version=VERSION,
        sources=sources,
        settings=settings,
        **worded([*trace.doubts, *notices]),
        trace=trace_figures(traffic),
        command=command_line("frontier", sources, options),
        sentence=_sentence(points, base.target),
        load="sessions" if own.sessions else "concurrency",
        points=points,
        simulated=sweep.simulated,
        accuracy=scenario.accuracy_statement([layout], traffic.reuses_prefixes),
    )


def _settings(given: Mapping[str, Any], by_users: bool) -> tuple[FrontierOptions, SpaceSettings]:
    options = known_options(given, FrontierOptions, *SPACE_OPTIONS)
    own = FrontierOptions.take(options | {"router": None})
    check_one_load(own.sessions, own.concurrency)
    if by_users and not (own.sessions or own.concurrency):
        own = structs.replace(own, sessions=tuple(each * own.gpus for each in _USERS_A_GPU))
    routers = own.router if options.get("router") is None else options["router"]
    options |= {"gpus": own.gpus, "layout": own.layout, "router": routers, "concurrency": None}
    asked = SpaceSettings.take(options | {"sessions": max(own.sessions, default=None)})
    return structs.replace(own, router=asked.own.router), asked


def _loads(trace: Trace, own: FrontierOptions, load: LoadSettings) -> Iterator[OfferedLoad]:
    sessions = set(own.sessions)
    if len(sessions) == 1:
        sessions = {max(1, round(own.sessions[0] * each)) for each in _SESSION_MULTIPLES}
    for count in sorted(sessions):
        yield OfferedLoad(count, Traffic(trace, replace(load, sessions=count)))
    if not sessions:
        traffic = Traffic(trace, load)
        most = max(1, min(len(traffic.trace) // _LEAST_TURNS, _MOST_CLIENTS_A_GPU * own.gpus))
        usual = [1 << power for power in range(most.bit_length())][-_MOST_LOADS:]
        for count in sorted(set(own.concurrency or usual)):
            yield OfferedLoad(count, traffic.with_load(clients=count))


def _point(space: Space, found: Measured, varied: str, sources: list[str]) -> FrontierPoint:
    load, point, figures, meets_slo, group = found
    options = space.options(point) | {varied: load}
    tokens_per_s = throughput_of(figures, space.gpus(point)).tokens_per_s
    hourly = float(space.cost(point)) if space.is_priced else None
    if varied == "sessions":  # `run` would price it at the most load that the SLO allows
        options.pop("price", None)
    return FrontierPoint(
        name=space.name(point),
        gpu=group.gpu,
        family=group.family,
        gpus=space.gpus(point),
        load=load,
        options=options,
        command=command_line("run", sources, options),
        output_tokens_per_s_per_gpu=found.throughput,
        tokens_per_s_per_user=found.speed,
        price_per_million_tokens=hourly and per_million(hourly, tokens_per_s),
        ttft_p99_ms=figures.ttft_ms.p99,
        slo_attainment=figures.slo_attainment,
        meets_slo=meets_slo,
    )


def _notices(
    space: Space, found: list[Measured], busiest: Measured, heaviest: OfferedLoad
) -> Iterator[Notice]:
    for group in space.groups:
        if all(each.group != group for each in found):
            yield notice("none_keeps_up", family=group.family, gpu=group.gpu)
    if (most := max(found, key=lambda each: each.figures.rejected).figures).rejected:
        yield notice("rejected_at_some_load", count=most.rejected, requests=most.requests)
    traffic = heaviest.traffic
    if traffic.load.clients and len(traffic.trace) < 2 * _LEAST_TURNS * busiest.load:
        yield notice("trace_short_for_clients", clients=busiest.load)


def _sentence(points: list[FrontierPoint], target: Target) -> str:
    def words(point: FrontierPoint) -> str:
        cost = point.price_per_million_tokens
        return (
            f"{amount(point.output_tokens_per_s_per_gpu)} output tokens a second for each GPU, at "
            f"{amount(point.tokens_per_s_per_user)} for each user ({point.name}"
            f"{'' if cost is None else f'; {price(cost)} a million tokens'})"
        )

    most = max(points, key=lambda point: point.output_tokens_per_s_per_gpu)
    fastest = max(points, key=lambda point: point.tokens_per_s_per_user)
    wanted = given_share(target.attainment)
    lead = f"No point has {wanted} of its requests within the SLO."
    if meeting := [point for point in points if point.meets_slo]:
        best = max(meeting, key=lambda point: point.output_tokens_per_s_per_gpu)
        lead = f"The most throughput with {wanted} in the SLO is {words(best)}."
    beyond = "" if most.meets_slo else f" Outside the SLO, the most is {words(most)}."
    return (
        f"{lead}{beyond} The most that a user gets is {amount(fastest.tokens_per_s_per_user)} "
        f"tokens a second ({fastest.name})."
    )

"""A plan for each model that a trace names, and then the whole fleet's."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from msgspec import structs

from kvreplay.config.options import known_options, option_names
from kvreplay.errors import errors_about
from kvreplay.evaluate.api import added, against
from kvreplay.evaluate.models import common_fields, fleet_figures, shared_settings, whole_span_s
from kvreplay.evaluate.summary import FleetFigures
from kvreplay.executors.options import ExecutorOptions
from kvreplay.experiment.command import as_given, command_line
from kvreplay.experiment.fleet import Deployed
from kvreplay.experiment.models import ModelPart, by_model, gpus_named
from kvreplay.experiment.pools import Catalogue
from kvreplay.experiment.sources import source_names
from kvreplay.launch.launch import launch_all
from kvreplay.progress import Progress, ignore_progress
from kvreplay.search.plan.bills import bill_of
from kvreplay.search.plan.options import PLAN_OPTIONS, STACK_NAMES, PlanOptions
from kvreplay.search.plan.plan import Planned, find_plan
from kvreplay.search.plan.settings import SpaceSettings, plan_settings
from kvreplay.search.plan.summary import PlanSummary, SearchCounts
from kvreplay.words.formatting import counted, price

PlanPart = ModelPart[tuple[SpaceSettings, PlanOptions]]


def plan_parts(
    source: Any,
    options: Mapping[str, Any],
    catalogue: Catalogue,
    progress: Progress = ignore_progress,
) -> list[PlanPart]:
    given, known = known_options(options, *PLAN_OPTIONS), option_names(*PLAN_OPTIONS)

    def settle(own: dict[str, Any]) -> tuple[SpaceSettings, PlanOptions]:
        return plan_settings(own, catalogue, other_gpus=gpus_named(given))

    return by_model(source, given, known, settle, progress)


def plan_fleet(
    parts: list[PlanPart],
    options: Mapping[str, Any],
    progress: Progress = ignore_progress,
    announce: Callable[[str], None] = lambda sentence: None,
) -> PlanSummary:
    """`announce` is as for `find_plan`, where there is one model."""
    if len(parts) == 1:
        return find_plan(parts[0].source, *parts[0].settings, progress, announce).summary
    _, own = parts[0].settings
    shares_nodes = own.whole_nodes and not own.spare  # a spare node is one model's
    planned = {}
    for name, source, (asked, options_of_plan) in parts:
        if shares_nodes:
            asked = replace(asked, whole_nodes=False)
            options_of_plan = structs.replace(options_of_plan, whole_nodes=False)
        with errors_about(name):
            planned[name] = find_plan(
                source, asked, options_of_plan, partial(_of_model, progress, name)
            )
    given = as_given(known_options(options, *PLAN_OPTIONS), *PLAN_OPTIONS)
    of_executor = option_names(ExecutorOptions)
    given = {name: value for name, value in given.items() if name not in of_executor}
    return _summary(planned, own, command_line("plan", source_names(parts[0].source), given))


def _of_model(progress: Progress, name: str, stage: str, done: float) -> None:
    progress(f"{name}: {stage}", done)


def _summary(planned: Mapping[str, Planned], own: PlanOptions, command: str) -> PlanSummary:
    plans = {name: each.summary for name, each in planned.items()}
    winners = {name: each.winner for name, each in planned.items() if each.winner}
    traffics, fleet = [each.traffic for each in planned.values()], None
    span_s = whole_span_s(traffics)
    bills = [added(alike) for alike in zip(*(p.api_cost for p in plans.values()), strict=True)]
    if len(winners) == len(plans):
        prices = [plan.winner.price_per_hour for plan in plans.values() if plan.winner]
        fleet = fleet_figures(
            [Deployed(*each[:2]) for each in winners.values()], prices, own.whole_nodes
        )
    hourly = fleet.price_per_hour if fleet else None
    counts = {
        name: sum(getattr(plan.search, name) for plan in plans.values())
        for name in SearchCounts.__struct_fields__
        if name != "method"
    }
    settings = shared_settings(plans.values()) | {"whole_nodes": own.whole_nodes}
    return PlanSummary(
        **common_fields(plans, span_s, settings),
        command=command,
        sentence=_sentence(plans, fleet),
        winner=None,
        colocated=None,
        pd=None,
        frontier=[],
        sensitivity=[],
        robustness="",
        accuracy=" ".join(dict.fromkeys(plan.accuracy for plan in plans.values())),
        search=SearchCounts(**counts, method="exhaustive" if own.exhaustive else "guided"),
        gpus_range=_gpus_range(list(plans.values())),
        stacks=[s for s in STACK_NAMES if all(s in plan.stacks for plan in plans.values())],
        launch=launch_all(own.emit.lower(), winners) if own.emit and fleet else None,
        bill=bill_of(hourly, None if own.whole_nodes else _following(list(plans.values()))),
        api_cost=against(bills, hourly),
        models={name: plan.winner for name, plan in plans.items()},
        plans={name: structs.replace(plan, launch=None) for name, plan in plans.items()},
        fleet=fleet,
    )


def _following(plans: list[PlanSummary]) -> float | None:
    hourly = [plan.bill.following_per_hour if plan.bill else None for plan in plans]
    return None if None in hourly else sum(filter(None, hourly))


def _gpus_range(plans: list[PlanSummary]) -> list[int | None] | None:
    """The sum of the models' ranges, as if the cost model erred the same way for all."""
    ranges = [plan.gpus_range for plan in plans if plan.gpus_range]
    if len(ranges) < len(plans):
        return None
    return [None if None in ends else sum(filter(None, ends)) for ends in zip(*ranges, strict=True)]


def _sentence(plans: Mapping[str, PlanSummary], fleet: FleetFigures | None) -> str:
    if fleet is None:
        failed = {name: plan.sentence for name, plan in plans.items() if not plan.winner}
        whys = " ".join(f"For {name}: {sentence}" for name, sentence in failed.items())
        return f"No deployment in the search serves {' or '.join(failed)}. {whys}"
    hourly = "" if fleet.price_per_hour is None else f", at {price(fleet.price_per_hour)} an hour"
    each = ", ".join(
        f"{plan.winner.gpus:,} for {name}" for name, plan in plans.items() if plan.winner
    )
    return (
        f"{fleet.describe()} on {counted(fleet.nodes, 'node')} is enough for "
        f"{counted(len(plans), 'model')}{hourly}. That is {each}."
    )

"""The page of `kvreplay plan`."""

import math
from collections.abc import Iterator

import numpy as np

from kvreplay.evaluate.summary import Headroom, gpu_names
from kvreplay.report.captions import search_counts, seeds_sentence
from kvreplay.report.charts.theme import BLUE, GREY, INK, ORANGE, SKY
from kvreplay.report.files.folder import Saved
from kvreplay.report.html import breakdowns, plots, words
from kvreplay.report.html.parts import Command, Figure, Key, Section, Tile, WebPage
from kvreplay.report.plan_tables import (
    FAMILY_NAMES,
    attained,
    choices_table,
    frontier_table,
    gpu_tables,
    periods_table,
    plan_class_tables,
)
from kvreplay.report.tables import Meter, Row, Table, window_words
from kvreplay.search.plan.summary import Candidate, Choice, PlanSummary, Sensitivity
from kvreplay.words.formatting import amount, given_share, listed, price

_FAMILY_COLORS = {"colocated": BLUE, "pd": ORANGE}
_CAUSE_COLORS = {"rejected": GREY, "shed": INK, "prompt length": SKY} | breakdowns.PHASE_COLORS


def plan_page(saved: Saved) -> WebPage:
    plan = saved.summary(PlanSummary)
    settings, winner = plan.settings, plan.winner
    choices = {FAMILY_NAMES[c.family]: c for c in (plan.colocated, plan.pd) if c is not None}
    lead = winner or min(choices.values(), key=_distance, default=None)
    commands = [words.reproduce(plan.command, plan.sources)]
    if lead is not None:
        which = "the chosen deployment" if winner else "the best one found"
        commands.append(Command(f"To simulate {which} alone", lead.command))
    if plan.launch is not None:
        commands += [
            Command(f"{c.purpose} ({plan.launch.release})", c.line) for c in plan.launch.commands
        ]
    unsaid = " ".join(plan.launch.not_expressed) if plan.launch else ""
    wanted = f" The plan needs {_target(plan)} of requests to meet it, with no growing queue."
    return WebPage(
        kind="Capacity plan",
        answer=f"{_headline(winner)} {plan.sentence}{_risk(plan)}",
        subject=f"{settings['model']} · {words.traffic(plan.sources, plan.trace, settings)}",
        tiles=[] if lead is None else list(_tiles(plan, lead)),
        warnings=plan.warnings,
        sections=[
            *([_side_by_side(plan)] if choices else []),
            *([_frontier(plan, list(choices.values()))] if plan.frontier else []),
            *([_periods(plan)] if plan.periods else []),
            *([_limits(lead, choices)] if lead and lead.serving.completed else []),
            *([_sensitivity(plan)] if plan.robustness else []),
        ],
        assumptions=[
            *words.trace_assumptions(plan.trace, settings),
            ("SLO", words.slo(settings) + wanted),
            *_prices(settings["price"]),
            ("Search", f"{search_counts(plan.search)}."),
            *([("Not in the launch commands", unsaid)] if unsaid else []),
        ],
        commands=commands,
        settings=words.every_setting(settings),
        version=plan.version,
        caveat=f"{words.SIMULATED} {plan.accuracy}",
    )


def _distance(choice: Choice) -> tuple[float, ...]:
    """The order in which the search ranks deployments that miss the target."""
    cost = choice.price_per_hour or choice.gpus
    return choice.overloaded, -choice.slo_attainment, cost, choice.serving.e2e_ms.p90 or math.inf


def _headline(winner: Choice | None) -> str:
    if winner is None:
        return "Nothing in the search meets the target."
    return f"{_gpus(winner)} is enough for this traffic."


def _gpus(choice: Choice) -> str:
    has_two_kinds = len(gpu_names([choice.serving])) > 1
    return choice.serving.describe_gpus() if has_two_kinds else f"{choice.gpus:,} × {choice.gpu}"


def _risk(plan: PlanSummary) -> str:
    """For a reader who stops at the top of the page."""
    if plan.seeds and not all(plan.seeds.meets_slo):
        return f" {seeds_sentence(plan)}"
    for case in plan.sensitivity:
        if case.direction == "slower" and not case.meets_slo:
            other = case.cheapest
            need = "nothing in the search does" if other is None else f"{other.name} does"
            return (
                " If the GPUs are slower than modelled by the median error, it does not meet the "
                f"target, and {need}."
            )
    return ""


def _target(plan: PlanSummary) -> str:
    return given_share(plan.settings["attainment"])


def _headroom_tile(room: Headroom) -> Tile:
    change = f"{abs(room.holds_at - 1):.0%}"
    if room.holds_at < 1:
        return Tile("Headroom", "None", f"its peak holds with {change} less traffic", True)
    if room.holds_at == 1:
        return Tile("Headroom", "None", "any more traffic misses the target")
    value = f"+{change}" if room.holds_at < 2 else f"{room.holds_at:,g}×"
    return Tile("Headroom", value if room.breaks_at else f"over {value}", "in the rate of requests")


def _tiles(plan: PlanSummary, lead: Choice) -> Iterator[Tile]:
    yield Tile("GPUs" if plan.winner else "Best found", _gpus(lead), lead.layout)
    note = f"the target is {_target(plan)}"
    if (worst := lead.serving.worst_window_attainment) is not None:
        note += f"; {attained(plan, worst)} in the worst {window_words(plan.settings)}"
    yield Tile("Meet the SLO", attained(plan, lead.slo_attainment), note, not lead.meets_slo)
    if lead.headroom is not None:
        yield _headroom_tile(lead.headroom)
    if lead.price_per_million_tokens is not None:
        hourly = f"and {price(lead.price_per_hour)} an hour, in the currency of --price"
        yield Tile("Price of a million tokens", price(lead.price_per_million_tokens), hourly)
    else:
        yield words.latency_tile(plan.settings, "ttft", lead.serving.ttft_ms.p99)


def _side_by_side(plan: PlanSummary) -> Section:
    return Section(
        "Colocated or split?",
        "Colocated replicas both read prompts and generate tokens; a split gives each job "
        "replicas of its own. Here is the cheapest of each kind that meets the target, or else "
        "the best found.",
        tables=[choices_table(plan), *plan_class_tables(plan), *gpu_tables(plan)],
    )


def _frontier(plan: PlanSummary, choices: list[Choice]) -> Section:
    is_priced = all(each.price_per_hour is not None for each in plan.frontier)

    def cost(candidate: Candidate) -> float:
        return (candidate.price_per_hour or 0.0) if is_priced else candidate.gpus

    # The last drawn lies on top.
    distinct = {each.name: each for each in (*plan.frontier, *choices)}.values()
    shown = sorted(distinct, key=lambda c: plan.winner is not None and c.name == plan.winner.name)
    top = max(map(cost, shown)) * 1.08
    x = plots.linear_axis(
        "Price an hour, in the currency of --price" if is_priced else "GPUs",
        top,
        whole=not is_priced,
    )
    lowest = min(plan.settings["attainment"], *(each.judged_attainment for each in shown))
    y = plots.share_axis("Requests that meet the SLO", bottom=max(0.0, lowest - 0.04))
    costs, shares = [cost(c) for c in plan.frontier], [c.judged_attainment for c in plan.frontier]
    staircase = plots.Series("the most that this cost buys", plots.PALE, costs, shares)
    points = [
        {
            "x": cost(each),
            "y": each.judged_attainment,
            "color": _FAMILY_COLORS[each.family],
            "tip": f"{each.name}: {attained(plan, each.judged_attainment)}",
        }
        for each in shown
    ]
    layers = [
        plots.level(plan.settings["attainment"], y),
        plots.lines([staircase], x, y, interpolate="step-after"),
        plots.dots(points, x, y),
    ]
    families = [family for family in FAMILY_NAMES if any(c.family == family for c in shown)]
    keys = [Key(FAMILY_NAMES[family], _FAMILY_COLORS[family], "dot") for family in families]
    keys.append(Key(f"target, {_target(plan)}", INK, "dash"))
    if (winner := plan.winner) is not None:
        ring = {"x": cost(winner), "y": winner.judged_attainment, "color": "transparent"}
        layers.append(plots.dots([ring | {"tip": winner.name}], x, y, size=260, stroke=INK))
        keys.append(Key("chosen", INK, "ring"))
    finding = "These deployments serve the most requests within the SLO for their cost."
    if any(each.overloaded for each in plan.frontier):
        finding += (
            " One that is overloaded has a growing queue, and would do worse on a longer trace."
        )
    figure = Figure("Cost against attainment", plots.panel(*layers), keys)
    return Section("What does more or less buy?", finding, [figure], [frontier_table(plan)])


def _periods(plan: PlanSummary) -> Section:
    periods, gpus = plan.periods, [period.gpus for period in plan.periods]
    edges = np.array([*(period.start_s for period in periods), periods[-1].end_s])
    hours = sum(period.gpus * (period.end_s - period.start_s) for period in periods) / 3600
    finding = (
        f"From {min(gpus):,} to {max(gpus):,} GPUs, or {amount(hours)} GPU-hours in all. Each "
        "period is sized alone, so this leaves out the time that a replica takes to start."
    )
    figure = plots.time_figure(
        "GPUs needed", [plots.steps("GPUs", BLUE, edges, np.array(gpus))], 2.0
    )
    return Section("What does each part of the day need?", finding, [figure], [periods_table(plan)])


def _limits(lead: Choice, choices: dict[str, Choice]) -> Section:
    misses = {
        name: {cause.replace("_", " "): part for cause, part in choice.limit.misses.items()}
        for name, choice in choices.items()
    }
    layouts = {name: choice.serving for name, choice in choices.items()}
    figures = [breakdowns.latency_figure(layouts), breakdowns.gpu_time_figure([*layouts.values()])]
    if most := max(sum(shares.values()) for shares in misses.values()):
        caption = "Shares of all requests, at the arrival rate that breaks the target if one does."
        title = "Why requests miss the SLO"
        figures.insert(0, plots.share_bars(title, misses, _CAUSE_COLORS, caption, min(most, 1.0)))
    if all(layout.lost_tokens is not None and layout.hit_tokens for layout in layouts.values()):
        figures.append(breakdowns.hits_figure(layouts))
    return Section("What limits it?", lead.limit.sentence, figures)


def _sensitivity(plan: PlanSummary) -> Section:
    rows = [
        Row(
            [
                f"Steps are {case.direction}",
                _cheapest_then(case),
                f"{case.prefill_factor:.2f}×",
                f"{case.decode_factor:.2f}×",
                Meter(attained(plan, case.slo_attainment), case.slo_attainment),
            ],
            "holds" if case.survives else "changes",
            "good" if case.survives else "" if case.meets_slo else "bad",
        )
        for case in plan.sensitivity
    ]
    header = ["Case", "Cheapest then", "Prefill time", "Decode time", "The choice meets the SLO"]
    tables = [Table(header, rows, labels=2)] if rows else []
    finding = f"{plan.robustness} {seeds_sentence(plan)}".strip()
    return Section("What if the cost model or the arrivals differ?", finding, tables=tables)


def _cheapest_then(case: Sensitivity) -> str:
    if case.survives:  # `cheapest` may name another deployment of the same cost
        return "still the choice"
    return "none in the search" if case.cheapest is None else case.cheapest.name


def _prices(prices: list[str]) -> list[tuple[str, str]]:
    if not prices:
        return [("Prices", "None were given, so the cheapest is the one with the fewest GPUs.")]
    return [("Prices", f"An hour of each, in your currency: {listed(prices)}.")]

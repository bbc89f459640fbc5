"""The charts of `kvreplay plan`."""

import numpy as np

from kvreplay.report.charts.theme import BLUE, GREY, INK, ORANGE, SKY
from kvreplay.report.files.folder import Saved
from kvreplay.report.html import breakdowns, plots
from kvreplay.report.html.model_charts import model_charts
from kvreplay.report.html.parts import Charts, Figure, Key
from kvreplay.report.sections.plan import COSTS, LIMITS, PERIODS
from kvreplay.report.sections.plan_tables import FAMILY_NAMES, attained
from kvreplay.report.sections.stated import Stated
from kvreplay.search.plan.summary import Candidate, Choice, PlanSummary
from kvreplay.words.formatting import given_share

_FAMILY_COLORS = {"colocated": BLUE, "pd": ORANGE}
_CAUSE_COLORS = {"rejected": GREY, "shed": INK, "prompt length": SKY} | breakdowns.PHASE_COLORS


def plan_charts(plan: PlanSummary, _: Saved) -> dict[str, Charts]:
    if plan.models:
        return model_charts({name: each.serving for name, each in plan.models.items() if each})
    charts = {LIMITS: _limits({FAMILY_NAMES[choice.family]: choice for choice in plan.choices})}
    if plan.frontier:
        charts[COSTS] = _frontier(plan, Stated.of(plan.settings).attainment)
    if periods := plan.periods:
        edges = np.array([*(period.start_s for period in periods), periods[-1].end_s])
        gpus = plots.steps("GPUs", BLUE, edges, np.array([period.gpus for period in periods]))
        charts[PERIODS] = Charts([plots.time_figure("GPUs needed", [gpus], 2.0)])
    return charts


def _frontier(plan: PlanSummary, target: float) -> Charts:
    is_priced = all(each.price_per_hour is not None for each in plan.frontier)

    def cost(candidate: Candidate) -> float:
        return (candidate.price_per_hour or 0.0) if is_priced else candidate.gpus

    # The last drawn lies on top.
    distinct = {each.name: each for each in (*plan.frontier, *plan.choices)}.values()
    shown = sorted(distinct, key=lambda c: plan.winner is not None and c.name == plan.winner.name)
    top = max(map(cost, shown)) * 1.08
    x = plots.linear_axis(
        "Price an hour, in the currency of --price" if is_priced else "GPUs",
        top,
        whole=not is_priced,
    )
    lowest = min(target, *(each.judged_attainment for each in shown))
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
        plots.level(target, y),
        plots.lines([staircase], x, y, interpolate="step-after"),
        plots.dots(points, x, y),
    ]
    families = [family for family in FAMILY_NAMES if any(c.family == family for c in shown)]
    keys = [Key(FAMILY_NAMES[family], _FAMILY_COLORS[family], "dot") for family in families]
    keys.append(Key(f"target, {given_share(target)}", INK, "dash"))
    if (winner := plan.winner) is not None:
        ring = {"x": cost(winner), "y": winner.judged_attainment, "color": "transparent"}
        layers.append(plots.dots([ring | {"tip": winner.name}], x, y, size=260, stroke=INK))
        keys.append(Key("chosen", INK, "ring"))
    return Charts([Figure("Cost against attainment", plots.panel(*layers), keys)])


def _limits(choices: dict[str, Choice]) -> Charts:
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
    return Charts(figures)

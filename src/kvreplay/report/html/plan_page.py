"""The page of `kvreplay plan`."""

from collections.abc import Callable, Iterator

from kvreplay.analysis.planning.summary import Candidate, Choice, PlanSummary, Sensitivity
from kvreplay.report.charts import BLUE, GREY, INK, ORANGE, SKY
from kvreplay.report.html import breakdowns, plots, words
from kvreplay.report.html.parts import Command, Figure, Key, Meter, Page, Row, Section, Table, Tile
from kvreplay.report.saved import Saved

_FAMILIES = {"colocated": ("Colocated", BLUE), "pd": ("Split (PD)", ORANGE)}
_CAUSE_COLORS = {"rejected": GREY, "prompt length": SKY} | breakdowns.PHASE_COLORS


def plan_page(saved: Saved) -> Page:
    plan = saved.summary(PlanSummary)
    settings, winner = plan.settings, plan.winner
    choices = {_FAMILIES[c.family][0]: c for c in (plan.colocated, plan.pd) if c is not None}
    lead = winner or max(choices.values(), key=lambda c: c.slo_attainment, default=None)
    commands = [words.reproduce(plan.command, plan.sources)]
    if lead is not None:
        which = "chosen" if winner else "closest"
        commands.append(Command(f"To simulate the {which} deployment alone", lead.command))
    wanted = f" The plan needs {_target(plan)} of requests to meet it, with no growing queue."
    return Page(
        kind="Capacity plan",
        answer=f"{_headline(winner)} {plan.sentence}",
        subject=f"{settings['model']} · {words.traffic(plan.sources, plan.trace, settings)}",
        tiles=[] if lead is None else list(_tiles(plan, lead)),
        warnings=plan.warnings,
        sections=[
            *([_side_by_side(plan, choices)] if choices else []),
            *([_frontier(plan, list(choices.values()))] if plan.frontier else []),
            *([_limits(lead, choices)] if lead and lead.serving.completed else []),
            *([_sensitivity(plan)] if plan.robustness else []),
        ],
        assumptions=[
            *words.trace_assumptions(plan.trace, settings),
            ("SLO", words.slo(settings) + wanted),
            *_prices(settings["price"]),
            ("Search", _search(plan)),
        ],
        commands=commands,
        settings=words.every_setting(settings),
        version=plan.version,
        caveat=f"{words.SIMULATED} {plan.accuracy}",
    )


def _headline(winner: Choice | None) -> str:
    if winner is None:
        return "Nothing in the search meets the target."
    return f"{winner.gpus:,} × {winner.gpu} is enough for this traffic."


def _target(plan: PlanSummary) -> str:
    return f"{plan.settings['attainment'] * 100:g}%"


def _price(value: float | None) -> str:
    return f"{value:,.2f}" if value is not None and value >= 1 else words.amount(value)


def _headroom(choice: Choice) -> str:
    if choice.headroom is None:
        return words.UNKNOWN
    return "over " * (choice.headroom.breaks_at is None) + f"{choice.headroom.holds_at:.3g}×"


def _tiles(plan: PlanSummary, lead: Choice) -> Iterator[Tile]:
    yield Tile("GPUs" if plan.winner else "Closest", f"{lead.gpus:,} × {lead.gpu}", lead.layout)
    target = f"the target is {_target(plan)}"
    yield Tile("Meet the SLO", words.share(lead.slo_attainment), target, not lead.meets_slo)
    if lead.headroom is not None:
        yield Tile("Headroom", _headroom(lead), "the traffic, and still on target")
    if lead.price_per_million_tokens is not None:
        hourly = f"{_price(lead.price_per_hour)} an hour"
        yield Tile("Price of a million tokens", _price(lead.price_per_million_tokens), hourly)
    else:
        yield words.latency_tile(plan.settings, "ttft", lead.serving.ttft_ms.p99)


def _side_by_side(plan: PlanSummary, choices: dict[str, Choice]) -> Section:
    def pair(p50: float | None, p99: float | None) -> str:
        return f"{words.latency(p50)} / {words.latency(p99)}"

    def outcome(choice: Choice) -> str:
        if choice == plan.winner:
            return "chosen"
        if choice.meets_slo:
            return "meets the target"
        return "overloaded" if choice.serving.overloaded else "misses the target"

    measures: dict[str, Callable[[Choice], str | Meter]] = {
        "Deployment": lambda c: c.name,
        "Outcome": outcome,
        "Meet the SLO": lambda c: words.share(c.slo_attainment),
        "Headroom": _headroom,
        "TTFT p50 / p99": lambda c: pair(c.serving.ttft_ms.p50, c.serving.ttft_ms.p99),
        "TPOT p50 / p99": lambda c: pair(c.serving.tpot_ms.p50, c.serving.tpot_ms.p99),
        "Cache hit rate": lambda c: words.share(c.serving.hit_rate),
        "Price an hour": lambda c: _price(c.price_per_hour),
        "Price of a million tokens": lambda c: _price(c.price_per_million_tokens),
        "Of a million output tokens": lambda c: _price(c.price_per_million_output_tokens),
    }
    rows = [Row([name, *map(measure, choices.values())]) for name, measure in measures.items()]
    known = [row for row in rows if set(row.cells[1:]) != {words.UNKNOWN}]
    chosen = next((n for n, c in enumerate(choices.values(), 1) if c == plan.winner), None)
    return Section(
        "Colocated or split?",
        "Colocated replicas both read prompts and generate tokens; a split gives each job "
        "replicas of its own. Here is the cheapest of each kind that meets the target, or else "
        "the closest.",
        tables=[Table(["", *choices], known, labels=1 + len(choices), best_column=chosen)],
    )


def _frontier(plan: PlanSummary, choices: list[Choice]) -> Section:
    is_priced = all(each.price_per_hour is not None for each in plan.frontier)

    def cost(candidate: Candidate) -> float:
        return (candidate.price_per_hour or 0.0) if is_priced else candidate.gpus

    # The last drawn lies on top.
    distinct = {each.name: each for each in (*plan.frontier, *choices)}.values()
    shown = sorted(distinct, key=lambda c: plan.winner is not None and c.name == plan.winner.name)
    top = max(map(cost, shown)) * 1.08
    x = plots.linear_axis("Price an hour" if is_priced else "GPUs", top, whole=not is_priced)
    lowest = min(plan.settings["attainment"], *(each.slo_attainment for each in shown))
    y = plots.share_axis("Requests that meet the SLO", bottom=max(0.0, lowest - 0.04))
    costs, shares = [cost(c) for c in plan.frontier], [c.slo_attainment for c in plan.frontier]
    steps = plots.Series("the most that this cost buys", plots.PALE, costs, shares)
    points = [
        {
            "x": cost(each),
            "y": each.slo_attainment,
            "color": _FAMILIES[each.family][1],
            "tip": f"{each.name}: {words.share(each.slo_attainment)}",
        }
        for each in shown
    ]
    layers = [
        plots.level(plan.settings["attainment"], y),
        plots.lines([steps], x, y, interpolate="step-after"),
        plots.dots(points, x, y),
    ]
    keys = [Key(*_FAMILIES[f], "dot") for f in _FAMILIES if any(c.family == f for c in shown)]
    keys.append(Key(f"target, {_target(plan)}", INK, "dash"))
    if (winner := plan.winner) is not None:
        ring = {"x": cost(winner), "y": winner.slo_attainment, "color": "transparent"}
        layers.append(plots.dots([ring | {"tip": winner.name}], x, y, size=260, stroke=INK))
        keys.append(Key("chosen", INK, "ring"))
    rows = []
    for each in plan.frontier:
        cells = [each.name, *[_price(each.price_per_hour)] * is_priced]
        is_chosen = winner is not None and each.name == winner.name
        is_overloaded = not each.meets_slo and each.slo_attainment >= plan.settings["attainment"]
        tag = "chosen" if is_chosen else "overloaded" * is_overloaded
        rows.append(
            Row([*cells, words.share(each.slo_attainment)], tag, "good" if is_chosen else "")
        )
    return Section(
        "What does more or less buy?",
        "Each deployment on the frontier serves more requests within the SLO than every cheaper "
        "one.",
        [Figure("Cost against attainment", plots.panel(*layers), keys)],
        [Table(["Deployment", *["Price an hour"] * is_priced, "Meet the SLO"], rows)],
    )


def _limits(lead: Choice, choices: dict[str, Choice]) -> Section:
    misses = {
        name: {cause.replace("_", " "): share for cause, share in choice.limit.misses.items()}
        for name, choice in choices.items()
    }
    layouts = {name: choice.serving for name, choice in choices.items()}
    figures = [breakdowns.latency_figure(layouts), breakdowns.gpu_time_figure([*layouts.values()])]
    if most := max(sum(shares.values()) for shares in misses.values()):
        caption = "Shares of all requests, at the traffic that breaks the target if some does."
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
                words.meter(case.slo_attainment),
            ],
            "holds" if case.survives else "changes",
            "good" if case.survives else "" if case.meets_slo else "bad",
        )
        for case in plan.sensitivity
    ]
    header = ["Case", "Cheapest then", "Prefill time", "Decode time", "The choice meets the SLO"]
    tables = [Table(header, rows, labels=2)] if rows else []
    return Section("What if the cost model is wrong?", plan.robustness, tables=tables)


def _cheapest_then(case: Sensitivity) -> str:
    if case.survives:  # `cheapest` may name another deployment of the same cost
        return "still the choice"
    return "none in the search" if case.cheapest is None else case.cheapest.name


def _prices(prices: list[str]) -> list[tuple[str, str]]:
    if not prices:
        return [("Prices", "None were given, so the cheapest is the one with the fewest GPUs.")]
    return [("Prices", f"An hour of each, in your currency: {words.listed(prices)}.")]


def _search(plan: PlanSummary) -> str:
    search = plan.search
    return (
        f"Of {words.counted(search.deployments, 'deployment')}, {search.simulated:,} were "
        f"simulated to the end, {search.stopped_early:,} were stopped once they could not win, "
        f"{search.pruned:,} were ruled out by a bound, and {search.dearer:,} cost more than the "
        "answer."
    )

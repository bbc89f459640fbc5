"""The report of `kvreplay plan`."""

from collections.abc import Iterator
from itertools import chain

from kvreplay.evaluate.stretch import TO_NARROW
from kvreplay.evaluate.summary import Headroom, gpu_names
from kvreplay.files.saved import MANIFEST
from kvreplay.launch.summary import Launch
from kvreplay.report.sections.fleet import fleet_subject, fleet_tiles, models_section
from kvreplay.report.sections.money import money_sections, tier_sentence
from kvreplay.report.sections.plan_tables import (
    attained,
    choices_table,
    frontier_table,
    gpu_tables,
    periods_table,
    plan_class_tables,
)
from kvreplay.report.sections.report import Report, Room, Section, ShellCommand, Tile
from kvreplay.report.sections.stated import (
    Stated,
    money_sentence,
    nodes_assumption,
    price_tile,
    trace_assumptions,
    traffic_words,
)
from kvreplay.report.tables import Meter, Row, Table
from kvreplay.search.plan.summary import (
    Choice,
    PlanSummary,
    Proof,
    SearchCounts,
    Sensitivity,
    gpus_range,
)
from kvreplay.words.formatting import amount, counted, given_share, latency, listed, money, share

COSTS, PERIODS = "What does more or less buy?", "What does each part of the day need?"
LIMITS = "What limits it?"


def plan_report(plan: PlanSummary, room: Room) -> Report:
    if plan.models:
        return _fleet_report(plan, room)
    stated, winner = Stated.of(plan.settings), plan.winner
    lead = winner or min(plan.choices, key=lambda choice: choice.rank)
    listed_gpus = (stated.gpu, stated.prefill_gpu or (), stated.decode_gpu or ())
    gpus = f"{stated.gpus} × {' or '.join(dict.fromkeys(chain(*listed_gpus)))}"
    assumptions = [
        *trace_assumptions(plan.trace, stated),
        ("Model", f"{stated.model} on up to {gpus}, TP {listed(stated.tp)}, {stated.cost} cost"),
        ("Search", _search_counts(plan.search)),
    ]
    assumptions += nodes_assumption(lead.serving)
    if plan.stack_sentence and not plan.launch:
        assumptions.append(("Stack", plan.stack_sentence))
    if room.details:
        target = given_share(stated.attainment)
        wanted = f"The plan needs {target} of requests to meet it, with no growing queue."
        prices = f"An hour of each, in your currency: {listed(stated.price)}."
        no_prices = "None were given, so the cheapest is the one with the fewest GPUs."
        assumptions += [("SLO", f"{stated.slo_sentence()} {wanted}")]
        assumptions += [("Hits", stated.hits_sentence())]
        assumptions += [("Prices", prices if stated.price else no_prices)]
    commands = list(_launch(plan.launch))
    commands += _proof(plan.proof) if plan.proof else []
    if winner or room.details:  # scripts take this from the last line
        which = "the chosen deployment" if winner else "the best one found"
        commands.append(ShellCommand(f"To simulate {which} alone", lead.command))
    cost = money_sentence(winner.serving) if winner else ""
    return Report(
        kind="Capacity plan",
        answer=" ".join(filter(None, [_headline(winner) + plan.sentence, cost, risk(plan)])),
        subject=f"{stated.model} · {traffic_words(plan, stated)}",
        tiles=list(_tiles(plan, stated, lead)),
        assumptions=assumptions,
        sections=list(_sections(plan, lead, room)),
        settings=plan.settings,
        caveat=plan.accuracy,
        commands=commands,
    )


def _fleet_report(plan: PlanSummary, room: Room) -> Report:
    winners = {name: (each.name, each.serving) for name, each in plan.models.items() if each}
    tiles, stated = list(fleet_tiles(plan.fleet)), Stated.of(plan.settings)
    if plan.bill:
        tiles.append(
            Tile("A month", money(plan.bill.price_per_month), "in the currency of --price")
        )
    sections = [models_section(plan.plans, winners, plan.fleet), *money_sections(plan)]
    commands = list(_launch(plan.launch))
    for name, own in plan.plans.items():
        if winner := own.winner:
            findings = [
                winner.limit.sentence,
                *map(tier_sentence, own.tiers),
                risk(own).removesuffix(TO_NARROW).strip(),
            ]
            tables = [choices_table(own)] * room.details
            sections.append(Section(f"What limits {name}?", list(filter(None, findings)), tables))
        commands.append(ShellCommand(f"To plan {name} alone, and get its proof", own.command))
    return Report(
        kind="Capacity plan",
        answer=f"{plan.sentence} {_range_words(plan.gpus_range, 'the most allowed')}".strip(),
        subject=fleet_subject(plan, len(plan.models)),
        tiles=tiles,
        assumptions=[
            *trace_assumptions(plan.trace, stated),
            ("Search", _search_counts(plan.search)),
        ],
        sections=sections,
        settings=plan.settings,
        caveat=plan.accuracy,
        commands=commands,
    )


def _launch(launch: Launch | None) -> Iterator[ShellCommand]:
    if launch:
        yield ShellCommand(f"To launch it with {launch.release}:")
        yield from (ShellCommand(each.purpose, each.line) for each in launch.commands)
        if launch.manifest:
            applied = f"kubectl apply -f - <<'MANIFEST'\n{launch.manifest}MANIFEST"
            yield ShellCommand(f"The manifest, which --out saves as {MANIFEST}", applied)
        yield from map(ShellCommand, launch.remarks())


def _proof(proof: Proof) -> Iterator[ShellCommand]:
    means = {"TTFT": proof.ttft_ms, "TPOT": proof.tpot_ms}.items()
    spans = [f"{name} of {latency(min(ms))} to {latency(max(ms))}" for name, ms in means if ms]
    expected = f" Expect a mean {' and '.join(spans)}." if spans else ""
    yield ShellCommand(f"To prove it, run its smallest unit on real GPUs.{expected}")
    yield from (ShellCommand(each.purpose, each.line) for each in proof.steps)


def _search_counts(search: SearchCounts) -> str:
    if search.method == "guided" and not search.pruned:
        sampled = f", {search.sampled:,} on a part of the trace" if search.sampled else ""
        return (
            f"guided, among {counted(search.deployments, 'deployment')} ({search.simulated:,} "
            f"simulated to the end, {search.stopped_early:,} stopped early{sampled}). A cheaper "
            "one may exist; --exhaustive proves the answer"
        )
    return (
        f"{search.method}, among {counted(search.deployments, 'deployment')} "
        f"({search.simulated:,} simulated to the end, {search.stopped_early:,} stopped early, "
        f"{search.pruned:,} ruled out by a bound, {search.dearer:,} skipped as they cost more "
        "than the best of their kind)"
    )


def _seeds_sentence(plan: PlanSummary) -> str:
    if plan.seeds is None:
        return ""
    shares, target = plan.seeds.slo_attainment, Stated.of(plan.settings).attainment
    first, last = plan.seeds.first_seed, plan.seeds.first_seed + len(shares) - 1
    how = ", the later ones with --resample," if plan.seeds.resampled else ""
    return (
        f"On seeds {first} to {last}{how} it attains from {share(min(shares), target)} to "
        f"{share(max(shares), target)}, and {sum(plan.seeds.meets_slo)} of {len(shares)} meet the "
        "target."
    )


def _headline(winner: Choice | None) -> str:
    if winner is None:
        return "Nothing in the search meets the target. "
    return f"{_gpus(winner)} is enough for this traffic. "


def _gpus(choice: Choice) -> str:
    has_two_kinds = len(gpu_names([choice.serving])) > 1
    return choice.serving.describe_gpus() if has_two_kinds else f"{choice.gpus:,} × {choice.gpu}"


def risk(plan: PlanSummary) -> str:
    """What could make the answer wrong, for a reader who stops there."""
    seeds = _seeds_sentence(plan) if plan.seeds and not all(plan.seeds.meets_slo) else ""
    return f"{_range_sentence(plan)} {seeds}".strip()


def _range_sentence(plan: PlanSummary) -> str:
    ends = gpus_range(plan.winner.gpus, plan.sensitivity) if plan.winner else None
    return _range_words(ends, f"{Stated.of(plan.settings).gpus:,}")


def _range_words(ends: list[int | None] | None, limit: str) -> str:
    if not ends:
        return ""
    (low, high), start = ends, "Allowing for the cost model's measured error,"
    if low == high:
        return f"{start} it still takes {counted(low or 0, 'GPU')}."
    most = f"{high:,}" if high else f"more than {limit}"
    return f"{start} it takes from {low:,} to {most} GPUs. {TO_NARROW}"


def _headroom_tile(room: Headroom) -> Tile:
    change = f"{abs(room.holds_at - 1):.0%}"
    if room.holds_at < 1:
        return Tile("Headroom", "None", f"its peak holds with {change} less traffic", True)
    if room.holds_at == 1:
        return Tile("Headroom", "None", "any more traffic misses the target")
    value = f"+{change}" if room.holds_at < 2 else f"{room.holds_at:,g}×"
    return Tile("Headroom", value if room.breaks_at else f"over {value}", "in the rate of requests")


def _tiles(plan: PlanSummary, stated: Stated, lead: Choice) -> Iterator[Tile]:
    yield Tile("GPUs" if plan.winner else "Best found", _gpus(lead), lead.layout)
    note = f"the target is {given_share(stated.attainment)}"
    if (worst := lead.serving.worst_window_attainment) is not None:
        note += f"; {attained(plan, worst)} in the worst {stated.window_words}"
    yield Tile("Meet the SLO", attained(plan, lead.slo_attainment), note, not lead.meets_slo)
    if lead.headroom is not None:
        yield _headroom_tile(lead.headroom)
    if lead.price_per_million_tokens is not None:
        yield price_tile(lead.serving)
    else:
        yield stated.latency_tile("ttft", lead.serving.ttft_ms.p99)


def _sections(plan: PlanSummary, lead: Choice, room: Room) -> Iterator[Section]:
    finding = (
        "Colocated replicas both read prompts and generate tokens; a split gives each job replicas "
        "of its own. Here is the cheapest of each kind that meets the target, or else the best "
        "found."
    )
    tables = [choices_table(plan), *plan_class_tables(plan), *gpu_tables(plan)]
    yield Section("Colocated or split?", [finding], tables)
    yield from money_sections(plan)
    if plan.frontier:
        finding = "These deployments serve the most requests within the SLO for their cost."
        if any(each.overloaded for each in plan.frontier):
            finding += (
                " One that is overloaded has a growing queue, and would do worse on a longer trace."
            )
        yield Section(COSTS, [finding], [frontier_table(plan)])
    if gpus := [period.gpus for period in plan.periods]:
        span = (
            f"From {min(gpus):,} to {max(gpus):,}" if len(set(gpus)) > 1 else f"Always {gpus[0]:,}"
        )
        hours = sum(each.gpus * (each.end_s - each.start_s) for each in plan.periods) / 3600
        finding = (
            f"{span} GPUs, or {amount(hours)} GPU-hours in all. Each "
            "period is sized alone, so this leaves out the time that a replica takes to start."
        )
        yield Section(PERIODS, [finding], [periods_table(plan)])
    if lead.serving.completed and (plan.winner or room.details):  # otherwise the answer says why
        yield Section(LIMITS, [lead.limit.sentence])
    if plan.robustness:
        tables = [_sensitivity_table(plan)] if plan.sensitivity and room.details else []
        findings = list(filter(None, (plan.robustness, _seeds_sentence(plan))))
        yield Section("What if the cost model or the arrivals differ?", findings, tables)


def _sensitivity_table(plan: PlanSummary) -> Table:
    rows = [
        Row(
            [
                f"Steps are {case.direction}",
                _cheapest_then(case),
                " and ".join(
                    {f"{f:.2f}×": None for f in (case.prefill_factor, case.decode_factor)}
                ),
                Meter(attained(plan, case.slo_attainment), case.slo_attainment),
            ],
            "holds" if case.survives else "changes",
            "good" if case.survives else "" if case.meets_slo else "bad",
        )
        for case in plan.sensitivity
    ]
    header = ["Case", "Cheapest then", "Its steps' time", "The choice meets the SLO"]
    return Table(header, rows, labels=2)


def _cheapest_then(case: Sensitivity) -> str:
    if case.survives:  # `cheapest` may name another deployment of the same cost
        return "still the choice"
    return "none in the search" if case.cheapest is None else case.cheapest.name

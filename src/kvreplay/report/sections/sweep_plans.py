"""The report of a sweep whose points are plans."""

from collections.abc import Iterator

from kvreplay.report.sections.report import SIMULATED, Report, Room, Section, Tile
from kvreplay.report.sections.stated import trace_name
from kvreplay.report.sections.sweep_tables import axis_name
from kvreplay.report.tables import Row, Table, table
from kvreplay.search.sweep.summary import (
    Recommendation,
    SweepRow,
    SweepSummary,
    as_text,
    short_name,
)
from kvreplay.words.formatting import UNKNOWN, count, counted, listed, money, share

ANSWERS, MODELS = "What does each trace need?", "What does each model need?"


def plans_report(sweep: SweepSummary, room: Room, rest: list[Section]) -> Report:
    """The report leads with the last trace, which in a series of weeks is the present."""
    chosen = chosen_rows(sweep)
    lead, row = next((pair for pair in chosen if pair[0].trace == sweep.sources[-1]), chosen[-1])
    answer = f"For {lead.question}, {lead.sentence}" if row else f"{lead.question}: {lead.sentence}"
    ranking = sweep.ranked_by
    finding = f"Each trace is planned alone. Points are ranked by {ranking}." if ranking else ""
    changes = [
        f"{each.question}: {each.change or each.sentence}"
        for each, own in chosen
        if each is not lead and (each.change or not own)
    ]
    planned = [own for _, own in chosen if own]
    sections = [
        Section(
            ANSWERS,
            list(filter(None, [finding, *changes])),
            [_totals(sweep, planned)] if planned else [],
        )
    ]
    points = {own.point for own in planned}
    if models := [each for each in sweep.rows if each.model and each.point in points]:
        sections.append(Section(MODELS, ["At those points."], [_models(sweep, models)]))
    wholes = [each for each in sweep.rows if each.model is None and each.error is None]
    if len(wholes) > len(points):
        caption = (
            "table.csv and table.parquet, which --out saves, have every model and more figures."
        )
        listing = _totals(sweep, wholes[: room.points], points)._replace(caption=caption)
        sections.append(Section("What do the other points take?", [], [listing]))
    assumptions = [
        ("Traces", listed(sweep.sources)),
        ("Prices", "A month is 730 hours, in the currency of --price."),
    ]
    return Report(
        kind="Sweep of plans",
        answer=" ".join(filter(None, [answer, lead.change, *(_afterword(row) if row else ())])),
        subject=f"{trace_name(sweep.sources)}: {counted(sweep.points, 'plan')}",
        tiles=list(_tiles(row)) if row else [],
        assumptions=assumptions if room.details else [],
        sections=[*sections, *rest],
        settings=sweep.settings,
        caveat=SIMULATED,
    )


def chosen_rows(sweep: SweepSummary) -> list[tuple[Recommendation, SweepRow | None]]:
    wholes = {row.point: row for row in sweep.rows if row.model is None}
    return [
        (each, None if each.point is None else wholes[each.point]) for each in sweep.recommendations
    ]


def _range(row: SweepRow) -> str:
    if row.gpus_least is None:
        return UNKNOWN
    if row.gpus_most == row.gpus_least:
        return count(row.gpus_least)
    return f"{count(row.gpus_least)} to {count(row.gpus_most) or 'more'}"


def _afterword(row: SweepRow) -> Iterator[str]:
    if row.gpus_least:
        yield f"Allowing for the cost model's measured error, it takes {_range(row)} GPUs."
    if row.api_per_month and row.price_per_month:
        cheaper = "less" if row.api_per_month < row.price_per_month else "more"
        yield f"An API would cost {cheaper}: {money(row.api_per_month)} a month."


def _tiles(row: SweepRow) -> Iterator[Tile]:
    yield Tile("GPUs", count(row.gpus_used), f"on {counted(row.nodes or 0, 'node')}")
    for label, value, note in (
        ("A month", row.price_per_month, "for a fixed fleet"),
        ("Following the load", row.following_per_month, "a month"),
        ("An API instead", row.api_per_month, "a month, with prompt caching"),
    ):
        if value is not None:
            yield Tile(label, money(value), note)


def _listing(
    sweep: SweepSummary, rows: list[SweepRow], columns: dict[str, list[str]], labels: int
) -> Table:
    """A table of the trace, the axes and then these columns, less any that no row has."""
    axes = {axis_name(name): [as_text(row.options[name]) for row in rows] for name in sweep.grid}
    known = {name: cells for name, cells in columns.items() if set(cells) - {UNKNOWN}}
    traces = [short_name(row.trace, sweep.sources) for row in rows]
    header, cells = ["trace", *axes, *known], [traces, *axes.values(), *known.values()]
    return table(header, zip(*cells, strict=True), labels=1 + len(axes) + labels)


def _totals(sweep: SweepSummary, rows: list[SweepRow], chosen: set[int] | None = None) -> Table:
    columns = {
        "needs": [row.deployment or "more than was searched" for row in rows],
        "requests": [count(row.requests) for row in rows],
        "GPUs, with\nthe error": [_range(row) for row in rows],
        "nodes": [count(row.nodes) or UNKNOWN for row in rows],
        "a month": [money(row.price_per_month) for row in rows],
        "following\nthe load": [money(row.following_per_month) for row in rows],
        "an API\ninstead": [money(row.api_per_month) for row in rows],
    }
    listing = _listing(sweep, rows, columns, labels=1)
    marked = (
        Row(line.cells, "chosen", "good") if row.point in (chosen or ()) else line
        for row, line in zip(rows, listing.rows, strict=True)
    )
    return listing._replace(rows=list(marked))


def _models(sweep: SweepSummary, rows: list[SweepRow]) -> Table:
    columns = {
        "served by": [row.model or "" for row in rows],
        "deployment": [row.deployment or "none" for row in rows],
        "requests": [count(row.requests) for row in rows],
        "meet the SLO,\nat worst": [share(row.judged_attainment) for row in rows],
        "hit\nrate": [share(row.hit_rate) for row in rows],
        "a month": [money(row.price_per_month) for row in rows],
    }
    return _listing(sweep, rows, columns, labels=2)

"""The report of `kvreplay sweep`."""

from collections.abc import Collection, Iterator, Sequence
from statistics import fmean
from typing import Any

from kvreplay.config.options import settings_of
from kvreplay.experiment.options import POOL_GPUS, RUN_OPTIONS
from kvreplay.report.sections.report import SIMULATED, Report, Room, Section, Tile
from kvreplay.report.sections.stated import Stated, trace_name
from kvreplay.report.sections.sweep_plans import plans_report
from kvreplay.report.sections.sweep_tables import (
    REPLAY_MEASURES,
    SERVING_MEASURES,
    SweepMeasure,
    axis_name,
    differences_listing,
    known_measures,
    sweep_table,
)
from kvreplay.report.tables import table
from kvreplay.search.sweep.summary import SweepRow, SweepSummary, as_text
from kvreplay.version import VERSION
from kvreplay.words.formatting import counted, flag, listed, share

SETTINGS = "Which settings matter?"
QUESTIONS = "trace", "served_by"  # axes that vary, but that nobody chooses


def sweep_report(sweep: SweepSummary, room: Room, reused: int = 0) -> Report:
    """`reused` counts the points that an earlier sweep had saved."""
    points, axes = [row for row in sweep.best_rows() if row.error is None], axes_of(sweep)
    if sweep.runs == "plan":
        return plans_report(sweep, room, _failures([r for r in sweep.rows if r.error], axes, room))
    measures, stated = measures_of(points), Stated.of(settings := _fixed_settings(sweep))
    pools_have_gpus = any((sweep.settings | sweep.grid).get(name) for name in POOL_GPUS)
    model = "" if any(row.model for row in points) else stated.model
    hardware = " on ".join(filter(None, [model, "" if pools_have_gpus else str(stated.gpu)]))
    traffic = f"{trace_name(sweep.sources)}: {counted(sweep.points, 'point')}"
    sections = [_listing(sweep, measures, room, reused), *_differences(sweep, measures, room)]
    assumptions = []
    if room.details:
        if axes and measures:
            sections.insert(0, Section(SETTINGS, _what_matters(points, axes, measures[0])))
        sections += _failures([row for row in sweep.rows if row.error], axes, room)
        assumptions = [("Traces", listed(sweep.sources))]
        assumptions += [(flag(n), ", ".join(map(as_text, each))) for n, each in sweep.grid.items()]
        if stated.slo_ttft and stated.slo_tpot and any(point.layout for point in points):
            assumptions.append(("SLO", stated.slo_sentence()))
    answer = _headline(points, axes, measures) + sweep.sentence
    if len(sweep.recommendations) > 1:
        answer = _agreement(sweep) + _headline(points, axes, measures).strip()
        sections.insert(0, _recommendations(sweep, room))
    if sweep.ranked_by:
        assumptions.append(("Ranking", f"Points are ranked by {sweep.ranked_by}."))
    return Report(
        kind="Sweep",
        answer=answer.strip(),
        subject=f"{hardware} · {traffic}" if hardware else traffic,
        tiles=list(_tiles(sweep, points, measures)),
        assumptions=assumptions,
        sections=sections,
        settings=settings,
        caveat=SIMULATED,
    )


def _agreement(sweep: SweepSummary) -> str:
    each = "trace and model" if any(one.model for one in sweep.recommendations) else "trace"
    if len(choices := {one.choice for one in sweep.recommendations}) > 1:
        return f"The best choice is not the same for each {each}. "
    return f"The best choice for each {each} is {choices.pop()}. " if choices != {""} else ""


def _recommendations(sweep: SweepSummary, room: Room) -> Section:
    shown = sweep.recommendations[: room.points]
    rows = [[each.question, each.sentence, each.change] for each in shown]
    caption = "summary.json has the others." * (shown != sweep.recommendations)
    listing = table(["trace", "recommendation", "change"], rows, labels=3, caption=caption)
    finding = "Each trace is a question of its own, so its points are ranked only among themselves."
    has_changes = any(each.change for each in shown)
    return Section(
        "What is best for each trace?",
        [finding],
        [listing if has_changes else listing.without("change")],
    )


def measures_of(points: list[SweepRow]) -> list[SweepMeasure]:
    """The measures that these points have. The report leads with the first."""
    measures = known_measures(SERVING_MEASURES, points)
    if not measures:
        return known_measures(REPLAY_MEASURES, points)
    only_replayed = any(point.layout is None for point in points)
    return measures + known_measures(REPLAY_MEASURES[:only_replayed], points)


def _fixed_settings(sweep: SweepSummary) -> dict[str, Any]:
    """The settings of every point, with defaults unless another version ran the sweep."""
    defaults = settings_of(*(group() for group in RUN_OPTIONS)) if sweep.version == VERSION else {}
    given = {name: value for name, value in sweep.settings.items() if value is not None}
    return {name: value for name, value in (defaults | given).items() if name not in sweep.grid}


def _headline(
    points: list[SweepRow], axes: dict[str, list[str]], measures: list[SweepMeasure]
) -> str:
    values = [value for p in points for each in measures[:1] if (value := each.of(p)) is not None]
    if not values or share(min(values)) == share(max(values)):
        return ""
    what = (
        "requests meet the SLO"
        if measures[0] in SERVING_MEASURES
        else "prompt tokens hit the cache"
    )
    swings = swings_of(points, axes, measures[0])
    cause = f", and {axis_name(next(iter(swings)))} matters most" if len(swings) > 1 else ""
    return f"From {share(min(values))} to {share(max(values))} of {what}{cause}. "


def swings_of(
    points: list[SweepRow], axes: Collection[str], measure: SweepMeasure
) -> dict[str, float]:
    """How far each axis moves the measure, on average, with the others fixed. Largest first."""
    swings = {}
    for axis in (each for each in axes if each not in QUESTIONS):
        others = [other for other in axes if other != axis]
        groups: dict[str, list[float]] = {}
        for point in points:
            if (value := measure.of(point)) is not None:
                groups.setdefault(label_on(point, others), []).append(value)
        if ranges := [max(group) - min(group) for group in groups.values() if len(group) > 1]:
            swings[axis] = fmean(ranges)
    return dict(sorted(swings.items(), key=lambda pair: -pair[1]))


def value_on(result: SweepRow, axis: str) -> str:
    if axis in QUESTIONS:
        return result.trace if axis == "trace" else result.model or "all"
    return as_text(result.options[axis])


def axes_of(sweep: SweepSummary) -> dict[str, list[str]]:
    """What varies, and its values in the grid's order."""
    names = [*QUESTIONS, *sweep.grid]
    values = {
        name: list(dict.fromkeys(value_on(row, name) for row in sweep.rows)) for name in names
    }
    return {name: each for name, each in values.items() if len(each) > 1}


def label_on(result: SweepRow, axes: Sequence[str]) -> str:
    return ", ".join(f"{axis_name(axis)} {value_on(result, axis)}" for axis in axes)


def _tiles(
    sweep: SweepSummary, points: list[SweepRow], measures: list[SweepMeasure]
) -> Iterator[Tile]:
    best = next((point for point in points if point.point == sweep.best_point), None)
    for measure in measures[:3]:
        values = [value for point in points if (value := measure.of(point)) is not None]
        spread = f"{measure.shown(min(values))} to {measure.shown(max(values))}"
        if best is None:
            yield Tile(measure.name, spread, "over the points")
        else:
            note = f"at the best point; {spread} over all"
            yield Tile(measure.name, measure.shown(measure.of(best)), note)
    yield Tile("Points", f"{sweep.points:,}", f"{sweep.failed:,} failed", sweep.failed > 0)


def _what_matters(
    points: list[SweepRow], axes: Collection[str], measure: SweepMeasure
) -> list[str]:
    swings = swings_of(points, axes, measure).items()
    moves = ", ".join(f"{axis_name(axis)} {100 * swing:.1f}" for axis, swing in swings)
    moved = "attainment" if measure in SERVING_MEASURES else "hit rate"
    finding = f"Changing one setting alone moves the {moved} by this many percentage points"
    return [f"{finding}, on average: {moves}."] if swings else []


def _listing(sweep: SweepSummary, measures: list[SweepMeasure], room: Room, reused: int) -> Section:
    points = [row for row in sweep.best_rows() if not (row.error and room.details)]  # listed apart
    finding = f"Points: {sweep.points:,}" + (f" ({reused:,} saved earlier)" if reused else "")
    finding += ", each at its best layout" if any(point.layout for point in points) else ""
    finding += f"; means of {sweep.seeds} seeds, with 95% intervals." if sweep.seeds > 1 else "."
    caption = "table.csv and table.parquet, which --out saves, have every layout and more figures."
    if len(points) > room.points:
        caption = f"These are the best {room.points} of {len(points):,}. {caption}"
        points.sort(key=lambda point: -(measures[0].of(point) or 0) if measures else 0)
    listing = sweep_table(sweep, points[: room.points])._replace(caption=caption)
    return Section("How does each point do?", [finding], [listing])


def _differences(sweep: SweepSummary, measures: list[SweepMeasure], room: Room) -> list[Section]:
    points = [row for row in sweep.rows if row.differences][: room.points]
    baseline = ", ".join(f"{axis_name(axis)} {as_text(v)}" for axis, v in sweep.baseline.items())
    finding = f"Each figure less the one with {baseline}, in the same layout where that has it"
    if sweep.seeds > 1:
        finding += ", seed by seed, with a 95% interval"
    finding += ". Shares differ by percentage points."
    listing = differences_listing(sweep, points, measures)
    return [Section("How does each differ from the baseline?", [finding], [listing])] * bool(points)


def _failures(failures: list[SweepRow], axes: Collection[str], room: Room) -> list[Section]:
    rows = [[label_on(row, list(axes)) or row.trace, row.error or ""] for row in failures]
    finding = f"{counted(len(failures), 'point')} gave no figures."
    if len(rows) > room.points:
        finding += f" These are the first {room.points}; table.csv has them all."
    listing = table(["Point", "Why"], rows[: room.points], labels=2)
    return [Section("What failed?", [finding], [listing])] if rows else []

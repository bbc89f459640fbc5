"""The report of `kvreplay curve`."""

from kvreplay.report.sections.money import api_sections
from kvreplay.report.sections.report import Report, Room, Section, Tile
from kvreplay.report.sections.stated import (
    NO_REUSE,
    Stated,
    model_assumption,
    trace_assumptions,
    traffic_words,
)
from kvreplay.report.tables import Row, Table, meter, table
from kvreplay.search.curve.summary import CurveSummary, CurveTarget
from kvreplay.words.formatting import amount, count, duration, given_share, share, size

SIZES = "What does each size buy?"
_USUAL_TARGET = 0.9
_ONE_CACHE = (
    "One cache sees all the traffic, a request at a time. Spread over replicas, the same room "
    "usually hits less; kvreplay run simulates that."
)


def curve_report(summary: CurveSummary, room: Room) -> Report:
    stated, ceiling = Stated.of(summary.settings), summary.ceiling
    targets = summary.targets if ceiling.hit_tokens else []
    tiles = [Tile("Ceiling", share(ceiling.hit_rate), "hit rate with endless room")]
    tiles += [
        Tile(
            f"{given_share(target.share)} of the ceiling",
            size(target.point.capacity_bytes),
            f"hit rate {share(target.point.hit_rate)}",
        )
        for target in targets[:7]
    ]
    assumptions = [*trace_assumptions(summary.trace, stated), model_assumption(summary.settings)]
    if room.details:
        assumptions += [("Hits", stated.hits_sentence()), ("Cache", _ONE_CACHE)]
        assumptions += [("Prefill time", "That of each request run alone, with no batching.")]
    saving = (
        f"With no cache, prefill takes {duration(summary.uncached_prefill_gpu_s)} of GPU time. One "
        f"cache that sees all the traffic can save {share(ceiling.saved_share)} of it."
    )
    lines = "\n".join([saving, *map(_target_sentence, targets)])
    sections = [Section(SIZES, [lines], [curve_table(summary)])]
    if summary.ttls:
        title = "How long is a prefix worth keeping?"
        sections.append(Section(title, [_lifetime_sentence(summary)], [lifetime_table(summary)]))
    sections += api_sections(summary.api_cost)
    subject = f"{stated.model} · {traffic_words(summary, stated)}"
    return Report(
        "Cache sizing", _answer(summary), subject, tiles, assumptions, sections, summary.settings
    )


def _answer(summary: CurveSummary) -> str:
    if summary.ceiling.hit_tokens == 0:
        no_checkpoint = "No request reaches one of the engine's checkpoints, so no cache helps."
        return no_checkpoint if summary.replayed else NO_REUSE
    if not summary.targets:
        return f"A cache can serve up to {share(summary.ceiling.hit_rate)} of prompt tokens."
    target = min(summary.targets, key=lambda target: abs(target.share - _USUAL_TARGET))
    point = target.point
    return (
        f"{size(point.capacity_bytes)} of cache gets {given_share(target.share)} of the possible "
        f"hits. It serves {share(point.hit_rate)} of prompt tokens and saves "
        f"{share(point.saved_share)} of prefill time."
    )


def _target_sentence(target: CurveTarget) -> str:
    point = target.point
    return (
        f"{given_share(target.share)} of the ceiling takes {size(point.capacity_bytes)} "
        f"({point.capacity_blocks:,} blocks): hit rate {share(point.hit_rate)}, "
        f"{share(point.saved_share)} of prefill time saved."
    )


def _lifetime_sentence(summary: CurveSummary) -> str:
    """Compare the longest time to live with the shortest."""
    short, long = summary.ttls[0], summary.ttls[-1]
    holds = f"hits {share(long.hit_rate)} and holds {amount(long.gb_hours)} GB-hours"
    if long is not short:
        holds += (
            f"; {duration(short.ttl_s)} hits {share(short.hit_rate)} and holds "
            f"{amount(short.gb_hours)}"
        )
    return f"With endless room, a time to live of {duration(long.ttl_s)} {holds}."


def lifetime_table(summary: CurveSummary) -> Table:
    rows = [
        [
            duration(each.ttl_s),
            share(each.hit_rate),
            share(each.saved_share),
            *map(amount, (each.mean_resident_gb, each.peak_resident_gb, each.gb_hours)),
        ]
        for each in summary.ttls
    ]
    header = ["time to\nlive", "hit\nrate", "prefill time\nsaved", "mean GB\nresident"]
    return table([*header, "peak GB\nresident", "GB-hours"], rows)


def curve_table(summary: CurveSummary) -> Table:
    """The listed sizes, the least for each target, and the other policies, from small to large."""
    tagged = [(point, "") for point in summary.points]
    if summary.ceiling.hit_tokens:
        tagged += [(each.point, f"{given_share(each.share)} target") for each in summary.targets]
    tagged += [(point, "") for point in summary.caches]
    tagged.sort(key=lambda pair: pair[0].size_key)
    rows = []
    for point, tag in [*tagged, (summary.ceiling, "ceiling")]:
        cells = [
            point.policy,
            size(point.capacity_bytes),
            count(point.capacity_tokens),
            count(point.capacity_blocks),
            meter(point.hit_rate),
            share(point.share_of_ceiling),
            f"{duration(point.saved_gpu_s)} ({share(point.saved_share)})",
        ]
        rows.append(Row(cells, tag, "good" if tag.endswith("target") else ""))
    header = [
        "policy",
        "size",
        "tokens",
        "blocks",
        "hit\nrate",
        "of the\nceiling",
        "prefill time\nsaved",
    ]
    return Table(header, rows)

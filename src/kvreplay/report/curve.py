"""The terminal report of `kvreplay curve`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from kvreplay.analysis.curve import CurveSummary, Point, Target
from kvreplay.report.console import percent, table
from kvreplay.report.run import hardware_line, trace_lines
from kvreplay.units import format_bytes, format_seconds

if TYPE_CHECKING:
    from rich.console import RenderableType


def curve_report(summary: CurveSummary) -> Iterator["RenderableType"]:
    yield from trace_lines(summary.trace, summary.settings)
    yield hardware_line(summary.settings)
    uncached = format_seconds(summary.uncached_prefill_gpu_s)
    yield f"\nOne cache that sees all the traffic. With none, prefill takes {uncached} of GPU time."
    header = ["policy", "size", "tokens", "blocks", "hit rate", "of ceiling", "prefill time saved"]
    yield table(header, map(_row, [*summary.points, *summary.caches, summary.ceiling]))
    yield ""
    if summary.ceiling.hit_tokens == 0:
        yield "No prefix is reused, so no cache helps."
    else:
        yield from map(target_sentence, summary.targets)


def target_sentence(target: Target) -> str:
    point = target.point
    return (
        f"{target.share * 100:g}% of the ceiling takes {format_bytes(point.capacity_bytes or 0)} "
        f"({point.capacity_blocks:,} blocks): hit rate {point.hit_rate:.1%}, "
        f"{point.saved_share:.1%} of prefill time saved."
    )


def _row(point: Point) -> list[str]:
    capacity = ["endless", "", ""]
    if point.capacity_bytes is not None:
        counts = (point.capacity_tokens, point.capacity_blocks)
        capacity = [format_bytes(point.capacity_bytes), *(f"{count:,}" for count in counts)]
    saved = f"{format_seconds(point.saved_gpu_s)} ({point.saved_share:.1%})"
    return [
        point.policy,
        *capacity,
        percent(point.hit_rate),
        percent(point.share_of_ceiling),
        saved,
    ]

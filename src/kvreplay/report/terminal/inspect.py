"""`kvreplay inspect` on the terminal."""

from collections.abc import Callable, Iterator
from typing import Any

from kvreplay.report.tables import table
from kvreplay.report.terminal.console import Part, show
from kvreplay.trace.tools.inspect import PEAK_WINDOW_S, Inspection
from kvreplay.words.formatting import UNKNOWN, amount, counted, format_seconds, share

_POINTS = ("mean", "min", "p50", "p90", "p99", "max")


def show_inspection(summary: Inspection) -> None:
    facts = summary["trace"]
    skipped = f" ({facts['skipped']:,} skipped)" if facts["skipped"] else ""
    show(
        f"{facts['requests']:,} {facts['format']} requests{skipped} over "
        f"{format_seconds(facts['duration_s'])}: {facts['input_tokens']:,} tokens in, "
        f"{facts['output_tokens']:,} out",
        *(f"  {note}" for note in summary["notes"]),
        "",
        *_headlines(summary),
        "",
        table(("", *_POINTS), _distributions(summary)),
        *_hottest(summary),
        "",
        "Suspicious:" if summary["suspicious"] else "Nothing else looks suspicious.",
        *(f"  {suspicion}" for suspicion in summary["suspicious"]),
    )


def _headlines(summary: Inspection) -> Iterator[str]:
    arrivals, conversations, reuse = (
        summary[key] for key in ("arrivals", "conversations", "reuse")
    )
    if arrivals["rate_rps"] is None:
        yield "Arrivals: all at once"
    else:
        peak = arrivals["peak_rps"]
        yield (
            f"Arrivals: {amount(arrivals['rate_rps'])} a second"
            + (f", {amount(peak)} in the busiest {PEAK_WINDOW_S} s" if peak else "")
            + f"; the gaps' variation is {arrivals['gap_cv']:.2f} (Poisson: 1); "
            f"{arrivals['tied']:,} tie with the one before"
        )
    count = f"{conversations['count']:,}" if conversations else "none named with several turns"
    yield f"Conversations: {count}"
    if summary["observed"]:
        yield f"Observed: {'; '.join(_observations(summary['observed']))}"
    if reuse is None:
        yield "Reuse ceiling: unknown, as the trace has no block ids"
        return
    yield (
        f"Reuse ceiling: {share(summary['ceiling']['hit_rate'])} of prompt tokens, with an "
        f"infinite cache; {reuse['distinct_blocks']:,} distinct blocks in "
        f"{reuse['block_references']:,} references"
    )
    if shares := [
        f"{share(w['share'])} in {format_seconds(w['seconds'])}" for w in reuse["within"]
    ]:
        yield f"Hits by time since the block's last use: {', '.join(shares)}"


def _observations(observed: Inspection) -> Iterator[str]:
    for label, key in (("TTFT", "ttft_s"), ("end-to-end time", "e2e_s")):
        if observed[key]:
            yield f"{label} of {counted(observed[key]['requests'], 'request')}"
    if cached := observed["cached_tokens"]:
        requests = counted(cached["requests"], "request")
        yield f"cached tokens of {requests}, {share(observed['hit_rate'])} of their prompts"
    if observed["replicas"]:
        yield counted(len(observed["replicas"]), "replica")


def _distributions(summary: Inspection) -> Iterator[list[str]]:
    lines: list[tuple[str, str, str, Callable[[Any], str]]] = [
        ("prompt tokens", "lengths", "input_tokens", amount),
        ("uncached at the ceiling", "lengths", "uncached_tokens", amount),
        ("output tokens", "lengths", "output_tokens", amount),
        ("gap between arrivals", "arrivals", "gap_s", format_seconds),
        ("turns a conversation", "conversations", "turns", amount),
        ("conversation span", "conversations", "span_s", format_seconds),
        ("time between turns", "conversations", "between_turns_s", format_seconds),
        ("think time", "conversations", "think_s", format_seconds),
        ("time between reuses", "reuse", "wait_s", format_seconds),
        ("observed TTFT", "observed", "ttft_s", format_seconds),
        ("observed end to end", "observed", "e2e_s", format_seconds),
        ("observed cached tokens", "observed", "cached_tokens", amount),
    ]
    for label, section, key, formatted in lines:
        if spread := (summary[section] or {}).get(key):
            yield [label, *(formatted(spread[point]) for point in _POINTS)]


def _hottest(summary: Inspection) -> list[Part]:
    rows = [
        (
            f"tokens {prefix['from_token']:,} to {prefix['to_token']:,}",
            f"{prefix['first_request']:,}",
            f"{prefix['requests']:,}",
            UNKNOWN if prefix["conversations"] is None else f"{prefix['conversations']:,}",
            f"{prefix['reused_tokens']:,}",
        )
        for prefix in summary["hottest_prefixes"]
    ]
    header = ("hottest prefixes", "first in request", "requests", "conversations", "tokens reused")
    return ["", table(header, rows)] if rows else []

"""The report of `kvreplay compare`."""

from collections.abc import Callable

from kvreplay.fit.compare.parts import shown
from kvreplay.fit.compare.summary import Agreement, Band, CompareSummary
from kvreplay.report.sections.report import Report, Room, Section, Tile
from kvreplay.report.sections.stated import (
    Stated,
    model_assumption,
    trace_assumptions,
    traffic_words,
)
from kvreplay.report.tables import Row, Table
from kvreplay.words.formatting import (
    UNKNOWN,
    amount,
    count,
    counted,
    latency,
    replica_words,
    share,
    signed_share,
)

METRIC_NAMES = {
    "ttft_ms": "TTFT",
    "tpot_ms": "TPOT",
    "e2e_ms": "end to end",
    "cached_tokens": "cached tokens",
}
SPREADS, EACH_REQUEST = "Do the spreads agree?", "Does each request agree?"
_STATISTICS = ("mean", "p50", "p90", "p99")
_JUDGEMENTS = {True: "off", False: "close", None: "unknown"}


def compare_report(summary: CompareSummary, _: Room) -> Report:
    stated = Stated.of(summary.settings)
    tiles = [
        Tile(
            f"Mean {METRIC_NAMES[metric]}",
            error_of_mean(found),
            f"{figure(metric, found.predicted_mean)} predicted, "
            f"{figure(metric, found.observed_mean)} observed",
        )
        for metric, found in summary.metrics.known().items()
    ]
    apart = "Each part is judged on the requests where the others matter least."
    trend = (
        "An error that grows with the prompt lies in attention or tokenizing, and one that grows "
        "with the load in batching or queueing."
    )
    return Report(
        kind="Simulation against a log",
        answer=summary.sentence,
        subject=f"{stated.model} · {traffic_words(summary, stated)}",
        tiles=tiles,
        assumptions=[
            *trace_assumptions(summary.trace, stated),
            model_assumption(summary.settings, names_replica=False),
            ("Simulated as", served_on(summary)),
        ],
        sections=[
            Section("Which part is off?", [apart], [parts_table(summary)]),
            Section(SPREADS, tables=[spread_table(summary)]),
            Section(EACH_REQUEST, tables=[error_table(summary)]),
            Section("Where is the error?", [trend], band_tables(summary)),
        ],
        settings=summary.settings,
    )


def served_on(summary: CompareSummary) -> str:
    settings, replicas = summary.settings, len(summary.recorded_replicas)
    replica = replica_words(
        settings["gpu"],
        settings["tp"],
        settings["ep"],
        settings["attention_dp"],
        settings.get("pp") or 1,
    )
    placed = f"on its {counted(replicas, 'recorded replica')}" if replicas else None
    return (
        f"{settings['model']} under {settings['engine']}, {summary.layout} on "
        f"{counted(settings['gpus'], 'GPU')} ({replica}), "
        + (placed or f"routed by {settings['router']}")
    )


def figure(metric: str, value: float) -> str:
    return amount(value) if metric == "cached_tokens" else latency(value)


def error_of_mean(found: Agreement | None) -> str:
    if found is None or not found.observed_mean:
        return UNKNOWN
    return signed_share(found.error_of_mean)


def spread_table(summary: CompareSummary) -> Table:
    rows = [
        Row(
            [
                METRIC_NAMES[metric] if side == "observed" else "",
                side,
                *(figure(metric, getattr(found, f"{side}_{each}")) for each in _STATISTICS),
            ]
        )
        for metric, found in summary.metrics.known().items()
        for side in ("observed", "predicted")
    ]
    return Table(("metric", "", *_STATISTICS), rows, labels=2)


def error_table(summary: CompareSummary) -> Table:
    header = ("metric", "requests", "error of\nthe mean", "median\nerror", "p90\nerror", "bias")
    rows = [
        Row(
            [
                METRIC_NAMES[metric],
                count(found.requests),
                error_of_mean(found),
                share(found.median_error),
                share(found.p90_error),
                signed_share(found.bias),
            ]
        )
        for metric, found in summary.metrics.known().items()
    ]
    caption = "A request's error is |predicted / observed − 1|; bias is its median with the sign."
    return Table(header, rows, caption)


def band_tables(summary: CompareSummary) -> list[Table]:
    metrics = list(summary.metrics.known())

    def of(title: str, bands: list[Band], edge: Callable[[float], str]) -> Table:
        rows = [
            Row(
                [
                    " to ".join(dict.fromkeys(map(edge, (band.least, band.most)))),
                    count(band.requests),
                    *(error_of_mean(getattr(band.metrics, metric)) for metric in metrics),
                ]
            )
            for band in bands
        ]
        header = (title, "requests", *(METRIC_NAMES[metric] for metric in metrics))
        return Table(header, rows, f"The error of each mean, by {title}.")

    return [
        of("prompt tokens", summary.by.prompt_tokens, "{:,.0f}".format),
        of("hit share", summary.by.hit_share, share),
        of("requests in flight", summary.by.in_flight, "{:,.0f}".format),
    ]


def parts_table(summary: CompareSummary) -> Table:
    rows = [
        Row(
            [
                check.part,
                _JUDGEMENTS[check.is_off],
                check.measure,
                count(check.requests or None),
                shown(check, check.observed),
                shown(check, check.predicted),
            ]
        )
        for check in summary.parts
    ]
    return Table(("part", "is", "the mean of", "requests", "observed", "predicted"), rows, labels=3)

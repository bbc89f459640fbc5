"""What `validate` and `calibrate` print."""

from collections.abc import Iterator

from kvreplay.fit.calibration.calibrate import LOG_SPREADS, Calibrated
from kvreplay.fit.calibration.logs import LogScore
from kvreplay.fit.calibration.validate import GROUPINGS, MAIN_METRICS, ErrorStats, Validation
from kvreplay.report.sections.compare import METRIC_NAMES, error_of_mean, figure
from kvreplay.report.tables import table
from kvreplay.report.terminal.console import Part
from kvreplay.words.formatting import UNKNOWN, share, signed_share


def validation_report(result: Validation) -> Iterator[Part]:
    modelled = result.rows - len(result.skipped)
    yield f"{modelled:,} of {result.rows:,} rows simulated, with --cost {result.cost}."
    for reason, rows in result.reasons().items():
        yield f"  {rows:,} not modelled: {reason}"
    if not result.points:
        return
    yield "Error is |predicted / measured − 1|; bias is its median with the sign."
    yield ""
    scores = result.by_metric()
    rows_by_metric = ([metric, f"{s.points:,}", *_cells(s)] for metric, s in scores.items())
    yield table(("metric", "rows", "median", "p90", "bias"), rows_by_metric)
    shown = result.main_metrics()
    header = [title for m in shown for title in (f"{MAIN_METRICS.get(m, m)} median", "p90", "bias")]
    for grouping in GROUPINGS:
        groups = result.by(grouping)
        if len(groups) == 1 and grouping in ("engine", "source"):
            continue
        yield ""
        yield table(
            (grouping, "rows", *header),
            (
                [name or UNKNOWN, f"{max(s.points for s in found.values()):,}"]
                + [cell for metric in shown for cell in _cells(found.get(metric))]
                for name, found in groups.items()
            ),
        )
    pairs, right = result.ranking()
    if pairs:
        yield ""
        yield (
            f"Of {pairs:,} pairs of deployments over 10% apart in TPOT on the same workload, "
            f"{share(right / pairs)} are ranked rightly."
        )


def calibration_report(result: Calibrated, path: str) -> Iterator[Part]:
    profile = result.profile
    if result.probed:
        yield table(
            ("kernel", "timings", "of peak FLOP/s", "of bandwidth", "latency, µs"),
            (
                [
                    name,
                    str(count),
                    share(kernel.compute),
                    UNKNOWN if name == "prefill_attention" else share(kernel.bandwidth),
                    f"{kernel.latency_s * 1e6:.1f}",
                ]
                for name, count in result.probed.items()
                for kernel in [profile.kernels[name]]
            ),
        )
        yield ""
    if result.after:
        yield table(
            ("measurement", "metric", "measured", "error before", "after"),
            (
                [
                    new.row.id,
                    new.metric,
                    f"{new.measured:,.2f}",
                    *map(signed_share, (old.error, new.error)),
                ]
                for old, new in zip(result.before, result.after, strict=True)
                if new.metric in MAIN_METRICS or not MAIN_METRICS.keys() & new.row.figures
            ),
            labels=2,
        )
        yield "These points were fitted; check the profile on others with `kvreplay validate`."
        yield ""
    for score in result.logs:
        yield from _held_out(score)
    if result.after or result.logs:
        values = ((f, getattr(result.start, f), getattr(profile.engine, f)) for f in LOG_SPREADS)
        moved = [
            [f, f"{old:.3g}", f"{new:.3g}"] for f, old, new in values if abs(new / old - 1) > 0.02
        ]
        if moved:
            yield table(("parameter", "default", "fitted"), moved)
            yield ""
    yield f"Wrote a profile for {profile.gpu}. Use it with --cost {path}"


def _held_out(score: LogScore) -> Iterator[Part]:
    yield (
        f"{score.name}: fitted to the first {score.fitted:,} requests. These errors are on the "
        f"{score.held_out:,} after them."
    )
    before = score.before.known()
    yield table(
        (
            "metric",
            "observed\nmean",
            "error of the\nmean before",
            "after",
            "median error by\nrequest before",
            "after",
        ),
        (
            [
                METRIC_NAMES[metric],
                figure(metric, after.observed_mean),
                *map(error_of_mean, (before[metric], after)),
                *map(share, (before[metric].median_error, after.median_error)),
            ]
            for metric, after in score.after.known().items()
        ),
    )
    yield ""


def _cells(found: ErrorStats | None) -> list[str]:
    if found is None:
        return [UNKNOWN, "", ""]
    return [share(found.median_error), share(found.p90_error), signed_share(found.bias)]

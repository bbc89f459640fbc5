"""Simulates a log of real traffic, and sets what is predicted beside what was observed."""

from kvreplay.errors import DataError
from kvreplay.evaluate.inputs import resolved_settings, trace_figures
from kvreplay.evaluate.notices import range_notices
from kvreplay.fit.compare.agreement import agreements, bands
from kvreplay.fit.compare.log import ServedLog
from kvreplay.fit.compare.parts import check_parts, verdict
from kvreplay.fit.compare.service import Service
from kvreplay.fit.compare.summary import CompareSummary
from kvreplay.progress import Progress, ignore_progress
from kvreplay.version import VERSION
from kvreplay.words.notices import worded


def compare_log(
    log: ServedLog, progress: Progress = ignore_progress
) -> tuple[CompareSummary, Service]:
    """The comparison, and what was predicted of each request."""
    outcome = log.simulate(progress=progress)
    predicted, scenario = Service.simulated(outcome, log.trace), log.scenario
    rejections = log.rejections(outcome)
    beyond_range = range_notices(log.traffic, scenario, {log.layout: outcome})
    metrics = agreements(log.observed, predicted, log.measured)
    if not metrics.known():
        causes = [*rejections, "no request after the warm-up has an observed latency"]
        raise DataError(f"{log.name}: there is nothing to compare: {causes[0]}")
    parts = check_parts(log, predicted, log.measured)
    summary = CompareSummary(
        version=VERSION,
        sources=log.sources,
        settings=resolved_settings(log.experiment, log.trace)
        | {"layout": [log.layout.name], "gpus": log.gpus},
        **worded([*log.notices, *rejections, *beyond_range]),
        trace=trace_figures(log.traffic),
        layout=log.layout.name,
        recorded_replicas=list(log.trace.replica_names),
        metrics=metrics,
        by=bands(log.observed, predicted, log.trace.input_tokens, log.measured),
        parts=parts,
        sentence=verdict(parts, metrics),
    )
    return summary, predicted

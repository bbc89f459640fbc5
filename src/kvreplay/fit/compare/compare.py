"""Simulates a log of real traffic, and sets what is predicted beside what was observed."""

from functools import cached_property
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from kvreplay.errors import DataError
from kvreplay.evaluate.analysis import Analysis, resolved_settings, trace_figures
from kvreplay.evaluate.warnings import range_warnings
from kvreplay.experiment.command import ALWAYS_NAMED, command_line, worth_naming
from kvreplay.experiment.options import RUN_OPTIONS
from kvreplay.files.saved import REQUESTS
from kvreplay.fit.compare.agreement import agreements, bands, best_known_load
from kvreplay.fit.compare.log import ServedLog
from kvreplay.fit.compare.parts import check_parts, verdict
from kvreplay.fit.compare.service import COMPARED_METRICS, Service
from kvreplay.fit.compare.summary import CompareSummary
from kvreplay.library.keywords import RunKeywords
from kvreplay.progress import Progress, ignore_progress
from kvreplay.version import VERSION

if TYPE_CHECKING:
    import polars as pl


class LogComparison(Analysis[CompareSummary]):
    """What `kvreplay.compare` returns."""

    def __init__(self, summary: CompareSummary, log: ServedLog, predicted: Service) -> None:
        self.summary = summary
        self._log = log
        self._predicted = predicted

    def __repr__(self) -> str:
        return f"<LogComparison: {self.summary.trace.requests:,} requests, {self.summary.layout}>"

    @property
    def command(self) -> str:
        given = self._log.settings.to_dict() | {"gpus": self._log.gpus}
        options = worth_naming(given, *RUN_OPTIONS, always=ALWAYS_NAMED)
        return command_line("compare", self.summary.sources, options)

    def saved_tables(self, progress: Progress = ignore_progress) -> "dict[str, pl.DataFrame]":
        return {REQUESTS: self.requests}

    @cached_property
    def requests(self) -> "pl.DataFrame":
        """A row a request, in arrival order, with `observed_` and `predicted_` of each metric."""
        import polars as pl

        log, trace = self._log, self._log.trace
        sides = {"observed": log.observed, "predicted": self._predicted}
        columns = {
            "request": np.arange(len(trace)),
            "conversation": trace.conversation,
            "warmup": ~log.measured,
            "arrival_s": log.observed.sent_ms / 1e3,
            "input_tokens": trace.input_tokens,
            "output_tokens": trace.output_tokens,
            "in_flight": best_known_load(*sides.values()),
        }
        figures = {f"{side}_{m}": sides[side].of(m) for m in COMPARED_METRICS for side in sides}
        frame = pl.DataFrame(columns | figures, nan_to_null=True)
        return frame.with_columns(pl.col("^.*_cached_tokens$").cast(pl.Int64))


def compare(log: Any, **options: Unpack[RunKeywords]) -> LogComparison:
    """Simulate a log that has observed latencies or hits, and say where the two differ.

    `log` and the options are those of `run`, and describe the deployment that served it.
    """
    return compare_log(ServedLog(log, options))


def compare_log(log: ServedLog, progress: Progress = ignore_progress) -> LogComparison:
    outcome = log.simulate(progress=progress)
    predicted, scenario = Service.simulated(outcome, log.trace), log.scenario
    rejections = log.rejections(outcome)
    beyond_range = range_warnings(log.traffic, scenario, [log.layout], [outcome])
    metrics = agreements(log.observed, predicted, log.measured)
    if not metrics.known():
        causes = [*rejections, "no request after the warm-up has an observed latency"]
        raise DataError(f"{log.name}: there is nothing to compare: {causes[0]}")
    parts = check_parts(log, predicted, log.measured)
    summary = CompareSummary(
        version=VERSION,
        sources=log.sources,
        settings=scenario.repeatable(resolved_settings(log.traffic, scenario.colocated))
        | {"layout": [log.layout.name], "gpus": log.gpus},
        warnings=[*log.warnings, *rejections, *beyond_range],
        trace=trace_figures(log.traffic),
        layout=log.layout.name,
        recorded_replicas=list(log.trace.replica_names),
        metrics=metrics,
        by=bands(log.observed, predicted, log.trace.input_tokens, log.measured),
        parts=parts,
        sentence=verdict(parts, metrics),
    )
    return LogComparison(summary, log, predicted)

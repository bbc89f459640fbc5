"""`kvreplay.compare`, and what it returns."""

from functools import cached_property
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from kvreplay.experiment.command import ALWAYS_NAMED, command_line, worth_naming
from kvreplay.experiment.options import RUN_OPTIONS
from kvreplay.files.saved import REQUESTS
from kvreplay.fit.compare.agreement import best_known_load
from kvreplay.fit.compare.compare import compare_log
from kvreplay.fit.compare.log import ServedLog
from kvreplay.fit.compare.options import SentOptions
from kvreplay.fit.compare.service import COMPARED_METRICS
from kvreplay.fit.compare.summary import CompareSummary
from kvreplay.library.keywords import PathLike, RunKeywords
from kvreplay.library.result import Analysis, in_64_bits
from kvreplay.progress import Progress, ignore_progress

if TYPE_CHECKING:
    import polars as pl


class LogComparison(Analysis[CompareSummary]):
    """What `kvreplay.compare` returns."""

    def __init__(self, log: ServedLog, progress: Progress = ignore_progress) -> None:
        self.summary, self._predicted = compare_log(log, progress)
        self._log = log

    def __repr__(self) -> str:
        return f"<LogComparison: {self.summary.trace.requests:,} requests, {self.summary.layout}>"

    @property
    def command(self) -> str:
        given = {**self._log.experiment.options, "gpus": self._log.gpus, "sent": self._log.sent}
        options = worth_naming(given, SentOptions, *RUN_OPTIONS, always=ALWAYS_NAMED)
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
        frame = in_64_bits(pl.DataFrame(columns | figures, nan_to_null=True))
        return frame.with_columns(pl.col("^.*_cached_tokens$").cast(pl.Int64))


def compare(
    log: Any, *, sent: PathLike | None = None, **options: Unpack[RunKeywords]
) -> LogComparison:
    """Simulate a log that has observed latencies or hits, and say where the two differ.

    `log` and the options are those of `run`, and describe the deployment that served it.
    With `sent`, `log` is the results of a load generator that sent that trace.
    """
    return LogComparison(ServedLog(log, {**options, "sent": sent}))

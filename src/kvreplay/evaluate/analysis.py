"""What the results of all the analyses have in common."""

import os
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import msgspec

from kvreplay.evaluate.summary import Figures, TraceFigures
from kvreplay.experiment.replica import ReplicaModel
from kvreplay.experiment.traffic import Traffic
from kvreplay.progress import Progress, ignore_progress
from kvreplay.trace.read.formats.table import FORMATS

if TYPE_CHECKING:
    import polars as pl

SummaryType = TypeVar("SummaryType", bound=Figures)


class Analysis(Generic[SummaryType]):
    summary: SummaryType

    @property
    def command(self) -> str:
        """The shell command that gives this result."""
        raise NotImplementedError

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        figures: dict[str, Any] = msgspec.to_builtins(self.summary)
        return figures

    def saved_tables(self, progress: Progress = ignore_progress) -> "dict[str, pl.DataFrame]":
        """What `--out` saves beside the summary, by the name of its file."""
        return {}

    def _repr_html_(self) -> str:
        """A notebook calls this. It is the one place where a result reaches up into `report`."""

        from kvreplay.report.html.page import notebook_html

        return notebook_html(self.summary)


def source_names(source: Any) -> list[str]:
    """The paths as given; none for a table or a trace that was read before."""
    sources = source if isinstance(source, list | tuple) else [source]
    return [os.fspath(each) for each in sources if isinstance(each, str | os.PathLike)]


def resolved_settings(traffic: Traffic, replica: ReplicaModel) -> dict[str, Any]:
    resolved = replica.resolved_settings()
    trace = traffic.trace
    resolved |= {"format": trace.format} if trace.format in FORMATS else {}  # not for a mixture
    return resolved | {"block_size": trace.block_size, "time_unit": trace.time_unit}


def trace_figures(traffic: Traffic) -> TraceFigures:
    trace = traffic.trace
    return TraceFigures(
        format=trace.format,
        requests=len(trace),
        skipped=trace.skipped,
        block_size=trace.block_size,
        duration_s=trace.duration_s,
        input_tokens=int(trace.input_tokens.sum()),
        output_tokens=int(trace.output_tokens.sum()),
        measured_requests=len(trace) - traffic.warmup,
        notes=list(trace.notes),
    )

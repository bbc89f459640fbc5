"""What a summary says of the trace and the options that it was made from."""

import os
from typing import Any

from kvreplay.evaluate.summary import TraceFigures
from kvreplay.experiment.experiment import Experiment
from kvreplay.experiment.traffic import Traffic
from kvreplay.trace.model import Trace
from kvreplay.trace.read.formats.table import FORMATS


def source_names(source: Any) -> list[str]:
    """The paths as given; none for a table or a trace that was read before."""
    sources = source if isinstance(source, list | tuple) else [source]
    return [os.fspath(each) for each in sources if isinstance(each, str | os.PathLike)]


def resolved_settings(experiment: Experiment, trace: Trace) -> dict[str, Any]:
    resolved = experiment.resolved_options()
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

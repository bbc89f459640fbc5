"""What a summary says of the trace and the options that it was made from."""

from typing import Any

from kvreplay.evaluate.summary import TraceFigures
from kvreplay.experiment.experiment import Experiment
from kvreplay.experiment.traffic import Traffic
from kvreplay.trace.model import Trace
from kvreplay.trace.read.formats.table import FORMATS
from kvreplay.words.notices import notice


def resolved_settings(experiment: Experiment, trace: Trace) -> dict[str, Any]:
    resolved = experiment.resolved_options()
    resolved |= {"format": trace.format} if trace.format in FORMATS else {}  # not for a mixture
    return resolved | {"block_size": trace.block_size, "time_unit": trace.time_unit}


def trace_figures(traffic: Traffic, is_served: bool = True) -> TraceFigures:
    trace = traffic.trace
    return TraceFigures(
        format=trace.format,
        requests=traffic.end,
        skipped=trace.skipped,
        block_size=trace.block_size,
        duration_s=trace.duration_s,
        input_tokens=int(trace.input_tokens[: traffic.end].sum()),
        output_tokens=int(trace.output_tokens[: traffic.end].sum()),
        measured_requests=traffic.requests,
        notes=[*trace.notes, *[str(notice("turns_follow"))] * (is_served and traffic.clients_wait)],
    )

"""A probe on the terminal."""

from collections.abc import Iterator

from kvreplay.probe.result import Probe, Timing
from kvreplay.report.probe_tables import OPERATION_NAMES, measured_roof
from kvreplay.report.roofline_captions import NOT_AVAILABLE, describe_roof, rate_unit
from kvreplay.report.tables import table
from kvreplay.report.terminal.console import Part
from kvreplay.words.formatting import amount, format_seconds


def probe_report(probe: Probe) -> Iterator[Part]:
    roof = measured_roof(probe)
    unit, scale = rate_unit(roof)
    yield describe_roof(roof)
    yield f"Measured on {probe.device} with {probe.backend} in {format_seconds(probe.elapsed_s)}."
    yield ""
    header = ("operation", "shape", "FLOP/B", "bound", "time", unit, "GB/s", "of roof")
    yield table(
        (*header, "linearity", "error"), (_cells(t, scale) for t in probe.operations), labels=2
    )
    yield "Shapes are M×N×K, or batch × tokens. A time is the median of repeats from cold caches."
    yield "Linearity is the time over batch × the time of one sequence."
    yield "Error is the largest difference from float64, over the largest true value."
    if any(0 < timing.checked < 1 for timing in probe.operations):
        yield "* Evenly spaced rows were checked; --json gives their share."


def _cells(timing: Timing, scale: float) -> list[str]:
    shape = timing.shape
    if "batch" in shape:
        size = f"{shape['batch']} × {shape['context']:,}"
    else:
        size = f"{shape['values']:,}" if "values" in shape else "×".join(map(str, shape.values()))
    sampled = "*" if timing.checked < 1 else ""
    difference = f"{timing.max_error:.0e}" if timing.max_error else "0"
    error = NOT_AVAILABLE if timing.max_error is None else difference + sampled
    cells = [
        OPERATION_NAMES[timing.kind],
        size,
        amount(timing.flops / timing.bytes),
        timing.bound or "",
    ]
    if timing.seconds is None:
        return [*cells, timing.status, NOT_AVAILABLE, NOT_AVAILABLE, NOT_AVAILABLE, "", error]
    return [
        *cells,
        format_seconds(timing.seconds),
        amount(timing.flops / timing.seconds / scale),
        amount(timing.bytes / timing.seconds / 1e9),
        f"{timing.roof_share:.0%}",
        "" if timing.linearity is None else f"{timing.linearity:.2f}",
        error,
    ]

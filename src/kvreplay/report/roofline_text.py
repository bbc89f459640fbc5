"""Figures and captions that the roofline's tables and plots share."""

from kvreplay.analysis.roofline.sheet import Roof
from kvreplay.units import format_bytes

NOT_AVAILABLE = "N/A"


def figure(value: float) -> str:
    """Three significant digits, or all those before the point."""
    return f"{value:,.0f}" if value >= 99.95 or value == 0 else f"{value:#.3g}"


def format_flops(count: float, unit: str = "") -> str:
    for prefix, scale in (("P", 1e15), ("T", 1e12), ("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= 0.99995 * scale:
            return f"{count / scale:.4g} {prefix}{unit}"
    return f"{count:.0f} {unit}".strip()


def describe_roof(roof: Roof) -> str:
    return (
        f"{roof.gpu}: {format_flops(roof.flops_per_s, 'FLOP/s')} in {roof.dtype}, "
        f"{format_bytes(roof.bytes_per_s)}/s, ridge {figure(roof.ridge)} FLOP/B"
    )


def rate_unit(roof: Roof) -> tuple[str, float]:
    return ("TFLOP/s", 1e12) if roof.flops_per_s >= 1e13 else ("GFLOP/s", 1e9)

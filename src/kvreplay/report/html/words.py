"""Figures, settings and assumptions in words, as every page gives them."""

from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

from kvreplay.analysis.command import NO_SOURCE
from kvreplay.analysis.summary import TraceFigures
from kvreplay.options import flag
from kvreplay.report.html.parts import Command, Meter, Tile
from kvreplay.units import format_bytes, format_seconds, parse_seconds

UNKNOWN = "n/a"
SIMULATED = "These figures are simulated, not measured on GPUs."


def share(fraction: float | None) -> str:
    """Only all is 100%, and only none is 0%."""
    if fraction is None:
        return UNKNOWN
    if 0 < fraction < 0.0005:
        return "<0.1%"
    if 0.9995 <= fraction < 1:
        return ">99.9%"
    return f"{fraction:.0%}" if fraction in (0, 1) else f"{fraction:.1%}"


def meter(fraction: float | None) -> Meter | str:
    return UNKNOWN if fraction is None else Meter(share(fraction), fraction)


def latency(milliseconds: float | None) -> str:
    return UNKNOWN if milliseconds is None else format_seconds(milliseconds / 1000)


def duration(seconds: float) -> str:
    for unit, length, least in (("days", 86400, 2), ("h", 3600, 2), ("min", 60, 3)):
        if seconds >= least * length:
            return f"{amount(seconds / length)} {unit}"
    return format_seconds(seconds)


def size(capacity_bytes: int | None) -> str:
    return "endless" if capacity_bytes is None else format_bytes(capacity_bytes)


def amount(value: float | None) -> str:
    """Three significant digits, and never an exponent."""
    if value is None:
        return UNKNOWN
    if 0 < value < 0.001:
        return f"{value:.7f}".rstrip("0").rstrip(".")
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.3g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)


def listed(value: Any) -> str:
    """An option's value."""
    if isinstance(value, list | tuple):
        return ", ".join(map(listed, value)) or "none"
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return "not set" if value is None else str(value)


def sentence(words: str) -> str:
    return words[:1].upper() + words[1:].removesuffix(".") + "."


def trace_name(sources: Sequence[str]) -> str:
    names = ["standard input" if s == "-" else PurePath(s).name or s for s in sources]
    if len(names) > 3:
        return f"{names[0]} and {len(names) - 1:,} more"
    return ", ".join(names) or "a trace in memory"


def traffic(sources: Sequence[str], trace: TraceFigures, settings: Mapping[str, Any]) -> str:
    name, requests = trace_name(sources), counted(trace.requests, "request")
    if (growth := settings.get("growth") or 1) != 1:
        name += f" grown {listed(growth)}×"
    if clients := settings.get("concurrency"):
        return f"{name}: {requests} from {counted(clients, 'client')}"
    speedup = settings.get("speedup", 1)
    pace = f", at {listed(speedup)}× its speed" * (speedup != 1)
    return f"{name}{pace}: {requests} over {duration(trace.duration_s / speedup)}"


def slo_limit_ms(settings: Mapping[str, Any], name: str) -> float:
    """Of `ttft` or `tpot`."""
    return 1000 * parse_seconds(settings[f"slo_{name}"], f"--slo-{name}")


def latency_tile(settings: Mapping[str, Any], name: str, p99_ms: float | None) -> Tile:
    label = {"ttft": "First token, p99", "tpot": "Each later token, p99"}[name]
    limit_ms = slo_limit_ms(settings, name)
    is_over = p99_ms is not None and p99_ms > limit_ms
    note = f"{'over' if is_over else 'within'} the limit of {latency(limit_ms)}"
    return Tile(label, latency(p99_ms), "" if p99_ms is None else note, is_over)


def slo(settings: Mapping[str, Any]) -> str:
    ttft, tpot = (latency(slo_limit_ms(settings, name)) for name in ("ttft", "tpot"))
    return (
        f"A request meets the SLO if its first token comes within {ttft} (TTFT) and the rest "
        f"average at most {tpot} each (TPOT). A rejected request misses it."
    )


def trace_assumptions(trace: TraceFigures, settings: Mapping[str, Any]) -> list[tuple[str, str]]:
    blocks = f"{trace.block_size:,}-token blocks" if trace.block_size else "no block ids"
    facts = [
        f"{counted(trace.requests, 'request')} in the {trace.format} format, with {blocks}: "
        f"{trace.input_tokens:,} tokens in and {trace.output_tokens:,} out."
    ]
    if (growth := settings.get("growth") or 1) != 1:
        how = "copying" if growth > 1 else "sampling"
        facts.append(f"That is {listed(growth)} times the trace, by {how} whole conversations.")
    if trace.skipped:
        facts.append(f"Bad rows skipped: {trace.skipped:,}.")
    if warmup := trace.requests - trace.measured_requests:
        facts.append(f"The first {warmup:,} warm the caches and are left out of the figures.")
    else:
        facts.append("Caches start empty.")
    if clients := settings.get("concurrency"):
        facts.append(f"A closed loop of {listed(clients)} clients sends them.")
    elif settings.get("speedup", 1) != 1:
        facts.append(f"They arrive {listed(settings['speedup'])} times as fast as recorded.")
    found = [("Traffic", " ".join(facts))]
    return found + [("Reading the trace", sentence("; ".join(trace.notes)))] * bool(trace.notes)


def model_assumption(settings: Mapping[str, Any]) -> tuple[str, str]:
    return "Model", (
        f"{settings['model']} with {settings['dtype']} weights and {settings['kv_dtype']} KV, on "
        f"{settings['gpu']} with tensor parallelism {settings['tp']}. Times come from the "
        f"{settings['cost']} cost model."
    )


def hit_assumption(settings: Mapping[str, Any]) -> tuple[str, str]:
    blocks = "a partial last block included" if settings["partial_blocks"] else "in whole blocks"
    return "Hits", (
        f"A hit is the longest cached prefix of a prompt, {blocks}. The hit rate is hit tokens "
        "over prompt tokens. The ceiling is that of a cache that never evicts."
    )


def reproduce(command: str, sources: Sequence[str]) -> Command:
    purpose = "To reproduce these figures"
    if not sources:
        purpose += f", with {NO_SOURCE} standing for the trace that was given from Python"
    elif "-" in sources:
        purpose += ", with the same trace on standard input"
    return Command(purpose, command)


def every_setting(settings: Mapping[str, Any]) -> list[tuple[str, str]]:
    return [
        (flag(name), listed(value)) for name, value in settings.items() if value not in (None, [])
    ]

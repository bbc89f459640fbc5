"""Settings and assumptions in words, as every page gives them."""

from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

from kvreplay.config.options import flag
from kvreplay.evaluate.summary import TraceFigures
from kvreplay.experiment.command import NO_SOURCE
from kvreplay.report.captions import slo_of
from kvreplay.report.html.parts import Command, Tile
from kvreplay.words.formatting import counted, duration, latency, listed

SIMULATED = "These figures are simulated, not measured on GPUs."


def capitalized(words: str) -> str:
    return words[:1].upper() + words[1:]


def trace_name(sources: Sequence[str]) -> str:
    names = ["standard input" if s == "-" else PurePath(s).name or s for s in sources]
    if len(names) > 3:
        return f"{names[0]} and {len(names) - 1:,} more"
    return ", ".join(names) or "a trace in memory"


def traffic(sources: Sequence[str], trace: TraceFigures, settings: Mapping[str, Any]) -> str:
    name, requests = trace_name(sources), counted(trace.requests, "request")
    if isinstance(sessions := settings.get("sessions"), int):
        name += f" as {counted(sessions, 'session')}"
    if (growth := settings.get("growth") or 1) != 1:
        name += f" grown {listed(growth)}×"
    if clients := settings.get("concurrency"):
        return f"{name}: {requests} from {counted(clients, 'client')}"
    speedup = settings.get("speedup", 1)
    pace = "" if speedup == 1 else f", at {listed(speedup)}× its speed"
    return f"{name}{pace}: {requests} over {duration(trace.duration_s / speedup)}"


def slo_limit_ms(settings: Mapping[str, Any], name: str) -> float:
    """Of `ttft` or `tpot`."""
    slo = slo_of(settings)
    return 1000 * (slo.ttft_s if name == "ttft" else slo.tpot_s)


def latency_tile(settings: Mapping[str, Any], name: str, p99_ms: float | None) -> Tile:
    label = {"ttft": "First token, p99", "tpot": "Each later token, p99"}[name]
    if settings.get("class_"):  # no one limit applies
        return Tile(label, latency(p99_ms), "over all classes")
    limit_ms = slo_limit_ms(settings, name)
    is_over = p99_ms is not None and p99_ms > limit_ms
    note = f"{'over' if is_over else 'within'} the limit of {latency(limit_ms)}"
    return Tile(label, latency(p99_ms), "" if p99_ms is None else note, is_over)


def slo(settings: Mapping[str, Any]) -> str:
    ttft, tpot = (latency(slo_limit_ms(settings, name)) for name in ("ttft", "tpot"))
    own = " Classes may have limits of their own." if settings.get("class_") else ""
    return (
        f"A request meets the SLO if its first token comes within {ttft} (TTFT) and the rest "
        f"average at most {tpot} each (TPOT).{own} A rejected request misses it."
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
    if trace.notes:
        found.append(
            ("Reading the trace", capitalized("; ".join(trace.notes)).removesuffix(".") + ".")
        )
    return found


def model_assumption(settings: Mapping[str, Any], names_replica: bool = True) -> tuple[str, str]:
    model = f"{settings['model']} with {settings['dtype']} weights and {settings['kv_dtype']} KV"
    if names_replica:
        model += f", on {settings['gpu']} with tensor parallelism {settings['tp']}"
    return "Model", f"{model}. Times come from the {settings['cost']} cost model."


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

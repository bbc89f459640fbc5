"""What a summary's settings say, with types, and in the words that every report gives them."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any, Literal

import msgspec

from kvreplay.config.slo import Slo
from kvreplay.config.units import BARE_SAVED, parse_seconds
from kvreplay.engines.rules import DEFAULT_ENGINE, engine_rules
from kvreplay.evaluate.summary import Serving, TraceFigures, TraceSummary
from kvreplay.experiment.command import worth_naming
from kvreplay.experiment.options import RUN_OPTIONS, PoolOptions
from kvreplay.experiment.target import USUAL_WINDOW_S, window_seconds
from kvreplay.report.sections.report import Tile
from kvreplay.words.formatting import (
    counted,
    duration,
    flag,
    format_seconds,
    latency,
    listed,
    price,
)

# Options that change the figures, and that no other line of a report shows.
_ALSO_NAMED = (
    *("engine", "ep", "pp", "cp", "attention_dp", "redundant_experts", "no_ep_overlap"),
    "gpu_link",
    *("gpu_memory_utilization", "kv_pool", "draft_tokens", "ttl", "partial_blocks", "scheduler"),
    *("queue", "link", "overlap_transfer", "conditional_tokens", "follow_turns", "router_delay"),
    "autoscale",
)
NO_REUSE = "No prefix is reused, so no cache helps."
Assumption = tuple[str, str]


class Stated(msgspec.Struct, frozen=True):
    """The settings that reports speak of. A search has lists, and a curve lacks some."""

    model: str = ""
    gpu: str | list[str] = ""
    prefill_gpu: str | list[str] | None = None
    decode_gpu: str | list[str] | None = None
    gpus: int = 0
    tp: int | list[int] | None = None
    attention_dp: bool | None = None
    dtype: str | None = None
    kv_dtype: str | list[str] | None = None
    cost: str = ""
    router: str | list[str] = ""
    scheduler: str | None = None
    queue: str = ""
    link: str = ""
    ttl: str | float | list[str | float] | None = None
    partial_blocks: bool = False
    speedup: float = 1.0
    growth: float = 1.0
    sessions: int | list[int] | None = None
    concurrency: int | list[int] | None = None
    slo_ttft: str | float = 0.0
    slo_tpot: str | float = 0.0
    class_: str | list[str] = []
    attainment: float = 1.0
    window: str | float | None = None
    price: str | list[str] = []

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Stated":
        return msgspec.convert(settings, cls)

    @property
    def slo(self) -> Slo:
        ttft_s = parse_seconds(self.slo_ttft, "--slo-ttft", BARE_SAVED)
        return Slo(ttft_s, parse_seconds(self.slo_tpot, "--slo-tpot", BARE_SAVED))

    @property
    def window_words(self) -> str:
        return duration(window_seconds(self.window, BARE_SAVED) or USUAL_WINDOW_S)

    def slo_sentence(self) -> str:
        ttft, tpot = map(format_seconds, self.slo)
        own = " Classes may have limits of their own." if self.class_ else ""
        return (
            f"A request meets the SLO if its first token comes within {ttft} (TTFT) and the rest "
            f"average at most {tpot} each (TPOT).{own} A rejected request misses it."
        )

    def hits_sentence(self) -> str:
        blocks = "a partial last block included" if self.partial_blocks else "in whole blocks"
        return (
            f"A hit is the longest cached prefix of a prompt, {blocks}. The hit rate is hit tokens "
            "over prompt tokens. The ceiling is that of a cache that never evicts. Caches start "
            "empty."
        )

    def latency_tile(self, name: Literal["ttft", "tpot"], p99_ms: float | None) -> Tile:
        label = {"ttft": "First token, p99", "tpot": "Each later token, p99"}[name]
        if self.class_:  # no one limit applies
            return Tile(label, latency(p99_ms), "over all classes")
        limit_ms = 1000 * getattr(self.slo, f"{name}_s")
        is_over = p99_ms is not None and p99_ms > limit_ms
        note = f"{'over' if is_over else 'within'} the limit of {latency(limit_ms)}"
        return Tile(label, latency(p99_ms), "" if p99_ms is None else note, is_over)


def price_tile(layout: Serving) -> Tile:
    as_run, full = layout.price_per_million_tokens_as_run, layout.price_per_million_tokens
    hourly = f"{price(layout.price_per_hour)} an hour, in the currency of --price"
    return Tile("A million tokens, as run", price(as_run), f"{price(full)} at full load; {hourly}")


def has_own_pools(options: Mapping[str, Any]) -> bool:
    """Whether these options give a PD pool anything of its own."""
    return any(options.get(name) is not None for name in PoolOptions.__struct_fields__)


def trace_name(sources: Sequence[str]) -> str:
    names = ["standard input" if s == "-" else PurePath(s).name or s for s in sources]
    if len(names) > 3:
        return f"{names[0]} and {len(names) - 1:,} more"
    return ", ".join(names) or "a trace in memory"


def traffic_words(summary: TraceSummary, stated: Stated) -> str:
    name, trace = trace_name(summary.sources), summary.trace
    if isinstance(stated.sessions, int):
        name += f" as {counted(stated.sessions, 'session')}"
    if stated.growth != 1:
        name += f" grown {listed(stated.growth)}×"
    requests = counted(trace.requests, "request")
    if isinstance(stated.concurrency, int):
        return f"{name}: {requests} from {counted(stated.concurrency, 'client')}"
    pace = "" if stated.speedup == 1 else f", at {listed(stated.speedup)}× its speed"
    return f"{name}{pace}: {requests} over {duration(trace.duration_s / stated.speedup)}"


def trace_assumptions(trace: TraceFigures, stated: Stated) -> Iterator[Assumption]:
    blocks = f"{trace.block_size}-token blocks" if trace.block_size else "no block ids"
    skipped = f" ({trace.skipped:,} skipped)" if trace.skipped else ""
    what = f"{trace.requests:,} {trace.format} requests{skipped}"
    tokens = f"{trace.input_tokens:,} tokens in and {trace.output_tokens:,} out"
    yield "Trace", f"{what} over {format_seconds(trace.duration_s)}, {blocks}, {tokens}"
    notes = list(trace.notes)
    if warmup := trace.requests - trace.measured_requests:
        notes.append(f"the first {warmup:,} requests are warm-up, left out of the figures")
    if isinstance(stated.concurrency, int):
        notes.append(f"a closed loop of {counted(stated.concurrency, 'client')} sends them")
    elif stated.speedup != 1:
        notes.append(f"time runs {stated.speedup:g} times as fast")
    if notes:
        yield "Assumed", "; ".join(notes)


def model_assumption(settings: Mapping[str, Any], names_replica: bool = True) -> Assumption:
    stated = Stated.of(settings)
    line = f"{stated.model} ({stated.dtype}, KV {stated.kv_dtype})"
    line += f" on {stated.gpu}, TP {stated.tp}" if names_replica else ""
    # A curve's --ttl is a list, and has a table of its own.
    given = {n: settings[n] for n in _ALSO_NAMED if not isinstance(settings.get(n, []), list)}
    shown = worth_naming(given, *RUN_OPTIONS)
    usual_share = engine_rules(given.get("engine", DEFAULT_ENGINE)).fixed_utilization
    if shown.get("gpu_memory_utilization") == usual_share:
        shown.pop("gpu_memory_utilization", None)
    changed = " ".join(
        flag(name if v else f"no_{name}") if isinstance(v, bool) else f"{flag(name)} {v}"
        for name, v in shown.items()
    )
    return "Model", f"{line}, {stated.cost} cost" + (changed and f"; with {changed}")


def money_sentence(best: Serving) -> str:
    if best.cost is None:
        return ""
    as_run, full = best.price_per_million_tokens_as_run, best.price_per_million_tokens
    return (
        f"With {best.layout}, the run costs {price(best.cost)}: {price(as_run)} a million tokens "
        f"as run{f', and {price(full)} at full load' if full else ''}."
    )


def nodes_assumption(layout: Serving, always: bool = True) -> list[Assumption]:
    """A line on the layout's nodes. Unless `always`, only if it has several."""
    if layout.nodes is None or (layout.nodes == 1 and not always):
        return []
    words = counted(layout.nodes, "node")
    if layout.idle_gpus or len(layout.pools) > 1:
        words += f" ({', '.join(f'{pool.role} {pool.nodes:g}' for pool in layout.pools)})"
    idle = f"{counted(layout.idle_gpus, 'GPU')} idle" if layout.idle_gpus else "no GPU idle"
    return [("Nodes", f"{layout.layout} takes {words}, with {idle}")]

"""Roofline sheets on the terminal."""

from collections.abc import Iterator
from fractions import Fraction
from math import ceil
from typing import Any

import polars as pl
from rich.console import RenderableType

from kvreplay.analysis.roofline.sheet import Sheet
from kvreplay.report.console import percent, table
from kvreplay.report.roofline_kernels import attention_report, gemm_report
from kvreplay.report.roofline_text import describe_roof, figure, format_flops
from kvreplay.units import format_bytes, format_seconds

_WORK = ("FLOPs", "bytes", "FLOP/B", "bound", "time")
_TOO_LARGE = "* Its KV does not fit the replica's pool."


def sheet_report(sheet: Sheet) -> Iterator[RenderableType]:
    if "gqa" in sheet.tables:
        yield from attention_report(sheet)
    elif "gemm" in sheet.tables:
        yield from gemm_report(sheet)
    else:
        yield from (describe_replica(sheet), describe_roof(sheet.roof))
        parts = {"decode": _decode, "prefill": _prefill, "threshold": _threshold, "step": _step}
        for name, frame in sheet.tables.items():
            yield from ("", table_title(name, sheet.settings))
            yield from parts[name](frame)
        if sheet.roof.dtype != "bf16" and "step" not in sheet.tables:
            yield (
                f"Bounds are by the {sheet.roof.dtype} ridge. Attention runs at the BF16 peak, so "
                "at long contexts compute limits sooner: see `kvreplay roofline step`."
            )


def describe_replica(sheet: Sheet) -> str:
    settings = sheet.settings
    splits = [
        f"{name.upper()} {settings[name]}" for name in ("tp", "ep", "cp") if settings[name] > 1
    ]
    splits += ["data-parallel attention"] * settings["attention_dp"]
    how = f" ({', '.join(splits)})" if splits else ""
    return (
        f"{settings['model']} on {sheet.roof.gpus} × {sheet.roof.gpu}{how}: {settings['dtype']} "
        f"weights, {settings['kv_dtype']} KV, {settings['cost']} times"
    )


def table_title(name: str, settings: dict[str, Any]) -> str:
    drafted = settings["draft_tokens"]
    unit = f"a token, with {drafted} drafted a step" if drafted else "one step"
    if name == "decode":
        return f"Decode, {unit}"
    if name == "prefill":
        return "Prefill of one prompt, by the share of it that is cached"
    if name == "threshold":
        return "Where prefill turns memory-bound"
    sizes = f"{settings['cached']:,} tokens cached, batch {settings['batch']:,}"
    if settings["new"] == 1:
        return f"Decode by operator, {unit}: {sizes}"
    return f"Prefill by operator, one step: {settings['new']:,} tokens new, {sizes}"


def format_reuse(reuse: float) -> str:
    return f"{reuse * 100:.10g}%"


def threshold_reuse(cached: int, context: int) -> str:
    """With digits enough to tell one token, rounded up so that this very reuse is memory-bound."""
    digits = max(1, len(str(context)) - 2)
    return f"{ceil(Fraction(cached, context) * 10 ** (digits + 2)) / 10**digits:.{digits}f}%"


def _work_cells(row: dict[str, Any]) -> list[str]:
    return [
        format_flops(row["flops"]) if row["flops"] else "",
        format_bytes(row["bytes"]) if row["bytes"] else "",
        figure(row["intensity"]) if row["intensity"] else "",
        row["bound"],
        format_seconds(row["seconds"]),
    ]


def _context(row: dict[str, Any]) -> str:
    return f"{'' if row['fits'] else '* '}{row['context']:,}"


def _decode(frame: pl.DataFrame) -> Iterator[RenderableType]:
    rows = (
        (_context(row), f"{row['batch']:,}", *_work_cells(row), figure(row["tokens_per_s"]))
        for row in frame.to_dicts()
    )
    yield table(("context", "batch", *_WORK, "tokens/s"), rows, labels=0)
    if not frame["fits"].all():
        yield _TOO_LARGE


def _prefill(frame: pl.DataFrame) -> Iterator[RenderableType]:
    rows = (
        (
            _context(row),
            format_reuse(row["reuse"]),
            f"{row['new_tokens']:,}",
            *_work_cells(row),
            f"{figure(row['intensity_over_decode'])}×",
        )
        for row in frame.to_dicts()
    )
    yield table(("context", "reuse", "new", *_WORK, "vs decode"), rows, labels=0)
    yield "vs decode: FLOP/B over that of one sequence's decode at the same context."
    if not frame["fits"].all():
        yield _TOO_LARGE


def _threshold(frame: pl.DataFrame) -> Iterator[RenderableType]:
    rows = []
    for context, below, cached, _ in frame.iter_rows():
        if cached is None:
            cells = ["never"] * 3
        elif cached == 0:
            cells = ["always"] * 3
        else:
            cells = [f"{below:,}", f"{cached:,}", threshold_reuse(cached, context)]
        rows.append([f"{context:,}", *cells])
    yield table(("context", "new tokens below", "cached from", "reuse from"), rows, labels=0)


def _step(frame: pl.DataFrame) -> Iterator[RenderableType]:
    rows = ((r["operator"], *_work_cells(r), percent(r["time_share"])) for r in frame.to_dicts())
    yield table(("operator", *_WORK, "share"), rows)
    yield "An operator's bound is that of its busiest GPU, at the peak for the operator's own type."

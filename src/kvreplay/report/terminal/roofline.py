"""Roofline sheets on the terminal."""

from collections.abc import Iterator
from typing import Any

import polars as pl

from kvreplay.report.roofline_captions import (
    NOT_AVAILABLE,
    describe_replica,
    describe_roof,
    gemm_title,
    gqa_title,
    panel_title,
    shape_title,
    sweep_title,
    table_title,
    threshold_reuse,
)
from kvreplay.report.tables import table
from kvreplay.report.terminal.console import Part
from kvreplay.roofline.sheet import Sheet
from kvreplay.words.formatting import (
    amount,
    format_bytes,
    format_flops,
    format_seconds,
    given_share,
    share,
)

_WORK = ("FLOPs", "bytes", "FLOP/B", "bound", "time")
_TOO_LARGE = "* Its KV does not fit the replica's pool."


def sheet_report(sheet: Sheet) -> Iterator[Part]:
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


def _work_cells(row: dict[str, Any]) -> list[str]:
    return [
        format_flops(row["flops"]) if row["flops"] else "",
        format_bytes(row["bytes"]) if row["bytes"] else "",
        amount(row["intensity"]) if row["intensity"] else "",
        row["bound"],
        format_seconds(row["seconds"]),
    ]


def _context(row: dict[str, Any]) -> str:
    return f"{'' if row['fits'] else '* '}{row['context']:,}"


def _decode(frame: pl.DataFrame) -> Iterator[Part]:
    rows = (
        (_context(row), f"{row['batch']:,}", *_work_cells(row), amount(row["tokens_per_s"]))
        for row in frame.to_dicts()
    )
    yield table(("context", "batch", *_WORK, "tokens/s"), rows, labels=0)
    if not frame["fits"].all():
        yield _TOO_LARGE


def _prefill(frame: pl.DataFrame) -> Iterator[Part]:
    rows = (
        (
            _context(row),
            given_share(row["reuse"]),
            f"{row['new_tokens']:,}",
            *_work_cells(row),
            f"{amount(row['intensity_over_decode'])}×",
        )
        for row in frame.to_dicts()
    )
    yield table(("context", "reuse", "new", *_WORK, "vs decode"), rows, labels=0)
    yield "vs decode: FLOP/B over that of one sequence's decode at the same context."
    if not frame["fits"].all():
        yield _TOO_LARGE


def _threshold(frame: pl.DataFrame) -> Iterator[Part]:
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


def _step(frame: pl.DataFrame) -> Iterator[Part]:
    rows = ((r["operator"], *_work_cells(r), share(r["time_share"])) for r in frame.to_dicts())
    yield table(("operator", *_WORK, "share"), rows)
    yield "An operator's bound is that of its busiest GPU, at the peak for the operator's own type."


def attention_report(sheet: Sheet) -> Iterator[Part]:
    yield from (describe_roof(sheet.roof), "", sweep_title(sheet.settings))
    yield table(
        ("batch", "FLOPs", "bytes", "FLOP/B", "bound", "roof time", "time", "TFLOP/s", "linearity"),
        (
            (
                f"{row['batch']:,}",
                format_flops(row["flops"]),
                format_bytes(row["bytes"]),
                amount(row["intensity"]),
                row["bound"],
                format_seconds(row["roof_seconds"]),
                format_seconds(row["seconds"]),
                amount(row["tflops_per_s"]),
                f"{row['linearity']:.2f}",
            )
            for row in sheet.tables["sweep"].to_dicts()
        ),
        labels=0,
    )
    yield "Linearity is the time over batch × the time of one sequence: below 1, batching pays."
    yield from ("", gqa_title(sheet.settings))
    header = ("KV heads", "GEMMs", "copies", "copied", "reads", "read", "writes", "written")
    panels = sheet.tables["gqa"].partition_by("phase", "ranks")
    for panel in panels:
        yield from ("", panel_title(panel["phase"][0], panel["ranks"][0], sheet.settings["splits"]))
        yield table(
            (*header, "FLOP/B", "bound", "roof time"), map(_gqa_cells, panel.to_dicts()), labels=0
        )
    yield "Counts and bytes are totals over the ranks. A copy goes from one rank to another."


def _gqa_cells(row: dict[str, Any]) -> list[str]:
    cells = [f"{row['kv_heads']:,}", f"{row['gemms']:,}"]
    for count, size in (("copies", "copy"), ("reads", "read"), ("writes", "write")):
        cells += [f"{row[count]:,}", format_bytes(row[f"{size}_bytes"])]
    return [*cells, amount(row["intensity"]), row["bound"], format_seconds(row["roof_seconds"])]


def gemm_report(sheet: Sheet) -> Iterator[Part]:
    yield from (describe_roof(sheet.roof), gemm_title(sheet.settings))
    header = ("kernel", "M", "FLOPs", "bytes", "FLOP/B", "bound", "time", "TFLOP/s", "of roof")
    columns = len(header) - (sheet.settings["measured"] is None)
    for shape in sheet.tables["gemm"].partition_by("shape"):
        rows = [row for kernel in shape.partition_by("kernel") for row in kernel.to_dicts()]
        yield from ("", shape_title(rows[0]))
        yield table(header[:columns], (_gemm_cells(row)[:columns] for row in rows))


def _gemm_cells(row: dict[str, Any]) -> list[str]:
    cells = [row["kernel"], f"{row['m']:,}", format_flops(row["flops"])]
    if row["seconds"] is None:
        return [*cells, "", "", "", row["status"], NOT_AVAILABLE, NOT_AVAILABLE]
    speed = [format_seconds(row["seconds"]), amount(row["tflops_per_s"])]
    if row["status"] == "roof":
        return [*cells, format_bytes(row["bytes"]), amount(row["intensity"]), row["bound"], *speed]
    return [*cells, "", "", "", *speed, f"{row['roof_share']:.0%}"]

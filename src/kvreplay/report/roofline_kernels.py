"""The attention and GEMM sheets on the terminal."""

from collections.abc import Iterator
from typing import Any

from rich.console import RenderableType

from kvreplay.analysis.roofline.sheet import Sheet
from kvreplay.report.console import table
from kvreplay.report.roofline_text import NOT_AVAILABLE, describe_roof, figure, format_flops
from kvreplay.units import format_bytes, format_seconds


def sweep_title(settings: dict[str, Any]) -> str:
    return (
        f"Causal attention by batch: {settings['tokens']:,} tokens, {settings['heads']} heads of "
        f"{settings['head_dim']}, {format_seconds(settings['launch'])} a launch"
    )


def gqa_title(settings: dict[str, Any]) -> str:
    return (
        f"Grouped-query attention: one layer, one sequence of {settings['context']:,} tokens, "
        f"{settings['heads']} query heads of {settings['head_dim']}, {settings['kv_dtype']} KV"
    )


def panel_title(phase: str, ranks: int, splits: int) -> str:
    if phase == "prefill":
        return "Prefill, 1 rank" if ranks == 1 else f"Prefill, KV round a ring of {ranks} ranks"
    pieces = f", KV in {splits} splits" if splits > 1 else ""
    return f"Decode, 1 rank{pieces}" if ranks == 1 else f"Decode, {ranks} ranks{pieces} each"


def gemm_title(settings: dict[str, Any]) -> str:
    kind = "Gated GEMM, 4·M·N·K FLOPs" if settings["gated"] else "GEMM, 2·M·N·K FLOPs"
    return f"{kind}, {settings['dtype']} weights"


def attention_report(sheet: Sheet) -> Iterator[RenderableType]:
    yield from (describe_roof(sheet.roof), "", sweep_title(sheet.settings))
    yield table(
        ("batch", "FLOPs", "bytes", "FLOP/B", "bound", "roof time", "time", "TFLOP/s", "linearity"),
        (
            (
                f"{row['batch']:,}",
                format_flops(row["flops"]),
                format_bytes(row["bytes"]),
                figure(row["intensity"]),
                row["bound"],
                format_seconds(row["roof_seconds"]),
                format_seconds(row["seconds"]),
                figure(row["tflops_per_s"]),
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
    return [*cells, figure(row["intensity"]), row["bound"], format_seconds(row["roof_seconds"])]


def gemm_report(sheet: Sheet) -> Iterator[RenderableType]:
    yield from (describe_roof(sheet.roof), gemm_title(sheet.settings))
    header = ("kernel", "M", "FLOPs", "bytes", "FLOP/B", "bound", "time", "TFLOP/s", "of roof")
    columns = len(header) - (sheet.settings["measured"] is None)
    for shape in sheet.tables["gemm"].partition_by("shape"):
        rows = [row for kernel in shape.partition_by("kernel") for row in kernel.to_dicts()]
        yield from ("", shape_title(rows[0]))
        yield table(header[:columns], (_gemm_cells(row)[:columns] for row in rows))


def has_name(row: dict[str, Any]) -> bool:
    return not row["shape"].endswith(f"{row['n']}×{row['k']}")


def shape_title(row: dict[str, Any]) -> str:
    sizes = f"N = {row['n']:,}, K = {row['k']:,}"
    return f"{row['shape']}: {sizes}" if has_name(row) else sizes


def _gemm_cells(row: dict[str, Any]) -> list[str]:
    cells = [row["kernel"], f"{row['m']:,}", format_flops(row["flops"])]
    if row["seconds"] is None:
        return [*cells, "", "", "", row["status"], NOT_AVAILABLE, NOT_AVAILABLE]
    speed = [format_seconds(row["seconds"]), figure(row["tflops_per_s"])]
    if row["status"] == "roof":
        return [*cells, format_bytes(row["bytes"]), figure(row["intensity"]), row["bound"], *speed]
    return [*cells, "", "", "", *speed, f"{row['roof_share']:.0%}"]

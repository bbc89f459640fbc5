"""Titles and captions that the roofline's tables and plots share."""

from fractions import Fraction
from math import ceil
from typing import Any

from kvreplay.roofline.sheet import Roof, Sheet
from kvreplay.words.formatting import amount, format_bytes, format_flops, format_seconds

NOT_AVAILABLE = "N/A"


def describe_roof(roof: Roof) -> str:
    return (
        f"{roof.gpu}: {format_flops(roof.flops_per_s, 'FLOP/s')} in {roof.dtype}, "
        f"{format_bytes(roof.bytes_per_s)}/s, ridge {amount(roof.ridge)} FLOP/B"
    )


def rate_unit(roof: Roof) -> tuple[str, float]:
    return ("TFLOP/s", 1e12) if roof.flops_per_s >= 1e13 else ("GFLOP/s", 1e9)


def describe_replica(sheet: Sheet) -> str:
    settings = sheet.settings
    splits = [
        f"{name.upper()} {settings[name]}"
        for name in ("tp", "ep", "cp", "pp")
        if settings[name] > 1
    ]
    if settings["attention_dp"]:
        splits.append("data-parallel attention")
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


def threshold_reuse(cached: int, context: int) -> str:
    """With digits enough to tell one token, rounded up so that this very reuse is memory-bound."""
    digits = max(1, len(str(context)) - 2)
    return f"{ceil(Fraction(cached, context) * 10 ** (digits + 2)) / 10**digits:.{digits}f}%"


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


def has_name(row: dict[str, Any]) -> bool:
    return not row["shape"].endswith(f"{row['n']}×{row['k']}")


def shape_title(row: dict[str, Any]) -> str:
    sizes = f"N = {row['n']:,}, K = {row['k']:,}"
    return f"{row['shape']}: {sizes}" if has_name(row) else sizes

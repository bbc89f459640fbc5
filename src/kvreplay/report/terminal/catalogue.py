"""Models and GPUs as tables and as JSON."""

from collections.abc import Iterable
from typing import Any

import msgspec

from kvreplay.cost.catalogue.gpu import Gpu
from kvreplay.cost.catalogue.model import Model
from kvreplay.cost.dtypes import kv_bytes
from kvreplay.cost.weights import active_parameters, total_parameters
from kvreplay.formatting import UNKNOWN
from kvreplay.report.tables import Table, table


def model_summary(model: Model) -> dict[str, Any]:
    """KV bytes are for BF16."""
    layer_bytes = int(model.kv_values * kv_bytes("bf16"))
    return {
        "name": model.name,
        "parameters": total_parameters(model),
        "active_parameters": active_parameters(model),
        "kv_bytes_per_token": model.full_layers * layer_bytes,
        "window_kv_bytes_per_token": model.window_layers * layer_bytes,
        "indexer_bytes_per_token": model.indexer_bytes_per_token,
        "state_bytes_per_sequence": model.recurrent.state_bytes if model.recurrent else 0,
        "model": msgspec.to_builtins(model),
    }


def models_table(models: Iterable[Model]) -> Table:
    header = ("model", "attention", "weights", "params, B", "active", "layers", "KV B/token")
    return table((*header, "context"), map(_model_row, models), labels=3)


def _model_row(model: Model) -> list[str]:
    summary = model_summary(model)
    expert_dtype = model.experts.dtype if model.experts else None
    return [
        model.name,
        _attention_kind(model),
        f"{model.dtype}+{expert_dtype}" if expert_dtype else model.dtype,
        f"{summary['parameters'] / 1e9:,.2f}",
        f"{summary['active_parameters'] / 1e9:,.2f}",
        str(model.layers),
        f"{summary['kv_bytes_per_token'] or summary['window_kv_bytes_per_token']:,}",
        f"{model.max_context_tokens:,}",
    ]


def _attention_kind(model: Model) -> str:
    kind = "MLA" if model.latent else "MHA" if model.kv_heads == model.heads else "GQA"
    if model.indexer:
        kind += "+sparse"
    if model.window:
        kind += "+chunked" if model.window.chunked else "+window"
    return kind + "+linear" if model.recurrent else kind


def gpu_summary(gpu: Gpu) -> dict[str, Any]:
    return {"name": gpu.name, "ridge": gpu.ridge(), "gpu": msgspec.to_builtins(gpu)}


def gpus_table(gpus: Iterable[Gpu]) -> Table:
    header = ("GPU", "family", "BF16 TFLOP/s", "FP8", "FP4", "GiB", "TB/s", "ridge", "link GB/s")
    return table((*header, "PCIe GB/s"), map(_gpu_row, gpus), labels=2)


def _gpu_row(gpu: Gpu) -> list[str]:
    peaks = (gpu.bf16_flops_per_s, gpu.fp8_flops_per_s, gpu.fp4_flops_per_s)
    return [
        gpu.name,
        gpu.family or UNKNOWN,
        *(f"{peak / 1e12:,.5g}" if peak else UNKNOWN for peak in peaks),
        f"{gpu.memory_bytes / 2**30:.1f}",
        f"{gpu.memory_bytes_per_s / 1e12:.4g}",
        f"{gpu.ridge():.0f}",
        f"{gpu.link_bytes_per_s / 1e9:.0f}",
        f"{gpu.pcie_bytes_per_s / 1e9:.0f}",
    ]

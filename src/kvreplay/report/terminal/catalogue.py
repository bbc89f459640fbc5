"""Models and GPUs as tables and as JSON."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import msgspec

from kvreplay.cost.catalogue.gpu import Gpu
from kvreplay.cost.catalogue.layers import (
    Attention,
    CompressedAttention,
    DeltaNet,
    Kda,
    LatentAttention,
    Mamba,
    Mamba2,
)
from kvreplay.cost.catalogue.model import Model
from kvreplay.cost.catalogue.model_file import file_of
from kvreplay.cost.kv import KvLayout, kv_streams
from kvreplay.cost.weights import active_parameters, total_parameters
from kvreplay.report.tables import Table, table
from kvreplay.words.formatting import UNKNOWN

_MIXER_NAMES = {
    LatentAttention: "MLA",
    CompressedAttention: "compressed",
    DeltaNet: "linear",
    Kda: "linear",
    Mamba: "Mamba",
    Mamba2: "Mamba",
}


def model_summary(model: Model) -> dict[str, Any]:
    """KV bytes are for BF16, and an indexer's are without their scales."""
    token_bytes = Counter[str]()
    for stream in kv_streams(model, KvLayout(scales_keys=False)):
        purpose = "indexer" if stream.kind == "indexer" else stream.kept
        token_bytes[purpose] += round(stream.token_bytes)
    return {
        "name": model.name,
        "parameters": total_parameters(model),
        "active_parameters": active_parameters(model),
        "kv_bytes_per_token": token_bytes["context"],
        "window_kv_bytes_per_token": token_bytes["window"],
        "indexer_bytes_per_token": token_bytes["indexer"],
        "state_bytes_per_sequence": model.state_bytes,
        "model": file_of(model),
    }


def models_table(models: Iterable[Model]) -> Table:
    header = ("model", "attention", "weights", "params, B", "active", "layers", "KV B/token")
    return table((*header, "context"), map(_model_row, models), labels=3)


def _model_row(model: Model) -> list[str]:
    summary = model_summary(model)
    return [
        model.name,
        _attention_kind(model),
        "+".join(dict.fromkeys([model.main_attention.dtype, model.dtype])),
        f"{summary['parameters'] / 1e9:,.2f}",
        f"{summary['active_parameters'] / 1e9:,.2f}",
        str(model.layers),
        f"{summary['kv_bytes_per_token'] or summary['window_kv_bytes_per_token']:,}",
        f"{model.max_context_tokens:,}",
    ]


def _attention_kind(model: Model) -> str:
    words = [
        ("MHA" if kind.kv_heads == kind.heads else "GQA")
        if isinstance(kind, Attention)
        else _MIXER_NAMES[type(kind)]
        for kind in model.attention
    ]
    if any(kind.indexer for kind in model.attention):
        words.append("sparse")
    window_tokens, chunked = model.window
    if window_tokens:
        words.append("chunked" if chunked else "window")
    words += [_MIXER_NAMES[type(kind)] for kind in model.recurrent]
    return "+".join(dict.fromkeys(words))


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

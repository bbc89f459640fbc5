"""A probe's names, roof and rows, for the terminal, CSV and plots."""

import polars as pl

from kvreplay.probe.result import Kind, Probe
from kvreplay.roofline.sheet import Roof

OPERATION_NAMES: dict[Kind, str] = {
    "copy": "roof: copy",
    "read": "roof: read",
    "square_gemm": "roof: GEMM",
    "weights": "weights × tokens",
    "kv_read": "KV read",
    "add": "add",
    "attention": "attention",
    "prefill": "long prefill",
    "gated_gemm": "gated GEMM",
}
_SHAPE_FIELDS = ("m", "n", "k", "batch", "new", "context", "heads", "head_dim", "values")


def measured_roof(probe: Probe) -> Roof:
    return Roof(probe.device_name, probe.dtype, probe.flops_per_s, probe.memory_bytes_per_s)


def probe_frame(probe: Probe) -> pl.DataFrame:
    """A row an operation, with its shape spread over columns."""
    rows = [
        {"kind": row["kind"]} | dict.fromkeys(_SHAPE_FIELDS) | row.pop("shape") | row
        for row in probe.to_dict()["operations"]
    ]
    return pl.DataFrame(rows, infer_schema_length=None)

"""What a probe measured. These structs are also the format of `kvreplay probe --json`."""

import json
import os
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

import msgspec
from msgspec import Meta

from kvreplay.cost.catalogue.gpu import Gpu
from kvreplay.files.outputs import write_output

PROBE_FILE_VERSION = 1
Kind: TypeAlias = Literal[
    "copy", "read", "square_gemm", "weights", "kv_read", "add", "attention", "prefill", "gated_gemm"
]
_Positive = Annotated[float, Meta(gt=0)]


class Timing(msgspec.Struct, frozen=True, kw_only=True):
    """One operation. It has a time, and what follows from one, only if its `status` is ok."""

    kind: Kind
    shape: dict[str, int]
    dtype: str
    flops: int
    bytes: Annotated[int, Meta(description="Each input and the output, once.")]
    status: Literal["ok", "failed", "skipped"]
    reason: str | None = None
    seconds: Annotated[_Positive | None, Meta(description="The median of the repeats.")] = None
    repeats: int = 0
    spread: Annotated[float | None, Meta(description="Interquartile range over median.")] = None
    max_error: Annotated[
        float | None, Meta(description="Against float64, over the largest true value.")
    ] = None
    checked: Annotated[float, Meta(description="The share of the result compared.")] = 0.0
    bound: Literal["compute", "memory"] | None = None
    roof_share: Annotated[float | None, Meta(description="The roofs' time over this.")] = None
    linearity: Annotated[
        float | None, Meta(description="Time a sequence, over that of the smallest batch.")
    ] = None


class Probe(msgspec.Struct, frozen=True, kw_only=True):
    format: Literal["kvreplay-probe"] = "kvreplay-probe"
    version: Annotated[int, Meta(ge=1, le=PROBE_FILE_VERSION)] = PROBE_FILE_VERSION
    kvreplay_version: str
    device: str
    device_name: str
    backend: str
    dtype: str
    flops_per_s: _Positive
    memory_bytes_per_s: _Positive
    ridge: _Positive
    elapsed_s: float
    gpu: Gpu
    operations: tuple[Timing, ...]
    warnings: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        fields: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(self))
        return fields

    def save_gpu(self, path: str | os.PathLike[str], force: bool = False) -> None:
        """Write a file that `--gpu` accepts: JSON if it is so named, else TOML.

        People edit such a file, so it has no mark that would let it be replaced unasked.
        """
        fields = {key: value for key, value in self.to_dict()["gpu"].items() if value is not None}
        if Path(path).suffix.lower() == ".json":
            write_output(path, json.dumps(fields, indent=2) + "\n", b"", force)
        else:
            lines = [f"{key} = {json.dumps(v, ensure_ascii=False)}\n" for key, v in fields.items()]
            write_output(path, "".join(lines), b"", force)

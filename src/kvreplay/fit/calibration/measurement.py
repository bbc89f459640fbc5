"""One benchmark point: a deployment, a load, and the latencies that were seen."""

import re
from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec import Meta

from kvreplay.engines.rules import ENGINES
from kvreplay.words.notices import Notice

_Count = Annotated[int, Meta(ge=1, le=2**30)]
_CountOrZero = Annotated[int, Meta(ge=0, le=2**30)]
_Length = Annotated[float, Meta(ge=1, le=2**30)]
_Figure = Annotated[float, Meta(ge=0, le=1e12)]

METRICS = (
    "ttft_mean_ms",
    "ttft_p50_ms",
    "ttft_p90_ms",
    "ttft_p99_ms",
    "tpot_mean_ms",
    "tpot_p50_ms",
    "tpot_p99_ms",
    "e2e_mean_ms",
    "out_tok_s_per_gpu",
)
POOL_LIMITS = ("max_batch_tokens", "max_seqs", "kv_capacity_tokens")  # each pool may have its own


class Measurement(msgspec.Struct, frozen=True, kw_only=True):
    id: str = ""
    source: str = ""
    model: str
    gpu: str
    engine: str = "vllm"
    engine_version: str = ""
    weight_dtype: str | None = None
    kv_dtype: str | None = None
    mode: str = "colocated"  # or disagg; then these four and `gpu` describe the decode pool
    replicas: _Count = 1
    tp: _Count = 1
    ep: _Count = 1
    attn_dp: bool = False
    prefill_workers: _CountOrZero = 0
    prefill_gpu: str | None = None
    prefill_tp: _Count | None = None
    prefill_ep: _Count = 1
    prefill_attn_dp: bool = False
    cp: _Count = 1
    max_batch_tokens: _Count | None = None
    max_seqs: _Count | None = None
    gpu_memory_utilization: Annotated[float, Meta(gt=0, le=1)] | None = None
    kv_capacity_tokens: _Count | None = None
    # Under PD, the step limits and the KV pool above are those of a pool with none of its own.
    prefill_max_batch_tokens: _Count | None = None
    prefill_max_seqs: _Count | None = None
    prefill_kv_capacity_tokens: _Count | None = None
    decode_max_batch_tokens: _Count | None = None
    decode_max_seqs: _Count | None = None
    decode_kv_capacity_tokens: _Count | None = None
    recv_interval: _Count | None = None
    graph_tokens: _CountOrZero | None = None
    moe_kernel: Literal["default", "marlin"] | None = None
    spec_decode: str = "none"
    draft_tokens: Annotated[int, Meta(ge=0, le=64)] = 0
    acceptance_rate: Annotated[float, Meta(ge=0, le=1)] | None = None
    prefix_cache: str = "unknown"
    router: str | None = None
    load: str = "closed_loop"  # or burst, static_batch, poisson
    concurrency: _Count | None = None
    rate_rps: Annotated[float, Meta(ge=1e-6, le=1e9)] | None = None
    num_requests: _Count | None = None
    isl: _Length
    osl: _Length
    len_range_ratio: Annotated[float, Meta(ge=0, le=1)] = 1.0
    shared_prefix_len: _CountOrZero = 0
    prefix_groups: _Count = 1
    prompts_per_group: _Count | None = None
    ttft_mean_ms: _Figure | None = None
    ttft_p50_ms: _Figure | None = None
    ttft_p90_ms: _Figure | None = None
    ttft_p99_ms: _Figure | None = None
    tpot_mean_ms: _Figure | None = None
    tpot_p50_ms: _Figure | None = None
    tpot_p99_ms: _Figure | None = None
    e2e_mean_ms: _Figure | None = None
    out_tok_s_per_gpu: _Figure | None = None

    @property
    def figures(self) -> dict[str, float]:
        """The metrics that were measured. Benchmarks write 0 for what they could not measure."""
        return {metric: value for metric in METRICS if (value := getattr(self, metric))}

    @property
    def deployment(self) -> tuple[object, ...]:
        """A key that is equal for rows that differ only in their load."""
        fields = self.__struct_fields__
        described = fields[fields.index("source") : fields.index("load")]
        return tuple(getattr(self, field) for field in described)

    @property
    def known_engine(self) -> str | None:
        """The `--engine` that its column names, however spelt and whatever version follows."""
        letters = re.sub("[^a-z]", "", self.engine.lower()).replace("tensorrt", "trt")
        return next((name for name in ENGINES if letters.startswith(name)), None)

    @property
    def layout(self) -> str:
        return "pd" if self.mode in ("disagg", "pd") else self.mode

    def group(self, column: str) -> str:
        """The row's value in a column. With two kinds of GPU, `gpu` names both, prefill's first."""
        if column == "gpu" and self.prefill_gpu and self.prefill_gpu.lower() != self.gpu.lower():
            return f"{self.prefill_gpu} + {self.gpu}"
        return str(getattr(self, column))


class Measurements(NamedTuple):
    rows: list[Measurement]
    warnings: list[Notice]

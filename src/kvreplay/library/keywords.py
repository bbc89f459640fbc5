"""The keywords of the library's functions, so that editors complete them and mypy checks them.

`make schemas` writes this file from the options. None always means the default. A base class is
named for the initials of those that share its keywords.
"""

import os
from collections.abc import Mapping, Sequence
from typing import TypeAlias, TypedDict, TypeVar

from kvreplay.plugins.interfaces import CostModel, EvictionPolicy, QueueOrder, Router
from kvreplay.plugins.scheduling import Scheduler

T = TypeVar("T")
Many: TypeAlias = T | Sequence[T]
PathLike: TypeAlias = str | os.PathLike[str]
PolicyChoice: TypeAlias = str | EvictionPolicy | type[EvictionPolicy]
Cache: TypeAlias = PolicyChoice | tuple[PolicyChoice, str]  # the second is a size
RouterChoice: TypeAlias = str | Router | type[Router]


class _TRCPF(TypedDict, total=False):
    format: str | None
    block_size: int | None
    time_unit: str | None
    column: Many[str] | Mapping[str, str] | None
    prompts: str | None
    tokenizer: PathLike | None
    shared_ids: bool | None
    merge: str | None
    copies: str | None
    only_prefill: bool | None
    skip_bad: bool | None
    rate: float | None
    spread_ties: bool | None
    seed: int | None
    keep: Many[str] | None
    where: Many[str] | Mapping[str, str] | None


class _RCPF(TypedDict, total=False):
    cache: Many[Cache] | None
    serve_as: Many[str] | Mapping[str, str] | None
    partial_blocks: bool | None
    hit_rule: str | None
    reuse_replies: bool | None
    warmup: float | None
    speedup: float | None
    growth: float | None
    resample: bool | None
    duration: str | float | None
    max_think: str | float | None


class _RPF(TypedDict, total=False):
    ttl: str | float | None
    gpus: int | None
    layout: Many[str] | None
    scheduler: str | Scheduler | type[Scheduler] | None
    scheduler_recv_interval: int | None
    queue: str | QueueOrder | type[QueueOrder] | None
    tier: Many[str] | None
    link: str | None
    overlap_transfer: bool | None
    conditional_tokens: int | None
    slo_ttft: str | float | None
    slo_tpot: str | float | None
    attainment: float | None
    window: str | float | None
    price: Many[str] | Mapping[str, float] | None
    follow_turns: bool | None
    class_by: str | None
    class_: Many[str] | None
    shared: object
    router_delay: str | float | None
    prefill_pp: int | None
    prefill_attention_dp: bool | None
    prefill_kv_pool: str | None
    prefill_max_batch_tokens: int | None
    prefill_max_seqs: int | None
    prefill_max_num_batched_tokens: int | None
    prefill_max_num_seqs: int | None
    decode_pp: int | None
    decode_attention_dp: bool | None
    decode_kv_pool: str | None
    decode_max_batch_tokens: int | None
    decode_max_seqs: int | None
    decode_max_num_batched_tokens: int | None
    decode_max_num_seqs: int | None


class _RCP(TypedDict, total=False):
    sessions: int | None


class _RCPFS(TypedDict, total=False):
    model: PathLike | None
    engine: str | None
    cp: int | None
    pp: int | None
    attention_dp: bool | None
    redundant_experts: int | None
    no_ep_overlap: bool | None
    gpu_link: str | None
    gpu_memory_utilization: float | None
    kv_pool: str | None
    dtype: str | None
    cost: PathLike | CostModel | type[CostModel] | None
    max_batch_tokens: int | None
    max_seqs: int | None
    max_model_len: int | None
    max_num_batched_tokens: int | None
    max_num_seqs: int | None
    draft_tokens: int | None
    acceptance_rate: float | None


class _RCS(TypedDict, total=False):
    gpu: PathLike | None
    tp: int | None
    ep: int | None
    kv_dtype: str | None
    tensor_parallel_size: int | None


class _RP(TypedDict, total=False):
    concurrency: int | None


class _CP(TypedDict, total=False):
    api_price: str | None


class _PF(TypedDict, total=False):
    gpu: Many[PathLike] | None
    tp: Many[int] | None
    ep: Many[int] | None
    kv_dtype: Many[str] | None
    router: Many[RouterChoice] | None
    prefill_gpu: Many[PathLike] | None
    prefill_tp: Many[int] | None
    prefill_ep: Many[int] | None
    decode_gpu: Many[PathLike] | None
    decode_tp: Many[int] | None
    decode_ep: Many[int] | None
    tensor_parallel_size: Many[int] | None


class _PFS(TypedDict, total=False):
    workers: int | None
    dask: str | None


class TraceKeywords(_TRCPF, total=False):
    pass


class RunKeywords(_TRCPF, _RCPF, _RPF, _RCP, _RCPFS, _RCS, _RP, total=False):
    router: RouterChoice | None
    fail: Many[str] | None
    autoscale: str | None
    prefill_gpu: PathLike | None
    prefill_tp: int | None
    prefill_ep: int | None
    decode_gpu: PathLike | None
    decode_tp: int | None
    decode_ep: int | None


class CurveKeywords(_TRCPF, _RCPF, _RCP, _RCPFS, _RCS, _CP, total=False):
    target: Many[float] | None
    size: Many[str] | None
    ttl: Many[str | float] | None


class PlanKeywords(_TRCPF, _RCPF, _RPF, _RCP, _RCPFS, _RP, _CP, _PF, _PFS, total=False):
    seeds: int | None
    spare: int | None
    headroom: float | None
    exhaustive: bool | None
    emit: str | None
    checkpoint: str | None
    whole_nodes: bool | None


class FrontierKeywords(_TRCPF, _RCPF, _RPF, _RCPFS, _PF, _PFS, total=False):
    concurrency: Many[int] | None
    sessions: Many[int] | None


class SweepKeywords(_PFS, total=False):
    pass


class StepKeywords(_RCPFS, _RCS, total=False):
    pass

"""One replica: a model on some GPUs, with every default resolved."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from msgspec import structs

from kvreplay.config.units import Size, parse_bandwidth, parse_size
from kvreplay.cost.calibration import shipped
from kvreplay.cost.catalogue.gpu import FAMILIES, Gpu
from kvreplay.cost.catalogue.layers import AnyAttention, LatentAttention
from kvreplay.cost.catalogue.lookup import load_gpu, load_model
from kvreplay.cost.catalogue.model import Model
from kvreplay.cost.dtypes import Dtype, parse_dtype
from kvreplay.cost.kv import KvLayout
from kvreplay.cost.memory import GpuMemory, StepSize, gpu_memory
from kvreplay.cost.options import COST_KINDS, HardwareOptions, for_ranks
from kvreplay.cost.sharding import Sharding
from kvreplay.cost.timing import PCIE_COLLECTIVE_BYTES_PER_S
from kvreplay.engines.rules import EngineRules, engine_rules
from kvreplay.errors import DeploymentError
from kvreplay.words.formatting import flag, format_bytes
from kvreplay.words.notices import Notice, notice

_LARGEST_DEFAULT_TP = 128
# On these, vLLM 0.35.0 and SGLang 1.0.1 default to sparse MLA kernels that read plain FP8.
_PLAIN_LATENT_FAMILIES = ("blackwell", "cdna")


@dataclass(frozen=True)
class Deployment:
    options: HardwareOptions  # its step limits are the whole replica's, under our names
    gpu: Gpu
    sharding: Sharding
    checkpoint_dtype: Dtype  # before --dtype
    checkpoint_context_tokens: int  # before --max-model-len
    kv_pool: Size | None
    gpu_link_bytes_per_s: float | None
    pool: str = field(default="", compare=False)  # the PD pool whose flags its errors name

    @property
    def model(self) -> Model:
        return self.sharding.model

    @property
    def engine(self) -> EngineRules:
        return engine_rules(self.options.engine)

    @property
    def tp(self) -> int:
        return self.sharding.tp

    @property
    def gpus(self) -> int:
        return self.sharding.gpus

    @property
    def nodes(self) -> int:
        """The hosts that one replica is on."""
        return -(-self.gpus // self.gpu.gpus_per_host)

    @property
    def dtype(self) -> Dtype:
        """The number type of most of the weights."""
        return self.model.dtype

    @property
    def ridge(self) -> float:
        return self.gpu.ridge(self.dtype)

    @property
    def max_batch_tokens(self) -> int:
        return self.options.max_batch_tokens or self._default_limits()[0]

    @property
    def max_seqs(self) -> int:
        return self.options.max_seqs or self._default_limits()[1]

    @property
    def rank_batch_tokens(self) -> int:
        """Each attention rank has an equal part of the replica's limits."""
        return max(1, self.max_batch_tokens // self.sharding.attention_ranks)

    @property
    def rank_seqs(self) -> int:
        return max(1, self.max_seqs // self.sharding.attention_ranks)

    @property
    def kv_bytes_per_token(self) -> float:
        """One copy of what a cached token takes in the pool."""
        return self.sharding.kv_bytes_per_token

    @property
    def state_tokens(self) -> int:
        """The recurrent state of a running sequence, in pool tokens. `window_tokens` is apart."""
        rank_state_bytes = self.model.state_bytes / self.sharding.attention_tp
        return math.ceil(rank_state_bytes / self.sharding.rank_token_bytes)

    @property
    def window(self) -> int:
        """The length at which a sequence holds all of `window_tokens`; 0 if there are none."""
        return self.model.window[0] if self.window_share else 0

    @property
    def window_share(self) -> float:
        """A token of the window layers' KV, in pool tokens."""
        return self.sharding.rank_window_token_bytes / self.sharding.rank_token_bytes

    @property
    def window_tokens(self) -> int:
        """The window layers' KV of a sequence that fills the window, in pool tokens."""
        return math.ceil(round(self.window * self.window_share, 6))

    @property
    def is_hybrid(self) -> bool:
        """Whether it has window or recurrent layers beside ones that keep the whole context."""
        return self.sharding.context_layers > 0 and bool(self.window or self.model.recurrent)

    @property
    def full_attention_share(self) -> float:
        """Full attention's share of the KV bytes, where other layers have a pool of their own."""
        rules = self.engine.cache
        if self.is_hybrid and self.model.recurrent:
            return 1 / (1 + rules.state_pool_ratio)
        return 1 / (1 + rules.window_pool_ratio * self.window_share)

    @cached_property
    def memory(self) -> GpuMemory:
        """How the engine's rule divides a GPU's HBM, whatever `--kv-pool` says."""
        utilization = self.options.gpu_memory_utilization
        return gpu_memory(self.engine.memory, self.gpu, self.sharding, self.step, utilization)

    @property
    def step(self) -> StepSize:
        return StepSize(self.max_batch_tokens, self.max_seqs, self.options.max_seqs is not None)

    @property
    def free_bytes(self) -> float:
        """The HBM that is left for KV, counting one copy of it. Negative: the rest overflows."""
        return self.memory.pool_bytes * self.sharding.pool_gpus / self.sharding.kv_copies

    @property
    def pool_is_in_doubt(self) -> bool:
        """Whether the pool is so small that the estimate of what is set aside decides it."""
        return self.kv_pool is None and self.free_bytes > 0 and self.memory.is_tight

    def pool_blocks(self, block_size: int) -> int:
        """The replica's KV pool."""
        size = self.kv_pool
        # An engine that reports a pool has loaded the weights, whatever share of HBM we assume.
        weights_exceed_hbm = self.sharding.rank_weight_bytes >= self.gpu.memory_bytes
        if self.free_bytes <= 0 and (size is None or weights_exceed_hbm):
            raise DeploymentError(self._why_weights_overflow())
        if size is None:
            blocks = int(self.free_bytes // (block_size * self.kv_bytes_per_token))
            room = f"the {format_bytes(self.free_bytes)} free"
        else:
            blocks = size.blocks(block_size, self.kv_bytes_per_token)
            if size.unit == "tokens" and self.full_attention_share < 1:
                blocks = math.ceil(blocks / self.full_attention_share)  # SGLang logs that share
            room = f"{flag('kv_pool', self.pool)} {self.options.kv_pool}"
            if blocks * block_size * self.kv_bytes_per_token > self._most_pool_bytes:
                raise DeploymentError(self._why_pool_overflows(room, blocks * block_size))
        if blocks < 1:
            remedy = "it" if size else f"{flag('tp', self.pool)} or --gpu-memory-utilization"
            raise DeploymentError(
                f"{room} cannot hold one block of {block_size} tokens of {self.model.name} "
                f"({format_bytes(block_size * self.kv_bytes_per_token)}). Raise {remedy}."
            )
        return blocks

    def notices(self) -> Iterator[Notice]:
        gpu = self.gpu
        if not self.sharding.context_layers:
            yield notice("no_full_attention", model=self.model.name)
        if self.dtype in ("fp8", "nvfp4", "mxfp4") and gpu.compute_dtype(self.dtype) == "bf16":
            yield notice("weights_unpacked", gpu=gpu.name, dtype=self.dtype)
        if self.pool_is_in_doubt:
            pool = self.memory.pool_bytes
            yield notice("kv_pool_in_doubt", tp=self.tp, pool=pool, times=self._times_the_ranks)
        if self.gpus > 1 and gpu.links_are_pcie and self.gpu_link_bytes_per_s is None:
            yield notice("links_are_pcie", gpus=self.gpus, most=PCIE_COLLECTIVE_BYTES_PER_S)
        if self.options.cost.lower() == "calibrated":
            yield from _calibration_notices(gpu)

    def settings(self) -> dict[str, Any]:
        """Every option, resolved so that passing them again gives the same deployment."""
        options = self.options
        return options.to_dict() | {
            "model": self.model.name if _is_name(options.model) else options.model,
            "gpu": self.gpu.name if _is_name(options.gpu) else options.gpu,
            "tp": self.tp,
            "gpu_memory_utilization": self.memory.utilization or None,
            "dtype": self.dtype,
            "kv_dtype": self.sharding.kv_dtype,
            "cost": options.cost.lower() if options.cost.lower() in COST_KINDS else options.cost,
            "max_batch_tokens": self.max_batch_tokens,
            "max_seqs": self.max_seqs,
        }

    @property
    def _times_the_ranks(self) -> str:
        ranks = self.sharding.attention_ranks
        return f"{ranks} times " if ranks > 1 else ""

    @property
    def _most_pool_bytes(self) -> float:
        """All the HBM beside the weights, for one copy of the KV. No engine can log more."""
        rank_bytes = self.gpu.memory_bytes - self.sharding.rank_weight_bytes
        return rank_bytes * self.sharding.pool_gpus / self.sharding.kv_copies

    def _why_pool_overflows(self, given: str, tokens: int) -> str:
        tp, token_bytes = flag("tp", self.pool), self.kv_bytes_per_token
        in_bytes = self.kv_pool is not None and self.kv_pool.unit == "bytes"
        size = "" if in_bytes else f" ({format_bytes(tokens * token_bytes)})"
        return (
            f"{given}{size} is more than the HBM can hold: at {tp} {self.tp} on {self.gpu.name}, "
            f"the weights of {self.model.name} leave a replica at most "
            f"{format_bytes(self._most_pool_bytes)} for {self.sharding.kv_dtype} KV. Give one "
            f"replica's pool, with its {tp} and --kv-dtype; host memory is a --tier."
        )

    def _default_limits(self) -> tuple[int, int]:
        gpu = self.gpu
        ranks, most = self.sharding.attention_ranks, self.engine.low_latency_tokens
        tokens, seqs = self.engine.step_limits(gpu.name, gpu.memory_bytes, ranks)
        if most and self.sharding.is_wide and self.pool != "prefill":
            tokens = most * ranks
            seqs = min(seqs, self.options.max_batch_tokens or tokens)
        return tokens, seqs

    def _why_weights_overflow(self) -> str:
        weight_bytes, room_bytes = self.sharding.rank_weight_bytes, max(0, self.memory.room_bytes)
        tp, tokens, seqs, kv_pool = (
            flag(name, self.pool) for name in ("tp", "max_batch_tokens", "max_seqs", "kv_pool")
        )
        enough = next((d.tp for d in _each_tp(self) if d.free_bytes > 0), None)
        advice = f"{tp} {enough} would hold them" if enough else f"No {tp} holds them"
        narrower = {"bf16": "fp8", "fp16": "fp8", "fp8": "fp4"}.get(self.dtype)
        if narrower:
            smaller = replace(self.sharding, model=_in_dtype(self.model, narrower))
            if replace(self, sharding=smaller).free_bytes > 0:
                advice += f"; --dtype {narrower} would fit as it is"
        if weight_bytes < self.gpu.memory_bytes:
            advice += (
                f". A higher --gpu-memory-utilization, or a lower {tokens} or {seqs}, may leave "
                f"room; if the engine does start, give {self._times_the_ranks}the pool that it "
                f"logs as {kv_pool}"
            )
        return (
            f"the {self.dtype} weights of {self.model.name} take "
            f"{format_bytes(weight_bytes)} a GPU at {tp} {self.tp}, and {self.options.engine} has "
            f"about {format_bytes(room_bytes)} for weights and KV on {self.gpu.name}. {advice}."
        )


def deploy(options: HardwareOptions, max_gpus: int | None = None) -> Deployment:
    """Resolve the options. The default TP exceeds `max_gpus` only if the weights need it to."""
    return deploy_on(load_model(options.model), load_gpu(options.gpu), options, max_gpus)


def deploy_on(
    model: Model, gpu: Gpu, options: HardwareOptions, max_gpus: int | None = None, pool: str = ""
) -> Deployment:
    """As `deploy`, with a model and a GPU already in hand."""
    context_tokens = model.max_context_tokens
    if options.max_model_len:
        model = structs.replace(model, max_context_tokens=options.max_model_len)
    scales_latents = gpu.family not in _PLAIN_LATENT_FAMILIES
    sharding = Sharding(
        model=_in_dtype(model, options.dtype),
        tp=options.tp or options.ep,
        ep=options.ep,
        cp=options.cp,
        attention_dp=options.attention_dp,
        kv=KvLayout(_kv_dtype(model, gpu, options), scales_latents=scales_latents),
        redundant_experts=options.redundant_experts,
        drafts=options.draft_tokens > 0,
        pp=options.pp,
    )
    if fault := sharding.fault(pool):
        raise DeploymentError(fault)
    size, link = options.kv_pool, options.gpu_link
    least = Deployment(
        options,
        gpu,
        sharding,
        model.dtype,
        context_tokens,
        None if size is None else parse_size(size, flag("kv_pool", pool)),
        None if link is None else parse_bandwidth(link, "--gpu-link"),
        pool,
    )
    if options.pp > 1 and (fault := _pipeline_fault(least)):
        raise DeploymentError(f"{flag('pp', pool)} {options.pp} is not simulated {fault}")
    least, *larger = (
        replace(each, options=for_ranks(options, each.sharding.attention_ranks))
        for each in ([least] if options.tp else _each_tp(least))
    )
    loadable = [d for d in (least, *larger) if larger and d.free_bytes > 0]
    within = [d for d in loadable if d.gpus <= (max_gpus or d.gpus)]
    roomy = [d for d in within if _holds_full_context(d)] or within
    sure = [d for d in roomy if not d.pool_is_in_doubt]
    return (sure or roomy or loadable or [least])[0]


def _pipeline_fault(deployment: Deployment) -> str:
    options = deployment.options
    faults = {
        f"with --engine {options.engine}, but only with vllm": options.engine != "vllm",
        "with data-parallel attention": options.attention_dp,
        "with --draft-tokens": options.draft_tokens > 0,
        f"for the window or recurrent layers of {deployment.model.name}": deployment.is_hybrid,
    }
    return next((words for words, holds in faults.items() if holds), "")


def _calibration_notices(gpu: Gpu) -> Iterator[Notice]:
    known = shipped()
    if gpu.name in known.kernels and not gpu.measured:
        if gpu.name not in known.validated_gpus:
            yield notice("gpu_has_kernels_only", gpu=gpu.name)
        return
    kin = [name for name, family in known.families.items() if family == gpu.family]
    source = f"its family's values (from {', '.join(kin)})" if kin else "the mean of all GPUs"
    if gpu.family and gpu.family not in FAMILIES:
        source += f", as its family {gpu.family!r} is none of {', '.join(FAMILIES)}"
    yield notice("gpu_not_timed", gpu=gpu.name, source=source)


def _each_tp(deployment: Deployment) -> list[Deployment]:
    """The same deployment at each legal TP that is its EP times a power of two."""
    ep = deployment.sharding.ep
    sizes = [ep << n for n in range(max(1, _LARGEST_DEFAULT_TP // ep).bit_length())]
    shardings = (replace(deployment.sharding, tp=tp) for tp in sizes)
    return [replace(deployment, sharding=s) for s in shardings if s.fault() is None]


def _holds_full_context(deployment: Deployment) -> bool:
    tokens: float = deployment.model.max_context_tokens
    if deployment.full_attention_share < 1:
        tokens /= deployment.full_attention_share
    else:  # a chunk in flight has its window layers' KV too
        tokens += deployment.state_tokens + deployment.window_tokens
        tokens += deployment.rank_batch_tokens * deployment.window_share
    reach = deployment.free_bytes / deployment.sharding.attention_ranks
    return tokens * deployment.kv_bytes_per_token <= reach


def _in_dtype(model: Model, asked: str | None) -> Model:
    """Asking for the type that most of its weights have changes nothing."""
    if asked is None or (asked.lower(), model.dtype) in (("fp4", "mxfp4"), ("int4", "int4g128")):
        return model
    if (dtype := parse_dtype(asked)) == model.dtype:
        return model
    # 4-bit MoE checkpoints leave the other weights wider.
    return model.with_dtype(dtype, routed_experts_only=bool(model.experts) and "4" in dtype)


def _kv_dtype(model: Model, gpu: Gpu, options: HardwareOptions) -> Dtype:
    if options.kv_dtype is not None:
        return parse_dtype(options.kv_dtype, "--kv-dtype")
    rules = engine_rules(options.engine)
    declared = (model.sglang_kv_dtype if rules.name == "sglang" else None) or model.kv_dtype
    if declared and declared in rules.declared_kv_dtypes:
        return declared
    # There, vLLM 0.36.0 and SGLang 1.0.1 keep GLM-5.3-Flash's kind of latents in FP8 unasked.
    may_narrow = gpu.family == "blackwell" and rules.name in ("vllm", "sglang")
    return "fp8" if may_narrow and any(map(_is_sparse_without_rope, model.attention)) else "bf16"


def _is_sparse_without_rope(kind: AnyAttention) -> bool:
    return isinstance(kind, LatentAttention) and kind.indexer is not None and not kind.rope_dim


def _is_name(given: str) -> bool:
    return "/" not in given and not os.path.exists(given)

"""One replica: a model on some GPUs, with every default resolved."""

import math
import os
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from kvreplay.config.units import parse_size
from kvreplay.cost.calibration import load_profile, shipped
from kvreplay.cost.catalogue.gpu import FAMILIES, Gpu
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
from kvreplay.words.formatting import format_bytes

_LARGEST_DEFAULT_TP = 128
# On these, vLLM 0.35.0 and SGLang 1.0.1 default to sparse MLA kernels that read plain FP8.
_PLAIN_LATENT_FAMILIES = ("blackwell", "cdna")


@dataclass(frozen=True)
class Deployment:
    options: HardwareOptions
    gpu: Gpu
    sharding: Sharding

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
    def dtype(self) -> Dtype:
        """Of most of the weights."""
        return self.model.dtype

    @property
    def ridge(self) -> float:
        return self.gpu.ridge(self.dtype)

    @property
    def max_batch_tokens(self) -> int:
        return self._replica_options.max_batch_tokens or self._default_limits()[0]

    @property
    def max_seqs(self) -> int:
        return self._replica_options.max_seqs or self._default_limits()[1]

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
        """Of the pool's bytes, in an engine that gives the other layers a pool of their own."""
        rules = self.engine.cache
        if self.is_hybrid and self.model.recurrent:
            return 1 / (1 + rules.state_pool_ratio)
        return 1 / (1 + rules.window_pool_ratio * self.window_share)

    @cached_property
    def memory(self) -> GpuMemory:
        """By the engine's rule, whatever `--kv-pool` says."""
        options = self._replica_options
        step = StepSize(self.max_batch_tokens, self.max_seqs, options.max_seqs is not None)
        utilization = options.gpu_memory_utilization
        return gpu_memory(self.engine.memory, self.gpu, self.sharding, step, utilization)

    @property
    def free_bytes(self) -> float:
        """The HBM that is left for KV, counting one copy of it. Negative: the rest overflows."""
        return self.memory.pool_bytes * self.gpus / self.sharding.kv_copies

    @property
    def pool_is_in_doubt(self) -> bool:
        """Whether the pool is so small that the estimate of what is set aside decides it."""
        return self.options.kv_pool is None and self.free_bytes > 0 and self.memory.is_tight

    def pool_blocks(self, block_size: int) -> int:
        """The replica's KV pool."""
        pool = self.options.kv_pool
        # An engine that reports a pool has loaded the weights, whatever share of HBM we assume.
        if self.free_bytes <= 0 and (
            pool is None or self.sharding.rank_weight_bytes >= self.gpu.memory_bytes
        ):
            raise DeploymentError(self._why_weights_overflow())
        if pool is None:
            blocks = int(self.free_bytes // (block_size * self.kv_bytes_per_token))
        else:
            size = parse_size(pool, "--kv-pool")
            blocks = size.blocks(block_size, self.kv_bytes_per_token)
            if size.unit == "tokens" and self.full_attention_share < 1:
                blocks = math.ceil(blocks / self.full_attention_share)  # it logs that pool alone
        if blocks < 1:
            room = f"--kv-pool {pool}" if pool else f"the {format_bytes(self.free_bytes)} free"
            raise DeploymentError(
                f"{room} cannot hold one block of {block_size} tokens of {self.model.name} "
                f"({format_bytes(block_size * self.kv_bytes_per_token)}). "
                f"Raise {'it' if pool else '--tp or --gpu-memory-utilization'}."
            )
        return blocks

    @property
    def warnings(self) -> tuple[str, ...]:
        found = [*self._window_warnings(), *self._type_warnings(), *self.pool_warnings]
        if self.options.kv_pool is not None:
            pool = parse_size(self.options.kv_pool, "--kv-pool")
            pool_bytes = pool.blocks(1, self.kv_bytes_per_token) * self.kv_bytes_per_token
            hbm = self.gpu.memory_bytes * self.gpus / self.sharding.kv_copies
            if pool.unit != "blocks" and pool_bytes > hbm:
                found.append(
                    f"--kv-pool {self.options.kv_pool} is more than the replica's HBM can hold "
                    f"({format_bytes(hbm)}); it is used as given"
                )
        if self.gpus > 1 and self.gpu.links_are_pcie and self.options.gpu_link is None:
            found.append(
                f"the {self.gpus} GPUs of a replica talk over PCIe, whose speed depends on the "
                f"machine. The calibrated cost takes at most "
                f"{format_bytes(PCIE_COLLECTIVE_BYTES_PER_S)}/s: give the bus bandwidth that "
                "nccl-tests reports as --gpu-link"
            )
        return (*found, *self._profile_warnings())

    @property
    def pool_warnings(self) -> list[str]:
        if not self.pool_is_in_doubt:
            return []
        return [
            f"at TP {self.tp} the KV pool is only {format_bytes(self.memory.pool_bytes)} a GPU, "
            "so it depends on an estimate of what activations, CUDA graphs and buffers take. The "
            "engine's own pool may be far from that, or it may not start: raise --tp, or "
            f"{self._logged_pool_advice}"
        ]

    def settings(self) -> dict[str, Any]:
        """Every option, resolved so that passing them again gives the same deployment."""
        options = self._replica_options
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
    def _replica_options(self) -> HardwareOptions:
        return for_ranks(self.options, self.sharding.attention_ranks)

    @property
    def _logged_pool_advice(self) -> str:
        ranks = self.sharding.attention_ranks
        times = f"{ranks} times " if ranks > 1 else ""
        return f"give {times}the pool that it logs as --kv-pool"

    def _window_warnings(self) -> list[str]:
        if self.sharding.context_layers:
            return []
        return [
            f"no layer of {self.model.name} has full attention: KV is charged for the whole "
            "context, and any cached prefix hits, whereas an engine frees what a window has passed"
        ]

    def _default_limits(self) -> tuple[int, int]:
        gpu = self.gpu
        return self.engine.step_limits(gpu.name, gpu.memory_bytes, self.sharding.attention_ranks)

    def _type_warnings(self) -> list[str]:
        if self.dtype in ("fp8", "nvfp4", "mxfp4") and self.gpu.compute_dtype(self.dtype) == "bf16":
            return [
                f"{self.gpu.name} cannot multiply in {self.dtype}: the weights take that type's "
                "memory and run at the BF16 peak"
            ]
        return []

    def _profile_warnings(self) -> list[str]:
        gpu, kind, known = self.gpu, self.options.cost, shipped()
        if kind.lower() != "calibrated":
            # Anything else but a file is the name of a cost that needs no profile, or of a plug-in.
            profile = load_profile(gpu, kind) if os.path.isfile(kind) else None
            if profile is None or profile.gpu == gpu.name:
                return []
            return [f"the profile {kind} was made for {profile.gpu}, and is used on {gpu.name}"]
        if gpu.name in known.kernels and not gpu.measured:
            if gpu.name in known.validated_gpus:
                return []
            return [
                f"no serving benchmark on {gpu.name} went into the calibrated cost: it has only "
                "kernel timings from that GPU, and takes the rest from others"
            ]
        kin = [name for name, family in known.families.items() if family == gpu.family]
        lenders = f"its family's values (from {', '.join(kin)})" if kin else "the mean of all GPUs"
        if gpu.family and gpu.family not in FAMILIES:
            lenders += f", as its family {gpu.family!r} is none of {', '.join(FAMILIES)}"
        return [f"no kernel was timed on {gpu.name}: the calibrated cost takes {lenders}"]

    def _why_weights_overflow(self) -> str:
        weight_bytes, room_bytes = self.sharding.rank_weight_bytes, max(0, self.memory.room_bytes)
        enough = next((d.tp for d in _each_tp(self) if d.free_bytes > 0), None)
        advice = f"--tp {enough} would hold them" if enough else "No --tp holds them"
        narrower = {"bf16": "fp8", "fp16": "fp8", "fp8": "fp4"}.get(self.dtype)
        if narrower:
            smaller = replace(self.sharding, model=_in_dtype(self.model, narrower))
            if replace(self, sharding=smaller).free_bytes > 0:
                advice += f"; --dtype {narrower} would fit as it is"
        if weight_bytes < self.gpu.memory_bytes:
            advice += (
                ". A higher --gpu-memory-utilization, or a lower --max-batch-tokens or --max-seqs, "
                f"may leave room; if the engine does start, {self._logged_pool_advice}"
            )
        return (
            f"the {self.dtype} weights of {self.model.name} take "
            f"{format_bytes(weight_bytes)} a GPU at --tp {self.tp}, and {self.options.engine} has "
            f"about {format_bytes(room_bytes)} for weights and KV on {self.gpu.name}. {advice}."
        )


def deploy(options: HardwareOptions, max_gpus: int | None = None) -> Deployment:
    """Resolve the options. The default TP exceeds `max_gpus` only if the weights need it to."""
    return deploy_on(load_model(options.model), load_gpu(options.gpu), options, max_gpus)


def deploy_on(
    model: Model, gpu: Gpu, options: HardwareOptions, max_gpus: int | None = None
) -> Deployment:
    """As `deploy`, with a model and a GPU already in hand."""
    scales_latents = gpu.family not in _PLAIN_LATENT_FAMILIES
    sharding = Sharding(
        model=_in_dtype(model, options.dtype),
        tp=options.tp or options.ep,
        ep=options.ep,
        cp=options.cp,
        attention_dp=options.attention_dp,
        kv=KvLayout(_kv_dtype(model, options), scales_latents=scales_latents),
        redundant_experts=options.redundant_experts,
        drafts=options.draft_tokens > 0,
    )
    if fault := sharding.fault():
        raise DeploymentError(fault)
    least = Deployment(options, gpu, sharding)
    if options.tp is not None:
        return least
    loadable = [d for d in _each_tp(least) if d.free_bytes > 0]
    within = [d for d in loadable if d.gpus <= (max_gpus or d.gpus)]
    roomy = [d for d in within if _holds_full_context(d)] or within
    sure = [d for d in roomy if not d.pool_is_in_doubt]
    return (sure or roomy or loadable or [least])[0]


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


def _kv_dtype(model: Model, options: HardwareOptions) -> Dtype:
    if options.kv_dtype is not None:
        return parse_dtype(options.kv_dtype, "--kv-dtype")
    if model.kv_dtype and model.kv_dtype in engine_rules(options.engine).declared_kv_dtypes:
        return model.kv_dtype
    return "bf16"


def _is_name(given: str) -> bool:
    return "/" not in given and not os.path.exists(given)

"""How far real kernels and engines fall short of the datasheet. Also the profile file's format."""

import math
from collections.abc import Iterable
from typing import Annotated, Literal, TypeAlias

import msgspec
import numpy as np
from msgspec import Meta
from msgspec.structs import replace

from kvreplay.arrays import Floats
from kvreplay.engines.rules import EngineRules

PROFILE_FILE_VERSION = 3
TILE_ROWS = 64  # of a tensor core

# "unpacked" weights are narrower than the GPU can multiply. Collectives are named by their ranks.
KernelName: TypeAlias = Literal[
    "gemm_bf16",
    "gemm_fp8",
    "gemm_fp4",
    "experts_bf16",
    "experts_fp8",
    "experts_nvfp4",
    "experts_mxfp4",
    "experts_unpacked",
    "experts_unpacked_mxfp4",
    "prefill_attention",
    "prefill_attention_fp8",
    "decode_attention_bf16",
    "decode_attention_fp8",
    "latent_attention",
    "latent_attention_fp8",
    "sparse_prefill_attention",
    "sparse_decode_attention",
    "compressed_prefill_attention",
    "compressed_decode_attention",
    "indexer_prefill_attention",
    "indexer_decode_attention",
    "delta_scan",
    "kda_scan",
    "state_update",
    "hyper_connections",
    "all_to_experts",
    "all_reduce_2",
    "all_reduce_4",
    "all_reduce_8",
    "all_to_all_2",
    "all_to_all_4",
    "all_to_all_8",
]

_Share = Annotated[float, Meta(ge=1e-6, le=1)]
_Scale = Annotated[float, Meta(ge=1e-3, le=1e3)]
_Amount = Annotated[float, Meta(ge=0, le=1e3)]


class _Values(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class Kernel(_Values, frozen=True, kw_only=True):
    """One kind of kernel on one GPU. The defaults are the datasheet's promise."""

    compute: Annotated[_Share, Meta(description="The share of peak FLOP/s reached.")] = 1.0
    bandwidth: Annotated[_Share, Meta(description="The share of HBM's or the link's.")] = 1.0
    latency_s: Annotated[_Amount, Meta(description="Of each call.")] = 0.0
    activation_passes: Annotated[
        _Amount, Meta(description="Passes over its inputs and outputs that nothing hides.")
    ] = 0.0

    def seconds(
        self, calls: float, compute_s: Floats, memory_s: Floats, activation_s: Floats
    ) -> Floats:
        """The real time, from times at the datasheet's rates. A real roof has a round knee."""
        compute_s, memory_s = compute_s / self.compute, memory_s / self.bandwidth
        roof_s: Floats = np.sqrt(compute_s * compute_s + memory_s * memory_s)
        return calls * self.latency_s + roof_s + self.activation_passes * activation_s


class Overheads(_Values, frozen=True, kw_only=True):
    """What a serving engine adds to its kernels, and how they do there against alone."""

    compute_scale: Annotated[_Scale, Meta(description="Multiplies compute time.")] = 1.0
    weight_read_scale: Annotated[_Scale, Meta(description="Multiplies weight reads.")] = 1.0
    kv_read_scale: Annotated[_Scale, Meta(description="Multiplies KV reads.")] = 1.0
    link_scale: Annotated[_Scale, Meta(description="Multiplies collectives' send time.")] = 1.0
    latency_scale: Annotated[_Scale, Meta(description="Multiplies kernels' latency.")] = 1.0
    link_latency_scale: Annotated[_Scale, Meta(description="Multiplies collectives'.")] = 1.0
    quantized_scale: Annotated[
        _Scale,
        Meta(description="Multiplies FP8 and FP4 kernels' latency and passes: engines fuse casts."),
    ] = 1.0
    norm_passes: Annotated[
        _Amount, Meta(description="Over the residual stream, a layer: norms and additions.")
    ] = 0.0
    routing_exponent: Annotated[
        _Share, Meta(description="t tokens touch the experts that t^this random ones would.")
    ] = 1.0
    expert_skew: Annotated[
        _Amount, Meta(description="The busiest rank's extra tokens, each time EP doubles.")
    ] = 0.0
    step_s: Annotated[_Amount, Meta(description="Scheduling, each step.")] = 0.0
    layer_s: Annotated[_Amount, Meta(description="A layer's small kernels.")] = 0.0
    sequence_s: Annotated[_Amount, Meta(description="Sampling, each sequence.")] = 0.0
    launch_layer_s: Annotated[
        _Amount, Meta(description="The least that a layer takes in prefill, outside CUDA graphs.")
    ] = 0.0
    launch_moe_layer_s: Annotated[_Amount, Meta(description="What experts add to that.")] = 0.0
    graph_tokens: Annotated[
        int, Meta(ge=0, le=2**31, description="Steps up to this size run in CUDA graphs anyway.")
    ] = 0
    pipeline_steps: Annotated[
        _Amount, Meta(description="Steps by which the scheduler runs ahead of a new request.")
    ] = 0.0
    front_end_s: Annotated[_Amount, Meta(description="HTTP and queues, a request.")] = 0.0
    front_end_token_s: Annotated[_Amount, Meta(description="Tokenizing, a prompt token.")] = 0.0
    hand_over_s: Annotated[_Amount, Meta(description="A PD hand-over, beyond its bytes.")] = 0.0
    # Since version 2.
    bf16_tile_scale: Annotated[_Scale, Meta(description="Multiplies `tile_rows` in BF16.")] = 1.0
    launch_mixer_s: Annotated[
        _Amount, Meta(description="What MLA or a recurrent layer adds to `launch_layer_s`.")
    ] = 0.0
    arrival_steps: Annotated[
        _Amount, Meta(description="Decode steps for which a busy replica leaves a request unseen.")
    ] = 0.0
    hand_over_steps: Annotated[
        _Amount, Meta(description="The same, for a decode replica and a prefilled request.")
    ] = 0.0
    hand_over_token_s: Annotated[
        _Amount, Meta(description="What each prompt token adds to `hand_over_s`.")
    ] = 0.0
    # Since version 3.
    launch_eager_s: Annotated[
        _Amount, Meta(description="An indexer, compressor or scan, which no prefill's graph holds.")
    ] = 0.0
    schedules_ahead: Annotated[
        bool, Meta(description="Each step is planned while the one before it runs.")
    ] = False

    def scaled(self, fields: Iterable[str], factor: float) -> "Overheads":
        return replace(self, **{field: getattr(self, field) * factor for field in fields})


# What one cause moves together: the host's speed, and how closely small kernels follow each other.
LAUNCH_FIELDS = ("launch_layer_s", "launch_moe_layer_s", "launch_mixer_s", "launch_eager_s")
LATENCY_FIELDS = ("latency_scale", "link_latency_scale", "layer_s", "step_s")


_Stretch = Annotated[
    tuple[_Scale, _Scale] | None,
    Meta(description="Real times over predicted: 80% of the deployments lay between these."),
]
_Pair = Annotated[
    tuple[float, float] | None, Meta(description="TPOT's and TTFT's medians under PD alone.")
]


class ReplicaLoad(_Values, frozen=True, kw_only=True):
    """What a replica ran."""

    context: Annotated[int, Meta(ge=1, description="The mean, half way through a reply.")]
    batch: Annotated[int, Meta(ge=1, description="The most sequences on one attention rank.")]
    gpus: Annotated[int, Meta(ge=1)]
    setup: Annotated[
        tuple[str, ...],
        Meta(description="The layout, engine, number types, parallelism and drafts."),
    ] = ()

    @property
    def is_split(self) -> bool:
        return "pd" in self.setup

    def doublings_from(self, other: "ReplicaLoad") -> float:
        """Each part of the setup that differs counts as one."""
        ratios = self.context / other.context, self.batch / other.batch, self.gpus / other.gpus
        return sum(abs(math.log2(ratio)) for ratio in ratios) + len({*self.setup} - {*other.setup})


class ReuseErrors(_Values, frozen=True, kw_only=True):
    """Medians on colocated replicas, under traffic that reuses prefixes."""

    basis: Annotated[str, Meta(description="What was measured, to follow 'on'.")]
    ttft: Annotated[float, Meta(ge=0)]
    tpot: Annotated[float, Meta(ge=0)]
    pd: _Pair = None
    stretch: _Stretch = None


class Errors(_Values, frozen=True, kw_only=True):
    """Absolute errors as fractions of what was measured, and the range of the measurements."""

    basis: Annotated[str, Meta(description="What was measured, to follow 'on'.")]
    ttft: Annotated[float, Meta(ge=0, description="The median.")]
    tpot: Annotated[float, Meta(ge=0, description="The median.")]
    tpot_p90: Annotated[float, Meta(ge=0)]
    pd: _Pair = None
    reuse: ReuseErrors | None = None
    max_context_tokens: int
    max_batch: Annotated[int, Meta(description="Sequences at once on one attention rank.")]
    # Since version 3.
    stretch: _Stretch = None
    pd_stretch: _Stretch = None
    loads: Annotated[
        tuple[ReplicaLoad, ...], Meta(description="Those that it was calibrated on.")
    ] = ()
    widening: Annotated[
        _Amount, Meta(description="Of the log of `stretch`, for each doubling from the nearest.")
    ] = 0.0


class Profile(_Values, frozen=True, kw_only=True):
    format: Literal["kvreplay-profile"] = "kvreplay-profile"
    version: Annotated[int, Meta(ge=1, le=PROFILE_FILE_VERSION)] = PROFILE_FILE_VERSION
    gpu: Annotated[str, Meta(description="The GPU that it was made for.")]
    models: Annotated[tuple[str, ...], Meta(description="Those measured; none for any.")] = ()
    kernels: Annotated[
        dict[KernelName, Kernel], Meta(description="Those left out keep their calibrated values.")
    ] = {}
    tile_rows: Annotated[
        int, Meta(ge=1, le=4096, description="A GEMM computes so many rows, however few it has.")
    ] = TILE_ROWS
    attention_tile_rows: Annotated[
        int, Meta(ge=0, le=4096, description="The same, of queries for each KV head in a decode.")
    ] = 0
    engine: Overheads
    engine_latency: Annotated[
        dict[str, _Scale],
        Meta(description="By --engine: multiplies both latency scales, `layer_s` and `step_s`."),
    ] = {}
    engine_launch: Annotated[
        dict[str, _Scale], Meta(description="By --engine: multiplies the launch times.")
    ] = {}
    errors: Errors | None = None

    def run_by(self, rules: EngineRules) -> "Profile":
        """The profile with that engine's own scales and kernels. A second call changes nothing."""
        engine = self.engine.scaled(LATENCY_FIELDS, self.engine_latency.get(rules.name, 1.0))
        engine = engine.scaled(LAUNCH_FIELDS, self.engine_launch.get(rules.name, 1.0))
        if rules.graph_tokens is not None:
            engine = replace(engine, graph_tokens=rules.graph_tokens)
        kernels = self.kernels
        if rules.mxfp4_by_marlin and (marlin := kernels.get("experts_unpacked")):
            kernels = kernels | {"experts_unpacked_mxfp4": marlin}
        return replace(self, kernels=kernels, engine=engine, engine_latency={}, engine_launch={})

    def kernel(self, name: KernelName) -> Kernel:
        """A kernel's efficiency inside the engine, capped at the datasheet's rates."""
        alone, engine = self.kernels.get(name, Kernel()), self.engine
        bandwidth_scale = engine.kv_read_scale if "attention" in name else engine.weight_read_scale
        casts = name.startswith(("gemm", "experts")) and "fp" in name and "unpacked" not in name
        fusion = engine.quantized_scale if casts else 1.0
        latency_scale = engine.latency_scale * fusion
        if name.startswith("all_"):
            bandwidth_scale, latency_scale = engine.link_scale, engine.link_latency_scale
        return Kernel(
            compute=min(1.0, alone.compute / engine.compute_scale),
            bandwidth=min(1.0, alone.bandwidth / bandwidth_scale),
            latency_s=alone.latency_s * latency_scale,
            activation_passes=alone.activation_passes * fusion,
        )

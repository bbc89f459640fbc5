"""What runs on one replica, and how."""

from collections.abc import Mapping
from typing import Annotated, Any, Self, TypeVar

from msgspec import Meta, structs

from kvreplay.config.options import Options, flag, named
from kvreplay.config.units import parse_bandwidth, parse_size
from kvreplay.cost.dtypes import parse_dtype
from kvreplay.engines.rules import DEFAULT_ENGINE, engine_rules
from kvreplay.errors import UsageError

COST_KINDS = ("calibrated", "roofline", "simple")
Ranks = Annotated[int, Meta(ge=1, le=1024)]
StepTokens = Annotated[int, Meta(ge=1, le=2**22)]
StepSeqs = Annotated[int, Meta(ge=1, le=2**20)]

# vLLM's step limits, and ours. They differ only where each attention rank has a scheduler.
PER_RANK_LIMITS = {"max_num_batched_tokens": "max_batch_tokens", "max_num_seqs": "max_seqs"}
TokensPerRank = Annotated[
    StepTokens | None,
    Meta(description="vLLM's name for --max-batch-tokens; under --attention-dp, one rank's."),
]
SeqsPerRank = Annotated[
    StepSeqs | None,
    Meta(description="vLLM's name for --max-seqs; under --attention-dp, one rank's."),
]
Limits = TypeVar("Limits", bound=Options)


class HardwareOptions(Options, frozen=True, kw_only=True):
    model: Annotated[
        str,
        Meta(description="A name from `kvreplay models`, a config.json, a hub name or model file."),
    ] = "qwen3-coder-30b-a3b"
    gpu: Annotated[str, Meta(description="A name from `kvreplay gpus`, or a GPU file.")] = "h20"
    engine: Annotated[
        str,
        named(
            "NAME",
            "vllm, sglang or trtllm. Sets the defaults of the step limits, the memory rule, the "
            "scheduler and the overheads.",
        ),
    ] = DEFAULT_ENGINE
    tp: Annotated[
        Ranks | None,
        Meta(description="Tensor parallelism. Default: the least with room for a full context."),
    ] = None
    ep: Annotated[Ranks, Meta(description="Expert parallelism, within the --tp GPUs.")] = 1
    cp: Annotated[Ranks, Meta(description="Context parallelism: a replica is tp × cp GPUs.")] = 1
    attention_dp: Annotated[
        bool, Meta(description="Data-parallel attention: each rank keeps its own sequences.")
    ] = False
    redundant_experts: Annotated[
        int, Meta(ge=0, le=2**16, description="Copies of a layer's busiest experts, for balance.")
    ] = 0
    no_ep_overlap: Annotated[
        bool,
        Meta(description="Ranks wait for their exchange of tokens, and compute nothing meanwhile."),
    ] = False
    gpu_link: Annotated[
        str | None,
        named(
            "BANDWIDTH",
            "What collectives achieve between a node's GPUs. Default: the cost model's.",
        ),
    ] = None
    gpu_memory_utilization: Annotated[
        Annotated[float, Meta(gt=0, le=1)] | None,
        Meta(
            description="The share of HBM that the engine may take; for sglang, its "
            "--mem-fraction-static. Default: the engine's."
        ),
    ] = None
    kv_pool: Annotated[
        str | None,
        named(
            "SIZE",
            "A replica's KV pool, as the engine reports it; under --attention-dp, times the ranks.",
        ),
    ] = None
    dtype: Annotated[
        str | None,
        Meta(
            description="Weights: bf16, fp16, fp8, fp4, nvfp4, mxfp4, int4. Default: the model's."
        ),
    ] = None
    kv_dtype: Annotated[
        str | None,
        Meta(description="The KV cache's type, as for --dtype. Default: the model's, or bf16."),
    ] = None
    cost: Annotated[
        str, Meta(description="calibrated, roofline, simple, or a file from `kvreplay calibrate`.")
    ] = "calibrated"
    max_batch_tokens: Annotated[
        StepTokens | None,
        Meta(description="The most tokens in a replica's step. Default: the engine's."),
    ] = None
    max_seqs: Annotated[
        StepSeqs | None,
        Meta(description="The most sequences in a replica's step. Default: the engine's."),
    ] = None
    max_num_batched_tokens: TokensPerRank = None
    max_num_seqs: SeqsPerRank = None
    draft_tokens: Annotated[
        int, Meta(ge=0, le=64, description="Speculative decoding: tokens drafted a step.")
    ] = 0
    acceptance_rate: Annotated[
        float, Meta(ge=0, le=1, description="The chance that the next draft token is accepted.")
    ] = 0.7

    @classmethod
    def take(cls, given: Mapping[str, Any]) -> Self:
        options = super().take(given)
        options = structs.replace(options, engine=options.engine.lower())
        # Under --attention-dp a rank's limits are multiplied by TP later, once TP is resolved.
        return options if options.attention_dp else for_ranks(options, 1)

    def to_dict(self) -> dict[str, Any]:
        """Leaves out vLLM's names for the step limits, unless they hold a value."""
        options = super().to_dict()
        return {k: v for k, v in options.items() if v is not None or k not in PER_RANK_LIMITS}

    @property
    def gpu_link_bytes_per_s(self) -> float | None:
        return None if self.gpu_link is None else parse_bandwidth(self.gpu_link, "--gpu-link")

    def __post_init__(self) -> None:
        engine_rules(self.engine)
        if self.gpu_link is not None:
            parse_bandwidth(self.gpu_link, "--gpu-link")
        check_step_limits(self)
        if self.dtype is not None:
            parse_dtype(self.dtype)
        if self.kv_dtype is not None:
            parse_dtype(self.kv_dtype, "--kv-dtype")
        if self.kv_pool is not None:
            parse_size(self.kv_pool, "--kv-pool")
        if self.tp is not None and self.tp % self.ep:
            raise UsageError(
                f"--ep {self.ep} does not divide --tp {self.tp}: experts are spread over the "
                "replica's --tp GPUs"
            )
        if self.attention_dp and self.cp > 1:
            raise UsageError("--attention-dp and --cp both split the KV cache; choose one")


def check_step_limits(options: Options) -> None:
    for per_rank, own in PER_RANK_LIMITS.items():
        if getattr(options, per_rank) and getattr(options, own):
            raise UsageError(f"{flag(per_rank)} and {flag(own)} set the same limit; give one")


def for_ranks(options: Limits, attention_ranks: int) -> Limits:
    """With each limit that was given for one rank turned into the replica's."""
    changes: dict[str, int | None] = {}
    for per_rank, own in PER_RANK_LIMITS.items():
        if limit := getattr(options, per_rank):
            changes |= {per_rank: None, own: limit * attention_ranks}
    return structs.replace(options, **changes)


def per_rank_again(options: HardwareOptions, given: Mapping[str, Any]) -> HardwareOptions:
    """With each limit that was `given` for one rank left as that, for ranks not yet known."""
    for per_rank, own in PER_RANK_LIMITS.items():
        if given.get(per_rank) is not None and (limit := getattr(options, own)):
            options = structs.replace(options, **{per_rank: limit, own: None})
    return options

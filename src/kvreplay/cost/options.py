"""What runs on one replica, and how."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from msgspec import Meta, structs

from kvreplay.config.options import Options, Topic
from kvreplay.cost.dtypes import parse_dtype
from kvreplay.engines.rules import DEFAULT_ENGINE, engine_rules
from kvreplay.errors import UsageError
from kvreplay.words.formatting import flag

COST_KINDS = ("calibrated", "roofline", "simple")
Ranks = Annotated[int, Meta(ge=1, le=1024)]
StepTokens = Annotated[int, Meta(ge=1, le=2**22)]
StepSeqs = Annotated[int, Meta(ge=1, le=2**20)]

# vLLM's step limits, and ours. They differ only where each attention rank has a scheduler.
PER_RANK_LIMITS = {"max_num_batched_tokens": "max_batch_tokens", "max_num_seqs": "max_seqs"}
Limits = TypeVar("Limits", bound=Options)


class HardwareOptions(Options, frozen=True, kw_only=True):
    model: Annotated[
        str,
        Topic.COMMON(
            "A name from `kvreplay models`, a config.json, a hub name or model file. Without it, "
            "requests go to the models that they name.",
            keyword="PathLike",
        ),
    ] = "qwen3-coder-30b-a3b"
    gpu: Annotated[
        str,
        Topic.COMMON(
            "A name from `kvreplay gpus`, or a GPU file.", per_pool=True, keyword="PathLike"
        ),
    ] = "h20"
    engine: Annotated[
        str,
        Topic.ENGINE(
            "vllm, sglang or trtllm. Sets the defaults of the step limits, the memory rule, the "
            "scheduler and the overheads.",
            "NAME",
        ),
    ] = DEFAULT_ENGINE
    tp: Annotated[
        Ranks | None,
        Topic.COMMON(
            "Tensor parallelism. Default: the least with room for a full context.", per_pool=True
        ),
    ] = None
    ep: Annotated[
        Ranks, Topic.MODEL("Expert parallelism, within the --tp GPUs.", per_pool=True)
    ] = 1
    cp: Annotated[Ranks, Topic.MODEL("Context parallelism: so many groups of --tp GPUs.")] = 1
    pp: Annotated[
        Ranks, Topic.MODEL("Pipeline stages: a replica is tp × pp × cp GPUs.", per_pool=True)
    ] = 1
    attention_dp: Annotated[
        bool,
        Topic.MODEL("Data-parallel attention: each rank keeps its own sequences.", per_pool=True),
    ] = False
    redundant_experts: Annotated[
        int, Topic.MODEL("Copies of a layer's busiest experts, for balance.", ge=0, le=2**16)
    ] = 0
    no_ep_overlap: Annotated[
        bool, Topic.MODEL("Ranks wait for their exchange of tokens, and compute nothing meanwhile.")
    ] = False
    gpu_link: Annotated[
        str | None,
        Topic.MODEL(
            "What collectives achieve between a node's GPUs. Default: the cost model's.",
            "BANDWIDTH",
        ),
    ] = None
    gpu_memory_utilization: Annotated[
        Annotated[float, Meta(gt=0, le=1)] | None,
        Topic.ENGINE(
            "The share of HBM that the engine may take; for sglang, its "
            "--mem-fraction-static. Default: the engine's."
        ),
    ] = None
    kv_pool: Annotated[
        str | None,
        Topic.ENGINE(
            "A replica's KV pool, as the engine reports it; under --attention-dp, times the ranks.",
            "SIZE",
            per_pool=True,
        ),
    ] = None
    dtype: Annotated[
        str | None,
        Topic.MODEL("Weights: bf16, fp16, fp8, fp4, nvfp4, mxfp4, int4. Default: the model's."),
    ] = None
    kv_dtype: Annotated[
        str | None,
        Topic.MODEL("The KV cache's type, as for --dtype. Default: the model's, or bf16."),
    ] = None
    cost: Annotated[
        str,
        Topic.MODEL(
            "calibrated, roofline, simple, or a file from `kvreplay calibrate`.",
            keyword="PathLike | CostModel | type[CostModel]",
        ),
    ] = "calibrated"
    max_batch_tokens: Annotated[
        StepTokens | None,
        Topic.ENGINE("The most tokens in a replica's step. Default: the engine's.", per_pool=True),
    ] = None
    max_seqs: Annotated[
        StepSeqs | None,
        Topic.ENGINE(
            "The most sequences in a replica's step. Default: the engine's.", per_pool=True
        ),
    ] = None
    max_model_len: Annotated[
        Annotated[int, Meta(ge=2, le=2**31)] | None,
        Topic.MODEL("The most tokens in a request, prompt and output. Default: the model's."),
    ] = None
    max_num_batched_tokens: Annotated[
        StepTokens | None,
        Topic.ENGINE(
            "vLLM's name for --max-batch-tokens; under --attention-dp, one rank's.", per_pool=True
        ),
    ] = None
    max_num_seqs: Annotated[
        StepSeqs | None,
        Topic.ENGINE(
            "vLLM's name for --max-seqs; under --attention-dp, one rank's.", per_pool=True
        ),
    ] = None
    draft_tokens: Annotated[
        int, Topic.ENGINE("Speculative decoding: tokens drafted a step.", ge=0, le=64)
    ] = 0
    acceptance_rate: Annotated[
        float, Topic.ENGINE("The chance that the next draft token is accepted.", ge=0, le=1)
    ] = 0.7

    def to_dict(self) -> dict[str, Any]:
        """Leaves out vLLM's names for the step limits, unless they hold a value."""
        options = super().to_dict()
        return {k: v for k, v in options.items() if v is not None or k not in PER_RANK_LIMITS}

    def __post_init__(self) -> None:
        structs.force_setattr(self, "engine", self.engine.lower())
        engine_rules(self.engine)
        if self.dtype is not None:
            parse_dtype(self.dtype)
        if self.kv_dtype is not None:
            parse_dtype(self.kv_dtype, "--kv-dtype")
        _check_together(structs.asdict(self))

    def of_pool(self, own: Mapping[str, Any], pool: str = "") -> "HardwareOptions":
        """With a pool's `own` in place. EP falls to the most that still divides its own TP."""
        if "tp" in own and "ep" not in own:
            own = {**own, "ep": math.gcd(own["tp"], self.ep)}
        values = structs.asdict(self)
        for names in PER_RANK_LIMITS.items():
            if own.keys() & names:  # its limit replaces the cluster's under either name
                values |= dict.fromkeys(names)
        _check_together(values := {**values, **own}, pool)
        return HardwareOptions(**values)


def _check_together(values: Mapping[str, Any], pool: str = "") -> None:
    check_step_limits(values, pool)
    tp, ep = flag("tp", pool), flag("ep", pool)
    if values["tp"] is not None and values["tp"] % values["ep"]:
        raise UsageError(
            f"{ep} {values['ep']} does not divide {tp} {values['tp']}: experts are spread over the "
            f"replica's {tp} GPUs"
        )
    if values["attention_dp"] and values["cp"] > 1:
        raise UsageError(
            f"{flag('attention_dp', pool)} and --cp both split the KV cache; choose one"
        )


def check_step_limits(values: Mapping[str, Any], pool: str = "") -> None:
    for names in PER_RANK_LIMITS.items():
        if all(values[name] for name in names):
            both = " and ".join(flag(name, pool) for name in names)
            raise UsageError(f"{both} set the same limit; give one")


def for_ranks(options: Limits, attention_ranks: int) -> Limits:
    """With each limit that was given for one rank turned into the replica's."""
    changes: dict[str, int | None] = {}
    for per_rank, own in PER_RANK_LIMITS.items():
        if limit := getattr(options, per_rank):
            changes |= {per_rank: None, own: limit * attention_ranks}
    return structs.replace(options, **changes)

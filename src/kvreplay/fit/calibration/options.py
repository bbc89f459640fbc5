"""The deployment behind a benchmark's result file, which does not describe it."""

from typing import Annotated

from msgspec import Meta

from kvreplay.config.options import PD_ROLES, Topic, of_pool
from kvreplay.cost.options import check_step_limits
from kvreplay.experiment.options import RESHAPE_THE_LOAD, PoolOptions
from kvreplay.fit.compare.options import TARGETS

_Count = Annotated[int, Meta(ge=1, le=2**22)] | None
NOT_FOR_LOGS = (*RESHAPE_THE_LOAD, *TARGETS, "cost", "class_by", "class_")  # of `run`'s options


class BenchOptions(PoolOptions, frozen=True, kw_only=True):
    """Any option of a pool says that the benchmark ran under PD."""

    model: Annotated[
        str | None, Topic.COMMON("The model. Default: the one that a benchmark's JSON names.")
    ] = None
    gpu: Annotated[str | None, Topic.COMMON("The GPU, unless a CSV row names it.")] = None
    tp: Annotated[_Count, Topic.COMMON("Tensor parallelism.")] = None
    ep: Annotated[_Count, Topic.MODEL("Expert parallelism.")] = None
    attention_dp: Annotated[bool, Topic.MODEL("Data-parallel attention.")] = False
    replicas: Annotated[
        _Count, Topic.COMMON("For benchmark JSON: replicas; under PD, decode replicas.")
    ] = None
    prefill_replicas: Annotated[
        _Count, Topic.PD("For benchmark JSON: prefill replicas. Default: 1 under PD.")
    ] = None
    shared_prefix: Annotated[
        Annotated[int, Meta(ge=0, le=2**30)] | None,
        Topic.COMMON("For benchmark JSON: the prefix that its prompts shared.", "TOKENS"),
    ] = None
    prefix_groups: Annotated[
        _Count, Topic.COMMON("For benchmark JSON: how many such prefixes. Default: 1.")
    ] = None
    dtype: Annotated[str | None, Topic.MODEL("The weights' type.")] = None
    kv_dtype: Annotated[str | None, Topic.MODEL("The KV cache's type.")] = None
    max_batch_tokens: Annotated[_Count, Topic.ENGINE("The most tokens in a step.")] = None
    max_seqs: Annotated[_Count, Topic.ENGINE("The most sequences in a step.")] = None
    max_num_batched_tokens: Annotated[
        _Count,
        Topic.ENGINE("vLLM's name for --max-batch-tokens; under --attention-dp, one rank's."),
    ] = None
    max_num_seqs: Annotated[
        _Count, Topic.ENGINE("vLLM's name for --max-seqs; under --attention-dp, one rank's.")
    ] = None

    def __post_init__(self) -> None:
        check_step_limits(self.to_dict())

    @property
    def is_pd(self) -> bool:
        return bool(self.prefill_replicas or any(of_pool(self, role) for role in PD_ROLES))

"""The deployment behind a benchmark's result file, which does not describe it."""

from typing import Annotated

from msgspec import Meta

from kvreplay.cost.options import SeqsPerRank, TokensPerRank, check_step_limits
from kvreplay.scenario.options import PoolOptions

_Count = Annotated[int, Meta(ge=1, le=2**22)] | None


class BenchOptions(PoolOptions, frozen=True, kw_only=True):
    """Any option of a pool says that the benchmark ran under PD."""

    model: Annotated[
        str | None, Meta(description="For benchmark JSON: the model. Default: the file's.")
    ] = None
    gpu: Annotated[str | None, Meta(description="For benchmark and probe JSON: the GPU.")] = None
    tp: Annotated[_Count, Meta(description="For benchmark JSON: tensor parallelism.")] = None
    ep: Annotated[_Count, Meta(description="For benchmark JSON: expert parallelism.")] = None
    attention_dp: Annotated[
        bool, Meta(description="For benchmark JSON: data-parallel attention.")
    ] = False
    replicas: Annotated[
        _Count, Meta(description="For benchmark JSON: replicas; under PD, decode replicas.")
    ] = None
    prefill_replicas: Annotated[
        _Count, Meta(description="For benchmark JSON: prefill replicas. Default: 1 under PD.")
    ] = None
    dtype: Annotated[str | None, Meta(description="For benchmark JSON: the weights' type.")] = None
    kv_dtype: Annotated[
        str | None, Meta(description="For benchmark JSON: the KV cache's type.")
    ] = None
    max_batch_tokens: Annotated[
        _Count, Meta(description="For benchmark JSON: the most tokens in a step.")
    ] = None
    max_seqs: Annotated[
        _Count, Meta(description="For benchmark JSON: the most sequences in a step.")
    ] = None
    max_num_batched_tokens: TokensPerRank = None
    max_num_seqs: SeqsPerRank = None

    def __post_init__(self) -> None:
        check_step_limits(self)

    @property
    def is_pd(self) -> bool:
        return bool(self.prefill_replicas or self.given())

"""An engine's rules, read from the TOML file of its name."""

import re
from functools import cache
from pathlib import Path
from typing import NamedTuple, TypeAlias

import msgspec
from msgspec.structs import replace

from kvreplay.errors import unknown_name

_FOLDER = Path(__file__).parent

DEFAULT_ENGINE = "vllm"
ENGINES = tuple(sorted(path.stem for path in _FOLDER.glob("*.toml")))


class _Rules(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class StepLimits(_Rules, frozen=True, kw_only=True):
    """The defaults of one attention rank, on GPUs with at least so much memory."""

    from_gib: int
    tokens: int
    seqs: int
    not_on: tuple[str, ...] = ()  # parts of GPUs' names


class GraphSizes(NamedTuple):
    """Decode batches of up to so many are padded to a multiple of the step."""

    up_to: int
    step: int


class MeasuredMemoryRule(_Rules, frozen=True, kw_only=True, tag_field="kind", tag="measured"):
    """The pool is what is left of a share of the HBM after the largest step has run."""

    utilization: float
    # Of the whole HBM, the larger of these two stays free.
    least_margin_gib: float
    margin_of_activations: float


class FreeMemoryRule(_Rules, frozen=True, kw_only=True, tag_field="kind", tag="free"):
    """The pool is a share of what is free after the largest step has run."""

    share_of_free: float


class DecodeGraphs(_Rules, frozen=True, kw_only=True):
    """The largest batch that is captured, on GPUs with at least so much memory."""

    from_gib: int
    seqs: int
    wide_tp_seqs: int


class StaticMemoryRule(_Rules, frozen=True, kw_only=True, tag_field="kind", tag="static"):
    """The weights and the pool take a share of the HBM. By default it leaves the sum of these."""

    base_mib: float
    token_mib: float  # for each token of a step, counting at least `least_tokens`
    least_tokens: int
    gpu_mib: float  # for each GPU of the replica
    graph_seq_mib: float  # for each sequence of the largest decode graph
    prefill_graphs_mib: float
    prefill_graphs_token_mib: float
    latent_prefill_graphs_mib: float  # with MLA, in place of those two
    rank_seq_mib: float  # for each attention rank and sequence of the largest decode graph
    large_graph_seqs: int
    large_rank_seq_mib: float  # in its place, beyond `large_graph_seqs`
    floor_mib: float  # the least sum, on GPUs of more than `floor_above_gib`
    floor_above_gib: float
    amd_scale: float  # multiplies the default share, for the workspace of AMD's attention kernels
    wide_tp: int
    graphs: tuple[DecodeGraphs, ...]  # the first that applies


MemoryRule: TypeAlias = MeasuredMemoryRule | FreeMemoryRule | StaticMemoryRule


class CacheRules(_Rules, frozen=True, kw_only=True):
    policy: str  # the default --cache
    host_writes_through: bool  # by default, rather than taking what HBM evicts
    # From this release, a node's ranks keep one host copy of MLA's latents. Empty: one for each.
    shares_host_latents_since: str = ""
    # Before this release, a prefill with recurrent state stops at its last full block.
    saves_states_in_chunks_since: str = ""
    on_decode_servers: bool  # whether a PD decode server has a prefix cache
    # A hybrid model's other layers have a pool of their own where these are above 0.
    window_pool_ratio: float = 0.0  # its tokens for each of full attention
    state_pool_ratio: float = 0.0  # its bytes for each of full attention


class EngineRules(_Rules, frozen=True, kw_only=True):
    name: str
    release: str  # the one that is mirrored
    scheduler: str  # a key of `serving.build.SCHEDULERS`
    graph_tokens: int | None = None  # the largest prefill in a CUDA graph; None for the profile's
    graph_tokens_per_seq: int = 0  # that is at most so many for each of --max-seqs
    graph_sizes: tuple[GraphSizes, ...] = ()  # rising
    low_latency_tokens: int | None = None  # both limits' default, where wide EP decodes
    chunks_prefills: bool = True  # if not, a prompt above a step's tokens is rejected
    mxfp4_by_marlin: bool = False  # it unpacks MXFP4 experts as it does other narrow types
    declared_kv_dtypes: tuple[str, ...]  # the KV types that it takes from a checkpoint
    ranks_share_tokens: bool  # attention ranks divide a step's tokens, rather than each having them
    limits: tuple[StepLimits, ...]  # the first that applies
    memory: MemoryRule
    cache: CacheRules

    @property
    def fixed_utilization(self) -> float | None:
        """The default share of the HBM, if it is the same for every deployment."""
        return self.memory.utilization if isinstance(self.memory, MeasuredMemoryRule) else None

    @property
    def shares_host_latents(self) -> bool:
        since = self.cache.shares_host_latents_since
        return bool(since) and _numbers(self.release) >= _numbers(since)

    @property
    def splits_tail(self) -> bool:
        return _numbers(self.release) < _numbers(self.cache.saves_states_in_chunks_since)

    def as_measured(self) -> "EngineRules":
        """Measured prompts were served, so they were chunked if they had to be."""
        return replace(self, chunks_prefills=True)

    def of_release(self, version: str) -> "EngineRules":
        """The rules of an older or newer release, if `version` has a release number."""
        return replace(self, release=version) if _numbers(version) else self

    def step_limits(self, gpu_name: str, memory_bytes: int, ranks: int) -> tuple[int, int]:
        """The default tokens and sequences of a step, for a replica of so many attention ranks."""
        limits = next(
            each
            for each in self.limits
            if memory_bytes >= each.from_gib * 2**30
            and not any(part in gpu_name.lower() for part in each.not_on)
        )
        rank_tokens = limits.tokens // ranks if self.ranks_share_tokens else limits.tokens
        return rank_tokens * ranks, limits.seqs * ranks


def _numbers(release: str) -> tuple[int, ...]:
    found = re.search(r"(\d+)\.(\d+)", release)
    return tuple(map(int, found.groups())) if found else ()


@cache
def engine_rules(name: str) -> EngineRules:
    if name.lower() not in ENGINES:
        raise unknown_name("--engine", name, ENGINES)
    return msgspec.toml.decode((_FOLDER / f"{name.lower()}.toml").read_bytes(), type=EngineRules)

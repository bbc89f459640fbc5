"""The options of a plan that `run` lacks, and those that here list what to search."""

from typing import TYPE_CHECKING, Annotated, TypeAlias

from msgspec import Meta

from kvreplay.config.options import Options, Topic, per_pool
from kvreplay.cost.options import Ranks
from kvreplay.errors import UsageError, unknown_name
from kvreplay.executors.options import ExecutorOptions
from kvreplay.experiment.options import MOST_GPUS, RUN_OPTIONS, ApiPriceOption

LAYOUT_KINDS = ("colocated", "pd", "conditional")
STACK_NAMES = ("vllm", "sglang", "dynamo", "llm-d")

_Ranks = tuple[Ranks, ...]


class SpaceOptions(Options, frozen=True, kw_only=True):
    gpus: Annotated[int, Topic.COMMON("The most GPUs to consider.", ge=1, le=MOST_GPUS)] = 32
    gpu: Annotated[
        tuple[str, ...],
        Topic.COMMON(
            "A GPU to try, by name or file. Repeatable.", "NAME", per_pool=True, keyword="PathLike"
        ),
    ] = ("h20",)
    tp: Annotated[
        _Ranks,
        Topic.COMMON(
            "A TP to try. Repeatable. [default: each power of 2 that fits a node]",
            "N",
            per_pool=True,
        ),
    ] = ()
    ep: Annotated[
        _Ranks,
        Topic.MODEL("An EP to try. Repeatable. [default: 1, and the TP]", "N", per_pool=True),
    ] = ()
    attention_dp: Annotated[
        bool | None, Topic.MODEL("Data-parallel attention, on or off. [default: try both]")
    ] = None
    kv_dtype: Annotated[
        tuple[str, ...], Topic.MODEL("A KV type to try. Repeatable. [default: the model's]", "TYPE")
    ] = ()
    layout: Annotated[
        tuple[str, ...], Topic.COMMON("A kind to try, at every size and split. Repeatable.", "KIND")
    ] = ("colocated", "pd")
    router: Annotated[
        tuple[str, ...],
        Topic.COMMON(
            "A router to try. Repeatable. By default, each is tried where a stack runs it.",
            "NAME",
            keyword="RouterChoice",
        ),
    ] = ("kv-aware", "cache-aware", "llm-d", "least-loaded", "round-robin")
    cache: Annotated[
        tuple[str, ...],
        Topic.COMMON(
            "A replica's prefix cache to try. Repeatable.", "POLICY[:SIZE]", keyword="Cache"
        ),
    ] = ("lru",)
    tier: Annotated[
        tuple[str, ...],
        Topic.CACHES(
            "A cache tier to try with and without, and in a plan at smaller sizes, as in "
            "ssd:4TB:7GB/s. Repeatable, the nearest first.",
            "NAME:SIZE:BANDWIDTH",
        ),
    ] = ()

    def __post_init__(self) -> None:
        for name in ("gpu", "layout", "router", "cache"):
            if not getattr(self, name):
                raise UsageError(f"--{name}: expected at least one")
        for kind in self.layout:
            if kind.lower() not in LAYOUT_KINDS:
                raise unknown_name("kind of --layout", kind, LAYOUT_KINDS)


if TYPE_CHECKING:
    SearchedPools: TypeAlias = Options
else:
    SearchedPools = per_pool("SearchedPools", SpaceOptions, __name__)

SPACE_OPTIONS = (SpaceOptions, SearchedPools, ExecutorOptions, *RUN_OPTIONS)


class PlanOptions(Options, frozen=True, kw_only=True):
    seeds: Annotated[
        Annotated[int, Meta(ge=1, le=100)] | None,
        Topic.TARGET(
            "It must hold for so many draws of the arrivals. [default: 3 to 8 if they are random]"
        ),
    ] = None
    spare: Annotated[
        int, Topic.TARGET("It must hold if so many replicas fail at the peak.", ge=0, le=1000)
    ] = 0
    headroom: Annotated[
        float, Topic.TARGET("It must hold if requests come this much faster.", ge=1, le=1000)
    ] = 1.0
    exhaustive: Annotated[
        bool, Topic.COMMON("Prove the answer: rule out or simulate all that costs less.")
    ] = False
    emit: Annotated[
        str | None,
        Topic.LAUNCH(
            "Search what this stack runs, and print the winner's commands or manifest.",
            "|".join(STACK_NAMES),
        ),
    ] = None
    checkpoint: Annotated[
        str | None,
        Topic.LAUNCH("The weights that --emit loads. [default: those of --model]", "NAME"),
    ] = None
    api_price: ApiPriceOption = None
    whole_nodes: Annotated[bool, Topic.LAUNCH("Buy whole nodes, and let --spare count nodes.")] = (
        False
    )

    def __post_init__(self) -> None:
        if self.emit is not None and self.emit.lower() not in STACK_NAMES:
            raise unknown_name("--emit", self.emit, STACK_NAMES)
        if self.checkpoint is not None and self.emit is None:
            raise UsageError("--checkpoint is for --emit")


PLAN_OPTIONS = (PlanOptions, *SPACE_OPTIONS)

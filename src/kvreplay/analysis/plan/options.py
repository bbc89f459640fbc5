"""The options of a plan that `run` lacks, and those that here list what to search."""

from typing import Annotated

from msgspec import Meta

from kvreplay.errors import UsageError, unknown_name
from kvreplay.options import Options, named
from kvreplay.scenario.options import POOL_TPS, PoolOptions
from kvreplay.serving.routing.options import CACHE_AWARE_ROUTERS

LAYOUT_KINDS = ("colocated", "pd", "conditional")
NOT_SEARCHED = tuple(name for name in PoolOptions.__struct_fields__ if name not in POOL_TPS)
CHANGE_THE_FLEET = ("fail", "autoscale")

_Ranks = tuple[Annotated[int, Meta(ge=1, le=1024)], ...]


class PlanOptions(Options, frozen=True, kw_only=True):
    attainment: Annotated[
        float, Meta(gt=0, le=1, description="The share of requests that must meet the SLO.")
    ] = 0.95
    gpus: Annotated[int, Meta(ge=1, le=65536, description="The most GPUs to consider.")] = 32
    gpu: Annotated[tuple[str, ...], named("NAME", "A GPU to try, by name or file. Repeatable.")] = (
        "h20",
    )
    price: Annotated[
        tuple[str, ...],
        named(
            "NAME=PRICE",
            "An hour of one GPU, as in h100=2.5, or of one --tier. Repeatable. "
            "[default: cheapest means fewest GPUs]",
        ),
    ] = ()
    tp: Annotated[
        _Ranks, named("N", "A TP to try. Repeatable. [default: each power of 2 that fits a node]")
    ] = ()
    prefill_tp: Annotated[_Ranks, named("N", "PD: a --tp of prefill replicas. Repeatable.")] = ()
    decode_tp: Annotated[_Ranks, named("N", "PD: a --tp of decode replicas. Repeatable.")] = ()
    layout: Annotated[
        tuple[str, ...], named("KIND", "A kind to try, at every size and split. Repeatable.")
    ] = LAYOUT_KINDS
    router: Annotated[tuple[str, ...], named("NAME", "A router to try. Repeatable.")] = (
        *CACHE_AWARE_ROUTERS,
        "least-loaded",
        "round-robin",
    )
    cache: Annotated[
        tuple[str, ...], named("POLICY[:SIZE]", "A replica's prefix cache to try. Repeatable.")
    ] = ("lru",)
    tier: Annotated[
        tuple[str, ...],
        named(
            "NAME:SIZE:BANDWIDTH",
            "A cache tier to try with and without, as in ssd:4TB:7GB/s. Repeatable, the nearest "
            "first.",
        ),
    ] = ()

    def __post_init__(self) -> None:
        for name in ("gpu", "layout", "router", "cache"):
            if not getattr(self, name):
                raise UsageError(f"--{name}: expected at least one")
        for kind in self.layout:
            if kind.lower() not in LAYOUT_KINDS:
                raise unknown_name("kind of --layout", kind, LAYOUT_KINDS)

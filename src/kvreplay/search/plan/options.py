"""The options of a plan that `run` lacks, and those that here list what to search."""

from typing import Annotated

from msgspec import Meta

from kvreplay.config.options import Options, named
from kvreplay.cost.options import Ranks
from kvreplay.errors import UsageError, unknown_name
from kvreplay.experiment.options import MOST_GPUS
from kvreplay.serving.routing.options import CACHE_AWARE_ROUTERS

LAYOUT_KINDS = ("colocated", "pd", "conditional")
EMITTED_ENGINES = ("vllm", "sglang")

_Ranks = tuple[Ranks, ...]


class SpaceOptions(Options, frozen=True, kw_only=True):
    gpus: Annotated[int, Meta(ge=1, le=MOST_GPUS, description="The most GPUs to consider.")] = 32
    gpu: Annotated[tuple[str, ...], named("NAME", "A GPU to try, by name or file. Repeatable.")] = (
        "h20",
    )
    tp: Annotated[
        _Ranks, named("N", "A TP to try. Repeatable. [default: each power of 2 that fits a node]")
    ] = ()
    ep: Annotated[_Ranks, named("N", "An EP to try. Repeatable. [default: 1, and the TP]")] = ()
    attention_dp: Annotated[
        bool | None, Meta(description="Data-parallel attention, on or off. [default: try both]")
    ] = None
    kv_dtype: Annotated[
        tuple[str, ...], named("TYPE", "A KV type to try. Repeatable. [default: the model's]")
    ] = ()
    prefill_gpu: Annotated[
        tuple[str, ...], named("NAME", "PD: a --gpu of prefill replicas. Repeatable.")
    ] = ()
    prefill_tp: Annotated[_Ranks, named("N", "PD: a --tp of prefill replicas. Repeatable.")] = ()
    prefill_ep: Annotated[_Ranks, named("N", "PD: an --ep of prefill replicas. Repeatable.")] = ()
    decode_gpu: Annotated[
        tuple[str, ...], named("NAME", "PD: a --gpu of decode replicas. Repeatable.")
    ] = ()
    decode_tp: Annotated[_Ranks, named("N", "PD: a --tp of decode replicas. Repeatable.")] = ()
    decode_ep: Annotated[_Ranks, named("N", "PD: an --ep of decode replicas. Repeatable.")] = ()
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


class PlanOptions(Options, frozen=True, kw_only=True):
    seeds: Annotated[
        int, Meta(ge=1, le=100, description="It must hold for so many draws of the arrivals.")
    ] = 1
    spare: Annotated[
        int, Meta(ge=0, le=1000, description="It must hold if so many replicas fail at the peak.")
    ] = 0
    headroom: Annotated[
        float, Meta(ge=1, le=1000, description="It must hold if requests come this much faster.")
    ] = 1.0
    exhaustive: Annotated[
        bool, Meta(description="Prove the answer: rule out or simulate all that costs less.")
    ] = False
    emit: Annotated[
        str | None, named("vllm|sglang", "Print the winner's launch commands. Implies --engine.")
    ] = None

    def __post_init__(self) -> None:
        if self.emit is not None and self.emit.lower() not in EMITTED_ENGINES:
            raise unknown_name("--emit", self.emit, EMITTED_ENGINES)

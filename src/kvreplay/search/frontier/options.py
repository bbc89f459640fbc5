"""The options of `kvreplay frontier` that differ from a plan's."""

from typing import Annotated

from msgspec import Meta

from kvreplay.config.options import Options, Topic
from kvreplay.experiment.options import MOST_GPUS


class FrontierOptions(Options, frozen=True, kw_only=True):
    gpus: Annotated[int, Topic.COMMON("The GPUs to fill.", ge=1, le=MOST_GPUS)] = 8
    layout: Annotated[
        tuple[str, ...], Topic.COMMON("colocated, pd or conditional. Repeatable.", "KIND")
    ] = ("colocated", "pd")
    router: Annotated[
        tuple[str, ...],
        Topic.COMMON("A router to try. Repeatable.", "NAME", keyword="RouterChoice"),
    ] = ("kv-aware",)
    concurrency: Annotated[
        tuple[Annotated[int, Meta(ge=1, le=2**40)], ...],
        Topic.LOAD("A closed loop to try. Repeatable. [default: powers of 2]", "CLIENTS"),
    ] = ()
    sessions: Annotated[
        tuple[Annotated[int, Meta(ge=1, le=10**7)], ...],
        Topic.LOAD(
            "A steady load to try instead. Repeatable; one stands for 1/8 to 4 times it. "
            "[default: 1 to 64 a GPU, if the trace has think times]",
            "N",
        ),
    ] = ()

"""The options of `kvreplay frontier` that differ from a plan's."""

from typing import Annotated

from msgspec import Meta

from kvreplay.config.options import Options, named
from kvreplay.experiment.options import MOST_GPUS


class FrontierOptions(Options, frozen=True, kw_only=True):
    gpus: Annotated[int, Meta(ge=1, le=MOST_GPUS, description="The GPUs to fill.")] = 8
    layout: Annotated[
        tuple[str, ...], named("KIND", "colocated, pd or conditional. Repeatable.")
    ] = ("colocated", "pd")
    router: Annotated[tuple[str, ...], named("NAME", "A router to try. Repeatable.")] = (
        "kv-aware",
    )
    concurrency: Annotated[
        tuple[Annotated[int, Meta(ge=1, le=2**40)], ...],
        named("CLIENTS", "A closed loop to try. Repeatable. [default: powers of 2]"),
    ] = ()
    sessions: Annotated[
        tuple[Annotated[int, Meta(ge=1, le=10**7)], ...],
        named("N", "A steady load to try instead. Repeatable; one stands for 1/8 to 4 times it."),
    ] = ()

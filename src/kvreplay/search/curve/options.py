"""The options of `kvreplay curve`, beside those that it shares with `run`."""

from typing import Annotated

from msgspec import Meta

from kvreplay.config.options import Options, named
from kvreplay.config.units import parse_size
from kvreplay.experiment.options import ReplayOptions


class CurveOptions(Options, frozen=True, kw_only=True):
    target: Annotated[
        tuple[Annotated[float, Meta(gt=0, le=1)], ...],
        named("SHARE", "Find the least capacity that reaches this share of the ceiling."),
    ] = (0.5, 0.9, 0.99)
    size: Annotated[
        tuple[str, ...],
        named("SIZE", "A capacity to list. Repeatable. [default: powers of 2 or 4 of 1GB]"),
    ] = ()
    cache: Annotated[
        tuple[str, ...],
        named("POLICY[:SIZE]", "Another policy to replay; no size: at every listed capacity."),
    ] = ()
    ttl: Annotated[
        tuple[str | float, ...],
        named("TIME", "Also replay endless room that drops prefixes idle this long. Repeatable."),
    ] = ()

    def __post_init__(self) -> None:
        for ttl in self.ttl:
            ReplayOptions(ttl=ttl)  # to check it
        for size in self.size:
            parse_size(size, "--size")

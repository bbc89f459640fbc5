"""The options of `kvreplay curve`, beside those that it shares with `run`."""

from typing import Annotated

from msgspec import Meta

from kvreplay.config.options import Options, Topic
from kvreplay.config.units import parse_size
from kvreplay.cost.options import HardwareOptions
from kvreplay.experiment.options import ApiPriceOption, ReplayOptions, parse_ttl
from kvreplay.trace.options import TraceOptions


class CurveOptions(Options, frozen=True, kw_only=True):
    target: Annotated[
        tuple[Annotated[float, Meta(gt=0, le=1)], ...],
        Topic.COMMON("Find the least capacity that reaches this share of the ceiling.", "SHARE"),
    ] = (0.5, 0.9, 0.99)
    size: Annotated[
        tuple[str, ...],
        Topic.COMMON("A capacity to list. Repeatable. [default: powers of 2 or 4 of 1GB]", "SIZE"),
    ] = ()
    cache: Annotated[
        tuple[str, ...],
        Topic.COMMON(
            "Another policy to replay; no size: at every listed capacity.",
            "POLICY[:SIZE]",
            keyword="Cache",
        ),
    ] = ()
    ttl: Annotated[
        tuple[str | float, ...],
        Topic.CACHES(
            "Also replay endless room that drops prefixes idle this long. Repeatable.", "TIME"
        ),
    ] = ()
    api_price: ApiPriceOption = None

    def __post_init__(self) -> None:
        for ttl in self.ttl:
            parse_ttl(ttl)
        for size in self.size:
            parse_size(size, "--size")


CURVE_OPTIONS = (CurveOptions, ReplayOptions, HardwareOptions, TraceOptions)

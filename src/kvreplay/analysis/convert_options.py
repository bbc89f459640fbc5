"""The options of `kvreplay convert`, beside those for reading."""

from typing import Annotated

from msgspec import Meta

from kvreplay.errors import UsageError
from kvreplay.options import Options
from kvreplay.trace.limits import MAX_BLOCK_SIZE
from kvreplay.units import parse_seconds


class ConvertOptions(Options, frozen=True, kw_only=True):
    start: Annotated[
        str | float | None,
        Meta(description="Keep requests from this long after the first, as in 10min."),
    ] = None
    end: Annotated[
        str | float | None, Meta(description="Keep requests before this long after the first.")
    ] = None
    sample: Annotated[
        Annotated[float, Meta(gt=0, le=1)] | None,
        Meta(description="Keep this share of the conversations, each whole."),
    ] = None
    regroup: Annotated[
        Annotated[int, Meta(ge=1, le=MAX_BLOCK_SIZE)] | None,
        Meta(description="Merge blocks into this size, a multiple of the trace's."),
    ] = None

    def __post_init__(self) -> None:
        start_s, end_s = self.window_s
        if end_s <= start_s:
            raise UsageError("--end must be later than --start")

    @property
    def window_s(self) -> tuple[float, float]:
        return (
            0.0 if self.start is None else parse_seconds(self.start, "--start"),
            float("inf") if self.end is None else parse_seconds(self.end, "--end"),
        )

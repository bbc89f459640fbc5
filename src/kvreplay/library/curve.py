"""`kvreplay.curve`, and what it returns."""

from functools import cached_property
from typing import TYPE_CHECKING, Any, Unpack

from kvreplay.config.options import option_names
from kvreplay.experiment.command import ALWAYS_NAMED, command_line, worth_naming
from kvreplay.experiment.options import RUN_OPTIONS
from kvreplay.files.saved import CURVE
from kvreplay.library.keywords import CurveKeywords
from kvreplay.library.result import Analysis
from kvreplay.progress import Progress, ignore_progress
from kvreplay.search.curve.curve import FoundCurve, find_curve
from kvreplay.search.curve.options import CURVE_OPTIONS, CurveOptions
from kvreplay.search.curve.summary import CurveSummary
from kvreplay.words.formatting import share

if TYPE_CHECKING:
    import polars as pl


class Curve(Analysis[CurveSummary]):
    """What `kvreplay.curve` returns."""

    def __init__(self, found: FoundCurve) -> None:
        self.summary, self._lru, self._replica = found

    def __repr__(self) -> str:
        summary = self.summary
        return (
            f"<Curve: {summary.trace.requests:,} requests, up to {share(summary.ceiling.hit_rate)}>"
        )

    @property
    def command(self) -> str:
        resolved, given = self.summary.settings, self._replica.experiment.options
        options = {
            name: value for name, value in given.items() if name in option_names(*CURVE_OPTIONS)
        }
        options |= {name: resolved[name] for name in CurveOptions.__struct_fields__}
        options = worth_naming(options, CurveOptions, *RUN_OPTIONS, always=ALWAYS_NAMED)
        return command_line("curve", self.summary.sources, options)

    def saved_tables(self, progress: Progress = ignore_progress) -> "dict[str, pl.DataFrame]":
        return {CURVE: self.corners}

    @cached_property
    def corners(self) -> "pl.DataFrame":
        """The whole `lru` curve: it is straight between these rows, and flat after the last.

        Under a hybrid model's hit rule, only the rows themselves are exact.
        """
        return self._lru.table(self._replica.block_bytes)


def curve(trace: Any, **options: Unpack[CurveKeywords]) -> Curve:
    """The exact `lru` hit rate at every capacity. The options are those of `kvreplay curve`."""
    return Curve(find_curve(trace, options))

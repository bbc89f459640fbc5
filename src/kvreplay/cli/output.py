"""Where a command's results go: the options that say so, and the one way to honour each group."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from kvreplay.config.options import Options, Topic
from kvreplay.errors import UsageError
from kvreplay.report.terminal.console import laid_out, progress_bar, show, show_json, warn

if TYPE_CHECKING:
    import polars as pl

    from kvreplay.library.result import Analysis
    from kvreplay.report.charts.theme import Chart
    from kvreplay.report.sections.report import Report
    from kvreplay.report.terminal.console import Part


class Replacing(Options, frozen=True, kw_only=True):
    force: Annotated[
        bool, Topic.OUTPUT("Replace an output file that is not known to be kvreplay's own.")
    ] = False


class _Printing(Replacing, frozen=True, kw_only=True):
    json: Annotated[bool, Topic.OUTPUT("Print JSON instead of the report.")] = False


class ResultOutput(_Printing, frozen=True, kw_only=True):
    out: Annotated[
        str | None, Topic.OUTPUT("Save report.html, the summary and its tables.", "DIR")
    ] = None

    def check(self, *files: str) -> None:
        """Before long work, refuse a folder where these files and the summary cannot be saved."""
        if self.out is not None:
            from kvreplay.library.save import check_folder

            check_folder(Path(self.out), files, self.force)

    def deliver(
        self, result: "Analysis[Any]", report: "Report", columns: int | None = None
    ) -> None:
        """Print the result, and then save it, even if printing failed."""
        try:
            warn(result.summary.warnings)
            if self.json:
                show_json(result.to_dict())
            else:
                show(*laid_out(report), columns=columns)
        finally:
            if self.out is not None:
                from kvreplay.library.save import save_with

                with progress_bar() as progress:
                    save_with(result, Path(self.out), self.force, progress)


class TableOutput(_Printing, frozen=True, kw_only=True):
    csv: Annotated[bool, Topic.OUTPUT("Print CSV instead of the report.")] = False
    plot: Annotated[str | None, Topic.OUTPUT("Also draw a .png or .svg file.", "FILE")] = None

    def __post_init__(self) -> None:
        if self.json and self.csv:
            raise UsageError("--json and --csv both print to standard output; choose one")
        if self.plot is not None:
            from kvreplay.report.charts.theme import image_format

            image_format(self.plot)

    def show(
        self,
        figures: Callable[[], object],
        frame: Callable[[], "pl.DataFrame"],
        report: Iterable["Part"],
    ) -> None:
        """Print JSON, CSV or the report. Only the one that is asked for is made."""
        if self.json:
            show_json(figures())
        elif self.csv:
            from kvreplay.report.files.csv import to_csv

            print(to_csv(frame()), end="")
        else:
            show(*report)

    def draw(self, chart: "Chart") -> None:
        from kvreplay.report.charts.theme import save_chart

        save_chart(chart, str(self.plot), self.force)

"""HTML: report.html from a folder of saved results alone, and a result in a notebook."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from xml.etree import ElementTree

import jinja2
from markupsafe import Markup
from polars.exceptions import PolarsError

from kvreplay.errors import DataError, UsageError
from kvreplay.evaluate.summary import SavedSummary, Summary
from kvreplay.experiment.command import NO_SOURCE
from kvreplay.files.outputs import write_whole
from kvreplay.files.saved import REPORT
from kvreplay.files.turns import turn_in
from kvreplay.fit.compare.summary import CompareSummary
from kvreplay.report.charts.render import ChartError
from kvreplay.report.charts.theme import to_svg
from kvreplay.report.files.folder import Saved, check_replaceable
from kvreplay.report.html.compare_charts import compare_charts
from kvreplay.report.html.curve_charts import curve_charts
from kvreplay.report.html.frontier_charts import frontier_charts
from kvreplay.report.html.parts import Charts, Figure
from kvreplay.report.html.plan_charts import plan_charts
from kvreplay.report.html.plots import text
from kvreplay.report.html.run_charts import run_charts
from kvreplay.report.html.sweep_charts import sweep_charts
from kvreplay.report.sections.compare import compare_report
from kvreplay.report.sections.curve import curve_report
from kvreplay.report.sections.diff import diff_report
from kvreplay.report.sections.frontier import frontier_report
from kvreplay.report.sections.plan import plan_report
from kvreplay.report.sections.report import BRIEF, PAGE, SIMULATED, Report, ShellCommand
from kvreplay.report.sections.run import run_report
from kvreplay.report.sections.sweep import sweep_report
from kvreplay.search.curve.summary import CurveSummary
from kvreplay.search.diff.summary import DiffSummary
from kvreplay.search.frontier.summary import FrontierSummary
from kvreplay.search.plan.summary import PlanSummary
from kvreplay.search.sweep.summary import SweepSummary
from kvreplay.words.formatting import flag, listed, printable

_KINDS: dict[type[SavedSummary], tuple[Callable[..., Report], Callable[..., dict[str, Charts]]]] = {
    Summary: (run_report, run_charts),
    CompareSummary: (compare_report, compare_charts),
    CurveSummary: (curve_report, curve_charts),
    PlanSummary: (plan_report, plan_charts),
    FrontierSummary: (frontier_report, frontier_charts),
    SweepSummary: (sweep_report, sweep_charts),
    DiffSummary: (diff_report, lambda *_: {}),
}
_LONG_FRACTION = re.compile(r"(\.\d\d)\d+(?![\de])")


def write_report(folder: str | os.PathLike[str], force: bool = False) -> Path:
    """Write the page of the result that is saved in `folder`; give its path."""
    if not os.path.isdir(folder):
        raise DataError(f"{Path(folder)}: no such folder; expected what --out saved")
    with turn_in(Path(folder)):
        return _redraw(Saved(folder), force)


def _redraw(saved: Saved, force: bool) -> Path:
    if not force:
        check_replaceable(saved.folder, [REPORT])
    try:
        html = page_html(saved)
    except ChartError as error:
        if (saved.folder / REPORT).exists():  # it may have charts, from another machine
            raise ChartError(f"{saved.folder / REPORT} is left as it was: {error}") from error
        write_whole(saved.folder / REPORT, page_html(saved, error))
        raise without_charts(saved.folder, error) from error
    # Types do not say which figures must agree with each other.
    except (ArithmeticError, LookupError, TypeError, ValueError, UsageError, PolarsError) as error:
        why = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise DataError(
            f"{saved.folder}: its results cannot be drawn, and may be damaged ({why})"
        ) from error
    write_whole(saved.folder / REPORT, html)
    return saved.folder / REPORT


def without_charts(folder: Path, failure: Exception) -> ChartError:
    return ChartError(
        f"the results are saved, but {folder / REPORT} has no charts: {_reason(failure)}. "
        "`kvreplay report` adds them on a machine where they can be drawn"
    )


def _reason(failure: Exception) -> str:
    return str(failure) if isinstance(failure, ChartError) else f"drawing them raised {failure!r}"


def page_html(saved: Saved, chart_failure: Exception | None = None) -> str:
    """After a `chart_failure`, the page has its text and tables, and says why it has no charts."""
    summary = saved.summary()
    report_of, charts_of = _KINDS[type(summary)]
    report, charts = report_of(summary, PAGE), {} if chart_failure else charts_of(summary, saved)
    headline, *rest = re.split(r"(?<=\.) ", report.answer, maxsplit=1)
    return _template("page.html.jinja").render(
        report=report,
        summary=summary,
        headline=re.sub("^colocated", "Colocated", headline),
        lede="".join(rest),
        caveat=report.caveat and " ".join(dict.fromkeys((SIMULATED, report.caveat))),
        sections=[(each, charts.get(each.title, Charts([]))) for each in report.sections],
        commands=[*_reproduce(saved.command(), summary.sources), *report.commands],
        settings=[(flag(n), listed(v)) for n, v in report.settings.items() if v not in (None, [])],
        svg=inline_svg,
        why_no_charts=_reason(chart_failure) if chart_failure else "",
    )


def _reproduce(command: str, sources: Sequence[str]) -> list[ShellCommand]:
    purpose = "To reproduce these figures"
    if not sources:
        purpose += f", with {NO_SOURCE} standing for the trace that was given from Python"
    elif "-" in sources:
        purpose += ", with the same trace on standard input"
    return [ShellCommand(purpose, command)] if command else []


def notebook_html(summary: SavedSummary) -> str:
    """What the terminal shows of a result, with no style of its own."""
    report = _KINDS[type(summary)][0](summary, BRIEF)
    return _template("notebook.html.jinja").render(report=report, warnings=summary.warnings)


def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("kvreplay.report.html"),
        autoescape=True,
        finalize=_shown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(name)


def _shown(value: object) -> object:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def inline_svg(figure: Figure) -> Markup:
    """An SVG that scales with its column, and shows a mark's description on hover."""
    root = ElementTree.fromstring(to_svg(figure.chart))
    for element in list(root.iter()):
        element.tag = element.tag.rpartition("}")[2]
        description = element.attrib.pop("aria-label", None)
        is_mark = element.attrib.pop("role", None) == "graphics-symbol" and element.tag == "path"
        element.attrib.pop("aria-roledescription", None)
        if description and is_mark:
            ElementTree.SubElement(element, "title").text = description
        for name in ("d", "transform"):  # a hundredth of a pixel is fine enough
            if name in element.attrib:
                element.set(name, _LONG_FRACTION.sub(r"\1", element.attrib[name]))
    root.attrib = {
        "viewBox": root.attrib["viewBox"],
        "role": "img",
        "aria-label": text(figure.title),
    }
    return Markup(ElementTree.tostring(root, encoding="unicode"))

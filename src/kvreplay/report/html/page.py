"""HTML: report.html from a folder of saved results alone, and a result in a notebook."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from xml.etree import ElementTree

import jinja2
from markupsafe import Markup
from polars.exceptions import PolarsError

from kvreplay.errors import DataError, UsageError
from kvreplay.evaluate.summary import Figures, Summary
from kvreplay.files.outputs import write_whole
from kvreplay.files.saved import REPORT
from kvreplay.fit.compare.summary import CompareSummary
from kvreplay.report.captions import describe_replicas
from kvreplay.report.charts.theme import to_svg
from kvreplay.report.compare_tables import error_table, parts_table, spread_table
from kvreplay.report.files.folder import Saved, check_replaceable
from kvreplay.report.html.compare_page import compare_page
from kvreplay.report.html.curve_page import curve_page
from kvreplay.report.html.frontier_page import frontier_page
from kvreplay.report.html.parts import Figure, WebPage
from kvreplay.report.html.plan_page import plan_page
from kvreplay.report.html.plots import text
from kvreplay.report.html.run_page import run_page
from kvreplay.report.html.sweep_page import sweep_page
from kvreplay.report.plan_tables import choices_table, pareto_table, plan_class_tables
from kvreplay.report.tables import (
    cache_table,
    class_tables,
    curve_table,
    fleet_tables,
    layout_table,
    leading,
    lifetime_table,
    sweep_table,
)
from kvreplay.search.curve.summary import CurveSummary
from kvreplay.search.frontier.summary import FrontierSummary
from kvreplay.search.plan.summary import PlanSummary
from kvreplay.search.sweep.summary import SweepSummary
from kvreplay.words.formatting import printable

_PAGES: dict[str, Callable[[Saved], WebPage]] = {
    "run": run_page,
    "compare": compare_page,
    "curve": curve_page,
    "plan": plan_page,
    "frontier": frontier_page,
    "sweep": sweep_page,
}


_MOST_NOTEBOOK_ROWS = 64
_LONG_FRACTION = re.compile(r"(\.\d\d)\d+(?![\de])")


def write_report(folder: str | os.PathLike[str]) -> Path:
    """Write the page of the result that is saved in `folder`; give its path."""
    saved = Saved(folder)
    check_replaceable(saved.folder, [REPORT])
    try:
        html = render(_PAGES[saved.kind](saved))
    # Types say nothing of the free-form settings, nor of which figures must agree with each other.
    except (ArithmeticError, LookupError, TypeError, ValueError, UsageError, PolarsError) as error:
        why = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise DataError(
            f"{saved.folder}: its results cannot be drawn, and may be damaged ({why})"
        ) from error
    write_whole(saved.folder / REPORT, html)
    return saved.folder / REPORT


def render(page: WebPage) -> str:
    headline, *rest = re.split(r"(?<=\.) ", page.answer, maxsplit=1)
    template = _template("page.html.jinja")
    return template.render(page=page, headline=headline, lede="".join(rest), svg=inline_svg)


def notebook_html(summary: Figures) -> str:
    """A result's answer, its main tables and its warnings, with no style of their own."""
    sentences: list[str] = []
    match summary:
        case Summary(verdict=verdict):
            tables = [cache_table(summary)]
            if verdict is not None:
                replicas = describe_replicas(summary).items()
                sentences = [verdict.sentence, *(f"{title}: {text}." for title, text in replicas)]
                shown = leading(summary.serving, _MOST_NOTEBOOK_ROWS)
                by_class = class_tables({layout.layout: layout for layout in leading(shown, 2)})
                tables += [layout_table(shown), *by_class, *fleet_tables(shown)]
        case CompareSummary():
            sentences = [summary.sentence]
            tables = [table(summary) for table in (spread_table, error_table, parts_table)]
        case CurveSummary():
            tables = [curve_table(summary), *([lifetime_table(summary)] if summary.ttls else [])]
        case FrontierSummary():
            sentences, tables = [summary.sentence], [pareto_table(summary)]
        case PlanSummary():
            sentences, tables = (
                [summary.sentence],
                [choices_table(summary), *plan_class_tables(summary)],
            )
        case SweepSummary():
            sentences, points = [summary.sentence], summary.best_rows()
            tables = [sweep_table(summary, points[:_MOST_NOTEBOOK_ROWS])]
            if len(points) > _MOST_NOTEBOOK_ROWS:
                sentences.append(
                    f"These are the first {_MOST_NOTEBOOK_ROWS}; `table` has them all."
                )
        case _:
            raise TypeError(f"not the summary of a result: {summary!r}")
    template = _template("notebook.html.jinja")
    return template.render(sentences=sentences, tables=tables, warnings=summary.warnings)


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
    """It scales with its column, and a mark that has a description shows it on hover."""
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

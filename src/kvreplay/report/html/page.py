"""Draws report.html from a folder of saved results, and from nothing else."""

import os
import re
from collections.abc import Callable
from pathlib import Path

import jinja2
from markupsafe import Markup
from polars.exceptions import PolarsError

from kvreplay.errors import DataError, UsageError
from kvreplay.files import write_whole
from kvreplay.report.console import printable
from kvreplay.report.html.curve_page import curve_page
from kvreplay.report.html.parts import Page
from kvreplay.report.html.plan_page import plan_page
from kvreplay.report.html.run_page import run_page
from kvreplay.report.html.svg import inline_svg
from kvreplay.report.html.sweep_page import sweep_page
from kvreplay.report.saved import REPORT, Saved

_PAGES: dict[str, Callable[[Saved], Page]] = {
    "run": run_page,
    "curve": curve_page,
    "plan": plan_page,
    "sweep": sweep_page,
}


def write_report(folder: str | os.PathLike[str]) -> Path:
    """Write the page of the run, curve, plan or sweep that is saved in `folder`; give its path."""
    saved = Saved(folder)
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


def render(page: Page) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("kvreplay.report.html"),
        autoescape=True,
        finalize=_shown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    headline, *rest = re.split(r"(?<=\.) ", page.answer, maxsplit=1)
    template = environment.get_template("page.html.jinja")
    return template.render(page=page, headline=headline, lede="".join(rest), svg=inline_svg)


def _shown(value: object) -> object:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value

"""Draws report.html from a folder of saved results, and from nothing else."""

import os
import re
from collections.abc import Callable
from pathlib import Path

import jinja2
import polars as pl
from markupsafe import Markup

from kvreplay.errors import UsageError
from kvreplay.files import write_whole
from kvreplay.report.console import printable
from kvreplay.report.html.curve_page import curve_page
from kvreplay.report.html.parts import Page
from kvreplay.report.html.plan_page import plan_page
from kvreplay.report.html.run_page import run_page
from kvreplay.report.html.svg import inline_svg
from kvreplay.report.html.sweep_page import sweep_page
from kvreplay.report.saved import REPORT, SUMMARY, Saved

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
        page = _PAGES[saved.kind](saved)
    # Settings are free-form, and no type says which figures must agree with each other.
    except KeyError as error:
        raise saved.damaged(SUMMARY, f"it lacks {error}") from error
    except (ArithmeticError, IndexError, TypeError, ValueError, UsageError) as error:
        raise saved.damaged(SUMMARY, error) from error
    except pl.exceptions.PolarsError as error:
        raise saved.damaged("", error) from error
    write_whole(saved.folder / REPORT, render(page))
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

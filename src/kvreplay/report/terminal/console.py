"""The terminal. Text from traces and file names is shown as text, never as markup or controls."""

import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from textwrap import wrap
from time import monotonic
from typing import TYPE_CHECKING, TypeAlias

from kvreplay.progress import Progress, ignore_progress
from kvreplay.words.formatting import printable

if TYPE_CHECKING:
    import rich.table
    from rich.console import Console

    from kvreplay.report.sections.report import Report
    from kvreplay.report.tables import Table

Part: TypeAlias = "str | Table"
_SECONDS_A_LINE = 10


class Pasteable(str):
    """A command, which is never wrapped."""


def show(*parts: Part, columns: int | None = None) -> None:
    """Print each part on its own lines. With `columns`, prose is wrapped in a pipe too."""
    console = _console(None if sys.stdout.isatty() else 120)
    for part in parts:
        if columns and type(part) is str:
            lines = wrap(printable(part), min(columns, console.width), break_on_hyphens=False)
            console.print("\n".join(lines), soft_wrap=True)
        elif isinstance(part, str):
            console.print(
                printable(part), soft_wrap=isinstance(part, Pasteable) or not console.is_terminal
            )
        else:
            drawn, notes = _drawn(part)
            is_piped = not console.is_terminal
            (_wide_enough(console, drawn) if is_piped else console).print(drawn)
            show(*notes, columns=columns)


def _wide_enough(console: "Console", drawn: "rich.table.Table") -> "Console":
    """A pipe has no edge, so no word of a table is split there."""
    unlimited = console.options.update_width(10**6)
    cells = ([column.header, *column.cells] for column in drawn.columns)
    sizes = [[console.measure(cell, options=unlimited) for cell in each] for each in cells]
    words, lines = ([max(size[end] for size in each) for each in sizes] for end in (0, 1))
    for place, column in enumerate(drawn.columns):
        if column.justify == "right":  # a figure stays with its unit
            words[place] = max([words[place], *(size.maximum for size in sizes[place][1:])])
    gaps = console.measure(drawn, options=unlimited).maximum - sum(lines)
    # The widest columns give way first, each down to its longest word.
    while sum(lines) + gaps > console.width and lines != words:
        lines[max(range(len(lines)), key=lambda n: lines[n] * (lines[n] > words[n]))] -= 1
    for column, width in zip(drawn.columns, lines, strict=True):
        column.width = width
    return _console(max(console.width, sum(lines) + gaps))


def _console(width: int | None) -> "Console":
    from rich.console import Console

    return Console(markup=False, highlight=False, emoji=False, width=width)


def show_json(value: object) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def laid_out(report: "Report") -> Iterator[Part]:
    """A report as lines and tables. Commands come last, to be pasted into a shell together."""
    yield from filter(None, [report.answer, report.caveat])
    yield from [""] if report.assumptions and (report.answer or report.caveat) else []
    yield from (f"{name}: {statement}" for name, statement in report.assumptions)
    for section in report.sections:
        if section.findings or section.tables:
            yield from ("", section.title, *" ".join(section.findings).splitlines())
            for number, table in enumerate(section.tables):
                yield from ("", table) if number else (table,)
    yield from [""] if report.commands else []
    for purpose, line in report.commands:
        # A name with a line break must not end the comment.
        yield from map(Pasteable, [f"# {' '.join(purpose.splitlines())}", *line.splitlines()])


def note(line: str) -> None:
    print(printable(line), file=sys.stderr)


def warn(warnings: Iterable[object]) -> None:
    for warning in warnings:
        note(f"warning: {warning}")


def _drawn(table: "Table") -> tuple["rich.table.Table", list[str]]:
    """A tag that warns becomes a footnote, which keeps a wide table within the screen."""
    import rich.box
    import rich.table

    drawn = rich.table.Table(
        box=rich.box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True
    )
    for place, title in enumerate(table.header):
        # Folded, never cut short: a truncated figure is a wrong figure.
        is_label = place < table.labels
        drawn.add_column(printable(title), justify="left" if is_label else "right", overflow="fold")
    footnotes: dict[str, str] = {}
    for row in table.rows:
        first, *rest = (cell if isinstance(cell, str) else cell.text for cell in row.cells)
        if row.tone == "bad":
            first += footnotes.setdefault(row.tag, "*" * (len(footnotes) + 1))
        elif row.tag:
            first += f" ({row.tag})"
        drawn.add_row(*map(printable, (first, *rest)))
    marks = "  ".join(f"{mark} {tag}" for tag, mark in footnotes.items())
    return drawn, list(filter(None, [table.caption, marks]))


@contextmanager
def progress_bar(or_lines: bool = False) -> Iterator[Progress]:
    """A callback of (stage, fraction done) that draws on standard error, if that is a terminal."""
    if not sys.stderr.isatty():
        yield _progress_lines() if or_lines else ignore_progress
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress as Bar

    bar = Bar(console=Console(stderr=True), transient=True, redirect_stdout=sys.stdout.isatty())
    task = bar.add_task("", total=1.0)
    quiet_until = monotonic() + 0.5

    def update(stage: str, done: float) -> None:
        bar.update(task, description=escape(printable(stage)), completed=done)
        if monotonic() > quiet_until:
            bar.start()

    try:
        yield update
    finally:
        if bar.live.is_started:
            bar.stop()


def _progress_lines() -> Progress:
    """A line as each stage begins, and now and then within a long one."""
    start = monotonic()
    shown_at: dict[str, float] = {}

    def update(stage: str, done: float) -> None:
        if stage not in shown_at or monotonic() > shown_at[stage] + _SECONDS_A_LINE:
            shown_at[stage] = monotonic()
            note(f"[{shown_at[stage] - start:4.0f} s] {stage}")

    return update

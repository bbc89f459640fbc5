"""The terminal. Text from traces and file names is shown as text, never as markup or controls."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import RenderableType
    from rich.table import Table

_CONTROLS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def show(*parts: "RenderableType") -> None:
    """Print each part on its own lines."""
    from rich.console import Console

    width = None if sys.stdout.isatty() else 120
    console = Console(markup=False, highlight=False, emoji=False, width=width)
    for part in parts:
        if isinstance(part, str):
            console.print(printable(part), soft_wrap=not console.is_terminal)
        else:
            console.print(part)


def show_json(value: object) -> None:
    print(json.dumps(value, indent=2, allow_nan=False))


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(f"warning: {printable(warning)}", file=sys.stderr)


def table(header: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1) -> "Table":
    """A plain table whose first `labels` columns are words and whose others are figures."""
    from rich import box
    from rich.table import Table

    result = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for index, title in enumerate(header):
        # Folded, never cut short: a truncated figure is a wrong figure.
        justify_left = index < labels
        result.add_column(
            printable(title), justify="left" if justify_left else "right", overflow="fold"
        )
    for row in rows:
        result.add_row(*map(printable, row))
    return result


def percent(fraction: float | None) -> str:
    return "n/a" if fraction is None else f"{fraction:.1%}"


@contextmanager
def progress_bar() -> Iterator[Callable[[str, float], None] | None]:
    """A callback of (stage, fraction done) that draws on standard error, if that is a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from time import monotonic

    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    bar = Progress(console=Console(stderr=True), transient=True)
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

"""How long work tells its caller where it is."""

from collections.abc import Callable
from typing import TypeAlias

# Called with the stage's name and the fraction of it that is done.
Progress: TypeAlias = Callable[[str, float], None]


def ignore_progress(stage: str, done: float) -> None:
    """Compiled loops call this too: running any Python code is what lets Ctrl-C through."""

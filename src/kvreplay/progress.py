"""How long work tells its caller where it is."""

from collections.abc import Callable
from typing import TypeAlias

# Called with the stage's name and the fraction of it that is done.
Progress: TypeAlias = Callable[[str, float], None]

"""Which recurrent states a conversation has left behind, by vLLM 0.35.0's rule."""

# Compiled by mypyc.
from typing import Final

from mypy_extensions import i64

from kvreplay.cache.extent import NONE
from kvreplay.cache.named_pages import NamedPages

FALLBACK: Final = -2  # a later turn has resumed from it


class Lineage:
    """When a turn ends, the state before the one that it resumed from is superseded.

    States are known by their names. A fork, or one that two turns resume from, is left alone.
    """

    def __init__(self, pages: NamedPages, group: i64, most_states: i64) -> None:
        self.pages = pages
        self.group = group  # one that holds states
        self.most_states = most_states
        self.before: dict[int, int] = {}  # the state that each turn's last follows, or NONE

    def turn_ended(self, resumed: i64, fork: i64, last: i64) -> i64:
        """Returns the state that is now superseded. Any of the four may be NONE."""
        before = self.before
        before.pop(fork, None)
        if last in (NONE, resumed, fork):
            return NONE
        earlier = i64(before.pop(resumed, FALLBACK))
        before[last] = NONE
        superseded: i64 = NONE
        if earlier != FALLBACK:
            before[resumed], before[last] = FALLBACK, resumed
            if before.pop(earlier, NONE) != NONE:
                superseded = earlier
        if len(before) > self.most_states:
            self.before = {name: each for name, each in before.items() if self._is_cached(name)}
        return superseded

    def _is_cached(self, name: i64) -> bool:
        entry = self.pages.by_name.get(name)
        return entry is not None and entry[self.group] is not None

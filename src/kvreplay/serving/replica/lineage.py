"""Which recurrent states a conversation has left behind, by vLLM 0.35.0's rule."""

# Compiled by mypyc.
from typing import Final

from mypy_extensions import i64

from kvreplay.cache.extent import NONE
from kvreplay.cache.named_pages import NamedPages

FALLBACK: Final = 0  # a later turn has resumed from it


class Lineage:
    """When a turn ends, the state before the one that it resumed from is superseded.

    States are known by their keys. A fork, or one that two turns resume from, is left alone.
    """

    def __init__(self, pages: NamedPages, most_states: i64) -> None:
        self.pages = pages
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
            self.before = {key: each for key, each in before.items() if key in self.pages.copies}
        return superseded

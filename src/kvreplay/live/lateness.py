"""How far behind the clock tokens leave."""

from bisect import bisect_left
from collections import Counter
from itertools import accumulate
from math import ceil

from kvreplay.record.listening import say
from kvreplay.words.notices import Notice, notice

MOST_LATE_MS = 20  # at p99
_CHECK_EVERY_S = 5.0


class Lateness:
    """Counts of tokens by how late they left, in milliseconds of the wall clock."""

    def __init__(self, speedup: float) -> None:
        self._speedup = speedup
        self._recent: Counter[int] = Counter()
        self._all: Counter[int] = Counter()
        self._checked_at_s = 0.0

    def add(self, late_s: float) -> None:
        self._recent[max(0, ceil(late_s * 1e3))] += 1

    def check(self, now_s: float) -> None:
        """From time to time, say so if the last tokens were late."""
        if now_s - self._checked_at_s >= _CHECK_EVERY_S:
            for each in self._notices(self._recent):
                say(f"warning: {each}")
            self._all += self._recent
            self._recent, self._checked_at_s = Counter(), now_s

    def p99_ms(self) -> int:
        return _p99(self._all + self._recent)

    def notices(self) -> list[Notice]:
        return self._notices(self._all + self._recent)

    def _notices(self, counts: Counter[int]) -> list[Notice]:
        if (late_ms := _p99(counts)) <= MOST_LATE_MS:
            return []
        simulated_s = late_ms * self._speedup / 1e3
        return [notice("served_late", late_s=late_ms / 1e3, simulated_s=simulated_s)]


def _p99(counts: Counter[int]) -> int:
    times = sorted(counts)
    below = list(accumulate(counts[each] for each in times))
    return times[bisect_left(below, 0.99 * below[-1])] if times else 0

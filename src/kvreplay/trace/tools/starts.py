"""New starting times for a trace's conversations, which follow its own rate over time.

The span of the starts is cut wherever their rate changes by more than chance would explain. Within
each piece they are drawn evenly, as a Poisson process gives them.
"""

import math
from dataclasses import replace

import numpy as np

from kvreplay.arrays import Ints
from kvreplay.trace.model import Trace
from kvreplay.trace.tools.subset import take
from kvreplay.trace.tree.sharing import common_depths, families

# Of the Kolmogorov-Smirnov statistic: a steady rate passes it once in a thousand times.
_MOST_UNEVENNESS = 1.95


class Starts:
    """`family` numbers the requests that move together, from 0."""

    def __init__(self, arrival_ns: Ints, family: Ints) -> None:
        self._arrival_ns, self._family = arrival_ns, family
        end_ns = int(arrival_ns[-1])
        self._first = first = np.full(int(family.max()) + 1, end_ns)
        last = np.zeros_like(first)
        np.minimum.at(first, family, arrival_ns)
        np.maximum.at(last, family, arrival_ns)
        order = np.argsort(first, kind="stable")
        self._from_ns, self._until_ns = np.empty_like(first), np.empty_like(first)
        for low, high, from_ns, until_ns in _steady_pieces(first[order]):
            self._from_ns[order[low:high]], self._until_ns[order[low:high]] = from_ns, until_ns
        self._latest_ns = np.minimum(self._until_ns, end_ns - (last - first))

    def arrivals_ns(self, generator: np.random.Generator) -> Ints:
        """Each family moved as a whole. Long ones take early starts, to end within the trace."""
        drawn = np.sort(generator.integers(self._from_ns, self._until_ns, endpoint=True))
        fitting = generator.integers(self._from_ns, self._latest_ns, endpoint=True)
        start_ns = np.empty_like(drawn)
        start_ns[np.argsort(fitting, kind="stable")] = drawn
        start_ns = np.where(start_ns <= self._latest_ns, start_ns, fitting)
        moved: Ints = self._arrival_ns + (start_ns - self._first)[self._family]
        return moved


def _steady_pieces(starts_ns: Ints) -> list[tuple[int, int, int, int]]:
    """Ranges of the ordered starts, each with the span of time in which they are spread evenly."""
    pieces, unchecked = [], [(0, len(starts_ns), int(starts_ns[0]), int(starts_ns[-1]))]
    while unchecked:
        low, high, from_ns, until_ns = piece = unchecked.pop()
        count = high - low
        if count > 2 and until_ns > from_ns:
            expected = (starts_ns[low:high] - from_ns) / (until_ns - from_ns) * count
            ahead = np.arange(count) + 0.5 - expected
            worst = int(np.argmax(np.abs(ahead)))
            if abs(ahead[worst]) + 0.5 > _MOST_UNEVENNESS * math.sqrt(count):
                cut = low + min(max(worst + int(ahead[worst] > 0), 1), count - 1)
                at_ns = int(starts_ns[cut - 1 if ahead[worst] > 0 else cut])
                unchecked += [(low, cut, from_ns, at_ns), (cut, high, at_ns, until_ns)]
                continue
        pieces.append(piece)
    return pieces


def resample(trace: Trace, seed: int) -> Trace:
    """The same conversations, as they might have come on another day."""
    starts = Starts(trace.arrival_ns, families(trace, common_depths(trace)))
    arrival_ns = starts.arrivals_ns(np.random.default_rng([seed, 1]))
    note = f"conversations' starts drawn anew (seed {seed})"
    moved = replace(trace.without_observations(), arrival_ns=arrival_ns, notes=(*trace.notes, note))
    return take(moved, np.argsort(arrival_ns, kind="stable"))

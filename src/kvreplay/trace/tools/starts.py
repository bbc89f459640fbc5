"""New starting times for a trace's conversations, which follow its own rate over time.

The span of the starts is cut wherever their rate, or the kind of conversation that starts, changes
by more than chance would explain. Within each piece they are drawn evenly, as a Poisson process
gives them.
"""

import math
from dataclasses import replace

import numpy as np

from kvreplay.arrays import Floats, Ints
from kvreplay.trace.model import Trace
from kvreplay.trace.read.arrivals import redrawn_arrivals_ns
from kvreplay.trace.tools.subset import take
from kvreplay.trace.tree.sharing import common_depths, families
from kvreplay.words.notices import notice

# The Kolmogorov-Smirnov (KS) statistic that a steady rate exceeds once in a thousand times.
_MOST_UNEVENNESS = 1.95
_MOST_VALUES = 8  # of a kept column: the commonest, whose shares are watched


class Starts:
    """Draws new starts for a trace. `family` numbers the requests that move together, from 0."""

    def __init__(self, trace: Trace, family: Ints) -> None:
        self._arrival_ns = arrival_ns = trace.arrival_ns
        self._family = family
        end_ns = int(arrival_ns[-1])
        self._first = first = np.full(int(family.max()) + 1, end_ns)
        last = np.zeros_like(first)
        np.minimum.at(first, family, arrival_ns)
        np.maximum.at(last, family, arrival_ns)
        order = np.argsort(first, kind="stable")
        self._from_ns, self._until_ns = np.empty_like(first), np.empty_like(first)
        _, openers = np.unique(family, return_index=True)
        traits = _traits(trace, openers[order])
        for low, high, from_ns, until_ns in _steady_pieces(first[order], traits):
            self._from_ns[order[low:high]], self._until_ns[order[low:high]] = from_ns, until_ns
        # Where the starts stop long before the trace does, its end has cut nothing short.
        is_cut = 2 * first.max() >= end_ns
        self._latest_ns = np.minimum(self._until_ns, end_ns - (last - first) * is_cut)

    def arrivals_ns(self, generator: "np.random.Generator") -> Ints:
        """Each family moved as a whole. Long ones take early starts, to end within the trace."""
        drawn = np.sort(generator.integers(self._from_ns, self._until_ns, endpoint=True))
        fitting = generator.integers(self._from_ns, self._latest_ns, endpoint=True)
        start_ns = np.empty_like(drawn)
        start_ns[np.argsort(fitting, kind="stable")] = drawn
        start_ns = np.where(start_ns <= self._latest_ns, start_ns, fitting)
        moved: Ints = self._arrival_ns + (start_ns - self._first)[self._family]
        return moved


def _traits(trace: Trace, rows: Ints) -> Floats:
    """A row for each thing that tells kinds of request apart: lengths, and users' columns."""
    traits = [np.log1p(trace.input_tokens[rows]), np.log1p(trace.output_tokens[rows])]
    for tag in trace.tags.values():
        codes = tag.codes[rows]
        traits += [codes == code for code in np.argsort(-np.bincount(codes))[:_MOST_VALUES]]
    return np.array(traits, dtype=np.float64)


def _steady_pieces(starts_ns: Ints, traits: Floats) -> list[tuple[int, int, int, int]]:
    """Ranges of the ordered starts, each with the span of time in which they are spread evenly."""
    pieces, unchecked = [], [(0, len(starts_ns), int(starts_ns[0]), int(starts_ns[-1]))]
    while unchecked:
        low, high, from_ns, until_ns = piece = unchecked.pop()
        here, cut = starts_ns[low:high], None
        if high - low > 2 and until_ns > from_ns:
            cut = _change_of_rate(here, from_ns, until_ns)
            cut = cut or _change_of_mix(here, traits[:, low:high])
        if cut is None:
            pieces.append(piece)
        else:
            before, at_ns = cut
            unchecked += [
                (low, low + before, from_ns, at_ns),
                (low + before, high, at_ns, until_ns),
            ]
    return pieces


def _change_of_rate(starts_ns: Ints, from_ns: int, until_ns: int) -> tuple[int, int] | None:
    """Where the rate changes, if it does: how many starts come before, and the time."""
    count = len(starts_ns)
    ahead = np.arange(count) + 0.5 - (starts_ns - from_ns) / (until_ns - from_ns) * count
    worst = int(np.argmax(np.abs(ahead)))
    if abs(ahead[worst]) + 0.5 <= _MOST_UNEVENNESS * math.sqrt(count):
        return None
    before = min(max(worst + int(ahead[worst] > 0), 1), count - 1)
    return before, int(starts_ns[before - 1 if ahead[worst] > 0 else before])


def _change_of_mix(starts_ns: Ints, traits: Floats) -> tuple[int, int] | None:
    """Where the mix changes, likewise. A trait's running sum strays as the KS statistic does."""
    spread = np.maximum(traits.std(axis=1, keepdims=True), 1e-6)
    strayed = np.abs(np.cumsum((traits - traits.mean(axis=1, keepdims=True)) / spread, axis=1))
    furthest = strayed[:, :-1].max(axis=0)
    if furthest.max() <= _MOST_UNEVENNESS * math.sqrt(len(starts_ns)):
        return None
    before = int(np.argmax(furthest)) + 1
    return before, int(starts_ns[before])


def resample(trace: Trace, seed: int) -> Trace:
    """The same conversations, as they might have come on another day."""
    starts = Starts(trace, families(trace, common_depths(trace)))
    arrival_ns = starts.arrivals_ns(np.random.default_rng([seed, 1]))
    return _retimed(trace.without_observations(), arrival_ns).noting(notice("resampled", seed=seed))


def redraw(trace: Trace, seed: int) -> Trace:
    """A trace whose starts were drawn in reading, as it would have been read with this seed."""
    assert trace.drawn_per_s is not None
    return _retimed(trace, redrawn_arrivals_ns(trace, trace.drawn_per_s, seed))


def _retimed(trace: Trace, arrival_ns: Ints) -> Trace:
    return take(replace(trace, arrival_ns=arrival_ns), np.argsort(arrival_ns, kind="stable"))

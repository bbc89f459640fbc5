"""How many intervals of time are open at once."""

import numpy as np

from kvreplay.arrays import Floats, Ints


def open_time(starts: Floats, ends: Floats, until: Floats) -> Floats:
    """The time that the intervals have been open, summed over them, up to each instant."""

    def elapsed_since(times: Floats) -> Floats:
        ordered = np.sort(times)
        before = np.searchsorted(ordered, until)
        sums: Floats = before * until - np.concatenate(([0.0], np.cumsum(ordered)))[before]
        return sums

    return elapsed_since(starts) - elapsed_since(ends)


def open_at(starts: Floats, ends: Floats, times: Floats) -> Ints:
    """An interval is open at its start, and not at its end."""
    begun, ended = (np.searchsorted(np.sort(each), times, "right") for each in (starts, ends))
    return begun - ended

"""A run over windows of time: its worst attainment, its peak, and whether it keeps up."""

from typing import NamedTuple

import numpy as np

from kvreplay.arrays import Bools, Floats, Ints, pieces
from kvreplay.experiment.target import USUAL_WINDOW_S, Target
from kvreplay.experiment.traffic import Traffic
from kvreplay.serving.clock import TICKS_PER_S
from kvreplay.serving.spec import Outcome

LEAST_IN_WINDOW = 20  # requests; of fewer, one is more than 5%
_MOST_BACKLOG = 0.05  # of the time in which it built up


class Window(NamedTuple):
    start: int  # in ticks
    requests: int
    missed: int


def completed_rows(run: Outcome) -> Ints:
    """The rows of the measured requests that completed."""
    return np.flatnonzero(run.completed & run.measured)


def window_numbers(arrival: Ints, window_s: float) -> Ints:
    """Each arrival's window, counted from the earliest arrival."""
    numbers: Ints = arrival - arrival.min()
    numbers //= round(window_s * TICKS_PER_S)
    return numbers


def merged_windows(windows: Ints, fewest: int) -> Ints:
    """Each request's window, as the first of a run of them that holds so many requests.

    A window with too few goes with those after it, and the last such with the one before.
    """
    numbers, place = dense(windows)
    sizes = np.bincount(place, minlength=len(numbers))
    firsts, first, held, left = [], None, 0, len(windows)
    for number, size in zip(numbers.tolist(), sizes.tolist(), strict=True):
        if size and (first is None or min(held, left) >= fewest):
            first, held = number, 0
        firsts.append(first or 0)
        held, left = held + size, left - size
    return np.array(firsts, dtype=np.int64)[place]


def worst_window(run: Outcome, rows: Bools, start: int, window_s: float, fewest: int) -> Window:
    """The window from `start` on with the largest share of misses, after `merged_windows`."""
    if not rows.any():
        return Window(start, 0, 0)
    length = round(window_s * TICKS_PER_S)
    windows = merged_windows((run.arrival[rows] - start) // length, fewest)
    numbers, place = dense(windows)
    requests = np.bincount(place)
    missed = np.bincount(place[~run.met_slo[rows]], minlength=len(requests))
    worst = int(np.argmax(np.where(requests > 0, missed / np.maximum(requests, 1), -1)))
    return Window(start + int(numbers[worst]) * length, int(requests[worst]), int(missed[worst]))


def dense(numbers: Ints) -> tuple[Ints, Ints]:
    """A table that covers these numbers and is about as short, and each number's index in it."""
    if len(numbers) and numbers.max() > len(numbers):
        return np.unique(numbers, return_inverse=True)
    return np.arange(numbers.max(initial=0) + 1), numbers


def busiest(times: Ints, amounts: Ints, length: int) -> tuple[int, int]:
    """The row range whose amounts sum to most within `length` of time. `times` are sorted."""
    so_far = np.zeros(len(times) + 1, np.int64)
    np.cumsum(amounts, out=so_far[1:])

    def best_that_ends_in(rows: slice) -> tuple[int, int, int]:
        firsts = np.searchsorted(times, times[rows] - length, side="left")
        sums = so_far[1:][rows] - so_far[firsts]
        last = int(np.argmax(sums))
        return int(sums[last]), int(firsts[last]), rows.start + last + 1

    return max(map(best_that_ends_in, pieces(len(times))), key=lambda best: best[0])[1:]


def lags(run: Outcome, logged: Ints) -> bool:
    """Whether the requests of some window were sent much later than at these times."""
    length = min(USUAL_WINDOW_S * TICKS_PER_S, int(np.ptp(logged)))
    place = dense(window_numbers(logged, USUAL_WINDOW_S))[1]
    lag = np.bincount(place, run.arrival - logged) / np.maximum(np.bincount(place), 1)
    return bool(lag.max() > _MOST_BACKLOG * length)


def is_overloaded(run: Outcome, traffic: Traffic, target: Target) -> bool:
    """Whether requests come faster than they are served. A closed loop bounds its own queue."""
    rows = run.completed
    if traffic.load.sessions:  # its users may get no further than the rows of the warm-up
        rows &= run.measured
    else:
        rows[: traffic.trace.lead_in] = False
    if run.falls_behind:
        return True
    if rows.sum() < 4 or traffic.load.clients:
        return False
    wait = _waits(run, traffic, target)[rows]
    arrival = run.arrival[rows]
    if (arrival[1:] < arrival[:-1]).any():
        order = np.argsort(arrival, kind="stable")
        arrival, wait = arrival[order], wait[order]
    limit = target.slo.ttft_s * TICKS_PER_S

    place = window_numbers(arrival, USUAL_WINDOW_S)
    # Clients who wait send less as the queue grows, so it stands still where it would have grown.
    backlog_s = 0 if traffic.clients_wait else _MOST_BACKLOG * USUAL_WINDOW_S
    is_long = wait > max(limit, backlog_s * TICKS_PER_S)
    sizes, long = np.bincount(place), np.bincount(place[is_long], minlength=place[-1] + 1)
    del place
    if (2 * long > np.maximum(sizes, LEAST_IN_WINDOW)).any():
        return True

    _, second, _, last = (float(quarter.mean()) for quarter in np.array_split(wait, 4))
    # Uneven load, or a queue that is not FCFS, hides the growth, but not the backlog at the end.
    backlog = int((arrival + wait).max() - arrival[-1])
    falls_behind = backlog > max(limit, _MOST_BACKLOG * int(arrival[-1] - arrival[0]))
    is_growing = last > max(limit, 2 * second) and backlog > limit
    return is_growing or (falls_behind and max(last, wait.mean().item()) > limit)


def _waits(run: Outcome, traffic: Traffic, target: Target) -> Floats:
    """Each request's wait in ticks, scaled down if its class has a longer TTFT limit."""
    waits, limits_s = np.empty(len(run.queue)), traffic.limits_s(target)[0]
    for rows in pieces(len(waits)):
        wait = run.queue[rows] + run.transfer[rows]
        waits[rows] = np.minimum(wait, wait * (target.slo.ttft_s / limits_s[rows]))
    return waits

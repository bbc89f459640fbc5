"""A run over windows of time: its worst attainment, its peak, and whether it keeps up."""

from typing import NamedTuple

import numpy as np

from kvreplay.arrays import Ints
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


def completed_rows(run: Outcome, warmup: int) -> Ints:
    return np.flatnonzero(run.completed[warmup:]) + warmup


def window_numbers(arrival: Ints, window_s: float) -> Ints:
    """From the earliest of these arrivals."""
    numbers: Ints = (arrival - arrival.min()) // round(window_s * TICKS_PER_S)
    return numbers


def worst_window(run: Outcome, rows: Ints, start: int, window_s: float, least: int = 1) -> Window:
    """Of those from `start` on in which at least so many of these requests arrive."""
    length = round(window_s * TICKS_PER_S)
    place = (run.arrival[rows] - start) // length
    if len(rows) and place.max() > len(rows):  # most windows are empty
        numbers, place = np.unique(place, return_inverse=True)
    else:
        numbers = np.arange(len(rows) + 1)
    requests, missed = np.bincount(place), np.bincount(place, ~run.met_slo[rows])
    if not (requests >= least).any():
        return Window(start, 0, 0)
    worst = int(np.argmax(np.where(requests >= least, missed / np.maximum(requests, 1), -1)))
    return Window(start + int(numbers[worst]) * length, int(requests[worst]), int(missed[worst]))


def busiest(times: Ints, amounts: Ints, length: int) -> tuple[int, int]:
    """The rows, from and until, that sum to most within so many ticks. `times` are in order."""
    so_far = np.concatenate(([0], np.cumsum(amounts)))
    firsts = np.searchsorted(times, times - length, side="left")
    last = int(np.argmax(so_far[1:] - so_far[firsts]))
    return int(firsts[last]), last + 1


def is_overloaded(run: Outcome, traffic: Traffic, target: Target) -> bool:
    """Whether requests come faster than they are served. A closed loop bounds its own queue."""
    rows = completed_rows(run, traffic.trace.lead_in)
    if len(rows) < 4 or traffic.load.clients:
        return False
    rows = rows[np.argsort(run.arrival[rows], kind="stable")]
    arrival, wait = run.arrival[rows], run.queue[rows] + run.transfer[rows]
    wait = np.minimum(wait, wait * (target.slo.ttft_s / traffic.limits_s(target)[0][rows]))
    limit = target.slo.ttft_s * TICKS_PER_S

    place = window_numbers(arrival, USUAL_WINDOW_S)
    is_long = wait > max(limit, _MOST_BACKLOG * USUAL_WINDOW_S * TICKS_PER_S)
    if (2 * np.bincount(place, is_long) > np.maximum(np.bincount(place), LEAST_IN_WINDOW)).any():
        return True

    _, second, _, last = (float(quarter.mean()) for quarter in np.array_split(wait, 4))
    # Uneven load, or a queue that is not FCFS, hides the growth, but not the backlog at the end.
    backlog = int((arrival + wait).max() - arrival[-1])
    falls_behind = backlog > max(limit, _MOST_BACKLOG * int(arrival[-1] - arrival[0]))
    is_growing = last > max(limit, 2 * second) and backlog > limit
    return is_growing or (falls_behind and max(last, wait.mean().item()) > limit)

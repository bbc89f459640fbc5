"""Arrival times for requests that the trace does not place on a common clock."""

from graphlib import CycleError, TopologicalSorter

import numpy as np

from kvreplay.arrays import MISSING, Bools, Ints, Waits, row_before
from kvreplay.errors import DataError
from kvreplay.trace.limits import MAX_TIME_NS
from kvreplay.trace.model import NONE, Trace
from kvreplay.trace.options import TraceOptions
from kvreplay.trace.read.log import Log
from kvreplay.trace.read.rows import RowFaults, Rows, column_list
from kvreplay.words.formatting import first_few
from kvreplay.words.notices import notice

DEFAULT_RATE = 1.0
_TOO_LONG = "the arrivals span more than 146 years; check --time-unit and --rate"
_FINE_TICK_NS = 10**7
_BATCH_TICK_NS = 30 * 10**9  # from this tick up, ties may be a timer's batches
_FEWEST_TICKS = 5
_MOST_STAGES = 100  # of a benchmark's ramp
_LONGEST_TICK_NS = 600 * 10**9
_YEAR_NS = 365 * 86400 * 10**9


def place_arrivals(
    rows: Rows, conversation: Ints, named: Waits | None, options: TraceOptions, faults: RowFaults
) -> float | None:
    """Give every row a time, after those that it names. The rows are in file order.

    Returns the rate of the conversations' starts, if they were all drawn.
    """
    rate, log = options.rate or DEFAULT_RATE, faults.log
    floating = rows.pop("unclocked", np.zeros(len(conversation), dtype=np.bool_))
    if (rows["time"] == MISSING).any() or (named and _is_out_of_order(rows, named)):
        floating |= _follow_delays(rows, conversation, named, round(1e9 / rate), faults)
    if options.rate is not None:
        floating[:] = True
    if floating.any():
        count = _start_at_random(rows["time"], conversation, floating, rate, options.seed)
        model = f"conversations start at random (Poisson), {rate:g} a second, seed {options.seed}"
        why = "--rate is given" if options.rate else "the trace has no common clock"
        log.note(notice("arrivals_made_up", rate=rate), f"{why}, so {model}")
        is_told = any(each.code == "times_not_read" for each in log.notices)
        if options.rate is None and count > 1 and not is_told:
            log.warn(notice("no_common_clock"))
    if int(rows["time"].max()) - int(rows["time"].min()) >= MAX_TIME_NS:
        raise DataError(_TOO_LONG)
    return rate if floating.all() else None


def _is_out_of_order(rows: Rows, named: Waits) -> bool:
    time, (request, other, _, _) = rows["time"], named
    return "not_before" in rows or bool((time[request] < time[other] + (other >= request)).any())


def _follow_delays(
    rows: Rows, conversation: Ints, named: Waits | None, default_gap_ns: int, faults: RowFaults
) -> Bools:
    """Put each row after those that it names or, if it has no time, after the one before it.

    Returns whether each row's conversation began with no time.
    """
    time, before = rows["time"].tolist(), row_before(conversation).tolist()
    delays, took, floors = (column_list(rows, key) for key in ("delay", "e2e", "not_before"))
    floating, waits = np.zeros(len(time), dtype=np.bool_), named.by_request() if named else {}
    for row in np.flatnonzero(rows["time"] == MISSING).tolist():
        if row not in waits and before[row] == NONE:
            time[row], floating[row] = 0, True
        elif row not in waits:
            waits[row] = [(before[row], delays[row], False)]
    moved, delays_used = 0, set[bool]()
    for row in _in_order(waits, faults):
        is_untimed, logged = time[row] == MISSING, time[row]
        for other, delay, from_send in waits[row]:
            gap = max(delay, 0) if floors[row] > 0 else 0
            if is_untimed:
                gap = default_gap_ns if delay == MISSING else delay
                gap += 0 if from_send else max(took[other], 0)
                delays_used.add(delay != MISSING)
            # Sorting keeps the file's order among equal times.
            time[row] = max(time[row], time[other] + max(gap, other > row))
        if time[row] >= MAX_TIME_NS:
            raise DataError(_TOO_LONG)
        moved += not is_untimed and floors[row] <= 0 and time[row] > logged + len(time)
    for has_delay in sorted(delays_used):
        faults.log.warn(notice("delay_from_arrival" if has_delay else "turn_gaps_unknown"))
    if moved:
        why = "the trace has them arrive before a request that they name"
        faults.log.note(notice("moved_after_waits", count=moved), why)
    rows["time"] = np.array(time, dtype=np.int64)
    return np.isin(conversation, conversation[floating])


def _in_order(waits: dict[int, list[tuple[int, int, bool]]], faults: RowFaults) -> list[int]:
    """The rows that wait, each after those that it waits for."""
    if all(other < row for row, own in waits.items() for other, _, _ in own):
        return sorted(waits)
    graph = {row: [other for other, _, _ in own] for row, own in waits.items()}
    try:
        return [row for row in TopologicalSorter(graph).static_order() if row in waits]
    except CycleError as error:
        first, *others = error.args[1][:0:-1]
        through = f", through {first_few([faults.within(row) for row in others], 4)}"
        raise faults.error(first, f"it waits for itself{through if others else ''}") from None


def _start_at_random(time: Ints, conversation: Ints, which: Bools, rate: float, seed: int) -> int:
    """Move whole conversations, in the order in which they began, to Poisson starts."""
    moved = np.flatnonzero(which)
    moved = moved[np.argsort(time[moved], kind="stable")]
    _, first, group = np.unique(conversation[moved], return_index=True, return_inverse=True)
    start_ns = np.empty(len(first), dtype=np.int64)
    longest_ns = int(time[moved[-1]]) - int(time[moved[0]])
    start_ns[np.argsort(first)] = _poisson_starts_ns(len(first), rate, seed, longest_ns)
    time[moved] += (start_ns - time[moved[first]])[group]
    return len(first)


def _poisson_starts_ns(count: int, rate: float, seed: int, longest_ns: int) -> Ints:
    gaps_s = -np.log1p(-np.random.default_rng(seed).random(count)) / rate
    starts_s = np.cumsum(gaps_s) - gaps_s[0]
    if starts_s[-1] * 1e9 + longest_ns >= MAX_TIME_NS:
        raise DataError(_TOO_LONG)
    starts_ns: Ints = np.rint(starts_s * 1e6).astype(np.int64) * 1000
    return starts_ns


def redrawn_arrivals_ns(trace: Trace, rate: float, seed: int) -> Ints:
    """The arrivals that reading with this seed would give. Conversations keep their order."""
    _, first = np.unique(trace.conversation, return_index=True)
    within_ns = trace.arrival_ns - trace.arrival_ns[first][trace.conversation]
    starts_ns = _poisson_starts_ns(len(first), rate, seed, int(within_ns.max()))
    arrival_ns: Ints = starts_ns[trace.conversation] + within_ns
    return arrival_ns


def _are_bursts(steps: Ints, tick_ns: int, sizes: Ints) -> bool:
    """A benchmark's bursts come at any times, or in set sizes. A clock cuts traffic by chance."""
    ticks = steps / tick_ns
    is_on_the_tick = np.abs(ticks - np.rint(ticks)) < 0.02
    changes = np.sign(np.diff(sizes))
    keeps_its_size = (changes == 0).mean() > 0.75
    ways = changes[changes != 0]  # by chance, two in three are unlike the one before
    is_a_ramp = len(sizes) <= _MOST_STAGES and np.count_nonzero(np.diff(ways)) < len(ways) / 4
    is_few = len(sizes) < _FEWEST_TICKS
    return bool(is_few or is_on_the_tick.mean() < 0.8 or keeps_its_size or is_a_ramp)


def check_ticks(arrival_ns: Ints, spread: bool | None, log: Log) -> Ints:
    """Ties share their tick evenly: with `spread`, or by default if the clock is coarse."""
    is_step = arrival_ns[1:] > arrival_ns[:-1]
    steps = np.diff(arrival_ns)[is_step]
    tied = len(is_step) - len(steps)
    if len(steps) and steps.max() > _YEAR_NS:
        log.warn(notice("year_long_gap"))
    if not len(steps):
        if tied >= 10 or (tied and spread):
            log.warn(notice("all_at_once"))
        return arrival_ns
    is_coarse = tied >= max(10, len(arrival_ns) // 5)
    if spread is False or not (is_coarse or (spread and tied)):
        return arrival_ns
    tick_ns = int(np.quantile(steps, 0.25, method="lower"))  # light traffic skips most ticks
    firsts = np.flatnonzero(np.concatenate([[True], is_step]))
    sizes = np.diff(firsts, append=len(arrival_ns))
    if not spread:
        if tick_ns > _LONGEST_TICK_NS:
            log.warn(notice("clock_too_coarse", tick_s=tick_ns / 1e9))
        if not _FINE_TICK_NS < tick_ns <= _LONGEST_TICK_NS or _are_bursts(steps, tick_ns, sizes):
            return arrival_ns
        if tick_ns >= _BATCH_TICK_NS:
            log.warn(notice("ties_may_be_batches", tick_s=tick_ns / 1e9))
    why = (
        "from --spread-ties" if spread else "many requests tie, and --no-spread-ties keeps them so"
    )
    log.note(notice("ties_spread", tick_s=tick_ns / 1e9), f"{why}; that is the clock's usual tick")
    share_ns = np.minimum(np.append(steps, tick_ns), tick_ns) // sizes
    gaps_ns = np.repeat(share_ns, sizes)
    gaps_ns[firsts] = np.append(arrival_ns[0], steps - (share_ns * (sizes - 1))[:-1])
    return np.cumsum(gaps_ns, out=gaps_ns)

"""Arrival times for requests that the trace does not place on a common clock."""

import numpy as np

from kvreplay.arrays import MISSING, Bools, Ints
from kvreplay.errors import DataError
from kvreplay.trace.limits import MAX_TIME_NS
from kvreplay.trace.model import NONE, Trace
from kvreplay.trace.options import TraceOptions
from kvreplay.trace.read.conversations import row_before
from kvreplay.trace.read.log import Log
from kvreplay.trace.read.rows import Rows
from kvreplay.words.formatting import format_seconds

DEFAULT_RATE = 1.0
_RANDOM_STARTS = "Poisson starts"  # how the note of them begins
# How some warnings end. They are known by their text, as that is all that a Parquet trace stores.
SET_A_RATE = "; --rate sets it"
GIVE_A_RATE = "; --rate gives them random arrivals"
FOLLOW_TURNS = "; --follow-turns waits for the reply"
_TOO_LONG = "the arrivals span more than 146 years; check --time-unit and --rate"
_YEAR_NS = 365 * 86400 * 10**9


def has_drawn_starts(trace: Trace) -> bool:
    return any(note.startswith(_RANDOM_STARTS) for note in trace.notes)


def place_arrivals(rows: Rows, conversation: Ints, options: TraceOptions, log: Log) -> None:
    """Give every row a time. `conversation` labels the rows, which are in file order."""
    rate = options.rate or DEFAULT_RATE
    floating = rows.pop("unclocked", np.zeros(len(conversation), dtype=np.bool_))
    if (rows["time"] == MISSING).any():
        floating |= _follow_delays(rows, conversation, round(1e9 / rate), log)
    if options.rate is not None:
        floating[:] = True
    if floating.any():
        count = _start_at_random(rows["time"], conversation, floating, rate, options.seed)
        model = f"conversations start at random (Poisson), {rate:g} a second, seed {options.seed}"
        why = "--rate is given" if options.rate else "the trace has no common clock"
        log.note(f"{_RANDOM_STARTS} at {rate:g}/s", f"{why}, so {model}")
        if options.rate is None and count > 1:
            log.warn(f"the trace has no common clock, so {model}{SET_A_RATE}")
    if int(rows["time"].max()) - int(rows["time"].min()) >= MAX_TIME_NS:
        raise DataError(_TOO_LONG)


def _follow_delays(rows: Rows, conversation: Ints, default_gap_ns: int, log: Log) -> Bools:
    """Put each row without a time after the one before it. Says whose first turn had no time."""
    time, before = rows["time"].tolist(), row_before(conversation).tolist()
    delays = rows["delay"].tolist() if "delay" in rows else [MISSING] * len(time)
    floating = np.zeros(len(time), dtype=np.bool_)
    for row in np.flatnonzero(rows["time"] == MISSING).tolist():
        if before[row] == NONE:
            time[row], floating[row] = 0, True
            continue
        gap = default_gap_ns if delays[row] == MISSING else delays[row]
        time[row], floating[row] = time[before[row]] + gap, floating[before[row]]
        if time[row] >= MAX_TIME_NS:
            raise DataError(_TOO_LONG)
        if delays[row] == MISSING:
            log.warn(f"turns with no time or delay arrive {format_seconds(gap / 1e9)} apart")
        else:
            log.warn(
                "a turn with a delay and no time arrives that long after the previous turn "
                f"arrives, as the reply's end is unknown{FOLLOW_TURNS}"
            )
    rows["time"] = np.array(time, dtype=np.int64)
    return floating


def _start_at_random(time: Ints, conversation: Ints, which: Bools, rate: float, seed: int) -> int:
    """Move whole conversations, in the order in which they began, to Poisson starts."""
    moved = np.flatnonzero(which)
    moved = moved[np.argsort(time[moved], kind="stable")]
    _, first, group = np.unique(conversation[moved], return_index=True, return_inverse=True)
    gaps_s = -np.log1p(-np.random.default_rng(seed).random(len(first))) / rate
    starts_s = np.cumsum(gaps_s) - gaps_s[0]
    if starts_s[-1] * 1e9 + (int(time[moved[-1]]) - int(time[moved[0]])) >= MAX_TIME_NS:
        raise DataError(_TOO_LONG)
    start_ns = np.empty(len(first), dtype=np.int64)
    start_ns[np.argsort(first)] = np.rint(starts_s * 1e6).astype(np.int64) * 1000
    time[moved] += (start_ns - time[moved[first]])[group]
    return len(first)


def check_ticks(arrival_ns: Ints, spread: bool, log: Log) -> Ints:
    """Warn of a coarse clock or a stray time. With `spread`, ties share their tick evenly."""
    gaps = np.diff(arrival_ns)
    steps = gaps[gaps > 0]
    tied = len(gaps) - len(steps)
    if len(steps) and steps.max() > _YEAR_NS:
        log.warn("no request arrives for over a year; check for stray times, and --time-unit")
    if not len(steps):
        if tied >= 10 or (tied and spread):
            log.warn(f"all requests arrive at once{GIVE_A_RATE}")
        return arrival_ns
    is_coarse = tied >= max(10, len(arrival_ns) // 5)
    if not (is_coarse or (spread and tied)):
        return arrival_ns
    tick_ns = int(np.partition(steps, (len(steps) - 1) // 2)[(len(steps) - 1) // 2])
    tick = format_seconds(tick_ns / 1e9)
    firsts = np.flatnonzero(np.concatenate([[True], gaps > 0]))
    sizes = np.diff(firsts, append=len(arrival_ns))
    if not spread:
        if tick_ns > 10**7:
            log.warn(
                f"the clock ticks about every {tick}, and up to {sizes.max():,} requests tie, "
                "which inflates queueing; --spread-ties spreads them out"
            )
        return arrival_ns
    log.note(f"ties spread over {tick}", "from --spread-ties; that is the clock's usual tick")
    share_ns = np.minimum(np.append(steps, tick_ns), tick_ns) // sizes
    rank = np.arange(len(arrival_ns)) - np.repeat(firsts, sizes)
    spread_ns: Ints = arrival_ns + rank * np.repeat(share_ns, sizes)
    return spread_ns

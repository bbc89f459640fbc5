"""A file's times as nanoseconds."""

from collections.abc import Sequence

import numpy as np

from kvreplay.arrays import MISSING, Bools, Floats, Ints
from kvreplay.trace.limits import EPOCH_NS, MAX_TIME_NS
from kvreplay.trace.options import NS_PER_UNIT, TraceOptions
from kvreplay.trace.read.formats.format import unit_in_name
from kvreplay.trace.read.formats.native import NATIVE
from kvreplay.trace.read.log import Log
from kvreplay.trace.read.rows import FileRows, select
from kvreplay.trace.read.serial_dates import numbers_as_dates
from kvreplay.trace.read.stored import IN_MS_KEY
from kvreplay.words.notices import notice

# Seconds read as milliseconds give a short, fast trace: over this rate, within this duration.
_TOO_FAST = ((0, 1), (100, 10), (1000, 100))  # requests a second, seconds
_LONGEST_IN_SECONDS = 31 * 86400
_FEWEST_TO_JUDGE = 10  # requests
_UNIT_NAMES = {
    "ns": "nanoseconds",
    "us": "microseconds",
    "ms": "milliseconds",
    "s": "seconds",
    "min": "minutes",
    "h": "hours",
    "d": "days",
}


def settle_times(source: FileRows, options: TraceOptions) -> None:
    """Turn `time` into nanoseconds, and reject the rows that should have one and do not."""
    rows, layout = source.rows, source.format
    assert layout is not None
    follows = rows.pop("follows") != MISSING if "follows" in rows else np.False_
    if "time" in rows and follows.any():
        rows["time"] = np.where(follows, MISSING, rows["time"])
    timed = rows["time"] != MISSING if "time" in rows else np.zeros(len(rows["place"]), np.bool_)
    if not (layout.common_clock and timed.any()):
        rows["unclocked"] = np.ones(len(timed), dtype=np.bool_)
    name = source.time_column
    if not timed.any():
        rows["time"] = np.full(len(timed), MISSING)
        if source.likely_time:
            source.file.log.warn(notice("times_not_read", name=source.likely_time[:40]))
        return

    whole, fraction = rows["time"], rows.pop("time_fraction", None)
    is_ns = rows.pop("time_is_ns", np.zeros(len(whole), dtype=np.bool_))
    numeric = timed & ~is_ns
    too_large = np.zeros(len(whole), dtype=np.bool_)
    if numeric.any() and not unit_in_name(str(name)):
        chosen = slice(None) if numeric.all() else numeric
        parts = whole[chosen], np.zeros(1) if fraction is None else fraction[chosen]
        if found := numbers_as_dates(*parts, options.unit, layout.name == "azure"):
            dates_ns, kind = found
            source.file.log.note(notice("dates_as_numbers", kind=kind), f"{name} has their size")
            rows["time"] = whole = whole.copy()
            whole[numeric], is_ns, numeric = dates_ns, timed, np.zeros_like(numeric)
    if numeric.any():
        has_fractions = fraction is not None and bool(fraction.any())
        unit = _unit(source, whole if numeric.all() else whole[numeric], has_fractions, options)
        source.time_units.add(unit)
        scale = NS_PER_UNIT[unit]
        most = MAX_TIME_NS // scale
        too_large = numeric & ((whole >= most) | (whole <= -most))
        ns = whole * scale
        ns += _origins_ns(source, scale)
        if fraction is not None:
            ns += _fraction_ns(whole, fraction, scale)
        rows["time"] = ns if numeric.all() else np.where(numeric, ns, whole)
        _reject(source, too_large, f"{name} is past 146 years in {unit}; --time-unit sets the unit")
    if is_ns.any():
        source.file.log.explain("times need no unit", f"{name} holds dates or durations")
        stray = numeric & ~too_large & (rows["time"] < EPOCH_NS[0])
        _reject(source, stray, f"{name} is a number; expected a date, as in other rows")
        too_large |= stray
    # A later turn of a session may give its delay in place of a time.
    untimed = ~timed & ~follows
    if untimed.any() and "delay" in rows and "session" in rows and layout.common_clock:
        untimed &= (rows["delay"] == MISSING) | (rows["session"] == MISSING)
    if "waits" in rows:
        untimed &= rows["waits"] == MISSING
    _reject(source, untimed, f"{name} is missing or null, though other rows have one")
    if (too_large | untimed).any():
        select(rows, ~(too_large | untimed))


def _reject(source: FileRows, which: Bools, cause: str) -> None:
    if which.any():
        source.file.reject(source.rows["place"][which.argmax()], cause, int(which.sum()))


def _unit(source: FileRows, times: Ints, has_fractions: bool, options: TraceOptions) -> str:
    assert source.format is not None
    log, name = source.file.log, str(source.time_column)
    is_known = "timestamp" not in options.renamed_fields() and not source.format.from_epoch
    usual = source.format.time_unit if is_known else None
    since_epoch = _epoch_unit(times)
    if options.unit:
        unit, reason = options.unit, "from --time-unit"
        if source.format is NATIVE and unit != "ns":
            log.warn(notice("time_unit_on_converted", unit=unit))
    elif named := unit_in_name(name):
        unit, reason = named, f"the name {name} says so"
    elif since_epoch:
        unit, reason = since_epoch, f"{name} is the size of a date since the epoch"
        if usual and NS_PER_UNIT[unit] > NS_PER_UNIT[usual]:
            log.warn(
                notice(
                    "epoch_unit",
                    column=name,
                    unit=_UNIT_NAMES[unit],
                    format=source.format.name,
                    usual=_UNIT_NAMES[usual],
                )
            )
    elif usual == "ms" and IN_MS_KEY in source.unused_columns:
        unit, reason = usual, "`kvreplay convert` wrote them so"
    elif usual:
        unit, reason = usual, f"as usual for {source.format.name}'s {name}"
        source.time_unit_is_usual = True
    else:
        unit = source.format.time_unit or "ms"
        reason = f"a guess, as nothing says what {name} counts"
        if has_fractions or times.any():  # 0 is the same in every unit
            log.warn(notice("time_unit_unknown", column=name))
    log.note(notice("time_unit", unit=_UNIT_NAMES[unit]), reason)
    return unit


def _epoch_unit(times: Ints) -> str | None:
    """The unit in which these would be dates of this century, if there is one."""
    least, most = int(times.min()), int(times.max())
    for unit in ("s", "ms", "us", "ns"):
        low, high = (bound // NS_PER_UNIT[unit] for bound in EPOCH_NS)
        if most < low or least >= high:
            continue
        # One stray 0 must not change the unit of the rest. A long relative trace passes through
        # these values too, but it has many on the way up.
        inside = np.count_nonzero((low <= times) & (times < high))
        on_the_way = np.count_nonzero((low // 1000 < times) & (times < low))
        if 2 * inside > len(times) and not on_the_way:
            return unit
    return None


def _fraction_ns(whole: Ints, fraction: Floats, scale: int) -> Ints:
    """Rounded to the digits that a float of that size holds: 1800000000.4 is not ...400000095."""
    precision_ns = np.spacing(np.abs(whole.astype(np.float64)) + 1) * scale
    step_ns = 10 ** np.clip(np.ceil(np.log10(precision_ns)), 0, 9)
    return np.asarray(np.rint(fraction * scale / step_ns) * step_ns, dtype=np.int64)


def _origins_ns(source: FileRows, scale: int) -> Ints | int:
    """What to add to sub-agents' times: nothing if, all through the file, they are absolute."""
    origin, early = source.rows.pop("origin", None), source.rows.pop("early", None)
    if origin is None or early is None or not origin.any():
        return 0
    if not early.any():
        source.file.log.note(
            notice("subagent_times", kind="absolute"), "no request comes before its sub-agent"
        )
        return 0
    source.file.log.note(
        notice("subagent_times", kind="relative"),
        "otherwise some requests would come before their sub-agent",
    )
    if np.abs(origin).max() * scale >= MAX_TIME_NS / 2:
        raise source.file.error("a sub-agent starts more than 70 years into its conversation")
    return np.asarray(np.rint(origin * scale), dtype=np.int64)


def check_pace(files: Sequence[FileRows], log: Log) -> None:
    """A format's usual unit does not hold where it gives a pace that real traffic has not."""
    usual = [one for one in files if one.time_unit_is_usual and "unclocked" not in one.rows]
    times = [one.rows["time"] for one in usual]
    time = times[0] if len(times) == 1 else np.concatenate([np.empty(0, np.int64), *times])
    if len(time) and time.min() == MISSING:
        time = time[time != MISSING]
    unit = str(usual and usual[0].format and usual[0].format.time_unit)
    if other := likelier_unit(time, unit):
        span_s = float(np.ptp(time)) / 1e9
        log.warn(
            notice(
                "implausible_pace",
                column=usual[0].time_column,
                count=len(time),
                span_s=span_s,
                other_span_s=span_s * NS_PER_UNIT[other] / NS_PER_UNIT[unit],
                flags=f"--time-unit {unit} or --time-unit {other}",
                unit=_UNIT_NAMES[unit],
                other=_UNIT_NAMES[other],
            )
        )


def likelier_unit(time_ns: Ints, unit: str) -> str | None:
    """Another unit that these times may well have counted, if they were read in this one."""
    if len(time_ns) < _FEWEST_TO_JUDGE or not (span_s := float(np.ptp(time_ns)) / 1e9):
        return None
    rate, units = len(time_ns) / span_s, list(_UNIT_NAMES)
    if span_s > 365 * 86400 or (span_s > 86400 and rate < 1 / 120):
        return units[max(units.index(unit) - 1, 0)]
    if NS_PER_UNIT[unit] >= NS_PER_UNIT["s"]:
        return None
    is_too_fast = any(rate > least and span_s < most for least, most in _TOO_FAST)
    if not is_too_fast and (rate > 1000 or 1000 * span_s < _LONGEST_IN_SECONDS):
        # A clock ticks in milliseconds or in microseconds. Tenths and hundredths are of seconds.
        fractions_ns = time_ns % NS_PER_UNIT[unit]
        is_too_fast = bool(fractions_ns.any()) and (rate > 1000 or not (fractions_ns % 10**4).any())
    return units[units.index(unit) + 1] if is_too_fast else None

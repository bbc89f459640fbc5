"""A window of a simulation in the Trace Event format, which Perfetto opens.

Each replica of each layout is a process. Its first thread holds its steps; the others are lanes
of requests, so that no two slices of a thread overlap unless one lies within the other.
"""

import heapq
import json
from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from kvreplay.arrays import Ints
from kvreplay.config.time_window import TimeWindow
from kvreplay.errors import UsageError
from kvreplay.evaluate.run import Evaluation
from kvreplay.evaluate.summary import SCHEMA_VERSION, Serving
from kvreplay.files.saved import TIMELINE_START
from kvreplay.serving.clock import LAST_TICK, TICKS_PER_MS, TICKS_PER_NS, TICKS_PER_S
from kvreplay.serving.spec import Outcome
from kvreplay.trace.model import Trace
from kvreplay.words.formatting import format_seconds

# A browser holds not many more.
_MOST_STEPS_AND_REQUESTS = 1_000_000
_STEPS_THREAD = 1

Event = dict[str, Any]


class _Slice(NamedTuple):
    name: str
    start: int
    end: int


class _Visit(NamedTuple):
    """A request's time on one replica."""

    start: int
    end: int
    replica: int
    request: int
    phases: list[_Slice]


def timeline_text(result: Evaluation, window: TimeWindow) -> Iterator[str]:
    """The JSON, in pieces. Steps and requests that overlap the window are there whole."""
    runs = result.outcomes
    requests = {layout: _requests_in(run, window) for layout, run in runs.items()}
    events = sum(len(run.steps) + len(requests[layout]) for layout, run in runs.items())
    span = f"--timeline {window.from_s:g}s:{window.until_s:g}s"
    if events == 0:
        last = max(int(max(run.finish.max(), run.arrival.max())) for run in runs.values())
        raise UsageError(
            f"{span}: nothing happens in that window; the simulation runs from 0 s to "
            f"{format_seconds(last / TICKS_PER_S)}"
        )
    if events > _MOST_STEPS_AND_REQUESTS:
        raise UsageError(
            f"{span} holds {events:,} steps and requests, and the limit is "
            f"{_MOST_STEPS_AND_REQUESTS:,}: shorten the window, or name one --layout"
        )
    yield f'{TIMELINE_START}{SCHEMA_VERSION}}},"displayTimeUnit":"ms","traceEvents":['
    first_process, separator = 1, "\n"
    for layout in result.summary.serving:
        run, rows = runs[layout.layout], requests[layout.layout]
        for event in _events(layout, run, rows, result.traffic.trace):
            event["pid"] += first_process
            yield separator + json.dumps(event, separators=(",", ":"))
            separator = ",\n"
        first_process += len(run.compute_bound) + 1
    yield "\n]}\n"


def _requests_in(run: Outcome, window: TimeWindow) -> Ints:
    start, end = (min(round(seconds * TICKS_PER_S), LAST_TICK) for seconds in window)
    rejected_within = ~run.completed & (run.arrival >= start)
    return np.flatnonzero((run.arrival < end) & ((run.finish > start) | rejected_within))


def _events(layout: Serving, run: Outcome, rows: Ints, trace: Trace) -> Iterator[Event]:
    """A layout's events, with a replica's index for `pid`. Unserved requests get one more."""
    places = [count() for _ in layout.pools]
    names = [f"{layout.pools[pool].role} {next(places[pool])}" for pool in run.pool.tolist()]
    unserved = " or ".join(n for n in ("rejected", "shed", "aborted") if getattr(layout, n))
    for replica, name in enumerate(names):
        if run.number[replica] < 0:
            continue
        label = f"{layout.layout}: {name.replace('colocated', 'replica')}"
        yield _name("process", replica, 0, label)
        yield _name("thread", replica, _STEPS_THREAD, "steps")
    yield from _steps(run)
    served = run.completed[rows]
    yield from _lanes(run, rows[served], trace)
    if not served.all():
        yield _name("process", len(names), 0, f"{layout.layout}: {unserved}")
    for row in rows[~served].tolist():
        instant = {"ph": "i", "s": "t", "ts": _microseconds(int(run.arrival[row]))}
        place = {"pid": len(names), "tid": _STEPS_THREAD, "cat": "request"}
        yield instant | place | {"name": f"request {row}", "args": _lengths(trace, row)}


def _steps(run: Outcome) -> Iterator[Event]:
    for row, requests in zip(run.steps.tolist(), run.step_requests, strict=True):
        replica, start, end, repeats, decodes, prefill_tokens, memory_bound = row
        parts = [name for name, work in (("prefill", prefill_tokens), ("decode", decodes)) if work]
        details = {
            "steps": repeats,
            "decodes": decodes,
            "prefill_tokens": prefill_tokens,
            "bound": "memory" if memory_bound else "compute",
            "requests": requests,
        }
        step = _Slice(" + ".join(parts), start, end)
        yield _complete(step, "step", replica, _STEPS_THREAD) | {"args": details}


def _lanes(run: Outcome, rows: Ints, trace: Trace) -> Iterator[Event]:
    visits = sorted(visit for row in rows.tolist() for visit in _visits(run, row))
    lanes: dict[int, list[tuple[int, int]]] = {}  # a replica's heap of (free from, thread)
    for start, end, replica, row, phases in visits:
        busy = lanes.setdefault(replica, [])
        if busy and busy[0][0] <= start:
            thread = heapq.heappop(busy)[1]
        else:
            thread = _STEPS_THREAD + 1 + len(busy)
            yield _name("thread", replica, thread, "requests")
        heapq.heappush(busy, (end, thread))
        details = _lengths(trace, row) | {
            "hit_tokens": int(run.cached_tokens[row]),
            "met_slo": bool(run.met_slo[row]),
            "queue_ms": int(run.queue[row]) / TICKS_PER_MS,
            "prefill_ms": int(run.prefill[row]) / TICKS_PER_MS,
            "transfer_ms": int(run.transfer[row]) / TICKS_PER_MS,
        }
        whole = _Slice(f"request {row}", start, end)
        yield _complete(whole, "request", replica, thread) | {"args": details}
        yield from (_complete(p, "phase", replica, thread) for p in phases if p.end > p.start)


def _visits(run: Outcome, row: int) -> list[_Visit]:
    arrival, first_token, finish = (int(t[row]) for t in (run.arrival, run.first_token, run.finish))
    replica, decoder = int(run.replica[row]), int(run.decode_replica[row])
    decode = _Slice("decode", first_token, finish)
    if replica != decoder:  # a migration is drawn as if it came with the first token
        # Each wait is recorded as its sum over the two replicas, so it has no one place in time.
        before = _Slice("to first token", arrival, first_token)
        visits = [_Visit(arrival, first_token, replica, row, [before])]
        if finish > first_token:
            visits.append(_Visit(first_token, finish, decoder, row, [decode]))
        return visits
    admitted = arrival + int(run.queue[row])
    loaded = admitted + int(run.transfer[row])
    prefilled = loaded + int(run.prefill[row])
    phases = [
        _Slice("queue", arrival, admitted),
        _Slice("load KV", admitted, loaded),
        _Slice("prefill", loaded, prefilled),
        _Slice("front end", prefilled, first_token),
        decode,
    ]
    return [_Visit(arrival, finish, replica, row, phases)]


def _lengths(trace: Trace, row: int) -> dict[str, Any]:
    return {
        "input_tokens": int(trace.input_tokens[row]),
        "output_tokens": int(trace.output_tokens[row]),
    }


def _name(kind: str, process: int, thread: int, name: str) -> Event:
    return {
        "ph": "M",
        "name": f"{kind}_name",
        "pid": process,
        "tid": thread,
        "args": {"name": name},
    }


def _complete(part: _Slice, category: str, process: int, thread: int) -> Event:
    # Both ends are rounded to the viewer's nanoseconds first, so that slices that touch still do.
    start_ns, end_ns = part.start // TICKS_PER_NS, part.end // TICKS_PER_NS
    times = {"ts": start_ns / 1000, "dur": (end_ns - start_ns) / 1000}
    return {"ph": "X", "name": part.name, "cat": category, "pid": process, "tid": thread} | times


def _microseconds(ticks: int) -> float:
    return ticks // TICKS_PER_NS / 1000

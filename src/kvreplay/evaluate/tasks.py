"""How long tasks take, and how that divides into the model, the queues and all else."""

from typing import Any, NamedTuple

import numpy as np
from msgspec import structs

from kvreplay.arrays import Bools, Floats, Ints
from kvreplay.evaluate.spreads import cut_off_spread, spread
from kvreplay.evaluate.summary import Spread, TaskFigures
from kvreplay.experiment.traffic import Traffic
from kvreplay.serving.clock import TICKS_PER_S
from kvreplay.serving.spec import Outcome

_FEWEST_ENDED = 20


class TaskTimes(NamedTuple):
    """The columns of `Result.tasks`: an element for each task that sent a request."""

    task: Ints
    conversation: Ints
    requests: Ints  # that were sent
    start_s: Floats
    end_s: Floats
    llm_s: Floats  # with any of its requests under way
    think_s: Floats  # with none
    queue_s: Floats  # the part of llm_s in which they all queued
    unserved: Ints  # requests that were rejected or shed
    measured: Bools  # it began after the warm-up
    ended: Bools  # false if the load ended first


def task_times(traffic: Traffic, run: Outcome) -> TaskTimes:
    conversation, task, rows = traffic.trace.conversation, traffic.task, np.flatnonzero(run.sent)
    rows = rows[np.argsort(task[rows], kind="stable")]
    firsts = np.flatnonzero(np.diff(task[rows], prepend=-1))
    numbers, requests = task[rows[firsts]], np.diff(firsts, append=len(rows))
    sent, done = run.arrival[rows], np.maximum(run.finish, run.arrival)[rows]
    start, end = np.minimum.reduceat(sent, firsts), np.maximum.reduceat(done, firsts)
    own = np.repeat(np.arange(len(firsts)), requests)
    busy, working = (_covered(own, at, done, start, end) for at in (sent, sent + run.queue[rows]))
    return TaskTimes(
        task=numbers,
        conversation=conversation[rows[firsts]],
        requests=requests,
        start_s=start / TICKS_PER_S,
        end_s=end / TICKS_PER_S,
        llm_s=busy / TICKS_PER_S,
        think_s=(end - start - busy) / TICKS_PER_S,
        queue_s=(busy - working) / TICKS_PER_S,
        unserved=np.add.reduceat(~run.completed[rows], firsts),
        measured=np.logical_and.reduceat(run.measured[rows], firsts),
        ended=np.bincount(task)[numbers] == requests,
    )


def _covered(group: Ints, begin: Ints, until: Ints, start: Ints, end: Ints) -> Ints:
    """For each group, which lasts from `start` to `end`, the time that its intervals cover."""
    firsts = np.flatnonzero(np.diff(group, prepend=-1))
    # The nth beginning and the nth end, each in order, bound the same time as the intervals do.
    begin, until = (_sorted_within(group, each) for each in (begin, until))
    gaps = np.maximum(begin - np.roll(until, 1), 0)
    gaps[firsts] = begin[firsts] - start
    covered: Ints = end - start - np.add.reduceat(gaps, firsts)
    return covered


def _sorted_within(group: Ints, values: Ints) -> Ints:
    falls = np.flatnonzero((np.diff(values) < 0) & (np.diff(group) == 0))
    if len(falls):
        values, unsorted = values.copy(), np.flatnonzero(np.isin(group, group[falls]))
        values[unsorted] = values[unsorted][np.lexsort((values[unsorted], group[unsorted]))]
    return values


def task_figures(traffic: Traffic, run: Outcome, e2e_ms: Spread) -> dict[str, Any]:
    """The fields `task_s` and `tasks` of a layout. Tasks with an unserved request are left out."""
    if traffic.agents is None:  # each request is one
        return {"task_s": Spread(**{k: v and v / 1e3 for k, v in structs.asdict(e2e_ms).items()})}
    times = task_times(traffic, run)
    counted = times.measured & (times.unserved == 0)
    seconds = times.end_s - times.start_s
    if not (whole_s := float(seconds[counted].sum())):
        return {}
    llm, queue = (float(each[counted].sum()) / whole_s for each in (times.llm_s, times.queue_s))
    figures = TaskFigures(
        count=int((counted & times.ended).sum()),
        are_conversations=traffic.trace.from_person is None,
        model=llm - queue,
        queue=queue,
        think=max(0.0, 1 - llm),
    )
    is_steady = bool(traffic.load.sessions)
    task_s = _steady_spread(times, run, counted) if is_steady else spread(seconds[counted])
    return {"task_s": task_s, "tasks": figures}


def _steady_spread(times: TaskTimes, run: Outcome, counted: Bools) -> Spread:
    """The run's end cuts off the long tasks most often, so those that ended are no fair sample.

    Where some task outlasts them all, the mean is the time spent in tasks over the number that end,
    as by Little's law.
    """
    first_s, last_s = (end(run.arrival[run.measured]) / TICKS_PER_S for end in (np.min, np.max))
    until_s = np.where(times.ended, times.end_s, np.maximum(times.end_s, last_s))
    seconds, served = (until_s - times.start_s)[counted], times.unserved == 0
    found = cut_off_spread(seconds, times.ended[counted])
    spent_s = (np.clip(until_s, first_s, last_s) - np.clip(times.start_s, first_s, last_s))[served]
    if found.mean is not None and spent_s.max() <= seconds.max() + 1e-6:
        return found
    ending = int((served & times.ended & (first_s < until_s) & (until_s <= last_s)).sum())
    is_known = ending >= _FEWEST_ENDED and found.p50 is not None
    return structs.replace(found, mean=float(spent_s.sum()) / ending if is_known else None)

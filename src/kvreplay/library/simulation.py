"""`kvreplay.Simulation` and `kvreplay.step_seconds`, for those who bring their own loop."""

import os
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import lru_cache
from numbers import Real
from typing import Any, NoReturn, TypeVar, Unpack

from kvreplay.cache.extent import NONE
from kvreplay.config.options import known_options
from kvreplay.cost.options import HardwareOptions
from kvreplay.errors import DataError, UsageError
from kvreplay.evaluate.run import evaluate
from kvreplay.experiment.driven import as_it_ran, class_number, open_cluster, resolve_driven
from kvreplay.experiment.resolve import Draft
from kvreplay.experiment.scenario import Scenario
from kvreplay.library.keywords import RunKeywords, StepKeywords
from kvreplay.library.run import Result, Window, timeline_window
from kvreplay.plugins.interfaces import Cluster, Event, Request, Step
from kvreplay.serving.clock import DAY, LAST_TICK, TICKS_PER_NS, TICKS_PER_S
from kvreplay.serving.events import DECODE_POOL
from kvreplay.serving.replica.timer import StepTimer
from kvreplay.serving.routing.control import ClusterControl, Command
from kvreplay.serving.submitted import Submission
from kvreplay.trace.model import DEFAULT_BLOCK_SIZE
from kvreplay.words.notices import notice

T = TypeVar("T")
_LAST_S = LAST_TICK / TICKS_PER_S


class Simulation:
    """The cluster that `run` simulates, on a clock that you advance. It takes `run`'s options.

    With `tokens`, each token is an event, and no step is skipped. With `forget`, the ids of blocks
    that have left every cache are not kept, so the result's ceiling can be too low.

    >>> simulation = Simulation(model="llama-3.1-8b", gpu="h100", gpus=1)
    >>> request = simulation.submit(1000, 20)
    >>> [event.kind for event in simulation.advance_to(1.0)]
    ['first_token', 'finished']
    """

    def __init__(
        self,
        *,
        tokens: bool = False,
        forget: bool = False,
        timeline: Window | None = None,
        **options: Unpack[RunKeywords],
    ) -> None:
        self._experiment = experiment = resolve_driven(options)
        self._window = timeline_window(timeline, experiment)
        self._events: list[Event] = []
        steps = self._window or (0.0, 0.0)
        self._open = open_cluster(
            experiment, self._events.append, steps, bool(tokens), bool(forget)
        )
        self._is_driven = False
        self._unready: str | None = None  # why it takes no call
        self._result: Result | None = None
        self._control = ClusterControl(
            self._open.cluster, self._open.simulator.shown, None, self._obey
        )

    def __repr__(self) -> str:
        return f"<Simulation: {len(self._open.submitted):,} requests, at {self.now_s:g} s>"

    def __reduce__(self) -> NoReturn:
        raise UsageError("a Simulation cannot be copied or pickled; make a new one")

    @property
    def now_s(self) -> float:
        return self._open.now / TICKS_PER_S

    @property
    def next_event_s(self) -> float | None:
        """Nothing changes before this time. None once no request or transfer is under way."""
        time = self._open.next_time()
        return None if time is None else time // TICKS_PER_NS / 1e9

    @property
    def cluster(self) -> Cluster:
        """What a router's `on_event` sees and can do. A request may be given by its number."""
        return self._control

    def submit(
        self,
        input_tokens: int,
        output_tokens: int,
        block_ids: Iterable[Hashable] = (),
        replica: int | None = None,
        *,
        reply_ids: Iterable[Hashable] = (),
        conversation: Hashable = None,
        tags: Mapping[str, Any] | None = None,
    ) -> int:
        """A request arrives now. Returns its number, which counts from 0.

        It goes to the `replica` with that number if that is active, and otherwise to the router.
        `reply_ids` are for the blocks after its prompt's last full one, so that a next turn hits.
        """
        if conversation is None and self._experiment.router == "sticky":
            raise UsageError("--router sticky needs each request's conversation")
        number = NONE if replica is None else self._prefilling(replica)
        lengths, kind = (input_tokens, output_tokens), class_number(self._experiment, tags)
        given = Submission(*lengths, block_ids, reply_ids, conversation, tags, kind)
        request = self._guarded(lambda: self._open.submit(given, number), DataError)
        self._is_driven |= replica is not None
        return request

    def abort(self, request: int | Request) -> None:
        """It leaves when its step ends. Nothing happens to one that has ended already."""
        row = self._control.row_of(request)
        self._guarded(lambda: self._open.abort(row))

    def advance_to(self, time_s: float) -> list[Event]:
        """Run to that time, to the nearest nanosecond. Returns the events since the last call."""
        is_time = (type(time_s) is float or isinstance(time_s, Real)) and 0 <= time_s <= _LAST_S
        if not is_time or (time := round(float(time_s) * 1e9) * TICKS_PER_NS) < self._open.now:
            raise UsageError(
                f"advance_to: expected seconds from now ({self.now_s:g}) to "
                f"{LAST_TICK // DAY} days, got {time_s!r}"
            )
        self._guarded(lambda: self._open.advance(time))
        events = self._events.copy()
        self._events.clear()
        return events

    def finish(self) -> Result:
        """Run until every request has ended. The result is `run`'s, for what was submitted."""
        if self._result is None:
            if not len(self._open.submitted):
                raise UsageError("finish: no request has been submitted")
            keep = self._experiment.load.reading.keep
            trace, outcome = self._guarded(lambda: self._open.finish(keep))
            self._unready = "it has finished"
            self._events.clear()
            if self._open.has_forgotten:
                trace = trace.noting(notice("ids_forgotten"))
            is_driven = self._is_driven or bool(outcome.aborted.any())
            experiment = as_it_ran(self._experiment, trace, is_driven)
            self._result = Result(evaluate(trace, experiment, outcome=outcome), self._window)
        return self._result

    def _prefilling(self, replica: object) -> int:
        number, cluster = self._control.machine_of(replica), self._open.cluster
        if cluster.fleet.machines[number].role == DECODE_POOL:
            raise UsageError(f"replica {number} decodes; submit to one that prefills")
        return number

    def _obey(self, command: Command) -> Any:
        self._is_driven = True
        return self._guarded(lambda: self._open.obey(command))

    def _guarded(self, call: Callable[[], T], *harmless: type[Exception]) -> T:
        if self._unready:
            raise UsageError(f"this Simulation takes no more calls: {self._unready}")
        self._unready = "one of its own plug-ins is running"
        try:
            answer = call()
        except BaseException as error:
            self._unready = None if isinstance(error, harmless) else f"it stopped at {error!r}"
            raise
        self._unready = None
        return answer


def step_seconds(step: Step, **options: Unpack[StepKeywords]) -> float:
    """How long one replica takes over a step. The options are `run`'s for the model and the GPU.

    >>> 0.005 < step_seconds(Step(decodes=1, decode_context=1000), model="llama-3.1-8b", gpu="h100")
    True
    """
    known = known_options(options, HardwareOptions)
    hardware = HardwareOptions.take(known)
    files = (
        hardware.model,
        os.path.join(hardware.model, "config.json"),
        hardware.gpu,
        hardware.cost,
    )
    stamps = tuple(os.stat(each).st_mtime_ns for each in files if os.path.isfile(each))
    return _timer(hardware, stamps).table_seconds(step)


@lru_cache(maxsize=16)
def _timer(hardware: HardwareOptions, _stamps: object) -> StepTimer:
    experiment = Draft.of(hardware.to_dict()).deployed()
    if experiment.cost_plugin:
        raise UsageError(f"step_seconds: {hardware.cost} is a plug-in; call its seconds instead")
    replica = Scenario(experiment, DEFAULT_BLOCK_SIZE).first
    return StepTimer(replica.cost.table(), replica.deployment.rank_batch_tokens)

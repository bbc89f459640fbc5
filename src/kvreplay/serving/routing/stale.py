"""`--router-delay`: routers look at a second cluster, which repeats the first a while later.

The copy makes no choices. It replays those of the first, so at each instant it is exactly what the
first was then: its loads, its queues, and every cache and tier.
"""

# Compiled by mypyc.
from collections import deque
from collections.abc import Callable
from typing import Any

from mypy_extensions import i64

from kvreplay.cache.extent import NONE
from kvreplay.errors import PluginError
from kvreplay.serving.cluster import SimulatedCluster
from kvreplay.serving.replica.sequence import Sequence
from kvreplay.serving.routing.dispatcher import Dispatcher


class Past:
    def __init__(self, present: SimulatedCluster, copy: SimulatedCluster) -> None:
        self.present = present
        self.copy = copy
        self.choices: deque[tuple[int, int, int, int]] = deque()  # time, request, choice, source
        # For each event heard.
        self.commands: deque[list[Callable[[SimulatedCluster], Any]]] = deque()
        copy.dispatcher = Replayed(self)

    def catch_up(self) -> None:
        self.copy.run_until(self.present.events.now - self.present.news.lag)

    def obey(self, command: Callable[[SimulatedCluster], Any]) -> Any:
        self.commands[-1].append(command)
        return command(self.present)

    def subscribe(self, tell: Callable[[Any], None], tick_every: int) -> None:
        def recorded(event: Any) -> None:
            self.catch_up()
            self.commands.append([])
            tell(event)

        self.present.news.subscribe(recorded, tick_every)
        self.copy.news.subscribe(self.repeat_commands, tick_every)

    def repeat_commands(self, event: Any) -> None:
        if not self.commands:
            raise _diverged()
        for command in self.commands.popleft():
            command(self.copy)


class Recorded(Dispatcher):
    def __init__(self, own: Dispatcher, past: Past) -> None:
        super().__init__(own.routers, own.local_prefill)
        self.past = past

    def choose(self, sequence: Sequence, now: i64) -> i64:
        self.past.catch_up()
        choice, source = super().choose(sequence, now), sequence.source
        index: int = NONE if source is None else source.index
        self.past.choices.append((now, sequence.request, choice, index))
        return choice


class Replayed(Dispatcher):
    def __init__(self, past: Past) -> None:
        super().__init__([], 0)
        self.past = past

    def choose(self, sequence: Sequence, now: i64) -> i64:
        choices = self.past.choices
        if not choices or choices[0][:2] != (now, sequence.request):
            raise _diverged()
        _, _, choice, source = choices.popleft()
        sequence.source = None if source == NONE else self.past.copy.ranks[source]
        return choice


def _diverged() -> PluginError:
    return PluginError(
        "--router-delay runs each replica twice, and a plug-in other than the router did not "
        "answer alike both times. Give it a random.Random of its own, with a seed, and no global "
        "state"
    )

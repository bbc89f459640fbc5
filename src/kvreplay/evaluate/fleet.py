"""For how long each pool's replicas were on, from a simulation's record of changes."""

import numpy as np

from kvreplay.arrays import Ints
from kvreplay.serving.clock import TICKS_PER_S
from kvreplay.serving.events import SERVING, STOPPED
from kvreplay.serving.spec import Outcome


class PoolHistory:
    """From each of `times` on, so many of the pool's replicas are `serving`, and so many `on`."""

    def __init__(self, run: Outcome, pool: int) -> None:
        counts: dict[int, tuple[int, int]] = {0: (0, 0)}
        states: dict[int, int] = {}
        serving = on = 0
        for replica, time, state in run.changes[run.pool[run.changes[:, 0]] == pool].tolist():
            before, states[replica] = states.get(replica, STOPPED), state
            serving += (state == SERVING) - (before == SERVING)
            on += (state != STOPPED) - (before != STOPPED)
            counts[time] = serving, on
        self.times: Ints = np.array(list(counts))
        self.serving, self.on = np.array(list(counts.values())).T

    def replica_s(self, start: int, end: int) -> float:
        """The time between these ticks, summed over the replicas that were on."""
        edges = np.append(np.clip(self.times, start, end), end)
        return float(np.diff(edges) / TICKS_PER_S @ self.on)

    def changes(self, initial: int) -> list[tuple[float, int, int]]:
        """Rows of (seconds, serving, on). Empty if the pool kept its `initial` replicas."""
        if (self.serving == initial).all() and (self.on == initial).all():
            return []
        columns = (self.times / TICKS_PER_S, self.serving, self.on)
        return list(zip(*(column.tolist() for column in columns), strict=True))

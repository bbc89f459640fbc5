"""What the cluster asks of a router."""

# Compiled by mypyc.
from mypy_extensions import i64

from kvreplay.serving.fleet import Fleet
from kvreplay.serving.job import Job


class FleetRouter:
    def __init__(self, fleet: Fleet, seed: int) -> None:
        self.fleet = fleet

    def route(self, job: Job, now: i64) -> i64:
        """A place in the fleet."""
        raise NotImplementedError

"""Any replica, with equal chance."""

# Compiled by mypyc.
from random import Random

from mypy_extensions import i64

from kvreplay.serving.fleet import Fleet
from kvreplay.serving.job import Job
from kvreplay.serving.routers.base import FleetRouter


class AtRandom(FleetRouter):
    def __init__(self, fleet: Fleet, seed: int) -> None:
        super().__init__(fleet, seed)
        self.draw = Random(seed).random

    def route(self, job: Job, now: i64) -> i64:
        return i64(self.draw() * float(self.fleet.size))

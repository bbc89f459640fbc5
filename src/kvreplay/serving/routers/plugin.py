"""Runs a user's `Router`."""

# Compiled by mypyc.
from operator import index

from mypy_extensions import i64

from kvreplay.arrays import Ints
from kvreplay.cache.replay import as_array
from kvreplay.interfaces import Router
from kvreplay.plugins import failure, illegal
from kvreplay.serving.fleet import Fleet
from kvreplay.serving.job import Job
from kvreplay.serving.ledger import filled
from kvreplay.serving.routers.base import FleetRouter
from kvreplay.serving.routers.view import ReplicasView


class PluginRouter(FleetRouter):
    """The arrays are views of the fleet's own counters, so nothing is copied for a request."""

    def __init__(self, fleet: Fleet, plugin: Router) -> None:
        super().__init__(fleet, 0)
        self.plugin = plugin
        self.unsurveyed: Job | None = None
        self.now: i64 = 0
        self.cached_tokens = filled(fleet.size, 0)
        self.cached_view = as_array(self.cached_tokens)
        self.view = ReplicasView(
            as_array(fleet.requests),
            as_array(fleet.prefill_tokens),
            as_array(fleet.blocks),
            fleet.block_size,
            self.survey,
        )

    def survey(self) -> Ints:
        fleet, job = self.fleet, self.unsurveyed
        if job is not None:
            self.unsurveyed = None
            fleet.estimate(job, self.now)
            for place in range(fleet.size):
                fleet.confirm(place, job, self.now)
                self.cached_tokens[place] = min(fleet.cached[place] * fleet.block_size, job.prompt)
        return self.cached_view

    def route(self, job: Job, now: i64) -> i64:
        self.unsurveyed, self.now = job, now
        try:
            answer: object = self.plugin.route(job.view(), self.view)
        except Exception as error:
            raise failure(self.plugin, job.index, error) from error
        self.unsurveyed = None
        place = _whole(answer)
        if not 0 <= place < int(self.fleet.size):
            raise illegal(self.plugin, job.index, answer, f"0 to {self.fleet.size - 1}")
        return place


def _whole(answer: object) -> int:
    try:
        return -1 if isinstance(answer, bool) else index(answer)  # type: ignore[arg-type]
    except TypeError:
        return -1

"""Runs a user's `Scheduler` on one rank."""

from typing import Any

from kvreplay.errors import PluginError
from kvreplay.plugins.answers import failure, illegal, whole
from kvreplay.plugins.interfaces import ActiveRequest, Step
from kvreplay.plugins.loading import name_of, overrides
from kvreplay.plugins.scheduling import DROP, KEEP, SWAP, Scheduler
from kvreplay.serving import moves
from kvreplay.serving.clock import TICKS_PER_S
from kvreplay.serving.cluster import SimulatedCluster
from kvreplay.serving.replica.replica import Rank
from kvreplay.serving.replica.sequence import Sequence

# A request that gains a token between preemptions has fewer of them than tokens.
_MOST_FRUITLESS_PREEMPTIONS = 1000


class RankState:
    """A `scheduling.ReplicaState`."""

    def __init__(self, cluster: SimulatedCluster, rank: Rank) -> None:
        self._cluster, self._rank = cluster, rank
        self.max_batch_tokens = rank.scheduler.max_batch_tokens
        self.max_seqs = rank.scheduler.max_seqs
        self.kv_capacity = rank.block_pool.capacity
        self.block_size = rank.kv_cache.block_size

    def __repr__(self) -> str:
        return f"<ReplicaState: {self.id}, at {self.now_s:g} s>"

    @property
    def id(self) -> int:
        return self._cluster.fleet.machine_of_rank[self._rank.index]

    @property
    def now_s(self) -> float:
        return self._cluster.events.now / TICKS_PER_S

    @property
    def running(self) -> list[ActiveRequest]:
        return [each.as_active() for each in self._rank.scheduler.running]

    @property
    def waiting(self) -> list[ActiveRequest]:
        return self._rank.waiting()

    @property
    def kv_used(self) -> int:
        return self._rank.block_pool.used()

    def step_seconds(self, step: Step) -> float:
        return self._rank.replica.timer.seconds_of(step)


class Steering:
    def __init__(self, cluster: SimulatedCluster, rank: Rank, plugin: Scheduler) -> None:
        self._cluster, self._rank, self._plugin = cluster, rank, plugin
        self._state = RankState(cluster, rank)

    def attach(self) -> None:
        """Only the methods that the plug-in has, so that steps may still be skipped."""
        plugin, rank = self._plugin, self._rank
        if any(overrides(plugin, Scheduler, each) for each in ("preempt", "token_budget")):
            rank.scheduler.steer = self._steer
        if overrides(plugin, Scheduler, "on_finish"):
            rank.scheduler.after_finish = self._after_finish

    def _steer(self) -> list[Sequence]:
        plugin, state, scheduler = self._plugin, self._state, self._rank.scheduler
        taken_back = self._victims()
        for sequence in taken_back:
            scheduler.running.remove(sequence)
            scheduler.take_back(sequence)
            if sequence.num_preemptions > sequence.num_tokens + _MOST_FRUITLESS_PREEMPTIONS:
                raise PluginError(
                    f"{name_of(plugin)} has had request {sequence.request} preempted "
                    f"{sequence.num_preemptions:,} times, and it gets no further; let it run longer"
                )
        try:
            answer = plugin.token_budget(state)
        except Exception as error:
            raise failure(plugin, self._when(), error) from error
        if not 1 <= (budget := whole(answer)) <= state.max_batch_tokens:
            expected = f"a whole token_budget from 1 to {state.max_batch_tokens:,}"
            raise illegal(plugin, self._when(), answer, f"{expected}, which is --max-batch-tokens")
        scheduler.token_budget = budget
        return taken_back

    def _victims(self) -> list[Sequence]:
        try:
            answer: Any = self._plugin.preempt(self._state)
            requests = list(answer) if hasattr(answer, "__iter__") else None
        except Exception as error:
            raise failure(self._plugin, self._when(), error) from error
        if requests == []:
            return []
        running = {each.request: each for each in self._rank.scheduler.running}
        victims = [running.pop(getattr(each, "request", -1), None) for each in requests or [None]]
        if None in victims:
            expected = "preempt to give a list of requests from replica.running, each once"
            raise illegal(self._plugin, self._when(), requests or answer, expected)
        return [each for each in victims if each is not None]

    def _after_finish(self, sequence: Sequence) -> None:
        plugin, rank = self._plugin, self._rank
        try:
            answer: object = plugin.on_finish(sequence.as_active())
        except Exception as error:
            raise failure(plugin, sequence.request, error) from error
        if answer is DROP:
            moves.drop(rank, sequence)
        elif answer is SWAP and rank.kv_cache.tiers.levels:
            moves.swap(self._cluster, rank, sequence)
        elif answer is not KEEP:
            why = ", as there is no --tier to swap to" if answer is SWAP else ""
            expected = f"KEEP or DROP{why}" if why else "KEEP, SWAP or DROP"
            raise illegal(plugin, sequence.request, answer, expected)

    def _when(self) -> str:
        return f"the step of {self._state.now_s:g} s on replica {self._state.id}"

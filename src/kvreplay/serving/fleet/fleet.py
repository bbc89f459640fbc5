"""Which replicas are on. Every replica that could ever be needed is built at the start."""

# Compiled by mypyc.

from mypy_extensions import i64

from kvreplay.cache.extent import NONE
from kvreplay.cache.vectors import filled
from kvreplay.serving.events import DRAINING, FLEET_CHANGE, SERVING, STARTING, STOPPED, EventQueue
from kvreplay.serving.pool import ReplicaPool
from kvreplay.serving.recorder import Recorder
from kvreplay.serving.replica.replica import Rank
from kvreplay.serving.replica.sequence import RemoteKV


class Machine:
    """One replica's GPUs. It has a replica in each pool that it joins, and runs one at most."""

    def __init__(self, number: i64) -> None:
        self.number = number
        self.role: i64 = NONE  # the pool in which it should be, or NONE for off
        self.startup: i64 = 0  # the ticks that it takes to get there
        self.state: i64 = STOPPED
        self.ranks: list[Rank] = []  # of the replica that it runs, or last ran
        self.ranks_in: dict[int, list[Rank]] = {}  # by pool
        self.ready_at: i64 = 0
        self.failures: i64 = 0  # from which it has yet to recover
        self.is_lost = False  # for good


class Fleet:
    def __init__(self, pools: list[ReplicaPool], events: EventQueue, recorder: Recorder) -> None:
        self.pools = pools
        self.events = events
        self.recorder = recorder
        self.machines: list[Machine] = []
        self.machine_of_rank = filled(sum([int(pool.size) for pool in pools]), NONE)
        self.num_draining: i64 = 0
        self.num_due: i64 = 0  # FLEET_CHANGE events in the queue
        self.longest_startup: i64 = 0

    def add_machine(self, pool: i64, is_on: bool) -> None:
        machine = Machine(len(self.machines))
        self.machines.append(machine)
        self._join(machine, pool)
        machine.role = pool if is_on else NONE
        self.settle(machine, 0)

    def set_role(self, number: i64, role: i64, startup: i64) -> None:
        machine = self.machines[number]
        if machine.role != role:
            machine.role, machine.startup = role, startup
            self.longest_startup = max(self.longest_startup, startup)
            self.settle(machine, self.events.now)
            self.look_again(machine, self.events.now)

    def look_again(self, machine: Machine, time: i64) -> None:
        self.num_due += 1
        self.events.push(time, FLEET_CHANGE, machine.number)

    def role_of(self, rank: i64) -> i64:
        return self.machines[self.machine_of_rank[rank]].role

    def will_have(self, pool: i64) -> bool:
        """Whether the pool has a replica, or is due to get one."""
        return any(each.role == pool and not each.is_lost for each in self.machines)

    def released(self, rank: Rank) -> None:
        """A request has left the rank."""
        if self.num_draining > 0:
            machine = self.machines[self.machine_of_rank[rank.index]]
            if machine.state == DRAINING and self._is_empty(machine):
                self.look_again(machine, self.events.now)

    def settle(self, machine: Machine, now: i64) -> None:
        """Bring it as near to its role as it can come now."""
        if machine.failures > 0:
            return
        if machine.state != STOPPED and machine.ranks[0].pool != machine.role:
            self._become(machine, DRAINING, now)
            if self._is_empty(machine):
                self.stop(machine, [], now)
        if machine.state == STOPPED and machine.role != NONE:
            self._join(machine, machine.role)
            machine.ready_at = now + machine.startup
            if machine.startup > 0:
                self.look_again(machine, machine.ready_at)
            self._become(machine, STARTING if machine.startup > 0 else SERVING, now)
        elif machine.role == machine.ranks[0].pool and machine.ready_at <= now:
            self._become(machine, SERVING, now)

    def stop(self, machine: Machine, remote: list[RemoteKV], now: i64) -> None:
        """It loses its requests and its caches. `remote` is the KV that it was yet to send."""
        replica = machine.ranks[0].replica
        if replica.is_busy:
            replica.abort_step(now)
        replica.clear()
        for rank in machine.ranks:
            scheduler = rank.scheduler
            tips = [each.tip for each in scheduler.running + scheduler.receiving]
            tips += [each.tip for each in rank.kv_cache.carriers]
            tips += [each.tip for each in remote if each.source is rank]
            scheduler.clear()
            rank.kv_cache.clear([tip for tip in tips if tip is not None])
        self._become(machine, STOPPED, now)

    def _join(self, machine: Machine, number: i64) -> None:
        pool = self.pools[number]
        if number not in machine.ranks_in:
            first = pool.num_shown
            pool.num_shown += len(pool.ranks[first].replica.schedulers)
            machine.ranks_in[number] = pool.ranks[first : pool.num_shown]
        machine.ranks = machine.ranks_in[number]
        for rank in machine.ranks:
            pool.machine[rank.place] = self.machine_of_rank[rank.index] = machine.number

    def _is_empty(self, machine: Machine) -> bool:
        requests = self.pools[machine.ranks[0].pool].load.requests
        return not [rank for rank in machine.ranks if requests[rank.place] > 0]

    def _become(self, machine: Machine, state: i64, now: i64) -> None:
        if machine.state == state:
            return
        self.num_draining += 1 if state == DRAINING else -1 if machine.state == DRAINING else 0
        machine.state = state
        pool = self.pools[machine.ranks[0].pool]
        for rank in machine.ranks:
            pool.num_active -= i64(pool.active[rank.place])
            pool.active[rank.place] = 1 if state == SERVING else 0
            pool.num_active += i64(pool.active[rank.place])
        self.recorder.changed(machine.ranks[0].replica.index, machine.number, state, now)

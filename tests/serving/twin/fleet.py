"""Machines that start, drain and fail. A replica that stops gets a whole new cache."""

from dataclasses import dataclass, field


@dataclass(eq=False)
class TwinMachine:
    number: int
    role: int | None
    groups: dict = field(default_factory=dict)  # by pool
    pool: int | None = None  # in which it is starting, serving or draining
    startup: int = 0
    ready_at: int = 0
    failures: int = 0
    is_lost: bool = False


class TwinFleet:
    def __init__(self, cluster):
        self.cluster, spec = cluster, cluster.spec
        self.roles = [role for role, pool in enumerate(spec.pools) for _ in range(pool.replicas)]
        self.machines = [TwinMachine(number, role) for number, role in enumerate(self.roles)]
        self.due = [(round(f.time_s * 1e12), 1, n) for n, f in enumerate(spec.failures)]
        for machine in self.machines:
            self.settle(machine, 0)

    def times(self):
        return [time for time, _, _ in self.due]

    def will_have(self, sequence):
        return any(m.role == sequence.pulls and not m.is_lost for m in self.machines)

    def set_role(self, number, role, startup, now):
        machine = self.machines[number]
        if machine.role != role:
            machine.role, machine.startup = role, startup
            self.settle(machine, now)
            self.due.append((now, 2, number))

    def change(self, now):
        """Recoveries, then failures, then machines that have started or drained."""
        drained = [(now, 2, m.number) for m in self.machines if self.has_drained(m)]
        if not (due := [each for each in self.due + drained if each[0] == now]):
            return False
        _, kind, subject = first = min(due)
        if first in self.due:
            self.due.remove(first)
        if kind == 2:
            self.settle(self.machines[subject], now)
            for sequence in self.cluster.take_stranded():
                self.cluster.route(sequence, now)
            return True
        failure = self.cluster.spec.failures[subject]
        machine = self.machines[failure.replica]
        if kind == 0:
            machine.failures, machine.startup = machine.failures - 1, 0
            self.due.append((now, 2, machine.number))
            return True
        machine.failures += 1
        if failure.downtime_s is None:
            machine.is_lost = True
            self.due.append((now, 2, machine.number))
        else:
            self.due.append((now + round(failure.downtime_s * 1e12), 0, subject))
        if machine.pool is not None:
            group = machine.groups[machine.pool]
            here = [each for rank in group.ranks for each in rank.load]
            lost = {self.cluster.sequences[each.index] for each in here}
            self.stop(machine, now)
            self.cluster.restart(sorted(lost, key=lambda each: each.index), group, now)
        return True

    def has_drained(self, machine):
        is_draining = machine.pool not in (None, machine.role)
        return is_draining and not any(rank.load for rank in machine.groups[machine.pool].ranks)

    def settle(self, machine, now):
        if machine.failures:
            return
        if self.has_drained(machine):
            self.stop(machine, now)
        if machine.pool is None and machine.role is not None:
            machine.pool, machine.ready_at = machine.role, now + machine.startup
            if machine.startup:
                self.due.append((machine.ready_at, 2, machine.number))
            if machine.pool not in machine.groups:
                group = self.cluster.add_group(machine.pool, self.next_index(machine))
                machine.groups[machine.pool], group.machine = group, machine
        for rank in machine.groups[machine.pool].ranks if machine.pool is not None else ():
            rank.active = machine.pool == machine.role and machine.ready_at <= now

    def next_index(self, machine):
        """After the layout's replicas come the places for new prefill ones, then for decode."""
        if not machine.groups:
            return machine.number
        moved = sum(
            len(m.groups) > 1 and self.roles[m.number] != machine.pool for m in self.machines
        )
        return len(self.roles) + machine.pool * self.roles.count(1) + moved

    def stop(self, machine, now):
        group, machine.pool = machine.groups[machine.pool], None
        if group.step_end is not None:
            self.cluster.recorder.busy[group.index, group.is_memory_bound] -= group.step_end - now
        group.step_end, group.decode_ticks = None, 0
        for rank in group.ranks:
            rank.reset()

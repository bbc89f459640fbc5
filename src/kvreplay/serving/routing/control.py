"""The cluster as a plug-in's `on_event` sees it, and what that can do to it."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

from kvreplay.cache.extent import NONE
from kvreplay.errors import CallError, PluginError, UsageError
from kvreplay.plugins.answers import failure, whole
from kvreplay.plugins.interfaces import ActiveRequest, Event, Request, Role, Route, Router
from kvreplay.plugins.loading import name_of
from kvreplay.serving import moves
from kvreplay.serving.clock import TICKS_PER_S
from kvreplay.serving.cluster import SimulatedCluster
from kvreplay.serving.fleet.options import LEAST_TICK_S, LONGEST_S
from kvreplay.serving.routing.plugin import PoolReplicas, ShownPool
from kvreplay.serving.routing.routers import HELD

Command = Callable[[SimulatedCluster], Any]
Obey = Callable[[Command], Any]


class ClusterControl:
    """An `interfaces.Cluster`. `obey` carries out its commands; without it there are none.

    Without a `plugin` it is a driver's, and takes commands at any time.
    """

    def __init__(
        self,
        cluster: SimulatedCluster,
        pools: list[ShownPool],
        plugin: Any,
        obey: Obey | None,
    ) -> None:
        self._cluster, self._pools, self._plugin, self._obey = cluster, pools, plugin, obey
        self._role_names = ("prefill", "decode", "off") if len(pools) > 1 else ("colocated", "off")
        self._is_listening = plugin is None
        self.prefill, *decode = (PoolReplicas(pool, None) for pool in pools)
        self.decode = decode[0] if decode else None

    @property
    def now_s(self) -> float:
        return self._cluster.events.now / TICKS_PER_S

    @property
    def held(self) -> list[Request]:
        return [sequence.as_request() for sequence in self._cluster.held.values()]

    @property
    def roles(self) -> list[str]:
        machines = self._cluster.fleet.machines
        return ["failed" if each.failures else self._role_names[each.role] for each in machines]

    def running(self, replica: int) -> list[ActiveRequest]:
        return self._requests_on(replica, are_running=True)

    def waiting(self, replica: int) -> list[ActiveRequest]:
        found = self._requests_on(replica, are_running=False)
        return sorted(found, key=attrgetter("arrival_s", "request"))

    def migrate(self, request: Request | int, to: int) -> bool:
        row, number = self.row_of(request), self.machine_of(to)
        return bool(self._command(lambda cluster: moves.migrate(cluster, row, number)))

    def prefetch(self, request: Request | int, replica: int) -> int:
        row, number = self.row_of(request), self.machine_of(replica)
        if not self._cluster.spec.pools[0].tiers:
            raise CallError("there is no --tier to prefetch from")
        return int(self._command(lambda cluster: moves.bring(cluster, row, number, None)))

    def copy(self, request: Request | int, source: int, target: int) -> int:
        row, peer, number = self.row_of(request), self.machine_of(source), self.machine_of(target)
        if peer == number:
            raise CallError(f"replica {peer} is both the source and the target of a copy")
        return int(self._command(lambda cluster: moves.bring(cluster, row, number, peer)))

    def dispatch(self, request: Request, replica: Route) -> None:
        sequence = self._cluster.held.get(request.request)
        if sequence is None:
            raise CallError(f"request {request.request} is not held")
        pool = self._pools[0]
        place = pool.place_of(self._plugin, sequence, replica, False)
        if place != HELD:
            choice = place if place < 0 else pool.view.members.ranks[place].index
            source = NONE if sequence.source is None else sequence.source.index
            self._command(lambda cluster: cluster.send_held(request.request, choice, source))

    def set_role(self, replica: int, role: Role, startup_s: float = 0.0) -> None:
        number, machines = self.machine_of(replica), self._cluster.fleet.machines
        if role not in self._role_names:
            raise CallError(f"the role is {role!r}; expected {' or '.join(self._role_names)}")
        if not 0 <= startup_s <= LONGEST_S:
            raise CallError(f"startup_s is {startup_s!r}; expected seconds from 0 to a day")
        pool = NONE if role == "off" else self._role_names.index(role)
        is_new = pool != NONE and pool not in machines[number].ranks_in
        if is_new and not self._cluster.spec.pools_share_gpus:
            raise CallError("a replica cannot change pools, as theirs have different GPUs")
        if is_new and self._pools[pool].view.members.num_shown == self._pools[pool].view.size:
            raise CallError("a replica can change pools only under a Router that has on_event")
        startup = round(startup_s * TICKS_PER_S)
        self._command(lambda cluster: cluster.fleet.set_role(number, pool, startup))

    def machine_of(self, replica: object) -> int:
        count = len(self._cluster.fleet.machines)
        if not 0 <= (number := whole(replica)) < count:
            raise CallError(f"there is no replica {replica!r}; expected 0 to {count - 1}")
        return number

    def row_of(self, request: object) -> int:
        row = whole(request.request if isinstance(request, Request) else request)
        if not 0 <= row < self._cluster.requests.input_tokens.size:
            raise CallError(f"there is no request {request!r}")
        return row

    def _requests_on(self, replica: int, are_running: bool) -> list[ActiveRequest]:
        number, now = self.machine_of(replica), self._cluster.events.now
        views = (pool.view for pool in self._pools)
        return [each for view in views for each in view.requests_on(number, now, are_running)]

    def _command(self, command: Command) -> Any:
        if self._obey is None or not self._is_listening:
            raise CallError("only a router can change the cluster, and only within its on_event")
        return self._obey(command)

    def _tell(self, event: Event) -> None:
        self._is_listening = True
        try:
            self._plugin.on_event(event, self)
        except PluginError:
            raise
        except Exception as error:
            when = event.request.request if event.request else f"the tick of {event.now_s:g} s"
            raise failure(self._plugin, when, error) from error
        self._is_listening = False


def listener(
    cluster: SimulatedCluster,
    pools: list[ShownPool],
    plugin: Any,
    obey: Obey | None,
) -> Callable[[Event], None]:
    return ClusterControl(cluster, pools, plugin, obey)._tell


def tick_interval(router: Router) -> int:
    """In the clock's ticks; 0 for none."""
    seconds: Any = router.tick_s
    if seconds is None:
        return 0
    if not (isinstance(seconds, int | float) and LEAST_TICK_S <= seconds <= LONGEST_S):
        raise UsageError(f"{name_of(router)}: tick_s is {seconds!r}; expected 0.001 to 86,400")
    return round(seconds * TICKS_PER_S)


def tier_weights(router: Router) -> tuple[float, float]:
    weights: Any = router.tier_weights
    match weights:
        case (int() | float() as host, int() | float() as other) if (
            0 <= host <= 1 and 0 <= other <= 1
        ):
            return float(host), float(other)
    raise UsageError(
        f"{name_of(router)}: tier_weights is {weights!r}; expected (host, other), each from 0 to 1"
    )

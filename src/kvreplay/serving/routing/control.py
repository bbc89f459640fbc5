"""The cluster as a plug-in's `on_event` sees it, and what that can do to it."""

from collections.abc import Callable
from typing import Any

from kvreplay.cache.extent import NONE
from kvreplay.errors import PluginError, UsageError
from kvreplay.plugins.interfaces import Event, Request, Role, Route, Router
from kvreplay.plugins.loading import failure, name_of, whole
from kvreplay.serving.clock import TICKS_PER_S
from kvreplay.serving.cluster import SimulatedCluster
from kvreplay.serving.fleet.options import LEAST_TICK_S, LONGEST_S
from kvreplay.serving.routing.plugin import PoolReplicas, ShownPool
from kvreplay.serving.routing.routers import HELD

Command = Callable[[SimulatedCluster], None]


class ClusterControl:
    """An `interfaces.Cluster`. `obey` carries out its commands; without it there are none."""

    def __init__(
        self,
        cluster: SimulatedCluster,
        pools: list[ShownPool],
        plugin: Any,
        obey: Callable[[Command], None] | None,
    ) -> None:
        self._cluster, self._pools, self._plugin, self._obey = cluster, pools, plugin, obey
        self._role_names = ("prefill", "decode", "off") if len(pools) > 1 else ("colocated", "off")
        self._is_listening = False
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

    def dispatch(self, request: Request, replica: Route) -> None:
        sequence = self._cluster.held.get(request.request)
        if sequence is None:
            raise ValueError(f"request {request.request} is not held")
        pool = self._pools[0]
        place = pool.place_of(self._plugin, sequence, replica, False)
        if place != HELD:
            choice = place if place < 0 else pool.view.members.ranks[place].index
            source = NONE if sequence.source is None else sequence.source.index
            self._command(lambda cluster: cluster.send_held(request.request, choice, source))

    def set_role(self, replica: int, role: Role, startup_s: float = 0.0) -> None:
        number, machines = whole(replica), self._cluster.fleet.machines
        if not 0 <= number < len(machines):
            raise ValueError(f"there is no replica {replica!r}; expected 0 to {len(machines) - 1}")
        if role not in self._role_names:
            raise ValueError(f"the role is {role!r}; expected {' or '.join(self._role_names)}")
        if not 0 <= startup_s <= LONGEST_S:
            raise ValueError(f"startup_s is {startup_s!r}; expected seconds from 0 to a day")
        pool = NONE if role == "off" else self._role_names.index(role)
        is_new = pool != NONE and pool not in machines[number].ranks_in
        if is_new and not self._cluster.spec.pools_share_gpus:
            raise ValueError("a replica cannot change pools, as theirs have different GPUs")
        startup = round(startup_s * TICKS_PER_S)
        self._command(lambda cluster: cluster.fleet.set_role(number, pool, startup))

    def _command(self, command: Command) -> None:
        if self._obey is None or not self._is_listening:
            raise ValueError("only a router can change the cluster, and only within its on_event")
        self._obey(command)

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
    obey: Callable[[Command], None] | None,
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

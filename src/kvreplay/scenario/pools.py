"""What runs on a replica of each pool."""

import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

from msgspec import structs

from kvreplay.cost.deployment import Deployment, deploy_on
from kvreplay.cost.options import HardwareOptions
from kvreplay.errors import UsageError
from kvreplay.formatting import listed
from kvreplay.scenario.layouts import Layout, ReplicaGpus


class PoolSettings(NamedTuple):
    """What a prefill or decode pool has of its own. None takes the cluster's value."""

    tp: int | None = None
    ep: int | None = None
    attention_dp: bool | None = None

    def over(self, options: HardwareOptions) -> HardwareOptions:
        """EP stays as it is, or falls to the most that still divides the pool's TP."""
        own = {name: value for name, value in self._asdict().items() if value is not None}
        if self.tp is not None and self.ep is None:
            own["ep"] = math.gcd(self.tp, options.ep)
        return structs.replace(options, **own)


class Deployments(NamedTuple):
    """Of one replica in each role. Roles that are alike have the same object."""

    colocated: Deployment
    prefill: Deployment
    decode: Deployment

    @property
    def replica_gpus(self) -> ReplicaGpus:
        return ReplicaGpus(*(deployment.gpus for deployment in self))

    def used_by(self, layout: Layout) -> list[Deployment]:
        return [self.prefill, self.decode] if layout.decode else [self.colocated]


def deploy_pools(base: Deployment, prefill: PoolSettings, decode: PoolSettings) -> Deployments:
    options = structs.replace(base.options, tp=base.tp)
    known = {options: base}
    for own in (prefill.over(options), decode.over(options)):
        known[own] = known.get(own) or deploy_on(base.model, base.gpu, own)
    return Deployments(base, known[prefill.over(options)], known[decode.over(options)])


def check_kv_pool(simulated: Collection[Deployment], name: str = "--kv-pool") -> None:
    """The room that the weights leave depends on TP, so one figure cannot describe two."""
    tps = sorted({each.tp for each in simulated if each.options.kv_pool is not None})
    if len(tps) > 1:
        raise UsageError(
            f"{name} is the pool at one TP, and replicas of TP {listed(tps)} would be simulated. "
            "Leave it out, or give that --tp to every replica, colocated ones included"
        )


def ep_warnings(deployments: Deployments) -> Iterator[str]:
    """For a PD pool whose own TP gives it another split of the experts than --ep suggests."""
    base = deployments.colocated
    for role, pool in (("prefill", deployments.prefill), ("decode", deployments.decode)):
        ep = pool.sharding.ep
        if ep != base.sharding.ep:
            why = f"--ep {base.sharding.ep} does not divide --{role}-tp"
        elif ep > 1 and pool.tp > max(ep, base.tp):
            why = f"--{role}-tp leaves --ep as it is, so each expert spans {pool.tp // ep} GPUs"
        else:
            continue
        yield f"the {role} pool has TP {pool.tp} and EP {ep}: {why}"

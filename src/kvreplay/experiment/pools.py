"""What runs on a replica of each pool."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from msgspec import structs

from kvreplay.config.options import flag
from kvreplay.cost.catalogue.lookup import load_gpu
from kvreplay.cost.deployment import Deployment, deploy_on
from kvreplay.cost.options import PER_RANK_LIMITS, HardwareOptions
from kvreplay.errors import KvreplayError, UsageError
from kvreplay.experiment.layouts import Layout, ReplicaGpus
from kvreplay.experiment.options import PoolOptions
from kvreplay.words.formatting import replica_words


class PoolSettings(NamedTuple):
    """What a prefill or decode pool has of its own. None takes the cluster's value."""

    gpu: str | None = None
    tp: int | None = None
    ep: int | None = None
    attention_dp: bool | None = None
    kv_pool: str | None = None
    max_batch_tokens: int | None = None
    max_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    max_num_seqs: int | None = None

    @classmethod
    def of(cls, options: PoolOptions, role: str) -> "PoolSettings":
        return cls(*(getattr(options, f"{role}_{name}") for name in cls._fields))

    def over(self, options: HardwareOptions) -> HardwareOptions:
        """EP stays as it is, or falls to the most that still divides the pool's TP."""
        own = {name: value for name, value in self._asdict().items() if value is not None}
        if self.tp is not None and self.ep is None:
            own["ep"] = math.gcd(self.tp, options.ep)
        for names in PER_RANK_LIMITS.items():
            if own.keys() & names:  # its limit replaces the cluster's under either name
                own = dict.fromkeys(names) | own
        return HardwareOptions(**structs.asdict(options) | own)


_POOL_FLAG = re.compile(rf"(?:{'|'.join(map(flag, PoolSettings._fields))})(?![\w-])")


class Deployments(NamedTuple):
    """Of one replica in each role. Roles that are alike have the same object."""

    colocated: Deployment
    prefill: Deployment
    decode: Deployment

    @property
    def replica_gpus(self) -> ReplicaGpus:
        return ReplicaGpus(*(deployment.gpus for deployment in self))

    def used_by(self, *layouts: Layout) -> dict[str, Deployment]:
        """By role."""
        roles = {role for layout in layouts for role in layout.roles}
        return {role: each for role, each in self._asdict().items() if role in roles}


def deploy_pools(
    base: Deployment, prefill: PoolSettings, decode: PoolSettings, max_gpus: int | None = None
) -> Deployments:
    """`max_gpus` bounds a pool's default TP, as in `deploy`."""
    known = {(base.gpu, structs.replace(base.options, tp=base.tp)): base}
    pools = []
    for role, own in (("prefill", prefill), ("decode", decode)):
        with errors_of_pool(role):
            pool = _deploy_pool(base, own, max_gpus)
        pools.append(known.setdefault((pool.gpu, structs.replace(pool.options, tp=pool.tp)), pool))
    return Deployments(base, *pools)


def _deploy_pool(base: Deployment, own: PoolSettings, max_gpus: int | None) -> Deployment:
    """Without a --tp, a pool with another GPU, EP or attention has the default TP for those."""
    gpu = base.gpu if own.gpu is None else load_gpu(own.gpu)
    options = (own._replace(gpu=None) if gpu == base.gpu else own).over(base.options)
    is_split_alike = (options.ep, options.attention_dp) == (
        base.sharding.ep,
        base.sharding.attention_dp,
    )
    if options.tp is None and gpu == base.gpu and is_split_alike:
        options = structs.replace(options, tp=base.tp)
    return deploy_on(base.model, gpu, options, max_gpus)


def of_pool(role: str, message: str) -> str:
    """A message about one replica, with the pool's name and the pool's own flags."""
    return f"the {role} pool: " + _POOL_FLAG.sub(lambda name: f"--{role}{name[0][1:]}", message)


@contextmanager
def errors_of_pool(role: str) -> Iterator[None]:
    try:
        yield
    except KvreplayError as error:
        raise type(error)(of_pool(role, str(error))) from None


def check_room(deployments: Deployments, layouts: Iterable[Layout], block_size: int = 1) -> None:
    """Each kind of replica in these layouts must hold its weights and a block of KV."""
    for role, each in deployments.used_by(*layouts).items():
        if each is deployments.colocated:
            each.pool_blocks(block_size)
        else:
            with errors_of_pool(role):
                each.pool_blocks(block_size)


def check_kv_pool(
    simulated: Iterable[tuple[str, Deployment]],
    own: Mapping[str, PoolSettings],
    name: str = "--kv-pool",
    remedy: str = "give a PD pool its own with --prefill-kv-pool or --decode-kv-pool",
) -> None:
    """The room that the weights leave differs by kind of replica, so one figure cannot serve two.

    `simulated` has each replica with its role. Those with a KV pool of their `own` are exempt.
    """
    kinds = {
        (each.gpu, each.tp, each.sharding.attention_dp): None
        for role, each in simulated
        if each.options.kv_pool is not None and (role not in own or own[role].kv_pool is None)
    }
    if len(kinds) > 1:
        replicas = "; ".join(replica_words(gpu.name, tp, attention_dp=dp) for gpu, tp, dp in kinds)
        raise UsageError(
            f"{name} is the pool at one TP, on one GPU and with one kind of attention, and it "
            f"would be used for all of these: {replicas}. Leave it out, or {remedy}"
        )


def ep_warnings(deployments: Deployments, own: Mapping[str, PoolSettings]) -> Iterator[str]:
    """For a PD pool whose own TP gives it another split of the experts than --ep suggests."""
    base = deployments.colocated
    for role, pool in (("prefill", deployments.prefill), ("decode", deployments.decode)):
        ep = pool.sharding.ep
        if own[role].tp is None or own[role].ep is not None:
            continue
        if ep != base.sharding.ep:
            why = f"--ep {base.sharding.ep} does not divide --{role}-tp"
        elif ep > 1 and pool.tp > max(ep, base.tp):
            why = f"--{role}-tp leaves --ep as it is, so each expert spans {pool.tp // ep} GPUs"
        else:
            continue
        yield f"the {role} pool has TP {pool.tp} and EP {ep}: {why}"

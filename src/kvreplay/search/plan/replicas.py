"""The kinds of replica, and the pairs of them, that can run the model. No trace is needed."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

from msgspec import structs

from kvreplay.cost.catalogue.lookup import load_gpu, load_model
from kvreplay.cost.deployment import Deployment, deploy_on
from kvreplay.errors import DeploymentError, UsageError
from kvreplay.experiment.options import PD_ROLES, PoolOptions
from kvreplay.experiment.pools import Deployments, PoolSettings, check_kv_pool, deploy_pools
from kvreplay.experiment.settings import Settings
from kvreplay.search.plan.settings import SpaceSettings

_LARGEST_NODE = 8  # GPUs; a rack-scale link does not make a larger TP worth trying unasked
_WIDE_EPS = (16, 32)  # with data-parallel attention, for a model that needs at least...
_WIDE_FROM = 4  # ...so many GPUs


class ReplicaKinds(NamedTuple):
    """What a layout is made of, and the settings with which `run` makes it."""

    kind: str
    settings: Settings
    deployments: Deployments


def usable_replicas(asked: SpaceSettings) -> tuple[list[ReplicaKinds], list[str]]:
    """Those that fit within `--gpus`, and warnings."""
    found, warnings = list[ReplicaKinds](), list[str]()
    for kv_dtype in dict.fromkeys(asked.own.kv_dtype or [None]):
        found += _Lister(asked, kv_dtype, warnings).kinds()
    _check_kv_pools(asked, found, warnings)
    warnings = list(dict.fromkeys(warnings))
    lacks_pd = asked.kinds != ("colocated",) and all(each.kind == "colocated" for each in found)
    if lacks_pd and (found or not warnings):
        warnings.append(f"PD needs two replicas, which is more than --gpus {asked.own.gpus}")
    if not found:
        raise DeploymentError("no deployment is possible: " + "; ".join(warnings))
    return found, [f"not searched: {warning}" for warning in warnings]


class _Lister:
    def __init__(self, asked: SpaceSettings, kv_dtype: str | None, warnings: list[str]) -> None:
        self.asked, self.own, self.base, self.warnings = asked, asked.own, asked.base, warnings
        self.options = structs.replace(asked.base.hardware, kv_dtype=kv_dtype)
        self.model = load_model(self.options.model)
        has_pool = self.options.kv_pool or any(each.kv_pool for each in self.base.by_role.values())
        self.searches_experts = bool(self.model.experts) and not has_pool  # a pool is one kind's

    def kinds(self) -> Iterator[ReplicaKinds]:
        own, split = self.own, [kind for kind in self.asked.kinds if kind != "colocated"]
        for gpu in dict.fromkeys(own.gpu) if "colocated" in self.asked.kinds else ():
            for each in self._deployments(gpu, None):
                settings = replace(self.base, hardware=each.options, pools=PoolOptions())
                yield ReplicaKinds("colocated", settings, Deployments(each, each, each))
        gpu_pairs = [(gpu, gpu) for gpu in own.gpu]
        if own.prefill_gpu or own.decode_gpu:
            gpu_pairs = list(product(own.prefill_gpu or own.gpu, own.decode_gpu or own.gpu))
        has_one_tp = bool(own.tp) and not (own.prefill_tp or own.decode_tp)
        for gpus in dict.fromkeys(gpu_pairs) if split else ():
            for prefill, decode in product(*map(self._deployments, gpus, PD_ROLES)):
                if prefill.gpus + decode.gpus > own.gpus:
                    continue
                if prefill.tp == decode.tp or not has_one_tp:
                    settings, deployments = self._paired(prefill, decode)
                    yield from (ReplicaKinds(kind, settings, deployments) for kind in split)

    def _paired(self, prefill: Deployment, decode: Deployment) -> tuple[Settings, Deployments]:
        """The cluster's options are the prefill replica's, and the decode pool's say the rest."""
        first, second = _shape(prefill), _shape(decode)
        differing = {name: value for name, value in second.items() if value != first[name]}
        if "tp" in differing and max(first["ep"], second["ep"]) > 1:
            differing["ep"] = second["ep"]
        pools = structs.replace(self.base.pools, **{f"decode_{n}": v for n, v in differing.items()})
        hardware = structs.replace(self.options, **first)
        settings = replace(self.base, hardware=hardware, pools=pools)
        base = deploy_on(self.model, prefill.gpu, hardware)
        return settings, deploy_pools(base, settings.prefill, settings.decode)

    def _deployments(self, gpu_name: str, role: str | None) -> list[Deployment]:
        """Each way to split the model that works: of those given, or else of the usual ones."""
        own, gpu = self.own, load_gpu(gpu_name)
        fixed = self.base.by_role[role] if role else PoolSettings()
        pool_tps, pool_eps = (getattr(own, f"{role}_{name}", ()) for name in ("tp", "ep"))
        tps, eps = pool_tps or own.tp, pool_eps or own.ep
        given_dp = own.attention_dp if fixed.attention_dp is None else fixed.attention_dp
        usable, faults = {}, dict[int, str]()
        for ep in dict.fromkeys(eps or [1]):
            options = structs.replace(self.options, gpu=gpu_name, ep=ep)
            options = fixed._replace(attention_dp=bool(given_dp)).over(options)
            default = None if tps else deploy_on(self.model, gpu, options, own.gpus)
            for tp in sorted(set(tps)) if default is None else self._usual_tps(default, not eps):
                is_wide = default is not None and tp > _top_tp(default)
                may_lower_ep = bool(pool_tps) and not pool_eps
                for split in self._splits(tp, eps and ep, given_dp, is_wide):
                    try:
                        split = split._replace(ep=None) if may_lower_ep and eps else split
                        each = self._checked(deploy_on(self.model, gpu, split.over(options)))
                        usable[each.options] = each
                    except (DeploymentError, UsageError) as error:
                        if tps or (default is not None and tp == default.tp):
                            faults.setdefault(tp, str(error))
        working = {each.tp for each in usable.values()}
        if tps or not usable:
            self.warnings += [fault for tp, fault in faults.items() if tp not in working]
        return list(usable.values())

    def _usual_tps(self, default: Deployment, ep_is_free: bool) -> list[int]:
        ep, top = default.sharding.ep, _top_tp(default)
        tps = [ep << power for power in range((top // ep).bit_length())]
        if self.searches_experts and ep_is_free and default.gpus >= _WIDE_FROM:
            tps += [tp for tp in _WIDE_EPS if tp > top]
        return tps

    def _splits(self, tp: int, ep: Any, dp: bool | None, is_wide: bool) -> Iterator[PoolSettings]:
        """Unless it is asked for, attention is data-parallel only where the experts are spread."""
        is_free = self.searches_experts and tp > 1
        for each_ep in [ep] if ep else [1, tp] if is_free else [1]:
            may_be_dp = is_free and each_ep > 1 and self.options.cp == 1
            for each_dp in [dp] if dp is not None else [False, True] if may_be_dp else [False]:
                if not is_wide or (each_dp and each_ep == tp):
                    yield PoolSettings(tp=tp, ep=each_ep, attention_dp=each_dp)

    def _checked(self, deployment: Deployment) -> Deployment:
        deployment.pool_blocks(1)
        if deployment.gpus > self.own.gpus:
            raise DeploymentError(
                f"a replica on {deployment.gpu.name} at TP {deployment.tp} is {deployment.gpus} "
                f"GPUs, and --gpus is {self.own.gpus}"
            )
        return deployment


def _top_tp(default: Deployment) -> int:
    return max(default.tp, min(default.gpu.gpus_per_node, _LARGEST_NODE) // default.options.cp)


def _shape(deployment: Deployment) -> dict[str, Any]:
    return {name: getattr(deployment.options, name) for name in ("gpu", "tp", "ep", "attention_dp")}


def _check_kv_pools(asked: SpaceSettings, found: list[ReplicaKinds], warnings: list[str]) -> None:
    sharing: dict[object, list[tuple[str, Deployment]]] = {}  # by the option's owner, and the GPU
    for kinds in found:
        for role in PD_ROLES:
            each, own = getattr(kinds.deployments, role), kinds.settings.by_role[role].kv_pool
            sharing.setdefault((role if own else "", each.gpu), []).append((role, each))
    for alike in sharing.values():
        check_kv_pool(alike, {}, remedy="give that --tp to every replica")
    if len({alike[0][1].gpu for alike in sharing.values()}) > 1 and asked.base.hardware.kv_pool:
        warnings.append("--kv-pool is used for every --gpu, whatever memory each has")

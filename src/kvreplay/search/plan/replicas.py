"""The kinds of replica, and the pairs of them, that can run the model. No trace is needed."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice, product
from typing import Any, NamedTuple

from msgspec import structs

from kvreplay.config.options import PD_ROLES
from kvreplay.cost.catalogue.gpu import Gpu
from kvreplay.cost.deployment import Deployment, deploy_on
from kvreplay.errors import DeploymentError, UsageError
from kvreplay.experiment.experiment import Experiment
from kvreplay.experiment.pools import check_kv_pool
from kvreplay.search.plan.settings import SpaceSettings
from kvreplay.words.notices import Notice, notice

_LARGEST_NODE = 8  # GPUs; a rack-scale link does not make a larger TP worth trying unasked
_WIDE_EPS = (16, 32)  # with data-parallel attention, for a model that needs at least...
_WIDE_FROM = 4  # ...so many GPUs


class ReplicaKinds(NamedTuple):
    """A kind of layout, and an experiment that has its pools."""

    kind: str
    experiment: Experiment


def usable_replicas(asked: SpaceSettings) -> tuple[list[ReplicaKinds], list[Notice]]:
    """The kinds of replica that fit within `--gpus`, and notices of why others do not."""
    found, warnings = list[ReplicaKinds](), list[str]()
    for kv_dtype in dict.fromkeys(asked.own.kv_dtype or [None]):
        found += _Lister(asked, kv_dtype, warnings).kinds()
    _check_kv_pools(asked, found)
    warnings = list(dict.fromkeys(warnings))
    lacks_pd = asked.kinds != ("colocated",) and all(each.kind == "colocated" for each in found)
    if lacks_pd and (found or not warnings):
        warnings.append(f"PD needs two replicas, which is more than --gpus {asked.own.gpus}")
    if not found:
        raise DeploymentError("no deployment is possible: " + "; ".join(warnings))
    return found, [notice("not_searched", why=why) for why in warnings]


class _Lister:
    def __init__(self, asked: SpaceSettings, kv_dtype: str | None, warnings: list[str]) -> None:
        self.asked, self.own, self.base, self.warnings = asked, asked.own, asked.base, warnings
        self.options = structs.replace(self.base.hardware, kv_dtype=kv_dtype)
        self.model = self.base.catalogue.model(self.options.model)
        has_pool = self.options.kv_pool or any("kv_pool" in own for own in self.base.own.values())
        self.searches_experts = bool(self.model.experts) and not has_pool  # a pool is one kind's

    def kinds(self) -> Iterator[ReplicaKinds]:
        own, split = self.own, [kind for kind in self.asked.kinds if kind != "colocated"]
        for gpu in dict.fromkeys(own.gpu) if "colocated" in self.asked.kinds else ():
            for each in self._deployments(gpu, ""):
                yield ReplicaKinds("colocated", self._deployed(each, {}))
        listed = self.asked.by_pool.values()
        gpu_pairs: Iterable[tuple[str, ...]] = [(gpu, gpu) for gpu in own.gpu]
        if any("gpu" in each for each in listed):
            gpu_pairs = product(*(each.get("gpu", own.gpu) for each in listed))
        has_one_tp = bool(own.tp) and not any("tp" in each for each in listed)
        for gpus in dict.fromkeys(gpu_pairs) if split else ():
            for prefill, decode in product(*map(self._deployments, gpus, PD_ROLES)):
                fits = prefill.gpus + decode.gpus <= own.gpus
                if fits and (prefill.tp == decode.tp or not has_one_tp):
                    experiment = self._paired(prefill, decode)
                    yield from (ReplicaKinds(kind, experiment) for kind in split)

    def _paired(self, prefill: Deployment, decode: Deployment) -> Experiment:
        """The cluster's options are the prefill replica's, and the decode pool's say the rest."""
        first, second = _shape(prefill), _shape(decode)
        differing = {name: value for name, value in second.items() if value != first[name]}
        if "pp" in differing:
            differing["tp"] = second["tp"]
        if "tp" in differing and max(first["ep"], second["ep"]) > 1:
            differing["ep"] = second["ep"]
        own = self.base.own
        return self._deployed(prefill, {**own, "decode": {**own["decode"], **differing}})

    def _deployed(self, first: Deployment, own: Mapping[str, Mapping[str, Any]]) -> Experiment:
        hardware = structs.replace(self.options, **_shape(first))
        return replace(self.base, hardware=hardware, own=own).deployed()

    def _deployments(self, gpu_name: str, role: str) -> list[Deployment]:
        """Each working way to split the model, among those given or else the usual ones."""
        own, gpu = self.own, self.base.catalogue.gpu(gpu_name)
        fixed = self.base.own[role] if role else {}
        pool_tps, pool_eps = (self.asked.by_pool[role].get(n) if role else () for n in ("tp", "ep"))
        tps, eps = pool_tps or own.tp, pool_eps or own.ep
        given_dp = fixed.get("attention_dp", own.attention_dp)
        usable, faults = {}, dict[int, str]()
        for ep in dict.fromkeys(eps or [1]):
            options = structs.replace(self.options, gpu=gpu_name, ep=ep)
            options = options.of_pool({**fixed, "attention_dp": bool(given_dp)})
            default = None if tps else deploy_on(self.model, gpu, options, own.gpus)
            for tp in sorted(set(tps)) if default is None else self._usual_tps(default, not eps):
                is_wide = default is not None and tp > _top_tp(default)
                may_lower_ep = bool(pool_tps) and not pool_eps
                for split in self._splits(tp, eps and ep, given_dp, is_wide):
                    if may_lower_ep and eps:
                        del split["ep"]
                    try:
                        each = self._checked(deploy_on(self.model, gpu, options.of_pool(split)))
                        usable[each.options] = each
                    except (DeploymentError, UsageError) as error:
                        if tps or (default is not None and tp == default.tp):
                            faults.setdefault(tp, str(error))
        if not tps and "pp" not in fixed and role != "decode":  # vLLM cannot pull KV into one
            pipelines = self._pipelines(list(usable.values()), bool(eps))
            usable |= {each.options: each for each in pipelines}
        working = {each.tp for each in usable.values()}
        if tps or not usable:
            self.warnings += [fault for tp, fault in faults.items() if tp not in working]
        return list(usable.values())

    def _pipelines(self, usable: list[Deployment], ep_is_given: bool) -> Iterator[Deployment]:
        """Pipelines in place of TP across nodes: a node a stage, at the two least depths."""
        experiment = self.base.experiment
        if self.options.pp > 1 or experiment.steering or experiment.engine.scheduler != "vllm":
            return
        for wide in usable:
            tp, sharding = wide.gpu.gpus_per_node, wide.sharding
            if wide.tp > tp and not sharding.attention_dp and not self.options.kv_pool:
                shape = {"tp": tp, "ep": sharding.ep if ep_is_given else min(sharding.ep, tp)}
                stages = range(2, -(-wide.tp // tp) + 1)
                staged = (self._staged(wide, shape | {"pp": count}) for count in stages)
                yield from islice(filter(None, staged), 2)

    def _staged(self, wide: Deployment, shape: dict[str, int]) -> Deployment | None:
        try:
            return self._checked(deploy_on(self.model, wide.gpu, wide.options.of_pool(shape)))
        except (DeploymentError, UsageError):
            return None

    def _usual_tps(self, default: Deployment, ep_is_free: bool) -> list[int]:
        ep, top = default.sharding.ep, _top_tp(default)
        tps = [ep << power for power in range((top // ep).bit_length())]
        if self.searches_experts and ep_is_free and default.gpus >= _WIDE_FROM:
            tps += [tp for tp in _WIDE_EPS if tp > top]
        return tps

    def _splits(self, tp: int, ep: Any, dp: bool | None, is_wide: bool) -> Iterator[dict[str, Any]]:
        """Unless it is asked for, attention is data-parallel only where the experts are spread."""
        is_free = self.searches_experts and tp > 1
        for each_ep in [ep] if ep else [1, tp] if is_free else [1]:
            may_be_dp = is_free and each_ep > 1 and self.options.cp == 1
            for each_dp in [dp] if dp is not None else [False, True] if may_be_dp else [False]:
                if not is_wide or (each_dp and each_ep == tp):
                    yield {"tp": tp, "ep": each_ep, "attention_dp": each_dp}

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
    return {
        name: getattr(deployment.options, name)
        for name in ("gpu", "tp", "ep", "pp", "attention_dp")
    }


def _check_kv_pools(asked: SpaceSettings, found: list[ReplicaKinds]) -> None:
    """Raises where one figure would be the KV pool of unlike replicas."""
    sharing: dict[tuple[str, Gpu], list[Deployment]] = {}  # by the option's owner, and the GPU
    for _, experiment in found:
        for pool in experiment.pools[1:] or experiment.pools:
            owner = pool.name if "kv_pool" in pool.own else ""
            sharing.setdefault((owner, pool.deployment.gpu), []).append(pool.deployment)
    for alike in sharing.values():
        check_kv_pool(alike, remedy="give that --tp to every replica")
    if len({gpu for owner, gpu in sharing if not owner}) > 1 and asked.base.hardware.kv_pool:
        raise UsageError("--kv-pool is that of one kind of GPU; plan each --gpu with its own")

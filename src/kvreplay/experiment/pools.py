"""What runs on a replica of each pool."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from msgspec import structs

from kvreplay.cost.calibration import load_profile
from kvreplay.cost.catalogue.gpu import Gpu
from kvreplay.cost.catalogue.lookup import load_gpu, load_model
from kvreplay.cost.catalogue.model import Model
from kvreplay.cost.deployment import Deployment, deploy_on
from kvreplay.cost.options import HardwareOptions
from kvreplay.cost.profile import Profile
from kvreplay.errors import MismatchError, errors_about
from kvreplay.experiment.experiment import Experiment, Pool
from kvreplay.words.formatting import replica_words
from kvreplay.words.notices import Notice, notice

T = TypeVar("T")


class Catalogue:
    """Models, GPUs and profiles by name or file. Each is read once, so it may be a pipe.

    `locate` gives the path of a name that stands for a file. It pickles with what it has read.
    """

    def __init__(
        self, locate: Callable[[str], str] = str, load: Callable[[str], Model] = load_model
    ) -> None:
        self.locate, self._load_model = locate, load
        self._loaded: dict[object, Any] = {}

    def model(self, name: str) -> Model:
        return self._once(("model", name), lambda: self._load_model(self.locate(name)))

    def gpu(self, name: str) -> Gpu:
        return self._once(("gpu", name), lambda: load_gpu(self.locate(name)))

    def profile(self, gpu: Gpu, kind: str) -> Profile | None:
        return self._once((gpu, kind), lambda: load_profile(gpu, self.locate(kind)))

    def _once(self, key: object, load: Callable[[], T]) -> T:
        if key not in self._loaded:
            self._loaded[key] = load()
        found: T = self._loaded[key]
        return found


def deploy_pools(
    hardware: HardwareOptions,
    own_by_role: Mapping[str, Mapping[str, Any]],
    catalogue: Catalogue,
    most_gpus: int | None = None,
) -> tuple[Pool, ...]:
    """The colocated pool, and then each PD pool. `most_gpus` bounds a default TP."""
    model = catalogue.model(hardware.model)
    first = deploy_on(model, catalogue.gpu(hardware.gpu), hardware, most_gpus)
    known = {_identity(first): first}
    pools = [Pool("colocated", first, catalogue.profile(first.gpu, hardware.cost), {})]
    for role, own in own_by_role.items():
        with errors_of_pool(role):
            options = hardware.of_pool(own, role)
            # Without a --tp, a pool with another GPU, EP, PP or attention has its own default.
            if (gpu := catalogue.gpu(options.gpu)) == first.gpu:
                shapes = [(each.ep, each.pp, each.attention_dp) for each in (options, hardware)]
                is_alike = shapes[0] == shapes[1]
                tp = options.tp or (first.tp if is_alike else None)
                options = structs.replace(options, gpu=hardware.gpu, tp=tp)
            each = deploy_on(model, gpu, options, most_gpus, role)
            profile = catalogue.profile(gpu, hardware.cost)
        pools.append(Pool(role, known.setdefault(_identity(each), each), profile, dict(own)))
    return tuple(pools)


def _identity(deployment: Deployment) -> object:
    options = structs.replace(deployment.options, tp=deployment.tp)
    return deployment.gpu, options, deployment.max_batch_tokens


def errors_of_pool(role: str) -> AbstractContextManager[None]:
    return errors_about(role and f"the {role} pool")


def check_room(pools: Iterable[Pool], block_size: int = 1) -> None:
    """Raise unless each pool's replica holds its weights and a block of KV."""
    for pool in pools:
        with errors_of_pool(pool.deployment.pool):
            pool.deployment.pool_blocks(block_size)


def sharing_kv_pool(pools: Iterable[Pool]) -> list[Deployment]:
    return [pool.deployment for pool in pools if "kv_pool" not in pool.own]


def check_kv_pool(
    sharing: Iterable[Deployment],
    name: str = "--kv-pool",
    remedy: str = "give a PD pool its own with --prefill-kv-pool or --decode-kv-pool",
) -> None:
    """The weights leave each kind of replica its own room, so one figure cannot serve two."""
    kinds = {
        (d.gpu, d.tp, d.sharding.attention_dp, d.sharding.pp): None for d in sharing if d.kv_pool
    }
    if len(kinds) > 1:
        replicas = "; ".join(replica_words(gpu.name, tp, None, dp, pp) for gpu, tp, dp, pp in kinds)
        raise MismatchError(
            f"{name} is the pool at one TP, on one GPU and with one kind of attention, and it "
            f"would be used for all of these: {replicas}. Leave it out, or {remedy}"
        )


def ep_notices(experiment: Experiment) -> Iterator[Notice]:
    """Warn of a PD pool whose own TP splits the experts otherwise than --ep suggests."""
    first = experiment.pools[0].deployment.sharding
    for pool in experiment.pools:
        role, tp, ep = pool.name, pool.deployment.tp, pool.deployment.sharding.ep
        if "tp" not in pool.own or "ep" in pool.own:
            continue
        if ep != first.ep:
            yield notice("pool_ep_lowered", role=role, tp=tp, ep=ep, given=first.ep)
        elif ep > 1 and tp > max(ep, first.tp):
            yield notice("pool_ep_unchanged", role=role, tp=tp, ep=ep, span=tp // ep)

"""What each stack can run. A fault says in words why it cannot, and is empty if it can."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from kvreplay.cost.deployment import Deployment
from kvreplay.experiment.layouts import Layout
from kvreplay.experiment.replica import ReplicaModel
from kvreplay.experiment.scenario import Scenario
from kvreplay.launch import sglang, vllm
from kvreplay.plugins.interfaces import Router
from kvreplay.plugins.loading import Plugin
from kvreplay.serving.routing.options import ScorerOptions, parse_router
from kvreplay.words.formatting import listed

ENGINES = {"vllm": vllm, "sglang": sglang}


class ServingStack(NamedTuple):
    name: str
    engines: tuple[str, ...]
    routers: tuple[str, ...]
    pd_routers: tuple[str, ...]
    # Given each pool's replica, and the router's name.
    replica_fault: Callable[[list[Deployment], str], str]

    def routing_fault(
        self, pools: list[Deployment], layout: Layout, router: str | Plugin[Router]
    ) -> str:
        """Why the stack cannot run this engine, parallelism, layout or router."""
        if (engine := pools[0].options.engine) not in self.engines:
            return f"it runs {' or '.join(self.engines)}, and not {engine}"
        if layout.conditional:
            return "its router does not split requests by the rule of conditional PD"
        if engine == "vllm" and any(1 < each.sharding.ep < each.tp for each in pools):
            return "vLLM spreads experts over all of a replica's --tp GPUs, or none"
        if layout.decode and pools[-1].sharding.pp > 1:
            return "vLLM's NIXL connector cannot decode in a pipeline"
        if any(each.nodes > 1 and each.gpus % each.gpu.gpus_per_host for each in pools):
            return "a replica on several nodes must fill them, as the engines split it evenly"
        routers = self.pd_routers if layout.decode else self.routers
        name, options = (None, None) if isinstance(router, Plugin) else parse_router(router)
        if name not in routers:
            when = "under PD " * bool(layout.decode)
            return f"{when}it routes by {listed(routers)}, and not {router}"
        if isinstance(options, ScorerOptions) and not options.guess_tokens:
            return "its precise prefix scorer, which guess_tokens=0 asks for, is not set up"
        return self.replica_fault(pools, str(name))

    def fault(self, scenario: Scenario, layout: Layout, router: str | Plugin[Router]) -> str:
        replicas = list(scenario.replicas(layout).values())
        if fault := self.routing_fault([each.deployment for each in replicas], layout, router):
            return fault
        return next((fault for each in replicas for fault in _engine_faults(each)), "")


def _engine_faults(replica: ReplicaModel) -> Iterator[str]:
    experiment, options = replica.experiment, replica.deployment.options
    engine, flags, cache = options.engine, ENGINES[options.engine], experiment.caches[0]
    if experiment.steering or experiment.engine.scheduler != engine:
        yield f"{engine} has its own scheduler, and not {experiment.options['scheduler']}"
    if experiment.queue not in list(flags.QUEUES):
        yield f"{engine} has no {experiment.queue} queue"
    if cache.policy not in list(flags.EVICTION):
        yield f"{engine} does not evict by {cache.policy}"
    if cache.size and not replica.spills_to_host:
        yield f"{engine} caches in all its free HBM, and cannot be held to --cache {cache.spec}"
    if experiment.ttl_s:
        yield f"{engine} keeps a prefix until it needs the room, and has no --ttl"
    tokens = replica.pool_tokens // replica.deployment.sharding.attention_ranks
    if (options.max_model_len or 0) > tokens:
        yield f"the KV pool holds {tokens:,} tokens, which is less than --max-model-len"
    if options.cp > 1:
        yield f"{engine} does not split a context as --cp does"
    if (kv_dtype := replica.deployment.sharding.kv_dtype) not in flags.KV_TYPES:
        yield f"{engine} has no {kv_dtype} KV"
    if experiment.overlaps_transfer:
        yield f"{engine} does not send KV layer by layer, as --overlap-transfer has it"
    if experiment.hits_any_prefix and replica.deployment.is_hybrid:
        yield f"{engine} resumes this model only at checkpoints, unlike --hit-rule prefix"
    yield from _tier_faults(replica, engine)


def _tier_faults(replica: ReplicaModel, engine: str) -> Iterator[str]:
    if not (tiers := list(replica.stores().values())[1:]):
        return
    host, *below = tiers
    if host.name != "host" or host.shared:
        yield f"the first tier of {engine} is a replica's own host memory, as in --tier host:500GB"
    elif engine == "vllm" and not host.write_through:
        yield "vLLM writes host memory through"
    elif below and engine == "vllm":
        yield f"vLLM's file store never evicts, unlike the {below[0].name} tier and SGLang's"
    elif len(below) > 1 or (below and not below[0].write_through):
        yield "SGLang has one store below host memory, which is :write-through"


def _of_vllm_router(pools: list[Deployment], router: str) -> str:
    """Where vllm-router picks only the replica, vLLM picks the rank with the least load."""
    ranks = [each.sharding.attention_ranks for each in pools]
    needs_ranks = router != "least-loaded" and (ranks[0] > 1 or router == "cache-aware")
    if needs_ranks and len(set(ranks)) > 1:
        return f"vllm-router cannot pick attention ranks by {router} where the pools' ranks differ"
    return ""


def _of_sglang_router(pools: list[Deployment], router: str) -> str:
    if pools[0].sharding.attention_ranks > 1 and router not in ("least-loaded", "round-robin"):
        return f"sglang-router cannot pick the attention ranks of SGLang 1.0.1 by {router}"
    return ""


def _of_llmd(pools: list[Deployment], _router: str) -> str:
    if any(each.nodes > 1 or each.sharding.attention_ranks > 1 for each in pools):
        return "its manifest has replicas of one node and one attention rank; Dynamo's has any"
    return ""


_BY_LOAD = ("least-loaded", "round-robin", "random")
STACKS = {
    stack.name: stack
    for stack in (
        ServingStack(
            "vllm",
            ("vllm",),
            ("cache-aware", *_BY_LOAD),
            ("cache-aware", *_BY_LOAD),
            _of_vllm_router,
        ),
        # Under PD, the cache_aware of sglang-router 0.3.2 has no prefix tree, and routes at random.
        ServingStack(
            "sglang", ("sglang",), ("cache-aware", *_BY_LOAD), _BY_LOAD, _of_sglang_router
        ),
        # Dynamo has one router mode for both pools, and we always route decodes by load.
        ServingStack(
            "dynamo",
            (*ENGINES,),
            ("kv-aware", *_BY_LOAD),
            ("kv-aware", "least-loaded"),
            lambda *_: "",
        ),
        ServingStack(
            "llm-d", (*ENGINES,), ("llm-d", "least-loaded"), ("llm-d", "least-loaded"), _of_llmd
        ),
    )
}

"""A pool's replica, as each engine's flags need to know it."""

import json
from bisect import bisect_left
from typing import NamedTuple

from kvreplay.cost.deployment import Deployment
from kvreplay.experiment.caches import TierChoice
from kvreplay.experiment.layouts import Layout
from kvreplay.experiment.replica import ReplicaModel
from kvreplay.experiment.scenario import Scenario
from kvreplay.launch.checkpoint import Checkpoint
from kvreplay.serving.blocks import engine_block_size, spec_in_engine_blocks
from kvreplay.serving.replica.footprint import SizeLimit

STORE_FOLDER = "/mnt/kv-store"  # for a tier below host memory
_SURE_SHARE = 0.9  # of an estimated KV pool. vLLM does not start unless it holds one full context


class Server(NamedTuple):
    role: str
    replica: ReplicaModel
    replicas: int
    checkpoint: Checkpoint
    context_tokens: int

    @property
    def deployment(self) -> Deployment:
        return self.replica.deployment

    @property
    def engine(self) -> str:
        return self.deployment.options.engine

    @property
    def redundant_experts(self) -> int:
        sharding = self.deployment.sharding
        return max(sharding.expert_slots(each) - each.count for each in sharding.model.experts)

    @property
    def has_priorities(self) -> bool:
        classes = self.replica.experiment.target.classes.values()
        return any(each.priority for each in classes)

    @property
    def keeps_prefixes(self) -> bool:
        return self.role != "decode" or self.replica.experiment.engine.cache.on_decode_servers

    @property
    def host_bytes(self) -> float:
        return self.replica.host_bytes if self.keeps_prefixes else 0.0

    @property
    def store(self) -> TierChoice | None:
        tiers = self.replica.experiment.tiers if self.keeps_prefixes else ()
        return next((tier for tier in tiers if tier.name != "host"), None)

    @property
    def store_bytes(self) -> int:
        assert self.store is not None
        blocks = self.replica.stores()[self.store.name].capacity_blocks
        return round(blocks * self.replica.block_bytes)

    @property
    def passes_models_context(self) -> bool:
        return self.context_tokens > self.deployment.checkpoint_context_tokens


def servers(
    scenario: Scenario, layout: Layout, checkpoint: Checkpoint, longest: int
) -> list[Server]:
    """`longest` is the most tokens that a request has, with its reply."""
    spec, size = scenario.spec(layout), scenario.first.block_size
    limit = SizeLimit(spec_in_engine_blocks(spec, size), engine_block_size(spec, size))
    context = scenario.first.deployment.model.max_context_tokens
    for footprint in (limit.prefill, limit.decode):
        footprint.max_context_tokens = footprint.max_prompt_tokens = 2 * context
    fitting = bisect_left(range(1, 2 * context), True, key=lambda n: not limit.allows(n, 1))
    tokens = min(context, fitting, max(longest, int(_SURE_SHARE * fitting)))
    tokens = scenario.first.deployment.options.max_model_len or tokens
    return [Server(*pool, checkpoint, tokens) for pool in scenario.pools(layout)]


def as_json(**fields: object) -> str:
    return json.dumps(fields, separators=(",", ":"))

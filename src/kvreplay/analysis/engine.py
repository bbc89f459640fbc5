"""One kind of replica: its deployment, its cost model, and its description for the simulator."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from kvreplay.analysis.plugin_cost import PluginCost
from kvreplay.analysis.settings import Settings
from kvreplay.analysis.specs import blocks_in
from kvreplay.analysis.summary import Store
from kvreplay.arrays import Bools, Floats, Ints
from kvreplay.cache.policies.table import ENDLESS_BLOCKS
from kvreplay.cost.cost import Cost
from kvreplay.cost.deployment import Deployment, deploy_on
from kvreplay.errors import UsageError
from kvreplay.serving.spec import ReplicaSpec, TierSpec
from kvreplay.units import parse_bandwidth


class Latency(NamedTuple):
    ttft_s: Floats
    tpot_s: Floats  # 0 for a request with under two tokens


class Engine:
    def __init__(self, deployment: Deployment, settings: Settings, block_size: int) -> None:
        self.deployment = deployment
        self.settings = settings
        self.block_size = block_size
        self.block_bytes = block_size * deployment.kv_bytes_per_token
        plugin = settings.cost
        kind = settings.hardware.cost
        self.cost = PluginCost(deployment, plugin.fresh()) if plugin else Cost(deployment, kind)

    def is_memory_bound(self, prompt: Ints, cached: Ints) -> Bools:
        """Of each prefill, run alone."""
        flops, moved, _ = self.cost.prefill_work(prompt, cached)
        return flops <= self.deployment.ridge * moved

    def decode_is_compute_bound(self, prompt: Ints, output: Ints) -> Bools:
        flops, moved, _ = Cost.decode(self.cost, prompt, output)
        return flops > self.deployment.ridge * moved

    def accuracy_statement(self) -> str:
        if self.settings.cost:
            return "The error of this cost model has not been measured."
        return self.cost.accuracy.statement

    def range_warnings(self, longest_context: int, largest_batch: int) -> list[str]:
        if self.settings.cost:
            return []
        return self.cost.accuracy.warnings(longest_context, largest_batch)

    def alone(self, prompt: Ints, cached: Ints, output: Ints) -> Latency:
        """Each request's latency on an idle replica."""
        table = self.cost.table()
        ttft_s = self.cost.prefill(prompt, cached).seconds
        ttft_s += table.front_end_s + table.front_end_token_s * prompt
        return Latency(ttft_s, self.cost.decode(prompt, output).seconds / np.maximum(output - 1, 1))

    def replicas(self, count: int) -> ReplicaSpec:
        deployment = self.deployment
        link_bytes_per_s = parse_bandwidth(self.settings.serving.link, "--link") * deployment.gpus
        return ReplicaSpec(
            replicas=count,
            table=self.cost.table(),
            max_batch_tokens=deployment.max_batch_tokens,
            max_seqs=deployment.max_seqs,
            max_context_tokens=deployment.model.max_context_tokens,
            capacity_blocks=self._hbm_blocks,
            idle_limit_blocks=min(self._hbm_blocks, self._cache_blocks),
            tiers=tuple(self._tiers.values()),
            state_tokens=deployment.state_tokens,
            window_tokens=deployment.window_tokens,
            transfer_token_s=deployment.kv_bytes_per_token / link_bytes_per_s,
            gpus=deployment.gpus,
        )

    def stores(self) -> list[Store]:
        """Where one replica can keep prefixes: HBM, then its tiers."""
        hbm = TierSpec(min(self._hbm_blocks, self._cache_blocks), 0.0)
        return [self._store(name, tier) for name, tier in ({"hbm": hbm} | self._tiers).items()]

    def _store(self, name: str, tier: TierSpec) -> Store:
        blocks = None if tier.capacity_blocks == ENDLESS_BLOCKS else tier.capacity_blocks
        return Store(
            name=name,
            capacity_blocks=blocks,
            capacity_bytes=None if blocks is None else round(blocks * self.block_bytes),
            shared=tier.shared,
            write_through=tier.write_through,
        )

    @cached_property
    def _hbm_blocks(self) -> int:
        return min(self.deployment.pool_blocks(self.block_size), ENDLESS_BLOCKS)

    @cached_property
    def _cache_blocks(self) -> int:
        blocks = self.settings.caches[0].capacity_blocks(self.deployment, self.block_size)
        return ENDLESS_BLOCKS if blocks is None else blocks

    @cached_property
    def _tiers(self) -> dict[str, TierSpec]:
        deployment, cache = self.deployment, self.settings.caches[0]
        # Each rank loads its own share, so KV that is copied across ranks is loaded that often.
        distinct_ranks = deployment.gpus / deployment.sharding.kv_copies
        pcie_bytes_per_s = deployment.gpu.pcie_bytes_per_s * distinct_ranks
        tiers = {}
        if cache.policy == "infinite":
            tiers["host"] = TierSpec(ENDLESS_BLOCKS, 0.0)
        elif (beyond_hbm := self._cache_blocks - self._hbm_blocks) > 0:
            tiers["host"] = TierSpec(beyond_hbm, self.block_bytes / pcie_bytes_per_s)
        for tier in self.settings.tiers:
            if tier.name in tiers:
                raise UsageError(
                    f"--cache {cache.spec} already spills into host memory: leave out its size, "
                    "or give --tier host another name"
                )
            tiers[tier.name] = TierSpec(
                blocks_in(tier.size, deployment, self.block_size),
                self.block_bytes / (tier.bytes_per_s or pcie_bytes_per_s),
                tier.shared,
                tier.write_through,
            )
        return tiers

    def with_tp(self, tp: int | None) -> "Engine":
        deployment = self.deployment
        if tp is None or tp == deployment.tp:
            return self
        options = replace(deployment.options, tp=tp, ep=math.gcd(tp, deployment.options.ep))
        other = deploy_on(deployment.model, deployment.gpu, options)
        return Engine(other, self.settings, self.block_size)

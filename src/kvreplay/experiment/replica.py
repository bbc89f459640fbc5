"""One kind of replica: its deployment, its cost model, and its description for the simulator."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from kvreplay.arrays import Floats, Ints
from kvreplay.cache.hit_rule import Hybrid
from kvreplay.cache.policies.table import ENDLESS_BLOCKS
from kvreplay.cost.cost import Cost
from kvreplay.cost.deployment import Deployment
from kvreplay.cost.profile import Profile
from kvreplay.cost.work import Phase
from kvreplay.errors import UsageError
from kvreplay.experiment.caches import blocks_in
from kvreplay.experiment.experiment import Experiment, Pool
from kvreplay.experiment.hybrid import hybrid_of
from kvreplay.experiment.traffic import Traffic
from kvreplay.plugins.interfaces import CostModel, Step
from kvreplay.plugins.loading import Plugin
from kvreplay.serving.replica.timer import StepTimer, plugin_seconds
from kvreplay.serving.spec import PictureWork, ReplicaSpec, TierSpec
from kvreplay.words.notices import Notice, notice


class Latency(NamedTuple):
    ttft_s: Floats
    tpot_s: Floats  # 0 for a request with under two tokens


class ReplicaModel:
    def __init__(
        self, pool: Pool, experiment: Experiment, block_size: int, costs: dict[object, Cost]
    ) -> None:
        self.deployment = deployment = pool.deployment
        self.experiment = experiment
        self.block_size = block_size
        self.block_bytes = block_size * deployment.kv_bytes_per_token
        cost = experiment.cost
        if (key := (deployment.options, deployment.tp, deployment.max_batch_tokens)) not in costs:
            profile = pool.profile and pool.profile.run_by(experiment.engine)
            costs[key] = (
                PluginCost(deployment, profile, cost.fresh())
                if isinstance(cost, Plugin)
                else Cost(deployment, cost, profile)
            )
        self.cost = costs[key]

    @property
    def pool_tokens(self) -> int:
        return self.deployment.pool_blocks(self.block_size) * self.block_size

    @cached_property
    def hybrid(self) -> Hybrid | None:
        """The engine's hit rule for a hybrid model; None where any cached prefix is a hit."""
        if self.deployment.is_hybrid and not self.experiment.hits_any_prefix:
            splits_tail = self.experiment.engine.splits_tail and self.deployment.state_tokens > 0
            return hybrid_of(self.deployment, self.block_size)._replace(splits_tail=splits_tail)
        return None

    def hit_rule_statement(self) -> str:
        assert self.hybrid is not None
        model, engine = self.deployment.model, self.deployment.options.engine
        if self.hybrid.chunked:
            return f"{engine} also caches the KV of {model.name}'s chunked-attention layers"
        statement = f"{engine} resumes {model.name} only at checkpoints, which take room"
        if self.hybrid.block_size == self.block_size:
            return statement
        return f"{statement} and end on blocks of {self.hybrid.block_size:,} tokens"

    def hit_rule_cost(self, traffic: Traffic) -> Iterator[Notice]:
        """Say how many hits a hybrid model's hit rule loses, if the trace has block ids."""
        if self.hybrid and traffic.trace.block_size:
            own, prefix = (
                traffic.rate(traffic.total(traffic.most_hits(rule))) for rule in (self.hybrid, None)
            )
            yield notice("hit_rule_cost", rule=self.hit_rule_statement(), own=own, prefix=prefix)

    def notices(self) -> Iterator[Notice]:
        yield from self.deployment.notices()
        if self.deployment.is_hybrid and self.hybrid is None:
            yield notice("prefix_rule_on_hybrid", model=self.deployment.model.name)
        elif self.hybrid and any(cache.policy == "optimal" for cache in self.experiment.caches):
            yield notice("optimal_ignores_hit_rule")
        if self.hybrid and self.experiment.load.partial_blocks:
            yield notice("partial_blocks_of_hybrid")

    def prefill(self, prompt: Ints, cached: Ints, pictures: PictureWork | None) -> Phase:
        """Each prompt run alone, with the vision encoder's work."""
        phase = self.cost.prefill(prompt, cached)
        if pictures is None:
            return phase
        flops = pictures.uncached_flops(cached)
        return phase._replace(
            flops=phase.flops + flops,
            bf16_flops=phase.bf16_flops + flops,
            seconds=phase.seconds + flops * self.encoder_flop_s,
        )

    def alone(
        self, prompt: Ints, cached: Ints, output: Ints, pictures: PictureWork | None = None
    ) -> Latency:
        """Each request's latency on an idle replica."""
        table = self.cost.table()
        ttft_s = self.prefill(prompt, cached, pictures).seconds
        ttft_s += table.front_end_s + table.front_end_token_s * prompt
        return Latency(ttft_s, self.cost.decode(prompt, output).seconds / np.maximum(output - 1, 1))

    def spec(self, count: int) -> ReplicaSpec:
        deployment, ranks = self.deployment, self.deployment.sharding.attention_ranks
        link_bytes_per_s = self.experiment.link_bytes_per_s * deployment.gpus
        return ReplicaSpec(
            replicas=count,
            table=self.cost.table(),
            max_batch_tokens=deployment.rank_batch_tokens,
            max_seqs=deployment.rank_seqs,
            max_context_tokens=deployment.model.max_context_tokens,
            capacity_blocks=self._hbm_blocks // ranks,
            idle_limit_blocks=min(self._hbm_blocks, self._cache_blocks) // ranks,
            tiers=tuple(_of_one_rank(tier, ranks) for tier in self._tiers.values()),
            state_tokens=deployment.state_tokens,
            window_tokens=deployment.window_tokens,
            transfer_token_s=deployment.kv_bytes_per_token / link_bytes_per_s * ranks,
            gpus=deployment.gpus,
            hybrid=self.hybrid,
            ranks=ranks,
            recv_interval=self.experiment.recv_interval,
            schedules_ahead=self.cost.table().schedules_ahead,
            chunks_prefills=self.experiment.engine.chunks_prefills,
            block_bytes=self.block_bytes,
            encoder_flop_s=self.encoder_flop_s,
        )

    @property
    def encoder_flop_s(self) -> float:
        """The vision encoder runs at the pace of large GEMMs, on one attention rank's GPUs."""
        deployment, profile = self.deployment, self.cost.profile
        peak = deployment.gpu.peak_flops_per_s("bf16") * deployment.sharding.attention_tp
        gemm = profile and profile.kernels.get("gemm_bf16")
        return (profile.engine.compute_scale / gemm.compute if profile and gemm else 1.0) / peak

    def stores(self) -> dict[str, TierSpec]:
        """Where one replica can keep prefixes: HBM, then its tiers."""
        return {"hbm": TierSpec(min(self._hbm_blocks, self._cache_blocks), 0.0)} | self._tiers

    @property
    def spills_to_host(self) -> bool:
        """Whether `--cache` is larger than the replica's KV pool."""
        return self._cache_blocks > self._hbm_blocks

    @property
    def host_bytes(self) -> float:
        """The host RAM that one replica's KV takes, over all its GPUs."""
        host = self._tiers.get("host")
        if host is None or host.shared or self.experiment.caches[0].policy == "infinite":
            return 0.0
        return host.capacity_blocks * self.block_bytes * self.copies_in("host")

    def copies_in(self, tier_name: str, shared: bool = False) -> float:
        """A tier's copies of one block. Each rank offloads its KV, even if others have the same."""
        sharding = self.deployment.sharding
        is_one_copy = (
            self.experiment.engine.shares_host_latents
            and sharding.kv_copies == sharding.attention_tp
            and sharding.model.has_latent_attention
            and self.deployment.nodes == sharding.pp == 1
        )
        return sharding.kv_copies if tier_name == "host" and not (shared or is_one_copy) else 1.0

    @cached_property
    def _hbm_blocks(self) -> int:
        return min(self.deployment.pool_blocks(self.block_size), ENDLESS_BLOCKS)

    @cached_property
    def _cache_blocks(self) -> int:
        blocks = self.experiment.caches[0].capacity_blocks(self.deployment, self.block_size)
        return ENDLESS_BLOCKS if blocks is None else blocks

    @cached_property
    def _tiers(self) -> dict[str, TierSpec]:
        deployment, cache = self.deployment, self.experiment.caches[0]
        # Each rank loads its own share, so KV that is copied across ranks is loaded that often.
        distinct_ranks = deployment.gpus / deployment.sharding.kv_copies
        pcie_bytes_per_s = deployment.gpu.pcie_bytes_per_s * distinct_ranks
        tiers = {}
        if cache.policy == "infinite":
            tiers["host"] = TierSpec(ENDLESS_BLOCKS, 0.0)
        elif (beyond_hbm := self._cache_blocks - self._hbm_blocks) > 0:
            # Host memory that is written through also holds what HBM does.
            is_inclusive = self.experiment.engine.cache.host_writes_through
            blocks = self._cache_blocks if is_inclusive else beyond_hbm
            block_s = self.block_bytes / pcie_bytes_per_s
            tiers["host"] = TierSpec(blocks, block_s, write_through=is_inclusive)
        for tier in self.experiment.tiers:
            if tier.name in tiers:
                raise UsageError(
                    f"--cache {cache.spec} already spills into host memory: leave out its size, "
                    "or give --tier host another name"
                )
            copies = self.copies_in(tier.name, tier.shared)
            blocks = blocks_in(tier.size, deployment, self.block_size, copies)
            block_s = self.block_bytes / (tier.bytes_per_s or pcie_bytes_per_s)
            tiers[tier.name] = TierSpec(blocks, block_s, tier.shared, tier.write_through)
        return {name: tier._replace(name=name) for name, tier in tiers.items()}


def _of_one_rank(tier: TierSpec, ranks: int) -> TierSpec:
    blocks = tier.capacity_blocks if tier.shared else tier.capacity_blocks // ranks
    return tier._replace(capacity_blocks=blocks, block_s=tier.block_s * ranks)


class PluginCost(Cost):
    """The plug-in gives only the steps' times."""

    def __init__(self, deployment: Deployment, profile: Profile | None, plugin: CostModel) -> None:
        super().__init__(deployment, deployment.options.cost, profile)
        self.plugin = plugin

    @cached_property
    def _default(self) -> Callable[[Step], float]:
        return StepTimer(self.table(), self.deployment.rank_batch_tokens).table_seconds

    def prefill(self, context: ArrayLike, cached: ArrayLike) -> Phase:
        budget = self.deployment.rank_batch_tokens
        pairs = zip(np.asarray(context).tolist(), np.asarray(cached).tolist(), strict=True)
        seconds = [
            sum(
                self._ask(request, ((done, min(budget, n - done)),), 0, 0)
                for done in range(min(hit, n - 1), n, budget)
            )
            for request, (n, hit) in enumerate(pairs)
        ]
        return super().prefill(context, cached)._replace(seconds=np.array(seconds))

    def decode(self, prompt: ArrayLike, output: ArrayLike) -> Phase:
        """Asks once for each context at which some request decodes."""
        first = np.asarray(prompt)
        last = first + np.maximum(np.asarray(output) - 1, 0)
        asker = np.full(last.max() + 1, -1)
        for request, (low, high) in enumerate(zip(first.tolist(), last.tolist(), strict=True)):
            asker[low + 1 : high + 1] = request
        step_s = np.zeros(len(asker))
        for context in np.flatnonzero(asker >= 0).tolist():
            step_s[context] = self._ask(int(asker[context]), (), 1, context)
        elapsed_s = np.cumsum(step_s)
        return super().decode(prompt, output)._replace(seconds=elapsed_s[last] - elapsed_s[first])

    def _ask(
        self, request: int, prefills: tuple[tuple[int, int], ...], decodes: int, context: int
    ) -> float:
        step = Step(prefills, decodes, context, self.deployment.gpus)
        return plugin_seconds(self.plugin, step, request, self._default)

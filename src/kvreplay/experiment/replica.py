"""One kind of replica: its deployment, its cost model, and its description for the simulator."""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from kvreplay.arrays import Floats, Ints
from kvreplay.cache.hit_rule import Hybrid
from kvreplay.cache.policies.table import ENDLESS_BLOCKS
from kvreplay.config.units import parse_bandwidth
from kvreplay.cost.calibration import load_profile
from kvreplay.cost.cost import Cost
from kvreplay.cost.deployment import Deployment
from kvreplay.cost.options import PER_RANK_LIMITS
from kvreplay.cost.profile import Profile
from kvreplay.cost.work import Phase
from kvreplay.errors import UsageError
from kvreplay.experiment.hybrid import hybrid_of
from kvreplay.experiment.settings import Settings, blocks_in
from kvreplay.experiment.traffic import Traffic
from kvreplay.plugins.interfaces import CostModel, Step
from kvreplay.serving.replica.timer import plugin_seconds
from kvreplay.serving.spec import ReplicaSpec, TierSpec
from kvreplay.words.formatting import share


class Latency(NamedTuple):
    ttft_s: Floats
    tpot_s: Floats  # 0 for a request with under two tokens


class ReplicaModel:
    def __init__(
        self,
        deployment: Deployment,
        settings: Settings,
        block_size: int,
        profile: Profile | None = None,
        costs: dict[object, Cost] | None = None,
    ) -> None:
        """`profile` takes the place of what `--cost` names, for one that is still being fitted."""
        self.deployment = deployment
        self.settings = settings
        self.block_size = block_size
        self.block_bytes = block_size * deployment.kv_bytes_per_token
        costs, key = {} if costs is None else costs, (deployment.options, deployment.tp)
        if key not in costs and settings.cost:
            costs[key] = PluginCost(deployment, settings.cost.fresh())
        elif key not in costs:
            kind = settings.hardware.cost
            profile = profile or load_profile(deployment.gpu, kind)
            costs[key] = Cost(deployment, kind, profile and profile.run_by(settings.engine))
        self.cost = costs[key]

    @cached_property
    def hybrid(self) -> Hybrid | None:
        """None where any cached prefix is a hit."""
        if self.deployment.is_hybrid and self.settings.replay.hit_rule.lower() == "engine":
            return hybrid_of(self.deployment, self.block_size)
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

    def hit_rule_cost(self, traffic: Traffic) -> list[str]:
        """A sentence, if the model has a hit rule of its own and the trace has block ids."""
        if self.hybrid is None or traffic.trace.block_size is None:
            return []
        own, any_prefix = (
            share(traffic.rate(traffic.total(traffic.most_hits(rule))))
            for rule in (self.hybrid, None)
        )
        return [
            f"{self.hit_rule_statement()}. Endless room hits {own}, and with --hit-rule prefix "
            f"{any_prefix}"
        ]

    @property
    def warnings(self) -> list[str]:
        found, model = list(self.deployment.warnings), self.deployment.model
        if self.deployment.is_hybrid and self.hybrid is None:
            found.append(
                f"--hit-rule prefix counts any cached prefix as a hit. An engine resumes "
                f"{model.name} only where it saved the window or the state, so it hits less"
            )
        elif self.hybrid and any(cache.policy == "optimal" for cache in self.settings.caches):
            found.append("--cache optimal is a bound, and counts any cached prefix as a hit")
        if self.hybrid and self.settings.replay.partial_blocks:
            found.append(
                "--partial-blocks moves only the ceiling, as a checkpoint needs a full block; add "
                "--hit-rule prefix to count as trace publishers do"
            )
        return found

    def resolved_settings(self) -> dict[str, Any]:
        """Every option, with the values that its defaults came to."""
        settings = self.settings
        given = {k: v for k, v in settings.to_dict().items() if k not in PER_RANK_LIMITS}
        resolved = given | self.deployment.settings()
        return resolved | {"cost": settings.cost.name} if settings.cost else resolved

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

    def spec(self, count: int) -> ReplicaSpec:
        deployment, ranks = self.deployment, self.deployment.sharding.attention_ranks
        link_bytes_per_s = parse_bandwidth(self.settings.serving.link, "--link") * deployment.gpus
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
            recv_interval=self.settings.serving.scheduler_recv_interval,
        )

    def stores(self) -> dict[str, TierSpec]:
        """Where one replica can keep prefixes: HBM, then its tiers."""
        return {"hbm": TierSpec(min(self._hbm_blocks, self._cache_blocks), 0.0)} | self._tiers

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
            # Host memory that is written through also holds what HBM does.
            is_inclusive = self.settings.engine.cache.host_writes_through
            blocks = self._cache_blocks if is_inclusive else beyond_hbm
            block_s = self.block_bytes / pcie_bytes_per_s
            tiers["host"] = TierSpec(blocks, block_s, write_through=is_inclusive)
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
        return {name: tier._replace(is_host=name == "host") for name, tier in tiers.items()}


def _of_one_rank(tier: TierSpec, ranks: int) -> TierSpec:
    blocks = tier.capacity_blocks if tier.shared else tier.capacity_blocks // ranks
    return tier._replace(capacity_blocks=blocks, block_s=tier.block_s * ranks)


class PluginCost(Cost):
    """FLOPs and bytes are the roofline's."""

    def __init__(self, deployment: Deployment, plugin: CostModel) -> None:
        super().__init__(deployment, "roofline")
        self.plugin = plugin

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
        return plugin_seconds(self.plugin, step, request)

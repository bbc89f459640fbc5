"""The small languages of `--cache` and `--tier`."""

from collections.abc import Mapping
from typing import NamedTuple

from kvreplay.cache.policies.table import ENDLESS_BLOCKS, choose_policy
from kvreplay.cost.deployment import Deployment
from kvreplay.errors import UsageError
from kvreplay.interfaces import EvictionPolicy
from kvreplay.plugins import Plugin
from kvreplay.units import Size, parse_bandwidth, parse_size

_TIER_FLAGS = {"shared", "write-through", "write-back"}


def blocks_in(size: Size, deployment: Deployment, block_size: int) -> int:
    return min(size.blocks(block_size, deployment.kv_bytes_per_token), ENDLESS_BLOCKS)


class CacheChoice(NamedTuple):
    spec: str
    policy: str | Plugin[EvictionPolicy]
    size: Size | None

    @classmethod
    def parse(cls, spec: str, objects: Mapping[str, object]) -> "CacheChoice":
        name, colon, size = (part.strip() for part in spec.partition(":"))
        policy = choose_policy(objects.get(name, name), name)
        if policy == "infinite" and colon:
            raise UsageError(f"--cache {spec}: an infinite cache takes no size")
        return cls(spec, policy, parse_size(size, "--cache") if colon else None)

    def capacity_blocks(self, deployment: Deployment, block_size: int) -> int | None:
        """None for an infinite cache."""
        if self.policy == "infinite":
            return None
        if self.size is None:
            return deployment.pool_blocks(block_size)
        return blocks_in(self.size, deployment, block_size)


class TierChoice(NamedTuple):
    name: str
    size: Size
    bytes_per_s: float | None  # a replica's; None for its GPUs' PCIe
    shared: bool
    write_through: bool

    @classmethod
    def parse(cls, spec: str) -> "TierChoice":
        name, *parts = (part.strip() for part in spec.split(":"))
        flags = {part.lower() for part in parts} & _TIER_FLAGS
        figures = [part for part in parts if part.lower() not in flags]
        over_pcie = len(figures) == 1 and name.lower() == "host"
        if not name or not (over_pcie or len(figures) == 2) or len(flags - {"shared"}) > 1:
            raise UsageError(
                "--tier: expected NAME:SIZE:BANDWIDTH, as in ssd:4TB:7GB/s, then :shared or "
                f":write-through if wanted (only host may leave out the bandwidth); got {spec!r}"
            )
        return cls(
            name.lower(),
            parse_size(figures[0], "--tier"),
            None if over_pcie else parse_bandwidth(figures[1], "--tier"),
            "shared" in flags,
            "write-through" in flags,
        )

"""`--cache` and `--tier`, parsed."""

from fractions import Fraction
from itertools import pairwise
from typing import Any, NamedTuple

from kvreplay.cache.policies.table import ENDLESS_BLOCKS, choose_policy
from kvreplay.config.options import as_builtins
from kvreplay.config.units import Size, parse_bandwidth, parse_size
from kvreplay.cost.deployment import Deployment
from kvreplay.errors import UsageError
from kvreplay.plugins.interfaces import EvictionPolicy
from kvreplay.plugins.loading import Plugin, is_object, told_apart
from kvreplay.words.formatting import format_bytes

_TIER_FLAGS = {"shared", "write-through", "write-back"}
_PREFIXES = ((10**12, "T"), (10**9, "G"), (2**30, "Gi"), (10**6, "M"), (1, ""))


def blocks_in(size: Size, deployment: Deployment, block_size: int, copies: float = 1.0) -> int:
    return min(size.blocks(block_size, deployment.kv_bytes_per_token * copies), ENDLESS_BLOCKS)


class CacheChoice(NamedTuple):
    spec: str
    policy: str | Plugin[EvictionPolicy]
    size: Size | None

    def capacity_blocks(self, deployment: Deployment, block_size: int) -> int | None:
        """None for an infinite cache."""
        if self.policy == "infinite":
            return None
        if self.size is None:
            return deployment.pool_blocks(block_size)
        return blocks_in(self.size, deployment, block_size)


class TierChoice(NamedTuple):
    spec: str
    name: str
    size: Size
    bytes_per_s: float | None  # a replica's; None for its GPUs' PCIe
    shared: bool
    write_through: bool

    @classmethod
    def parse(cls, spec: str, host_writes_through: bool) -> "TierChoice":
        name, *parts = (part.strip() for part in spec.split(":"))
        flags = {part.lower() for part in parts} & _TIER_FLAGS
        figures = [part for part in parts if part.lower() not in flags]
        over_pcie = len(figures) == 1 and name.lower() == "host"
        if not name or not (over_pcie or len(figures) == 2) or len(flags - {"shared"}) > 1:
            raise UsageError(
                "--tier: expected NAME:SIZE:BANDWIDTH, as in ssd:4TB:7GB/s, then :shared or "
                f":write-through if wanted (only host may leave out the bandwidth); got {spec!r}"
            )
        if name.lower() == "host" and host_writes_through and "write-back" not in flags:
            flags.add("write-through")
        return cls(
            spec,
            name.lower(),
            parse_size(figures[0], "--tier"),
            None if over_pcie else parse_bandwidth(figures[1], "--tier"),
            "shared" in flags,
            "write-through" in flags,
        )

    def part(self, share: Fraction) -> "TierChoice":
        """This tier at a share of its size."""
        amount, unit = max(1, int(self.size.amount * share)), self.size.unit
        scale, prefix = next(pair for pair in _PREFIXES if amount % pair[0] == 0)
        text = f"{amount // scale}{prefix}B" if unit == "bytes" else f"{amount}{unit}"
        name, *parts = self.spec.split(":")
        place = next(n for n, each in enumerate(parts) if each.strip().lower() not in _TIER_FLAGS)
        spec = ":".join([name, *parts[:place], text, *parts[place + 1 :]])
        return self._replace(spec=spec, size=Size(amount, unit))

    @property
    def size_words(self) -> str:
        amount, unit = self.size
        return format_bytes(amount) if unit == "bytes" else f"{amount:,} {unit}"


def caches_of(given: Any, shared: object = None) -> tuple[CacheChoice, ...]:
    """Parse `--cache`: text, a plug-in, a pair of either and a size, or a list of those."""
    given = as_builtins(given)
    items = given if isinstance(given, tuple) and not _is_pair(given) else (given,)
    parts = [_parts(item) for item in items]
    caches = []
    policies = told_apart(choose_policy(name, shared) for name, _ in parts)
    for item, (_, size), policy in zip(items, parts, policies, strict=True):
        spec = item if isinstance(item, str) else ":".join(filter(None, (str(policy), size)))
        if policy == "infinite" and size is not None:
            raise UsageError(f"--cache {spec}: an infinite cache takes no size")
        caches.append(
            CacheChoice(spec, policy, None if size is None else parse_size(size, "--cache"))
        )
    return tuple(caches)


def _is_pair(value: object) -> bool:
    size = value[-1] if isinstance(value, tuple) and len(value) == 2 else None
    return isinstance(size, str) and size.lstrip(". ")[:1].isdigit()


def _parts(item: Any) -> tuple[object, str | None]:
    if isinstance(item, str):
        name, colon, size = (part.strip() for part in item.partition(":"))
        if "=" in size:  # a plug-in's arguments come before any size
            name, colon, size = item.rpartition(":")
            return (item, None) if "=" in size else (name, size)
        return name, size if colon else None
    if not (_is_pair(item) or is_object(item)):
        raise UsageError(f"--cache: expected some text or an EvictionPolicy, got {item!r:.60}")
    return (item[0], item[1]) if _is_pair(item) else (item, None)


def tiers_of(specs: tuple[str, ...], host_writes_through: bool) -> tuple[TierChoice, ...]:
    tiers = tuple(TierChoice.parse(spec, host_writes_through) for spec in specs)
    names = ["hbm", *(tier.name for tier in tiers)]
    if len(set(names)) < len(names):
        raise UsageError("--tier: each tier needs a name of its own, other than hbm")
    for above, below in pairwise(tiers):
        if above.shared and not below.shared:
            raise UsageError(f"--tier: put {below.name} before {above.name}, which is shared")
    return tiers

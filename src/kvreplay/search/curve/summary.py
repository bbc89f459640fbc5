"""The figures of a curve: `--json`, summary.json and `Curve.to_dict()`."""

import math
from typing import Annotated

from msgspec import Meta, field

from kvreplay.evaluate.summary import ApiCost, Figures, TraceSummary


class CurvePoint(Figures, frozen=True, kw_only=True):
    """A null capacity is endless."""

    policy: str
    capacity_blocks: int | None
    capacity_tokens: int | None
    capacity_bytes: int | None
    hit_blocks: int
    hit_tokens: int
    hit_rate: float
    share_of_ceiling: float | None
    saved_gpu_s: Annotated[float, Meta(description="Prefill, against no cache; requests alone.")]
    saved_share: float

    @property
    def size_key(self) -> float:
        return math.inf if self.capacity_blocks is None else self.capacity_blocks


class CurveTarget(Figures, frozen=True, kw_only=True):
    share: float
    point: CurvePoint


class Lifetime(Figures, frozen=True, kw_only=True):
    """Endless room with one --ttl, from the first request after the warm-up to the last."""

    ttl_s: float
    hit_rate: float
    saved_share: Annotated[float, Meta(description="Of prefill time.")]
    mean_resident_gb: float
    peak_resident_gb: float
    gb_hours: float


class CurveSummary(TraceSummary, frozen=True, kw_only=True):
    uncached_prefill_gpu_s: float
    ceiling: CurvePoint
    targets: list[CurveTarget]
    points: Annotated[list[CurvePoint], Meta(description="lru, at the listed capacities.")]
    caches: Annotated[list[CurvePoint], Meta(description="The other policies.")]
    replayed: Annotated[bool, Meta(description="At chosen sizes, for a hybrid model.")] = False
    ttls: Annotated[list[Lifetime], Meta(description="From the shortest.")] = field(
        default_factory=list
    )
    api_cost: Annotated[list[ApiCost], Meta(description="For each of `ttls`.")] = field(
        default_factory=list
    )

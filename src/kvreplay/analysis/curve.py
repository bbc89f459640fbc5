"""How much cache is enough: hit rate and prefill time saved, against capacity."""

import math
from fractions import Fraction
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta

from kvreplay.analysis.engine import Engine
from kvreplay.analysis.lru_curve import LruCurve
from kvreplay.analysis.options import CurveOptions, ReplayOptions
from kvreplay.analysis.run import resolved_settings, source_names, trace_figures
from kvreplay.analysis.settings import Settings
from kvreplay.analysis.specs import blocks_in
from kvreplay.analysis.summary import Figures, TraceSummary
from kvreplay.analysis.traffic import Traffic
from kvreplay.arrays import Ints
from kvreplay.cost.deployment import deploy
from kvreplay.cost.options import HardwareOptions
from kvreplay.errors import DataError, UsageError
from kvreplay.options import reject_unknown
from kvreplay.progress import Progress, ignore_progress
from kvreplay.trace.options import TraceOptions
from kvreplay.trace.read import load
from kvreplay.units import parse_size
from kvreplay.version import VERSION

if TYPE_CHECKING:
    import polars as pl

_GROUPS = (CurveOptions, ReplayOptions, HardwareOptions, TraceOptions)
_MOST_DEFAULT_SIZES = 10


class Point(Figures, frozen=True, kw_only=True):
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


class Target(Figures, frozen=True, kw_only=True):
    share: float
    point: Point


class CurveSummary(TraceSummary, frozen=True, kw_only=True):
    uncached_prefill_gpu_s: float
    ceiling: Point
    targets: list[Target]
    points: Annotated[list[Point], Meta(description="lru, at the listed capacities.")]
    caches: Annotated[list[Point], Meta(description="The other policies.")]


class Curve:
    """What `kvreplay.curve` returns."""

    def __init__(self, summary: CurveSummary, lru: LruCurve, scale: "_Scale") -> None:
        self.summary = summary
        self._lru = lru
        self._scale = scale

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        figures: dict[str, Any] = msgspec.to_builtins(self.summary)
        return figures

    @cached_property
    def corners(self) -> "pl.DataFrame":
        """The whole `lru` curve: it is straight between these rows, and flat after the last."""
        return self._lru.table(self._scale.engine.block_bytes)


def curve(trace: Any, **options: Any) -> Curve:
    """The exact `lru` hit rate at every capacity. The options are those of `kvreplay curve`."""
    return curve_with(trace, options)


def curve_with(source: Any, options: dict[str, Any], progress: Progress = ignore_progress) -> Curve:
    reject_unknown(options, *_GROUPS)
    if options.get("ttl") is not None:
        raise UsageError("the curve has no --ttl; replay each size with `kvreplay run --ttl`")
    own = CurveOptions.take(options | {"cache": None})
    others = options.get("cache")
    others = None if isinstance(others, list | tuple) and not others else others
    shared = {name: value for name, value in options.items() if name not in own.to_dict()}
    settings = Settings.take(shared | {"cache": others})
    deployment = deploy(settings.hardware)
    traffic = Traffic(load(source, settings.trace, progress), settings.replay, settings.trace.seed)
    if traffic.trace.block_size is None:
        raise DataError("the trace has no block ids, so its hit rate is unknown at any capacity")
    engine = Engine(deployment, settings, traffic.block_size)
    lru, scale = LruCurve(traffic, progress), _Scale(traffic, engine)

    def lru_at(blocks: int) -> Point:
        return scale.point("lru", blocks, lru.hit_blocks(blocks))

    def least_for(share: float) -> Point:
        return lru_at(lru.least_capacity(math.ceil(Fraction(str(share)) * scale.ceiling_tokens)))

    sizes = [blocks_in(parse_size(s, "--size"), deployment, traffic.block_size) for s in own.size]
    sizes = sorted(set(sizes or _default_sizes(int(lru.corners[0][-1]), engine.block_bytes)))
    caches = [
        scale.point(str(cache.policy), blocks, traffic.replay(cache.policy, blocks, progress))
        for cache in (settings.caches if others is not None else ())
        for blocks in (
            [cache.capacity_blocks(deployment, traffic.block_size)]
            if cache.size or cache.policy == "infinite"
            else sizes
        )
    ]
    taken = {name for group in _GROUPS for name in group.__struct_fields__} - {"ttl"}
    resolved = {k: v for k, v in resolved_settings(traffic, engine).items() if k in taken}
    resolved |= {"target": list(own.target), "size": list(own.size)}
    summary = CurveSummary(
        version=VERSION,
        sources=source_names(source),
        settings=resolved | ({"cache": []} if others is None else {}),
        warnings=[*traffic.trace.warnings, *deployment.warnings],
        trace=trace_figures(traffic),
        uncached_prefill_gpu_s=scale.uncached_gpu_s,
        ceiling=scale.point("infinite", None, traffic.ceiling),
        targets=[Target(share=share, point=least_for(share)) for share in own.target],
        points=[lru_at(blocks) for blocks in sizes],
        caches=caches,
    )
    return Curve(summary, lru, scale)


def _default_sizes(enough_blocks: int, block_bytes: float) -> list[int]:
    """Round numbers of bytes, up to the first that reaches the ceiling."""
    top = math.ceil(math.log2(max(enough_blocks, 1) * block_bytes / 1e9))
    stride = 2 if top > _MOST_DEFAULT_SIZES else 1
    powers = range(top, top - stride * _MOST_DEFAULT_SIZES, -stride)
    return [blocks for power in powers if (blocks := int(2.0**power * 1e9 // block_bytes))]


class _Scale:
    """Puts hits in terms of the ceiling and of GPU time."""

    def __init__(self, traffic: Traffic, engine: Engine) -> None:
        self.traffic = traffic
        self.engine = engine
        self.ceiling_tokens = traffic.total(traffic.tokens(traffic.ceiling))
        self.uncached_gpu_s = self._prefill_gpu_s(np.zeros_like(traffic.ceiling))

    def point(self, policy: str, blocks: int | None, hit_blocks: Ints) -> Point:
        traffic = self.traffic
        cached = traffic.tokens(hit_blocks)
        hit_tokens = traffic.total(cached)
        saved_gpu_s = self.uncached_gpu_s - self._prefill_gpu_s(cached)
        return Point(
            policy=policy,
            capacity_blocks=blocks,
            capacity_tokens=None if blocks is None else blocks * traffic.block_size,
            capacity_bytes=None if blocks is None else round(blocks * self.engine.block_bytes),
            hit_blocks=traffic.total(hit_blocks),
            hit_tokens=hit_tokens,
            hit_rate=hit_tokens / traffic.prompt_tokens,
            share_of_ceiling=hit_tokens / self.ceiling_tokens if self.ceiling_tokens else None,
            saved_gpu_s=saved_gpu_s,
            saved_share=saved_gpu_s / self.uncached_gpu_s,
        )

    def _prefill_gpu_s(self, cached: Ints) -> float:
        seconds = self.engine.cost.prefill(self.traffic.trace.input_tokens, cached).seconds
        return float(seconds[self.traffic.measured].sum()) * self.engine.deployment.gpus

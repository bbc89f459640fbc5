"""How much cache is enough: hit rate and prefill time saved, against capacity."""

import math
from collections.abc import Mapping
from fractions import Fraction
from functools import cached_property
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from kvreplay.arrays import Ints
from kvreplay.cache.replay import Residency
from kvreplay.config.options import known_options, option_names
from kvreplay.config.units import parse_size
from kvreplay.cost.deployment import deploy
from kvreplay.cost.options import HardwareOptions
from kvreplay.errors import DataError
from kvreplay.evaluate.analysis import Analysis, resolved_settings, source_names, trace_figures
from kvreplay.experiment.command import ALWAYS_NAMED, command_line, worth_naming
from kvreplay.experiment.options import RUN_OPTIONS, ReplayOptions
from kvreplay.experiment.replica import ReplicaModel
from kvreplay.experiment.settings import Settings, blocks_in
from kvreplay.experiment.traffic import Traffic, read_traffic
from kvreplay.files.saved import CURVE
from kvreplay.library.keywords import CurveKeywords
from kvreplay.progress import Progress, ignore_progress
from kvreplay.search.curve.lru import LruCurve
from kvreplay.search.curve.options import CurveOptions
from kvreplay.search.curve.replayed import lru_curve
from kvreplay.search.curve.summary import CurvePoint, CurveSummary, Lifetime, Target
from kvreplay.trace.options import TraceOptions
from kvreplay.version import VERSION
from kvreplay.words.formatting import share

if TYPE_CHECKING:
    import polars as pl

_GROUPS = (CurveOptions, ReplayOptions, HardwareOptions, TraceOptions)
_OPTION_NAMES = option_names(*_GROUPS)
_MOST_DEFAULT_SIZES = 10


class Curve(Analysis[CurveSummary]):
    """What `kvreplay.curve` returns."""

    def __init__(self, summary: CurveSummary, lru: LruCurve, scale: "_Scale") -> None:
        self.summary = summary
        self._lru = lru
        self._scale = scale

    def __repr__(self) -> str:
        summary = self.summary
        return (
            f"<Curve: {summary.trace.requests:,} requests, up to {share(summary.ceiling.hit_rate)}>"
        )

    @property
    def command(self) -> str:
        resolved, given = self.summary.settings, self._scale.replica.settings.to_dict()
        options = {name: value for name, value in given.items() if name in _OPTION_NAMES}
        options |= {name: resolved[name] for name in CurveOptions.__struct_fields__}
        options = worth_naming(options, CurveOptions, *RUN_OPTIONS, always=ALWAYS_NAMED)
        return command_line("curve", self.summary.sources, options)

    def saved_tables(self, progress: Progress = ignore_progress) -> "dict[str, pl.DataFrame]":
        return {CURVE: self.corners}

    @cached_property
    def corners(self) -> "pl.DataFrame":
        """The whole `lru` curve: it is straight between these rows, and flat after the last.

        Under a hybrid model's hit rule, only the rows themselves are exact.
        """
        return self._lru.table(self._scale.replica.block_bytes)


def curve(trace: Any, **options: Unpack[CurveKeywords]) -> Curve:
    """The exact `lru` hit rate at every capacity. The options are those of `kvreplay curve`."""
    return curve_with(trace, options)


def curve_with(
    source: Any, options: Mapping[str, Any], progress: Progress = ignore_progress
) -> Curve:
    options = known_options(options, *_GROUPS)
    own = CurveOptions.take(options | {"cache": None})
    others = options.get("cache")
    others = None if isinstance(others, list | tuple) and not others else others
    shared = {name: value for name, value in options.items() if name not in own.to_dict()}
    settings = Settings.take(shared | {"cache": others})
    deployment = deploy(settings.hardware)
    traffic = read_traffic(source, settings, progress)
    if traffic.trace.block_size is None:
        raise DataError("the trace has no block ids, so its hit rate is unknown at any capacity")
    replica = ReplicaModel(deployment, settings, traffic.block_size)
    lru = lru_curve(traffic, replica.hybrid, progress)
    endless = lru.hit_tokens(None)
    scale = _Scale(traffic, replica, traffic.total(endless))

    def lru_at(blocks: int) -> CurvePoint:
        return scale.point("lru", blocks, lru.hit_tokens(blocks))

    def least_for(target: float) -> CurvePoint:
        return lru_at(lru.least_capacity(math.ceil(Fraction(str(target)) * scale.ceiling_tokens)))

    sizes = [blocks_in(parse_size(s, "--size"), deployment, traffic.block_size) for s in own.size]
    sizes = sorted(set(sizes or _default_sizes(int(lru.corners[0][-1]), replica.block_bytes)))
    caches = [
        scale.point(
            str(cache.policy),
            blocks,
            traffic.replay(cache.policy, blocks, replica.hybrid, progress),
        )
        for cache in (settings.caches if others is not None else ())
        for blocks in (
            [cache.capacity_blocks(deployment, traffic.block_size)]
            if cache.size or cache.policy == "infinite"
            else sizes
        )
    ]
    resolved = {k: v for k, v in resolved_settings(traffic, replica).items() if k in _OPTION_NAMES}
    resolved |= {"target": list(own.target), "size": list(own.size), "ttl": list(own.ttl)}
    rule_warnings = [
        f"{cost}. The curve is replayed at chosen sizes, and is not exact at every one"
        for cost in replica.hit_rule_cost(traffic)
    ]
    ttls = sorted((scale.lifetime(ttl, progress) for ttl in own.ttl), key=lambda each: each.ttl_s)
    rule_warnings += dict.fromkeys(w for each in ttls for w in traffic.ttl_warnings(each.ttl_s))
    summary = CurveSummary(
        version=VERSION,
        sources=source_names(source),
        settings=resolved | ({"cache": []} if others is None else {}),
        replayed=replica.hybrid is not None,
        warnings=[*traffic.trace.warnings, *replica.warnings, *rule_warnings],
        trace=trace_figures(traffic),
        uncached_prefill_gpu_s=scale.uncached_gpu_s,
        ceiling=scale.point("infinite", None, endless),
        targets=[Target(share=target, point=least_for(target)) for target in own.target],
        points=[lru_at(blocks) for blocks in sizes],
        caches=caches,
        ttls=ttls,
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

    def __init__(self, traffic: Traffic, replica: ReplicaModel, ceiling_tokens: int) -> None:
        self.traffic = traffic
        self.replica = replica
        self.ceiling_tokens = ceiling_tokens
        self.uncached_gpu_s = self._prefill_gpu_s(np.zeros_like(traffic.ceiling))

    def point(self, policy: str, blocks: int | None, cached: Ints) -> CurvePoint:
        traffic = self.traffic
        hit_tokens = traffic.total(cached)
        ceiling_tokens = self.ceiling_tokens
        if policy == "optimal":  # it follows the prefix rule
            ceiling_tokens = traffic.total(traffic.most_hits(None))
        saved_gpu_s = self.uncached_gpu_s - self._prefill_gpu_s(cached)
        return CurvePoint(
            policy=policy,
            capacity_blocks=blocks,
            capacity_tokens=None if blocks is None else blocks * traffic.block_size,
            capacity_bytes=None if blocks is None else round(blocks * self.replica.block_bytes),
            hit_blocks=traffic.total(traffic.blocks(cached)),
            hit_tokens=hit_tokens,
            hit_rate=hit_tokens / traffic.prompt_tokens,
            share_of_ceiling=hit_tokens / ceiling_tokens if ceiling_tokens else None,
            saved_gpu_s=saved_gpu_s,
            saved_share=saved_gpu_s / self.uncached_gpu_s,
        )

    def lifetime(self, ttl: str | float, progress: Progress) -> Lifetime:
        traffic, hybrid = self.traffic.with_options(ttl=ttl), self.replica.hybrid
        start_ns, end_ns = traffic.trace.arrival_ns[[traffic.warmup, -1]].tolist()
        held = Residency(start_ns)
        point = self.point("lru", None, traffic.replay("lru", None, hybrid, progress, True, held))
        block_size = hybrid.block_size if hybrid else traffic.block_size
        block_gb = block_size * self.replica.deployment.kv_bytes_per_token / 1e9
        most_blocks = int(held.most_blocks)
        mean_blocks = held.block_time / (end_ns - start_ns) if end_ns > start_ns else most_blocks
        return Lifetime(
            ttl_s=traffic.options.ttl_s,
            hit_rate=point.hit_rate,
            saved_share=point.saved_share,
            mean_resident_gb=mean_blocks * block_gb,
            peak_resident_gb=most_blocks * block_gb,
            gb_hours=held.block_time / traffic.options.speedup / 3.6e12 * block_gb,
        )

    def _prefill_gpu_s(self, cached: Ints) -> float:
        seconds = self.replica.cost.prefill(self.traffic.trace.input_tokens, cached).seconds
        return float(seconds[self.traffic.measured].sum()) * self.replica.deployment.gpus

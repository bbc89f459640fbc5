"""How much cache is enough: hit rate and prefill time saved, against capacity."""

import math
from collections.abc import Mapping
from fractions import Fraction
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from kvreplay.arrays import Ints
from kvreplay.cache.replay import Residency
from kvreplay.config.options import known_options, option_names
from kvreplay.config.units import parse_size
from kvreplay.errors import DataError
from kvreplay.evaluate.api import ApiPrice, api_costs, span_s, ttl_notices
from kvreplay.evaluate.inputs import resolved_settings, trace_figures
from kvreplay.experiment.caches import blocks_in
from kvreplay.experiment.models import one_model
from kvreplay.experiment.options import parse_ttl
from kvreplay.experiment.pools import Catalogue
from kvreplay.experiment.replica import ReplicaModel
from kvreplay.experiment.resolve import Draft
from kvreplay.experiment.scenario import Scenario
from kvreplay.experiment.sources import source_names
from kvreplay.experiment.traffic import Traffic, read_traffic
from kvreplay.progress import Progress, ignore_progress
from kvreplay.search.curve.lru import LruCurve
from kvreplay.search.curve.options import CURVE_OPTIONS, CurveOptions
from kvreplay.search.curve.replayed import lru_curve
from kvreplay.search.curve.summary import CurvePoint, CurveSummary, CurveTarget, Lifetime
from kvreplay.version import VERSION
from kvreplay.words.notices import notice, worded

_MOST_DEFAULT_SIZES = 10


class FoundCurve(NamedTuple):
    summary: CurveSummary
    lru: LruCurve
    replica: ReplicaModel


def find_curve(
    source: Any, options: Mapping[str, Any], progress: Progress = ignore_progress
) -> FoundCurve:
    options = known_options(options, *CURVE_OPTIONS)
    own = CurveOptions.take(options | {"cache": None})
    others = options.get("cache")
    others = None if isinstance(others, list | tuple) and not others else others
    shared = {name: value for name, value in options.items() if name not in own.to_dict()}
    price, catalogue = own.api_price and ApiPrice.parse(own.api_price), Catalogue()
    source, experiment = one_model(
        source,
        shared | {"cache": others},
        option_names(*CURVE_OPTIONS),
        lambda given: Draft.of(given, catalogue).deployed(),
        progress,
    )
    deployment = experiment.pools[0].deployment
    traffic = read_traffic(source, experiment.load, progress)
    if traffic.trace.block_size is None:
        raise DataError("the trace has no block ids, so its hit rate is unknown at any capacity")
    replica = Scenario(experiment, traffic.block_size).first
    lru = lru_curve(traffic, replica.hybrid, progress)
    endless = lru.hit_tokens(None)
    scale = _Scale(traffic, replica, traffic.total(endless))

    def lru_at(blocks: int) -> CurvePoint:
        return scale.point("lru", blocks, lru.hit_tokens(blocks))

    def least_for(target: float) -> CurvePoint:
        return lru_at(lru.least_capacity(math.ceil(Fraction(str(target)) * scale.ceiling_tokens)))

    sizes = [blocks_in(parse_size(s, "--size"), deployment, traffic.block_size) for s in own.size]
    sizes = sorted(set(sizes or _default_sizes(int(lru.corners[0][-1]), replica.block_bytes)))
    caches = []
    for cache in experiment.caches if others is not None else ():
        is_sized = cache.size or cache.policy == "infinite"
        replay = partial(traffic.replay, cache.policy, block_bytes=replica.block_bytes)
        for blocks in (
            [cache.capacity_blocks(deployment, traffic.block_size)] if is_sized else sizes
        ):
            hit_tokens = replay(blocks, replica.hybrid, progress)
            caches.append(scale.point(str(cache.policy), blocks, hit_tokens))
    names = option_names(*CURVE_OPTIONS)
    resolved = {k: v for k, v in resolved_settings(experiment, traffic.trace).items() if k in names}
    resolved |= {"target": list(own.target), "size": list(own.size), "ttl": list(own.ttl)}
    resolved["api_price"] = own.api_price
    ttls_s = sorted(map(parse_ttl, own.ttl)) or (price.usual_ttls_s if price else [])
    ttls = [scale.lifetime(ttl_s, progress) for ttl_s in ttls_s]
    notices = [*traffic.trace.doubts, *replica.notices(), *ttl_notices(ttls_s, span_s(traffic))]
    notices += [notice("hit_rule_cost_of_curve", cost=c) for c in replica.hit_rule_cost(traffic)]
    summary = CurveSummary(
        version=VERSION,
        sources=source_names(source),
        settings=resolved | ({"cache": []} if others is None else {}),
        replayed=replica.hybrid is not None,
        **worded(notices),
        trace=trace_figures(traffic, is_served=False),
        uncached_prefill_gpu_s=scale.uncached_gpu_s,
        ceiling=scale.point("infinite", None, endless),
        targets=[CurveTarget(share=target, point=least_for(target)) for target in own.target],
        points=[lru_at(blocks) for blocks in sizes],
        caches=caches,
        ttls=ttls,
        api_cost=api_costs(traffic, price, ttls_s, progress) if price else [],
    )
    return FoundCurve(summary, lru, replica)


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

    def lifetime(self, ttl_s: float, progress: Progress) -> Lifetime:
        traffic, hybrid = self.traffic, self.replica.hybrid
        start_ns, end_ns = traffic.trace.arrival_ns[[traffic.warmup, traffic.end - 1]].tolist()
        held = Residency(start_ns)
        point = self.point("lru", None, traffic.replay("lru", None, hybrid, progress, ttl_s, held))
        block_size = hybrid.block_size if hybrid else traffic.block_size
        block_gb = block_size * self.replica.deployment.kv_bytes_per_token / 1e9
        most_blocks = int(held.most_blocks)
        mean_blocks = held.block_time / (end_ns - start_ns) if end_ns > start_ns else most_blocks
        return Lifetime(
            ttl_s=ttl_s,
            hit_rate=point.hit_rate,
            saved_share=point.saved_share,
            mean_resident_gb=mean_blocks * block_gb,
            peak_resident_gb=most_blocks * block_gb,
            gb_hours=held.block_time / traffic.load.speedup / 3.6e12 * block_gb,
        )

    def _prefill_gpu_s(self, cached: Ints) -> float:
        prompt, pictures = self.traffic.trace.input_tokens, self.traffic.pictures()
        seconds = self.replica.prefill(prompt, cached, pictures).seconds
        return float(seconds[self.traffic.measured].sum()) * self.replica.deployment.gpus

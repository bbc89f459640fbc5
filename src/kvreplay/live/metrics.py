"""What `/metrics` shows, under each engine's names. Times are simulated."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

_EDGES_S = tuple(float(f"{digit}e{power}") for power in range(-3, 4) for digit in (1, 2.5, 5, 7.5))


class Buckets:
    def __init__(self) -> None:
        self.counts, self.sum_s = [0] * (len(_EDGES_S) + 1), 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(_EDGES_S, seconds)] += 1
        self.sum_s += seconds


@dataclass(slots=True)
class Totals:
    """A replica's counters and histograms, since the start."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    generation_tokens: int = 0
    preemptions: int = 0
    finished: Counter[str] = field(default_factory=Counter)  # by reason
    ttfts: Buckets = field(default_factory=Buckets)
    gaps: Buckets = field(default_factory=Buckets)
    latencies: Buckets = field(default_factory=Buckets)


class RankLoad(NamedTuple):
    running: int
    waiting: int
    used_blocks: int
    blocks: int
    block_size: int


@dataclass
class Scrape(Collector):
    engine: str
    model: str
    tally: Totals
    ranks: list[RankLoad]

    def text(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        yield from self._of_sglang() if self.engine == "sglang" else self._of_vllm()
        yield self._histogram("time_to_first_token_seconds", self.tally.ttfts)
        yield self._histogram("inter_token_latency_seconds", self.tally.gaps)
        yield self._histogram("e2e_request_latency_seconds", self.tally.latencies)

    def _of_vllm(self) -> Iterator[Metric]:
        tally, ranks = self.tally, self.ranks
        yield self._gauge("num_requests_running", [each.running for each in ranks])
        yield self._gauge("num_requests_waiting", [each.waiting for each in ranks])
        yield self._gauge("kv_cache_usage_perc", [e.used_blocks / e.blocks for e in ranks])
        sizes = {"block_size": str(ranks[0].block_size), "num_gpu_blocks": str(ranks[0].blocks)}
        yield self._gauge("cache_config_info", [1] * len(ranks), **sizes)
        adapters = {"max_lora": "0", "running_lora_adapters": "", "waiting_lora_adapters": ""}
        yield self._gauge("lora_requests_info", [1], **adapters)
        yield self._counter("prefix_cache_queries", tally.prompt_tokens)
        yield self._counter("prefix_cache_hits", tally.cached_tokens)
        yield self._counter("prompt_tokens", tally.prompt_tokens)
        yield self._counter("generation_tokens", tally.generation_tokens)
        yield self._counter("num_preemptions", tally.preemptions)
        ends = self._family("request_success", "counter")
        for reason in ("stop", "length", "abort"):
            labels = self._labels(0) | {"finished_reason": reason}
            ends.add_sample(f"{ends.name}_total", labels, tally.finished[reason])
        yield ends

    def _of_sglang(self) -> Iterator[Metric]:
        tally, ranks, aborted = self.tally, self.ranks, self.tally.finished["abort"]
        yield self._gauge("num_running_reqs", [each.running for each in ranks])
        yield self._gauge("num_queue_reqs", [each.waiting for each in ranks])
        yield self._gauge("token_usage", [each.used_blocks / each.blocks for each in ranks])
        yield self._gauge("num_used_tokens", [e.used_blocks * e.block_size for e in ranks])
        yield self._gauge("max_total_num_tokens", [e.blocks * e.block_size for e in ranks])
        yield self._gauge("cache_hit_rate", [tally.cached_tokens / max(1, tally.prompt_tokens)])
        yield self._counter("prompt_tokens", tally.prompt_tokens)
        yield self._counter("cached_tokens", tally.cached_tokens)
        yield self._counter("generation_tokens", tally.generation_tokens)
        yield self._counter("num_retracted_requests", tally.preemptions)
        yield self._counter("num_requests", tally.finished.total() - aborted)
        yield self._counter("num_aborted_requests", aborted)

    def _family(self, name: str, kind: str) -> Metric:
        return Metric(f"{self.engine}:{name}", "Simulated by kvreplay.", kind)

    def _labels(self, rank: int) -> dict[str, str]:
        return {
            "model_name": self.model,
            "dp_rank" if self.engine == "sglang" else "engine": str(rank),
        }

    def _gauge(self, name: str, by_rank: list[float], **labels: str) -> Metric:
        family = self._family(name, "gauge")
        for rank, value in enumerate(by_rank):
            family.add_sample(family.name, self._labels(rank) | labels, value)
        return family

    def _counter(self, name: str, value: int) -> Metric:
        family = self._family(name, "counter")
        family.add_sample(f"{family.name}_total", self._labels(0), value)
        return family

    def _histogram(self, name: str, buckets: Buckets) -> Metric:
        family, labels = self._family(name, "histogram"), self._labels(0)
        edges = (*map(str, _EDGES_S), "+Inf")
        for edge, count in zip(edges, accumulate(buckets.counts), strict=True):
            family.add_sample(f"{family.name}_bucket", labels | {"le": edge}, count)
        family.add_sample(f"{family.name}_count", labels, sum(buckets.counts))
        family.add_sample(f"{family.name}_sum", labels, buckets.sum_s)
        return family

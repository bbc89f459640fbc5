"""Rebuilds the requests that a benchmark sent."""

from collections.abc import Sequence

import numpy as np

from kvreplay.arrays import Ints, Prompts
from kvreplay.cache.hit_rule import block_limits
from kvreplay.errors import DataError
from kvreplay.fit.calibration.measurement import Measurement
from kvreplay.serving.clock import TICKS_PER_S
from kvreplay.serving.spec import Workload
from kvreplay.trace.model import DEFAULT_BLOCK_SIZE, NONE

ROUNDS = 10  # of a closed loop, where the row does not say: the usual benchmark scripts' choice
_MOST_REQUESTS = 2_000_000
_WARM_UP_RPS = 15.0
_PAUSE_S = 3600  # between the stages of a ladder: long enough for any backlog to drain


def is_ladder_stage(row: Measurement) -> bool:
    """A fixed set of prompts at a fixed rate, so that what went before is in the caches."""
    return row.load == "poisson" and row.prompts_per_group is not None


def rebuild(stages: Sequence[Measurement]) -> tuple[Workload, list[slice]]:
    """One row's requests, or those of a ladder's stages in turn; and where each row's lie."""
    row, random = stages[0], np.random.default_rng(0)
    counts = [_requests(stage) for stage in stages]
    rates = [stage.rate_rps if stage.load == "poisson" else None for stage in stages]
    distinct = row.prefix_groups * row.prompts_per_group if row.prompts_per_group else sum(counts)
    if is_ladder_stage(row):
        counts, rates = [distinct, *counts], [_WARM_UP_RPS, *rates]
    if max(distinct, sum(counts), row.prefix_groups) > _MOST_REQUESTS:
        raise DataError(f"it has more than {_MOST_REQUESTS:,} requests")
    gaps_s = [
        random.exponential(1 / r, n) if r else np.zeros(n)
        for n, r in zip(counts, rates, strict=True)
    ]
    for gaps in gaps_s[1:]:
        gaps[0] += _PAUSE_S
    arrival_s = np.cumsum(np.concatenate(gaps_s))
    if arrival_s[-1] * TICKS_PER_S >= 2**62:
        raise DataError("its arrivals span more than the simulator's clock")
    prompt = random.permutation(distinct)[np.arange(sum(counts)) % distinct]
    inputs = _lengths(row.isl, row.len_range_ratio, distinct, random)[prompt]
    inputs = np.maximum(inputs, row.shared_prefix_len)
    ends = np.cumsum(counts).tolist()
    workload = Workload(
        prompts=_prompts(row, inputs, prompt, distinct),
        block_size=DEFAULT_BLOCK_SIZE,
        arrival=((arrival_s - arrival_s[0]) * TICKS_PER_S).astype(np.int64),
        input_tokens=inputs,
        output_tokens=_lengths(row.osl, row.len_range_ratio, len(prompt), random),
        conversation=prompt % row.prefix_groups if row.shared_prefix_len else prompt,
        clients=0 if row.load == "poisson" else row.concurrency or 0,
        has_exact_lengths=True,
    )
    spans = [slice(end - count, end) for end, count in zip(ends, counts, strict=True)]
    return workload, spans[-len(stages) :]


def _requests(row: Measurement) -> int:
    if row.shared_prefix_len > row.isl:
        raise DataError("shared_prefix_len exceeds isl")
    if row.load == "closed_loop" and row.concurrency:
        return row.num_requests or ROUNDS * row.concurrency
    if row.load in ("burst", "static_batch") and (count := row.num_requests or row.concurrency):
        return count
    if row.load == "poisson" and row.rate_rps and row.num_requests:
        if row.concurrency and row.concurrency < row.num_requests:
            raise DataError("a rate together with a limit on concurrency is not modelled")
        return row.num_requests
    needs = {
        "closed_loop": "concurrency",
        "burst": "num_requests",
        "static_batch": "concurrency",
        "poisson": "rate_rps and num_requests",
    }
    if row.load in needs:
        raise DataError(f"a {row.load} load needs {needs[row.load]}")
    raise DataError(f"the load {row.load!r} is none of {', '.join(needs)}")


def _lengths(nominal: float, least_share: float, count: int, random: np.random.Generator) -> Ints:
    """Evenly spread and shuffled, so that a short run has the right mean."""
    shares = least_share + (1 - least_share) * (random.permutation(count) + 0.5) / count
    return np.maximum(1, np.round(nominal * shares)).astype(np.int64)


def _prompts(row: Measurement, inputs: Ints, prompt: Ints, distinct: int) -> Prompts:
    """A chain for each group's shared prefix, and below it a chain for each of its prompts."""
    cacheable, hittable, allocated = block_limits(inputs, DEFAULT_BLOCK_SIZE)
    if row.prefix_cache == "off" or not (row.shared_prefix_len or row.prompts_per_group):
        nothing = np.zeros_like(inputs)
        return Prompts(nothing[:0], nothing[:0], nothing + NONE, nothing, nothing, allocated)
    groups, shared = row.prefix_groups, row.shared_prefix_len // DEFAULT_BLOCK_SIZE
    parent = np.arange(distinct) % groups if shared else np.full(distinct, NONE)
    chain = np.where(cacheable > shared, groups + prompt, prompt % groups)
    return Prompts(
        parent=np.concatenate([np.full(groups, NONE), parent]),
        start=np.concatenate([np.zeros(groups, np.int64), np.full(distinct, shared)]),
        chain=np.where(cacheable > 0, chain, NONE),
        cacheable=cacheable,
        hittable=hittable,
        allocated=allocated,
    )

"""A simulation's outcome as figures."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from msgspec import structs

from kvreplay.arrays import Bools, Floats, Ints
from kvreplay.cache.policies.table import ENDLESS_BLOCKS
from kvreplay.evaluate.fleet import PoolHistory
from kvreplay.evaluate.judge import missed_at_worst
from kvreplay.evaluate.spreads import gap_spread, spread
from kvreplay.evaluate.summary import (
    ClassFigures,
    LatencyShares,
    LostTokens,
    PoolFigures,
    PoolLoad,
    Served,
    Serving,
    Store,
)
from kvreplay.evaluate.tasks import task_figures
from kvreplay.evaluate.windows import is_overloaded, worst_window
from kvreplay.experiment.layouts import Layout
from kvreplay.experiment.replica import ReplicaModel
from kvreplay.experiment.scenario import Scenario
from kvreplay.experiment.target import Target
from kvreplay.experiment.traffic import Traffic
from kvreplay.serving import meter
from kvreplay.serving.blocks import engine_block_size
from kvreplay.serving.clock import TICKS_PER_MS, TICKS_PER_S
from kvreplay.serving.spec import ClusterSpec, Outcome


class _MeasuredTime(NamedTuple):
    """From the first arrival after the warm-up to the last token."""

    start: int
    duration_s: float
    gpu_s: float
    target: Target


def serving_figures(traffic: Traffic, scenario: Scenario, layout: Layout, run: Outcome) -> Serving:
    rows, target = run.completed & run.measured, scenario.experiment.target
    first_tick, last_tick = _ends(run)
    duration_s = (last_tick - first_tick) / TICKS_PER_S
    tiers = scenario.tier_names(layout)
    from_outside = dict(zip(tiers, run.tier_tokens.tolist(), strict=True))
    if run.fetched_tokens:
        from_outside["peers"] = from_outside.get("peers", 0) + run.fetched_tokens
    histories = [PoolHistory(run, number) for number in range(len(scenario.pools(layout)))]
    pools = list(_pools(traffic, scenario, layout, run, rows, histories))
    gpu_s = sum(
        history.replica_s(first_tick, last_tick) * replica.deployment.gpus
        for history, (_, replica, _) in zip(histories, scenario.pools(layout), strict=True)
    )
    span = _MeasuredTime(first_tick, duration_s, gpu_s, target)
    served = _served(traffic, run, run.measured, span)
    token_bytes = scenario.pools(layout)[0][1].deployment.kv_bytes_per_token
    nodes = scenario.experiment.nodes(layout)
    written = zip(tiers, run.written_tokens, strict=True)
    return Serving(
        **structs.asdict(served),
        layout=layout.name,
        gpus=scenario.experiment.gpus(layout),
        nodes=len(nodes.sizes(layout)),
        idle_gpus=nodes.idle_gpus(layout),
        router=str(scenario.experiment.router),
        overloaded=is_overloaded(run, traffic, target),
        judged_attainment=float(1 - missed_at_worst(traffic, target, run)),
        duration_s=duration_s,
        memory_bound_prefills=sum(pool.memory_bound_prefills for pool in pools),
        token_gap_ms=gap_spread(run.gap_counts),
        hit_tokens_by_tier={"hbm": served.hit_tokens - sum(from_outside.values())} | from_outside,
        lost_tokens=_lost_tokens(traffic, scenario.spec(layout), run, rows),
        latency_shares=_latency_shares(run, rows),
        **task_figures(traffic, run, served.e2e_ms),
        pools=pools,
        classes=dict(_classes(traffic, target, run, span)),
        written_bytes_by_tier={name: round(tokens * token_bytes) for name, tokens in written},
    )


def served_figures(traffic: Traffic, target: Target, run: Outcome, gpus: int) -> Served:
    """The figures of a run whose fleet does not change."""
    first_tick, last_tick = _ends(run)
    duration_s = (last_tick - first_tick) / TICKS_PER_S
    span = _MeasuredTime(first_tick, duration_s, gpus * duration_s, target)
    return _served(traffic, run, run.measured, span)


def _ends(run: Outcome) -> tuple[int, int]:
    last = max(int(run.finish[run.measured].max()), int(run.arrival.max()))
    return int(run.arrival[run.measured].min()), last


def _served(traffic: Traffic, run: Outcome, requests: Bools, span: _MeasuredTime) -> Served:
    trace, rows = traffic.trace, requests & run.completed

    def milliseconds(start: Ints, end: Ints, which: Bools) -> Floats:
        return (end - start)[which] / TICKS_PER_MS

    hit_tokens, met = int(run.cached_tokens[rows].sum()), int(run.met_slo[rows].sum())
    prompt_tokens, has_gaps = int(trace.input_tokens[requests].sum()), trace.output_tokens > 1
    has_gaps &= rows
    tpot_ms = spread(
        milliseconds(run.first_token, run.finish, has_gaps) / (trace.output_tokens[has_gaps] - 1)
    )
    window = span.target.shown_window_s, span.target.fewest_in_window
    worst, gpu_s = worst_window(run, requests, span.start, *window), span.gpu_s or math.inf
    return Served(
        completed=int(rows.sum()),
        rejected=int(run.rejected[requests].sum()),
        shed=int(run.shed[requests].sum()),
        aborted=int(run.aborted[requests].sum()),
        hit_rate=None if trace.block_size is None else hit_tokens / prompt_tokens,
        hit_tokens=hit_tokens,
        slo_attainment=met / int(requests.sum()),
        goodput_rps=met / span.duration_s if span.duration_s else 0.0,
        preemptions=int(requests[run.preempted].sum()),
        restarts=int(requests[run.restarted].sum()),
        ttft_ms=spread(milliseconds(run.arrival, run.first_token, rows)),
        tpot_ms=tpot_ms,
        e2e_ms=spread(milliseconds(run.arrival, run.finish, rows)),
        gpu_hours=span.gpu_s / 3600,
        output_tokens_per_s_per_gpu=int(trace.output_tokens[rows].sum()) / gpu_s,
        input_tokens_per_s_per_gpu=int(trace.input_tokens[rows].sum()) / gpu_s,
        tokens_per_s_per_user=1000 / tpot_ms.p50 if tpot_ms.p50 else None,
        worst_window_attainment=(worst.requests - worst.missed) / worst.requests,
        worst_window_start_s=worst.start / TICKS_PER_S,
        worst_window_requests=worst.requests,
    )


def _classes(
    traffic: Traffic, target: Target, run: Outcome, span: _MeasuredTime
) -> Iterator[tuple[str, ClassFigures]]:
    """The figures of each class that has a request after the warm-up."""
    if (classes := traffic.classes(target)) is None:
        return
    for number, name in enumerate(classes.names):
        requests = (classes.of_request == number) & run.measured
        if requests.any():
            figures = ClassFigures(
                **structs.asdict(_served(traffic, run, requests, span)),
                slo_ttft_ms=1000 * classes.slos[number].ttft_s,
                slo_tpot_ms=1000 * classes.slos[number].tpot_s,
                priority=classes.priorities[number],
            )
            yield name, figures


def _lost_tokens(
    traffic: Traffic, spec: ClusterSpec, run: Outcome, rows: Bools
) -> LostTokens | None:
    if traffic.trace.block_size is None:
        return None
    ceiling = traffic.tokens(traffic.ceiling)
    possible = in_whole_blocks = int(ceiling[rows].sum())
    if spec.pools[0].hybrid:
        size = engine_block_size(spec, traffic.block_size)
        hittable = np.minimum(ceiling, traffic.trace.input_tokens - 1)[rows]
        in_whole_blocks = int((hittable // size).sum()) * size
    gone = 0  # in the part of a pause that --max-think cut
    if away := traffic.absences:
        kept = away.limited(traffic.ceiling, traffic.block_size, spec.room_blocks, spec.ttl_s)
        gone = int((ceiling - traffic.tokens(kept))[rows].sum())
    hit_tokens = int(run.cached_tokens[rows].sum())
    lost = LostTokens(
        routing=run.elsewhere_tokens,
        capacity=run.once_cached_tokens - run.elsewhere_tokens - hit_tokens + gone,
        timing=in_whole_blocks - run.once_computed_tokens - gone,
        rejected=int(ceiling[run.measured].sum()) - possible,
        hit_rule=possible - in_whole_blocks + run.once_computed_tokens - run.once_cached_tokens,
    )
    return net_of_gains(lost)


def net_of_gains(lost: LostTokens) -> LostTokens:
    """Set what was gained by serving requests out of order against the other causes.

    The ceiling gives a shared prefix's hits to the later request. If that one computes the prefix
    and is then shed, the earlier one has those hits instead, and they are not lost.
    """
    gained, net = max(0, -lost.timing), {"timing": max(0, lost.timing)}
    for cause in ("rejected", "hit_rule", "capacity", "routing"):
        made_up = min(gained, max(0, getattr(lost, cause)))
        net[cause], gained = getattr(lost, cause) - made_up, gained - made_up
    return LostTokens(**net)


def _latency_shares(run: Outcome, rows: Bools) -> LatencyShares | None:
    if not rows.any():
        return None
    whole, queue, transfer = (
        float(ticks[rows].sum(dtype=np.float64))
        for ticks in (run.finish - run.arrival, run.queue, run.transfer)
    )
    prefill, front_end = float(run.prefill_ticks), run.front_end_s * TICKS_PER_S
    return LatencyShares(
        queue=queue / whole,
        prefill=prefill / whole,
        transfer=transfer / whole,
        decode=max(0.0, 1 - (queue + prefill + transfer + front_end) / whole),
        front_end=front_end / whole,
    )


def _pools(
    traffic: Traffic,
    scenario: Scenario,
    layout: Layout,
    run: Outcome,
    rows: Bools,
    histories: list[PoolHistory],
) -> Iterator[PoolFigures]:
    last_tick = max(_end_of_work(run), int(run.changes[:, 1].max()), 1)
    first_tick = int(run.arrival[run.sent].min())
    for number, (role, replica, count) in enumerate(scenario.pools(layout)):
        here = rows & (run.pool == number)[run.replica]
        compute, memory = (
            sum(ticks[run.pool == number].tolist())
            for ticks in (run.compute_bound, run.memory_bound)
        )
        bound = replica.cost.prefill_is_memory_bound(
            traffic.trace.input_tokens[here], run.cached_tokens[here]
        )
        deployment, gpus = replica.deployment, replica.deployment.gpus
        history = histories[number]
        load, peak_load = _loads(scenario, run, number, history)
        yield PoolFigures(
            role=role,
            model=deployment.model.name,
            replicas=count,
            gpu=deployment.gpu.name,
            tp=deployment.tp,
            ep=deployment.sharding.ep,
            pp=deployment.sharding.pp,
            attention_dp=deployment.sharding.attention_dp,
            max_batch_tokens=deployment.max_batch_tokens,
            max_seqs=deployment.max_seqs,
            gpus=gpus * count,
            nodes=gpus * count / deployment.gpu.gpus_per_host,
            stores=list(_stores(replica)),
            busy=(compute + memory) / TICKS_PER_S / (history.replica_s(first_tick, last_tick) or 1),
            compute_bound_gpu_s=gpus * compute / TICKS_PER_S,
            memory_bound_gpu_s=gpus * memory / TICKS_PER_S,
            prefills=len(bound),
            memory_bound_prefills=int(bound.sum()),
            replicas_over_time=history.changes(count),
            load=load,
            peak_load=peak_load,
        )


def _end_of_work(run: Outcome) -> int:
    return max(int(run.finish.max()), run.last_step_end)


def _loads(
    scenario: Scenario, run: Outcome, pool: int, history: PoolHistory
) -> tuple[PoolLoad | None, PoolLoad | None]:
    """A pool's load over the run, and in the window where it is busiest and nearest its roofs."""
    if run.load is None or not run.load[:, pool].any():
        return None, None
    sums, length = run.load[:, pool], round(scenario.experiment.target.load_window_s * TICKS_PER_S)
    first, last = run.load_start, _end_of_work(run)

    def load(total: Floats, start: int, end: int) -> PoolLoad:
        replica_s, busy_s = history.replica_s(start, end) or math.inf, float(total[meter.BUSY])
        return PoolLoad(
            busy=busy_s / replica_s,
            compute_roof=float(total[meter.COMPUTE_ROOF]) / replica_s,
            bandwidth_roof=float(total[meter.BANDWIDTH_ROOF]) / replica_s,
            kv_used=float(total[meter.KV_USED]) / busy_s,
            decode_batch=float(total[meter.DECODES]) / busy_s,
        )

    strain = sums[:, [meter.BUSY, meter.COMPUTE_ROOF, meter.BANDWIDTH_ROOF]].sum(axis=1)
    peak = int(np.argmax(strain))
    start = first + peak * length
    return load(sums.sum(axis=0), first, last), load(sums[peak], start, min(start + length, last))


def _stores(replica: ReplicaModel) -> Iterator[Store]:
    for name, tier in replica.stores().items():
        blocks = None if tier.capacity_blocks == ENDLESS_BLOCKS else tier.capacity_blocks
        yield Store(
            name=name,
            capacity_blocks=blocks,
            capacity_bytes=None if blocks is None else round(blocks * replica.block_bytes),
            shared=tier.shared,
            write_through=tier.write_through,
        )

"""Small clusters and workloads, made at random or by hand."""

from random import Random

import numpy as np

from caches.prompt_rows import as_prompts, random_hybrid, random_prompts, with_replies
from kvreplay.arrays import Waits
from kvreplay.cache.absences import Absences, Distances
from kvreplay.config.slo import Slo
from kvreplay.cost.table import AttentionTerms, DataParallel, DecodeTerms, StepTable, StepTerms
from kvreplay.plugins.loading import Plugin
from kvreplay.serving.build import QUEUES, SCHEDULERS
from kvreplay.serving.fleet.options import Failure
from kvreplay.serving.routing.options import ROUTER_OPTIONS
from kvreplay.serving.spec import (
    Classes,
    ClusterSpec,
    MeasuredPeriod,
    ReplicaSpec,
    TierSpec,
    Workload,
)
from serving.twin.moves import MovingRouter, Steerer, TwinMovingScript
from serving.twin.script import ByTheClock, KeepsTheReused, ScriptedRouter, TwinScript

MS = 10**9  # ticks
LARGEST_BATCH = 128
MOST_RANKS = 3
IMPATIENT_LLM_D = "llm-d:affinity=0.4,penalty_tokens=30"
TUNED_ROUTERS = [
    "kv-aware:prefill_load_scale=3,overlap_credit=1.5,host_weight=0.5,disk_weight=1",
    "cache-aware:cache_threshold=0.6,balance_abs_threshold=2,balance_rel_threshold=1.1",
    "llm-d:prefix=1,queue=0.5,kv=4,guess_tokens=20",
    "llm-d:cold=0.5,guess_tokens=0",
]


def ints(values):
    return np.array(values, dtype=np.int64)


def terms(step=0.0, token=0.0, context=0.0, local=0.0, largest=0, longest=0.0):
    """A step takes `step`, `token` for each prefill token, and so much for each key read."""
    count = np.arange(max(largest, MOST_RANKS * LARGEST_BATCH) + 1.0)
    flat = np.ones_like(count)
    return StepTerms(
        decode=DecodeTerms(step * flat, context * flat, local * flat, longest * count),
        tokens=step + token * count,
        sampled=0 * flat,
        beside_prefill=DecodeTerms(-token * count, context * flat, local * flat, longest * count),
        full=AttentionTerms(context / 4, context, context / 2, context / 8),
        local=AttentionTerms(local / 4, local, local / 2),
    )


def plain_table(**changes):
    """10 ms a step and 1 ms a prefill token; memory-bound up to 4 prefill tokens."""
    table = StepTable(terms(0.010, 0.001), terms(-0.0045, 0.001), 0, False, 0.0, 0.0, 0.0)
    return table._replace(**changes)


def pools(prefill, decode):
    return (prefill, decode) if decode else (prefill,)


def replicas(count=1, **changes):
    spec = ReplicaSpec(count, plain_table(), LARGEST_BATCH, 16, 10_000, 1000, 1000)
    return spec._replace(**changes)


def workload_of(requests, block_size=4, **changes):
    """From (arrival in ms, prompt tokens, output tokens, ids of the full blocks)."""
    arrival, n, m, ids = zip(*requests, strict=True)
    limits = [((tokens - 1) // block_size, -(-tokens // block_size)) for tokens in n]
    prompts = as_prompts([(chain, *limit) for chain, limit in zip(ids, limits, strict=True)])
    conversation = ints(range(len(n)))
    workload = Workload(prompts, block_size, ints(arrival) * MS, ints(n), ints(m), conversation)
    return workload._replace(**changes)


def aside(rng):
    """Draws that leave the others as they are, so that a seed which a test names keeps its case."""
    return Random(hash(rng.getstate()[1]))


def random_table(rng):
    if rng.random() < 0.3:  # round times, so that events often share an instant
        return plain_table()
    window = rng.choice([0, 0, 7, 30])
    local = 1e-5 * rng.random() if window else 0.0
    drift = rng.choice([-1, 1])
    pooled = terms(token=1e-3), terms(2e-3, 1e-4), terms(token=2e-3), terms(6e-3, 1e-3)
    return plain_table(
        time=terms(
            0.01 * rng.random(),
            0.001 * rng.random(),
            3e-5 * rng.random(),
            local,
            longest=aside(rng).choice([0.0, 2e-6]),
        ),
        excess=terms(-0.01 * drift, 0.001 * drift, 1e-4 * drift, local),
        window=window,
        chunked=rng.random() < 0.5,
        prefill_floor_s=rng.choice([0.0, 0.012]),
        front_end_s=rng.choice([0.0, 0.003]),
        front_end_token_s=rng.choice([0.0, 1e-5]),
        hand_over_s=rng.choice([0.0, 0.002]),
        hand_over_token_s=rng.choice([0.0, 2e-5]),
        arrival_steps=rng.choice([0.0, 1.5]),
        hand_over_steps=rng.choice([0.0, 2.5]),
        graph_tokens=rng.choice([0, 6]),
        graph_floor_s=aside(rng).choice([0.0, 0.013]),
        causal=rng.random() < 0.8,
        data_parallel=rng.choice([None, DataParallel(2, *(each.tokens for each in pooled))]),
    )


def random_waits(rng, count):
    """Chains, forks and joins, some of them from when the other request is sent."""
    waits = (
        (request, rng.randrange(request), rng.choice([0, 0, 7 * MS, 30 * MS]), rng.random() < 0.2)
        for request in range(1, count)
        for _ in range(rng.choice([0, 1, 1, 2, 4]))
    )
    return Waits.joined(Waits.listed(waits))


def random_scenario(rng):
    """The twin's rows, a workload and a cluster, with each mechanism on some of the time."""
    count, size = rng.randint(1, 30), rng.choice([2, 4, 4, 16])
    is_partial = rng.random() < 0.15
    tokens, rows = random_prompts(rng, count, size, is_partial)
    outputs = [rng.choice([0, 1, 2, rng.randrange(12), rng.randrange(50)]) for _ in rows]
    prompts = as_prompts(rows, rng)
    if not is_partial and rng.random() < 0.3:
        rows = with_replies(rows, tokens, outputs, size)
        longer = as_prompts(rows, rng)
        prompts = longer._replace(cacheable=prompts.cacheable, with_reply=longer.cacheable)
    span = rng.choice([1, 40, 400])
    workload = Workload(
        prompts,
        size,
        ints(sorted(rng.randrange(span) * 10 * MS for _ in rows)),
        ints(tokens),
        ints(outputs),
        ints([rng.randrange(5) for _ in rows]),
        clients=rng.choice([0, 0, 0, 1, 6]),
        warmup_requests=rng.choice([0, count // 3]),
        has_exact_lengths=rng.random() < 0.4,
    )
    if rng.random() < 0.35:
        workload = workload._replace(waits=random_waits(rng, count))
        if not workload.clients and rng.random() < 0.4:
            workload = workload._replace(
                period=MeasuredPeriod(50 * MS, rng.choice([100, 900]) * MS)
            )
    if rng.random() < 0.1:  # as after a pause that --max-think cut
        cold = {rng.randrange(count): rng.randrange(3) for _ in range(1 + count // 4)}
        rows = [(ids, min(n, cold.get(i, n)), a) for i, (ids, n, a) in enumerate(rows)]
        runs = Distances(ints([*cold]), *[ints([10**9] * len(cold))] * 3)
        away = Absences(runs, np.ones(len(cold)), ints([*cold.values()]), size)
        workload = workload._replace(absences=away)
    sharing = sorted(rng.random() < 0.4 for _ in range(rng.choice([0, 0, 1, 1, 2])))
    tiers = tuple(
        TierSpec(rng.randint(1, 30), rng.choice([0.0, 0.001, 0.004]), shared, rng.random() < 0.35)
        for shared in sharing
    )
    tiers = tuple(t._replace(name="host" if rng.random() < 0.5 else "ssd") for t in tiers)
    table = random_table(rng)

    hybrid = random_hybrid(rng, size, 0) if not is_partial and rng.random() < 0.4 else None

    def pool(caches_prefixes=True):
        capacity = rng.choice([12, 20, 32, 80, 20, 32, 600]) * (2 if hybrid else 1)
        step_tokens = rng.choice([3, 16, LARGEST_BATCH])
        return ReplicaSpec(
            rng.randint(1, 3),
            table,
            step_tokens,
            rng.choice([2, 8, 64]),
            rng.choice([70, 120, 10_000]),
            capacity,
            rng.choice([capacity, capacity, 6]),
            tiers,
            rng.choice([0, 0, 5]),
            rng.choice([0, 9]) if table.window else 0,
            rng.choice([0.0, 0.0005, 0.002]),
            caches_prefixes=caches_prefixes,
            hybrid=hybrid and hybrid._replace(step_tokens=step_tokens),
            ranks=rng.choice([1, 1, 2, MOST_RANKS]),
            recv_interval=rng.choice([1, 1, 2, 7]),
            schedules_ahead=rng.random() < 0.4,
        )

    policies = ["lru", "lru", "lru", "fifo", "lfu", "s3fifo", "radix", "radix-fifo", "radix-lfu"]
    spec = ClusterSpec(
        pools(pool(), rng.choice([None, pool(rng.random() < 0.8)])),
        rng.choice(policies),
        rng.choice([*ROUTER_OPTIONS, *TUNED_ROUTERS, "kv-aware", "kv-aware", IMPATIENT_LLM_D]),
        rng.choice([*QUEUES, "fcfs"]),
        rng.choice([*SCHEDULERS, "vllm"]),
        ttl_s=rng.choice([0.0, 0.0, 0.0, 0.2]),
        local_prefill=rng.choice([0, 0, -1, 6]),
        overlap_layers=rng.choice([1, 8]),
        seed=rng.randrange(100),
    )
    if spec.scheduler == "vllm" and aside(rng).random() < 0.15:
        spec = spec._replace(pools=tuple(p._replace(chunks_prefills=False) for p in spec.pools))
    return rows, workload, spec


def changing_scenario(rng):
    """A random scenario with some of: priorities, failures, and plug-ins of every kind."""
    rows, workload, spec = random_scenario(rng)
    if rng.random() < 0.5:
        priorities = tuple(rng.choice([-1, 0, 5]) for _ in range(3))
        of_request = ints([*range(3), *(rng.randrange(3) for _ in rows)][: len(rows)])
        slos = (Slo(1, 1),) * 3
        classes = Classes(of_request, ("a", "b", "c"), slos, priorities[: len(rows)])
        workload = workload._replace(classes=classes)
    seed = rng.randrange(10**6)
    script = TwinScript(seed, len(spec.pools)) if rng.random() < 0.5 else None
    if script:
        spec = spec._replace(router=Plugin("scripted", ScriptedRouter(seed, len(spec.pools))))
    downtimes = [0.0, 0.03, 0.2] if script else [None, 0.0, 0.03, 0.2]
    machines, span = sum(pool.replicas for pool in spec.pools), rng.choice([10, 40, 200])
    failures = tuple(
        Failure(rng.randrange(span) / 100, rng.randrange(machines), rng.choice(downtimes))
        for _ in range(rng.choice([0, 1, 2, 5]))
    )
    if rng.random() < 0.25:
        spec = spec._replace(queue=Plugin("by the clock", ByTheClock))
    if rng.random() < 0.25:
        spec = spec._replace(policy=Plugin("keeps the reused", KeepsTheReused))
    return rows, workload, spec._replace(failures=failures), script


def moving_scenario(rng):
    """A changing scenario with a scheduler's plug-in, a router that moves and aborts, or both."""
    rows, workload, spec, script = changing_scenario(rng)
    tiers = [tier._replace(name=f"tier{n}") for n, tier in enumerate(spec.pools[0].tiers)]
    spec = spec._replace(pools=tuple(each._replace(tiers=tuple(tiers)) for each in spec.pools))
    if steers := rng.random() < 0.6:
        hooks = rng.choice(["finish", "budget", "preempt", "finish budget preempt"]).split()
        spec = spec._replace(steering=Plugin("steerer", Steerer.with_only(hooks, bool(tiers))))
    if not steers or rng.random() < 0.5:
        known = rng.randrange(10**6), len(spec.pools), len(rows), bool(tiers)
        failures = tuple(
            each._replace(downtime_s=each.downtime_s or 0.03) for each in spec.failures
        )
        spec = spec._replace(router=Plugin("mover", MovingRouter(*known)), failures=failures)
        script = TwinMovingScript(*known)
    return rows, workload, spec, script

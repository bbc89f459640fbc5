"""Runs a measurement's workload through the simulator."""

import math
from collections.abc import Sequence
from dataclasses import replace
from difflib import get_close_matches

import numpy as np
from msgspec import structs

from kvreplay.arrays import Ints
from kvreplay.config.options import PD_ROLES
from kvreplay.cost.accuracy import load_of
from kvreplay.cost.calibration import load_profile
from kvreplay.cost.catalogue.lookup import load_model
from kvreplay.cost.profile import Profile, ReplicaLoad
from kvreplay.engines.rules import ENGINES
from kvreplay.errors import DataError, DeploymentError, KvreplayError
from kvreplay.experiment.experiment import Experiment
from kvreplay.experiment.layouts import Layout
from kvreplay.experiment.pools import Catalogue, check_kv_pool, check_room, sharing_kv_pool
from kvreplay.experiment.resolve import Draft
from kvreplay.experiment.scenario import Scenario
from kvreplay.fit.calibration.measurement import METRICS, POOL_LIMITS, Measurement
from kvreplay.fit.calibration.recipes import as_run
from kvreplay.fit.calibration.workloads import is_ladder_stage, rebuild
from kvreplay.serving.clock import TICKS_PER_S
from kvreplay.serving.routing.options import ROUTER_OPTIONS, router_name
from kvreplay.serving.simulate import simulate
from kvreplay.serving.spec import Outcome, Watch
from kvreplay.trace.model import DEFAULT_BLOCK_SIZE
from kvreplay.words.notices import Notice, notice

# llm-d's benchmark names its setups. Its approximate scorer weighs as each of the other two does,
# and matches at most 256 blocks of 16 tokens.
_LLMD_SETUPS = {
    "precise": "llm-d:cold=0,guess_tokens=0",
    "estimated": "llm-d:prefix=2,cold=0,guess_tokens=4096",
    "load": "llm-d:prefix=0,cold=0",
}
_MOST_REPLICAS = 4096
_UNLIMITED = 2**31
# For a row that was served although its engine's default share of the HBM would not hold it.
_RAISED_UTILIZATION = 0.95

Metrics = dict[str, float]


class Benchmark:
    """One row, or the stages of one ladder. Raises a `KvreplayError` if it cannot be modelled."""

    def __init__(self, rows: Sequence[Measurement], catalogue: Catalogue) -> None:
        self.rows = list(rows)
        self.row = row = rows[0]
        _check(row)
        self.workload, self.spans = rebuild(rows)
        self.layout = Layout(row.replicas)
        if row.layout == "pd":
            self.layout = Layout(row.prefill_workers, row.replicas)
        self.experiment = _deployed(_draft(as_run(row), catalogue), self.layout)
        pools = self.experiment.pools_of(self.layout)
        self.decode, self.gpu = pools[-1].deployment, self.experiment.pools[0].deployment.gpu
        self.gpus = self.experiment.gpus(self.layout)
        check_room(pools, DEFAULT_BLOCK_SIZE)
        remedy = "give prefill_kv_capacity_tokens or decode_kv_capacity_tokens"
        check_kv_pool(sharing_kv_pool(pools), "kv_capacity_tokens", remedy)

    @property
    def longest_context(self) -> int:
        return int((self.workload.input_tokens + self.workload.output_tokens).max())

    @property
    def largest_batch(self) -> int:
        """The most sequences that the load, the pool and the limit let one attention rank run."""
        row, deployment = self.row, self.decode
        at_once = self.workload.clients or len(self.workload.arrival)
        if row.load == "trace" and row.concurrency:
            at_once = row.concurrency
        if row.load == "poisson" and row.e2e_mean_ms and row.rate_rps:
            at_once = min(at_once, math.ceil(2 * row.rate_rps * row.e2e_mean_ms / 1e3))
        pool_tokens = deployment.pool_blocks(DEFAULT_BLOCK_SIZE) * DEFAULT_BLOCK_SIZE
        fit = pool_tokens // self.workload.input_tokens.mean()
        batch = min(at_once / row.replicas, deployment.max_seqs, fit)
        return math.ceil(batch / deployment.sharding.attention_ranks)

    @property
    def load(self) -> ReplicaLoad:
        lengths = self.workload.input_tokens, self.workload.output_tokens
        return load_of(self.decode, *lengths, self.largest_batch, self.layout.decode > 0)

    def predict(self, cost: str | Profile) -> list[Metrics]:
        """Every metric that the workload has, for each row."""
        experiment = self.experiment
        if isinstance(cost, str):
            pools = [
                replace(p, profile=load_profile(p.deployment.gpu, cost)) for p in experiment.pools
            ]
            experiment = replace(experiment, cost=cost, pools=tuple(pools))
        else:
            experiment = experiment.with_profile(cost)
        spec = Scenario(experiment, self.workload.block_size).spec(self.layout)
        outcome = simulate(self.workload, spec, Watch(experiment.target.slo))
        if not outcome.completed.all():
            raise DeploymentError("a request does not fit in the KV pool that the weights leave")
        return [self._figures(outcome, span) for span in self.measured(outcome)]

    def measured(self, outcome: Outcome) -> Sequence[slice | Ints]:
        """The requests of each row."""
        return self.spans

    def _figures(self, outcome: Outcome, span: slice | Ints) -> Metrics:
        arrival = outcome.arrival[span]
        first, last = outcome.first_token[span], outcome.finish[span]
        outputs, tick_ms = self.workload.output_tokens[span], 1e3 / TICKS_PER_S
        latencies_ms = {
            "ttft": (first - arrival) * tick_ms,
            "tpot": (last - first)[outputs > 1] * tick_ms / (outputs[outputs > 1] - 1),
            "e2e": (last - arrival) * tick_ms,
        }
        duration_s = (last.max() - arrival.min()) / TICKS_PER_S
        figures = {"out_tok_s_per_gpu": float(outputs.sum() / duration_s / self.gpus)}
        for metric in METRICS[:-1]:
            name, statistic, _ = metric.split("_")
            if not (values := latencies_ms[name]).size:
                continue
            if statistic == "mean":
                figures[metric] = float(values.mean())
            elif any(getattr(row, metric) for row in self.rows):
                figures[metric] = float(np.percentile(values, int(statistic[1:])))
        return figures


def _deployed(draft: Draft, layout: Layout) -> Experiment:
    def starts(experiment: Experiment) -> bool:
        deployments = (pool.deployment for pool in experiment.pools_of(layout))
        return all(each.free_bytes > 0 or each.kv_pool for each in deployments)

    as_given = draft.deployed()
    if draft.hardware.gpu_memory_utilization or starts(as_given):
        return as_given
    hardware = structs.replace(draft.hardware, gpu_memory_utilization=_RAISED_UTILIZATION)
    raised = replace(draft, hardware=hardware).deployed()
    return raised if starts(raised) else as_given


def _draft(row: Measurement, catalogue: Catalogue) -> Draft:
    """The row's replicas, as `run` would simulate them."""
    given = {
        "model": row.model,
        "gpu": row.gpu,
        "engine": row.known_engine,
        "tp": row.tp,
        "ep": row.ep,
        "cp": row.cp,
        "attention_dp": row.attn_dp,
        "dtype": row.weight_dtype,
        "kv_dtype": row.kv_dtype,
        "gpu_memory_utilization": row.gpu_memory_utilization,
        "kv_pool": _as_size(row.kv_capacity_tokens),
        "max_batch_tokens": row.max_batch_tokens,
        "max_seqs": row.max_seqs,
        "scheduler_recv_interval": row.recv_interval,
        "draft_tokens": row.draft_tokens,
        "acceptance_rate": row.acceptance_rate,
        "router": row.router and _LLMD_SETUPS.get(row.router.lower(), row.router),
    }
    if row.layout == "pd":
        given |= {
            "prefill_gpu": row.prefill_gpu,
            "prefill_tp": row.prefill_tp,
            "prefill_ep": row.prefill_ep,
            "prefill_attention_dp": row.prefill_attn_dp,
        }
        for role in PD_ROLES:
            tokens, seqs, capacity = (getattr(row, f"{role}_{name}") for name in POOL_LIMITS)
            given[f"{role}_max_batch_tokens"] = tokens
            given[f"{role}_max_seqs"] = seqs
            given[f"{role}_kv_pool"] = _as_size(capacity)
    draft = Draft.of(given, catalogue)
    engine = structs.replace(draft.experiment.engine, mxfp4_by_marlin=row.moe_kernel == "marlin")
    engine = engine.as_measured()
    if row.shared_prefix_len:  # releases differ in how they cache
        engine = engine.of_release(row.engine_version)
    if row.graph_tokens is not None or not row.known_engine:
        engine = structs.replace(engine, graph_tokens=row.graph_tokens or 0)
    return replace(draft, experiment=replace(draft.experiment, engine=engine))


def _as_size(tokens: int | None) -> str | None:
    return None if tokens is None else f"{tokens}tok"


def _nearest_engine(name: str) -> str:
    nearest = get_close_matches("".join(filter(str.isalpha, name.lower())), ENGINES, n=1)
    return f". Did you mean {nearest[0]!r}?" if nearest else ""


def engine_notices(benchmarks: Sequence[Benchmark]) -> list[Notice]:
    rows = [benchmark.row for benchmark in benchmarks]
    found = [
        notice("unknown_engine", name=name, hint=_nearest_engine(name))
        for name in sorted({row.engine for row in rows if row.known_engine is None})
    ]
    if raised := sum(
        len(each.rows)
        for each in benchmarks
        if each.decode.options.gpu_memory_utilization != each.row.gpu_memory_utilization
    ):
        found.append(notice("utilization_raised", count=raised, share=_RAISED_UTILIZATION))
    return found


def build_benchmarks(
    rows: Sequence[Measurement],
) -> tuple[list[Benchmark], list[tuple[Measurement, str]]]:
    """The benchmarks that cover the rows, and the rows that cannot be modelled, with the reason."""

    # The engine served these lengths, whatever the model's config says.
    catalogue = Catalogue(
        load=lambda n: structs.replace(load_model(n), max_context_tokens=_UNLIMITED)
    )
    groups: dict[object, list[Measurement]] = {}
    for index, row in enumerate(rows):
        same_run = structs.replace(
            row, id="", rate_rps=None, num_requests=None, **dict.fromkeys(METRICS)
        )
        groups.setdefault(same_run if is_ladder_stage(row) else index, []).append(row)
    benchmarks, skipped = [], []
    for group in groups.values():
        try:
            benchmarks.append(Benchmark(group, catalogue))
        except KvreplayError as error:
            skipped += [(row, error.args[0]) for row in group]  # without any names to choose from
    return benchmarks, skipped


def _check(row: Measurement) -> None:
    if row.layout not in ("colocated", "pd"):
        raise DataError(f"the mode {row.mode!r} is neither colocated nor disagg")
    if row.layout == "pd" and not row.prefill_workers:
        raise DataError("a disagg row needs prefill_workers")
    limits = (f"{role}_{name}" for role in PD_ROLES for name in POOL_LIMITS)
    for column in ("prefill_workers", "prefill_gpu", *limits) if row.layout == "colocated" else ():
        if getattr(row, column):
            raise DataError(f"it has {column}, so its mode should be disagg")
    if row.prefix_cache not in ("on", "off", "none_shared", "unknown"):
        raise DataError(f"prefix_cache is {row.prefix_cache!r}; expected on or off")
    if row.replicas + row.prefill_workers > _MOST_REPLICAS:
        raise DataError(f"it has more than {_MOST_REPLICAS:,} replicas")
    if (row.recv_interval or 1) > 1 and row.known_engine != "sglang":
        raise DataError("recv_interval is SGLang's, and its engine is not")
    if not (row.spec_decode.startswith("none") or row.draft_tokens):
        raise DataError("it used speculative decoding, and gives no draft_tokens")
    if row.router and router_name(row.router) not in (*ROUTER_OPTIONS, *_LLMD_SETUPS):
        raise DataError(f"the router {row.router!r} is unknown")

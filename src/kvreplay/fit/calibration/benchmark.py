"""Runs a measurement's workload through the simulator."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from difflib import get_close_matches
from functools import lru_cache

import numpy as np
from msgspec.structs import replace

from kvreplay.cost.catalogue.gpu import Gpu
from kvreplay.cost.catalogue.lookup import load_gpu, load_model
from kvreplay.cost.catalogue.model import Model
from kvreplay.cost.deployment import deploy_on
from kvreplay.cost.options import HardwareOptions
from kvreplay.cost.profile import Profile
from kvreplay.engines.rules import ENGINES
from kvreplay.errors import DataError, DeploymentError, KvreplayError
from kvreplay.experiment.layouts import Layout
from kvreplay.experiment.options import PD_ROLES
from kvreplay.experiment.pools import Deployments, check_kv_pool, check_room, deploy_pools
from kvreplay.experiment.scenario import Scenario
from kvreplay.experiment.settings import Settings
from kvreplay.fit.calibration.measurement import METRICS, POOL_LIMITS, Measurement
from kvreplay.fit.calibration.recipes import as_run
from kvreplay.fit.calibration.workloads import is_ladder_stage, rebuild
from kvreplay.serving.clock import TICKS_PER_S
from kvreplay.serving.routing.options import ROUTER_OPTIONS, router_name
from kvreplay.serving.simulate import simulate
from kvreplay.serving.spec import Outcome, Watch
from kvreplay.trace.model import DEFAULT_BLOCK_SIZE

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

    def __init__(
        self, rows: Sequence[Measurement], load: Callable[[str, str], tuple[Model, Gpu]]
    ) -> None:
        self.rows = list(rows)
        self.row = row = rows[0]
        _check(row)
        self.workload, self.spans = rebuild(rows)
        model, self.gpu = load(row.model, row.gpu)
        self.settings = _settings(as_run(row))
        # The engine served these lengths, whatever the model's config says.
        model = replace(model, max_context_tokens=_UNLIMITED)
        self.layout = Layout(row.replicas)
        if row.layout == "pd":
            self.layout = Layout(row.prefill_workers, row.replicas)
        self.deployments = _deployments(model, self.gpu, self.settings, self.layout)
        self.decode = self.deployments.decode
        self.gpus = self.deployments.replica_gpus.used_by(self.layout)
        check_room(self.deployments, [self.layout], DEFAULT_BLOCK_SIZE)
        check_kv_pool(
            self.deployments.used_by(self.layout).items(),
            self.settings.by_role,
            "kv_capacity_tokens",
            "give prefill_kv_capacity_tokens or decode_kv_capacity_tokens",
        )

    @property
    def longest_context(self) -> int:
        return int((self.workload.input_tokens + self.workload.output_tokens).max())

    @property
    def largest_batch(self) -> int:
        """The most sequences that the load, the pool and the limit let one attention rank run."""
        row, deployment = self.row, self.decode
        at_once = self.workload.clients or len(self.workload.arrival)
        if row.load == "poisson" and row.e2e_mean_ms and row.rate_rps:
            at_once = min(at_once, math.ceil(2 * row.rate_rps * row.e2e_mean_ms / 1e3))
        fit = (
            deployment.pool_blocks(DEFAULT_BLOCK_SIZE)
            * DEFAULT_BLOCK_SIZE
            // self.workload.input_tokens.mean()
        )
        batch = min(at_once / row.replicas, deployment.max_seqs, fit)
        return math.ceil(batch / deployment.sharding.attention_ranks)

    def predict(self, cost: str | Profile) -> list[Metrics]:
        """Every metric that the workload has, for each row."""
        settings, profile = self.settings, None if isinstance(cost, str) else cost
        if isinstance(cost, str):
            settings = dataclasses.replace(settings, hardware=replace(settings.hardware, cost=cost))
        scenario = Scenario(self.deployments, settings, self.workload.block_size, profile)
        outcome = simulate(self.workload, scenario.spec(self.layout), Watch(settings.serving.slo))
        if not outcome.completed.all():
            raise DeploymentError("a request does not fit in the KV pool that the weights leave")
        return [self._figures(outcome, span) for span in self.spans]

    def _figures(self, outcome: Outcome, span: slice) -> Metrics:
        arrival, first, last = (
            outcome.arrival[span],
            outcome.first_token[span],
            outcome.finish[span],
        )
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


def _deployments(model: Model, gpu: Gpu, settings: Settings, layout: Layout) -> Deployments:
    def deployed(options: HardwareOptions) -> Deployments:
        return deploy_pools(deploy_on(model, gpu, options), settings.prefill, settings.decode)

    def start(deployments: Deployments) -> bool:
        simulated = deployments.used_by(layout).values()
        return all(each.free_bytes > 0 or each.options.kv_pool for each in simulated)

    options = settings.hardware
    as_given = deployed(options)
    if options.gpu_memory_utilization or start(as_given):
        return as_given
    raised = deployed(replace(options, gpu_memory_utilization=_RAISED_UTILIZATION))
    return raised if start(raised) else as_given


def _settings(row: Measurement) -> Settings:
    """Those with which `run` would simulate the row's replicas."""
    given = {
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
    settings = Settings.take(given)
    engine = replace(settings.engine, mxfp4_by_marlin=row.moe_kernel == "marlin")
    if row.graph_tokens is not None or not row.known_engine:
        engine = replace(engine, graph_tokens=row.graph_tokens or 0)
    return dataclasses.replace(settings, engine=engine)


def _as_size(tokens: int | None) -> str | None:
    return None if tokens is None else f"{tokens}tok"


def _nearest_engine(name: str) -> str:
    nearest = get_close_matches("".join(filter(str.isalpha, name.lower())), ENGINES, n=1)
    return f". Did you mean {nearest[0]!r}?" if nearest else ""


def engine_warnings(benchmarks: Sequence[Benchmark]) -> list[str]:
    rows = [benchmark.row for benchmark in benchmarks]
    found = [
        f"the engine {name!r} is unknown: its rows take vLLM's limits, memory rule and scheduler, "
        f"with no prefills in CUDA graphs{_nearest_engine(name)}"
        for name in sorted({row.engine for row in rows if row.known_engine is None})
    ]
    if raised := sum(
        len(each.rows)
        for each in benchmarks
        if each.decode.options.gpu_memory_utilization != each.row.gpu_memory_utilization
    ):
        found.append(
            f"{raised:,} rows would not start at their engine's default share of the HBM, and "
            f"take {_RAISED_UTILIZATION}: give gpu_memory_utilization or kv_capacity_tokens"
        )
    return found


def build_benchmarks(
    rows: Sequence[Measurement],
) -> tuple[list[Benchmark], list[tuple[Measurement, str]]]:
    """The benchmarks that cover the rows, and the rows that cannot be modelled, with the reason."""

    @lru_cache
    def load(model: str, gpu: str) -> tuple[Model, Gpu]:
        return load_model(model), load_gpu(gpu)

    groups: dict[object, list[Measurement]] = {}
    for index, row in enumerate(rows):
        same_run = replace(row, id="", rate_rps=None, num_requests=None, **dict.fromkeys(METRICS))
        groups.setdefault(same_run if is_ladder_stage(row) else index, []).append(row)
    benchmarks, skipped = [], []
    for group in groups.values():
        try:
            benchmarks.append(Benchmark(group, load))
        except KvreplayError as error:
            skipped += [(row, str(error).partition(" Choose from")[0]) for row in group]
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
    if not row.spec_decode.startswith("none"):
        raise DataError("it used speculative decoding, and gives no acceptance rate")
    if row.router and router_name(row.router) not in (*ROUTER_OPTIONS, *_LLMD_SETUPS):
        raise DataError(f"the router {row.router!r} is unknown")

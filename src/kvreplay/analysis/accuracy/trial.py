"""Runs a measurement's workload through the simulator."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
from msgspec.structs import replace

from kvreplay.analysis.accuracy.llmd import LLMD_ROUTERS, ScoringRouter
from kvreplay.analysis.accuracy.measurement import METRICS, Measurement
from kvreplay.analysis.accuracy.workloads import BLOCK_SIZE, is_ladder_stage, rebuild
from kvreplay.cost.calibration import load_profile
from kvreplay.cost.catalogue import load_gpu, load_model
from kvreplay.cost.cost import Cost
from kvreplay.cost.deployment import Deployment, deploy_on
from kvreplay.cost.gpu import Gpu
from kvreplay.cost.model import Model
from kvreplay.cost.options import HardwareOptions
from kvreplay.cost.profile import Engine, Profile
from kvreplay.errors import DataError, DeploymentError, KvreplayError
from kvreplay.interfaces import Router
from kvreplay.plugins import Plugin
from kvreplay.serving.clock import TICKS_PER_S
from kvreplay.serving.routers.table import ROUTERS
from kvreplay.serving.simulate import simulate
from kvreplay.serving.spec import ClusterSpec, Outcome, ReplicaSpec, Watch

LINK_BYTES_PER_S = 50e9  # `run`'s default, for each prefill GPU; no source states its own
_MOST_REPLICAS = 4096
_UNLIMITED = 2**31

Figures = dict[str, float]


class Trial:
    """One row, or the stages of one ladder. Raises a `KvreplayError` if it cannot be modelled."""

    def __init__(
        self, rows: Sequence[Measurement], load: Callable[[str, str], tuple[Model, Gpu]]
    ) -> None:
        self.rows = list(rows)
        self.row = row = rows[0]
        _check(row)
        self.workload, self.spans = rebuild(rows)
        model, self.gpu = load(row.model, row.gpu)
        self.decode = self._deploy(model, row.tp, row.ep, row.attn_dp)
        self.prefill = None
        self.gpus = row.replicas * self.decode.gpus
        if row.layout == "pd":
            tp = row.prefill_tp or row.tp
            self.prefill = self._deploy(model, tp, row.prefill_ep, row.prefill_attn_dp)
            self.gpus += row.prefill_workers * self.prefill.gpus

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
        fit = deployment.pool_blocks(BLOCK_SIZE) * BLOCK_SIZE // self.workload.input_tokens.mean()
        batch = min(at_once / row.replicas, deployment.max_seqs, fit)
        return math.ceil(batch / deployment.sharding.attention_ranks)

    def predict(self, cost: str | Profile) -> list[Figures]:
        """Every metric that the workload has, for each row."""
        row = self.row
        profile = load_profile(self.gpu, cost) if isinstance(cost, str) else cost
        if profile is not None:
            cost = replace(profile, engine=for_engine(profile.engine, row))
        first = decode = replica_spec(self.decode, cost, row.replicas)
        if self.prefill is not None:
            first = replica_spec(self.prefill, cost, row.prefill_workers)
        spec = ClusterSpec(
            prefill=first,
            decode=None if self.prefill is None else decode,
            router=self._router(first),
            scheduler="sglang" if row.engine.lower() == "sglang" else "vllm",
        )
        outcome = simulate(self.workload, spec, Watch(0.0, 0.0))
        if (outcome.finish < 0).any():
            raise DeploymentError("a request does not fit in the KV pool that the weights leave")
        return [self._figures(outcome, span) for span in self.spans]

    def _deploy(self, model: Model, tp: int, ep: int, attention_dp: bool) -> Deployment:
        row = self.row
        given = {
            "tp": tp,
            "ep": ep,
            "cp": row.cp,
            "attention_dp": attention_dp,
            "dtype": row.weight_dtype,
            "kv_dtype": row.kv_dtype,
            "kv_pool": row.kv_capacity_tokens and f"{row.kv_capacity_tokens}tok",
            "max_batch_tokens": row.max_batch_tokens or source_batch_tokens(row),
            "max_seqs": row.max_seqs,
        }
        deployment = deploy_on(model, self.gpu, HardwareOptions.take(given))
        deployment.pool_blocks(BLOCK_SIZE)
        return deployment

    def _router(self, replicas: ReplicaSpec) -> str | Plugin[Router]:
        name = self.row.router or "kv-aware"
        if name in LLMD_ROUTERS:
            pool_tokens, shared = replicas.capacity_blocks * BLOCK_SIZE, self.row.shared_prefix_len
            return Plugin(name, ScoringRouter(name, pool_tokens, replicas.max_batch_tokens, shared))
        return name

    def _figures(self, outcome: Outcome, span: slice) -> Figures:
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


def for_engine(engine: Engine, row: Measurement) -> Engine:
    """Of the engines measured, only vLLM runs small prefills in CUDA graphs by default."""
    return engine if row.engine.lower() == "vllm" else replace(engine, graph_tokens=0)


def source_batch_tokens(row: Measurement) -> int | None:
    """The step budget that aiconfigurator's benchmark rules give its published runs."""
    if row.source != "aic_nvidia" or row.layout != "colocated" or row.engine == "sglang":
        return None
    prompt = round(row.isl)
    # By default TensorRT-LLM does not chunk prefills, so it uses only room for whole prompts.
    spare = 1500 // prompt * prompt if row.engine == "trtllm" else 1500
    return prompt + spare + (row.concurrency or 0)


def replica_spec(deployment: Deployment, cost: str | Profile, replicas: int) -> ReplicaSpec:
    blocks = deployment.pool_blocks(BLOCK_SIZE)
    return ReplicaSpec(
        replicas=replicas,
        table=Cost(deployment, cost).table(),
        max_batch_tokens=deployment.max_batch_tokens,
        max_seqs=deployment.max_seqs,
        max_context_tokens=_UNLIMITED,  # the engine served these lengths, whatever the config says
        capacity_blocks=blocks,
        idle_limit_blocks=blocks,
        state_tokens=deployment.state_tokens,
        window_tokens=deployment.window_tokens,
        transfer_token_s=deployment.kv_bytes_per_token / (LINK_BYTES_PER_S * deployment.gpus),
    )


def plan_trials(rows: Sequence[Measurement]) -> tuple[list[Trial], list[tuple[Measurement, str]]]:
    """The trials that cover the rows, and the rows that cannot be modelled, with the reason."""

    @lru_cache
    def load(model: str, gpu: str) -> tuple[Model, Gpu]:
        return load_model(model), load_gpu(gpu)

    groups: dict[object, list[Measurement]] = {}
    for index, row in enumerate(rows):
        same_run = replace(row, id="", rate_rps=None, num_requests=None, **dict.fromkeys(METRICS))
        groups.setdefault(same_run if is_ladder_stage(row) else index, []).append(row)
    trials, skipped = [], []
    for group in groups.values():
        try:
            trials.append(Trial(group, load))
        except KvreplayError as error:
            skipped += [(row, str(error).partition(" Choose from")[0]) for row in group]
    return trials, skipped


def _check(row: Measurement) -> None:
    if row.layout not in ("colocated", "pd"):
        raise DataError(f"the mode {row.mode!r} is neither colocated nor disagg")
    if row.layout == "pd" and not row.prefill_workers:
        raise DataError("a disagg row needs prefill_workers")
    if row.layout == "colocated" and row.prefill_workers:
        raise DataError("it has prefill_workers, so its mode should be disagg")
    if row.prefix_cache not in ("on", "off", "none_shared", "unknown"):
        raise DataError(f"prefix_cache is {row.prefix_cache!r}; expected on or off")
    if row.replicas + row.prefill_workers > _MOST_REPLICAS:
        raise DataError(f"it has more than {_MOST_REPLICAS:,} replicas")
    if not row.spec_decode.startswith("none"):
        raise DataError("it used speculative decoding, and gives no acceptance rate")
    if row.router and row.router not in (*ROUTERS, *LLMD_ROUTERS):
        raise DataError(f"the router {row.router!r} is unknown")

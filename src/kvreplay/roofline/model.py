"""A model on one replica's roofline. Each function takes the options of its command."""

import dataclasses
from collections.abc import Mapping
from fractions import Fraction
from math import ceil, floor
from typing import Any, TypeVar

import msgspec
import numpy as np
import polars as pl

from kvreplay.config.options import Options, known_options
from kvreplay.cost.cost import Cost
from kvreplay.cost.deployment import deploy
from kvreplay.cost.options import HardwareOptions
from kvreplay.cost.work import Operator
from kvreplay.errors import DeploymentError
from kvreplay.roofline.options import (
    DecodeOptions,
    PrefillOptions,
    StepOptions,
    ThresholdOptions,
    parse_count,
    parse_counts,
    parse_shares,
)
from kvreplay.roofline.sheet import Roof, Sheet
from kvreplay.words.notices import notice

Question = TypeVar("Question", bound=Options)

_RATES_BY_BOUND = {
    "memory": ("memory_bytes_per_s",),
    "compute": ("bf16_flops_per_s", "fp8_flops_per_s", "fp4_flops_per_s"),
}


def overview(**given: Any) -> Sheet:
    """The tables `decode`, `prefill` and `threshold`, at a few sizes."""
    _, replica = _open(Options, given)
    contexts, batches = [4_000, 32_000, 128_000], [1, 32, 128]
    reuses = [Fraction(percent, 100) for percent in (0, 50, 95, 99)]
    tables = {
        "decode": replica.decode(contexts, batches),
        "prefill": replica.prefill(contexts, reuses),
        "threshold": replica.threshold(parse_counts(ThresholdOptions().context, "--context")),
    }
    return replica.sheet(tables, contexts[-1])


def decode(**given: Any) -> Sheet:
    options, replica = _open(DecodeOptions, given)
    contexts = parse_counts(options.context, "--context")
    batches = parse_counts(options.batch, "--batch")
    table = replica.decode(contexts, batches)
    return replica.sheet({"decode": table}, contexts[-1], context=contexts, batch=batches)


def prefill(**given: Any) -> Sheet:
    options, replica = _open(PrefillOptions, given)
    contexts = parse_counts(options.context, "--context")
    reuses = parse_shares(options.reuse, "--reuse")
    table = replica.prefill(contexts, reuses)
    shares = [float(reuse) for reuse in reuses]
    return replica.sheet({"prefill": table}, contexts[-1], context=contexts, reuse=shares)


def threshold(**given: Any) -> Sheet:
    options, replica = _open(ThresholdOptions, given)
    contexts = parse_counts(options.context, "--context")
    return replica.sheet({"threshold": replica.threshold(contexts)}, contexts[-1], context=contexts)


def step(**given: Any) -> Sheet:
    """The table `step`: the operators, slowest first, and then their `total`."""
    options, replica = _open(StepOptions, given)
    new = parse_count(options.new, "--new")
    cached = parse_count(options.cached, "--cached", least=0)
    batch = parse_count(options.batch, "--batch")
    table = replica.step(new, cached, batch)
    return replica.sheet({"step": table}, cached + new, new=new, cached=cached, batch=batch)


def _open(question: type[Question], given: Mapping[str, Any]) -> tuple[Question, "_Tabulator"]:
    given = known_options(given, question, HardwareOptions)
    return question.take(given), _Tabulator(HardwareOptions.take(given))


class _Tabulator:
    """Makes the tables, and gathers what the user should be told about them."""

    def __init__(self, options: HardwareOptions) -> None:
        self.deployment = deployment = deploy(options)
        self.cost = Cost(deployment, options.cost)
        gpu, dtype = deployment.gpu, deployment.dtype
        peak = gpu.peak_flops_per_s(dtype)
        self.roof = Roof(
            gpu.name, gpu.compute_dtype(dtype), peak, gpu.memory_bytes_per_s, deployment.gpus
        )
        self.warnings = list(deployment.notices())
        try:
            self.pool_tokens = deployment.pool_blocks(1)
        except DeploymentError as error:
            # FLOPs and bytes are still worth knowing, as for a probed CPU or a what-if model.
            self.pool_tokens = 0
            self.warnings.append(notice("replica_cannot_run", why=str(error)))

    def sheet(self, tables: dict[str, pl.DataFrame], longest: int, **settings: Any) -> Sheet:
        model = self.deployment.model
        if longest > model.max_context_tokens:
            self.warnings.append(
                notice("context_extrapolated", model=model.name, tokens=model.max_context_tokens)
            )
        return Sheet(self.deployment.settings() | settings, self.roof, tables, tuple(self.warnings))

    def decode(self, contexts: list[int], batches: list[int]) -> pl.DataFrame:
        self._check_limit(batches[-1], self.deployment.max_seqs, "sequences", "--max-seqs")
        rows = []
        for context in contexts:
            for batch in batches:
                work = _total(self.cost.operators(1, context, batch))
                rows.append(
                    {"context": context, "batch": batch}
                    | self._placed(work)
                    | {"tokens_per_s": batch / work.seconds, "fits": self._fits(context + 1, batch)}
                )
        return pl.DataFrame(rows)

    def prefill(self, contexts: list[int], reuses: list[Fraction]) -> pl.DataFrame:
        rows = []
        for context in contexts:
            decoding = _total(self.cost.operators(1, context))
            for reuse in reuses:
                cached = min(floor(reuse * context), context - 1)  # one token is always computed
                work = Operator("prefill", *map(float, self.cost.prefill(context, cached)))
                ratio = (work.flops / work.bytes) / (decoding.flops / decoding.bytes)
                rows.append(
                    {"context": context, "reuse": float(reuse), "new_tokens": context - cached}
                    | self._placed(work)
                    | {"intensity_over_decode": ratio, "fits": self._fits(context, 1)}
                )
        return pl.DataFrame(rows)

    def threshold(self, contexts: list[int]) -> pl.DataFrame:
        rows = []
        for context in contexts:
            below = self.cost.memory_bound_below(context)
            cached = context - (below - 1) if below > 1 else None
            rows.append((context, below, cached, None if cached is None else cached / context))
        counts = dict.fromkeys(("context", "memory_bound_below", "cached_tokens"), pl.Int64())
        return pl.DataFrame(rows, schema=counts | {"reuse": pl.Float64()}, orient="row")

    def step(self, new: int, cached: int, batch: int) -> pl.DataFrame:
        deployment = self.deployment
        self._check_limit(batch, deployment.max_seqs, "sequences", "--max-seqs")
        self._check_limit(new * batch, deployment.max_batch_tokens, "tokens", "--max-batch-tokens")
        if self.pool_tokens and not self._fits(cached + new, batch):
            self.warnings.append(notice("step_does_not_fit", tokens=self.pool_tokens))
        operators = sorted(self.cost.operators(new, cached, batch), key=lambda op: -op.seconds)
        total = _total(operators)
        bounds = self._operator_bounds(new, cached, batch)
        rows = [
            {"operator": op.name} | self._placed(op) | {"bound": bounds.get(op.name, "overhead")}
            for op in operators
        ]
        rows.append({"operator": total.name} | self._placed(total))
        return pl.DataFrame(rows).with_columns(time_share=pl.col("seconds") / total.seconds)

    def _operator_bounds(self, new: int, cached: int, batch: int) -> dict[str, str]:
        """What limits each operator at datasheet speeds: the rate whose rise shortens it most.

        FLOPs and bytes will not do here, as one rank may have more than its share of the work.
        """
        gpu = self.deployment.gpu
        kind = "simple" if self.deployment.options.cost.lower() == "simple" else "roofline"

        def seconds(faster: tuple[str, ...]) -> dict[str, float]:
            rates = {name: rate * (1 + 1e-6) for name in faster if (rate := getattr(gpu, name))}
            tuned = dataclasses.replace(self.deployment, gpu=msgspec.structs.replace(gpu, **rates))
            return {op.name: op.seconds for op in Cost(tuned, kind).operators(new, cached, batch)}

        # Unchanged times come first, so that they win where neither memory nor compute helps.
        times = {"link": seconds(())} | {b: seconds(rates) for b, rates in _RATES_BY_BOUND.items()}
        return {name: min(times, key=lambda bound: times[bound][name]) for name in times["link"]}

    def _placed(self, work: Operator) -> dict[str, Any]:
        return {
            "flops": work.flops,
            "bytes": work.bytes,
            "intensity": work.flops / work.bytes if work.bytes else None,
            "bound": "compute" if self._is_compute_bound(work) else "memory",
            "seconds": work.seconds,
        }

    def _is_compute_bound(self, work: Operator) -> bool:
        return bool(self.cost.is_compute_bound(np.array(work.bf16_flops), np.array(work.bytes)))

    def _fits(self, context: int, batch: int) -> bool:
        deployment = self.deployment
        ranks = deployment.sharding.attention_ranks
        window_share = min(1, context / deployment.window) if deployment.window else 0
        tokens = context + deployment.state_tokens + window_share * deployment.window_tokens
        return ceil(batch / ranks) * tokens <= self.pool_tokens / ranks

    def _check_limit(self, asked: int, limit: int, things: str, flag: str) -> None:
        if asked > limit:
            self.warnings.append(
                notice("step_above_limit", asked=asked, things=things, flag=flag, limit=limit)
            )


def _total(operators: list[Operator]) -> Operator:
    _, *quantities = zip(*operators, strict=True)
    return Operator("total", *map(sum, quantities))

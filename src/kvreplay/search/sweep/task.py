"""One point, as a worker runs it: from what it is sent, and nothing else."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec import structs

from kvreplay.errors import errors_about
from kvreplay.evaluate.api import least_monthly
from kvreplay.evaluate.run import evaluate
from kvreplay.evaluate.summary import Serving, Summary
from kvreplay.experiment.experiment import Experiment
from kvreplay.experiment.models import ModelPart
from kvreplay.experiment.sources import ReadSource
from kvreplay.search.plan.fleet import plan_fleet
from kvreplay.search.plan.summary import PlanSummary
from kvreplay.search.sweep.grid import Settled
from kvreplay.search.sweep.metrics import Metrics
from kvreplay.search.sweep.summary import SweepRow
from kvreplay.trace.model import Trace


class TaskPart(NamedTuple):
    model: str
    names: Sequence[str]  # that its requests have; none for all the requests
    settled: Settled


class Task(NamedTuple):
    point: int
    repeat: int  # which of its seeds
    key: str | None  # None if it must not be saved
    parts: list[TaskPart]
    metrics: Metrics


def run_point(trace: Trace, task: Task) -> list[SweepRow]:
    """The rows do not yet say which point they are of, so another grid can use them too."""
    rows, plans = [], []
    for model, names, settled in task.parts:
        source = ReadSource(trace, [], is_given=isinstance(settled, Experiment), models=names)
        if isinstance(settled, Experiment):
            name = model if len(task.parts) > 1 else None
            with errors_about(name or ""):
                rows += _run_rows(source, settled, task.metrics, name)
        else:
            plans.append(ModelPart(model, source, settled))
    return plan_rows(plan_fleet(plans, {})) if plans else rows


def plan_rows(plan: PlanSummary) -> list[SweepRow]:
    """A row for the whole plan, and then one for each of several models."""
    parts: dict[str | None, PlanSummary] = dict([(None, plan), *plan.plans.items()])
    rows = [
        SweepRow(point=0, trace="", options={}, model=m, **_plan_figures(own))
        for m, own in parts.items()
    ]
    # The table has no price of a token.
    notices = [each for each in plan.notices if each.code != "price_rests_on_few"]
    return [rows[0].with_notices(notices), *rows[1:]]


def _plan_figures(plan: PlanSummary) -> dict[str, Any]:
    figures: dict[str, Any] = {"requests": plan.trace.measured_requests, "best": True}
    if winner := plan.winner:
        figures |= _serving_figures(winner.serving) | {"deployment": winner.name}
        figures |= {"price_per_hour": winner.price_per_hour, "nodes": winner.serving.nodes}
        figures["judged_attainment"] = winner.judged_attainment
    elif fleet := plan.fleet:
        figures |= {"deployment": fleet.describe(), "gpus_used": fleet.gpus, "nodes": fleet.nodes}
        figures["price_per_hour"] = fleet.price_per_hour
        figures["judged_attainment"] = min(w.judged_attainment for w in plan.models.values() if w)
    else:
        figures["why_none"] = plan.sentence
    if plan.bill:
        figures |= {n: getattr(plan.bill, n) for n in ("price_per_month", "following_per_month")}
    figures["api_per_month"] = least_monthly(plan.api_cost)
    return figures | dict(zip(("gpus_least", "gpus_most"), plan.gpus_range or (), strict=False))


def _run_rows(
    source: ReadSource, experiment: Experiment, own_metrics: Metrics, model: str | None
) -> list[SweepRow]:
    found = evaluate(source, experiment, sizes_one_layout=False)
    summary = found.summary
    common: dict[str, Any] = _replay_figures(summary) | {
        "model": model,
        "attainment_target": experiment.target.attainment,
    }
    best = summary.verdict and summary.verdict.layout
    each: list[dict[str, Any]] = [
        _serving_figures(e) | {"best": e.layout == best} for e in summary.serving
    ] or [{}]
    metrics = own_metrics.measure(found, [own.get("layout") for own in each])
    rows = (
        SweepRow(point=0, trace="", options={}, metrics=measured, **common, **own)
        for own, measured in zip(each, metrics, strict=True)
    )
    return [row.with_notices(summary.notices) for row in rows]


def _replay_figures(summary: Summary) -> dict[str, Any]:
    cache = summary.caches[0]
    return {
        "requests": summary.trace.measured_requests,
        "ceiling_hit_rate": summary.ceiling.hit_rate,
        "cache_hit_rate": cache.hit_rate,
        "cache_blocks": cache.capacity_blocks,
        "cache_bytes": cache.capacity_bytes,
        "cache_memory_bound_prefills": cache.memory_bound_prefills,
    }


def _serving_figures(layout: Serving) -> dict[str, Any]:
    figures = {k: v for k, v in structs.asdict(layout).items() if k in SweepRow.__struct_fields__}
    for time, unit in (("ttft", "ms"), ("tpot", "ms"), ("e2e", "ms"), ("task", "s")):
        spread = structs.asdict(getattr(layout, f"{time}_{unit}"))
        figures |= {f"{time}_{statistic}_{unit}": value for statistic, value in spread.items()}
    for pool in layout.pools if len(layout.pools) > 1 else ():
        figures |= {f"{pool.role}_pool_gpu": pool.gpu, f"{pool.role}_pool_gpus": pool.gpus}
    return figures | {
        "pools": " + ".join(pool.describe() for pool in layout.pools),
        "gpus_used": layout.gpus,
        "tier_written_bytes": sum(layout.written_bytes_by_tier.values()),
        "token_gap_p99_ms": layout.token_gap_ms.p99,
        "classes": {
            f"class_{name}_{column}": value
            for name, each in layout.classes.items()
            for column, value in (
                ("slo_attainment", each.slo_attainment),
                ("ttft_p99_ms", each.ttft_ms.p99),
                ("tpot_p99_ms", each.tpot_ms.p99),
            )
        },
    }

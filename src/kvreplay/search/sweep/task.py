"""One point, as a worker runs it: from what it is sent, and nothing else."""

from typing import Any, NamedTuple

from msgspec import structs

from kvreplay.evaluate.run import evaluate
from kvreplay.evaluate.summary import Serving, Summary
from kvreplay.experiment.experiment import Experiment
from kvreplay.search.sweep.metrics import Metrics
from kvreplay.search.sweep.summary import SweepRow
from kvreplay.trace.model import Trace


class Task(NamedTuple):
    point: int
    repeat: int  # which of its seeds
    key: str | None  # None if it must not be saved
    experiment: Experiment
    metrics: Metrics


def run_point(trace: Trace, task: Task) -> list[SweepRow]:
    """The rows do not yet say which point they are of, so another grid can use them too."""
    found = evaluate(trace, task.experiment, sizes_one_layout=False)
    summary = found.summary
    common = _replay_figures(summary)
    each = [_serving_figures(summary, layout) for layout in summary.serving] or [{}]
    metrics = task.metrics.measure(found, [own.get("layout") for own in each])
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


def _serving_figures(summary: Summary, layout: Serving) -> dict[str, Any]:
    figures = {k: v for k, v in structs.asdict(layout).items() if k in SweepRow.__struct_fields__}
    for time, unit in (("ttft", "ms"), ("tpot", "ms"), ("e2e", "ms"), ("task", "s")):
        spread = structs.asdict(getattr(layout, f"{time}_{unit}"))
        figures |= {f"{time}_{statistic}_{unit}": value for statistic, value in spread.items()}
    for pool in layout.pools if len(layout.pools) > 1 else ():
        figures |= {f"{pool.role}_pool_gpu": pool.gpu, f"{pool.role}_pool_gpus": pool.gpus}
    return figures | {
        "pools": " + ".join(pool.describe() for pool in layout.pools),
        "gpus_used": layout.gpus,
        "best": summary.verdict is not None and summary.verdict.layout == layout.layout,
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

"""One point, as a worker runs it: from what it is sent, and nothing else."""

import os
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from msgspec import structs

from kvreplay.errors import KvreplayError
from kvreplay.evaluate.run import run_with
from kvreplay.evaluate.summary import Serving, Summary
from kvreplay.experiment.options import POOL_GPUS
from kvreplay.experiment.settings import Settings
from kvreplay.search.sweep.grid import Attachment
from kvreplay.search.sweep.summary import BETWEEN_WARNINGS, SweepRow
from kvreplay.trace.model import Trace


class Task(NamedTuple):
    point: int
    repeat: int  # which of its seeds
    key: str
    settings: Settings
    attachments: tuple[Attachment, ...]


def run_point(trace: Trace, task: Task) -> list[SweepRow]:
    """The rows do not yet say which point they are of, so another grid can use them too."""
    with TemporaryDirectory(prefix="kvreplay-") as folder:
        paths = {}
        for option, given, content in task.attachments:
            suffix = Path(given).suffix if option == "cost" else ".json"
            paths[option] = os.path.join(folder, option + suffix)
            Path(paths[option]).write_bytes(content)

        def as_given(message: str) -> str:
            for option, given, _ in task.attachments:
                message = message.replace(paths[option], given)
            return message

        of_pools = {option: path for option, path in paths.items() if option in POOL_GPUS}
        of_cluster = {option: path for option, path in paths.items() if option not in POOL_GPUS}
        settings = replace(
            task.settings,
            hardware=structs.replace(task.settings.hardware, **of_cluster),
            pools=structs.replace(task.settings.pools, **of_pools),
        )
        try:
            summary = run_with(trace, settings).summary
        except KvreplayError as error:
            raise type(error)(as_given(str(error))) from error
        warnings = as_given(BETWEEN_WARNINGS.join(summary.warnings)) or None
    common = _replay_figures(summary)
    each = [_serving_figures(summary, layout) for layout in summary.serving] or [{}]
    return [
        SweepRow(point=0, trace="", options={}, warnings=warnings, **common, **own) for own in each
    ]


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
    for latency in ("ttft", "tpot", "e2e"):
        spread = structs.asdict(getattr(layout, f"{latency}_ms"))
        figures |= {f"{latency}_{statistic}_ms": ms for statistic, ms in spread.items()}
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

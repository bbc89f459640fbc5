"""Prints the tables of docs/pd-study.md.

    python examples/pd_study.py FOLDER

FOLDER holds mooncake/synthetic_trace.jsonl and weka/, which that page describes.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import polars as pl

import kvreplay

REPLICAS = 8
DRAWS = 5
CODER, HYBRID = "Qwen3-Coder-30B", "Qwen3.5-397B"
MODELS: dict[str, kvreplay.RunKeywords] = {
    CODER: {"model": "qwen3-coder-30b-a3b", "tp": 1, "gpus": REPLICAS},
    HYBRID: {"model": "qwen3.5-397b-a17b", "dtype": "fp8", "tp": 8, "gpus": 8 * REPLICAS},
    "DeepSeek-V3": {"model": "deepseek-v3", "tp": 8, "gpus": 8 * REPLICAS},
}
LAYOUTS = ["colocated", "4p4d", "4p4d-conditional", "6p2d", "6p2d-conditional"]
SERVED: kvreplay.RunKeywords = {"cache": "lru:1TB", "reuse_replies": True}
# Faster clusters get more load, so that each one misses the SLO now and then.
MOONCAKE_SPEEDUPS = {(CODER, "h20"): 0.6, (CODER, "h200"): 2.0, (HYBRID, "h200"): 4.0}
WEKA_USERS = {(CODER, "h20"): 16, (CODER, "h200"): 40, (HYBRID, "h200"): 160}


def row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def bound_rows(mooncake: kvreplay.Trace, weka: kvreplay.Trace) -> Iterator[str]:
    """The share of prefills that are memory-bound behind one endless cache."""
    for model, options in MODELS.items():
        for gpu in ("h20", "h200", "b200"):
            replay: kvreplay.RunKeywords = {**options, "gpu": gpu, "layout": "none"}
            replay["cache"] = "infinite"
            shares = []
            for trace in (mooncake, weka):
                for reuse in (False, True):
                    replay["reuse_replies"] = reuse
                    result = kvreplay.run(trace, **replay)
                    memory_bound = (result.requests["prefill_bound"] == "memory").sum()
                    shares.append(f"{memory_bound / result.requests.height:.1%}")
            yield row(model, gpu.upper(), *shares)


def ttft(requests: pl.DataFrame) -> str:
    times = [requests["ttft_ms"].quantile(share, "linear") for share in (0.5, 0.9)]
    return " / ".join(f"{time:,.0f}" for time in times if time is not None)


def prefill_pool(serving: kvreplay.Serving) -> str:
    """Its memory-bound share: of its requests, and of its time in steps."""
    pool = serving.pools[0]
    if pool.role != "prefill":
        return ""
    busy_gpu_s = pool.memory_bound_gpu_s + pool.compute_bound_gpu_s
    of_requests = pool.memory_bound_prefills / pool.prefills
    return f"{of_requests:.0%} / {pool.memory_bound_gpu_s / busy_gpu_s:.1%}"


def attainments(trace: kvreplay.Trace, options: kvreplay.RunKeywords) -> dict[str, str]:
    """By layout, the mean over draws of the arrivals, and half the width of its 95% interval."""
    study = {"traces": [trace], "options": options, "grid": {"layout": LAYOUTS}, "seeds": DRAWS}
    cells = {}
    for point in kvreplay.sweep(study, workers=1).table.iter_rows(named=True):
        mean, high = 100 * point["slo_attainment"], 100 * point["slo_attainment_high"]
        caveat = ", overloaded" if point["overloaded"] else ""
        cells[point["layout"]] = f"{mean:.1f} ± {high - mean:.1f}{caveat}"
    return cells


def layout_rows(
    trace: kvreplay.Trace, model: str, gpu: str, load: kvreplay.RunKeywords
) -> Iterator[str]:
    """What the memory-bound requests and the others wait for, in each layout."""
    options: kvreplay.RunKeywords = {**SERVED, **MODELS[model], **load, "gpu": gpu}
    result = kvreplay.run(trace, **options | {"layout": LAYOUTS})
    attainment = attainments(trace, options)
    for serving in result.summary.serving:
        served = result.requests.join(result.latencies[serving.layout], on="request")
        served, task_s = served.filter("measured"), serving.task_s.mean if serving.tasks else None
        yield row(
            f"`{serving.layout}`",
            prefill_pool(serving),
            ttft(served.filter(prefill_bound="memory")),
            ttft(served.filter(prefill_bound="compute")),
            f"{serving.tpot_ms.p99:.0f}",
            attainment[serving.layout],
            *([f"{task_s:.0f}"] if task_s else []),
        )


def read_traces(folder: Path) -> tuple[kvreplay.Trace, kvreplay.Trace]:
    mooncake = kvreplay.read_trace(folder / "mooncake" / "synthetic_trace.jsonl")
    return mooncake, kvreplay.read_trace(folder / "weka")


if __name__ == "__main__":
    mooncake, weka = read_traces(Path(sys.argv[1]))
    print(*bound_rows(mooncake, weka), sep="\n")
    for (model, gpu), speedup in MOONCAKE_SPEEDUPS.items():
        print(f"\nMooncake: {model} on {gpu}")
        print(*layout_rows(mooncake, model, gpu, {"speedup": speedup}), sep="\n")
    for (model, gpu), users in WEKA_USERS.items():
        print(f"\nWEKA: {model} on {gpu}")
        print(*layout_rows(weka, model, gpu, {"sessions": users}), sep="\n")

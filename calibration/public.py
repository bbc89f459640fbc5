"""The public measurements, as benchmarks: rows of a table, and runs of a whole trace."""

import csv
import json
import shlex
from contextlib import chdir, suppress
from dataclasses import replace as changed
from functools import cache
from itertools import pairwise

import numpy as np
from msgspec import convert
from msgspec.structs import replace

from kvreplay.experiment.resolve import resolve
from kvreplay.experiment.traffic import read_traffic
from kvreplay.fit.calibration.benchmark import Benchmark, build_benchmarks
from kvreplay.fit.calibration.inputs import read_inputs
from kvreplay.fit.calibration.measurement import METRICS, Measurement
from kvreplay.progress import ignore_progress
from kvreplay.serving.clock import TICKS_PER_S

AGENT_LOADS = (4, 8, 16, 32, 64, 128)
TABLES = (
    "dynamo_prefill",
    "inferencex_amd",
    "inferencex_pd",
    "llmd_pd_70b",
    "mooncake_pd",
    "ucm",
)
# Each folder's model as the tables spell it, so that one fold leaves out all of a model.
OFFLOADS = {"qwen3-32b_h100": "Qwen3-32B", "gpt-oss-120b_h100": "gpt-oss-120b"}
NEWER_MODELS = {"qwen3.5-397b-a17b": "Qwen3.5-397B-A17B", "glm-5": "GLM-5"}
AGENT_SOURCES = ("agentic_kimi", "agentx", "dsv4")
AGENT_MODELS = {"agentx": "DeepSeek-R1", "dsv4": "DeepSeek-V4-Pro"}
# What that table leaves unsaid. The KV's type and the default acceptance rate are assumed.
MTP_RUNS = {
    "source": "inferencex_mtp",
    "model": "DeepSeek-R1",
    "kv_dtype": "fp8",
    "len_range_ratio": 0.8,
}
LOGS = {
    "RTX4090_Llama-3.1-8B": ("rtx4090", "Llama-3.1-8B"),
    "RTXPRO6000_Llama-3.1-8B": ("rtxpro6000", "Llama-3.1-8B"),
    "RTXPRO6000_Qwen3-30B-A3B-Instruct-2507": ("rtxpro6000", "Qwen3-30B-A3B-Instruct-2507"),
}


class TraceBenchmark(Benchmark):
    """A trace under the options of `run`. Its `stages` are measured apart, by arrival time.

    With a `horizon_s`, only the requests that end by then are measured.
    """

    def __init__(self, trace, options, source, stages, stage_s=None, horizon_s=None, **labels):
        experiment, self.horizon_s = resolve({"layout": "colocated"} | options), horizon_s
        engine = experiment.engine.of_release(labels.get("engine_version", ""))
        self.experiment = experiment = changed(experiment, engine=engine)
        (self.layout,) = experiment.layouts
        traffic = read_traffic(trace, experiment.load, ignore_progress)
        self.workload = traffic.workload(experiment.target, [experiment.router])
        self.decode, self.gpus = experiment.pools[-1].deployment, options["gpus"]
        self.gpu = self.decode.gpu
        starts = [0]
        if stage_s:
            starts = np.searchsorted(
                traffic.trace.arrival_ns / 1e9, np.arange(len(stages)) * stage_s
            )
        self.spans = [slice(a, b) for a, b in zip(starts, [*starts[1:], None], strict=True)]
        self.row = Measurement(
            source=source,
            model=options["model"],
            gpu=self.gpu.name.upper(),
            engine=self.decode.options.engine,
            replicas=self.layout.prefill,
            mode="disagg" if self.layout.decode else "colocated",
            load="trace",
            isl=float(traffic.trace.input_tokens.mean()),
            osl=float(traffic.trace.output_tokens.mean()),
        )
        self.row = replace(self.row, **labels)
        self.rows = [replace(self.row, **stage) for stage in stages]

    def measured(self, outcome):
        if self.horizon_s is None:
            return self.spans
        return [np.flatnonzero(outcome.finish <= self.horizon_s * TICKS_PER_S)]


def checked_benchmarks(rows):
    benchmarks, skipped = build_benchmarks(rows)
    assert not skipped, skipped
    return benchmarks


@cache
def old_rows(measurements):
    return checked_benchmarks(read_inputs([measurements / "end_to_end.csv"]).rows)


@cache
def new_rows(measurements):
    with chdir(measurements / "more"):  # one table names a model file beside it
        return checked_benchmarks(read_inputs([f"{name}.csv" for name in TABLES]).rows)


@cache
def newer_rows(measurements):
    folder = measurements / "newer"
    found = read_inputs([folder / "inferencex_glm_qwen.csv", folder / "dstack_pd_ratio.csv"]).rows
    found = [replace(row, model=NEWER_MODELS.get(row.model, row.model)) for row in found]
    with (folder / "inferencex_mtp.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            row |= MTP_RUNS | {"weight_dtype": row["dtype"], "gpu": row["gpu"].upper()}
            found.append(convert(row, Measurement, strict=False))
    return checked_benchmarks([replace(row, gpu=row.gpu.upper()) for row in found])


def rows(measurements):
    """All but the routing ladder."""
    found = old_rows(measurements) + new_rows(measurements) + newer_rows(measurements)
    return [each for each in found if each.row.load != "poisson"]


def agent_options(folder, engine):
    meta = json.loads((folder / "meta.json").read_text())
    own = meta["engines"][engine]
    options = {name: meta[name] for name in ("gpu", "tp", "dtype", "kv_dtype", "max_seqs")}
    options |= {name: meta[name] for name in ("block_size", "time_unit")}
    options |= {"model": "Kimi-K2.5", "gpus": meta["tp"], "engine": engine}
    options |= {
        "kv_pool": f"{own['kv_pool_tokens']}tok",
        "max_batch_tokens": own["max_batch_tokens"],
    }
    return options | {"follow_turns": True, "shared_ids": True}, own["observed"]


@cache
def kimi_runs(measurements):
    found = []
    for engine in ("sglang", "vllm"):
        for load in AGENT_LOADS:
            folder = measurements / "agentic_kimi" / f"c{load}"
            options, observed = agent_options(folder, engine)
            stage = {name: observed[name] for name in ("ttft_mean_ms", "tpot_mean_ms")}
            trace, labels = folder / "trace.jsonl.gz", {"id": engine, "concurrency": load}
            found.append(TraceBenchmark(trace, options, "agentic_kimi", [stage], **labels))
    return found


@cache
def agent_runs(measurements):
    """The rows of one deployment have the same `source` and `id`."""
    found = list(kimi_runs(measurements))
    with chdir(measurements / "agents"), open("runs.csv", newline="") as file:
        for row in csv.DictReader(file):
            options = _keywords(row["options"])
            stage = {name: float(row[name]) for name in METRICS if row.get(name)}
            if row["output_tok_s"]:
                stage["out_tok_s_per_gpu"] = float(row["output_tok_s"]) / options["gpus"]
            run = TraceBenchmark(
                row["trace"],
                options,
                row["set"],
                [stage],
                horizon_s=float(row["horizon_s"]) if row["horizon_s"] else None,
                id=row["deployment"],
                model=AGENT_MODELS[row["set"]],
                engine_version=row["engine_version"],
                concurrency=int(row["clients"]),
            )
            found.append(run)
    return found


def _keywords(command):
    keywords = {}
    for word, after in pairwise([*shlex.split(command), "--"]):
        if word.startswith("--"):
            value = True if after.startswith("--") else after
            with suppress(ValueError, TypeError):
                value = json.loads(value)
            keywords[word[2:].replace("-", "_")] = value
    return keywords


@cache
def offload_runs(measurements):
    found = []
    for name, model in OFFLOADS.items():
        folder = measurements / "llmd_offload" / name
        meta = json.loads((folder / "meta.json").read_text())
        for arm, seen in meta["arms"].items():
            options = meta["run"] | {
                "model": model,
                "router": "llm-d:prefix=3",
                "tier": seen["tier"],
            }
            options |= {name: meta[name] for name in ("block_size", "time_unit")}
            times = zip(meta["rates"], seen["ttft_mean_s"], seen["e2e_mean_s"], strict=True)
            stages = [
                {
                    "id": f"{arm}, {rate} a second",
                    "ttft_mean_ms": 1e3 * ttft,
                    "e2e_mean_ms": 1e3 * e2e,
                }
                for rate, ttft, e2e in times
            ]
            trace, stage_s = folder / "trace.jsonl.gz", meta["stage_starts_every_s"]
            run = TraceBenchmark(trace, options, "llmd_offload", stages, stage_s)
            run.rows = [_with_tpot(row) for row in run.rows]
            found.append(run)
    return found


def _with_tpot(row):
    """Every reply there has the same length."""
    return replace(row, tpot_mean_ms=(row.e2e_mean_ms - row.ttft_mean_ms) / (row.osl - 1))


def reuse_runs(measurements):
    return agent_runs(measurements) + offload_runs(measurements)


def logged_runs(measurements):
    """These are never fitted."""
    found = []
    for name, (gpu, model) in LOGS.items():
        folder = measurements / "replays" / name
        meta = json.loads((folder / "meta.json").read_text())
        engine, pool = meta["engine_kwargs"], meta.get("kv_cache", {}).get("num_kv_tokens")
        ranks = engine["data_parallel_size"]
        options = {
            "time_unit": "ms",
            "model": model,
            "gpu": gpu,
            "gpus": ranks,
            "tp": ranks,
            "ep": ranks,
            "attention_dp": ranks > 1,
            "max_seqs": ranks * engine["max_num_seqs"],
            "max_batch_tokens": ranks * engine["max_num_batched_tokens"],
            "gpu_memory_utilization": 0.9,
            "kv_pool": pool and f"{pool}tok",
        }
        seen = [json.loads(line) for line in (folder / "requests.jsonl").read_text().splitlines()]
        stage = {
            metric: 1e3 * np.mean([request[end] - request["queued_ts"] for request in seen])
            for metric, end in (
                ("ttft_mean_ms", "first_token_ts"),
                ("e2e_mean_ms", "last_token_ts"),
            )
        }
        trace = folder / "trace_block16.jsonl"
        found.append(TraceBenchmark(trace, options, "replays", [stage | {"id": name}]))
    return found


def was_not_split(row):
    """llmd_pd_70b's PD rows, in which every replica served whole requests (docs/accuracy.md)."""
    return row.source == "llmd_pd_70b" and row.layout == "pd"

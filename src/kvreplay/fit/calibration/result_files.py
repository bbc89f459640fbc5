"""The result files of `vllm bench serve` and of SGLang's `bench_serving`, as measurements."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from kvreplay.config.options import PD_ROLES, of_pool
from kvreplay.config.units import parse_size
from kvreplay.cost.catalogue.lookup import model_names
from kvreplay.cost.options import PER_RANK_LIMITS, HardwareOptions, for_ranks
from kvreplay.errors import DataError, UsageError
from kvreplay.experiment.pools import errors_of_pool
from kvreplay.fit.calibration.measurement import Measurements
from kvreplay.fit.calibration.measurement_rows import checked
from kvreplay.fit.calibration.options import BenchOptions
from kvreplay.words.formatting import flag
from kvreplay.words.notices import notice

_FIGURES = {
    "ttft_mean_ms": ("mean_ttft_ms",),
    "ttft_p50_ms": ("median_ttft_ms",),
    "ttft_p90_ms": ("p90_ttft_ms",),
    "ttft_p99_ms": ("p99_ttft_ms",),
    "tpot_mean_ms": ("mean_tpot_ms",),
    "tpot_p50_ms": ("median_tpot_ms",),
    "tpot_p99_ms": ("p99_tpot_ms",),
    "e2e_mean_ms": ("mean_e2el_ms", "mean_e2e_latency_ms"),
}

Result = dict[str, Any]
_ONE = (None, 1)  # a degree of parallelism that is not in use


def read_results(path: Path, text: str) -> Iterator[tuple[str, Result]]:
    """Each object in the file with its place: one, an array of them, or several in a row."""
    decoder, end = json.JSONDecoder(), 0
    while rest := text[end:].lstrip():
        start = len(text) - len(rest)
        place = f"{path}, line {text.count(chr(10), 0, start) + 1}"
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise DataError(f"{path}: expected a benchmark's JSON: {error}") from None
        for result in value if isinstance(value, list) else [value]:
            if not isinstance(result, dict):
                raise DataError(f"{place}: expected a benchmark's result, found {result!r:.40}")
            yield place, result


def from_result(place: str, result: Result, options: BenchOptions) -> Measurements:
    completed, inputs, outputs = (
        _positive(place, result, key)
        for key in ("completed", "total_input_tokens", "total_output_tokens")
    )
    ratio = _length_ratio(result)
    nominal = 2 / (1 + ratio) / completed
    from_sglang = "random_input_len" in result or "sglang" in str(result.get("backend"))
    backend = str(result.get("backend", "")).lower()
    fields = {
        "id": place,
        "engine": "vllm" if backend.startswith("vllm") or not from_sglang else "sglang",
        "num_requests": round(completed),
        "isl": inputs * nominal,
        "osl": outputs * nominal,
        "len_range_ratio": ratio,
        "shared_prefix_len": options.shared_prefix,
        "prefix_groups": options.prefix_groups,
        **_deployment(place, result, options),
        **_load(place, result, outputs / completed),
        **{ours: result[key] for ours, keys in _FIGURES.items() for key in keys if key in result},
    }
    row = checked(place, {name: value for name, value in fields.items() if value is not None})
    warnings = []
    if result.get("failed") or result.get("num_prompts", completed) != completed:
        warnings.append(notice("some_requests_failed", count=completed).about(place))
    is_bursty = result.get("burstiness", 1) != 1 and row.load == "poisson"
    if is_bursty or result.get("ramp_up_strategy"):
        raise DataError(
            f"{place}: its {'burstiness is not 1' if is_bursty else 'rate ramped up'}, and only "
            "steady Poisson arrivals can be rebuilt; run it at a steady rate, or give its log"
        )
    if options.shared_prefix is None:
        if not (dataset := str(result.get("dataset_name", "random"))).startswith("random"):
            raise DataError(
                f"{place}: the result does not say how much the prompts of the dataset {dataset!r} "
                "shared, and hits would pass for speed; give --shared-prefix TOKENS, or 0"
            )
        if "dataset_name" not in result and "endpoint_type" in result:
            warnings.append(notice("dataset_unnamed"))
    return Measurements([row], warnings)


def _positive(place: str, result: Result, key: str) -> float:
    value = result.get(key)
    if not isinstance(value, int | float) or not 0 < value < 1e18:
        raise DataError(
            f"{place}: expected a count above 0 for {key!r}, as `vllm bench serve --save-result` "
            f"and SGLang's `bench_serving` write; found {value!r:.40}"
        )
    return float(value)


def _length_ratio(result: Result) -> float:
    """The shortest over the longest of the even spread that is most like the file's lengths."""
    lengths = result.get("output_lens")
    if (
        isinstance(lengths, list)
        and lengths
        and all(isinstance(n, int) and n >= 0 for n in lengths)
    ):
        mean = sum(lengths) / len(lengths)
        half_range = math.sqrt(3 * sum((n - mean) ** 2 for n in lengths) / len(lengths))
        return max(0.0, (mean - half_range) / (mean + half_range)) if mean else 1.0
    dataset, ratio = str(result.get("dataset_name", "random")), result.get("random_range_ratio", 1)
    if not dataset.startswith("random"):
        return 0.0
    return float(ratio) if isinstance(ratio, int | float) and 0 <= ratio <= 1 else 1.0


def _load(place: str, result: Result, output_tokens: float) -> Result:
    limit, rate = result.get("max_concurrency"), result.get("request_rate")
    try:
        rate = math.inf if rate is None else float(rate)
    except (TypeError, ValueError):
        raise DataError(f"{place}: expected a number for 'request_rate', found {rate!r}") from None
    served = result.get("request_throughput")
    binds = math.isinf(rate)
    # With both, the limit binds if the rate was not kept up and about so many were in flight.
    if isinstance(limit, int) and isinstance(served, int | float) and served < 0.9 * rate:
        ttft_ms, tpot_ms = result.get("mean_ttft_ms"), result.get("mean_tpot_ms")
        if isinstance(ttft_ms, int | float) and isinstance(tpot_ms, int | float):
            binds |= served * (ttft_ms + tpot_ms * (output_tokens - 1)) / 1000 > 0.7 * limit
        else:
            binds = True
    if limit and binds:
        return {"load": "closed_loop", "concurrency": limit}
    return {"load": "burst"} if math.isinf(rate) else {"load": "poisson", "rate_rps": rate}


def _deployment(place: str, result: Result, options: BenchOptions) -> Result:
    server = result.get("server_info")
    server = server if isinstance(server, dict) else {}
    try:
        server, options = _with_pd_servers(server, options)
    except UsageError as error:
        raise DataError(f"{place}: its server_info cannot be used as {error}") from None
    model = options.model or _listed_model(result.get("model_id") or server.get("model_path"))
    if server.get("pp_size") not in _ONE:
        raise DataError(f"{place}: it ran with pipeline parallelism, which is not modelled")
    quantization = server.get("quantization")
    if str(quantization).startswith(("awq", "gptq")):
        quantization = "int4g128"
    served_kv = str(server.get("kv_cache_dtype")).replace("bfloat", "bf")
    kv_dtype = next((name for name in ("fp8", "bf16") if served_kv.startswith(name)), None)
    pools = [of_pool(options, role) for role in PD_ROLES]
    # The file describes one server, which under PD may be of either pool.
    tp = options.tp or (None if options.is_pd else server.get("tp_size"))
    needed = {
        "--model": model,
        "--gpu": options.gpu or all("gpu" in pool for pool in pools),
        "--tp": tp or all("tp" in pool for pool in pools),
    }
    if missing := [name for name, value in needed.items() if not value]:
        raise UsageError(f"{place} does not say what it ran on: give {' and '.join(missing)}")
    return {
        "model": model,
        "weight_dtype": options.dtype or quantization,
        "kv_dtype": options.kv_dtype or kv_dtype,
        "recv_interval": server.get("scheduler_recv_interval"),
        "spec_decode": server.get("speculative_algorithm"),
        **(_pd_replicas(options) if options.is_pd else _colocated_replicas(server, options, tp)),
    }


def _with_pd_servers(info: Result, options: BenchOptions) -> tuple[Result, BenchOptions]:
    """One server's arguments, and the options with what the file says of PD pools added.

    SGLang's router lists each pool's servers. A server asked directly names its own role.
    """
    found: Result = {}
    server = info
    for role, replicas in (("prefill", "prefill_replicas"), ("decode", "replicas")):
        servers = [info] if info.get("disaggregation_mode") == role else info.get(role)
        if isinstance(servers, list) and servers and isinstance(server := servers[0], dict):
            columns = _colocated_replicas(server, BenchOptions(), server.get("tp_size"))
            count = columns["replicas"]
            found[replicas] = len(servers) * (count if isinstance(count, int) else 1)
            found[f"{role}_attention_dp"] = columns["attn_dp"]
            for name in ("tp", "ep", "max_batch_tokens", "max_seqs"):
                if not getattr(options, name):
                    found[f"{role}_{name}"] = columns[name]
    if not found:
        return info, options
    read = BenchOptions.take(found).to_dict()
    added = {name: read[name] for name in found if getattr(options, name) is None}
    return server, replace(options, **added)


def _pd_replicas(options: BenchOptions) -> Result:
    limits = {name: getattr(options, name) for names in PER_RANK_LIMITS.items() for name in names}
    cluster = HardwareOptions(
        gpu=options.gpu or "",
        tp=options.tp,
        ep=options.ep or 1,
        attention_dp=options.attention_dp,
        **limits,
    )
    columns: Result = {
        "mode": "disagg",
        "replicas": options.replicas,
        "prefill_workers": options.prefill_replicas or 1,
    }
    for role, prefix in (("prefill", "prefill_"), ("decode", "")):
        with errors_of_pool(role):
            pool = cluster.of_pool(of_pool(options, role), role)
            option = flag("kv_pool", role)
            capacity = None if pool.kv_pool is None else parse_size(pool.kv_pool, option)
            if capacity and capacity.unit != "tokens":
                raise UsageError(f"{option}: expected tokens, as in 400ktok, got {pool.kv_pool!r}")
        pool = for_ranks(pool, (pool.tp or 1) if pool.attention_dp else 1)
        columns |= {
            f"{prefix}gpu": pool.gpu,
            f"{prefix}tp": pool.tp,
            f"{prefix}ep": pool.ep,
            f"{prefix}attn_dp": pool.attention_dp,
            f"{role}_max_batch_tokens": pool.max_batch_tokens,
            f"{role}_max_seqs": pool.max_seqs,
            f"{role}_kv_capacity_tokens": capacity and capacity.amount,
        }
    return columns


def _colocated_replicas(server: Result, options: BenchOptions, tp: object) -> Result:
    server_is_dp = bool(server.get("enable_dp_attention")) or server.get("attn_dp_size") not in _ONE
    attention_dp = options.attention_dp or server_is_dp
    ranks = tp if attention_dp and isinstance(tp, int) else 1
    options = for_ranks(options, ranks)
    chunk = server.get("chunked_prefill_size")
    if server_is_dp and isinstance(chunk, int) and chunk > 0:
        chunk *= ranks  # SGLang reports it once it has been divided among the ranks
    return {
        "gpu": options.gpu,
        "tp": tp,
        "ep": options.ep or server.get("ep_size"),
        "attn_dp": attention_dp,
        "replicas": options.replicas or (None if attention_dp else server.get("dp_size")),
        "max_batch_tokens": options.max_batch_tokens or (None if chunk == -1 else chunk),
        "max_seqs": options.max_seqs or server.get("max_running_requests"),
        "gpu_memory_utilization": server.get("mem_fraction_static"),
    }


def _listed_model(served: object) -> str | None:
    """The catalogue's name for a served model. A quantized variant's name is not in it."""
    name = str(served).rstrip("/").rpartition("/")[2].lower().removeprefix("meta-")
    listed = model_names()
    return next((n for n in (name, name.removesuffix("-instruct")) if n in listed), None)

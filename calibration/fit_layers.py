"""Fits kernels to timings of whole layers, through the cost model's own steps.

The tables are those of the aiconfigurator-core wheel. All engines' releases in them are pooled.
"""

import zipfile
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
import polars as pl
from msgspec.structs import replace

from kvreplay.cost.calibration import shipped
from kvreplay.cost.catalogue.layers import DeltaNet, Dense, Kda, Layer, Projection
from kvreplay.cost.catalogue.lookup import load_gpu, load_model
from kvreplay.cost.collectives import Links
from kvreplay.cost.cost import Cost
from kvreplay.cost.deployment import deploy_on
from kvreplay.cost.experts import direct_exchange_s
from kvreplay.cost.options import HardwareOptions
from kvreplay.cost.profile import TILE_ROWS, Kernel, Overheads
from kvreplay.fit.calibration.kernels import fit_kernels

GPUS = {
    "a100_sxm": "a100",
    "b200_sxm": "b200",
    "h100_sxm": "h100",
    "h200_sxm": "h200",
    "l40s": "l40s",
    "rtx_pro_6000_server": "rtxpro6000",
}
PRIOR = Kernel(compute=0.3, bandwidth=0.6, latency_s=15e-6)
WITH_PASSES = replace(PRIOR, activation_passes=1.0)
# Operators of a one-layer model that no module's timing has.
OUTSIDE = ("dense FFN", "LM head", "all-reduce")
LONGEST, LARGEST_BATCH = 262_144, 256
HELD_OUT = 5  # one row in so many is scored, and not fitted
LEAST_ROWS = 12
CONTEXT = pl.col("step").is_between(2048, LONGEST)


class Kind(NamedTuple):
    """`rows` has gpu, batch, new, cached, seconds and the `shape` that `law` takes."""

    name: str
    priors: dict[str, Kernel]
    rows: pl.DataFrame
    shape: tuple[str, ...]
    law: Callable


def read_table(wheel, name):
    with zipfile.ZipFile(wheel) as archive:
        parts = [
            pl.read_parquet(archive.read(path)).with_columns(
                gpu=pl.lit(GPUS[gpu]), file=pl.lit(path)
            )
            for path in sorted(archive.namelist())
            if path.endswith(f"/{name}_perf.parquet")
            and (gpu := path.split("/data/")[1].split("/")[0]) in GPUS
        ]
    return pl.concat(parts, how="diagonal_relaxed")


def layer_law(gpu, model, layer, tp, kv_dtype, rows, operators=None):
    """The seconds of these rows' steps in a model of that one layer, by the profile."""
    alone = replace(model, stack=(replace(layer, feed_forward=Dense(width=1024)),))
    deployment = deploy_on(alone, gpu, HardwareOptions(tp=tp, kv_dtype=kv_dtype, engine="trtllm"))
    new, cached, batch = (rows[c].cast(float).to_numpy() for c in ("new", "cached", "batch"))

    def seconds(profile):
        cost = Cost(deployment, "calibrated", profile)
        parts = (cost.decode_step if new[0] == 1 else cost.prefill_step)(new, cached, batch)
        if operators:
            return sum(part.seconds for name, part in parts if name in operators)
        return sum(part.seconds for name, part in parts if not name.startswith(OUTSIDE))

    return seconds


def recurrent_kinds(wheel):
    """A release's fastest scan or update, with the fastest convolution of any: one release's
    convolution was timed with its launch, which takes twenty times as long.
    """
    model = load_model("qwen3.5-397b-a17b")

    def law(gpu, rows, op, keys, values):
        mixer = DeltaNet(key_heads=keys, key_dim=128, value_heads=values, value_dim=128)
        mixer = Kda(heads=values, head_dim=128) if op == "kda" else mixer
        layer = Layer(mixers=(mixer, model.main_attention))
        return layer_law(
            gpu, model, layer, 1, "bf16", rows, ("linear attention", "recurrent state")
        )

    shape = ("op_name", "num_k_heads", "num_v_heads")
    step = ("file", "gpu", "phase", "batch_size", "seq_len", *shape)
    rows = (
        pl.concat([read_table(wheel, name) for name in ("gdn", "kda")], how="diagonal_relaxed")
        .filter(~pl.col("kernel_source").is_in(["fused_kda_decode", "kda_fused_decode"]))
        .group_by(*step, convolves=pl.col("kernel_source").str.contains("conv1d"))
        .agg(pl.col("latency").min())
        .with_columns(
            latency=pl.when("convolves")
            .then(pl.min("latency").over(*step[1:], "convolves"))
            .otherwise("latency")
        )
        .group_by(step)
        .agg(pl.len(), seconds=pl.col("latency").sum() / 1e3)
        .filter(pl.col("len") == 2, pl.col("num_v_heads") >= 8)
        .with_columns(batch="batch_size", cached=0)
    )
    decodes = rows.filter(pl.col("batch") <= LARGEST_BATCH, phase="generation").with_columns(new=1)
    yield Kind("recurrent decode", {"state_update": PRIOR}, decodes, shape, law)
    prefills = rows.filter(pl.col("seq_len").is_between(256, 16384), phase="context", batch=1)
    scan = replace(WITH_PASSES, compute=0.03)
    for name, op, kernel in (("Gated DeltaNet", "gdn", "delta_scan"), ("KDA", "kda", "kda_scan")):
        own = prefills.filter(op_name=op).with_columns(new="seq_len")
        yield Kind(f"{name} prefill", {kernel: scan}, own, shape, law)


def without_launches(rows):
    """Less what each release's smallest steps take beyond the fastest release's, which is up to as
    long again: some were timed outside a CUDA graph.
    """
    is_small = (pl.col("batch") == 1) & (pl.col("cached") <= 8192)
    least = pl.col("seconds").filter(is_small).median().over("file")
    rows = rows.with_columns(least=least).drop_nulls("least")
    seconds = pl.col("seconds") - pl.col("least") + pl.min("least").over("gpu")
    return rows.with_columns(seconds=seconds).filter(pl.col("seconds") > 0)


def attention_kinds(wheel, model_named):
    def law(gpu, rows, name, heads, kv_dtype, ratio):
        model = model_named(name)
        mixer = next(m for m in model.attention if getattr(m, "ratio", 0) == ratio)
        layer, kv_dtype = Layer(mixers=(replace(mixer, dtype="fp8"),)), kv_dtype.split("_")[0]
        kv_dtype = "bf16" if kv_dtype == "bfloat16" else kv_dtype
        return layer_law(gpu, model, layer, mixer.heads // heads, kv_dtype, rows)

    def modules(*names, decoding):
        rows = pl.concat([read_table(wheel, name) for name in names], how="diagonal_relaxed")
        if "compress_ratio" not in rows.columns:
            rows = rows.with_columns(compress_ratio=0)
        heads = {name: model_named(name).main_attention.heads for name in MODELS}
        chosen = CONTEXT & (pl.col("batch_size") <= LARGEST_BATCH)
        if not decoding:
            chosen = (CONTEXT | (pl.col("step") == 0)) & (pl.col("batch_size") == 1)
            chosen &= pl.col("isl").is_between(2049, 16384)
        return (
            rows.with_columns(pl.col("model").str.extract(f"({'|'.join(MODELS)})(-FP8)?$"))
            .drop_nulls("model")
            .filter(
                chosen,
                pl.col("num_heads").is_in([8, 16, 32, 64, 128]),
                pl.col("num_heads") <= pl.col("model").replace_strict(heads),
                ~pl.col("op_name").str.contains("skip_indexer"),
                pl.col("gpu").is_in(["b200", "h100", "h200"]),  # the others time fallbacks
                gemm_type="fp8_block",
            )
            .with_columns(
                batch="batch_size", new="isl", cached="step", seconds=pl.col("latency") / 1e3
            )
        )

    shape = ("model", "num_heads", "kv_cache_dtype", "compress_ratio")
    for phase, table in (("decode", "generation"), ("prefill", "context")):
        decoding = phase == "decode"
        # What is fixed in these prefills is their launch, which the engine's fit has.
        plain = PRIOR if decoding else replace(PRIOR, latency_s=0.0)
        prior = plain if decoding else replace(plain, activation_passes=1.0)
        priors = {f"sparse_{phase}_attention": prior, f"indexer_{phase}_attention": plain}
        rows = modules(f"dsa_{table}_module", decoding=decoding)
        rows = without_launches(rows) if decoding else rows
        yield Kind(f"sparse {phase}", priors, rows, shape, law)
        rows = modules(f"dsv4_csa_{table}_module", f"dsv4_hca_{table}_module", decoding=decoding)
        yield Kind(
            f"compressed {phase}", {f"compressed_{phase}_attention": prior}, rows, shape, law
        )
    rows = modules("mla_generation_module", decoding=True)
    long = rows.filter(pl.col("cached") >= 32768)
    yield Kind("long MLA decode, not fitted", {}, long, shape, law)


MODELS = {
    "DeepSeek-V3.2": "deepseek-v3.2",
    "DeepSeek-V3": "deepseek-v3",
    "GLM-5": "glm-5",
    "DeepSeek-V4-Flash": "deepseek-v4-flash",
    "DeepSeek-V4-Pro": "agents/DeepSeek-V4-Pro.json",
}


def hyper_connections(wheel):
    """Before and after both blocks of a layer."""
    model = load_model("deepseek-v4-flash")

    def law(gpu, rows, hidden, streams):
        projection = Projection(inputs=streams * hidden, outputs=(2 + streams) * streams)
        layer = Layer(mixers=(model.main_attention,), projections=(projection,) * 2)
        sized, operators = (
            replace(model, hidden_size=hidden),
            ("hyper-connections", "other projections"),
        )
        return layer_law(gpu, sized, layer, 1, "fp8", rows, operators)

    shape = ("hidden_size", "hc_mult")
    rows = (
        read_table(wheel, "mhc_module")
        .filter(pl.col("num_tokens").is_between(2, 16384))
        .group_by("file", "gpu", "num_tokens", *shape)
        .agg(seconds=pl.col("latency").sum() / 1e3)
        .with_columns(batch=1, new="num_tokens", cached=0)
    )
    return Kind("hyper-connections", {"hyper_connections": PRIOR}, rows, shape, law)


def low_latency_exchange(wheel):
    """FP8 there and 16 bits back, across nodes of eight."""

    def law(gpu, rows, nodes):
        values = (rows["new"] * rows["hidden_size"]).cast(float).to_numpy()
        active = rows["num_topk"].to_numpy()
        return lambda profile: direct_exchange_s(
            Links.of(gpu, profile.kernel("all_to_experts")), 8 * nodes, active, values, 2 * values
        )

    seconds = (pl.col("dispatch_avg_t_us") + pl.col("combine_avg_t_us")) / 1e6
    rows = (
        read_table(wheel, "wideep_deepep_ll")
        .filter(pl.col("node_num") > 1)
        .with_columns(batch=1, new="num_token", cached=0, seconds=seconds)
    )
    return Kind(
        "DeepEP's low-latency exchange", {"all_to_experts": PRIOR}, rows, ("node_num",), law
    )


def fit_on(kind, gpu, kernels):
    """The kernels, and their errors on the rows that were held out."""
    known = replace(shipped(), kernels=kernels).profile(gpu)
    known = replace(known, engine=Overheads(), tile_rows=TILE_ROWS)
    rows = kind.rows.filter(gpu=gpu.name).sort(*kind.shape, "batch", "new", "cached", "seconds")
    groups = rows.partition_by(kind.shape, as_dict=True)
    laws = [kind.law(gpu, group, *shape) for shape, group in groups.items()]
    seconds = np.concatenate([group["seconds"].to_numpy() for group in groups.values()])
    is_scored = np.random.default_rng(0).integers(HELD_OUT, size=len(seconds)) == 0

    def law(tried):
        profile = replace(known, kernels=known.kernels | tried)
        return np.concatenate([each(profile) for each in laws])

    found = kind.priors and fit_kernels(
        lambda tried: law(tried)[~is_scored], seconds[~is_scored], kind.priors
    )
    return found, list((law(found) / seconds - 1)[is_scored])


def fit_layers(wheel, measurements, kernels):
    """Yields (name, kernels by GPU, errors). Each fit takes `kernels` as they then are."""

    @cache
    def model_named(name):
        given = MODELS[name]
        return load_model(str(measurements / given) if "/" in given else given)

    kinds = (*recurrent_kinds(wheel), *attention_kinds(wheel, model_named))
    for kind in (*kinds, hyper_connections(wheel), low_latency_exchange(wheel)):
        gpus = [gpu for gpu in GPUS.values() if kind.rows.filter(gpu=gpu).height >= LEAST_ROWS]
        fits = [fit_on(kind, load_gpu(gpu), kernels) for gpu in gpus]
        fitted = {gpu: found for gpu, (found, _) in zip(gpus, fits, strict=True)}
        yield kind.name, fitted, [error for _, errors in fits for error in errors]

"""What a Hugging Face checkpoint's quantization settings say about its weights and its KV."""

import re
from collections.abc import Iterable
from fnmatch import translate
from pathlib import Path
from typing import Any

from kvreplay.cost.dtypes import Dtype
from kvreplay.errors import DataError
from kvreplay.files import read_fields

MODELOPT_FILE = "hf_quant_config.json"  # beside a config.json that may show no sign of it

_NAMED: dict[str, Dtype] = {
    "fp8": "fp8",
    "fbgemm_fp8": "fp8",
    "fp8_per_channel_per_token": "fp8",
    "nvfp4": "nvfp4",
    "mxfp4": "mxfp4",
}
_KV_NAMED: dict[str, Dtype] = {"fp8": "fp8", "float8": "fp8", "nvfp4": "nvfp4", "float4": "nvfp4"}
_SKIP_LISTS = ("ignore", "modules_to_not_convert", "exclude_modules", "ignored_layers")
_NEGLIGIBLE_SHARE = 0.05  # of the layers: checkpoints often leave the first or the last wide
_MOST_LAYERS = 1024  # that are looked at

# A large matrix of each part of a layer, under the names that the known families give it.
_ROOTS = ("model", "language_model.model", "model.language_model")
_ATTENTION = (
    "self_attn.q_proj",
    "self_attn.q_b_proj",
    "self_attn.o_proj",
    "linear_attn.out_proj",
)
_DENSE_FFN = ("mlp.down_proj", "feed_forward.down_proj")
_EXPERTS = (
    "mlp.experts.0.down_proj",
    "feed_forward.experts.0.down_proj",
    "block_sparse_moe.experts.0.w2",
)

Fields = dict[str, Any]


def read_quantization(
    config: dict[str, Any], path: Path, layers: int, has_experts: bool
) -> tuple[Dtype, bool] | None:
    """The narrow weights' type and whether only the experts have it; None if there are none."""
    settings, path = _settings(config, path)
    if not settings:
        return None
    try:
        settings = settings | settings.get("quantization", {})  # as Model Optimizer nests them
        dtype = _dtype(settings)
        if _is_left_wide(settings, _EXPERTS if has_experts else _DENSE_FFN, layers):
            raise _Unsupported("that leaves the feed-forward weights of many layers out")
        experts_only = _is_left_wide(settings, _ATTENTION, layers)
        if experts_only and not has_experts:
            raise _Unsupported("that leaves the attention of a dense model out")
    except _Unsupported as what:
        raise DataError(
            f"{path}: a quantization {what} is not supported. For the nearest that is, use the "
            "unquantized model's config, with --dtype fp8, nvfp4, mxfp4 or int4."
        ) from None
    except (KeyError, TypeError, AttributeError, re.error) as error:
        raise DataError(
            f"{path}: the quantization settings are unstated or malformed "
            f"({type(error).__name__}: {error})"
        ) from None
    return dtype, experts_only


def read_kv_dtype(config: dict[str, Any], path: Path) -> Dtype | None:
    """None if it declares no type, or one for which the engines keep 16 bits."""
    settings = _table(_settings(config, path)[0])
    settings = settings | _table(settings.get("quantization"))
    declared = settings.get("kv_cache_scheme") or settings.get("kv_cache_quant_algo")
    if isinstance(declared, dict):
        declared = f"{declared.get('type')}{declared.get('num_bits')}"
    return _KV_NAMED.get(str(declared).lower())


def _settings(config: Fields, path: Path) -> tuple[Any, Path]:
    """The quantization settings, and the file that has them."""
    settings = config.get("quantization_config") or config.get("compression_config")
    if not settings and path.name == "config.json" and path.with_name(MODELOPT_FILE).exists():
        path = path.with_name(MODELOPT_FILE)
        settings = read_fields(path, "quantization")
    return settings, path


class _Unsupported(Exception):
    """Its message follows "a quantization"."""


def _dtype(settings: Fields) -> Dtype:
    method = str(settings.get("quant_method") or settings.get("quant_algo") or "unnamed").lower()
    if method.startswith("modelopt"):
        method = str(settings["quant_algo"]).lower()
    if method == "compressed-tensors":
        dtypes = {_group_dtype(group) for group in settings["config_groups"].values()}
        if len(dtypes) != 1:
            raise _Unsupported(f"by {method!r} to {len(dtypes)} types")
        return dtypes.pop()
    if method in ("awq", "gptq"):
        overrides = (settings.get("dynamic") or {}).values()
        widths = {settings["bits"], *(o["bits"] for o in overrides if "bits" in _table(o))}
        if widths != {4}:
            raise _Unsupported(f"by {method!r} to {' and '.join(sorted(map(str, widths)))} bits")
        return _int4(settings.get("group_size", 128))
    if method not in _NAMED:
        raise _Unsupported(f"by {method!r}")
    return _NAMED[method]


def _table(value: object) -> Fields:
    return value if isinstance(value, dict) else {}


def _group_dtype(group: Fields) -> Dtype:
    """Narrow tensor cores need narrow activations too, so those are part of the type."""
    weights, inputs = group["weights"], group.get("input_activations")
    stored = f"{weights['type']}{weights['num_bits']}"
    multiplied = f"{inputs['type']}{inputs['num_bits']}" if inputs else "16-bit"
    match stored, multiplied, weights.get("group_size"):
        case "float8", "float8", _:
            return "fp8"
        case "float4", "float4", 16:
            return "nvfp4"
        case "float4", "float4", 32:
            return "mxfp4"
        case "int4", "16-bit", group_size:
            return _int4(group_size)
    raise _Unsupported(f"to {stored} weights with {multiplied} activations")


def _int4(group_size: int | None) -> Dtype:
    """None and -1 mean a scale for each whole row."""
    return "int4" if group_size is not None and 0 < group_size < 128 else "int4g128"


def _is_left_wide(settings: Fields, matrices: tuple[str, ...], layers: int) -> bool:
    """Whether more than a few layers keep these matrices in 16 bits."""
    skipped = _Modules(
        [
            *(entry for key in _SKIP_LISTS for entry in _listed(settings.get(key))),
            *(f"re:{key[2:]}" for key in settings.get("dynamic") or () if key.startswith("-:")),
        ]
    )
    groups = (settings.get("config_groups") or {}).values()
    targets = [entry for group in groups for entry in _listed(group.get("targets"))]
    targets += [name for row in settings.get("modules_in_block_to_quantize") or () for name in row]
    targeted = _Modules(targets) if targets and "Linear" not in targets else None

    def is_wide(layer: int) -> bool:
        names = [f"{root}.layers.{layer}.{matrix}" for root in _ROOTS for matrix in matrices]
        return skipped.hold_any(names) or (targeted is not None and not targeted.hold_any(names))

    looked_at = range(min(layers, _MOST_LAYERS))
    return sum(map(is_wide, looked_at)) > _NEGLIGIBLE_SHARE * len(looked_at)


def _listed(entries: str | list[str] | None) -> list[str]:
    return [entries] if isinstance(entries, str) else entries or []


class _Modules:
    """Modules as quantizers list them: by a part of the dotted name, a glob, or `re:` a regex."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._parts: set[str] = set()
        self._patterns: list[re.Pattern[str]] = []
        for entry in entries:
            if entry.startswith("re:"):
                self._patterns.append(re.compile(entry.removeprefix("re:")))
            elif "*" in entry:
                self._patterns += [re.compile(translate(glob)) for glob in (entry, f"{entry}.*")]
            else:
                self._parts.add(entry.strip("."))

    def hold_any(self, names: Iterable[str]) -> bool:
        for name in names:
            words = name.split(".")
            parts = (".".join(words[i:j]) for j in range(len(words) + 1) for i in range(j))
            if not self._parts.isdisjoint(parts) or any(p.match(name) for p in self._patterns):
                return True
        return False

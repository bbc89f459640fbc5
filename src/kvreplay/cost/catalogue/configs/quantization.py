"""What a checkpoint's quantization settings say about each of its modules, and about its KV."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvreplay.cost.catalogue.configs.config import Config, Fields
from kvreplay.cost.catalogue.configs.modules import Module, ModuleList
from kvreplay.cost.dtypes import Dtype
from kvreplay.files.fields import read_fields

MODELOPT_FILE = "hf_quant_config.json"  # beside a config.json that may show no sign of it

_NAMED: dict[str, Dtype] = {
    "fp8": "fp8",
    "fp8_e4m3": "fp8",
    "fbgemm_fp8": "fp8",
    "fp8_per_channel_per_token": "fp8",
    "fp8_pb_wo": "fp8",  # despite its name, vLLM 0.35.0 narrows the activations too
    "mxfp8": "fp8",
    "nvfp4": "nvfp4",
    "w4a16_nvfp4": "nvfp4a16",
    "mxfp4": "mxfp4",
}
_KV_NAMED: dict[str, Dtype] = {"fp8": "fp8", "float8": "fp8", "nvfp4": "nvfp4", "float4": "nvfp4"}
_KV_KEYS = ("kv_cache_scheme", "kv_cache_quant_algo")
_SKIP_LISTS = ("modules_to_not_convert", "ignored_layers")
_MODELOPT_SKIP_LISTS = ("ignore", "exclude_modules")  # compressed-tensors has the first too
_REQUANTIZING_KEYS = ("quantized_layers", "moe_quant_algo")
_EVERY_MATRIX = "Linear"

Targets = dict[Dtype, list[str]]


class UnsupportedQuantization(Exception):
    """Its message follows "a quantization"."""


@dataclass(frozen=True)
class Quantization:
    """A module takes the first of these that applies to it."""

    skipped: ModuleList
    named: dict[Dtype, ModuleList]
    routed: Dtype | None
    others: Dtype | None
    includes_head: bool  # in `others`

    def dtype_of(self, module: Module) -> Dtype | None:
        """None if it is not quantized."""
        if self.skipped.holds(module):
            return None
        for dtype, modules in self.named.items():
            if modules.holds(module):
                return dtype
        if module.layer is None and not self.includes_head:
            return None
        return self.routed if module.is_routed and self.routed else self.others


def find_settings(config: Config) -> tuple[Any, Path]:
    """The quantization settings, if there are any, and the file that has them."""
    own = _own_settings(config)
    # Older mixed-precision checkpoints list their layers only in the file beside the config.
    lacks_layers = _is_mixed(own) and "quantized_layers" not in _flat(own)
    if (not own or lacks_layers) and (beside := _settings_beside(config)):
        return beside, config.path.with_name(MODELOPT_FILE)
    return own, config.path


def read_kv_dtype(config: Config) -> Dtype | None:
    """None if it declares no type, or one for which the engines keep 16 bits.

    If the config has any settings, vLLM 0.36.0 takes no KV type from the file beside it.
    """
    return _declared_kv_dtype(_own_settings(config) or _settings_beside(config))


def read_sglang_kv_dtype(config: Config) -> Dtype | None:
    """None unless it differs from `read_kv_dtype`. SGLang 1.0.1 turns to the file beside the
    config where a mixed-precision checkpoint's settings lack the layers or any key for KV."""
    own = _flat(_own_settings(config))
    is_complete = "quantized_layers" in own and any(key in own for key in _KV_KEYS)
    if is_complete or not _is_mixed_to_sglang(own) or not (beside := _settings_beside(config)):
        return None
    declared = _declared_kv_dtype(beside)
    return None if declared == _declared_kv_dtype(own) else declared or "bf16"


def _own_settings(config: Config) -> Any:
    return config.value("quantization_config") or config.value("compression_config")


def _settings_beside(config: Config) -> Fields:
    path = config.path.with_name(MODELOPT_FILE)
    is_there = config.path.name == "config.json" and path.exists()
    return read_fields(path, "quantization") if is_there else {}


def _flat(settings: object) -> Fields:
    """Model Optimizer may nest its settings."""
    return _table(settings) | _table(_table(settings).get("quantization"))


def _is_mixed(settings: object) -> bool:
    return str(_flat(settings).get("quant_algo")).lower() == "mixed_precision"


def _is_mixed_to_sglang(settings: Fields) -> bool:
    """Without an NVFP4 layer or this method's name, it takes them for another quantization."""
    layers = _table(settings.get("quantized_layers")).values()
    has_nvfp4 = any("nvfp4" in str(_table(each).get("quant_algo")).lower() for each in layers)
    return settings.get("quant_method") == "modelopt_mixed" or (_is_mixed(settings) and has_nvfp4)


def _declared_kv_dtype(settings: object) -> Dtype | None:
    declared = next(filter(None, map(_flat(settings).get, _KV_KEYS)), None)
    if isinstance(declared, dict):
        declared = f"{declared.get('type')}{declared.get('num_bits')}"
    return _KV_NAMED.get(str(declared).lower())


def read_quantization(settings: Fields, config: Config) -> Quantization:
    """Malformed settings raise whichever built-in error they first cause."""
    settings = settings | settings.get("quantization", {})  # as Model Optimizer nests them
    method = _method(settings)
    targets = _targets(settings, method)
    others = [dtype for dtype, entries in targets.items() if _EVERY_MATRIX in entries]
    if len(others) > 1:
        raise UnsupportedQuantization(f"of every matrix to both {' and '.join(others)}")
    # Where Model Optimizer narrowed some of an FP8 checkpoint, what it left out is still FP8.
    is_requantized = method == "fp8" and any(map(settings.get, _REQUANTIZING_KEYS))
    lists = _SKIP_LISTS if is_requantized else _SKIP_LISTS + _MODELOPT_SKIP_LISTS
    skipped = [entry for key in lists for entry in _listed(settings.get(key))]
    skipped += [f"re:{key[2:]}" for key in settings.get("dynamic") or () if key.startswith("-:")]
    return Quantization(
        skipped=ModuleList(skipped),
        named={
            dtype: ModuleList(entry for entry in entries if entry != _EVERY_MATRIX)
            for dtype, entries in targets.items()
        },
        routed=_routed_dtype(settings, config) if method == "fp8" else None,
        others=others[0] if others else None,
        includes_head=settings.get("lm_head") is True,
    )


def _method(settings: Fields) -> str:
    keys = ("quant_method", "quant_algo", "qformat_weight")
    method = next((str(settings[key]).lower() for key in keys if settings.get(key)), "unnamed")
    if method.startswith("modelopt"):
        return str(settings["quant_algo"]).lower()
    return "compressed-tensors" if method == "compressed_tensors" else method


def _targets(settings: Fields, method: str) -> Targets:
    """The modules that each type is asked for."""
    targets: Targets = defaultdict(list)
    for name, layer in (settings.get("quantized_layers") or {}).items():
        targets[_named(layer["quant_algo"])].append(name)
    if method == "mixed_precision" and targets:
        return targets
    if method in ("compressed-tensors", "mixed_precision"):
        for group in settings["config_groups"].values():
            if group["weights"] is not None:  # one without them only narrows KV or activations
                targets[_group_dtype(group)] += _group_targets(group)
        return targets
    groups = () if targets else (settings.get("config_groups") or {}).values()
    entries = [entry for group in groups for entry in _group_targets(group)]
    for row in settings.get("modules_in_block_to_quantize") or ():
        entries += _listed(row)
    dtype = _integer_dtype(settings, method) if method in ("awq", "gptq") else _named(method)
    targets[dtype] += entries or [_EVERY_MATRIX]
    return targets


def _group_targets(group: Fields) -> list[str]:
    entries = _listed(group.get("targets")) or [_EVERY_MATRIX]
    for entry in entries:
        is_class = entry.isidentifier() and entry[0].isupper()
        if is_class and entry != "Embedding" and _EVERY_MATRIX not in entries:
            raise UnsupportedQuantization(f"of the modules of class {entry!r}")
    return entries


def _routed_dtype(settings: Fields, config: Config) -> Dtype | None:
    """An FP8 checkpoint may keep its routed experts in 4 bits."""
    if name := settings.get("moe_quant_algo"):
        return _named(name)
    name = settings.get("store_dtype") or settings.get("expert_dtype")
    name = name or config.value("expert_dtype")
    return _named("mxfp4" if name == "fp4" else name) if name else None


def _named(name: str) -> Dtype:
    if name.lower() not in _NAMED:
        raise UnsupportedQuantization(f"by {name.lower()!r}")
    return _NAMED[name.lower()]


def _integer_dtype(settings: Fields, method: str) -> Dtype:
    overrides = (settings.get("dynamic") or {}).values()
    widths = {settings["bits"], *(o["bits"] for o in overrides if "bits" in _table(o))}
    if widths != {4}:
        bits = " and ".join(sorted(map(str, widths)))
        raise UnsupportedQuantization(f"by {method!r} to {bits} bits")
    return _int4(settings.get("group_size", 128))


def _group_dtype(group: Fields) -> Dtype:
    """Narrow tensor cores need narrow activations too, so those are part of the type."""
    weights, inputs = group["weights"], group.get("input_activations")
    stored = f"{weights['type']}{weights['num_bits']}"
    multiplied = f"{inputs['type']}{inputs['num_bits']}" if inputs else "16-bit"
    match stored, multiplied, weights.get("group_size"):
        case "float8", "float8", _:
            return "fp8"
        case "float8", "16-bit", _:
            return "fp8a16"
        case "float4", "float4", 16:
            return "nvfp4"
        case "float4", "16-bit", 16:
            return "nvfp4a16"
        case "float4", "float4" | "float8" | "16-bit", 32:
            return "mxfp4"
        case "int4", "16-bit", group_size:
            return _int4(group_size)
    raise UnsupportedQuantization(f"to {stored} weights with {multiplied} activations")


def _int4(group_size: int | None) -> Dtype:
    """None and -1 mean a scale for each whole row."""
    return "int4" if group_size is not None and 0 < group_size < 128 else "int4g128"


def _table(value: object) -> Fields:
    return value if isinstance(value, dict) else {}


def _listed(entries: str | list[str] | None) -> list[str]:
    return [entries] if isinstance(entries, str) else entries or []

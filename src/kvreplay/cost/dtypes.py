"""Number formats: what a value takes in memory, and which tensor cores multiply it."""

import math
from typing import Literal, TypeAlias

from kvreplay.errors import unknown_name

# The weights of an "a16" type multiply 16-bit activations, as those of the integer types do.
Dtype: TypeAlias = Literal[
    "bf16", "fp16", "fp8", "fp8a16", "nvfp4", "nvfp4a16", "mxfp4", "int4", "int4g128"
]

_NAMES: dict[str, Dtype] = {
    "bf16": "bf16",
    "fp16": "fp16",
    "fp8": "fp8",
    "fp8a16": "fp8a16",
    "fp4": "nvfp4",
    "nvfp4a16": "nvfp4a16",
    "nvfp4": "nvfp4",
    "mxfp4": "mxfp4",
    "int4": "int4",
    "int4g128": "int4g128",
}
_BYTES: dict[Dtype, float] = {
    "bf16": 2,
    "fp16": 2,
    "fp8": 1,
    "nvfp4": 1 / 2 + 1 / 16,  # an 8-bit scale for 16 values
    "fp8a16": 1,
    "nvfp4a16": 1 / 2 + 1 / 16,
    "mxfp4": 1 / 2 + 1 / 32,  # an 8-bit scale for 32 values
    "int4": 1 / 2 + 2 / 32,  # a 16-bit scale for 32 values
    "int4g128": 1 / 2 + 2.5 / 128,  # a 16-bit scale and a 4-bit zero for 128, as AWQ and GPTQ have
}
_FP8_SCALE_BYTES = 4 / (128 * 128)  # a 32-bit scale for a block of weights


def parse_dtype(name: str, flag: str = "--dtype") -> Dtype:
    if name.lower() not in _NAMES:
        raise unknown_name(flag, name, _NAMES)
    return _NAMES[name.lower()]


def weight_bytes(dtype: Dtype) -> float:
    """Bytes a weight, its share of the scales included."""
    return _BYTES[dtype] + (_FP8_SCALE_BYTES if dtype == "fp8" else 0)


def activation_bytes(multiplied_in: Dtype) -> float:
    """Bytes a value of what is sent to weights that multiply in this type. MXFP4 takes MXFP8."""
    sizes = {"fp8": scaled_fp8_bytes(128) / 128, "nvfp4": _BYTES["nvfp4"], "mxfp4": 1 + 1 / 32}
    return sizes.get(multiplied_in, _BYTES["bf16"])


def scaled_fp8_bytes(values: int) -> int:
    """A cached vector in FP8 with a 32-bit scale for each 128 values, as sparse attention has."""
    return values + 4 * math.ceil(values / 128)


def kv_bytes(dtype: Dtype) -> float:
    """Bytes a cached value, its share of the scales included. FP8 KV has one scale a layer."""
    return _BYTES[dtype]

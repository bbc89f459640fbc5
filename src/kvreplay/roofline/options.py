"""The options of the `kvreplay roofline` commands, and the lists of figures that they take."""

import re
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Annotated

from msgspec import Meta

from kvreplay.config.options import Options, Topic
from kvreplay.errors import UsageError

LARGEST_COUNT = 10**8
_COUNT = re.compile(r"(\d{1,12}(?:\.\d{1,6})?)(|k|m|ki|mi)")
_SCALES = {"": 1, "k": 10**3, "m": 10**6, "ki": 2**10, "mi": 2**20}
_SHARE = re.compile(r"((?:\d{1,3}\.?\d{0,18}|\.\d{1,18})(?:e-\d{1,2})?)(%?)")

Counts = tuple[int | str, ...]
Count = int | str


def _several(description: str) -> Meta:
    return Topic.COMMON(description, "N,...")


def _one(description: str) -> Meta:
    return Topic.COMMON(description, "N")


_CONTEXTS = ("4k", "8k", "16k", "32k", "64k", "128k")
_Gpu = Annotated[str, Topic.COMMON("A name from `kvreplay gpus`, or a GPU file.")]


class DecodeOptions(Options, frozen=True, kw_only=True):
    context: Annotated[Counts, _several("Tokens a sequence; k is 1,000.")] = ("1k", *_CONTEXTS)
    batch: Annotated[Counts, _several("Sequences in the step.")] = (1, 8, 32, 128)


class PrefillOptions(Options, frozen=True, kw_only=True):
    context: Annotated[Counts, _several("Prompt tokens; k is 1,000.")] = _CONTEXTS
    reuse: Annotated[
        tuple[float | str, ...], Topic.COMMON("The cached share, as 0.9 or 90%.", "SHARE,...")
    ] = ("0", "25%", "50%", "75%", "90%", "95%")


class ThresholdOptions(Options, frozen=True, kw_only=True):
    context: Annotated[Counts, _several("Prompt tokens; k is 1,000.")] = _CONTEXTS


class StepOptions(Options, frozen=True, kw_only=True):
    new: Annotated[Count, _one("Tokens that each sequence computes; 1 is a decode.")] = 1
    cached: Annotated[Count, _one("Tokens that each sequence already has in its KV cache.")] = "4k"
    batch: Annotated[Count, _one("Sequences in the step.")] = 1


class AttentionOptions(Options, frozen=True, kw_only=True):
    gpu: _Gpu = "h20"
    kv_dtype: Annotated[str, Topic.COMMON("The type of K and V.")] = "bf16"
    heads: Annotated[int, Topic.COMMON("Query heads.", ge=1, le=4096)] = 8
    head_dim: Annotated[int, Topic.COMMON("Values a head.", ge=1, le=65536)] = 128
    batch: Annotated[Counts, _several("The sweep's batches.")] = (1, 2, 4, 8, 16, 32)
    tokens: Annotated[Count, _one("Tokens a sequence in the sweep.")] = 128
    launch: Annotated[
        str | float, Topic.COMMON("The fixed cost of a kernel in the sweep.", "TIME")
    ] = "10us"
    kv_heads: Annotated[
        Counts, _several("KV heads in the GQA panels. [default: each divisor of --heads]")
    ] = ()
    context: Annotated[Count, _one("Tokens of the sequence in the GQA panels.")] = "32k"
    ranks: Annotated[int, Topic.COMMON("GPUs in the multi-rank panels.", ge=1, le=4096)] = 4
    splits: Annotated[
        int, Topic.COMMON("Pieces that a rank cuts its KV into for a decode.", ge=1, le=4096)
    ] = 4


class GemmOptions(Options, frozen=True, kw_only=True):
    gpu: _Gpu = "h20"
    dtype: Annotated[str, Topic.COMMON("bf16, fp16, fp8, nvfp4, mxfp4 or int4.")] = "bf16"
    shape: Annotated[
        tuple[str, ...],
        Topic.COMMON(
            "NxK is swept over --m, and MxNxK is a bar; NAME= may come first. "
            "[default: those of --measured, else 512x2048, 4096x16384]",
            "SHAPE,...",
        ),
    ] = ()
    m: Annotated[
        Counts, _several("Rows. [default: those of --measured, else 256, 512, 1024, 2048, 4096]")
    ] = ()
    gated: Annotated[bool, Topic.COMMON("Two GEMMs and SiLU, both fused and unfused.")] = False
    measured: Annotated[
        str | None, Topic.COMMON("A CSV of kernel, m, n, k and latency_us.", "FILE")
    ] = None


def items(values: Iterable[object]) -> Iterator[str]:
    """A list may be given by repeating its flag, with commas, or both."""
    for value in values:
        yield from (item.strip() for item in str(value).split(","))


def parse_count(value: Count, flag: str, least: int = 1) -> int:
    match = _COUNT.fullmatch(text := str(value).strip().lower())
    count = Fraction(match[1]) * _SCALES[match[2]] if match else None
    # A leading zero is what is left of 32,000 when it is split at the comma.
    if count is None or count.denominator != 1 or re.match(r"0\d", text):
        raise UsageError(f"{flag}: expected a whole number such as 4096 or 32k, got {value!r}")
    if not least <= count <= LARGEST_COUNT:
        raise UsageError(f"{flag}: expected from {least} to {LARGEST_COUNT:,}, got {value!r}")
    return int(count)


def parse_counts(values: Counts, flag: str) -> list[int]:
    """In rising order, each once."""
    if not values:
        raise UsageError(f"{flag}: expected at least one number")
    return sorted({parse_count(item, flag) for item in items(values)})


def parse_shares(values: tuple[float | str, ...], flag: str) -> list[Fraction]:
    """In rising order, each once. Exact, so that 95% of 4,000 is not 3,799."""
    if not values:
        raise UsageError(f"{flag}: expected at least one share")
    shares = set()
    for item in items(values):
        match = _SHARE.fullmatch(item)
        if match is None or (share := Fraction(match[1]) / (100 if match[2] else 1)) > 1:
            raise UsageError(f"{flag}: expected 0 to 1, or 0% to 100%, got {item!r}")
        shares.add(share)
    return sorted(shares)

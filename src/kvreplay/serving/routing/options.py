"""The built-in routers' weights and thresholds: `--router NAME:KEY=VALUE,...`."""

from typing import Annotated, get_args

import msgspec
from msgspec import Meta, structs

from kvreplay.config.options import key_values
from kvreplay.errors import UsageError

_Weight = Annotated[float, Meta(ge=0, le=1e6)]
_Share = Annotated[float, Meta(ge=0, le=1)]


class RouterOptions(msgspec.Struct, frozen=True, kw_only=True):
    """Those of a router that has none."""


class KvAwareOptions(RouterOptions, frozen=True, kw_only=True):
    """With the defaults of Dynamo 1.6.1."""

    prefill_load_scale: _Weight = 1.0  # of a block to prefill, against an active block
    overlap_credit: _Weight = 1.0  # the blocks of prefill that a cached block takes off
    host_weight: _Share = 0.75  # of a block in the tier `host`, against one in HBM
    disk_weight: _Share = 0.25  # the same for any other tier


class CacheAwareOptions(RouterOptions, frozen=True, kw_only=True):
    """With the names and defaults of SGLang's router."""

    cache_threshold: _Share = 0.3
    balance_abs_threshold: Annotated[int, Meta(ge=0, le=2**40)] = 64
    balance_rel_threshold: _Weight = 1.5


class LlmdOptions(RouterOptions, frozen=True, kw_only=True):
    """With the defaults of the prefix-cache-affinity-filter of llm-d-router 0.10.0."""

    affinity: _Share = 0.8
    # The queue by which a replica with the prefix may be longer: 18 s at 15,928 tokens a second.
    penalty_tokens: Annotated[int, Meta(ge=1, le=2**40)] = 286_704


class ScorerOptions(RouterOptions, frozen=True, kw_only=True):
    """Any of these gives `llm-d` four weighted scorers instead."""

    prefix: _Weight = 3.0
    queue: _Weight = 2.0
    kv: _Weight = 2.0
    cold: _Weight = 2.0
    # It matches so many tokens against what it has sent. With 0 it is told what the caches hold.
    guess_tokens: Annotated[int, Meta(ge=0, le=2**40)] = 2**40


ROUTER_OPTIONS: dict[str, type[RouterOptions]] = {
    "kv-aware": KvAwareOptions,
    "cache-aware": CacheAwareOptions,
    "llm-d": LlmdOptions,
    "lmetric": RouterOptions,
    "sticky": RouterOptions,
    "least-loaded": RouterOptions,
    "round-robin": RouterOptions,
    "random": RouterOptions,
}
DEFAULT_ROUTER = "kv-aware"
LLMD_MATCHED_TOKENS = 131_072  # of a prompt, by default
# Those that look at what is cached.
CACHE_AWARE_ROUTERS = ("kv-aware", "cache-aware", "llm-d", "lmetric")


def router_name(spec: str) -> str:
    return spec.partition(":")[0].strip().lower()


def parse_router(spec: str) -> tuple[str, RouterOptions]:
    """A built-in router's name, and its options."""
    name, pairs = router_name(spec), spec.partition(":")[2]
    kinds: list[type[RouterOptions]] = [ROUTER_OPTIONS[name]]
    kinds += [ScorerOptions] if name == "llm-d" else []
    fields = {field.name: field for kind in kinds for field in structs.fields(kind)}
    if pairs.strip(", ") and not fields:
        raise UsageError(f"--router {name} has no options, got {spec!r}")
    given = key_values(pairs, f"--router {name}", fields)
    if (kind := next((k for k in kinds if given.keys() <= {*k.__struct_fields__}), None)) is None:
        raise UsageError(f"--router {name}: {' and '.join(given)} are not options of one profile")
    return name, kind(**{key: _value(name, fields[key], text) for key, text in given.items()})


def _value(router: str, field: structs.FieldInfo, text: str) -> float:
    number, bounds = get_args(field.type)
    try:
        value: float = msgspec.convert(float(text), field.type, strict=False)
    except ValueError:  # msgspec's ValidationError is one too
        kind = "a whole number" if number is int else "a number"
        raise UsageError(
            f"--router {router}: expected {field.name} to be {kind} from {bounds.ge:g} "
            f"to {bounds.le:,.0f}, "
            f"got {text!r}"
        ) from None
    return value

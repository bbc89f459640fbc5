"""What a provider's API would charge for the same traffic."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec import structs

from kvreplay.config.options import key_values
from kvreplay.errors import DataError, UsageError
from kvreplay.evaluate.summary import ApiCost
from kvreplay.experiment.traffic import Traffic
from kvreplay.progress import Progress
from kvreplay.words.notices import Notice, notice

HOURS_A_MONTH = 730
_SHORT_TTL_S, _LONG_TTL_S = 300.0, 3600.0


class ApiPrice(NamedTuple):
    """Prices of a million tokens."""

    input: float
    output: float
    cache_read: float
    cache_write: float
    cache_write_1h: float | None  # for a TTL above five minutes

    @classmethod
    def parse(cls, text: str) -> "ApiPrice":
        given = key_values(text, "--api-price", cls._fields)
        prices = {name: _price(name, value) for name, value in given.items()}
        if lacking := [name for name in ("input", "output") if name not in prices]:
            raise UsageError(f"--api-price: give {lacking[0]} too, as in input=3,output=15")
        read, write = (prices.get(name, prices["input"]) for name in ("cache_read", "cache_write"))
        return cls(prices["input"], prices["output"], read, write, prices.get("cache_write_1h"))

    @property
    def usual_ttls_s(self) -> list[float]:
        return [_SHORT_TTL_S] if self.cache_write_1h is None else [_SHORT_TTL_S, _LONG_TTL_S]

    def write(self, ttl_s: float) -> float:
        is_long = ttl_s > _SHORT_TTL_S and self.cache_write_1h is not None
        return (self.cache_write_1h or 0.0) if is_long else self.cache_write


def _price(name: str, text: str) -> float:
    try:
        if 0 <= (value := float(text)) < math.inf:
            return value
    except ValueError:
        pass
    raise UsageError(f"--api-price: expected {name} to be a number from 0, got {text!r}")


def span_s(traffic: Traffic) -> float:
    """The time that the log covers after the warm-up, even if only some requests were picked."""
    first, last = traffic.trace.arrival_ns[[traffic.warmup, traffic.end - 1]].tolist()
    before, after = (0, 0) if traffic.load.sessions else traffic.trace.around_ns
    first, last = first if traffic.warmup else -before, last + after
    return float((last - first) / 1e9 / traffic.load.speedup)


def api_costs(
    traffic: Traffic, price: ApiPrice, ttls_s: Iterable[float], progress: Progress
) -> list[ApiCost]:
    """A provider has endless room, keeps no replies, and writes all that it did not read."""
    if traffic.load.clients:
        raise UsageError("--api-price needs the times of the requests, and --concurrency has none")
    of_prompts = {price.input, price.cache_read, price.cache_write, price.write(_LONG_TTL_S)}
    if traffic.trace.block_size is None and len(of_prompts) > 1:
        raise DataError(
            "--api-price: the trace has no block ids, so what a provider would cache is unknown; "
            "give only the prices of input and output"
        )
    traffic.trace.require_load(apart_from=["no_common_clock"])
    prompts, output = traffic.without_replies(), traffic.total(traffic.trace.output_tokens)
    seconds = 0.0 if traffic.trace.unknowns else span_s(traffic)
    found = []
    for ttl_s in ttls_s:
        read = traffic.total(prompts.replay("lru", None, None, progress, ttl_s))
        written = traffic.prompt_tokens - read
        prompt_cost = read * price.cache_read + written * price.write(ttl_s)
        cost = (prompt_cost + output * price.output) / 1e6
        plain = (traffic.prompt_tokens * price.input + output * price.output) / 1e6
        hourly = 3600 * cost / seconds if seconds else None
        found.append(
            ApiCost(
                ttl_s=ttl_s,
                read_tokens=read,
                written_tokens=written,
                output_tokens=output,
                cost=cost,
                cost_without_caching=plain,
                price_per_hour=hourly,
                price_per_month=hourly and HOURS_A_MONTH * hourly,
            )
        )
    return found


def added(bills: Sequence[ApiCost]) -> ApiCost:
    """The sum of several models' bills for one TTL."""
    sums = {}
    for name in set(ApiCost.__struct_fields__) - {"ttl_s", "break_even_load"}:
        values = [getattr(each, name) for each in bills]
        sums[name] = None if None in values else sum(values)
    return structs.replace(bills[0], **sums, break_even_load=None)


def against(bills: Iterable[ApiCost], fleet_hourly: float | None) -> list[ApiCost]:
    """Add the break-even load: an API's bill grows with the load, and a fixed fleet's does not."""
    return [
        structs.replace(each, break_even_load=fleet_hourly / each.price_per_hour)
        if fleet_hourly and each.price_per_hour
        else each
        for each in bills
    ]


def ttl_notices(ttls_s: Iterable[float], seconds: float) -> Iterator[Notice]:
    return (notice("ttl_outlasts_trace", ttl_s=ttl_s) for ttl_s in ttls_s if ttl_s > seconds)


def least_monthly(bills: Iterable[ApiCost]) -> float | None:
    return min(filter(None, (each.price_per_month for each in bills)), default=None)

"""What `--fail` and `--autoscale` say."""

from typing import Annotated, NamedTuple

import msgspec
from msgspec import Meta

from kvreplay.config.checking import converted
from kvreplay.config.options import key_values
from kvreplay.config.units import BARE_INTERVAL, BARE_LATENCY, parse_seconds
from kvreplay.errors import UsageError

LEAST_TICK_S = 0.001
LONGEST_S = 86_400.0
_Count = Annotated[int, Meta(ge=1, le=4096)]
_Seconds = Annotated[float, Meta(ge=0, le=LONGEST_S)]


class Failure(NamedTuple):
    time_s: float
    replica: int
    downtime_s: float | None = None  # None for good

    @classmethod
    def parse(cls, spec: str) -> "Failure":
        time, *rest = (part.strip() for part in spec.split(":"))
        if len(rest) not in (1, 2) or not (rest[0].isdecimal() and len(rest[0]) < 10):
            raise UsageError(
                "--fail: expected TIME:REPLICA or TIME:REPLICA:DOWNTIME, as in 5min:0:90s, with "
                f"replicas numbered from 0; got {spec!r}"
            )
        time_s, *downtime_s = (
            parse_seconds(each, "--fail", BARE_INTERVAL) for each in (time, *rest[1:])
        )
        return cls(time_s, int(rest[0]), *downtime_s)


class AutoscaleOptions(msgspec.Struct, frozen=True, kw_only=True):
    """Of each pool. Times are in seconds."""

    min: _Count = 1
    max: _Count | None = None  # by default, the layout's
    target: Annotated[float, Meta(gt=0, le=1)] = 0.6  # for p90 latency, as a share of its limit
    every: Annotated[float, Meta(ge=LEAST_TICK_S, le=LONGEST_S)] = 15.0
    startup: _Seconds = 60.0
    cooldown: _Seconds = 120.0

    @classmethod
    def parse(cls, spec: str) -> "AutoscaleOptions":
        given = key_values(spec, "--autoscale", cls.__struct_fields__)
        times = {"every": BARE_LATENCY, "startup": BARE_INTERVAL, "cooldown": BARE_INTERVAL}
        seconds = {
            key: parse_seconds(given[key], f"--autoscale {key}", bare)
            for key, bare in times.items()
            if key in given
        }
        try:
            options: AutoscaleOptions = converted(given | seconds, cls)
        except ValueError as error:
            raise UsageError(f"--autoscale {error}") from None
        if options.max is not None and options.min > options.max:
            raise UsageError(f"--autoscale: min is {options.min}, and max only {options.max}")
        return options

    def most(self, replicas: int) -> int:
        """For a pool that starts with so many."""
        return self.max or max(self.min, replicas)

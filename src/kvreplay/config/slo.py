"""The service level objective, and classes of request that have their own."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from kvreplay.config.options import key_values
from kvreplay.config.units import BARE_LATENCY, BARE_STEP, parse_seconds
from kvreplay.errors import UsageError
from kvreplay.words.formatting import format_seconds

_BARE = {"ttft": BARE_LATENCY, "tpot": BARE_STEP}


class Slo(NamedTuple):
    """A request meets the SLO if it completes within both limits."""

    ttft_s: float
    tpot_s: float

    @classmethod
    def parse(cls, ttft: str | float, tpot: str | float) -> "Slo":
        return cls(
            parse_seconds(ttft, "--slo-ttft", _BARE["ttft"]),
            parse_seconds(tpot, "--slo-tpot", _BARE["tpot"]),
        )

    def __str__(self) -> str:
        return f"TTFT {format_seconds(self.ttft_s)} and TPOT {format_seconds(self.tpot_s)}"


class ServiceClass(NamedTuple):
    slo: Slo
    priority: int = 0  # the lowest goes first


def parse_classes(specs: Iterable[str], default: Slo) -> dict[str, ServiceClass]:
    """From `--class NAME:ttft=1s,tpot=30ms,priority=0`. A name may hold a colon."""
    classes: dict[str, ServiceClass] = {}
    for spec in specs:
        name, _, pairs = (part.strip() for part in spec.rpartition(":"))
        if not name:
            raise UsageError(
                f"--class: expected NAME:KEY=VALUE, as in paid:ttft=1s,priority=-1, got {spec!r}"
            )
        owner = f"--class {name}"
        if name in classes:
            raise UsageError(f"{owner} is given twice")
        given = key_values(pairs, owner, ("ttft", "tpot", "priority"))
        limits = {
            f"{key}_s": parse_seconds(given[key], f"{owner} {key}", _BARE[key])
            for key in _BARE
            if key in given
        }
        if 0 in limits.values():
            raise UsageError(f"{owner}: ttft and tpot must be above 0")
        if not re.fullmatch(r"[+-]?\d{1,9}", priority := given.get("priority", "0")):
            raise UsageError(f"{owner}: expected a whole number for priority, got {priority!r}")
        classes[name] = ServiceClass(default._replace(**limits), int(priority))
    return classes

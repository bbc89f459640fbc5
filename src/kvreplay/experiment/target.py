"""What a deployment must achieve, and the one order in which deployments are ranked."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

from kvreplay.config.slo import ServiceClass, Slo, parse_classes
from kvreplay.config.units import BARE_INTERVAL, Bare, parse_seconds
from kvreplay.errors import UsageError
from kvreplay.experiment.options import ServingOptions
from kvreplay.serving.fleet.options import LONGEST_S
from kvreplay.words.formatting import duration

USUAL_WINDOW_S = 300.0
ALL = Fraction(1)


class Score(NamedTuple):
    """How a deployment did. `evaluate/judge.py` gives one for a run."""

    overloaded: bool
    missed: Fraction  # the share of the class and window that fares worst
    e2e_p90: float  # infinite if no request completed


def window_seconds(given: str | float | None, bare: Bare = BARE_INTERVAL) -> float | None:
    if given is None:
        return USUAL_WINDOW_S
    return None if str(given).strip().lower() == "none" else parse_seconds(given, "--window", bare)


def missed_at(attainment: float) -> Fraction:
    return 1 - Fraction(repr(attainment))


@dataclass(frozen=True)
class Target:
    slo: Slo
    allowed_missed: Fraction
    window_s: float | None  # it must be met in every window of this length; None: in the whole
    class_by: str | None  # given: it must be met in each class of this column
    classes: Mapping[str, ServiceClass]  # those with an SLO or a priority of their own

    @classmethod
    def of(cls, given: ServingOptions) -> "Target":
        if min(slo := Slo.parse(given.slo_ttft, given.slo_tpot)) <= 0:
            raise UsageError("--slo-ttft and --slo-tpot must be above 0")
        window_s = window_seconds(given.window)
        if window_s is not None and not 0.1 <= window_s <= 30 * LONGEST_S:
            raise UsageError(f"--window: expected from 100ms to 30 days, got {given.window!r}")
        classes = parse_classes(given.class_, slo)
        return cls(slo, missed_at(given.attainment), window_s, given.class_by, classes)

    @property
    def attainment(self) -> float:
        return float(1 - self.allowed_missed)

    @property
    def shown_window_s(self) -> float:
        """Reports give the worst window, whether or not it counts."""
        return self.window_s or USUAL_WINDOW_S

    @property
    def fewest_in_window(self) -> int:
        """The fewest requests among which one miss is allowed."""
        return math.ceil(1 / self.allowed_missed) if self.allowed_missed else 1

    @property
    def load_window_s(self) -> float:
        """The window of the load meter. A shorter one would show single steps, and be costly."""
        return max(self.shown_window_s, 10.0)

    @property
    def groups(self) -> str:
        """What a run is judged by the worst of, such as "5 min". Empty: all requests."""
        if not self.window_s:
            return "class" if self.class_by else ""
        window = duration(self.window_s)
        return f"{window} of any class" if self.class_by else window

    def meets(self, score: Score) -> bool:
        return not score.overloaded and score.missed <= self.allowed_missed


def rank(score: Score, meets: bool = False, cost: Fraction | float = 0) -> tuple[Any, ...]:
    """A sort key: the cheapest that meets the target comes first, or else the closest to it.

    Layouts of the same GPUs need only their scores. The caller breaks ties.
    """
    if meets:
        return 0, cost, score.missed
    return 1 + score.overloaded + 2 * (score.e2e_p90 == math.inf), score.missed, cost

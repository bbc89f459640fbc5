"""`kvreplay.plan` and `kvreplay.frontier`, and what they return."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Unpack

from kvreplay.experiment.pools import Catalogue
from kvreplay.files.saved import COMMANDS, MANIFEST, MANIFEST_START
from kvreplay.library.keywords import FrontierKeywords, PlanKeywords
from kvreplay.library.result import Analysis
from kvreplay.search.frontier.frontier import find_frontier
from kvreplay.search.frontier.summary import FrontierSummary
from kvreplay.search.plan.fleet import plan_fleet, plan_parts
from kvreplay.search.plan.summary import PlanSummary


@dataclass(frozen=True, repr=False)
class Plan(Analysis[PlanSummary]):
    """What `kvreplay.plan` returns. `kvreplay.run(trace, **summary.winner.options)` reruns it."""

    summary: PlanSummary

    def __repr__(self) -> str:
        if fleet := self.summary.fleet:
            return f"<Plan: {fleet.describe()} for {', '.join(self.summary.models)}>"
        winner = self.summary.winner
        return f"<Plan: {winner.name if winner else 'nothing meets the SLO'}>"

    def saved_texts(self) -> dict[str, Iterable[str]]:
        if (launch := self.summary.launch) is None:
            return {}
        if launch.manifest:
            return {MANIFEST: [launch.manifest]}
        comments = (" ".join(each.purpose.splitlines()) for each in launch.commands)
        pairs = zip(comments, launch.commands, strict=True)
        lines = [f"{MANIFEST_START} for {launch.release}.", *(f"# {e}" for e in launch.needs)]
        lines += (f"\n# {comment}\n{command.line}" for comment, command in pairs)
        return {COMMANDS: [f"{line}\n" for line in lines]}


def plan(trace: Any, **options: Unpack[PlanKeywords]) -> Plan:
    """Find the cheapest deployment in which the share `attainment` of requests meets the SLO.

    `trace` is as for `run`. The options are those of `kvreplay plan`, with `_` for `-` and a list
    where a flag repeats; `price` also takes a dict.
    """
    return Plan(plan_fleet(plan_parts(trace, options, Catalogue()), options))


@dataclass(frozen=True, repr=False)
class Frontier(Analysis[FrontierSummary]):
    """What `kvreplay.frontier` returns. `kvreplay.run(trace, **point.options)` reruns a point."""

    summary: FrontierSummary

    def __repr__(self) -> str:
        return f"<Frontier: {len(self.summary.points):,} points>"


def frontier(trace: Any, **options: Unpack[FrontierKeywords]) -> Frontier:
    """The Pareto curves that `gpus` can reach. The options are those of `kvreplay frontier`."""
    return Frontier(find_frontier(trace, options))

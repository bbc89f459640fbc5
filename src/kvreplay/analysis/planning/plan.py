"""The cheapest deployment that meets an SLO."""

from contextlib import closing
from dataclasses import dataclass
from typing import Any

import msgspec

from kvreplay.analysis.command import command_line, worth_naming
from kvreplay.analysis.doubts import bandwidth_warnings
from kvreplay.analysis.executors.choose import open_executor
from kvreplay.analysis.planning import sentences
from kvreplay.analysis.planning.describe import candidate, choices
from kvreplay.analysis.planning.options import PlanOptions
from kvreplay.analysis.planning.question import Question
from kvreplay.analysis.planning.search import Search
from kvreplay.analysis.planning.sensitivity import robustness, sensitivity
from kvreplay.analysis.planning.space import Space, usable_replicas
from kvreplay.analysis.planning.summary import PlanSummary
from kvreplay.analysis.run import source_names, trace_figures
from kvreplay.analysis.settings import RUN_OPTIONS
from kvreplay.analysis.traffic import Traffic
from kvreplay.progress import Progress, ignore_progress
from kvreplay.trace.read import load
from kvreplay.version import VERSION

_ALWAYS_NAMED = ("model", "gpu", "gpus", "slo_ttft", "slo_tpot", "attainment")


@dataclass(frozen=True, repr=False)
class Plan:
    """What `kvreplay.plan` returns. `kvreplay.run(trace, **summary.winner.options)` reruns it."""

    summary: PlanSummary

    def __repr__(self) -> str:
        winner = self.summary.winner
        return f"<Plan: {winner.name if winner else 'nothing meets the SLO'}>"

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        figures: dict[str, Any] = msgspec.to_builtins(self.summary)
        return figures


def plan(trace: Any, **options: Any) -> Plan:
    """Find the cheapest deployment in which the share `attainment` of requests meets the SLO.

    `trace` is as for `run`. The options are those of `kvreplay plan`, with `_` for `-` and a list
    where a flag repeats; `price` also takes a dict.
    """
    if isinstance(prices := options.get("price"), dict):
        options["price"] = [f"{name}={price}" for name, price in prices.items()]
    return plan_with(trace, Question.take(options))


def plan_with(source: Any, question: Question, progress: Progress = ignore_progress) -> Plan:
    base = question.base
    replicas, warnings = usable_replicas(question)  # what is impossible fails before a long read
    with closing(open_executor(question.executor)) as executor:
        traffic = Traffic(load(source, base.trace, progress), base.replay, base.trace.seed)
        search = Search(Space(question, replicas, traffic.block_size), traffic, executor, progress)
        warnings = [*traffic.trace.warnings, *warnings, *_price_warnings(question)]
        warnings += bandwidth_warnings(base.serving)
        return Plan(_summary(search, source_names(source), warnings))


def _summary(search: Search, sources: list[str], warnings: list[str]) -> PlanSummary:
    space, trace = search.space, search.traffic.trace
    winner, best, frontier, counts = search.answer()
    chosen, run_warnings = choices(search, best, sources)
    leader = winner or min(best.values(), key=lambda found: (found.score[:2], found))
    design = space.designs[leader.point.design]
    choice = chosen[design.family]
    cases = sensitivity(search, winner) if winner else []
    settings = space.question.to_dict()
    options = worth_naming(settings, PlanOptions, *RUN_OPTIONS, always=_ALWAYS_NAMED)
    return PlanSummary(
        version=VERSION,
        sources=sources,
        settings=settings | {"block_size": trace.block_size, "tp": _tps(space)},
        command=command_line("plan", sources, options),
        warnings=[*warnings, *run_warnings[design.family]],
        trace=trace_figures(search.traffic),
        sentence=(sentences.answer if winner else sentences.why_none)(search, choice),
        winner=choice if winner else None,
        colocated=chosen.get("colocated"),
        pd=chosen.get("pd"),
        frontier=[candidate(search, found) for found in frontier],
        sensitivity=cases,
        robustness=robustness(search, cases) if winner else "",
        accuracy=design.cluster.colocated.accuracy_statement(),
        search=counts,
    )


def _tps(space: Space) -> list[int]:
    engines = (e for d in space.designs for e in (d.cluster.prefill, d.cluster.decode))
    return sorted({engine.deployment.tp for engine in engines})


def _price_warnings(question: Question) -> list[str]:
    if not question.prices:
        several = len(question.gpu_names) > 1
        return ["without --price, every kind of GPU counts as costing the same"] * several
    free = (tier.name for tier in question.base.tiers if tier.name not in question.prices)
    return [f"the {name} tier has no --price, and counts as free" for name in free]

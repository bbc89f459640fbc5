"""The cheapest deployment that meets an SLO."""

from contextlib import closing
from dataclasses import dataclass
from typing import Any, Unpack

from kvreplay.analysis.plan.describe import answer, candidate, choices, why_none
from kvreplay.analysis.plan.options import PlanOptions
from kvreplay.analysis.plan.search import Search
from kvreplay.analysis.plan.sensitivity import robustness, sensitivity
from kvreplay.analysis.plan.settings import PlanSettings
from kvreplay.analysis.plan.space import Space, usable_replicas
from kvreplay.analysis.plan.summary import PlanSummary
from kvreplay.analysis.result import Analysis, source_names, trace_figures
from kvreplay.analysis.run.warnings import unit_warnings
from kvreplay.executors.options import open_executor
from kvreplay.keywords import PlanKeywords
from kvreplay.progress import Progress, ignore_progress
from kvreplay.scenario.command import command_line, worth_naming
from kvreplay.scenario.options import RUN_OPTIONS
from kvreplay.scenario.traffic import read_traffic
from kvreplay.version import VERSION

_ALWAYS_NAMED = ("model", "gpu", "gpus", "slo_ttft", "slo_tpot", "attainment")


@dataclass(frozen=True, repr=False)
class Plan(Analysis[PlanSummary]):
    """What `kvreplay.plan` returns. `kvreplay.run(trace, **summary.winner.options)` reruns it."""

    summary: PlanSummary

    def __repr__(self) -> str:
        winner = self.summary.winner
        return f"<Plan: {winner.name if winner else 'nothing meets the SLO'}>"

    @property
    def command(self) -> str:
        return self.summary.command


def plan(trace: Any, **options: Unpack[PlanKeywords]) -> Plan:
    """Find the cheapest deployment in which the share `attainment` of requests meets the SLO.

    `trace` is as for `run`. The options are those of `kvreplay plan`, with `_` for `-` and a list
    where a flag repeats; `price` also takes a dict.
    """
    return plan_with(trace, PlanSettings.take(options))


def plan_with(source: Any, asked: PlanSettings, progress: Progress = ignore_progress) -> Plan:
    base = asked.base
    replicas, warnings = usable_replicas(asked)  # what is impossible fails before a long read
    with closing(open_executor(asked.executor)) as executor:
        traffic = read_traffic(source, base, progress)
        search = Search(Space(asked, replicas, traffic.block_size), traffic, executor, progress)
        warnings = [*traffic.trace.warnings, *warnings, *_price_warnings(asked)]
        warnings += unit_warnings(base.serving)
        return Plan(_summary(search, source_names(source), warnings))


def _summary(search: Search, sources: list[str], warnings: list[str]) -> PlanSummary:
    space, trace = search.space, search.traffic.trace
    winner, best, frontier, counts = search.answer()
    chosen, run_warnings = choices(search, best, sources)
    leader = winner or min(best.values(), key=lambda found: (found.score[:2], found))
    design = space.designs[leader.point.design]
    choice = chosen[design.family]
    cases = sensitivity(search, winner) if winner else []
    settings = space.asked.to_dict()
    options = worth_naming(settings, PlanOptions, *RUN_OPTIONS, always=_ALWAYS_NAMED)
    deployment = design.scenario.colocated.deployment
    # An engine's share of the HBM that varies with the deployment stays unresolved.
    utilization = deployment.options.gpu_memory_utilization or deployment.engine.fixed_utilization
    resolved = {
        "block_size": trace.block_size,
        "tp": _tps(space),
        "kv_dtype": deployment.sharding.kv_dtype,
        "gpu_memory_utilization": utilization,
    }
    return PlanSummary(
        version=VERSION,
        sources=sources,
        settings=settings | resolved,
        command=command_line("plan", sources, options),
        warnings=[*warnings, *run_warnings[design.family]],
        trace=trace_figures(search.traffic),
        sentence=(answer if winner else why_none)(search, choice),
        winner=choice if winner else None,
        colocated=chosen.get("colocated"),
        pd=chosen.get("pd"),
        frontier=[candidate(search, found) for found in frontier],
        sensitivity=cases,
        robustness=robustness(search, cases) if winner else "",
        accuracy=design.scenario.accuracy_statement(
            [leader.point.layout], search.traffic.reuses_prefixes
        ),
        search=counts,
    )


def _tps(space: Space) -> list[int]:
    replicas = (e for d in space.designs for e in (d.scenario.prefill, d.scenario.decode))
    return sorted({replica.deployment.tp for replica in replicas})


def _price_warnings(asked: PlanSettings) -> list[str]:
    if not asked.prices:
        several = len(asked.gpu_names) > 1
        return ["without --price, every kind of GPU counts as costing the same"] if several else []
    free = (tier.name for tier in asked.base.tiers if tier.name not in asked.prices)
    return [f"the {name} tier has no --price, and counts as free" for name in free]

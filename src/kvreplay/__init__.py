"""Replay LLM serving traces through prefix caches, a roofline and a cluster simulator.

The names here are the library; the modules below are not public. Each loads on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from kvreplay.errors import DataError, DeploymentError, KvreplayError, PluginError, UsageError
from kvreplay.interfaces import (
    HOLD,
    REJECT,
    CachedPrefix,
    Cluster,
    CostModel,
    Event,
    EvictionPolicy,
    Place,
    Plugins,
    QueueOrder,
    Replicas,
    Request,
    Route,
    Router,
    Step,
)
from kvreplay.version import VERSION as __version__

if TYPE_CHECKING:
    from kvreplay.analysis.compare.compare import LogComparison, compare
    from kvreplay.analysis.compare.summary import Agreement, CompareSummary
    from kvreplay.analysis.curve.curve import Curve, curve
    from kvreplay.analysis.curve.summary import CurvePoint, CurveSummary
    from kvreplay.analysis.frontier.frontier import Frontier, frontier
    from kvreplay.analysis.frontier.summary import FrontierPoint, FrontierSummary
    from kvreplay.analysis.plan.plan import Plan, plan
    from kvreplay.analysis.plan.summary import Candidate, Choice, PlanSummary
    from kvreplay.analysis.run.result import Result
    from kvreplay.analysis.run.run import run
    from kvreplay.analysis.summary import (
        CacheHits,
        ClassFigures,
        Hits,
        PoolFigures,
        Serving,
        Spread,
        Summary,
        Verdict,
    )
    from kvreplay.analysis.sweep.summary import SweepRow, SweepSummary
    from kvreplay.analysis.sweep.sweep import Sweep, sweep
    from kvreplay.cache.prefix_cache import PrefixCache
    from kvreplay.keywords import (
        CurveKeywords,
        FrontierKeywords,
        PlanKeywords,
        RunKeywords,
        SweepKeywords,
        TraceKeywords,
    )
    from kvreplay.report.files.save import save
    from kvreplay.trace.model import Trace
    from kvreplay.trace.read.pipeline import read_trace

__all__ = [
    "HOLD",
    "REJECT",
    "Agreement",
    "CacheHits",
    "CachedPrefix",
    "Candidate",
    "Choice",
    "ClassFigures",
    "Cluster",
    "CompareSummary",
    "CostModel",
    "Curve",
    "CurveKeywords",
    "CurvePoint",
    "CurveSummary",
    "DataError",
    "DeploymentError",
    "Event",
    "EvictionPolicy",
    "Frontier",
    "FrontierKeywords",
    "FrontierPoint",
    "FrontierSummary",
    "Hits",
    "KvreplayError",
    "LogComparison",
    "Place",
    "Plan",
    "PlanKeywords",
    "PlanSummary",
    "PluginError",
    "Plugins",
    "PoolFigures",
    "PrefixCache",
    "QueueOrder",
    "Replicas",
    "Request",
    "Result",
    "Route",
    "Router",
    "RunKeywords",
    "Serving",
    "Spread",
    "Step",
    "Summary",
    "Sweep",
    "SweepKeywords",
    "SweepRow",
    "SweepSummary",
    "Trace",
    "TraceKeywords",
    "UsageError",
    "Verdict",
    "__version__",
    "compare",
    "curve",
    "frontier",
    "plan",
    "read_trace",
    "run",
    "save",
    "sweep",
]

_MODULES = {
    "analysis.compare.compare": ("LogComparison", "compare"),
    "analysis.compare.summary": ("Agreement", "CompareSummary"),
    "analysis.curve.curve": ("Curve", "curve"),
    "analysis.curve.summary": ("CurvePoint", "CurveSummary"),
    "analysis.frontier.frontier": ("Frontier", "frontier"),
    "analysis.frontier.summary": ("FrontierPoint", "FrontierSummary"),
    "analysis.plan.plan": ("Plan", "plan"),
    "analysis.plan.summary": ("Candidate", "Choice", "PlanSummary"),
    "analysis.run.result": ("Result",),
    "analysis.run.run": ("run",),
    "analysis.summary": (
        "CacheHits",
        "ClassFigures",
        "Hits",
        "PoolFigures",
        "Serving",
        "Spread",
        "Summary",
        "Verdict",
    ),
    "analysis.sweep.summary": ("SweepRow", "SweepSummary"),
    "analysis.sweep.sweep": ("Sweep", "sweep"),
    "cache.prefix_cache": ("PrefixCache",),
    "keywords": (
        "CurveKeywords",
        "FrontierKeywords",
        "PlanKeywords",
        "RunKeywords",
        "SweepKeywords",
        "TraceKeywords",
    ),
    "report.files.save": ("save",),
    "trace.model": ("Trace",),
    "trace.read.pipeline": ("read_trace",),
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'kvreplay' has no attribute {name!r}")
        return getattr(import_module(f"kvreplay.{_HOMES[name]}"), name)

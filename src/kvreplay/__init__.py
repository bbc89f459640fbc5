"""Replay LLM serving traces through prefix caches, a roofline and a cluster simulator.

The names here are the library; the modules below are not public. Each loads on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from kvreplay.errors import DataError, DeploymentError, KvreplayError, PluginError, UsageError
from kvreplay.plugins.interfaces import (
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
    from kvreplay.cache.prefix_cache import PrefixCache
    from kvreplay.evaluate.result import Result
    from kvreplay.evaluate.run import run
    from kvreplay.evaluate.summary import (
        CacheHits,
        ClassFigures,
        Hits,
        PoolFigures,
        Serving,
        Spread,
        Summary,
        Verdict,
    )
    from kvreplay.fit.compare.compare import LogComparison, compare
    from kvreplay.fit.compare.summary import Agreement, CompareSummary
    from kvreplay.library.keywords import (
        CurveKeywords,
        FrontierKeywords,
        PlanKeywords,
        RunKeywords,
        SweepKeywords,
        TraceKeywords,
    )
    from kvreplay.report.files.save import save
    from kvreplay.search.curve.curve import Curve, curve
    from kvreplay.search.curve.summary import CurvePoint, CurveSummary
    from kvreplay.search.frontier.frontier import Frontier, frontier
    from kvreplay.search.frontier.summary import FrontierPoint, FrontierSummary
    from kvreplay.search.plan.plan import Plan, plan
    from kvreplay.search.plan.summary import Candidate, Choice, PlanSummary
    from kvreplay.search.sweep.summary import SweepRow, SweepSummary
    from kvreplay.search.sweep.sweep import Sweep, sweep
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
    "fit.compare.compare": ("LogComparison", "compare"),
    "fit.compare.summary": ("Agreement", "CompareSummary"),
    "search.curve.curve": ("Curve", "curve"),
    "search.curve.summary": ("CurvePoint", "CurveSummary"),
    "search.frontier.frontier": ("Frontier", "frontier"),
    "search.frontier.summary": ("FrontierPoint", "FrontierSummary"),
    "search.plan.plan": ("Plan", "plan"),
    "search.plan.summary": ("Candidate", "Choice", "PlanSummary"),
    "evaluate.result": ("Result",),
    "evaluate.run": ("run",),
    "evaluate.summary": (
        "CacheHits",
        "ClassFigures",
        "Hits",
        "PoolFigures",
        "Serving",
        "Spread",
        "Summary",
        "Verdict",
    ),
    "search.sweep.summary": ("SweepRow", "SweepSummary"),
    "search.sweep.sweep": ("Sweep", "sweep"),
    "cache.prefix_cache": ("PrefixCache",),
    "library.keywords": (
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

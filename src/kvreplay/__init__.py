"""Replay LLM serving traces through prefix caches, a roofline and a cluster simulator.

The names here are the library; the modules below are not public. Each loads on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from kvreplay.errors import DataError, DeploymentError, KvreplayError, PluginError, UsageError
from kvreplay.interfaces import (
    CachedPrefix,
    CostModel,
    EvictionPolicy,
    QueueOrder,
    Replicas,
    Request,
    Router,
    Step,
)
from kvreplay.version import VERSION as __version__

if TYPE_CHECKING:
    from kvreplay.analysis.curve import Curve, curve
    from kvreplay.analysis.planning.plan import Plan, plan
    from kvreplay.analysis.result import Result
    from kvreplay.analysis.run import run
    from kvreplay.analysis.sweeps.sweep import Sweep, sweep
    from kvreplay.cache.prefix_cache import PrefixCache
    from kvreplay.report.out import save
    from kvreplay.trace.model import Trace
    from kvreplay.trace.read import read_trace

__all__ = [
    "CachedPrefix",
    "CostModel",
    "Curve",
    "DataError",
    "DeploymentError",
    "EvictionPolicy",
    "KvreplayError",
    "Plan",
    "PluginError",
    "PrefixCache",
    "QueueOrder",
    "Replicas",
    "Request",
    "Result",
    "Router",
    "Step",
    "Sweep",
    "Trace",
    "UsageError",
    "__version__",
    "curve",
    "plan",
    "read_trace",
    "run",
    "save",
    "sweep",
]

_HOMES = {
    "Curve": "analysis.curve",
    "Plan": "analysis.planning.plan",
    "PrefixCache": "cache.prefix_cache",
    "Result": "analysis.result",
    "Sweep": "analysis.sweeps.sweep",
    "Trace": "trace.model",
    "curve": "analysis.curve",
    "plan": "analysis.planning.plan",
    "read_trace": "trace.read",
    "run": "analysis.run",
    "sweep": "analysis.sweeps.sweep",
    "save": "report.out",
}


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'kvreplay' has no attribute {name!r}")
        return getattr(import_module(f"kvreplay.{_HOMES[name]}"), name)

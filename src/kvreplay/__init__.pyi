from .cache.prefix_cache import Pin as Pin, PrefixCache as PrefixCache
from .errors import (
    DataError as DataError,
    DeploymentError as DeploymentError,
    KvreplayError as KvreplayError,
    PluginError as PluginError,
    UsageError as UsageError,
)
from .evaluate.summary import (
    CacheHits as CacheHits,
    ClassFigures as ClassFigures,
    Hits as Hits,
    PoolFigures as PoolFigures,
    Serving as Serving,
    Spread as Spread,
    Summary as Summary,
    Verdict as Verdict,
)
from .fit.compare.summary import Agreement as Agreement, CompareSummary as CompareSummary
from .library.compare import LogComparison as LogComparison, compare as compare
from .library.curve import Curve as Curve, curve as curve
from .library.diff import Diff as Diff, diff as diff
from .library.keywords import (
    CurveKeywords as CurveKeywords,
    FrontierKeywords as FrontierKeywords,
    PlanKeywords as PlanKeywords,
    RunKeywords as RunKeywords,
    StepKeywords as StepKeywords,
    SweepKeywords as SweepKeywords,
    TraceKeywords as TraceKeywords,
)
from .library.planning import Frontier as Frontier, Plan as Plan, frontier as frontier, plan as plan
from .library.reading import read_trace as read_trace
from .library.run import Result as Result, run as run
from .library.save import save as save
from .library.simulation import Simulation as Simulation, step_seconds as step_seconds
from .library.sweep import Sweep as Sweep, sweep as sweep
from .plugins.interfaces import (
    HOLD as HOLD,
    REJECT as REJECT,
    ActiveRequest as ActiveRequest,
    CachedPrefix as CachedPrefix,
    Cluster as Cluster,
    CostModel as CostModel,
    Event as Event,
    EvictionPolicy as EvictionPolicy,
    Order as Order,
    Place as Place,
    Plugins as Plugins,
    QueueOrder as QueueOrder,
    Replicas as Replicas,
    Request as Request,
    Route as Route,
    Router as Router,
    Step as Step,
)
from .plugins.scheduling import (
    DROP as DROP,
    KEEP as KEEP,
    SWAP as SWAP,
    KvAction as KvAction,
    ReplicaState as ReplicaState,
    Scheduler as Scheduler,
)
from .search.curve.summary import CurvePoint as CurvePoint, CurveSummary as CurveSummary
from .search.frontier.summary import (
    FrontierPoint as FrontierPoint,
    FrontierSummary as FrontierSummary,
)
from .search.plan.summary import (
    Candidate as Candidate,
    Choice as Choice,
    PlanSummary as PlanSummary,
)
from .search.sweep.summary import (
    Difference as Difference,
    SweepRow as SweepRow,
    SweepSummary as SweepSummary,
)
from .trace.model import Trace as Trace
from .version import __version__ as __version__

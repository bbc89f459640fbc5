"""The executor that the options ask for."""

import os

from kvreplay.analysis.executors.executor import Executor, Inline
from kvreplay.analysis.executors.options import ExecutorOptions
from kvreplay.analysis.executors.processes import Processes


def open_executor(options: ExecutorOptions) -> Executor:
    if options.dask is not None:
        from kvreplay.analysis.executors.dask import Dask

        return Dask(options.dask)
    workers = options.workers or _cores()
    return Inline() if workers == 1 else Processes(workers)


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1

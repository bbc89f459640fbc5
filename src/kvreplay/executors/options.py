"""Where the work of a plan or a sweep runs."""

import os
from typing import Annotated

from msgspec import Meta

from kvreplay.config.options import Options, Topic
from kvreplay.errors import UsageError
from kvreplay.executors.executor import Executor, Inline


class ExecutorOptions(Options, frozen=True, kw_only=True):
    workers: Annotated[
        Annotated[int, Meta(ge=1, le=4096)] | None,
        Topic.WORKERS("Local processes; 1 uses only this one. [default: one a core]"),
    ] = None
    dask: Annotated[
        str | None, Topic.WORKERS("Run on this Dask scheduler's workers.", "ADDRESS")
    ] = None

    def __post_init__(self) -> None:
        if self.workers is not None and self.dask is not None:
            raise UsageError("--workers is for local processes, and --dask for a cluster; give one")


def open_executor(options: ExecutorOptions) -> Executor:
    """Each kind is loaded only if it is asked for, as `--help` loads this module."""
    if options.dask is not None:
        from kvreplay.executors.dask import Dask

        return Dask(options.dask)

    from kvreplay.executors.processes import Processes

    workers = options.workers or _cores()
    return Inline() if workers == 1 else Processes(workers)


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1

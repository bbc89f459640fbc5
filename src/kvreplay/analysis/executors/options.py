"""Where the work of a plan or a sweep runs."""

from typing import Annotated

from msgspec import Meta

from kvreplay.errors import UsageError
from kvreplay.options import Options


class ExecutorOptions(Options, frozen=True, kw_only=True):
    workers: Annotated[
        Annotated[int, Meta(ge=1, le=4096)] | None,
        Meta(description="Local processes; 1 uses only this one. [default: one a core]"),
    ] = None
    dask: Annotated[
        str | None,
        Meta(description="Run on this Dask scheduler's workers.", extra={"metavar": "ADDRESS"}),
    ] = None

    def __post_init__(self) -> None:
        if self.workers is not None and self.dask is not None:
            raise UsageError("--workers is for local processes, and --dask for a cluster; give one")

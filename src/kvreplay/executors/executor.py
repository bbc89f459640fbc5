"""The one interface through which plans and sweeps get their work done."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol, TypeAlias

# Called with what many tasks share and with one task. It must be importable, and pure.
Work: TypeAlias = Callable[[Any, Any], Any]


class Call(NamedTuple):
    shared: Any  # large, and sent to a worker once for each run of calls that have the same object
    task: Any


class Done(NamedTuple):
    task: Any
    value: Any = None
    error: Exception | None = None  # what the work raised, or the loss of its worker


class Executor(Protocol):
    def map(self, work: Work, calls: Iterable[Call]) -> Iterator[Done]:
        """Each call as it ends, in any order. `calls` is read only just ahead of the workers."""

    def close(self) -> None:
        """Abandon whatever is still running."""


class Inline:
    """In this process, one call after another."""

    def map(self, work: Work, calls: Iterable[Call]) -> Iterator[Done]:
        for shared, task in calls:
            try:
                done = Done(task, work(shared, task))
            except Exception as error:
                done = Done(task, error=error)
            yield done

    def close(self) -> None:
        pass


def values(executor: Executor, work: Work, shared: Any, tasks: list[Any]) -> list[Any]:
    """The result of each task, in order. Tasks are hashable, and the first error is raised."""
    found = {}
    for done in executor.map(work, (Call(shared, task) for task in tasks)):
        if done.error is not None:
            raise done.error
        found[done.task] = done.value
    return [found[task] for task in tasks]

"""Workers of a Dask cluster that already exists."""

import pickle
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from kvreplay.errors import KvreplayError, UsageError
from kvreplay.executors.executor import Call, Done, Work
from kvreplay.executors.pickling import dumps
from kvreplay.version import VERSION

_CALLS_PER_THREAD = 2  # one running and one waiting
_PATIENCE_S = 20


class Dask:
    """Only bytes cross the cluster, and the scheduler reruns the calls of a worker that is lost."""

    def __init__(self, address: str) -> None:
        try:
            from distributed import Client
        except ImportError:
            raise UsageError("--dask needs `pip install 'kvreplay[dask]'`") from None
        self._address = address
        self._shared: tuple[object, Any] = (object(), None)
        try:
            self._client = Client(address, timeout=_PATIENCE_S, set_as_default=False)
        except ValueError as error:
            raise UsageError(
                f"--dask: expected tcp://HOST:PORT, got {address!r}: {error}"
            ) from None
        except OSError as error:
            raise KvreplayError(f"--dask {address}: no scheduler answers: {error}") from None

    def map(self, work: Work, calls: Iterable[Call]) -> Iterator[Done]:
        from distributed import as_completed

        running = as_completed(loop=self._client.loop)
        tasks: dict[str, Any] = {}
        most = _CALLS_PER_THREAD * self._threads()
        for shared, task in calls:
            while running.has_ready() or len(tasks) >= most:
                yield self._collect(next(running), tasks)
            if shared is not self._shared[0]:
                # As a task and not by `scatter`, so that the scheduler can make it again.
                self._shared = shared, self._submit(bytes, dumps(shared))
            future = self._submit(_perform, VERSION, self._shared[1], dumps((work, task)))
            tasks[future.key] = task
            running.add(future)
        while tasks:
            yield self._collect(next(running), tasks)

    def close(self) -> None:
        self._client.close()

    def _threads(self) -> int:
        try:
            self._client.wait_for_workers(1, timeout=_PATIENCE_S)
            return max(1, sum(self._client.nthreads().values()))
        except Exception as error:  # Dask's errors share no narrower base
            raise KvreplayError(f"--dask {self._address}: it has no worker: {error}") from error

    def _submit(self, function: Any, *arguments: Any) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Sending large graph")
                return self._client.submit(function, *arguments, pure=False)
        except Exception as error:
            raise self._failure(error) from error

    def _collect(self, future: Any, tasks: dict[str, Any]) -> Done:
        from distributed import KilledWorker

        task = tasks.pop(future.key)
        try:
            answer = future.result()
        except KilledWorker:
            return Done(task, error=KvreplayError("each Dask worker that tried this died"))
        except Exception as error:  # the cluster's fault, as `_perform` catches the call's
            raise self._failure(error) from error
        return Done(task, *pickle.loads(answer))

    def _failure(self, error: Exception) -> KvreplayError:
        return KvreplayError(
            f"--dask {self._address}: the cluster failed: {error!r}. The scheduler must stay up, "
            f"and it and each worker need kvreplay {VERSION} installed"
        )


def _perform(version: str, shared: bytes, call: bytes) -> bytes:
    from kvreplay.executors.worker import perform

    if version != VERSION:
        raise RuntimeError(f"a worker has kvreplay {VERSION}")
    return perform(shared, call)

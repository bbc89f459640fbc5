"""Workers on this machine.

No library's pool serves here. Forking is unsafe beside polars's threads, and spawning reruns the
caller's script. loky does neither, but its workers start 0.3 s later, and one that dies fails the
whole pool. With all three, workers outlive a parent that is killed.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from kvreplay.errors import KvreplayError
from kvreplay.executors.executor import Call, Done, Work
from kvreplay.executors.pickling import dumps
from kvreplay.executors.worker import receive, send

_SERVE = "from kvreplay.executors.worker import serve; serve()"
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS"), "1")


class _Worker:
    def __init__(self) -> None:
        self.shared = b""
        path = os.pathsep.join(os.path.abspath(folder) for folder in sys.path)
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _SERVE],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | _ONE_THREAD | {"PYTHONPATH": path},
                start_new_session=True,  # Ctrl-C goes to the parent alone, which then ends these
            )
        except OSError as error:
            raise KvreplayError(f"cannot start a worker: {error}. Lower --workers") from error

    def perform(self, task: Any, shared: bytes, call: bytes) -> Done:
        assert self.process.stdin is not None
        assert self.process.stdout is not None
        try:
            send(self.process.stdin, b"" if shared is self.shared else shared, call)
            self.shared = shared
            return Done(task, *pickle.loads(receive(self.process.stdout)))
        except (EOFError, OSError, ValueError):
            self.stop()
            message = (
                f"a worker process died (status {self.process.returncode}); "
                "if memory ran out, lower --workers"
            )
            return Done(task, error=KvreplayError(message))
        except Exception as error:  # `map` waits for an answer, whatever happens
            return Done(task, error=error)

    def stop(self) -> None:
        self.process.kill()
        with suppress(OSError, ValueError), self.process:  # closes the pipes, and waits
            pass
        self.process.wait()


def _wait_for(ended: SimpleQueue[tuple[_Worker, Done]]) -> tuple[_Worker, Done]:
    """In short waits: once polars is loaded, Ctrl-C no longer ends a blocking call."""
    while True:
        with suppress(Empty):
            return ended.get(timeout=0.1)


class Processes:
    """Workers start as calls need them, and one that dies is replaced."""

    def __init__(self, most_workers: int) -> None:
        self._most_workers = most_workers
        self._workers: list[_Worker] = []
        self._shared: tuple[object, bytes] = (object(), b"")

    def map(self, work: Work, calls: Iterable[Call]) -> Iterator[Done]:
        ended: SimpleQueue[tuple[_Worker, Done]] = SimpleQueue()
        idle = list(self._workers)

        def attend(worker: _Worker, task: Any, shared: bytes, call: bytes) -> None:
            ended.put((worker, worker.perform(task, shared, call)))

        def collect() -> Done:
            worker, done = _wait_for(ended)
            if worker.process.poll() is None:
                idle.append(worker)
            else:
                self._workers.remove(worker)
                worker.stop()
            return done

        for shared, task in calls:
            if shared is not self._shared[0]:
                self._shared = shared, dumps(shared)
            call = dumps((work, task))
            while not ended.empty() or (not idle and len(self._workers) == self._most_workers):
                yield collect()
            if not idle:
                idle.append(_Worker())
                self._workers.append(idle[0])
            arguments = (idle.pop(), task, self._shared[1], call)
            threading.Thread(target=attend, args=arguments, daemon=True).start()
        while len(idle) < len(self._workers):
            yield collect()

    def close(self) -> None:
        while self._workers:
            self._workers.pop().stop()

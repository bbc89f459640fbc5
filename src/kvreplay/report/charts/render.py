"""Vega-Lite specifications as images, drawn in a process of their own.

The chart library embeds V8, which kills its process when it cannot reserve its address space, as
under `ulimit -v`. V8 is slow to start, so one process draws all the charts.
"""

import atexit
import base64
import json
import os
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from kvreplay.errors import KvreplayError
from kvreplay.report.charts import painter
from kvreplay.words.formatting import format_bytes


class ChartError(KvreplayError):
    """A chart could not be drawn."""


class _Renderer:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """After a fork, the process and the lock are the parent's."""
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def image(self, kind: str, specification: Mapping[str, Any]) -> bytes:
        request = json.dumps([kind, json.dumps(specification)]).encode() + b"\n"
        with self._lock:
            try:
                return self._ask(request)
            except BaseException:  # or its late answer would be taken for the next chart
                self.stop()
                raise

    def _ask(self, request: bytes) -> bytes:
        if self._process is None or self._process.poll() is not None:
            self.stop()
            self._process = _start()
        process = self._process
        assert process.stdin is not None
        assert process.stdout is not None
        with suppress(BrokenPipeError):
            process.stdin.write(request)
            process.stdin.flush()
        for line in process.stdout:  # any other line is the library's own output
            if line.startswith(painter.IMAGE) and line.endswith(b"\n"):
                return base64.b64decode(line.removeprefix(painter.IMAGE))
            if line.startswith(painter.REFUSAL) and line.endswith(b"\n"):
                why = base64.b64decode(line.removeprefix(painter.REFUSAL)).decode().splitlines()
                raise ChartError(f"the chart library failed ({' '.join(why[:2])}){_limit()}")
        status = process.wait()
        ending = signal.strsignal(-status) if status < 0 else f"status {status}"
        raise ChartError(f"the chart library stopped ({ending}){_limit()}")

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            with suppress(OSError), process:  # closes the pipes, and waits
                pass


def _start() -> "subprocess.Popen[bytes]":
    try:
        return subprocess.Popen(
            [sys.executable, "-P", painter.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        )
    except OSError as error:
        raise ChartError(f"the chart library could not be started ({error})") from error


def _limit() -> str:
    limit_bytes, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit_bytes == resource.RLIM_INFINITY:
        return ""
    return f", probably because `ulimit -v` limits its address space to {format_bytes(limit_bytes)}"


_renderer = _Renderer()
atexit.register(_renderer.stop)
os.register_at_fork(after_in_child=_renderer.forget)


def render(kind: str, specification: Mapping[str, Any]) -> bytes:
    """`kind` is `svg` or `png`. Any failure of the library is a `ChartError`."""
    return _renderer.image(kind, specification)

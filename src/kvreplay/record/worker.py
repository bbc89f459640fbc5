"""The process that parses and hashes. A thread would hold the interpreter that serves requests."""

import os
import pickle
import signal
import subprocess
import sys
from contextlib import suppress
from typing import Any, NamedTuple

from kvreplay.record.exchange import Exchange
from kvreplay.record.hashing import BlockHasher
from kvreplay.record.lines import encoded, lines_of
from kvreplay.record.replies import reply_of

_CANCELLED = "left out: cancelled by the client"
_FAILED = "left out: the server failed, refused or did not finish"
_ESTIMATED = "with estimated lengths: the server did not count each prompt and reply"
_RESTARTED = "hashed by a new process, as the last one died: reuse of earlier text is understated"
_FORGETFUL = "hashed after the oldest text was forgotten, so reuse after long gaps is understated"


class Digest(NamedTuple):
    lines: bytes
    warnings: list[str]  # each follows "3 requests"


def digest(exchange: Exchange, hasher: BlockHasher, replica: str | None) -> Digest:
    if exchange.status not in (200, None):
        return Digest(b"", [_FAILED])
    try:
        reply = reply_of(exchange)
        if reply.has_error or not reply.is_finished:
            is_cancelled = exchange.client_left and not reply.has_error
            return Digest(b"", [_CANCELLED if is_cancelled else _FAILED])
        lines = lines_of(exchange, reply, hasher, replica)
    except Exception as error:  # not its message, which could quote a prompt
        return Digest(b"", [f"lost: a body could not be read ({type(error).__name__})"])
    warnings = [_ESTIMATED] if lines[0].lengths_estimated else []
    if hasher.has_forgotten and lines[0].ids_from == "text":
        warnings.append(_FORGETFUL)
    return Digest(encoded(lines), warnings)


class DigestProcess:
    """Runs `digest`. Unlike a process pool's worker, it ends when its parent is killed, and does
    not import the server's main module."""

    def __init__(self, secret: bytes, block_size: int, replica: str | None) -> None:
        self._settings = secret, block_size, replica
        self._start()

    def _start(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import work; work()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        )
        self._call(self._settings)

    def digest(self, exchange: Exchange) -> Digest:
        """If the process has died, a new one tries once more."""
        answer: Digest | None = self._call(exchange)
        if answer is not None:
            return answer
        self._process.kill()
        self.close()
        with suppress(OSError):
            self._start()
            answer = self._call(exchange)
        if answer is None:
            return Digest(b"", ["lost: the hashing process has ended"])
        return Digest(answer.lines, [*answer.warnings, _RESTARTED])

    def close(self) -> None:
        with suppress(OSError, ValueError):
            self._process.communicate()

    def _call(self, value: object) -> Any:
        assert self._process.stdin
        assert self._process.stdout
        with suppress(OSError, ValueError, EOFError, pickle.UnpicklingError):
            pickle.dump(value, self._process.stdin)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)


def work() -> None:
    # These may reach the whole process group, while the parent still has requests to record.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):  # the parent has gone
        secret, block_size, replica = pickle.load(sys.stdin.buffer)
        hasher = BlockHasher(secret, block_size)
        answer = None
        while True:
            pickle.dump(answer, sys.stdout.buffer)
            sys.stdout.buffer.flush()
            answer = digest(pickle.load(sys.stdin.buffer), hasher, replica)

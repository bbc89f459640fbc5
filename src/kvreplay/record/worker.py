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
from kvreplay.record.lines import LineMaker, empty_line, encoded
from kvreplay.record.replies import reply_of

_ESTIMATED = "with estimated lengths: the server did not count each prompt and reply"


class Digest(NamedTuple):
    lines: bytes  # none if the request is lost
    warnings: list[str]  # each follows "3 requests"


def digest(exchange: Exchange, maker: LineMaker) -> Digest:
    def refused(status: object) -> Digest:
        line = empty_line(maker.hasher, exchange.arrival_epoch_ms, status=str(status))
        return Digest(encoded([line]), [])

    was_interrupted = exchange.client_left or exchange.was_cut
    if exchange.status != 200 and (exchange.status or not was_interrupted):
        return refused(exchange.status or 500)
    try:
        if (reply := reply_of(exchange)).refusal:
            return refused(reply.refusal)
        lines = maker.lines(exchange, reply)
    except Exception as error:  # its message could quote a prompt, so only its type is shown
        return Digest(b"", [f"lost: a body could not be read ({type(error).__name__})"])
    return Digest(encoded(lines), [_ESTIMATED] if lines[0].lengths_estimated else [])


class DigestProcess:
    """Runs `digest`. Unlike a process pool's worker, it ends when its parent is killed, and does
    not import the server's main module."""

    def __init__(self, secret: bytes, block_size: int, replica: str | None) -> None:
        self._settings = secret, block_size, replica
        self._is_abandoned = False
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
        self.close()
        if not self._is_abandoned:
            with suppress(OSError):
                self._start()
                answer = self._call(exchange)
        return answer or Digest(b"", ["lost: the hashing process has ended"])

    def abandon(self) -> None:
        """Kill the process for good, from any thread. Every `digest` then returns at once."""
        self._is_abandoned = True
        self._process.kill()

    def close(self) -> None:
        self._process.kill()  # it holds nothing that is still needed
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
        maker = LineMaker(BlockHasher(secret, block_size), replica)
        answer = None
        while True:
            pickle.dump(answer, sys.stdout.buffer)
            sys.stdout.buffer.flush()
            answer = digest(pickle.load(sys.stdin.buffer), maker)

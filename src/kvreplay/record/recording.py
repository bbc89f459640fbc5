"""Queues finished requests for hashing, writes their lines, and counts what was not written."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

from kvreplay.record.exchange import Exchange
from kvreplay.record.file import RecordingFile
from kvreplay.record.hashing import BlockHasher
from kvreplay.record.key import secret_of
from kvreplay.record.lines import empty_line, encoded
from kvreplay.record.listening import say
from kvreplay.record.options import RecordOptions
from kvreplay.record.worker import DigestProcess
from kvreplay.trace.read.formats.recording import LOST
from kvreplay.words.formatting import counted

_MAX_BACKLOG_BYTES = 2**29
_PATIENCE_S = 5  # at the end, for each request that is still to be hashed


class Recording:
    def __init__(self, options: RecordOptions) -> None:
        self.options = options
        secret = secret_of(options.key_file, options.out)
        self._hasher = BlockHasher(secret, options.block_size)
        self._file = RecordingFile(options.out, options.block_size, self._hasher.fingerprint)
        self._process = DigestProcess(secret, options.block_size, options.replica)
        self._queue = ThreadPoolExecutor(1, "kvreplay-record")
        self._lock = threading.Lock()
        self._backlog_bytes = self._waiting = self._written = 0
        self._lost = 0  # requests, since the last line that counted losses
        self._faults: Counter[str] = Counter()
        self._is_closed = False

    def submit(self, exchange: Exchange) -> None:
        """Returns at once, and never raises."""
        size_bytes = exchange.size_bytes()
        with self._lock:
            has_room = self._backlog_bytes < _MAX_BACKLOG_BYTES
            self._backlog_bytes += size_bytes * has_room
            self._waiting += has_room
        if not has_room:
            self._count(["lost: the recorder fell too far behind"], is_lost=True)
            return
        try:
            self._queue.submit(self._record, exchange, size_bytes)
        except RuntimeError:
            self._count(["lost: the recorder had stopped"], is_lost=True)

    def close(self) -> None:
        """Writes what is waiting, and reports the counts."""
        if self._is_closed:
            return
        self._is_closed = True
        with suppress(KeyboardInterrupt):
            self._drain()
        if self._waiting:
            self._process.abandon()
        self._queue.shutdown()
        self._process.close()
        with suppress(OSError):
            self._append(b"")
        self._file.close()
        say(f"recorded {counted(self._written, 'request')} in {self.options.out}")
        for fault, count in self._faults.items():
            say(f"warning: {counted(count, 'request')} {fault}")

    def _drain(self) -> None:
        """Wait for the queue to empty, for as long as hashing makes progress."""
        last = self._queue.submit(lambda: None)
        before = self._waiting
        while wait([last], _PATIENCE_S).not_done and self._waiting < before:
            before = self._waiting
            say(f"{counted(before, 'request')} still to write")

    def _record(self, exchange: Exchange, size_bytes: int) -> None:
        lines, warnings = self._process.digest(exchange)
        try:
            if lines:
                self._append(lines)
                self._written += 1
        except OSError as error:
            lines, warnings = b"", [f"lost: cannot write {self.options.out} ({error.strerror})"]
        self._count(warnings, is_lost=not lines)
        with self._lock:
            self._backlog_bytes -= size_bytes
            self._waiting -= 1

    def _append(self, lines: bytes) -> None:
        """Write the lines, after one that counts any requests lost since the last write."""
        if lost := self._lost:
            line = empty_line(self._hasher, time.time_ns() // 10**6, status=LOST, lost=lost)
            lines = encoded([line]) + lines
        if lines:
            self._file.append(lines)
        with self._lock:
            self._lost -= lost

    def _count(self, faults: list[str], is_lost: bool) -> None:
        """Reports the 1st, 10th, 100th and so on, as a killed process prints no totals."""
        with self._lock:
            self._lost += is_lost
            self._faults.update(faults)
            counts = {fault: self._faults[fault] for fault in faults}
        for fault, count in counts.items():
            if str(count).rstrip("0") == "1":
                say(f"warning: so far, {counted(count, 'request')} {fault}")

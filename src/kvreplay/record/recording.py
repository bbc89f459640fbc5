"""Queues finished requests for hashing, writes their lines, and counts what was not written."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from kvreplay.record.exchange import Exchange
from kvreplay.record.file import RecordingFile
from kvreplay.record.key import secret_of
from kvreplay.record.listening import say
from kvreplay.record.options import RecordOptions
from kvreplay.record.worker import DigestProcess
from kvreplay.words.formatting import counted

_MAX_BACKLOG_BYTES = 2**29


class Recording:
    def __init__(self, options: RecordOptions) -> None:
        self.options = options
        secret = secret_of(options.key_file, options.out)
        self._file = RecordingFile(options.out, options.block_size)
        self._process = DigestProcess(secret, options.block_size, options.replica)
        self._queue = ThreadPoolExecutor(1, "kvreplay-record")
        self._lock = threading.Lock()
        self._backlog_bytes = 0
        self._written = 0
        self._faults: Counter[str] = Counter()
        self._is_closed = False
        if self._file.had_lines:
            say(
                f"warning: adding to {options.out}; new requests share prefixes with those in it "
                "in full only if both were hashed from token ids, with the same key"
            )

    def submit(self, exchange: Exchange) -> None:
        """Returns at once, and never raises."""
        size_bytes = exchange.size_bytes()
        with self._lock:
            has_room = self._backlog_bytes < _MAX_BACKLOG_BYTES
            self._backlog_bytes += size_bytes if has_room else 0
        if not has_room:
            self._count("lost: the recorder fell too far behind")
            return
        try:
            self._queue.submit(self._record, exchange, size_bytes)
        except RuntimeError:
            self._count("lost: the recorder had stopped")

    def close(self) -> None:
        """Writes what is waiting, and reports the counts."""
        self._queue.shutdown()
        if self._is_closed:
            return
        self._is_closed = True
        self._process.close()
        self._file.close()
        say(f"recorded {counted(self._written, 'request')} in {self.options.out}")
        for fault, count in self._faults.items():
            say(f"warning: {counted(count, 'request')} {fault}")

    def _record(self, exchange: Exchange, size_bytes: int) -> None:
        lines, warnings = self._process.digest(exchange)
        try:
            if lines:
                self._file.append(lines)
                self._written += 1
        except OSError as error:
            warnings = [f"lost: cannot write {self.options.out} ({error.strerror})"]
        for warning in warnings:
            self._count(warning)
        with self._lock:
            self._backlog_bytes -= size_bytes

    def _count(self, fault: str) -> None:
        """Reports the 1st, 10th, 100th and so on, as a killed process prints no totals."""
        with self._lock:
            self._faults[fault] += 1
            count = self._faults[fault]
        if str(count).rstrip("0") == "1":
            say(f"warning: so far, {counted(count, 'request')} {fault}")

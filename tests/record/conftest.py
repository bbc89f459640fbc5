import json

import pytest

from kvreplay.record import recording as recording_module
from kvreplay.record.hashing import BlockHasher
from kvreplay.record.lines import LineMaker
from kvreplay.record.options import RecordOptions
from kvreplay.record.recording import Recording
from kvreplay.record.worker import digest
from record.wire import exchange


class InThisProcess:
    """Saves starting a process for each test. Those of the proxy and the middleware start one."""

    def __init__(self, secret, block_size, replica):
        maker = LineMaker(BlockHasher(secret, block_size), replica)
        self.digest = lambda exchange: digest(exchange, maker)
        self.close = lambda: None


@pytest.fixture
def out(tmp_path):
    return tmp_path / "traffic.jsonl"


@pytest.fixture
def record(out, monkeypatch):
    """Records exchanges, each the arguments of `exchange`, and returns all the file's lines."""
    monkeypatch.setattr(recording_module, "DigestProcess", InThisProcess)

    def run(*exchanges, options=None, **common):
        recording = Recording(RecordOptions.take({"out": out, **(options or {})}))
        for each in exchanges:
            exchange(recording, *each, **common)
        recording.close()
        return [json.loads(line) for line in out.read_text().splitlines()]

    return run

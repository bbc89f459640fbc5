import pytest

import kvreplay


@pytest.fixture(scope="session")
def mooncake(shared):
    folder = shared / "traces" / "mooncake"
    return {
        name: kvreplay.read_trace(folder / f"{name}_trace.jsonl")
        for name in ("conversation", "synthetic")
    }

import pytest

import kvreplay


@pytest.fixture(scope="session")
def demo_path(root):
    return root / "traces" / "w600.jsonl"


@pytest.fixture(scope="session")
def demo(demo_path):
    return kvreplay.read_trace(demo_path)


@pytest.fixture(scope="session")
def mooncake(shared):
    folder = shared / "traces" / "mooncake"
    return {
        name: kvreplay.read_trace(folder / f"{name}_trace.jsonl")
        for name in ("conversation", "synthetic")
    }

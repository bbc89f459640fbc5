import itertools

import pytest

from kvreplay.library.reading import read_trace
from traces.helpers import check_invariants, lines


@pytest.fixture
def save(tmp_path):
    """Writes bytes, text or a list of records, and gives the path."""
    numbers = itertools.count()

    def write(content, name=None):
        path = tmp_path / (name or f"trace{next(numbers)}.jsonl")
        path.parent.mkdir(exist_ok=True)
        content = lines(content) if isinstance(content, list) else content
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


@pytest.fixture
def read(save):
    def read_content(content, **options):
        trace = read_trace(save(content), **options)
        check_invariants(trace)
        return trace

    return read_content

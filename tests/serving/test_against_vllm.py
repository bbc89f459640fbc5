"""The simulator against vLLM's own scheduler, on the fixtures that `make oracle` writes."""

import pytest

from serving.engine_cases import assert_served_alike, load, names


@pytest.mark.parametrize("name", names("vllm"))
def test_every_request_is_served_as_by_vllms_own_scheduler(name):
    assert_served_alike(load("vllm", name), "vllm", "replies" in name)

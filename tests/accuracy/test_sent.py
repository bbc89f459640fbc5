"""`compare --sent`."""

import json

import pytest

import kvreplay
from kvreplay.errors import DataError

DEPLOYMENT = {"model": "llama-3.1-8b", "gpu": "h100", "gpus": 1}
ROWS = [
    {"timestamp": 2000 * n, "input_length": 160 * (n + 1), "output_length": 9, "block_size": 16}
    | {"hash_ids": list(range(10 * (n + 1)))}
    for n in range(3)
]


def of_aiperf(number, **changes):
    values = {"usage_prompt_tokens": 160 * (number + 1), "usage_completion_tokens": 5}
    values |= {"usage_prompt_cache_read_tokens": 160 * number} | changes
    times = {"time_to_first_token": 30 + number, "request_latency": 70 + number}
    metrics = {name: {"value": value, "unit": "ms"} for name, value in (values | times).items()}
    start_ns = 10**18 + changes.get("start_s", 2 * number) * 10**9
    return {"metadata": {"session_num": number, "request_start_ns": start_ns}, "metrics": metrics}


def compared(tmp_path, records):
    for name, rows in (("sent.jsonl", ROWS), ("results.json", records)):
        (tmp_path / name).write_text("\n".join(map(json.dumps, rows)))
    return kvreplay.compare(tmp_path / "results.json", sent=tmp_path / "sent.jsonl", **DEPLOYMENT)


def test_aiperfs_results_are_joined_by_their_numbers(tmp_path):
    result = compared(tmp_path, map(of_aiperf, (2, 0, 1)))
    rows = result.requests
    assert rows["observed_ttft_ms"].to_list() == [30, 31, 32]
    assert rows["output_tokens"].to_list() == [5, 5, 5]
    assert rows["observed_cached_tokens"].to_list() == [0, 160, 320]
    assert rows["predicted_cached_tokens"].to_list() == [0, 160, 320]
    assert f"--sent {tmp_path / 'sent.jsonl'}" in result.command


def test_vllms_results_are_joined_in_order_and_have_no_hits(tmp_path):
    saved = {"errors": [""] * 3, "start_times": [7, 9, 11], "input_lens": [160, 320, 480]}
    saved |= {"output_lens": [9] * 3, "ttfts": [0.03, 0.04, 0.05], "latencies": [0.1] * 3}
    rows = compared(tmp_path, [saved]).requests
    assert rows["observed_ttft_ms"].to_list() == [30, 40, 50]
    assert rows["observed_cached_tokens"].null_count() == 3


@pytest.mark.parametrize(
    ("last", "cause"),
    [
        ([], "it has 2 requests, and --sent has 3"),
        ([of_aiperf(1)], "several requests with one session_num"),
        ([of_aiperf(2) | {"error": {"code": 500}}], "first request 2"),
        ([of_aiperf(2, usage_prompt_tokens=900)], "request 2 has 900 prompt tokens, and 480"),
        ([of_aiperf(2, start_s=9)], "request 2 was sent at 9.0 s, and is due at 4.0 s"),
        ([{}], "expected AIPerf's"),
    ],
)
def test_a_mismatch_is_an_error(tmp_path, last, cause):
    with pytest.raises(DataError, match=cause):
        compared(tmp_path, [of_aiperf(0), of_aiperf(1), *last])

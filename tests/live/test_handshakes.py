import json

import polars as pl
import pytest

import kvreplay
from live.served import COMPLETIONS, MODEL, answer, cached, served, tokens

PD = ("--gpus", 4, "--layout", "2p2d", "--speedup", 1)
TO_PREFILL = {"kv_transfer_params": {"do_remote_decode": True}, "max_tokens": 1}


def transfer_ms(engine):
    row = [{"timestamp": 0, "input_length": 4000, "output_length": 7}]
    result = kvreplay.run(row, model=MODEL, gpus=4, layout="2p2d", engine=engine)
    return result.latencies["2p2d"]["transfer_ms"][0]


def test_vllms_hand_shake(tmp_path):
    body = tokens(0, 4000, 7)
    with served(*PD, "--out", tmp_path) as server:
        first = server.call(1, COMPLETIONS, body | TO_PREFILL)[1]
        assert server.metrics(1)["vllm:kv_cache_usage_perc"] > 0
        second = body | {"kv_transfer_params": first["kv_transfer_params"]}
        other = server.call(3, COMPLETIONS, second | tokens(1, 4000))
        reply = server.call(3, COMPLETIONS, second)[1]
        assert server.metrics(1)["vllm:kv_cache_usage_perc"] == 0
        assert server.call(3, COMPLETIONS, second)[0] == 500
        unclaimed = server.call(1, COMPLETIONS, body | TO_PREFILL)[1]
        wrong = [server.call(0, COMPLETIONS, body), server.call(2, COMPLETIONS, body | TO_PREFILL)]
        wrong.append(server.call(0, COMPLETIONS, body | {"bootstrap_room": 1}))
        local = server.call(2, COMPLETIONS, body)[1]
        server.stop()
    assert "different prompts" in other[1]["error"]["message"]
    assert [status for status, _ in wrong] == [400] * 3
    assert [e["usage"]["completion_tokens"] for e in (first, reply, local)] == [1, 7, 7]
    assert cached(unclaimed) == 3984
    rows = pl.read_parquet(tmp_path / "latencies.parquet")
    assert rows["aborted"].to_list() == [False, True, False]
    assert rows.select("replica", "decode_replica").row(0) == (1, 3)
    assert rows["transfer_ms"][0] == pytest.approx(transfer_ms("vllm"))
    assert kvreplay.read_trace(tmp_path / "served.parquet").output_tokens[0] == 7


@pytest.mark.parametrize("order", [(1, 2), (2, 1)])
def test_sglangs_hand_shake(tmp_path, order):
    body = tokens(0, 4000, 7, bootstrap_host="localhost", bootstrap_port=None, bootstrap_room=2**62)
    with served(*PD, "--engine", "sglang", "--out", tmp_path, "--json") as server:
        waiting = server.send(order[0], COMPLETIONS, body)
        server.call(order[0], "/health")
        replies = {order[1]: server.call(order[1], COMPLETIONS, body), order[0]: answer(waiting)}
        status, refused = server.call(2, COMPLETIONS, tokens(0, 5))
        counts = server.metrics(1), server.metrics(2)
        assert server.call(1, "/server_info")[1]["disaggregation_mode"] == "prefill"
        assert server.call(2, "/get_load")[1][0]["num_tokens"] == 0
        summary = json.loads(server.stop()[0])
    assert [replies[each][1]["usage"]["completion_tokens"] for each in (1, 2)] == [1, 7]
    assert (status, refused["object"], refused["type"]) == (400, "error", "BadRequestError")
    assert [each["sglang:prompt_tokens_total"] for each in counts] == [4000, 0]
    assert [each["sglang:generation_tokens_total"] for each in counts] == [1, 7]
    assert summary["trace"]["requests"] == 1
    row = pl.read_parquet(tmp_path / "latencies.parquet").row(0, named=True)
    assert (row["replica"], row["decode_replica"]) == (1, 2)
    assert row["transfer_ms"] == pytest.approx(transfer_ms("sglang"))


def test_a_prefill_replica_answers_when_no_decode_replica_is_left():
    with served("--gpus", 2, "--layout", "1p1d", "--fail", "1ms:1", "--json") as server:
        replies = [server.call(0, COMPLETIONS, tokens(n, 50) | TO_PREFILL) for n in range(2)]
        pulled = server.call(
            1,
            COMPLETIONS,
            tokens(1, 50) | {"kv_transfer_params": replies[1][1]["kv_transfer_params"]},
        )
        assert server.metrics(0)["vllm:request_success_total:length"] == 2
        summary = json.loads(server.stop()[0])
    assert [status for status, _ in (*replies, pulled)] == [200, 200, 503]
    assert "1 with 503" in {e["code"]: e["message"] for e in summary["notices"]}["calls_refused"]

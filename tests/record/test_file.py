import json
import signal
import sys

import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route
from starlette.testclient import TestClient

import kvreplay
from kvreplay.errors import DataError, UsageError
from kvreplay.record import recording
from kvreplay.record.middleware import RecordMiddleware
from kvreplay.record.options import RecordOptions
from record.wire import CHAT, answer, chat, exchange

ONE = (chat("a"), answer(40))
UPSTREAM = ("--upstream", "http://127.0.0.1:1", "--port", 0)  # never reached


def test_nothing_of_a_request_is_written_or_printed(record, out, capsys):
    request = chat("SECRET", model="SECRET", cache_salt="SECRET", user="SECRET")
    reply = answer(40, id="SECRET", prompt_token_ids=[1234567] * 40)
    line, *losses = record(
        (request, reply), (b'{"SECRET', reply), ({"messages": ["SECRET"]}, reply)
    )
    names = "kvreplay_record block_size key timestamp input_length output_length request_id model "
    names += "ids_from e2e_ms from_person waits_for_tool reply_mark marks mark_ends hash_ids"
    assert (list(line), [each["lost"] for each in losses]) == (names.split(), [2])
    printed = capsys.readouterr().err
    assert printed.count("warning: 1 request lost: a body could not be read") == 2
    assert "SECRET" not in out.read_text() + printed


def test_a_users_file_is_left_alone(cli, out):
    out.write_text('{"timestamp": 0}\n')
    outcome = cli("record", *UPSTREAM, "--out", out)
    assert (outcome.status, out.read_text()) == (2, '{"timestamp": 0}\n')
    assert "that kvreplay did not record" in outcome.err


def test_an_earlier_recording_is_added_to_after_its_last_whole_line(record, out):
    record(ONE, ONE)
    out.write_bytes(out.read_bytes()[:-20])
    assert [line["input_length"] for line in record((chat("b"), answer(50)))] == [40, 50]


def test_a_recording_keeps_its_block_size(record):
    record(ONE)
    with pytest.raises(UsageError, match="another block size than 1;"):
        record(ONE, options={"block_size": 1})


def test_a_hashing_process_that_dies_is_replaced(out, capsys):
    running = recording.Recording(RecordOptions(out=str(out)))
    running._process._process.kill()
    assert [json.loads(exchange(running, *ONE)[1]) for _ in range(2)] == [answer(40)] * 2
    running.close()
    assert len(out.read_text().splitlines()) == 2
    assert capsys.readouterr().err == f"recorded 2 requests in {out}\n"


def test_a_starved_hashing_process_does_not_hold_up_the_end(out, monkeypatch):
    monkeypatch.setattr(recording, "_PATIENCE_S", 0.05)
    running = recording.Recording(RecordOptions(out=str(out)))
    running._process._process.send_signal(signal.SIGSTOP)
    for _ in range(3):
        exchange(running, *ONE)
    running.close()
    assert json.loads(out.read_text())["lost"] == 3


def test_files_of_two_keys_are_neither_added_to_nor_read_as_one(record, out, tmp_path):
    (key := tmp_path / "key").write_text("k" * 32)
    record(ONE)
    with pytest.raises(UsageError, match="recorded with another key"):
        record(ONE, options={"key_file": key})
    record(ONE, options={"key_file": key, "out": (other := tmp_path / "other.jsonl")})
    with pytest.raises(DataError, match="recorded with 2 keys"):
        kvreplay.read_trace([out, other])
    assert len(kvreplay.read_trace([out, other], shared_ids=False)) == 2


@pytest.mark.parametrize("is_made_anew", [False, True])
def test_a_rotated_recording_goes_on_under_its_name(out, is_made_anew):
    running = recording.Recording(RecordOptions(out=str(out)))
    rotated = out.rename(out.with_suffix(".1"))
    if is_made_anew:
        out.touch()
    exchange(running, *ONE)
    running.close()
    assert (len(out.read_text().splitlines()), rotated.read_text()) == (1, "")
    assert out.stat().st_mode & 0o777 == 0o600


def test_the_users_own_key_is_kept_and_both_files_are_private(record, out, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "settings"))
    record(ONE)
    first, second = record(ONE)
    assert first["hash_ids"] == second["hash_ids"]
    (key,) = (tmp_path / "settings" / "kvreplay").iterdir()
    assert [path.stat().st_mode & 0o777 for path in (key, out)] == [0o600, 0o600]
    with pytest.raises(UsageError, match="must not lie beside a trace"):
        record(ONE, options={"out": key.with_name("traffic.jsonl")})


def test_a_responses_request_needs_no_input(record):
    usage = {"input_tokens": 30, "output_tokens": 2}
    reply = {"id": "r", "status": "completed", "output": [], "usage": usage}
    (line,) = record(({"model": "m", "instructions": "Go on."}, reply), path="/v1/responses")
    assert (line["input_length"], line["output_length"]) == (30, 2)


def test_requests_beyond_the_backlog_are_counted(record, out, monkeypatch, capsys):
    record(ONE)
    monkeypatch.setattr(recording, "_MAX_BACKLOG_BYTES", 0)
    assert record(ONE, ONE)[-1]["lost"] == 2
    assert kvreplay.read_trace(out).warnings[0].startswith("the recorder lost 2 requests")
    assert "warning: 2 requests lost: the recorder fell" in capsys.readouterr().err


@pytest.mark.parametrize("url", ["localhost:8000", "http://localhost/v1", "http://a:b@localhost"])
def test_the_upstream_is_only_a_scheme_host_and_port(cli, out, url):
    outcome = cli("record", "--upstream", url, "--out", out)
    assert (outcome.status, out.exists()) == (2, False)
    assert outcome.err.startswith("error: --upstream: expected http://HOST[:PORT]")


def test_a_missing_extra_is_one_line(cli, out, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    outcome = cli("record", *UPSTREAM, "--out", out)
    assert outcome.err == "error: record needs: pip install 'kvreplay[record]'\n"


def served_as_by_vllm():
    app = Starlette(routes=[Route(CHAT, reply, methods=["POST"])])
    app.add_middleware(RecordMiddleware)
    with TestClient(app) as client:
        return client.post(CHAT, json=chat("a")).json()


async def reply(request):
    await request.body()
    return JSONResponse(answer(40))


def test_the_middleware_takes_its_options_from_the_environment(out, monkeypatch):
    for name, value in {"OUT": str(out), "BLOCK_SIZE": "8", "ASK_USAGE": "true"}.items():
        monkeypatch.setenv(f"KVREPLAY_RECORD_{name}", value)
    assert served_as_by_vllm() == answer(40)
    assert len(json.loads(out.read_text())["hash_ids"]) == 5


def test_a_middleware_that_cannot_record_says_so_and_serves(monkeypatch, capsys):
    monkeypatch.delenv("KVREPLAY_RECORD_OUT", raising=False)
    assert served_as_by_vllm() == answer(40)
    assert "error: kvreplay is not recording: --out" in capsys.readouterr().err

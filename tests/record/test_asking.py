import json

import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route
from starlette.testclient import TestClient

from kvreplay.record.middleware import RecordMiddleware
from kvreplay.record.options import RecordOptions
from kvreplay.record.recording import Recording
from record.wire import CHAT, answer, chat, delta, event, usage

CALL = {"choices": [{"index": 0, "delta": {"tool_calls": [{"function": {"name": "ls"}}]}}]}


class Server:
    """As vLLM, whose parser holds back a call's first token. It rejects the members of `lacks`."""

    def __init__(self, lacks=()):
        self.lacks, self.seen = lacks, []

    async def reply(self, request):
        self.seen.append(asked := await request.json())
        if any(name in asked for name in self.lacks):
            return JSONResponse({"error": "no"}, 400)
        ids = asked.get("return_token_ids")
        prompt = {"prompt_token_ids": list(range(40))} if ids else {}
        if not asked.get("stream"):
            return JSONResponse(answer(40, **prompt))
        held = {"choices": [{"index": 0, "delta": {}, "finish_reason": None, "token_ids": [1]}]}
        events = [held | prompt] if ids else []
        events += [CALL, delta("", "tool_calls", **({"token_ids": [2]} if ids else {}))]
        events += [{"choices": [], "usage": usage(40, 2)}] * ("stream_options" in asked)
        text = b"".join(map(event, events)) + b"data: [DONE]\n\n"
        pieces = (text[start : start + 7] for start in range(0, len(text), 7))
        return StreamingResponse(pieces, media_type="text/event-stream")


def answers(server, bodies, out=None):
    app = Starlette(routes=[Route(CHAT, server.reply, methods=["POST"])])
    app = RecordMiddleware(app, Recording(RecordOptions(out=str(out)))) if out else app
    with TestClient(app) as client:
        responses = [client.post(CHAT, json=body) for body in bodies]
    parts = (
        each.text.replace("data: ", "").replace("[DONE]", "0").split("\n\n") for each in responses
    )
    return [[json.loads(part) for part in each if part] for each in parts]


def lines(out):
    return list(map(json.loads, out.read_text().splitlines()))


def test_a_client_gets_what_it_would_have_got_without_the_recorder(out):
    own = {"return_token_ids": True, "stream_options": {"include_usage": True}}
    bodies = [chat("a"), chat("a", stream=True), chat("a", stream=True, **own)]
    assert answers(Server(), bodies, out) == answers(Server(), bodies)
    assert [(e["ids_from"], e["input_length"], "ttft_ms" in e) for e in lines(out)] == [
        ("tokens", 40, False),
        ("tokens", 40, True),
        ("tokens", 40, True),
    ]


@pytest.mark.parametrize(
    ("lacks", "calls", "is_estimated"),
    [(["return_token_ids"], 3, False), (["return_token_ids", "stream_options"], 4, True)],
)
def test_a_server_that_rejects_the_asking_fails_no_request(out, lacks, calls, is_estimated):
    server, bodies = Server(lacks), [chat("a", stream=True)] * 2
    assert answers(server, bodies, out) == answers(Server(), bodies)
    assert len(server.seen) == calls
    # Without ids, the time of a call's first token is not known.
    assert [("lengths_estimated" in e, "ttft_ms" in e) for e in lines(out)] == [
        (is_estimated, False)
    ] * 2


def test_a_clients_own_error_reaches_it_and_stops_no_asking(out):
    server = Server(["bad"])
    found = answers(server, [chat("a", bad=1), chat("a")], out)
    assert found[0] == [{"error": "no"}]
    assert (server.seen[1], lines(out)[1]["ids_from"]) == (chat("a", bad=1), "tokens")

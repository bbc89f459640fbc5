"""The real command, between real clients and a small server, all on loopback."""

import asyncio
import gzip
import http.client
import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import aiohttp
import openai
import pytest
import uvicorn
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.websockets import WebSocket

from record.wire import CHAT, answer, chat, delta, event, usage

STREAMS = 200
PACKED = gzip.compress(b"moved")


class Upstream:
    """A request's `model` says how it behaves."""

    def __init__(self):
        self.seen = []
        self.stopped = threading.Event()
        self.together = asyncio.Barrier(STREAMS)

    async def __call__(self, scope, receive, send):
        if scope["type"] == "websocket":
            return await self.socket(WebSocket(scope, receive, send))
        request = Request(scope, receive)
        self.seen.append((scope, await request.body()))
        if scope["path"] != CHAT:
            headers = {"location": "/elsewhere", "set-cookie": "a=b", "content-encoding": "gzip"}
            response = Response(PACKED, 307, headers)
        elif (asked := await request.json()).get("stream"):
            response = StreamingResponse(self.stream(asked), media_type="text/event-stream")
        else:
            response = JSONResponse(answer(400, 5, 32))
        await response(scope, receive, send)

    async def socket(self, client):
        if client.url.path == "/moved":
            return await client.send_denial_response(Response(b"", 307, {"location": "/there"}))
        self.seen.append((client.scope, b""))
        await client.accept("own")
        await client.send_bytes(await client.receive_bytes())
        await client.receive_json()
        counts = {"input_tokens": 400, "output_tokens": 5}
        response = {"status": "completed", "output": [], "usage": counts}
        await client.send_json({"type": "response.completed", "response": response})
        await client.close(4001)

    async def stream(self, asked):
        try:
            yield event(delta("Fi"))
            if asked["model"] == "endless":
                await asyncio.Event().wait()
            if asked["model"] == "together":
                await self.together.wait()
            if asked["model"] == "broken":
                raise RuntimeError
            yield event(delta("ne.", "stop"))
            if asked.get("stream_options"):
                yield event({"choices": [], "usage": usage(400, 5, 32)})
            yield b"data: [DONE]\n\n"
        finally:
            self.stopped.set()


@pytest.fixture
def upstream():
    app = Upstream()
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", ws="wsproto", log_config=None))
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        app.port = listener.getsockname()[1]
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        yield app
        server.should_exit = True
        thread.join(10)


@pytest.fixture
def closed_port():
    """Ours, but not listening."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        yield unused.getsockname()[1]


@contextmanager
def recorder(port, out, *flags, env=None):
    command = ["record", "--upstream", f"http://127.0.0.1:{port}", "--out", out, "--port", "0"]
    with subprocess.Popen(
        [sys.executable, "-m", "kvreplay", *command, *flags],
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | (env or {}),
    ) as process:
        try:
            address = re.match(r"listening on http://127.0.0.1:(\d+)", process.stderr.readline())
            running = SimpleNamespace(port=int(address[1]), process=process)
            yield running
        finally:
            process.terminate()
        running.err = process.stderr.read()
    running.lines = [json.loads(line) for line in out.read_text().splitlines()]


def send(port, body, path=CHAT, headers=None):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    body = body if isinstance(body, bytes) else json.dumps(body)
    connection.request("POST", path, body, {"connection": "close", **(headers or {})})
    return connection.getresponse()


def test_the_openai_client_works_through_it_streaming_and_not(upstream, out):
    with recorder(upstream.port, out, "--ask-usage") as running:
        client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{running.port}/v1",
            api_key="SECRET",
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )
        whole = client.chat.completions.create(**chat("Hello"))
        stream = client.chat.completions.create(**chat("Hello"), stream=True)
        parts = [choice.delta.content for chunk in stream for choice in chunk.choices]
    assert whole.choices[0].message.content == "".join(parts) == "Fine."
    assert (b"authorization", b"Bearer SECRET") in upstream.seen[0][0]["headers"]
    assert [(line["input_length"], line["cached_tokens"]) for line in running.lines] == [
        (400, 32)
    ] * 2
    assert running.lines[0]["timestamp"] == pytest.approx(1000 * time.time(), abs=120_000)
    assert running.err == f"recorded 2 requests in {out}\n"


def test_other_paths_redirects_and_encodings_pass_unchanged(upstream, out):
    with recorder(upstream.port, out) as running:
        for _ in range(2):
            response = send(running.port, b"\xff\x00", "/a%2Fb/../c?d=%20+e", {"x-own": "1"})
            assert (response.status, response.read()) == (307, PACKED)
            assert response.getheader("location") == "/elsewhere"
    _, (scope, body) = upstream.seen
    assert (scope["raw_path"], scope["query_string"]) == (b"/a%2Fb/../c", b"d=%20+e")
    names = {name for name, _ in scope["headers"]}
    assert (body, names) == (
        b"\xff\x00",
        {b"host", b"accept-encoding", b"content-length", b"x-own"},
    )
    assert running.lines == []


def test_only_the_upstream_is_reached(upstream, out, closed_port):
    other = f"127.0.0.1:{closed_port}"
    proxies = {"http_proxy": f"http://{other}", "HTTP_PROXY": f"http://{other}", "no_proxy": ""}
    with recorder(upstream.port, out, env=proxies) as running:
        assert send(running.port, b"", f"//{other}/", {"host": other}).status == 307
        assert send(running.port, b"", f"http://{other}/a").status in (307, 400)
    hosts = {dict(scope["headers"])[b"host"] for scope, _ in upstream.seen}
    assert hosts == {f"127.0.0.1:{upstream.port}".encode()}


def test_an_upstream_that_is_down_gives_502(out, closed_port):
    with recorder(closed_port, out) as running:
        assert send(running.port, chat("a")).status == 502
    assert [line["status"] for line in running.lines] == ["502"]


def test_a_client_that_leaves_stops_the_servers_work(upstream, out):
    with recorder(upstream.port, out) as running:
        response = send(running.port, chat("a", model="endless", stream=True))
        assert response.readline() + response.readline() == event(delta("Fi"))
        response.close()
        assert upstream.stopped.wait(30)
    assert [(line["status"], line["output_length"]) for line in running.lines] == [("cancelled", 1)]


def test_a_stream_that_breaks_is_broken_for_the_client_too(upstream, out):
    with recorder(upstream.port, out) as running, pytest.raises(http.client.IncompleteRead):
        send(running.port, chat("a", model="broken", stream=True)).read()
    assert [line["status"] for line in running.lines] == ["broken"]


def test_a_full_disk_fails_no_request_and_leaves_whole_lines(upstream, out):
    resource = pytest.importorskip("resource")
    if not hasattr(resource, "prlimit"):
        pytest.skip("needs Linux")
    with recorder(upstream.port, out) as running:
        resource.prlimit(running.process.pid, resource.RLIMIT_FSIZE, (2000, 2000))
        replies = [json.load(send(running.port, chat("a"))) for _ in range(5)]
    assert replies == [answer(400, 5, 32)] * 5
    assert [line.get("lost") for line in running.lines] == [None, None, 3]
    assert "warning: 3 requests lost: cannot write" in running.err


def test_lines_are_on_disk_before_a_kill(upstream, out):
    with recorder(upstream.port, out) as running:
        send(running.port, chat("a")).read()
        deadline = time.monotonic() + 30
        while not out.stat().st_size and time.monotonic() < deadline:
            time.sleep(0.01)
        running.process.kill()
    assert [line["input_length"] for line in running.lines] == [400]


def test_many_streams_are_open_at_once_and_all_recorded(upstream, out):
    async def one(session, port):
        request = chat("a", model="together", stream=True)
        async with session.post(f"http://127.0.0.1:{port}{CHAT}", json=request) as response:
            return await response.read()

    async def everyone(port):
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            streams = asyncio.gather(*(one(session, port) for _ in range(STREAMS)))
            return await asyncio.wait_for(streams, 60)

    with recorder(upstream.port, out, "--ask-usage") as running:
        bodies = asyncio.run(everyone(running.port))
    assert all(body.endswith(b"[DONE]\n\n") for body in bodies)
    assert [line["output_length"] for line in running.lines] == [5] * STREAMS


def test_a_websocket_passes_and_its_responses_are_recorded(upstream, out):
    async def talk(origin):
        async with aiohttp.ClientSession() as session:
            with pytest.raises(aiohttp.WSServerHandshakeError, match="502"):
                await session.ws_connect(f"{origin}/moved")
            headers = {"authorization": "Bearer SECRET"}
            socket = await session.ws_connect(
                f"{origin}/v1/responses", protocols=["own"], headers=headers
            )
            await socket.send_bytes(b"\xff")
            await socket.send_json({"type": "response.create", "model": "m", "input": "Hello"})
            return socket.protocol, [each.data async for each in socket], socket.close_code

    with recorder(upstream.port, out) as running:
        protocol, (echo, last), code = asyncio.run(talk(f"http://127.0.0.1:{running.port}"))
    assert (protocol, echo, json.loads(last)["type"], code) == (
        "own",
        b"\xff",
        "response.completed",
        4001,
    )
    ((scope, _),) = upstream.seen
    assert (b"authorization", b"Bearer SECRET") in scope["headers"]
    assert [(line["input_length"], line["output_length"]) for line in running.lines] == [(400, 5)]
    assert running.err == f"recorded 1 request in {out}\n"

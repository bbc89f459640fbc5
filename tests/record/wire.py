"""Responses as each API sends them, and a way to pass one through the middleware."""

import asyncio
import json

import kvreplay
from kvreplay.record.middleware import RecordMiddleware

CHAT = "/v1/chat/completions"


def words(seed, count):
    return " ".join(f"{seed}{place}" for place in range(count))


def chat(*turns, system=None, **more):
    roles = ["user", "assistant"] * len(turns)
    messages = [{"role": role, "content": turn} for role, turn in zip(roles, turns, strict=False)]
    opening = [{"role": "system", "content": system}] if system else []
    return {"model": "m", "messages": opening + messages, **more}


def usage(prompt, output, cached=None):
    details = None if cached is None else {"cached_tokens": cached}
    return {"prompt_tokens": prompt, "completion_tokens": output, "prompt_tokens_details": details}


def answer(prompt, output=5, cached=None, **more):
    choice = {"index": 0, "message": {"content": "Fine."}, "finish_reason": "stop"}
    return {"choices": [choice], "usage": usage(prompt, output, cached), **more}


def delta(text, finish=None, **more):
    return {"choices": [{"index": 0, "delta": {"content": text}, "finish_reason": finish, **more}]}


def event(data):
    return f"data: {json.dumps(data)}\n\n".encode()


def shared_tokens(first, second):
    return len(set(first["hash_ids"]) & set(second["hash_ids"])) * first["block_size"]


def hits(path):
    return kvreplay.run(path, layout="none", cache="infinite").requests["cached_tokens"].to_list()


def exchange(recording, request, response, path=CHAT, status=200, headers=(), leaves=False):
    """A list is a stream of events, bytes and pauses in seconds. Returns what each side got."""
    is_stream = isinstance(response, list)
    kind = b"text/event-stream" if is_stream else b"application/json"
    seen, sent = [], []
    body = request if isinstance(request, bytes) else json.dumps(request).encode()
    incoming = [{"type": "http.disconnect"}, {"type": "http.request", "body": body}]

    async def app(scope, receive, send):
        seen.append((await receive())["body"])
        start = {"status": status, "headers": [(b"content-type", kind), *headers]}
        await send({"type": "http.response.start", **start})
        for part in response if is_stream else [response]:
            if isinstance(part, float):
                await asyncio.sleep(part)
                continue
            if isinstance(part, dict):
                part = event(part) if is_stream else json.dumps(part).encode()
            await send({"type": "http.response.body", "body": part, "more_body": True})
        await (receive() if leaves else send({"type": "http.response.body"}))

    async def receive():
        return incoming.pop()

    async def send(message):
        sent.append(message.get("body", b""))

    scope = {"type": "http", "method": "POST", "path": path, "headers": []}
    asyncio.run(RecordMiddleware(app, recording)(scope, receive, send))
    return seen[0], b"".join(sent)

"""Chat and completions: from a call's body to the last of its tokens."""

import asyncio
import math
from concurrent.futures import ThreadPoolExecutor
from random import Random

from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import Send

from kvreplay.live.ask import Ask, read_ask
from kvreplay.live.cluster import LiveCluster
from kvreplay.live.generation import Generation, Wakeup
from kvreplay.live.handshakes import ApiCall, Handshakes
from kvreplay.live.refusals import Refusal
from kvreplay.live.replies import DONE, FillerReply, server_sent
from kvreplay.live.tokens import Prompter, ServedPrompt
from kvreplay.trace.read.values import hash_bytes

MOST_BODY_BYTES = 32 << 20
_COMPLETION_TOKENS = 16  # both engines' default for /v1/completions
_MEDIAN_REPLY, _REPLY_SPREAD = 200, 0.8  # of the log-normal lengths of chats without `max_tokens`
_MOST_AT_ONCE = 256  # tokens in one write, to a client that has fallen behind
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8")]


class Generator:
    def __init__(self, cluster: LiveCluster, prompter: Prompter, models: tuple[str, ...]) -> None:
        self._cluster, self._prompter, self._models = cluster, prompter, models
        self._engine = cluster.experiment.engine.name
        self._tokenizing = ThreadPoolExecutor(1, "kvreplay-tokenize")
        self.handshakes = Handshakes(cluster)

    async def read(self, request: Request, is_chat: bool) -> tuple[Ask, list[ServedPrompt], float]:
        """The checked body, its prompts, and the time by which all of the body had come."""
        content = bytearray()
        async for part in request.stream():
            content += part
            if len(content) > MOST_BODY_BYTES:
                raise Refusal(f"The body has more than {MOST_BODY_BYTES >> 20} MiB.", 413)
        received_s = self._cluster.clock_s()
        ask = read_ask(bytes(content), is_chat)
        if self._engine == "vllm" and ask.fields.model and ask.fields.model not in self._models:
            served = f"This server has `{self._models[0]}`; --served-model-name sets that."
            raise Refusal(f"The model `{ask.fields.model}` does not exist. {served}", 404, "model")
        if not self._prompter.is_slow:
            return ask, self._prompter.prompts(ask), received_s
        loop = asyncio.get_running_loop()
        prompts = await loop.run_in_executor(self._tokenizing, self._prompter.prompts, ask)
        return ask, prompts, received_s

    async def answer(
        self, request: Request, send: Send, replica: int | None, is_chat: bool
    ) -> None:
        ask, prompts, received_s = await self.read(request, is_chat)
        choices = [self._generation(ask, *each, received_s) for each in enumerate(prompts)]
        call = self._call(request, ask, choices, replica)
        watching = asyncio.create_task(_watch(request, call.wakeup))
        is_whole = False
        try:
            await self.handshakes.place(call)
            lengths = [1 if call.only_prefills else each.length for each in call.choices]
            reply = FillerReply(ask, ask.fields.model or self._models[0], call.choices, lengths)
            _check(reply)
            deliver = self._stream if ask.fields.stream else self._at_once
            is_whole = await deliver(request, send, call, reply)
        finally:
            watching.cancel()
            for each in () if is_whole else call.choices:
                self._cluster.drop(each)

    def _generation(self, ask: Ask, index: int, prompt: ServedPrompt, now_s: float) -> Generation:
        if (most := ask.max_tokens or (None if ask.is_chat else _COMPLETION_TOKENS)) is not None:
            return Generation(prompt, most, True, now_s)
        seed = f"{self._cluster.experiment.load.seed} {index} {hash_bytes(prompt.tokens.tobytes())}"
        drawn = math.ceil(Random(seed).lognormvariate(math.log(_MEDIAN_REPLY), _REPLY_SPREAD))
        room = max(1, self._cluster.context_tokens - len(prompt.tokens))
        return Generation(prompt, min(drawn, room), drawn >= room, now_s)

    def _call(
        self, request: Request, ask: Ask, choices: list[Generation], replica: int | None
    ) -> ApiCall:
        headers, experiment = request.headers, self._cluster.experiment
        rank = headers.get("x-data-parallel-rank", ask.body.get("data_parallel_rank"))
        if rank is not None and not (str(rank).isdecimal() and len(str(rank)) < 10):
            raise Refusal("The data-parallel rank must be a whole number.")
        session = headers.get("x-session-id")
        if session is None and replica is None and experiment.router == "sticky":
            raise Refusal("--router sticky needs the header X-Session-Id.")
        conversation = object() if experiment.router == "sticky" else None
        tags = {name: headers.get(name) for name in experiment.load.reading.keep}
        named = conversation if session is None else hash_bytes(session.encode())
        rank = None if rank is None else int(rank)
        return ApiCall(ask, choices, replica, rank, named, tags, Wakeup())

    async def _at_once(
        self, request: Request, send: Send, call: ApiCall, reply: FillerReply
    ) -> bool:
        while any(each.due < n for each, n in zip(reply.choices, reply.lengths, strict=True)):
            if call.wakeup.has_client_left:
                return False
            self._note(await call.wakeup.wait())
            _check(reply)
        await JSONResponse(reply.whole() | call.extra)(request.scope, request.receive, send)
        return True

    async def _stream(
        self, request: Request, send: Send, call: ApiCall, reply: FillerReply
    ) -> bool:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        wakeup, choices, lengths, sent = call.wakeup, reply.choices, reply.lengths, reply.sent
        while not wakeup.has_client_left:
            events, failure = b"", None
            for index, each in enumerate(choices):
                if count := min(min(each.due, lengths[index]) - sent[index], _MOST_AT_ONCE):
                    events += reply.events(index, count)
                failure = failure or each.failure
            if sent == lengths or failure:
                is_whole = sent == lengths
                last = server_sent(failure.body(self._engine)) + DONE if failure else b""
                events += reply.ending(call.extra) if is_whole else last
                await send({"type": "http.response.body", "body": events})
                return is_whole
            if events:
                await send({"type": "http.response.body", "body": events, "more_body": True})
            else:
                self._note(await wakeup.wait())
        return False

    def _note(self, due_s: float | None) -> None:
        if due_s is not None:
            cluster = self._cluster
            cluster.lateness.add((cluster.clock_s() - due_s) / cluster.speedup)


def _check(reply: FillerReply) -> None:
    for each, length in zip(reply.choices, reply.lengths, strict=True):
        if each.failure and each.due < length:
            raise each.failure


async def _watch(request: Request, wakeup: Wakeup) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    wakeup.has_client_left = True
    wakeup.wake()
